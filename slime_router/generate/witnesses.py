"""Finding out why a worker aborted a request. Its reply is the same for an update, `abort_all` and a single abort.

The worker can be asked whether it is paused or has new weights. For the rest, the router's other requests are the
witnesses: `abort_all` ends them all.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from typing import Protocol

from slime_router.fleet.fleet import Fleet
from slime_router.fleet.routes import Route
from slime_router.fleet.worker import RunningAttempt, Worker
from slime_router.generate.decisions import AbortCount, Cause, WorkerNews, cause_among, explains_abort

# How far apart the replies to one `abort_all` can be. Queued requests end at once, and running ones a pass later.
TOGETHER_SECONDS = 2
LOOK_SECONDS = 0.01


class Aborted(RunningAttempt, Protocol):
    route: Route
    version: str
    began_paused: bool


class Wave:
    """The attempts that were running when one of them was aborted."""

    def __init__(self, workers: Collection[Worker], first: Aborted) -> None:
        self.began = time.monotonic()
        self.attempts = {worker: set(worker.attempts.values()) for worker in workers if worker.attempts}
        self.attempts.setdefault(first.route.worker, set()).add(first)
        self.verdicts: dict[Worker, asyncio.Task[Cause]] = {}

    def has(self, attempt: Aborted) -> bool:
        is_recent = time.monotonic() - self.began < TOGETHER_SECONDS
        return is_recent and attempt in self.attempts.get(attempt.route.worker, ())

    def tally(self, worker: Worker) -> AbortCount:
        attempts = self.attempts[worker]
        aborted = sum(one.was_aborted for one in attempts)
        going_on = sum(one.is_running and one.began < self.began - TOGETHER_SECONDS for one in attempts)
        return AbortCount(aborted, going_on, len(attempts) - aborted - going_on)

    def runs_on(self, workers: Collection[Worker]) -> bool:
        return any(attempt.is_running for worker in workers for attempt in self.attempts[worker])


class Witnesses:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._wave: Wave | None = None
        self._step_ended_at = -math.inf

    def note(self, attempt: Aborted) -> Wave:
        """To be called as soon as an attempt is aborted, whether or not anyone asks why."""
        if self._wave is None or not self._wave.has(attempt):
            self._wave = Wave(self._fleet.workers.values(), attempt)
        return self._wave

    async def was_for_update(self, attempt: Aborted) -> bool:
        worker, aborted_at = attempt.route.worker, time.monotonic()
        is_paused = await self._fleet.check_paused(attempt.route.workers)
        news = WorkerNews(is_paused, worker.version != attempt.version, worker.version_at, worker.resumed_at)
        return explains_abort(news, aborted_at, began_paused=attempt.began_paused)

    async def cause(self, attempt: Aborted, wave: Wave, end_step: Callable[[float], None]) -> Cause:
        """The cause of an abort that was not for an update.

        `end_step` gets the earliest time at which `abort_all` was sent.
        """
        worker = attempt.route.worker
        if not worker.engine.has_abort_all:
            return Cause.ALONE
        if worker not in wave.verdicts:
            wave.verdicts[worker] = self._fleet.network.background.spawn(self._judge(wave, worker, end_step))
        cause = await asyncio.shield(wave.verdicts[worker])
        return Cause.END_OF_STEP if attempt.began < self._step_ended_at else cause

    async def _judge(self, wave: Wave, worker: Worker, end_step: Callable[[float], None]) -> Cause:
        deadline = time.monotonic() + TOGETHER_SECONDS
        while True:
            cause = cause_among(
                wave.tally(worker), (wave.tally(other) for other in wave.attempts if other is not worker)
            )
            if cause is Cause.END_OF_STEP:
                self._step_ended_at = max(wave.began, self._step_ended_at)
                end_step(wave.began - TOGETHER_SECONDS)
                return cause
            undecided = wave.attempts.keys() if cause is Cause.ONLY_ONE else [worker]
            if time.monotonic() > deadline or not wave.runs_on(undecided):
                return cause
            await asyncio.sleep(LOOK_SECONDS)
