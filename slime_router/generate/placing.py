"""Getting one attempt a worker: a route to it, room in its KV cache, and its current version."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial

from slime_router.fleet.admission import Lease
from slime_router.fleet.placement import Affinity, Route
from slime_router.fleet.worker import Worker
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

    async def route(self, affinity: Affinity, avoid: Collection[Worker], *, was_interrupted: bool) -> Route | None:
        """None if the job was stopped or aborted while it waited.

        A request is salted by its worker's version. So it waits out a pause here, where the next version can be learnt.
        """
        served, lease = self._served, self._lease
        while not self._job.stopped:
            route: Route | None = await served.placement.route(affinity, avoid)
            if lease and route:
                route = await self._admitted(lease, route, affinity, avoid)
                if lease.is_drained:
                    served.stats["aborts"] += 1
                    return None
            if route is None:
                continue
            was_paused = route.is_paused
            if was_interrupted or was_paused or self._may_have_another_version(route.worker):
                with route.occupied():
                    await served.fleet.check(route.workers)
                    if route.is_paused and not was_paused:
                        continue  # Another worker may be running.
                    for worker in route.workers:
                        if was_interrupted or worker.paused or not worker.reports_pause:
                            await self._until_running(worker)
            if route.worker.usable:
                return route._replace(rank=None) if self._job.request.picks_rank else route
        return None

    def _may_have_another_version(self, worker: Worker) -> bool:
        """Trainers update workers behind our back. While one is busy, its replies and aborts tell us."""
        if not worker.attempts or self._job.request.on_abort == "update":
            return True
        return worker.suspicions > 0 and not worker.gives_spans

    async def _until_running(self, worker: Worker) -> None:
        running = self._served.fleet.until_running(worker)
        while running and not running.done() and not self._job.stopped and not worker.failures:
            await self._job.wait(running)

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
