"""`--policy rollout_aware`: letting a rollout onto a worker only while its KV cache can keep it between turns.

With more rollouts than fit, each one's cache is evicted while it waits for a tool, and every turn reads its whole
history again. It is quicker to finish some first. So a resident's turn goes straight to its worker, and any other waits
here for room. Rollouts grow, so a cache that gets too full sets its smallest idle residents aside.
"""

import asyncio
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from slime_router.fleet.placement import Place
from slime_router.fleet.residency import Block, KvCache, Resident, blocks_of
from slime_router.fleet.turn_stats import TurnStats
from slime_router.stats import Stats

# Shares of a cache's capacity. Between the two, residents have room to grow.
ADMIT_BELOW = 0.8
SET_ASIDE_ABOVE = 0.95
# A worker that is running less than this has time to spare for reading prompts again.
UNDERUSED_BELOW = 0.15
# While fewer turns than this follow another, there is nothing to keep, and nothing waits.
LEAST_RETURNING = 0.1
# Then a request has its turn without becoming a resident, well before an SDK gives up on it.
LONGEST_WAIT_SECONDS = 240
TICK_SECONDS = 0.02
MAX_PASSED_OVER = 32


class QueueOrder(NamedTuple):
    longest_first: int
    arrival: int


FIRST = QueueOrder(0, 0)


@dataclass(eq=False)
class Lease:
    """One attempt's claim on a KV cache."""

    rollout: int
    length: int  # Of its prompt; once it has run, with its reply.
    first_prompt: Callable[[], bytes]
    has_begun: bool
    drains: bool  # An abort would be its answer, so `abort_all` ends its wait.
    places: Callable[[], Collection[Place]] = tuple
    preferred: Place | None = None
    place: Place | None = None  # Once it is admitted.
    news: asyncio.Future[None] | None = None  # Done when it is admitted, or drained.
    is_drained: bool = False
    waiting_since: float = 0.0
    order: QueueOrder = FIRST
    resident: Resident | None = None
    blocks: tuple[Block, ...] = ()
    is_visitor: bool = False


@dataclass
class Admission:
    capacity_of: Callable[[Place], int]  # In tokens; 0 if it is unknown, and then nothing waits for it.
    stats: Stats
    shards: int = 1
    turn_stats: TurnStats = field(default_factory=TurnStats)
    caches: dict[Place, KvCache] = field(default_factory=lambda: defaultdict(KvCache))
    waiting: dict[Lease, None] = field(default_factory=dict)  # The longest waiting first.

    def __post_init__(self) -> None:
        self._residents: dict[int, tuple[Place, Resident]] = {}
        self._line: list[Lease] = []  # Those that have begun, the longest first; then new ones as they came.
        self._arrivals = count()
        self._ticking: asyncio.TimerHandle | None = None

    @staticmethod
    def _now() -> float:
        return asyncio.get_running_loop().time()

    def ask(self, lease: Lease, preferred: Place) -> None:
        """Gives the lease its `place` at once, or else `news` to wait for. `preferred` is `cache_aware`'s choice."""
        lease.preferred = preferred
        self._forget_ended(preferred)
        home, resident = self._residents.get(lease.rollout, (None, None))
        lease.blocks = resident.blocks if resident else blocks_of(lease.first_prompt())
        if home == preferred or (not self._line and self._has_room(preferred, lease)):
            self._admit(lease, preferred)
        elif home is not None and home in lease.places():
            self._admit(lease, home)
        else:
            self._join_line(lease)

    def _join_line(self, lease: Lease) -> None:
        lease.news = asyncio.get_running_loop().create_future()
        lease.waiting_since = self._now()
        longest_first = -lease.length if lease.has_begun else 0
        lease.order = QueueOrder(longest_first, next(self._arrivals))
        self.waiting[lease] = None
        insort(self._line, lease, key=lambda lease: lease.order)
        if self._line[0] is lease:
            self._fill_all()
        if self._ticking is None:
            self._ticking = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def give_up(self, lease: Lease) -> None:
        self._leave_line(lease)
        place, resident = lease.place, lease.resident
        lease.place = lease.resident = lease.news = None
        if place is None or resident is None:
            return
        resident.cache.update(resident, lease.length, -1, self._now())
        if not resident.running and self._residents.get(lease.rollout, (None, None))[1] is not resident:
            resident.cache.remove(resident)  # A visitor, or it has moved or ended meanwhile.
        self._fill(place)

    def end(self, rollout: int) -> None:
        """It was rewarded or deleted."""
        place = self._evict(rollout)
        if place is not None:
            self._fill(place)

    def drain(self) -> None:
        """A trainer has sent `abort_all` to a worker. What waits here fares as if it had been there."""
        for lease in [lease for lease in self.waiting if lease.drains]:
            lease.is_drained = True
            self._leave_line(lease)

    def waiting_by_worker(self) -> Counter[str]:
        return Counter(lease.preferred.address for lease in self.waiting if lease.preferred)

    def usage(self) -> list[tuple[Place, int]]:
        """For the other shards."""
        for place in self.caches:
            self._forget_ended(place)
        return [(place, round(cache.tokens(self.turn_stats.returning))) for place, cache in self.caches.items()]

    def note_elsewhere(self, usage: Iterable[tuple[Place, int]]) -> None:
        for cache in self.caches.values():
            cache.elsewhere = 0
        for place, tokens in usage:
            self.caches[place].elsewhere += tokens

    def _limit(self, place: Place) -> float:
        """What the other shards leave, and at least a fair share."""
        capacity = self.capacity_of(place)
        return max(capacity - self.caches[place].elsewhere / ADMIT_BELOW, capacity / self.shards)

    def _has_room(self, place: Place, lease: Lease) -> bool:
        cache, turn_stats, limit = self.caches[place], self.turn_stats, self._limit(place)
        if not limit or turn_stats.returning < LEAST_RETURNING:
            return True
        if cache.running_tokens < UNDERUSED_BELOW * limit:
            return True
        wanted = cache.cost(lease.length, lease.blocks) + turn_stats.reply_tokens
        return cache.tokens(turn_stats.returning) + wanted <= ADMIT_BELOW * limit

    def _admit(self, lease: Lease, place: Place) -> None:
        cache = self.caches[place]
        home, resident = self._residents.get(lease.rollout, (None, None))
        if resident is None or home != place:
            self._evict(lease.rollout)
            resident = cache.add(lease.rollout, lease.blocks)
            if not lease.is_visitor:
                self._residents[lease.rollout] = place, resident
        cache.update(resident, lease.length + round(self.turn_stats.reply_tokens), +1, self._now())
        lease.place, lease.resident = place, resident
        self._leave_line(lease)
        limit = self._limit(place)
        while limit and cache.idle and cache.tokens(self.turn_stats.returning) > SET_ASIDE_ABOVE * limit:
            self._evict(min(cache.idle, key=lambda resident: resident.length).rollout)

    def _evict(self, rollout: int) -> Place | None:
        place, resident = self._residents.pop(rollout, (None, None))
        if resident is not None and not resident.running:
            resident.cache.remove(resident)
        return place

    def _leave_line(self, lease: Lease) -> None:
        if lease not in self.waiting:
            return
        del self.waiting[lease]
        del self._line[bisect_left(self._line, lease.order, key=lambda lease: lease.order)]
        waited = self._now() - lease.waiting_since
        if waited > TICK_SECONDS / 10:
            self.stats["admission_waits"] += 1
            self.stats["admission_wait_ms"] += round(1000 * waited)
        assert lease.news is not None
        lease.news.set_result(None)

    def _forget_ended(self, place: Place) -> None:
        idle, oldest = self.caches[place].idle, self._now() - self.turn_stats.longest_gap
        while idle and next(iter(idle)).idle_since < oldest:
            self._evict(next(iter(idle)).rollout)

    def _fill(self, place: Place) -> None:
        self._forget_ended(place)
        while self._line and self._has_room(place, self._line[0]):
            lease = next((lease for lease in islice(self._line, MAX_PASSED_OVER) if place in lease.places()), None)
            if lease is None or not self._has_room(place, lease):
                return
            self._admit(lease, place)

    def _fill_all(self) -> None:
        first = self._line[0]
        places = sorted(first.places(), key=lambda place: (place != first.preferred, self.caches[place].tokens()))
        for place in places:
            self._fill(place)
        if not places:
            self._leave_line(first)  # So that placing it again tells it why there is no worker.

    def _tick(self) -> None:
        self._ticking = None
        while self.waiting and self._now() - next(iter(self.waiting)).waiting_since > LONGEST_WAIT_SECONDS:
            lease = next(iter(self.waiting))
            lease.is_visitor = True
            places = lease.places()
            if places:
                self._admit(lease, min(places, key=lambda place: self.caches[place].running_tokens))
            self._leave_line(lease)
        if self._line:
            self._fill_all()
        if self._line:
            self._ticking = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
