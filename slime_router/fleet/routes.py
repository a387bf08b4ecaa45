"""Which workers can serve a request at all, alone or as a prefill and decode pair."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from slime_router.core.errors import RouterError
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.policy import Place
from slime_router.fleet.worker import Worker

NO_WORKERS = "no worker is registered: pass --worker-urls, or POST /workers"


class Affinity(NamedTuple):
    """What a request has to say about where it runs."""

    rollout: str = ""
    parent: Place | None = None  # Where its parent turn ran.
    first_prompt: int | None = None  # A hash of a whole first prompt, which the rollouts of a group share.
    as_text: bool = False  # The prompt came as text, so a worker with another tokenizer would misread its ids.
    suits: Callable[[Worker], bool] | None = None  # If not every engine will do.
    avoid: Collection[Worker] = ()  # These are used only when there is no other.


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


def readers(fleet: Fleet, affinity: Affinity) -> list[Worker]:
    """The workers that may read the prompt."""
    usable = _usable(fleet, affinity)
    decoding = {worker.engine.name for worker in usable if worker.role == "decode"}
    able = [one for one in usable if one.role == "regular" or (one.role == "prefill" and one.engine.name in decoding)]
    return _best_of(able, affinity.avoid)


def decoders(fleet: Fleet, affinity: Affinity, prefill: Worker) -> list[Worker]:
    """The decode workers that a worker can hand the prompt's KV cache to."""
    usable = _usable(fleet, affinity)
    return _best_of(
        [one for one in usable if one.role == "decode" and one.engine.name == prefill.engine.name], affinity.avoid
    )


def none_available(fleet: Fleet, affinity: Affinity) -> RouterError:
    if not fleet.workers:
        return RouterError(NO_WORKERS, 503)
    reasons = (_why_not(worker, affinity) for worker in itertools.islice(fleet.workers.values(), 8))
    return RouterError(f"no worker is available: {', '.join(reasons)}", 503)


def _usable(fleet: Fleet, affinity: Affinity) -> list[Worker]:
    usable = [worker for worker in fleet.workers.values() if worker.usable and _can_read(worker, affinity)]
    return list(filter(affinity.suits, usable)) if affinity.suits else usable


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
