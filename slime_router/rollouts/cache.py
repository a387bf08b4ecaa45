"""The rollouts that are in memory, where prompts can find their turns. The store has them all.

A rollout can leave at any moment unless it is pinned, and every pin belongs to a `with` block.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Self

from msgspec.structs import replace

from radix.forest import Forest, NewTurn
from radix.tree import CachedTurn
from slime_router.rollouts.model import Rollout, TurnScores
from slime_router.rollouts.records import Record, ScoresRecord, TurnRecord, apply

# The Python objects around a rollout and around a reward, as measured by tracemalloc.
ROLLOUT_BYTES = 1100
REWARD_BYTES = 350
NO_SCORES = TurnScores()


class Cache:
    def __init__(self, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.forest = Forest()
        self.rollouts: dict[int, Rollout] = {}
        self.sessions: dict[str, Rollout] = {}  # The latest rollout of each.
        # By the id of a rollout that has no record yet: the one that it is to replace, which is pinned until then.
        self.predecessors: dict[int, Rollout] = {}
        self.on_evict: Callable[[Rollout], None] | None = None  # Called just before.
        self.evicted: Counter[str] = Counter()
        self._pins: dict[int, int] = {}
        self._sizes: dict[int, int] = {}  # Apart from the turns.
        self._own_bytes = 0
        # Those without a pin, the longest unused first. An open one is the likelier to be needed again.
        self._ended: OrderedDict[int, Rollout] = OrderedDict()
        self._open: OrderedDict[int, Rollout] = OrderedDict()

    @property
    def bytes_used(self) -> int:
        return self.forest.bytes_used + self._own_bytes

    def is_pinned(self, rollout_id: int) -> bool:
        return rollout_id in self._pins

    def _has(self, rollout: Rollout) -> bool:
        return self.rollouts.get(rollout.id) is rollout

    def pin(self, rollout: Rollout) -> None:
        self._leave_line(rollout)
        self._pins[rollout.id] = self._pins.get(rollout.id, 0) + 1

    def unpin(self, rollout: Rollout) -> None:
        """A rollout that has no record when its last pin ends is forgotten."""
        self._pins[rollout.id] -= 1
        if self._pins[rollout.id]:
            return
        del self._pins[rollout.id]
        if not self._has(rollout):
            return
        if not rollout.changed:
            self.drop(rollout)
            return
        line = self._ended if rollout.finished or rollout.replaced else self._open
        line[rollout.id] = rollout
        self._evict()

    def _leave_line(self, rollout: Rollout) -> None:
        self._open.pop(rollout.id, None)
        self._ended.pop(rollout.id, None)

    def begin(self, rollout_id: int, session: str, pins: "Pins") -> Rollout:
        """An empty rollout, pinned. With its first record it replaces the one that the session has."""
        earlier = self.sessions.get(session)
        if earlier is not None:
            self.predecessors[rollout_id] = earlier
            self.pin(earlier)
        rollout = Rollout(rollout_id, session)
        if session:
            self.sessions[session] = rollout
        return self._enter(rollout, pins)

    def begin_loading(self, rollout: Rollout, pins: "Pins") -> Rollout:
        """A stored rollout, pinned. Its turns are still to be added to the forest."""
        rollout.indexing, rollout.scores = "loading", dict.fromkeys(rollout.scores, NO_SCORES)
        if rollout.session and not rollout.replaced:
            self.sessions.setdefault(rollout.session, rollout)
        return self._enter(rollout, pins)

    def _enter(self, rollout: Rollout, pins: "Pins") -> Rollout:
        self.rollouts[rollout.id] = rollout
        self._measure(rollout)
        return pins.add(rollout)

    def apply(self, rollout: Rollout, record: Record, stamp: int, new: NewTurn | None = None) -> None:
        """`new` is a turn record's turn, with its spellings."""
        if not self._has(rollout):
            return
        if isinstance(record, ScoresRecord):  # Only readers need the values, and they read the store.
            record = replace(record, scores=NO_SCORES)
        apply(rollout, record, stamp)
        if new is not None:
            self.forest.add(rollout, new)
        if not isinstance(record, TurnRecord):
            self._measure(rollout)
        if rollout.changed and rollout.id in self.predecessors:
            self.unpin(self.predecessors.pop(rollout.id))

    def _measure(self, rollout: Rollout) -> None:
        size, setup = ROLLOUT_BYTES, rollout.setup
        for reward in rollout.rewards.values():
            size += REWARD_BYTES + len(reward.metadata) + sum(100 + len(name) for name in reward.parts or ())
        if rollout.was_opened:
            size += REWARD_BYTES + len(setup.metadata) + len(setup.sampling) + len(setup.template_arguments)
        self._own_bytes += size - self._sizes.get(rollout.id, 0)
        self._sizes[rollout.id] = size

    def drop(self, rollout: Rollout) -> None:
        if not self._has(rollout):
            return
        self._leave_line(rollout)
        del self.rollouts[rollout.id]
        if self.sessions.get(rollout.session) is rollout:
            del self.sessions[rollout.session]
        self._own_bytes -= self._sizes.pop(rollout.id)
        self.forest.remove(rollout)
        earlier = self.predecessors.pop(rollout.id, None)
        if earlier is not None:  # Nothing came of using its id again.
            if self._has(earlier) and not earlier.replaced:
                self.sessions.setdefault(earlier.session, earlier)
            self.unpin(earlier)

    def _evict(self) -> None:
        while self.bytes_used > self.max_bytes and (self._ended or self._open):
            rollout = next(iter((self._ended or self._open).values()))
            self.evicted.update(rollouts=1, turns=len(rollout.turns))
            if self.on_evict:
                self.on_evict(rollout)
            self.drop(rollout)


class Pins:
    """Keeps rollouts in memory until its `with` block ends."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._rollouts: list[Rollout] = []
        self._continued: list[CachedTurn] = []

    def add(self, rollout: Rollout) -> Rollout:
        if rollout not in self._rollouts[-2:]:
            self._cache.pin(rollout)
            self._rollouts.append(rollout)
        return rollout

    def go_on_from(self, cached: CachedTurn) -> None:
        """Meanwhile the turn counts as continued, so that an equal prompt prefers another equal turn."""
        cached.continuations += 1
        self._continued.append(cached)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for cached in self._continued:
            cached.continuations -= 1
        for rollout in reversed(self._rollouts):
            self._cache.unpin(rollout)
