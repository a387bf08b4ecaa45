"""An episode's start and end, other than by a reward: opening, suspending, timing out, cancelling and deleting."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext

from msgspec.structs import replace

from slime_router.rollouts.cache import Pins
from slime_router.rollouts.entries import result_of
from slime_router.rollouts.keys import Authority
from slime_router.rollouts.model import AS_OPENED, WHOLE_ROLLOUT, Reward, Rollout, Setup, State, name_of
from slime_router.rollouts.records import RewardRecord, SetupRecord, SuspensionRecord
from slime_router.rollouts.rollouts import Rollouts

ENDED_AT_ONCE = 256
ENDED_KEY = b"ended"  # It is the digest of no key.


async def open_session(rollouts: Rollouts, session: str, setup: Setup, authority: Authority) -> int:
    """Begin a rollout, which replaces any that the session has. Returns its id."""
    await rollouts.retention.require_room(is_new=True)
    while True:
        async with rollouts.hold(session) as earlier, rollouts.deciding(earlier) if earlier else nullcontext():
            if rollouts.cache.sessions.get(session) is earlier:  # Else another request has just begun one.
                return await _open(rollouts, session, setup, earlier, authority)


async def _open(rollouts: Rollouts, session: str, setup: Setup, earlier: Rollout | None, authority: Authority) -> int:
    replaces = 0
    is_second_try = earlier is not None and _is_second_try(setup, earlier)
    if earlier is not None and (is_second_try or not earlier.finished):
        authority.require(earlier.setup.owner, earlier.name)
        declared = earlier.setup.declared if is_second_try else setup.declared
        setup = replace(setup, declared=declared, owner=setup.owner or earlier.setup.owner)
        replaces = 0 if earlier.labels.group_id is None else earlier.id
    else:
        authority.require(b"", f"session {session!r:.80}")
    deadline = None if setup.timeout is None else rollouts.deadlines.now() + setup.timeout
    with Pins(rollouts.cache) as pins:
        rollout = rollouts.cache.begin(rollouts.clock.next(), session, pins)
        weights = rollouts.versions.current, rollouts.versions.epoch
        await rollouts.commit(rollout, SetupRecord(setup, deadline, weights), replaces=replaces)
    return rollout.id


def _is_second_try(setup: Setup, earlier: Rollout) -> bool:
    """Only a declared group has places, which a member that runs or has failed can give up."""
    if earlier.setup.declared is None or result_of(earlier) == "rewarded":
        return False
    return name_of(setup.group_id) == name_of(earlier.setup.group_id)


def begin_again(rollouts: Rollouts, earlier: Rollout, pins: Pins) -> Rollout:
    """A session's next rollout, for when nobody has opened it. It keeps the key and the settings, but not the labels.

    Its setup is stored with its first record, since a request that is refused must leave the earlier one in place.
    """
    rollout = rollouts.cache.begin(rollouts.clock.next(), earlier.session, pins)
    if earlier.was_opened:
        setup = replace(earlier.setup, group_id=None, metadata=b"null", declared=None)
        if earlier.is_cut_off:
            setup = replace(setup, key=ENDED_KEY)
        rollouts.cache.apply(rollout, SetupRecord(setup), stamp=0)
    if earlier.suspended_at is not None:
        rollouts.cache.apply(rollout, SuspensionRecord(True, earlier.suspended_at), stamp=0)
    return rollout


async def suspend(rollouts: Rollouts, session: str, suspended: bool, authority: Authority) -> Rollout | None:
    """Returns the session's rollout, if it has one."""
    async with rollouts.hold(session, create=suspended) as rollout:
        if rollout is None:
            return None
        async with rollouts.deciding(rollout):
            authority.require(rollout.setup.owner, rollout.name)
            if rollout.is_suspended != suspended and not rollout.is_cut_off:
                await rollouts.commit(rollout, SuspensionRecord(suspended, rollouts.deadlines.now()))
        return rollout


async def end(rollouts: Rollouts, ids: Sequence[int], ending: State) -> None:
    """Time out or cancel those of these rollouts that are still open."""
    for first in range(0, len(ids), ENDED_AT_ONCE):
        await asyncio.gather(*(_end(rollouts, rollout, ending) for rollout in ids[first : first + ENDED_AT_ONCE]))


async def _end(rollouts: Rollouts, rollout_id: int, ending: State) -> None:
    async with rollouts.hold(rollout_id) as rollout, rollouts.deciding(rollout) if rollout else nullcontext():
        if rollout is None or rollout.state is not State.OPEN or rollout.replaced:
            rollouts.deadlines.forget(rollout_id)
            return
        value = None
        if ending is State.TIMEOUT:
            if not rollouts.deadlines.is_past(rollout):  # It was suspended meanwhile.
                return
            if rollout.last_error != "infrastructure":
                value = rollout.setup.timeout_reward
        labels = rollout.labels
        metadata = AS_OPENED if labels.metadata == rollout.setup.metadata else labels.metadata
        reward = Reward(value or 0.0, labels.group_id, metadata, labels.train, failed=value is None)
        await rollouts.commit(rollout, RewardRecord(WHOLE_ROLLOUT, reward, ending=ending))
        rollouts.stats["episodes_ended"].labels(ending).inc()


async def delete(rollouts: Rollouts, session: str, authority: Authority) -> bool:
    """Every rollout that the session has had, but for earlier ones that have another owner."""
    async with rollouts.hold(session) as latest:
        owners = await rollouts.store.read(lambda database: database.owners_in(session))
        for rollout_id in owners:
            await rollouts.loader.until_loaded(rollout_id)
        # Those that have no record yet are only in memory.
        rollout = rollouts.cache.sessions.get(session) or latest
        while rollout is not None:
            owners[rollout.id] = rollout.setup.owner
            rollout = rollouts.cache.predecessors.get(rollout.id)
        if not owners:
            return False
        authority.require(owners[max(owners)], f"session {session!r:.80}")
        await rollouts.forget(sorted(one for one, owner in owners.items() if authority.may_change(owner)))
        return True
