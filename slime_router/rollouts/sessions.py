"""An episode's start and end, other than by a reward: opening, suspending, timing out, cancelling and deleting."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from slime_router.rollouts.cache import CachedRollout
from slime_router.rollouts.model import WHOLE_ROLLOUT, Ending, Reward, Rollout, Setup, State, name_of
from slime_router.rollouts.records import RewardRecord, SetupRecord, SuspensionRecord
from slime_router.rollouts.rollouts import Rollouts

ENDED_AT_ONCE = 256
ENDED_KEY = b"ended"  # It is the digest of no key.


async def open_session(rollouts: Rollouts, session: str, setup: Setup) -> int:
    """Begin a rollout, which replaces any that the session has. Returns its id."""
    await rollouts.retention.require_room(is_new=True)
    async with rollouts.hold(session) as earlier:
        running_member = 0
        if earlier is not None and earlier.state is State.OPEN and earlier.labels.group_id is not None:
            running_member = earlier.id
            if not setup.declared and name_of(setup.group_id) == name_of(earlier.setup.group_id):
                setup = replace(setup, declared=earlier.setup.declared)  # It is a second try.
        deadline = None if setup.timeout is None else rollouts.deadlines.now() + setup.timeout
        with rollouts.cache.begin(rollouts.clock.next(), session) as rollout:
            await rollouts.commit(rollout, SetupRecord(setup, deadline), replaces=running_member)
        if earlier is not None:
            rollouts.deadlines.forget(earlier.id)
            rollouts.on_change(earlier)
        return rollout.id


@contextmanager
def begin_again(rollouts: Rollouts, earlier: CachedRollout) -> Iterator[CachedRollout]:
    """A session's next rollout, for when nobody has opened it. It keeps the key and the settings, but not the labels.

    Its setup is stored with its first record, since a request that is refused must leave the earlier one in place.
    """
    with rollouts.cache.begin(rollouts.clock.next(), earlier.session) as rollout:
        if earlier.was_opened:
            setup = replace(earlier.setup, group_id=None, metadata=b"null", declared=None)
            if earlier.is_cut_off:
                setup = replace(setup, key=ENDED_KEY)
            rollouts.cache.apply(rollout, SetupRecord(setup), stamp=0)
        if earlier.suspended_at is not None:
            rollouts.cache.apply(rollout, SuspensionRecord(True, earlier.suspended_at), stamp=0)
        yield rollout


async def suspend(rollouts: Rollouts, session: str, suspended: bool) -> Rollout | None:
    """Returns the session's rollout, if it has one."""
    async with rollouts.hold(session, create=suspended) as rollout:
        if rollout is None:
            return None
        async with rollouts.lock(rollout.id):
            if rollout.is_suspended != suspended and not rollout.is_cut_off:
                await rollouts.commit(rollout, SuspensionRecord(suspended, rollouts.deadlines.now()))
        return rollout


async def end(rollouts: Rollouts, ids: Sequence[int], ending: Ending) -> None:
    """Time out or cancel those of these rollouts that are still open."""
    for first in range(0, len(ids), ENDED_AT_ONCE):
        await asyncio.gather(*(_end(rollouts, rollout, ending) for rollout in ids[first : first + ENDED_AT_ONCE]))


async def _end(rollouts: Rollouts, rollout_id: int, ending: Ending) -> None:
    async with rollouts.hold(rollout_id) as rollout, rollouts.lock(rollout_id):
        if rollout is None or rollout.state is not State.OPEN or rollout.replaced:
            rollouts.deadlines.forget(rollout_id)
            return
        value = None
        if ending == "timeout":
            if not rollouts.deadlines.is_past(rollout):  # It was suspended meanwhile.
                return
            if rollout.setback != "infrastructure":
                value = rollout.setup.timeout_reward
        labels = rollout.labels
        reward = Reward(value or 0.0, labels.group_id, labels.metadata, labels.train, failed=value is None)
        await rollouts.commit(rollout, RewardRecord(WHOLE_ROLLOUT, reward, ending=ending))
        rollouts.stats[f"episodes_ended.{ending}"] += 1


async def delete(rollouts: Rollouts, session: str) -> bool:
    """Every rollout that the session has had."""
    async with rollouts.hold(session) as latest:
        ids = set(await rollouts.store.read(lambda database: database.rollouts_of(session)))
        for rollout_id in ids:
            await rollouts.loader.until_loaded(rollout_id)
        # Those that have no record yet are only in memory.
        rollout = rollouts.cache.sessions.get(session) or latest
        while rollout is not None:
            ids.add(rollout.id)
            rollout = rollouts.cache.rollouts.get(rollout.replaces)
        if ids:
            await rollouts.forget(sorted(ids))
        return bool(ids)
