"""Giving a rollout a reward, or saying that its episode failed."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from msgspec import Struct

from slime_router.errors import RouterError
from slime_router.rollouts import delivery
from slime_router.rollouts.cache import CachedRollout
from slime_router.rollouts.loader import Name
from slime_router.rollouts.model import WHOLE_ROLLOUT, Ending, Fault, GroupId, Outcome, Reward, Rollout, State, name_of
from slime_router.rollouts.records import RewardRecord
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.sessions import begin_again
from slime_router.rollouts.targets import Spelling, target_of

OPEN_IT_FIRST = "if this is another episode, open it with PUT /sessions/{id} first"


class RewardUpdate(Struct, kw_only=True):
    """A reward as a trainer gave it. Where it is silent, the rollout keeps the labels that it has."""

    value: float | None  # None for an episode that failed.
    policy_reward: float | None = None  # What a failed episode gets instead, if the policy is at fault.
    parts: dict[str, float] | None = None
    group_id: GroupId = None
    metadata: bytes | None = None
    train: bool | None = None
    finishes: bool = True
    timed_out: bool = False  # Whoever ran its agent has stopped it for taking too long.
    delivered: bool = False  # The trainer has the tokens already.


class Rewarded(Struct):
    rollout: int
    delivered: bool
    outcome: Outcome | None
    fault: Fault | None  # Of an episode that failed.


def record_for(update: RewardUpdate, rollout: Rollout, turn: int) -> RewardRecord:
    labels = rollout.labels
    own = rollout.rewards.get(turn) or labels
    value = update.value
    if value is None and rollout.state is State.OPEN and rollout.fault == "policy":
        value = update.policy_reward
    reward = Reward(
        value=value or 0.0,
        group_id=labels.group_id if update.group_id is None else update.group_id,
        metadata=own.metadata if update.metadata is None else update.metadata,
        train=labels.train if update.train is None else update.train,
        failed=value is None,
        parts=update.parts,
    )
    ending: Ending | None = None
    if not rollout.finished and update.timed_out:
        ending = "timeout"
    elif not rollout.finished and update.value is None:
        ending = "failed"
    return RewardRecord(turn, reward, update.finishes, ending)


def _names_another_group(update: RewardUpdate, rollout: Rollout) -> bool:
    group = name_of(rollout.labels.group_id)
    return group is not None and name_of(update.group_id) not in (None, group)


class Rewards:
    """Each method returns None if there is no such target."""

    def __init__(self, rollouts: Rollouts, is_in_complete_group: Callable[[int], Awaitable[bool]]) -> None:
        self._rollouts = rollouts
        self._is_in_complete_group = is_in_complete_group

    async def give_to_spelled(self, spelling: Spelling, session: str | None, update: RewardUpdate) -> Rewarded | None:
        rollouts = self._rollouts
        async with target_of(rollouts, spelling, session) as target:
            if target.turn is None:
                return None
            turn = target.turn.turn.id
            rollouts.being_rewarded.add(turn)
            try:
                with rollouts.cache.pinned(rollouts.cache.owner(target.turn.tree)) as rollout:
                    return await self._give(rollout, turn, update)
            finally:
                rollouts.being_rewarded.discard(turn)

    async def give_to_named(self, name: Name, turn: int, update: RewardUpdate) -> Rewarded | None:
        """`turn` is one turn of the rollout, or `WHOLE_ROLLOUT`."""
        async with self._rollouts.hold(name) as rollout:
            if rollout is None or not (rollout.turns or rollout.was_opened):
                return None
            if turn != WHOLE_ROLLOUT and turn not in rollout.turns:
                return None
            if turn == WHOLE_ROLLOUT and self._seems_another_episode(update, rollout):
                why = "has a reward from before the weights moved, in another group"
                raise RouterError(f"session {rollout.session!r:.80} {why}; {OPEN_IT_FIRST}", 409)
            return await self._give(rollout, turn, update)

    def _seems_another_episode(self, update: RewardUpdate, rollout: Rollout) -> bool:
        """An agent that died before its first call leaves no trace in a session that nobody opened."""
        reward, last = rollout.reward_of(WHOLE_ROLLOUT), next(reversed(rollout.turns.values()), None)
        if rollout.was_opened or not rollout.finished or reward is None or last is None or not last.spans:
            return False
        is_older = last.spans[-1].newest != self._rollouts.versions.current
        return is_older and reward.value != update.value and _names_another_group(update, rollout)

    async def fail(self, session: str, update: RewardUpdate) -> Rewarded | None:
        """End a session without a reward of the trainer's. It may have failed before its first turn."""
        async with self._rollouts.hold(session, create=True) as rollout:
            assert rollout is not None
            with ExitStack() as pins:
                if rollout.finished and _names_another_group(update, rollout):
                    # The id was used again, and got no turn.
                    rollout = pins.enter_context(begin_again(self._rollouts, rollout))
                return await self._give(rollout, WHOLE_ROLLOUT, update)

    async def _give(self, rollout: CachedRollout, turn: int, update: RewardUpdate) -> Rewarded | None:
        await self._refuse_leaving_a_complete_group(rollout, update)  # It may wait for this very rollout's lock.
        async with self._rollouts.lock(rollout.id):
            if rollout.state is State.GONE:
                return None
            was_delivered = rollout.state is State.DELIVERED
            fault = rollout.fault if update.value is None else None
            commits = []
            if _takes(rollout, turn, update):
                commits.append(self._rollouts.commit(rollout, record_for(update, rollout, turn)))
            if update.delivered:
                commits.append(delivery.mark_delivered(self._rollouts, [rollout.id]))
            await asyncio.gather(*commits)
            return Rewarded(
                rollout.id, was_delivered or (update.delivered and rollout.is_ready), rollout.outcome, fault
            )

    async def _refuse_leaving_a_complete_group(self, rollout: Rollout, update: RewardUpdate) -> None:
        labels = rollout.labels
        changes_kind = labels.group_id is not None and update.train not in (None, labels.train)
        if not rollout.finished or not (_names_another_group(update, rollout) or changes_kind):
            return
        if rollout.state is State.DELIVERED or await self._is_in_complete_group(rollout.id):
            why = f"its group {labels.group_id!r:.80} is complete, or a trainer has it already"
            raise RouterError(f"rollout {rollout.id:x} cannot be moved: {why}; {OPEN_IT_FIRST}", 409)


def _takes(rollout: Rollout, turn: int, update: RewardUpdate) -> bool:
    """Whether an update changes a rollout. Raises if it must not."""
    name = f"session {rollout.session!r:.80}" if rollout.session else f"rollout {rollout.id:x}"
    if update.value is None and turn == WHOLE_ROLLOUT:
        if rollout.ending == "rewarded":
            raise RouterError(f"{name} has a reward, so it cannot have failed; {OPEN_IT_FIRST}", 409)
        return rollout.ending is None or (rollout.ending == "failed" and rollout.failed)
    if rollout.ending in ("timeout", "cancelled") and not update.delivered:
        why = "timed out" if rollout.ending == "timeout" else "was cancelled, since its group was complete without it"
        raise RouterError(f"{name} takes no reward: it {why}", 409)
    return rollout.ending not in ("timeout", "cancelled")
