"""The order of weight versions."""

import math
from bisect import bisect_left, insort

from msgspec import Struct

DEFAULT = "default"
MAX_KNOWN = 10_000

Rank = tuple[int, float, int]


def _number(version: str) -> float | None:
    try:
        value = float(version)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


class SavedVersions(Struct):
    epoch: int
    current: str
    seen: list[tuple[int, str]]


class Versions:
    """Orders by epoch, then as numbers where versions are numbers, else by first sight, with `default` oldest."""

    def __init__(self, saved: SavedVersions | None = None) -> None:
        self.epoch = 0
        self.current = DEFAULT  # The fleet's version.
        self._ranks: dict[tuple[int, str], Rank] = {}
        self._order: list[Rank] = []
        self._sightings = 0
        if saved:
            self.epoch, self.current = saved.epoch, saved.current
            for epoch, version in saved.seen:
                self.rank(version, epoch)

    @property
    def state(self) -> tuple[int, str, int]:
        """Changes whenever `save` would give something new."""
        return self.epoch, self.current, self._sightings

    def save(self) -> SavedVersions:
        return SavedVersions(self.epoch, self.current, list(self._ranks))

    def reached(self, version: str) -> bool:
        """Whether this epoch has got as far as `version`. Asking does not count as seeing it."""
        return (self._ranks.get((self.epoch, version)) or self._place(self.epoch, version)) <= self.rank(self.current)

    def rank(self, version: str, epoch: int | None = None) -> Rank:
        """A sort key. Asking about a version counts as seeing it."""
        name = (self.epoch if epoch is None else epoch, version)
        if (rank := self._ranks.get(name)) is None:
            if len(self._ranks) >= MAX_KNOWN:
                self._order.remove(self._ranks.pop(next(iter(self._ranks))))
            rank = self._ranks[name] = self._place(*name)
            self._sightings += 1
            insort(self._order, rank)
        return rank

    def _place(self, epoch: int, version: str) -> Rank:
        if version == DEFAULT:
            return epoch, -math.inf, 0
        if (number := _number(version)) is not None:
            return epoch, number, 0
        # A name sorts just after everything seen so far in its epoch.
        highest = max((rank[1] for rank in self._order if rank[0] == epoch), default=-math.inf)
        return epoch, highest, self._sightings + 1

    def oldest_kept(self, keep: int) -> Rank:
        """The rank of the oldest among the newest `keep` versions."""
        return self._order[-keep] if len(self._order) >= keep else (-1, 0, 0)

    def staleness(self, version: str, epoch: int) -> float:
        """How many updates lie between a version and the fleet's. An earlier epoch is infinitely stale."""
        if epoch < self.epoch:
            return math.inf
        then, now = self.rank(version, epoch), self.rank(self.current)
        if then >= now:
            return 0
        if (current := _number(self.current)) is not None:
            if version == DEFAULT:
                return max(current, 1)
            if (number := _number(version)) is not None:
                return current - number
        return bisect_left(self._order, now) - bisect_left(self._order, then)
