"""Finding what a reward was given for. It goes to that rollout, or to none."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from msgspec import Struct

from radix.cached import CachedRollout, CachedTurn
from radix.index import Search
from radix.retrieval import ends_with
from radix.turn import WHOLE_ROLLOUT, GroupId, Reward, labels_of
from slime_router.errors import RouterError
from slime_router.ledger.ledger import Ledger
from slime_router.ledger.loader import Name


class Given(Struct):
    """A reward as a trainer gave it. Where it is silent, the rollout keeps what it has."""

    value: float | None  # None for an episode that failed.
    group_id: GroupId = None
    metadata: bytes | None = None
    train: bool | None = None

    def for_rollout(self, rollout: CachedRollout, turn: int) -> Reward:
        known = rollout.rewards.get(turn) or labels_of(rollout.rewards, rollout.setup)
        return Reward(
            value=self.value or 0.0,
            group_id=known.group_id if self.group_id is None else self.group_id,
            metadata=known.metadata if self.metadata is None else self.metadata,
            train=known.train if self.train is None else self.train,
            failed=self.value is None,
        )


class Spelling(Struct):
    """A whole trajectory."""

    key: str  # Its text, or its ids as `spell_ids` writes them.
    is_text: bool


class Target(NamedTuple):
    reach: int  # How many bytes of the key the best matches cover.
    turn: CachedTurn | None  # The one to reward.


def _awaits_reward(cached: CachedTurn) -> bool:
    rewards = cached.rollout.rewards
    return cached.leaf and cached.turn.id not in rewards and WHOLE_ROLLOUT not in rewards


@asynccontextmanager
async def target_of(ledger: Ledger, spelling: Spelling, session: str | None) -> AsyncIterator[Target]:
    """The latest unrewarded trajectory that is covered to its end. Use it before the next await."""
    cache, key = ledger.cache, spelling.key.encode()
    index = cache.by_text if spelling.is_text else cache.by_ids
    if spelling.is_text:
        key = cache.vocabulary.key(key)
    async with AsyncExitStack() as stack:
        if session:
            await stack.enter_async_context(ledger.hold(session))
        search = Search(session, prefer=_awaits_reward, finished=True)
        matches = await stack.enter_async_context(ledger.finder.find(index, key, search))
        # What follows the last reply could be the later turns of a rollout that is no longer here.
        may_go_on = bool(session) or ledger.holds_every_rollout
        waiting = [match for match in matches if _awaits_reward(match.cached)]
        if spelling.is_text:
            covered = [match.cached for match in waiting if ends_with(cache.vocabulary, key, match, may_go_on)]
        else:
            covered = [match.cached for match in waiting if match.whole and match.end == len(key)]
        chosen = max(covered, key=lambda cached: (not cached.continuations, cached.turn.id), default=None)
        yield Target(max((match.end for match in matches), default=0), chosen)


async def reward_spelled(ledger: Ledger, spelling: Spelling, session: str | None, given: Given) -> int | None:
    """Returns the id of the rollout that got it."""
    async with target_of(ledger, spelling, session) as target:
        if target.turn is None:
            return None
        rollout, turn = target.turn.rollout, target.turn.turn.id
        await ledger.reward(rollout, turn, given.for_rollout(rollout, turn))
        return rollout.id


async def reward_named(ledger: Ledger, name: Name, turn: int, given: Given) -> int | None:
    """Reward one turn of a rollout, or `WHOLE_ROLLOUT`. Returns the id of the rollout that got it."""
    async with ledger.hold(name) as rollout:
        if rollout is None or not rollout.turns:
            return None
        if turn != WHOLE_ROLLOUT and turn not in rollout.turns:
            return None
        await ledger.reward(rollout, turn, given.for_rollout(rollout, turn))
        return rollout.id


async def fail(ledger: Ledger, session: str, given: Given) -> int:
    """Finish a session without a reward. It may have failed before its first turn."""
    async with AsyncExitStack() as stack:
        rollout = await stack.enter_async_context(ledger.hold(session, create=True))
        assert rollout is not None
        group = labels_of(rollout.rewards, rollout.setup).group_id
        if rollout.finished and given.group_id is not None and group is not None and str(given.group_id) != str(group):
            rollout = stack.enter_context(ledger.begin_again(rollout))  # The id was used again, and got no turn.
        if not all(reward.failed for reward in rollout.rewards.values()):
            advice = "if this is another episode, open it with PUT /sessions/{id} first"
            raise RouterError(f"session {session!r:.80} has a reward, so it cannot have failed; {advice}", 409)
        await ledger.reward(rollout, WHOLE_ROLLOUT, given.for_rollout(rollout, WHOLE_ROLLOUT))
        return rollout.id
