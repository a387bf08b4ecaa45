"""Which worker gets a request."""

import hashlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from cachetools import LRUCache

from slime_router.errors import RouterError
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.worker import Worker

# A worker keeps the turns whose prefix it holds until it has this much more to do than the least loaded one.
OVERLOAD_RATIO = 1.5
OVERLOAD_SLACK = 8
# Smaller differences in pace come from prompt lengths and batch sizes, not from the worker.
SLOW_RATIO = 3
MAX_REMEMBERED_PROMPTS = 16_384
NO_WORKERS = "no worker is registered: pass --worker-urls, or POST /workers"


class Place(NamedTuple):
    """Where a prefix is cached: a worker's address, and its data-parallel rank."""

    address: str
    rank: int | None


class Affinity(NamedTuple):
    """What a request has to say about where it runs."""

    rollout: str = ""
    parent: Place | None = None  # Where its parent turn ran.
    first_prompt: int | None = None  # A hash of a whole first prompt, which the rollouts of a group share.
    as_text: bool = False  # The prompt came as text, so a worker with another tokenizer would misread its ids.
    suits: Callable[[Worker], bool] | None = None  # If not every engine will do.


class Route(NamedTuple):
    worker: Worker
    rank: int | None = None
    prefill: Worker | None = None  # If set, `worker` only decodes, and `rank` is the prefill worker's.

    @property
    def workers(self) -> list[Worker]:
        if self.prefill:
            return [self.worker, self.prefill]
        return [self.worker]

    @property
    def is_paused(self) -> bool:
        return any(worker.paused for worker in self.workers)

    @contextmanager
    def occupied(self) -> Iterator[None]:
        with ExitStack() as load:
            for worker in self.workers:
                load.enter_context(worker.occupied(self.rank))
            yield

    @property
    def place(self) -> Place:
        """Where the prompt will be cached."""
        return Place((self.prefill or self.worker).address, self.rank)


class Placement:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._turns = itertools.count()
        self._first_prompts: LRUCache[int, Place] = LRUCache(MAX_REMEMBERED_PROMPTS)

    async def route(self, affinity: Affinity, avoid: Collection[Worker] = ()) -> Route:
        """Raises a 503 if no worker can serve. Those in `avoid` are used only when there is no other."""
        workers = self._fleet.workers
        route = self._route(affinity, avoid)
        if route is None:
            await self._fleet.check(list(workers.values()))
            route = self._route(affinity, avoid)
        if route is not None:
            return route
        if not workers:
            raise RouterError(NO_WORKERS, 503)
        reasons = (_why_not(worker, affinity) for worker in itertools.islice(workers.values(), 8))
        raise RouterError(f"no worker is available: {', '.join(reasons)}", 503)

    def has(self, suits: Callable[[Worker], bool]) -> bool:
        return any(worker.usable and suits(worker) for worker in self._fleet.workers.values())

    def places(self, affinity: Affinity, avoid: Collection[Worker]) -> set[Place]:
        """All that `route` could choose."""
        readers, _ = self._candidates(affinity, avoid)
        return {Place(worker.address, rank) for worker in readers for rank in worker.ranks}

    def route_to(self, place: Place, affinity: Affinity, avoid: Collection[Worker]) -> Route | None:
        """None if that is no longer possible."""
        readers, decoders = self._candidates(affinity, avoid)
        worker = self._fleet.workers.get(place.address)
        if worker is None or worker not in readers:
            return None
        return self._paired(Route(worker, place.rank), decoders, avoid)

    def _candidates(self, affinity: Affinity, avoid: Collection[Worker]) -> tuple[list[Worker], list[Worker]]:
        """The workers that may read the prompt, and the decode workers."""
        usable = [worker for worker in self._fleet.workers.values() if worker.usable and _can_read(worker, affinity)]
        if affinity.suits:
            usable = list(filter(affinity.suits, usable))
        decoders = [worker for worker in usable if worker.role == "decode"]
        readers = [worker for worker in usable if worker.role == "regular" or _partners(worker, decoders)]
        return _best_of(readers, avoid), decoders

    def _route(self, affinity: Affinity, avoid: Collection[Worker]) -> Route | None:
        readers, decoders = self._candidates(affinity, avoid)
        if not readers:
            return None
        return self._paired(self._choose(readers, affinity), decoders, avoid)

    def _paired(self, route: Route, decoders: list[Worker], avoid: Collection[Worker]) -> Route:
        if route.worker.role != "prefill":
            return route
        decoder = self._least_loaded(_weights(_best_of(_partners(route.worker, decoders), avoid)))
        return Route(decoder, route.rank, prefill=route.worker)

    def _choose(self, workers: list[Worker], affinity: Affinity) -> Route:
        match self._fleet.config.policy:
            case "round_robin":
                return Route(workers[next(self._turns) % len(workers)])
            case "least_loaded":
                return Route(self._least_loaded(_weights(workers)))
            case "consistent_hashing":
                return _hashed(workers, affinity.rollout)
            case "cache_aware" | "rollout_aware":
                return self._cache_aware(workers, affinity)

    def _cache_aware(self, workers: list[Worker], affinity: Affinity) -> Route:
        weights = _weights(workers)
        worker, rank = self._least_loaded(weights), None
        cached = affinity.parent
        if cached is None and affinity.first_prompt is not None:
            cached = self._first_prompts.get(affinity.first_prompt)
        if cached is not None:
            holder = self._fleet.workers.get(cached.address)
            if holder is not None and holder in weights and not _overloaded(holder, worker, weights):
                worker, rank = holder, cached.rank
        route = Route(worker, _rank_for(worker, rank))
        if affinity.first_prompt is not None:
            self._first_prompts[affinity.first_prompt] = route.place
        return route

    def _least_loaded(self, weights: dict[Worker, float]) -> Worker:
        """The worker that would be least busy with one more request. Ties take turns."""
        workers = list(weights)
        if len(workers) == 1:
            return workers[0]
        first = next(self._turns) % len(workers)
        return min(workers[first:] + workers[:first], key=lambda worker: _cost(worker, weights))


def _partners(worker: Worker, decoders: list[Worker]) -> list[Worker]:
    """Those that a worker can hand a prompt's KV cache to."""
    if worker.role != "prefill":
        return []
    return [decoder for decoder in decoders if decoder.engine.name == worker.engine.name]


def _weights(workers: list[Worker]) -> dict[Worker, float]:
    """What a request weighs on each worker."""
    weights = dict.fromkeys(workers, 1.0)
    if len(workers) == 1:
        return weights
    now = time.monotonic()
    paces = {worker: worker.pace.at(now) for worker in workers}
    fastest = min(filter(None, paces.values()), default=0)
    all_say_capacity = all(worker.config.capacity for worker in workers)
    for worker, pace in paces.items():
        if pace and pace > SLOW_RATIO * fastest:
            # Squared, because a slow worker should lose its rollouts, not just get fewer new ones.
            weights[worker] = (pace / fastest) ** 2
        if all_say_capacity:
            weights[worker] /= worker.config.capacity
    return weights


def _cost(worker: Worker, weights: dict[Worker, float]) -> float:
    return (worker.load + 1) * weights[worker]


def _overloaded(worker: Worker, least_loaded: Worker, weights: dict[Worker, float]) -> bool:
    if _is_full(worker) and not _is_full(least_loaded):
        return True
    limit = OVERLOAD_RATIO * _cost(least_loaded, weights) + OVERLOAD_SLACK * weights[least_loaded]
    return _cost(worker, weights) > limit


def _is_full(worker: Worker) -> bool:
    return 0 < worker.config.capacity <= worker.load


def _rank_for(worker: Worker, cached_on: int | None) -> int | None:
    ranks = worker.config.ranks
    if ranks == 1:
        return None
    idlest = min(range(ranks), key=worker.by_rank.__getitem__)
    if cached_on is None or cached_on >= ranks:
        return idlest
    if worker.by_rank[cached_on] > OVERLOAD_RATIO * worker.by_rank[idlest] + OVERLOAD_SLACK:
        return idlest
    return cached_on


def _hashed(workers: list[Worker], rollout: str) -> Route:
    def score(*parts: str) -> int:
        return int.from_bytes(hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest())

    worker = max(workers, key=lambda worker: score(rollout, worker.address))
    if worker.config.ranks == 1:
        return Route(worker)
    return Route(worker, score(rollout) % worker.config.ranks)


def _best_of(workers: list[Worker], avoid: Collection[Worker]) -> list[Worker]:
    workers = [worker for worker in workers if worker not in avoid] or workers
    return [worker for worker in workers if not worker.paused and not worker.failures] or workers


def _can_read(worker: Worker, affinity: Affinity) -> bool:
    return not (affinity.as_text and worker.tokenizer_agrees is False)


def _why_not(worker: Worker, affinity: Affinity) -> str:
    name = f"{worker.url} ({worker.role})"
    if worker.alive and not _can_read(worker, affinity):
        return f"{name} has another tokenizer than the router's, so it takes only token ids: check --hf-checkpoint"
    if worker.problem:
        return f"{name} is {worker.state}: {worker.problem}"
    return f"{name} is {worker.state}"
