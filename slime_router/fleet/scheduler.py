"""Handing out leases: each lets one attempt run on one route. `policy.py` decides, and this keeps the line."""

import asyncio
import time
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice

from cachetools import LRUCache

from slime_router.core.stats import Stats
from slime_router.fleet import policy, routes
from slime_router.fleet.capacity import Recency, Test, distance_bound, distance_over
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.policy import Claim, Place, QueueOrder, Room, Snapshot, WorkerLoad
from slime_router.fleet.residency import Block, Residency, Resident, blocks_of
from slime_router.fleet.routes import Affinity, Route
from slime_router.fleet.turn_stats import TurnStats
from slime_router.fleet.worker import Worker

# Then a request has its turn without becoming a resident, well before an SDK gives up on it.
LONGEST_WAIT_SECONDS = 240
# A stream that its client has not read for this long says nothing of what its worker is doing.
UNREAD_SECONDS = 2
TICK_SECONDS = 0.02
SWEEP_SECONDS = 10
MAX_PASSED_OVER = 32
MAX_REMEMBERED_PROMPTS = 16_384
FIRST = QueueOrder(0, 0)


@dataclass(eq=False, slots=True)
class Lease:
    affinity: Affinity
    rollout: int = 0  # 0 for a request that is no turn of a rollout. It never waits.
    length: int = 0  # Of its prompt; once it has run, with its reply.
    first_prompt: Callable[[], bytes] = bytes
    has_begun: bool = False
    budget: int | None = None
    parents_prompt: int = 0  # The length of the prompt that it goes on from.
    cached: int | None = None  # Of its prompt, once its worker has said.

    route: Route | None = None  # Once it is granted.
    news: asyncio.Future[None] | None = None  # If it has had to wait. Done when it is granted, or must ask again.
    preferred: Route | None = None
    waiting_since: float = 0.0
    order: QueueOrder = FIRST
    resident: Resident | None = None
    blocks: tuple[Block, ...] = ()
    prompt: int = 0  # Its length when it was granted,
    version: str = ""  # and its worker's weights.
    test: Test | None = None
    is_reading: bool = False  # It keeps the worker with its cache busy. In a pair, that ends with its prefill.
    overtaken: int = 0  # By so many tokens of others, while it was first in line.


class Scheduler:
    def __init__(self, fleet: Fleet, stats: Stats) -> None:
        self.turn_stats = TurnStats()
        self.residency = Residency()
        self.recency: dict[Place, Recency] = defaultdict(Recency)
        self.waiting: dict[Lease, None] = {}  # The longest waiting first.
        self.unread: dict[Lease, float] = {}  # Those that are sending to their client, and since when.
        self._fleet = fleet
        self._stats = stats
        self._line: list[Lease] = []  # By their `order`.
        self._turns = count()
        self._first_prompts: LRUCache[int, Place] = LRUCache(MAX_REMEMBERED_PROMPTS)
        self._ticking: asyncio.TimerHandle | None = None
        self._swept_at = time.monotonic()

    def has(self, suits: Callable[[Worker], bool]) -> bool:
        return any(worker.usable and suits(worker) for worker in self._fleet.workers.values())

    async def route(self, affinity: Affinity) -> Route:
        """Choose a route for a request that is only passed on."""
        await self.ask(lease := Lease(affinity))
        assert lease.route is not None
        return lease.route

    async def ask(self, lease: Lease) -> None:
        """Gives the lease its `route`, or else `news` to wait for. Raises a 503 if no worker can serve it."""
        fleet, affinity = self._fleet, lease.affinity
        readers = routes.readers(fleet, affinity)
        if not readers:
            await fleet.check(list(fleet.workers.values()))
            readers = routes.readers(fleet, affinity)
        if not readers:
            raise routes.none_available(fleet, affinity)
        self._sweep()
        home, resident = self.residency.find(lease.rollout)
        lease.blocks = resident.blocks if resident else ()
        snapshot = Snapshot(
            _loads(readers),
            next(self._turns),
            partial(self._room, lease),
            self.turn_stats.returning,
            others_wait=bool(self._line and lease.rollout),
        )
        cached_at = affinity.parent or self._siblings_place(lease)
        place, waits = policy.decide(fleet.config.policy, snapshot, Claim(affinity.rollout, cached_at, home))
        if affinity.first_prompt is not None:
            self._first_prompts[affinity.first_prompt] = place
        if waits:
            self._join_line(lease, place)
        else:
            self._grant(lease, place)

    def give_up(self, lease: Lease) -> None:
        """Whether it is granted or waits. It can then be asked for again."""
        self._leave_line(lease)
        route, resident = lease.route, lease.resident
        if route and resident:
            resident.cache.reading -= lease.is_reading
            self._learn(lease, route)
            self.residency.end_turn(resident, lease.length, time.monotonic())
        lease.route = lease.resident = lease.news = lease.test = None
        lease.is_reading = False
        if route and resident:
            self._fill(route.place)

    def note_prefilled(self, lease: Lease) -> None:
        """The prefill worker of its pair has done its part."""
        if lease.route and lease.resident and lease.is_reading:
            lease.is_reading = False
            lease.resident.cache.reading -= 1
            self._fill(lease.route.place)

    def capacity(self, worker: Worker, rank: int | None) -> float:
        """Of a cache, as far as it is known. 0 if nothing waits for it."""
        if self._fleet.config.policy != "rollout_aware":
            return 0
        return self.recency[Place(worker.address, rank)].evidence.capacity(worker.engine.kv_tokens)

    def _learn(self, lease: Lease, route: Route) -> None:
        worker, recency, test = route.prefill or route.worker, self.recency[route.place], lease.test
        if lease.cached is not None:
            evidence = recency.evidence.after_reply(lease.cached, lease.parents_prompt > 0)
            if test and test.last.version == worker.version:
                stated, cache = worker.engine.kv_tokens, self.residency.caches[route.place]
                with_other_shards = 1 + cache.elsewhere / max(cache.tokens(), 1)
                was_kept = lease.cached >= test.least_cached
                # The worker looked between the turn's start and its end, so a hit goes by the start and a miss by
                # the end. A distance is worked out only where it could move the estimate.
                if was_kept and evidence.estimate_is_below(stated, with_other_shards * distance_bound(test.since)):
                    evidence = evidence.after_hit(stated, with_other_shards * distance_over(test.since))
                elif not was_kept and evidence.has_cached:
                    since = recency.since(lease.rollout, test.last)
                    evidence = evidence.after_miss(stated, with_other_shards * distance_over(since), lease.prompt)
            recency.evidence = evidence
        recency.use(lease.rollout, _blocks(lease), lease.prompt, lease.length, lease.version)
        recency.forget_oldest(len(self.recency))

    def end(self, rollout: int) -> None:
        """Forget a rollout that was rewarded or deleted."""
        place = self.residency.evict(rollout)
        if place is not None:
            self._fill(place)

    def note_cut_short(self) -> None:
        """A trainer that cuts rollouts short keeps those that ran first. That must not depend on their task's past."""
        self.residency.forget_lengths()

    def waiting_by_worker(self) -> Counter[str]:
        return Counter(lease.preferred.place.address for lease in self.waiting if lease.preferred)

    def usage(self) -> list[tuple[Place, int]]:
        """What this shard keeps in each cache, for the other shards."""
        caches = self.residency.caches
        for place in caches:
            self._forget_ended(place)
        return [(place, round(cache.tokens(self.turn_stats.returning))) for place, cache in caches.items()]

    def _siblings_place(self, lease: Lease) -> Place | None:
        likely_reply = self.turn_stats.likely_reply(lease.budget)
        if policy.keeps_siblings_together(self._fleet.config.policy, lease.length, likely_reply):
            return self._first_prompts.get(lease.affinity.first_prompt or 0)
        return None

    def _limit(self, place: Place) -> float:
        worker, config = self._fleet.workers.get(place.address), self._fleet.config
        capacity = self.capacity(worker, place.rank) if worker else 0
        return capacity and policy.share_of(capacity, self.residency.caches[place].elsewhere, config.shards)

    def _room(self, lease: Lease, place: Place) -> Room:
        limit = self._limit(place) if lease.rollout else 0
        if not limit:
            return Room(0, 0, 0, 0)
        self._forget_ended(place)
        cache, turn_stats = self.residency.caches[place], self.turn_stats
        needed = cache.cost(lease.length, _blocks(lease)) + turn_stats.reply_tokens
        room = Room(limit, cache.tokens(turn_stats.returning), cache.running_tokens, needed)
        worker = self._fleet.workers[place.address]
        if worker.role == "prefill" and not cache.reading:
            return room._replace(running=0)
        return room._replace(requests=cache.running) if worker.engine.has_abort_all else room

    def _has_room(self, lease: Lease, place: Place) -> bool:
        return policy.has_room(self._room(lease, place), self.turn_stats.returning)

    def _places(self, lease: Lease) -> set[Place]:
        return {Place(one.address, rank) for one in routes.readers(self._fleet, lease.affinity) for rank in one.ranks}

    def _route_to(self, place: Place, affinity: Affinity) -> Route:
        worker = self._fleet.workers[place.address]
        if worker.role != "prefill":
            return Route(worker, place.rank)
        decoder = policy.least_loaded(_loads(routes.decoders(self._fleet, affinity, worker)), next(self._turns))
        return Route(self._fleet.workers[decoder.address], place.rank, prefill=worker)

    def _grant(self, lease: Lease, place: Place, *, stays: bool = True) -> None:
        lease.route = self._route_to(place, lease.affinity)
        self._leave_line(lease)
        if not lease.rollout or self._fleet.config.policy != "rollout_aware":
            return
        worker, recency, blocks = self._fleet.workers[place.address], self.recency[place], _blocks(lease)
        lease.prompt, length = lease.length, lease.length + round(self.turn_stats.reply_tokens)
        lease.test = recency.test_for(lease.rollout, lease.parents_prompt, worker.config.extras.get("page_size") or 1)
        lease.version = worker.version
        recency.use(lease.rollout, blocks, lease.prompt, length, lease.version)
        resident = lease.resident = self.residency.move_in(lease.rollout, blocks, place, stays=stays)
        resident.cache.update(resident, length, +1, time.monotonic())
        lease.is_reading = True
        resident.cache.reading += 1
        if limit := self._limit(place):
            self.residency.set_aside(place, policy.SET_ASIDE_ABOVE * limit, self.turn_stats.returning)

    def _join_line(self, lease: Lease, preferred: Place) -> None:
        lease.news = asyncio.get_running_loop().create_future()
        lease.preferred, lease.waiting_since = self._route_to(preferred, lease.affinity), time.monotonic()
        likely_length = self.residency.likely_length(_blocks(lease), lease.length)
        lease.order = policy.place_in_line(likely_length, lease.has_begun, next(self._turns))
        self.waiting[lease] = None
        insort(self._line, lease, key=_order)
        if self._line[0] is lease:
            self._fill_all()
        if self._ticking is None:
            self._ticking = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def _leave_line(self, lease: Lease) -> None:
        if lease not in self.waiting:
            return
        del self.waiting[lease]
        del self._line[bisect_left(self._line, lease.order, key=_order)]
        waited = time.monotonic() - lease.waiting_since
        if waited > TICK_SECONDS / 10:
            self._stats["admission_waits"].inc()
            self._stats["admission_wait_ms"].inc(round(1000 * waited))
        assert lease.news is not None
        lease.news.set_result(None)

    def _forget_ended(self, place: Place) -> None:
        self.residency.evict_idle(place, time.monotonic() - self.turn_stats.longest_gap)

    def _sweep(self) -> None:
        """A cache that no request asks about, such as a removed worker's, would keep its residents."""
        if time.monotonic() - self._swept_at > SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            for place in self.residency.caches:
                self._forget_ended(place)
            for place in [place for place in self.recency if place.address not in self._fleet.workers]:
                del self.recency[place]

    def _fill(self, place: Place) -> None:
        """A turn that fits may overtake the first in line, until those that did are together as long as that is."""
        while self._line and policy.has_room(
            self._room(self._line[0], place)._replace(needed=0), self.turn_stats.returning
        ):
            suited = (one for one in islice(self._line, MAX_PASSED_OVER) if place in self._places(one))
            first = lease = next(suited, None)
            if first is not None and not self._has_room(first, place):
                shorter = (one for one in suited if first.overtaken + one.length <= first.length)
                lease = next((one for one in shorter if self._has_room(one, place)), None)
                first.overtaken += lease.length if lease else 0
            if lease is None:
                return
            self._grant(lease, place)

    def _fill_all(self) -> None:
        first, caches = self._line[0], self.residency.caches
        preferred = first.preferred and first.preferred.place
        places = sorted(self._places(first), key=lambda place: (place != preferred, caches[place].tokens()))
        for place in places:
            self._fill(place)
        if not places:
            self._leave_line(first)  # So that asking again tells it why there is no worker.

    def _tick(self) -> None:
        self._ticking, now = None, time.monotonic()
        for lease in [lease for lease, since in self.unread.items() if now - since > UNREAD_SECONDS]:
            self.give_up(lease)
        while self.waiting and now - next(iter(self.waiting)).waiting_since > LONGEST_WAIT_SECONDS:
            lease = next(iter(self.waiting))
            idlest = min(self._places(lease), key=lambda one: self.residency.caches[one].running_tokens, default=None)
            if idlest:
                self._grant(lease, idlest, stays=False)
            self._leave_line(lease)
        if self._line:
            self._fill_all()
        if self._line:
            self._ticking = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)


def _order(lease: Lease) -> QueueOrder:
    return lease.order


def _blocks(lease: Lease) -> tuple[Block, ...]:
    lease.blocks = lease.blocks or blocks_of(lease.first_prompt())
    return lease.blocks


def _loads(workers: list[Worker]) -> list[WorkerLoad]:
    now = time.monotonic()
    return [
        WorkerLoad(
            worker.address,
            worker.load,
            worker.config.capacity,
            worker.pace.at(now),
            [worker.by_rank[rank] for rank in worker.ranks if rank is not None],
        )
        for worker in workers
    ]
