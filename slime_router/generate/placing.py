"""Getting one attempt a worker: a route to it, room in its KV cache, and its current version."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from slime_router.fleet.admission import Lease
from slime_router.fleet.placement import Affinity, Route
from slime_router.fleet.worker import Worker
from slime_router.generate.decisions import UPDATE_EXPLAINS_SECONDS
from slime_router.generate.job import Job
from slime_router.generate.served_model import ServedModel


class Placing:
    def __init__(self, served: ServedModel, job: Job, lease: Lease | None) -> None:
        """Without a `lease`, nothing waits for room."""
        self._served = served
        self._job = job
        self._lease = lease

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Whatever room it gets is given up when the block ends."""
        try:
            yield
        finally:
            if self._lease:
                self._served.admission.give_up(self._lease)

    async def route(self, affinity: Affinity, avoid: Collection[Worker], *, needs_version: bool) -> Route | None:
        """None if the job was stopped or aborted while it waited."""
        served, lease = self._served, self._lease
        while True:
            route: Route | None = await served.placement.route(affinity, avoid)
            if lease and route:
                route = await self._admitted(lease, route, affinity, avoid)
                if self._job.stopped or (lease.drained_by and await self._ends_with_abort(lease)):
                    return None
            if route is None:
                continue
            if needs_version or _may_have_another_version(route.worker):
                with route.worker.occupied():
                    await served.fleet.check([route.worker])
            if route.worker.usable:
                return route._replace(rank=None) if self._job.request.picks_rank else route

    async def _admitted(
        self, lease: Lease, route: Route, affinity: Affinity, avoid: Collection[Worker]
    ) -> Route | None:
        admission, placement = self._served.admission, self._served.placement
        admission.give_up(lease)  # What it had before its worker turned out to be unusable.
        lease.places = partial(placement.places, affinity, avoid)
        admission.ask(lease, route.place)
        if lease.news is None and lease.place == route.place:
            return route
        while lease.news and not lease.news.done() and not self._job.stopped:
            await self._job.wait(lease.news)
        return lease.place and placement.route_to(lease.place, affinity, avoid)

    async def _ends_with_abort(self, lease: Lease) -> bool:
        """An `abort_all` reached the workers while it waited here. It fares as if it had been among their requests."""
        fleet = self._served.fleet
        worker, lease.drained_by = fleet.workers.get(lease.drained_by), ""
        self._served.stats["aborts"] += 1
        if self._job.request.on_abort == "return" or worker is None:
            return True
        aborted_at = time.monotonic()
        await fleet.check_paused([worker])
        return not (worker.paused or worker.version_at > max(aborted_at - UPDATE_EXPLAINS_SECONDS, lease.waiting_since))


def _may_have_another_version(worker: Worker) -> bool:
    """Trainers update workers behind our back.

    Without spans, a reply's version is exact only if the worker is known to have had it from the start.
    """
    return not worker.gives_spans and (not worker.attempts or worker.suspicions > 0)
