"""How fast the trainer takes groups. Whoever starts them can tell from it which would be stale before their turn."""

import math
from collections import deque

from msgspec import Struct

from slime_router.core.demand import Demand
from slime_router.core.versions import Versions
from slime_router.rollouts.cursors import Cursor
from slime_router.rollouts.groups.readers import AdvantageOptions

REMEMBERED_UPDATES = 3
REMEMBERED_GROUPS = 32


class GroupResult(Struct):
    """What a trainer's page did with a group."""

    group: int  # 0 for a rollout that came too late for its group.
    position: int
    cause: str  # `taken`, or why it was skipped.
    rollouts: int
    sampled: int
    is_identical: bool
    workers: frozenset[str] = frozenset()  # Those that sampled it, if its members are identical.


class PageReport(Struct):
    """What one page has done for a reader."""

    reader: str
    start: int  # The position at which the page begins.
    cursor: Cursor  # Where the page ends.
    wanted: int = 0  # How many more groups it asked for than it got.
    results: list[GroupResult] = []
    choice: AdvantageOptions = AdvantageOptions()
    confirms: bool = False  # Nothing up to there was for it, so it need not show that it has the page.


class DemandMeter:
    """Measures the pace of one reader."""

    def __init__(self, versions: Versions) -> None:
        self.wanted = 0
        self.latest: deque[GroupResult] = deque(maxlen=REMEMBERED_GROUPS)
        self._versions = versions
        self._weights = versions.current, versions.epoch, versions.adapters.loads
        self._batches: deque[int] = deque(maxlen=REMEMBERED_UPDATES)
        self._updates = self._taken = 0
        self._stride = 1

    def note(self, results: list[GroupResult], wanted: int) -> None:
        self._follow_weights()
        self._taken += sum(result.cause == "taken" for result in results)
        self.latest += results
        self.wanted = wanted

    def demand(self, ready: int) -> Demand:
        self._follow_weights()
        batch = min(self._batches, default=self._taken + self.wanted)
        return Demand(self._updates, batch, self._stride, self._taken, self.wanted, ready)

    def _follow_weights(self) -> None:
        versions, (version, epoch, loads) = self._versions, self._weights
        self._weights = versions.current, versions.epoch, versions.adapters.loads
        if self._weights == (version, epoch, loads):
            return
        self._updates += 1
        staleness = max(versions.staleness(version, epoch), versions.adapters.loads_since(loads), 1)
        if self._taken and math.isfinite(staleness):
            self._batches.append(self._taken)
            self._stride = math.ceil(staleness)
        self._taken = 0
