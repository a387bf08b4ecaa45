"""Getting one attempt a worker: a lease from the scheduler, and that worker's current version."""

from contextlib import ExitStack
from time import monotonic
from typing import Self

from slime_router.fleet.routes import Route
from slime_router.fleet.scheduler import Lease
from slime_router.fleet.worker import Worker
from slime_router.generate.job import Job
from slime_router.generate.output import Output
from slime_router.generate.reading import OnOutput
from slime_router.generate.served_model import ServedModel

# The modes in which the caller gets a trainer's `abort_all` as its answer.
ENDED_BY_ABORT_ALL = ("auto", "return", "update")


class Placing:
    """Whatever it gets is given up when its `with` block ends."""

    def __init__(self, served: ServedModel, job: Job, lease: Lease) -> None:
        self._served = served
        self._job = job
        self._lease = lease
        self._watch: ExitStack | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._served.scheduler.give_up(self._lease)
        if self._watch:
            self._watch.close()

    async def route(self, *, was_interrupted: bool) -> Route | None:
        """None if the job was stopped while it waited.

        A request is salted by its worker's version. So it waits out a pause here, where the next version can be learnt.
        """
        served = self._served
        while not self._job.stopped:
            route = await self._granted()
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

    def sending(self, on_output: OnOutput) -> OnOutput:
        """The same, with the scheduler told for how long the client keeps it waiting."""
        unread = self._served.scheduler.unread

        async def send(output: Output) -> None:
            unread[self._lease] = monotonic()
            try:
                await on_output(output)
            finally:
                del unread[self._lease]

        return send

    def _may_have_another_version(self, worker: Worker) -> bool:
        """Trainers update workers behind our back. While one is busy, its replies and aborts tell us."""
        if not worker.attempts or self._job.request.on_abort == "update":
            return True
        return worker.suspicions > 0 and not worker.gives_spans

    async def _until_running(self, worker: Worker) -> None:
        running = self._served.fleet.until_running(worker)
        while running and not running.done() and not self._job.stopped and not worker.failures:
            await self._job.wait(running)

    async def _granted(self) -> Route | None:
        scheduler, lease = self._served.scheduler, self._lease
        scheduler.give_up(lease)  # What it had before its worker turned out to be unusable.
        await scheduler.ask(lease)
        while lease.news and not lease.news.done() and not self._job.stopped:
            await self._wait_in_line()
        return None if self._job.stopped else lease.route

    async def _wait_in_line(self) -> None:
        """An `abort_all` at the worker that it waits for ends it, as if it had been there.

        The sentinel stays until the attempt has ended, since it may fall just after the lease is granted.
        """
        job, news, preferred = self._job, self._lease.news, self._lease.preferred
        assert news is not None and preferred is not None
        if job.request.on_abort not in ENDED_BY_ABORT_ALL or not preferred.worker.engine.has_abort_all:
            return await job.wait(news)
        earlier, self._watch = self._watch, ExitStack()
        sentinel = self._watch.enter_context(self._served.sentinels.watching(preferred, job))
        if earlier:
            earlier.close()
        with sentinel.standing_in_for(job):
            await job.wait(news)
