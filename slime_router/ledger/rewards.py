"""Finding what a reward was given for. It goes to that rollout, or to none."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from radix.cached import CachedTurn
from radix.index import Search
from radix.retrieval import ends_with
from radix.turn import WHOLE_ROLLOUT, Reward
from slime_router.ledger.ledger import Ledger
from slime_router.ledger.loader import Name


class TextTarget(NamedTuple):
    reach: int  # How many bytes of the text the best matches cover.
    turn: CachedTurn | None  # The one to reward.


def _awaits_reward(cached: CachedTurn) -> bool:
    rewards = cached.rollout.rewards
    return cached.leaf and cached.turn.id not in rewards and WHOLE_ROLLOUT not in rewards


@asynccontextmanager
async def target_of_text(ledger: Ledger, text: str, session: str | None) -> AsyncIterator[TextTarget]:
    """The latest unrewarded trajectory that the text covers to its end. Use it before the next await."""
    vocabulary = ledger.cache.vocabulary
    key = vocabulary.key(text.encode())
    async with ledger.find_text(key, Search(session, prefer=_awaits_reward, finished=True)) as matches:
        # Text after the last reply could be the later turns of a rollout that is no longer here.
        may_go_on = bool(session) or ledger.holds_every_rollout
        waiting = [match for match in matches if _awaits_reward(match.cached)]
        covered = [match.cached for match in waiting if ends_with(vocabulary, key, match, may_go_on)]
        chosen = max(covered, key=lambda cached: (not cached.continuations, cached.turn.id), default=None)
        yield TextTarget(max((match.end for match in matches), default=0), chosen)


async def reward_text(ledger: Ledger, text: str, session: str | None, reward: Reward) -> int | None:
    """Returns the id of the rollout that got it."""
    async with target_of_text(ledger, text, session) as target:
        if target.turn is None:
            return None
        await ledger.reward(target.turn.rollout, target.turn.turn.id, reward)
        return target.turn.rollout.id


async def reward_named(ledger: Ledger, name: Name, turn: int, reward: Reward) -> int | None:
    """Reward one turn of a rollout, or `WHOLE_ROLLOUT`. Returns the id of the rollout that got it."""
    async with ledger.hold(name) as rollout:
        if rollout is None or not rollout.turns:
            return None
        if turn != WHOLE_ROLLOUT and turn not in rollout.turns:
            return None
        await ledger.reward(rollout, turn, reward)
        return rollout.id
