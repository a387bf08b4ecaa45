"""How fast the trainer takes groups. Whoever starts them can tell from it which would be stale before their turn."""

import math
from collections import deque

from msgspec import Struct

from slime_router.rollouts.groups.table import Choice
from slime_router.versions import Versions

REMEMBERED_UPDATES = 3


class Fate(Struct):
    """What a trainer's page did with a group."""

    group: int
    cause: str  # `taken`, or why it was skipped.
    rollouts: int
    sampled: int
    is_identical: bool


class Reading(Struct):
    """One look at `GET /groups`."""

    size: int
    marks: dict[int, int]  # Where its cursor stands afterwards.
    taken: int
    wanted: int  # How many more it asked for than it got.
    bounds_age: bool
    fates: list[Fate] = []
    choice: Choice = Choice()


class Demand(Struct):
    """All counts are of groups."""

    updates: int  # Of the weights, since the router started.
    batch: int  # What the trainer takes from one update to the next; 0 until it has asked.
    stride: int  # The staleness that one update adds.
    taken: int  # Since the last update.
    wanted: int  # It waits for these now.
    ready: int  # Complete, and not yet read.


class DemandMeter:
    def __init__(self, versions: Versions) -> None:
        self.latest: Reading | None = None
        self._versions = versions
        self._weights = versions.current, versions.epoch, versions.adapters.loads
        self._batches: deque[int] = deque(maxlen=REMEMBERED_UPDATES)
        self._updates = self._taken = 0
        self._stride = 1

    def is_the_trainers(self, reading: Reading) -> bool:
        """Once a reader has bounded staleness, those that do not are taken for onlookers."""
        return reading.bounds_age or not (self.latest and self.latest.bounds_age)

    def note(self, reading: Reading) -> None:
        self._follow_weights()
        self.latest = reading
        self._taken += reading.taken

    def demand(self, ready: int) -> Demand:
        self._follow_weights()
        wanted = self.latest.wanted if self.latest else 0
        batch = min(self._batches, default=self._taken + wanted)
        return Demand(self._updates, batch, self._stride, self._taken, wanted, ready)

    def _follow_weights(self) -> None:
        versions, (version, epoch, loads) = self._versions, self._weights
        self._weights = versions.current, versions.epoch, versions.adapters.loads
        if self._weights == (version, epoch, loads):
            return
        self._updates += 1
        staleness = max(versions.staleness(version, epoch), versions.adapters.loads - loads, 1)
        if self._taken and math.isfinite(staleness):
            self._batches.append(self._taken)
            self._stride = math.ceil(staleness)
        self._taken = 0
