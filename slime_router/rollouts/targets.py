"""Finding the trajectory that a text or its tokens spell, for a reward. It goes to that rollout, or to none."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from msgspec import Struct

from radix.index import Search
from radix.retrieval import ends_with
from radix.tree import CachedTurn
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import WHOLE_ROLLOUT, rollout_of
from slime_router.rollouts.rollouts import Rollouts


class TextOrTokens(Struct):
    """A whole trajectory."""

    key: str  # Its text, or its ids as `spell_ids` writes them.
    is_text: bool


class RewardTarget(NamedTuple):
    reach: int  # How many bytes of the key the best matches cover.
    turn: CachedTurn | None  # The one to reward.


@asynccontextmanager
async def target_of(rollouts: Rollouts, trajectory: TextOrTokens, session: str | None) -> AsyncIterator[RewardTarget]:
    """The latest trajectory that is covered to its end and awaits a reward. Use it before the next await."""
    forest, key = rollouts.forest, trajectory.key.encode()
    index = forest.by_text if trajectory.is_text else forest.by_ids
    if trajectory.is_text:
        key = forest.vocabulary.key(key)

    def is_free(cached: CachedTurn) -> bool:
        return cached.leaf and cached.turn.id not in rollouts.being_rewarded

    def has_no_reward(cached: CachedTurn) -> bool:
        rewards = rollout_of(cached.tree).rewards
        return is_free(cached) and cached.turn.id not in rewards and WHOLE_ROLLOUT not in rewards

    def is_first_choice(cached: CachedTurn) -> bool:
        return has_no_reward(cached) and not cached.tree.finished

    def awaits_reward(cached: CachedTurn) -> bool:
        return has_no_reward(cached) or (is_free(cached) and not cached.tree.finished)

    def promise(cached: CachedTurn) -> tuple[bool, bool, bool, int]:
        return not cached.tree.finished, has_no_reward(cached), not cached.continuations, cached.turn.id

    with Pins(rollouts.cache) as pins:
        if session:
            await rollouts.loader.pin(session, pins)
        search = Search(session, prefer=is_first_choice, finished=True)
        matches = await rollouts.finder.find(index, key, search, pins)
        # What follows the last reply could be the later turns of a rollout that is no longer here.
        may_go_on = bool(session) or not rollouts.retention.has_dropped_open
        waiting = [match for match in matches if awaits_reward(match.cached)]
        if trajectory.is_text:
            covered = [match.cached for match in waiting if ends_with(forest.vocabulary, key, match, may_go_on)]
        else:
            covered = [match.cached for match in waiting if match.whole and match.end == len(key)]
        chosen = max(covered, key=promise, default=None)
        yield RewardTarget(max((match.end for match in matches), default=0), chosen)
