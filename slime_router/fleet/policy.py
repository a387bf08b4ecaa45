"""Which worker gets a request."""

import hashlib
import itertools
import time
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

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


class Affinity(NamedTuple):
    rollout: str = ""
    holder: tuple[str, int | None] | None = None  # The worker and DP rank that ran the parent turn.
    prompt: int | None = None  # A hash of a whole first prompt, which the rollouts of a group share.
    as_text: bool = False  # The prompt came as text, so a worker with another tokenizer would misread its ids.


class Route(NamedTuple):
    worker: Worker
    rank: int | None = None
    prefill: Worker | None = None  # If set, `worker` only decodes, and `rank` is the prefill server's.

    @property
    def holder(self) -> Worker:
        """The server whose prefix cache gets the prompt."""
        return self.prefill or self.worker


def _score(*parts: str) -> bytes:
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest()


class Chooser:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._turns = itertools.count()
        self._first_prompts: OrderedDict[int, tuple[str, int | None]] = OrderedDict()

    async def route(self, affinity: Affinity, avoid: Collection[Worker] = ()) -> Route:
        """Raises a 503 if no worker can serve. Those in `avoid` are used only when there is no other."""
        if (route := self._route(affinity, avoid)) is None:
            await self.fleet.check(list(self.fleet.workers.values()))
            route = self._route(affinity, avoid)
        if route is not None:
            return route
        if not self.fleet.workers:
            raise RouterError(NO_WORKERS, 503)
        some = itertools.islice(self.fleet.workers.values(), 8)
        states = ", ".join(f"{worker.url} ({worker.role}) {_why_not(worker, affinity)}" for worker in some)
        raise RouterError(f"no worker is available: {states}", 503)

    def _route(self, affinity: Affinity, avoid: Collection[Worker]) -> Route | None:
        usable = [worker for worker in self.fleet.workers.values() if worker.alive and worker.caught_up]
        if affinity.as_text:
            usable = [worker for worker in usable if worker.tokenizer_agrees is not False]
        decoders = [worker for worker in usable if worker.role == "decode"]
        entries = [worker for worker in usable if worker.role == "regular" or (decoders and worker.role == "prefill")]
        if not entries:
            return None
        worker, rank = self._choose(_best_of(entries, avoid), affinity)
        if worker.role == "prefill":
            return Route(self._least_loaded(_best_of(decoders, avoid))[0], rank, worker)
        return Route(worker, rank)

    def _choose(self, workers: list[Worker], affinity: Affinity) -> tuple[Worker, int | None]:
        policy = self.fleet.config.policy
        if policy == "round_robin":
            return workers[next(self._turns) % len(workers)], None
        if policy == "consistent_hashing":
            worker = max(workers, key=lambda worker: _score(affinity.rollout, worker.base))
            ranks = worker.config.ranks
            return worker, int.from_bytes(_score(affinity.rollout)) % ranks if ranks > 1 else None
        if policy == "least_loaded":
            return self._least_loaded(workers)[0], None
        return self._cache_aware(workers, affinity)

    def _cache_aware(self, workers: list[Worker], affinity: Affinity) -> tuple[Worker, int | None]:
        held = affinity.holder or (None if affinity.prompt is None else self._first_prompts.get(affinity.prompt))
        worker, weights = self._least_loaded(workers)
        rank = None
        if held and (holder := self.fleet.workers.get(held[0])) in weights:
            assert holder is not None
            cost, least = ((w.load + 1) * weights[w] for w in (holder, worker))
            limit = OVERLOAD_RATIO * least + OVERLOAD_SLACK * weights[worker]
            if cost <= limit and not (_saturated(holder) and not _saturated(worker)):
                worker, rank = holder, held[1]
        if worker.config.ranks > 1:
            idlest = min(range(worker.config.ranks), key=worker.by_rank.__getitem__)
            limit = OVERLOAD_RATIO * worker.by_rank[idlest] + OVERLOAD_SLACK
            if rank is None or rank >= worker.config.ranks or worker.by_rank[rank] > limit:
                rank = idlest
        else:
            rank = None
        if affinity.prompt is not None:
            self._first_prompts[affinity.prompt] = (worker.base, rank)
            if len(self._first_prompts) > MAX_REMEMBERED_PROMPTS:
                self._first_prompts.popitem(last=False)
        return worker, rank

    def _least_loaded(self, workers: list[Worker]) -> tuple[Worker, dict[Worker, float]]:
        """The worker that would be least busy with one more request, and what a request weighs on each."""
        if len(workers) == 1:
            return workers[0], {workers[0]: 1}
        now = time.monotonic()
        paces = [worker.pace(now) for worker in workers]
        fastest = min(filter(None, paces), default=0)
        sizes = [_capacity(worker) for worker in workers]
        sized = all(sizes)
        weights = {
            # Squared, because a slow worker should lose its rollouts, not just get fewer new ones.
            worker: ((pace / fastest) ** 2 if pace and pace > SLOW_RATIO * fastest else 1) / (size if sized else 1)
            for worker, pace, size in zip(workers, paces, sizes, strict=True)
        }
        first = next(self._turns) % len(workers)  # Ties take turns.
        return min(workers[first:] + workers[:first], key=lambda w: (w.load + 1) * weights[w]), weights


def _why_not(worker: Worker, affinity: Affinity) -> str:
    if worker.alive and affinity.as_text and worker.tokenizer_agrees is False:
        return "has another tokenizer than the router's, so it takes only input_ids: check --hf-checkpoint"
    if worker.problem:
        return f"is {worker.state}: {worker.problem}"
    return f"is {worker.state}"


def _capacity(worker: Worker) -> int:
    return worker.config.max_running_requests or 0


def _saturated(worker: Worker) -> bool:
    return 0 < _capacity(worker) <= worker.load


def _best_of(workers: list[Worker], avoid: Collection[Worker]) -> list[Worker]:
    workers = [worker for worker in workers if worker not in avoid] or workers
    return [worker for worker in workers if not worker.paused and not worker.failures] or workers
