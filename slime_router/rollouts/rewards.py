"""Giving a rollout a reward, or saying that its episode failed."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec import Struct

from slime_router.core.errors import RouterError
from slime_router.core.rows import Outcome
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.keys import Authority
from slime_router.rollouts.loader import Name
from slime_router.rollouts.model import (
    AS_OPENED,
    WHOLE_ROLLOUT,
    Fault,
    GroupId,
    Reward,
    Rollout,
    State,
    name_of,
    rollout_of,
)
from slime_router.rollouts.records import DeliveryRecord, RewardRecord
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.sessions import begin_again
from slime_router.rollouts.targets import TextOrTokens, target_of

OPEN_IT_FIRST = "if this is another episode, open it with PUT /sessions/{id} first"


class RewardUpdate(Struct, kw_only=True):
    """A reward as a trainer gave it. Where it is silent, the rollout keeps the labels that it has."""

    authority: Authority
    value: float | None  # None for an episode that failed.
    policy_reward: float | None = None  # What a failed episode gets instead, if the policy is at fault,
    or_lowest: bool = False  # unless its group has a lower reward.
    parts: dict[str, float] | None = None
    group_id: GroupId = None
    metadata: bytes | None = None
    train: bool | None = None
    finishes: bool = True
    replaces: bool = False  # It may change a rollout that has finished.
    timed_out: bool = False  # Whoever ran its agent has stopped it for taking too long.
    delivered: bool = False  # The trainer has the tokens already.


class Rewarded(Struct):
    rollout: int
    delivered: bool
    outcome: Outcome | None
    fault: Fault | None  # Of an episode that failed.
    finished: int  # The stamp, or 0.


class InFeed(NamedTuple):
    """How a finished rollout stands with its readers."""

    is_in_complete_group: bool = False
    is_passed: bool = False


def record_for(update: RewardUpdate, rollout: Rollout, turn: int) -> RewardRecord:
    labels = rollout.labels
    metadata = (rollout.rewards.get(turn) or labels).metadata if update.metadata is None else update.metadata
    is_policys_failure = update.value is None and not rollout.finished and rollout.fault == "policy"
    value = update.policy_reward if is_policys_failure else update.value
    reward = Reward(
        value=value or 0.0,
        group_id=labels.group_id if update.group_id is None else update.group_id,
        metadata=AS_OPENED if metadata == rollout.setup.metadata else metadata,
        train=labels.train if update.train is None else update.train,
        failed=value is None,
        parts=update.parts,
        at_most_lowest=is_policys_failure and update.or_lowest,
    )
    ending = None
    if not rollout.finished and update.timed_out:
        ending = State.TIMEOUT
    elif not rollout.finished and update.value is None:
        ending = State.FAILED
    return RewardRecord(turn, reward, update.finishes, ending, update.delivered)


def changes(update: RewardUpdate, rollout: Rollout, turn: int) -> bool:
    """Whether an update changes a rollout. Raises if it must not."""
    if not rollout.finished:
        return True
    if _is_given_already(update, rollout, turn):
        return False
    if rollout.state in (State.TIMEOUT, State.CANCELLED):
        if update.delivered:  # The trainer has its own rows and its own reward.
            return False
        why = "was cancelled, since its group was complete without it"
        if rollout.state is State.TIMEOUT:
            why = "timed out"
        raise RouterError(f"{rollout.name} takes no reward: it {why}", 409)
    if not update.replaces:
        advice = f"send replace: true to change that, or finish: false with every reward but the last; {OPEN_IT_FIRST}"
        raise RouterError(f"{rollout.name} has {'failed' if rollout.failed else 'a reward'} already: {advice}", 409)
    return True


def _is_given_already(update: RewardUpdate, rollout: Rollout, turn: int) -> bool:
    """A client that got no answer sends its reward again."""
    known = rollout.reward_of(turn)
    labels = known or rollout.labels
    if name_of(update.group_id) not in (None, name_of(labels.group_id)):
        return False
    if update.train not in (None, labels.train) or update.metadata not in (None, labels.metadata):
        return False
    if update.value is None:
        return rollout.is_cut_off and not (update.replaces and known)
    return known is not None and (update.value, update.parts) == (known.value, known.parts)


def _names_another_group(update: RewardUpdate, rollout: Rollout) -> bool:
    group = name_of(rollout.labels.group_id)
    return group is not None and name_of(update.group_id) not in (None, group)


def _moves(update: RewardUpdate, rollout: Rollout) -> bool:
    """Out of its group. Evaluations have groups of their own."""
    labels = rollout.labels
    changes_kind = labels.group_id is not None and update.train not in (None, labels.train)
    return changes_kind or _names_another_group(update, rollout)


class Rewards:
    """Each method returns None if there is no such target."""

    def __init__(self, rollouts: Rollouts, in_feed: Callable[[int], Awaitable[InFeed]]) -> None:
        self._rollouts = rollouts
        self._in_feed = in_feed

    async def give_by_content(
        self, trajectory: TextOrTokens, session: str | None, update: RewardUpdate
    ) -> Rewarded | None:
        rollouts = self._rollouts
        async with target_of(rollouts, trajectory, session) as target:
            if target.turn is None:
                return None
            turn = target.turn.turn.id
            rollouts.being_rewarded.add(turn)
            try:
                with Pins(rollouts.cache) as pins:
                    return await self._give(pins.add(rollout_of(target.turn.tree)), turn, update)
            finally:
                rollouts.being_rewarded.discard(turn)

    async def give_to_named(self, name: Name, turn: int, update: RewardUpdate) -> Rewarded | None:
        """`turn` is one turn of the rollout, or `WHOLE_ROLLOUT`."""
        async with self._rollouts.hold(name) as rollout:
            if rollout is None or not (rollout.turns or rollout.was_opened or rollout.finished):
                return None
            if turn != WHOLE_ROLLOUT and turn not in rollout.turns:
                return None
            return await self._give(rollout, turn, update)

    async def fail(self, session: str, update: RewardUpdate) -> Rewarded | None:
        """End a session without a reward of the trainer's. It may have failed before its first turn."""
        async with self._rollouts.hold(session, create=True) as rollout:
            assert rollout is not None
            with Pins(self._rollouts.cache) as pins:
                is_next_episode = rollout.finished and _names_another_group(update, rollout) and not update.replaces
                if is_next_episode and not rollout.setup.owner:  # The id was used again, and got no turn.
                    rollout = begin_again(self._rollouts, rollout, pins)
                return await self._give(rollout, WHOLE_ROLLOUT, update)

    async def _give(self, rollout: Rollout, turn: int, update: RewardUpdate) -> Rewarded | None:
        rollouts = self._rollouts
        async with rollouts.deciding(rollout):
            update.authority.require(rollout.setup.owner, rollout.name)
            fault = rollout.fault if update.value is None else None
            is_news, in_feed = changes(update, rollout, turn), InFeed()
            if is_news and rollout.finished:
                in_feed = await self._check_replacing(update, rollout)
            if rollout.state is State.DELETED:
                return None
            if is_news:
                await rollouts.commit(rollout, record_for(update, rollout, turn))
            elif update.delivered and not rollout.delivered:
                await rollouts.commit(rollout, DeliveryRecord())
            return Rewarded(
                rollout.id, rollout.delivered or in_feed.is_passed, rollout.outcome, fault, rollout.finished
            )

    async def _check_replacing(self, update: RewardUpdate, rollout: Rollout) -> InFeed:
        """A complete group keeps its members, and which of them have failed."""
        in_feed = await self._in_feed(rollout.id)
        is_settled = in_feed.is_in_complete_group or in_feed.is_passed or rollout.delivered
        leaves_or_joins = _moves(update, rollout) or (update.value is None) != rollout.failed
        if leaves_or_joins and is_settled and rollout.labels.group_id is not None:
            why = f"its group {rollout.labels.group_id!r:.80} is complete, or a trainer has it already"
            raise RouterError(f"{rollout.name} cannot be moved or failed now: {why}; {OPEN_IT_FIRST}", 409)
        return in_feed
