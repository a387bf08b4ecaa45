"""The workers that have failed one generation, and whether it should try yet another."""

import logging

from slime_router.errors import RouterError, Unreachable, WorkerError
from slime_router.fleet.worker import Worker
from slime_router.generate.served_model import ServedModel
from slime_router.generation import GenerationRequest

logger = logging.getLogger(__name__)

QUEUE_FULL = 503
# With one of these, something else may have taken the worker's port.
NOT_A_WORKERS_STATUSES = (401, 403, 404, 405)


class Failures:
    def __init__(self, served: ServedModel, request: GenerationRequest) -> None:
        self.workers: set[Worker] = set()
        self._served = served
        self._request = request
        self._count = 0

    async def is_workers_fault(self, worker: Worker, error: Unreachable | WorkerError) -> bool:
        """If not, the error is the request's, and its answer."""
        if isinstance(error, Unreachable):
            return True
        if error.status in NOT_A_WORKERS_STATUSES:
            await self._served.fleet.suspect(worker)
            return not worker.alive
        return error.status == QUEUE_FULL

    async def add(self, worker: Worker, error: Unreachable | WorkerError, *, had_tokens: bool) -> None:
        request, fleet = self._request, self._served.fleet
        logger.warning("rid=%s session=%r: worker %s failed: %s", request.rid, request.session, worker.url, error)
        self._served.stats["worker_failures"] += 1
        self._count += 1
        self.workers.add(worker)
        if isinstance(error, Unreachable):
            await fleet.lost(worker)
            return
        alike = (other for other in fleet.workers.values() if other.usable and other.role == worker.role)
        if error.status == QUEUE_FULL and not had_tokens and self.workers.issuperset(alike):
            raise error  # A request that waited in the router would miss a trainer's abort.

    def raise_if_too_many(self, worker: Worker, error: Exception) -> None:
        fleet = self._served.fleet
        if self._count >= fleet.config.max_attempts + len(fleet.workers):
            raise RouterError(f"{self._count} attempts failed; the last on worker {worker.url}: {error}", 502)
