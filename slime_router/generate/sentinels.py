"""Telling a trainer's `abort_all` at a worker from the abort of a single request. Their replies are the same.

While the router has work on a worker, or waiting for it, that depends on the difference, it keeps a small request of
its own running there: a sentinel. Nobody else knows its id, so only `abort_all`, a pause or an update can abort it.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress

from cachetools import TTLCache

from slime_router.errors import PrefillFailed, RouterError, Unreachable
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.routes import Route
from slime_router.fleet.worker import Worker
from slime_router.generate.aborts import stop_all
from slime_router.generate.decisions import Cause, WorkerNews, explains_abort
from slime_router.generate.job import Job
from slime_router.generation import PROBE_PREFIX, GenerationRequest, IdsPrompt, Sampling, WorkerRequest, new_rid

# A weight update may wait for all running requests, so each is short. The next begins when one is half done.
BUDGET = 128
LEAST_SECONDS_APART = 0.1
RETRY_SECONDS = 1
LINGER_SECONDS = 0.01  # So that requests which follow each other at once share one.
STAND_DOWN_SECONDS = 3  # How long a reply, control or a shutdown waits for the last ones to end.
GIVE_UP_SECONDS = 60
# A running sentinel is aborted a forward pass later than the requests in the worker's queue are.
LATEST_VERDICT_SECONDS = 10


async def cause_of_abort(fleet: Fleet, route: Route, version: str, *, began_paused: bool) -> Cause:
    """For a request that began under `version`, and that a trainer has just aborted."""
    worker, aborted_at = route.worker, time.monotonic()
    is_paused = await fleet.check_paused(route.workers)
    news = WorkerNews(is_paused, worker.version != version, worker.version_at, worker.resumed_at)
    return Cause.UPDATE if explains_abort(news, aborted_at, began_paused=began_paused) else Cause.END_OF_STEP


class Sentinel:
    """One unbroken watch: from the first attempt that needs it, until it is aborted or the last has ended."""

    def __init__(self, fleet: Fleet, route: Route) -> None:
        self.users = 0
        self.is_over = False
        self._fleet = fleet
        self._route = route
        self._waiting: set[Job] = set()
        self._version = route.worker.version
        self._began_paused = route.worker.paused
        self._aborted = asyncio.Event()
        self._verdict: asyncio.Task[Cause] | None = None
        self._resumed: TTLCache[Job, None] = TTLCache(fleet.config.max_in_flight, LATEST_VERDICT_SECONDS)
        self._tasks: dict[str, asyncio.Task[None]] = {}  # By rid.
        self._sent: set[str] = set()
        self._send_next(0)

    async def cause(self, patience: float) -> Cause:
        """Why an attempt beside it has just been aborted."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._aborted.wait(), patience)
        return await asyncio.shield(self._verdict) if self._verdict else Cause.ALONE

    def stop_if_it_falls(self, job: Job) -> None:
        """For a job that goes to a worker now, though it may just have missed the end of a step."""
        self._resumed[job] = None

    @contextmanager
    def standing_in_for(self, job: Job) -> Iterator[None]:
        """For a job that waits in the router. If this falls for an update, the job is woken to get another."""
        self._waiting.add(job)
        try:
            yield
        finally:
            self._waiting.remove(job)
            self.stop_if_it_falls(job)

    async def stand_down(self) -> None:
        """Abort it, and keep its connection until the worker says that it has ended.

        SGLang lets an update begin once a request's connection has closed. If it then finds the request still
        running, it crashes.
        """
        self.is_over = True
        for rid in self._tasks.keys() - self._sent:
            self._tasks[rid].cancel()
        with suppress(Unreachable, TimeoutError):
            async with asyncio.timeout(GIVE_UP_SECONDS):
                while self._tasks:  # An abort that overtakes its request finds nothing.
                    for rid in list(self._sent):
                        await asyncio.gather(*(worker.engine.abort(rid) for worker in self._route.workers))
                    if self._tasks:
                        await asyncio.wait(self._tasks.values(), timeout=RETRY_SECONDS)
        for task in self._tasks.values():
            task.cancel()

    def _send_next(self, delay: float) -> None:
        if not self.is_over:
            rid = new_rid(PROBE_PREFIX)
            self._tasks[rid] = self._fleet.network.background.spawn(self._stand(rid, delay))
            self._tasks[rid].add_done_callback(lambda _: self._tasks.pop(rid))

    async def _stand(self, rid: str, delay: float) -> None:
        if delay > 0:
            await asyncio.sleep(delay)
        route, began, sampled = self._route, time.monotonic(), 0
        self._sent.add(rid)
        prefill = route.prefill.engine if route.prefill else None
        try:
            # The attempts beside it meet the same errors, and deal with them.
            with suppress(OSError, Unreachable, RouterError, PrefillFailed):
                async with aclosing(route.worker.engine.generate(_request(rid, route.worker), prefill)) as chunks:
                    async for chunk in chunks:
                        if chunk.finish and chunk.finish.type == "abort":
                            self._fall()
                            continue
                        self._version = chunk.version or self._version
                        if sampled < BUDGET / 2 <= sampled + len(chunk.ids):
                            self._send_next(began + LEAST_SECONDS_APART - time.monotonic())
                        sampled += len(chunk.ids)
        finally:
            self._sent.discard(rid)
        if sampled < BUDGET / 2:
            self._send_next(RETRY_SECONDS)

    def _fall(self) -> None:
        if not self.is_over:
            self.is_over = True
            self._verdict = self._fleet.network.background.spawn(self._judge([*self._resumed, *self._waiting]))
            self._aborted.set()

    async def _judge(self, jobs: list[Job]) -> Cause:
        cause = await cause_of_abort(self._fleet, self._route, self._version, began_paused=self._began_paused)
        if cause is Cause.END_OF_STEP:
            stop_all(jobs)
        for job in self._waiting:
            job.wake()
        return cause


class Sentinels:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._current: dict[Worker, Sentinel] = {}
        self._leaving: dict[asyncio.Task[None], tuple[Job, Worker]] = {}  # With the last job that needed each.

    def on(self, worker: Worker) -> Sentinel | None:
        return self._current.get(worker)

    @contextmanager
    def watching(self, route: Route, job: Job) -> Iterator[Sentinel]:
        sentinel = self._current.get(route.worker)
        if sentinel is None or sentinel.is_over:
            sentinel = self._current[route.worker] = Sentinel(self._fleet, route)
        sentinel.users += 1
        try:
            yield sentinel
        finally:
            sentinel.users -= 1
            if not sentinel.users:
                leaving = self._fleet.network.background.spawn(self._end_if_unused(route.worker, sentinel))
                self._leaving[leaving] = job, route.worker
                leaving.add_done_callback(self._leaving.pop)

    async def wait_for_those_left_by(self, job: Job) -> None:
        """Wait for the sentinels that only this job still needed, unless their worker cannot end them now.

        A trainer that has all its replies takes its workers to be idle. SGLang refuses a flush if one is not.
        """
        leaving = [
            task
            for task, (last, worker) in self._leaving.items()
            if last is job and worker.usable and not worker.paused
        ]
        if leaving:
            await asyncio.wait(leaving, timeout=STAND_DOWN_SECONDS)

    async def stand_down(self) -> None:
        """Wait until the workers that have no work of ours have no sentinel either."""
        if self._leaving:
            await asyncio.wait(self._leaving, timeout=STAND_DOWN_SECONDS)

    async def _end_if_unused(self, worker: Worker, sentinel: Sentinel) -> None:
        await asyncio.sleep(LINGER_SECONDS)
        if sentinel.users:
            return
        if self._current.get(worker) is sentinel:
            del self._current[worker]
        await sentinel.stand_down()


def _request(rid: str, worker: Worker) -> WorkerRequest:
    values = {"max_new_tokens": BUDGET, "ignore_eos": True}
    if worker.config.returns_sampling_mask:  # Such a server takes no request without it.
        values["top_k"] = 2
    return WorkerRequest(
        generation=GenerationRequest(IdsPrompt(b""), Sampling(values), rid),
        rid=rid,
        ids=[b"0,"],
        text=None,
        length=1,
        vocab_size=1,
        sampling=Sampling(values),
        stream=True,
        resumed=False,
        rank=0 if worker.config.ranks > 1 else None,
        experts_start=None,
        stream_interval=BUDGET // 4,
    )
