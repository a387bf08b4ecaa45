"""The order of weight versions, and the epochs that they belong to.

A relaunched trainer counts its versions again, so its version 6 is not the earlier run's. Each launch is an epoch.
"""

import math
import time
from bisect import bisect_left, insort
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from radix.turn import DEFAULT_VERSION, Span, Turn
from slime_router.core.adapters import Adapters

DEFAULT = DEFAULT_VERSION
MAX_KNOWN = 10_000

Rank = tuple[int, float, int]  # The epoch, the version as a number, and for a name, when it was first seen.
OLDEST: Rank = (-1, 0, 0)
# By epoch and version: the next version, where the workers may have had it before the router was told.
ToldLate = dict[tuple[int, str], str]


def number_of(version: str) -> float | None:
    try:
        value = float(version)
    except ValueError:
        return None
    if not math.isfinite(value):
        return None
    return value


def _same_or_later(version: str, other: str) -> bool:
    number, other_number = number_of(version), number_of(other)
    if number is None or other_number is None:
        return version == other
    return number >= other_number


class EpochStart(Struct, frozen=True):
    version: str  # The one that the fleet went back to.
    time: float


class Age(Struct, frozen=True):
    """How old a reader allows a token to be."""

    min_version: str | None = None
    max_staleness: int | None = None
    allows_rolled_back: bool = True

    @property
    def is_bounded(self) -> bool:
        return self.min_version is not None or self.max_staleness is not None


class Weights(NamedTuple):
    """All that the age of a span depends on."""

    version: str
    newest: str
    epoch: int
    adapter_load: int

    @classmethod
    def of(cls, span: Span) -> "Weights":
        return cls(span.version, span.newest, span.epoch, span.adapter_load)


def with_doubts(turn: Turn, told_late: ToldLate) -> Turn:
    """The workers may have had the next weights for any time before the router was told of them."""
    if not told_late:
        return turn
    spans = (replace(span, through=told_late.get((span.epoch, span.newest), span.through)) for span in turn.spans)
    return replace(turn, spans=tuple(spans))


class SavedVersions(Struct):
    epoch: int
    current: str
    seen: list[tuple[int, str]]
    interrupted: tuple[int, str] | None = None
    outages: tuple[int, ...] = ()
    starts: dict[int, EpochStart] = {}
    adapters: Adapters = field(default_factory=Adapters)
    told_late: ToldLate = {}


class Epochs(Struct):
    """What one shard knows of them, for the others."""

    epoch: int
    current: str
    interrupted: tuple[int, str] | None
    outages: tuple[int, ...]
    starts: dict[int, EpochStart]


class Versions:
    """Orders by epoch, then as numbers where versions are numbers, else by first sight, with `default` oldest."""

    def __init__(self, saved: SavedVersions | None = None) -> None:
        self.epoch = 0
        self.current = DEFAULT  # The fleet's version.
        self._ranks: dict[tuple[int, str], Rank] = {}
        self._order: list[Rank] = []
        self._sightings = 0
        # The epoch and version before the fleet last went back, for as long as it has not moved on since.
        self._interrupted: tuple[int, str] | None = None
        self._outages: tuple[int, ...] = ()  # Epochs that turned out to be no relaunch. They are older than all.
        self._starts: dict[int, EpochStart] = {}  # Of each epoch but the first.
        self.adapters = saved.adapters if saved else Adapters()
        self.told_late = saved.told_late if saved else {}
        if saved:
            self.epoch, self.current = saved.epoch, saved.current
            self._interrupted, self._outages = saved.interrupted, saved.outages
            for epoch, version in saved.seen:
                self.rank(version, epoch)
                if epoch:  # Format 2 has no starts, but an epoch's first version was the first to be seen in it.
                    self._starts.setdefault(epoch, EpochStart(version, 0.0))
            self._starts |= saved.starts

    @property
    def state(self) -> tuple[object, ...]:
        """Changes whenever `save` would give something new."""
        return self.epoch, self.current, self._sightings, len(self._outages), len(self.told_late), self.adapters.state

    @property
    def lineage(self) -> str:
        """Changes whenever the trainer goes back to earlier weights, or to an earlier adapter."""
        return f"{self.epoch}.{self.adapters.rollbacks[-1][1] if self.adapters.rollbacks else 0}"

    def save(self) -> SavedVersions:
        seen, starts = list(self._ranks), dict(self._starts)
        adapters, late = self.adapters.copy(), dict(self.told_late)
        return SavedVersions(self.epoch, self.current, seen, self._interrupted, self._outages, starts, adapters, late)

    def note_told_late(self, earlier: str, later: str) -> None:
        if self.rank(earlier) < self.rank(later):
            self.told_late[self.epoch, earlier] = later
        if len(self.told_late) > MAX_KNOWN:
            del self.told_late[next(iter(self.told_late))]

    def is_too_old(self, weights: Weights, age: Age) -> bool:
        """Asking does not count as seeing a version."""
        if not age.allows_rolled_back and self.was_rolled_back(weights.newest, weights.epoch):
            return True
        if not age.allows_rolled_back and self.adapters.was_rolled_back(weights.adapter_load):
            return True
        if age.min_version is not None:
            rank = OLDEST if weights.epoch in self._outages else self._known_rank(weights.version, weights.epoch)
            if rank < self._known_rank(age.min_version, self.epoch):
                return True
        if age.max_staleness is None:
            return False
        loads_since = self.adapters.loads_since(weights.adapter_load)
        return max(self.staleness(weights.version, weights.epoch), loads_since) > age.max_staleness

    def was_rolled_back(self, version: str, epoch: int) -> bool:
        """Whether the fleet has since gone back to weights from before this version."""
        if epoch >= self.epoch or epoch in self._outages:
            return False
        later = (start for number, start in self._starts.items() if epoch < number and number not in self._outages)
        return any(self._known_rank(version, epoch) > self._known_rank(start.version, epoch) for start in later)

    def _known_rank(self, version: str, epoch: int) -> Rank:
        """As `rank`, but it does not count as seeing the version."""
        return self._ranks.get((epoch, version)) or self._place(epoch, version)

    def begin_epoch(self, version: str) -> None:
        """Every worker has gone back to `version`. That is a relaunch, unless `advance` finds it was an outage."""
        self._interrupted = self._interrupted or (self.epoch, self.current)
        self.epoch = max((self.epoch, *self._outages)) + 1
        self.current = version
        self._starts[self.epoch] = EpochStart(version, time.time())
        self._starts.pop(self.epoch - MAX_KNOWN, None)

    def advance(self, version: str, rejoined: bool = False) -> bool:
        """The fleet is now at `version`. Returns whether that ends an outage, and so restores the epoch before it.

        It does if workers with no version are given the one that was lost, or a later number: a relaunched trainer
        would count up to it instead. It also does if a worker that was out of reach has `rejoined` with it.
        """
        if version == self.current:
            return False
        interrupted = self._interrupted
        had_no_version = self.current == DEFAULT
        self._interrupted = None
        self.current = version
        if interrupted is None or not (had_no_version or rejoined):
            return False
        lost_epoch, lost_version = interrupted
        if not _same_or_later(version, lost_version):
            return False
        self._note_outages(range(lost_epoch + 1, self.epoch + 1))
        self._go_back_to(lost_epoch)
        return True

    def _note_outages(self, epochs: Iterable[int]) -> None:
        self._outages = tuple(sorted({*self._outages, *epochs})[-MAX_KNOWN:])

    def _go_back_to(self, epoch: int) -> None:
        self.epoch = epoch
        self._ranks = {name: rank for name, rank in self._ranks.items() if name[0] <= epoch}
        self._order = sorted(self._ranks.values())

    def epochs(self) -> Epochs:
        return Epochs(self.epoch, self.current, self._interrupted, self._outages, self._starts)

    def agree_with(self, other: Epochs) -> None:
        """Take on a relaunch or an outage that another shard saw, and this one missed.

        Only once both see the same version: until then, this one may be about to see it for itself.
        """
        if other.current != self.current:
            return
        self._note_outages(other.outages)
        latest = max({self.epoch, other.epoch}.difference(self._outages), default=self.epoch)
        if latest == self.epoch:
            return
        self._interrupted = other.interrupted
        self._starts |= other.starts
        if latest < self.epoch:
            self._go_back_to(latest)
        self.epoch = latest

    def reached(self, version: str) -> bool:
        """Whether this epoch has got as far as `version`. Asking does not count as seeing it."""
        return self._known_rank(version, self.epoch) <= self.rank(self.current)

    def rank(self, version: str, epoch: int | None = None) -> Rank:
        """A sort key. Asking about a version counts as seeing it."""
        if epoch is None:
            epoch = self.epoch
        if epoch in self._outages:
            return OLDEST
        if (epoch, version) not in self._ranks:
            self._see(epoch, version)
        return self._ranks[epoch, version]

    def _see(self, epoch: int, version: str) -> None:
        if len(self._ranks) >= MAX_KNOWN:
            first_seen = next(iter(self._ranks))
            del self._order[bisect_left(self._order, self._ranks.pop(first_seen))]
        rank = self._place(epoch, version)
        self._ranks[epoch, version] = rank
        self._sightings += 1
        insort(self._order, rank)

    def _place(self, epoch: int, version: str) -> Rank:
        if version == DEFAULT:
            return epoch, -math.inf, 0
        number = number_of(version)
        if number is not None:
            return epoch, number, 0
        # A name sorts just after everything seen so far in its epoch.
        start, end = bisect_left(self._order, (epoch,)), bisect_left(self._order, (epoch + 1,))
        highest = self._order[end - 1][1] if end > start else -math.inf
        return epoch, highest, self._sightings + 1

    def between(self, before: str, after: str) -> tuple[str, str]:
        """A span's `version` and `through`, for tokens sampled between two sightings of a worker's version."""
        if before == after or self.rank(before) > self.rank(after):
            return after, ""  # If it went back it has restarted, and did so before it got the request.
        return before, after

    def staleness(self, version: str, epoch: int) -> float:
        """How many updates lie between a version and the fleet's. Any other epoch is infinitely stale."""
        if epoch != self.epoch:
            return math.inf
        now = self.rank(self.current)
        then = self._known_rank(version, epoch)
        if then >= now:
            return 0
        number, current = number_of(version), number_of(self.current)
        if current is not None and version == DEFAULT:
            return max(current, 1)
        if current is not None and number is not None:
            return current - number
        return bisect_left(self._order, now) - bisect_left(self._order, then)
