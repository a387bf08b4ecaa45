"""The counts of one start of a set of tasks, and the rule for when it is broken."""

from collections import Counter, deque
from dataclasses import dataclass, field

from cachetools import LRUCache

from slime_router.runner.episode import Result

NEARLY_ALL = 0.9
# A run is broken if nearly all fail in this many groups that began one after another, and in this many episodes.
# Those that ended one after another would mislead, since failures are often quick.
GROUPS_JUDGED, EPISODES_JUDGED = 10, 32
RECENT_EPISODES = 256
MAX_REMEMBERED = 4096


@dataclass
class Tally:
    group_size: int
    total: int = 0  # Groups, like the next two.
    done: int = 0  # With those that were skipped.
    skipped: int = 0
    rewarded: int = 0  # Episodes, from here on.
    failed: int = 0
    timeouts: int = 0
    crashes: int = 0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    _causes: Counter[str] = field(default_factory=Counter)
    _failed_by_group: LRUCache[int, int] = field(default_factory=lambda: LRUCache(MAX_REMEMBERED))

    def note(self, order: int, result: Result) -> bool:
        """`order` numbers its group among those that were begun. Returns whether the run is broken."""
        self.timeouts += result.timed_out
        if result.grade:
            self.rewarded += 1
            self.recent.append(result.grade.reward)
            return False
        self.failed += 1
        if len(self._causes) < MAX_REMEMBERED or result.failure in self._causes:
            self._causes[result.failure] += 1
        self._failed_by_group[order] = self._failed_by_group.get(order, 0) + 1
        count = max(GROUPS_JUDGED, -(-EPISODES_JUDGED // self.group_size))
        failed = [self._failed_by_group.get(one, 0) for one in range(order - count + 1, order + count)]
        return any(sum(failed[first:][:count]) >= NEARLY_ALL * count * self.group_size for first in range(count))

    def is_new(self, cause: str) -> bool:
        return self._causes[cause] == 1

    @property
    def nearly_all_failed(self) -> bool:
        return bool(self.failed) and self.failed >= NEARLY_ALL * (self.failed + self.rewarded)

    @property
    def commonest_cause(self) -> str:
        return self._causes.most_common(1)[0][0]
