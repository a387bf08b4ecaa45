"""How much a KV cache really keeps, going by what its replies say was cached.

A cache drops what was used least recently. So if a rollout's last turn is still there after some number of other
tokens were used, the cache holds at least that many, and if it is gone, fewer. That number is the turn's distance.
"""

from collections import OrderedDict
from typing import NamedTuple

from slime_router.fleet.residency import Block

REMEMBERED_ROLLOUTS, REMEMBERED_IN_ALL_CACHES = 2048, 32_768
WALKED_A_TURN = 64  # A distance takes a walk over the rollouts in use. With more than this, fewer turns are measured.
# A turn that proves the estimate wrong moves it this far towards its distance, on a logarithmic scale.
STEP = 0.25
ENOUGH_TURNS = 16  # If none of so many continuing turns found anything cached, the worker has no prefix cache.
FEWEST_ROLLOUTS = 3  # A cache that keeps fewer is not worth waiting for.


class Evidence(NamedTuple):
    tokens: float = 0.0  # The estimate. 0 until a turn has proved the worker's own figure wrong.
    empty_turns: int = 0  # Continuing turns that found nothing cached, or -1 once any turn has found something.
    missed_length: int = 0  # Of the latest turn that was evicted.

    def capacity(self, stated: int) -> float:
        """0 where holding rollouts back would gain nothing, or no limit is known."""
        if self.empty_turns >= ENOUGH_TURNS or 0 < self.tokens < FEWEST_ROLLOUTS * self.missed_length:
            return 0
        return self.tokens or stated

    def after_reply(self, cached: int, is_continuing: bool) -> "Evidence":
        if self.has_cached:
            return self
        return self._replace(empty_turns=-1 if cached else self.empty_turns + is_continuing)

    @property
    def has_cached(self) -> bool:
        return self.empty_turns < 0

    def estimate_is_below(self, stated: int, distance: float) -> bool:
        return 0 < (self.tokens or stated) < distance

    def after_hit(self, stated: int, distance: float) -> "Evidence":
        if not self.estimate_is_below(stated, distance):
            return self
        return self._replace(tokens=_towards(self.tokens or stated, distance))

    def after_miss(self, stated: int, distance: float, length: int) -> "Evidence":
        believed = self.tokens or stated
        if not self.has_cached or 0 < believed <= distance:
            return self
        return self._replace(tokens=_towards(believed, distance) if believed else distance, missed_length=length)


def _towards(believed: float, distance: float) -> float:
    return float(believed * (distance / believed) ** STEP)


class Use(NamedTuple):
    """A rollout's latest turn in a cache."""

    number: int  # Counts the cache's uses.
    blocks: tuple[Block, ...]  # Of its rollout's first prompt.
    first_prompt: int  # The tokens in those,
    own_tokens: int  # and those after them.
    prompt: int
    version: str  # At the turn's start. Other weights find none of its KV.


class Test(NamedTuple):
    """What a turn that is under way will show."""

    last: Use
    least_cached: int  # With fewer, its last turn was evicted.
    since: list[Use]  # That last turn, and the uses between it and this turn's start.


class Recency:
    """The rollouts that have used one cache, the latest last, whether or not they are still its residents."""

    def __init__(self) -> None:
        self.evidence = Evidence()
        self._uses: OrderedDict[int, Use] = OrderedDict()
        self._count = 0
        self._walked = 0  # What the last distance cost, less what turns since have paid off.

    def use(self, rollout: int, blocks: tuple[Block, ...], prompt: int, length: int, version: str) -> None:
        self._count += 1
        first_prompt = sum(block.tokens for block in blocks)
        self._uses[rollout] = Use(self._count, blocks, first_prompt, max(length - first_prompt, 0), prompt, version)
        self._uses.move_to_end(rollout)

    def forget_oldest(self, caches: int) -> None:
        while len(self._uses) > min(REMEMBERED_ROLLOUTS, REMEMBERED_IN_ALL_CACHES // caches):
            self._uses.popitem(last=False)

    def test_for(self, rollout: int, parents_prompt: int, page: int) -> Test | None:
        """Only a turn that goes on from its rollout's last says anything, and only about what no sibling shares.

        It goes by prompts alone, since a prefill worker has no replies, and a hybrid model may keep no state for them.
        """
        last = self._uses.get(rollout)
        self._walked = max(self._walked - WALKED_A_TURN, 0)
        if last is None or last.prompt != parents_prompt or self._walked:
            return None
        own = last.prompt - last.first_prompt
        if own < 2 * page:
            return None
        return Test(last, last.prompt - own // 2, self.since(rollout, last))

    def since(self, rollout: int, last: Use) -> list[Use]:
        since = [last]
        for other, use in reversed(self._uses.items()):
            if use.number <= last.number:
                break
            if other != rollout:
                since.append(use)
        self._walked += len(since)
        return since


def distance_over(uses: list[Use]) -> int:
    """The tokens of these uses. A start that several first prompts share counts once, which is costly to work out."""
    first_prompts = {use.blocks[-1]: use.blocks for use in uses}
    shared = sum(block.tokens for block in set().union(*first_prompts.values()))
    return shared + sum(use.own_tokens for use in uses)


def distance_bound(uses: list[Use]) -> int:
    """A cheap upper bound on `distance_over`: the tokens of these uses if they shared nothing."""
    return sum(use.first_prompt + use.own_tokens for use in uses)
