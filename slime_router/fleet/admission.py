"""`--policy rollout_aware`: letting a rollout onto a worker only while its KV cache can keep it between turns.

With more rollouts than fit, each one's cache is evicted while it waits for a tool, and every turn reads its whole
history again. It is quicker to finish some first. So a resident's turn goes straight to its worker, and any other waits
here for room. Rollouts grow, so a cache that gets too full sets its smallest idle residents aside.
"""

import asyncio
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice

from slime_router.fleet.habits import Habits
from slime_router.fleet.placement import Place
from slime_router.fleet.residency import Block, KvCache, Resident, blocks_of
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
# The aborts of one `abort_all` arrive within this time.
ABORT_WINDOW_SECONDS = 0.25
MAX_PASSED_OVER = 32


@dataclass(eq=False)
class Seat:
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
    drained_by: str = ""  # The address of the worker that was aborted.
    waiting_since: float = 0.0
    order: tuple[float, int] = (0, 0)
    resident: Resident | None = None
    blocks: tuple[Block, ...] = ()
    is_visitor: bool = False


@dataclass
class AbortWindow:
    ends: float
    running: int
    aborted: int = 0


@dataclass
class Admission:
    capacity_of: Callable[[Place], int]  # In tokens; 0 if it is unknown, and then nothing waits for it.
    stats: Stats
    shards: int = 1
    habits: Habits = field(default_factory=Habits)
    caches: dict[Place, KvCache] = field(default_factory=lambda: defaultdict(KvCache))
    waiting: dict[Seat, None] = field(default_factory=dict)  # The longest waiting first.

    def __post_init__(self) -> None:
        self._residents: dict[int, tuple[Place, Resident]] = {}
        self._line: list[Seat] = []  # Those that have begun, the longest first; then new ones as they came.
        self._arrivals = count()
        self._windows: dict[str, AbortWindow] = {}
        self._ticking: asyncio.TimerHandle | None = None

    @staticmethod
    def _now() -> float:
        return asyncio.get_running_loop().time()

    @contextmanager
    def holding(self, seat: Seat) -> Iterator[None]:
        """Whatever the seat gets, or waits for, is given up when the block ends."""
        try:
            yield
        finally:
            self.give_up(seat)

    def ask(self, seat: Seat, preferred: Place) -> None:
        """Gives the seat its `place` at once, or else `news` to wait for. `preferred` is `cache_aware`'s choice."""
        seat.preferred = preferred
        self._forget_ended(preferred)
        home, resident = self._residents.get(seat.rollout, (None, None))
        seat.blocks = resident.blocks if resident else blocks_of(seat.first_prompt())
        if home == preferred or (not self._line and self._has_room(preferred, seat)):
            self._admit(seat, preferred)
        elif home is not None and home in seat.places():
            self._admit(seat, home)
        else:
            self._join_line(seat)

    def _join_line(self, seat: Seat) -> None:
        seat.news = asyncio.get_running_loop().create_future()
        seat.waiting_since = self._now()
        seat.order = -seat.length * seat.has_begun, next(self._arrivals)
        self.waiting[seat] = None
        insort(self._line, seat, key=lambda seat: seat.order)
        if self._line[0] is seat:
            self._fill_all()
        if self._ticking is None:
            self._ticking = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def give_up(self, seat: Seat) -> None:
        self._leave_line(seat)
        place, resident = seat.place, seat.resident
        seat.place = seat.resident = seat.news = None
        if place is None or resident is None:
            return
        resident.cache.update(resident, seat.length, -1, self._now())
        if not resident.running and self._residents.get(seat.rollout, (None, None))[1] is not resident:
            resident.cache.remove(resident)  # A visitor, or it has moved or ended meanwhile.
        self._fill(place)

    def end(self, rollout: int) -> None:
        """It was rewarded or deleted."""
        place = self._evict(rollout)
        if place is not None:
            self._fill(place)

    def note_abort(self, address: str, running: int) -> None:
        """A worker aborted an attempt unasked. If it aborts most of those `running`, a trainer has sent `abort_all`."""
        window = self._windows.get(address)
        if window is None or window.ends < self._now():
            window = self._windows[address] = AbortWindow(self._now() + ABORT_WINDOW_SECONDS, running)
        window.aborted += 1
        if 2 * window.aborted <= window.running:
            return
        for seat in [seat for seat in self.waiting if seat.drains]:
            seat.drained_by = address
            self._leave_line(seat)

    def waiting_by_worker(self) -> Counter[str]:
        return Counter(seat.preferred.address for seat in self.waiting if seat.preferred)

    def usage(self) -> list[tuple[Place, int]]:
        """For the other shards."""
        for place in self.caches:
            self._forget_ended(place)
        return [(place, round(cache.tokens(self.habits.returning))) for place, cache in self.caches.items()]

    def note_elsewhere(self, usage: Iterable[tuple[Place, int]]) -> None:
        for cache in self.caches.values():
            cache.elsewhere = 0
        for place, tokens in usage:
            self.caches[place].elsewhere += tokens

    def _limit(self, place: Place) -> float:
        """What the other shards leave, and at least a fair share."""
        capacity = self.capacity_of(place)
        return max(capacity - self.caches[place].elsewhere / ADMIT_BELOW, capacity / self.shards)

    def _has_room(self, place: Place, seat: Seat) -> bool:
        cache, habits, limit = self.caches[place], self.habits, self._limit(place)
        if not limit or habits.returning < LEAST_RETURNING:
            return True
        if cache.running_tokens < UNDERUSED_BELOW * limit:
            return True
        wanted = cache.cost(seat.length, seat.blocks) + habits.reply_tokens
        return cache.tokens(habits.returning) + wanted <= ADMIT_BELOW * limit

    def _admit(self, seat: Seat, place: Place) -> None:
        cache = self.caches[place]
        home, resident = self._residents.get(seat.rollout, (None, None))
        if resident is None or home != place:
            self._evict(seat.rollout)
            resident = cache.add(seat.rollout, seat.blocks)
            if not seat.is_visitor:
                self._residents[seat.rollout] = place, resident
        cache.update(resident, seat.length + round(self.habits.reply_tokens), +1, self._now())
        seat.place, seat.resident = place, resident
        self._leave_line(seat)
        limit = self._limit(place)
        while limit and cache.idle and cache.tokens(self.habits.returning) > SET_ASIDE_ABOVE * limit:
            self._evict(min(cache.idle, key=lambda resident: resident.length).rollout)

    def _evict(self, rollout: int) -> Place | None:
        place, resident = self._residents.pop(rollout, (None, None))
        if resident is not None and not resident.running:
            resident.cache.remove(resident)
        return place

    def _leave_line(self, seat: Seat) -> None:
        if seat not in self.waiting:
            return
        del self.waiting[seat]
        del self._line[bisect_left(self._line, seat.order, key=lambda seat: seat.order)]
        waited = self._now() - seat.waiting_since
        if waited > TICK_SECONDS / 10:
            self.stats["admission_waits"] += 1
            self.stats["admission_wait_ms"] += round(1000 * waited)
        assert seat.news is not None
        seat.news.set_result(None)

    def _forget_ended(self, place: Place) -> None:
        idle, oldest = self.caches[place].idle, self._now() - self.habits.longest_gap
        while idle and next(iter(idle)).idle_since < oldest:
            self._evict(next(iter(idle)).rollout)

    def _fill(self, place: Place) -> None:
        self._forget_ended(place)
        window = self._windows.get(place.address)
        if window and window.ends > self._now():
            return  # One that we sent now would miss an `abort_all` that we are about to recognise.
        while self._line and self._has_room(place, self._line[0]):
            seat = next((seat for seat in islice(self._line, MAX_PASSED_OVER) if place in seat.places()), None)
            if seat is None or not self._has_room(place, seat):
                return
            self._admit(seat, place)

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
            seat = next(iter(self.waiting))
            seat.is_visitor = True
            places = seat.places()
            if places:
                self._admit(seat, min(places, key=lambda place: self.caches[place].running_tokens))
            self._leave_line(seat)
        if self._line:
            self._fill_all()
        if self._line:
            self._ticking = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)
