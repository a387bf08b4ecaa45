"""Seeing one generation through aborts and worker failures: it makes attempts until it has something to answer with.

`decisions` says what follows each that ends early.
"""

import asyncio
import logging
import time
from contextlib import AbstractContextManager, nullcontext

from slime_router.errors import Paused, RawLogprobs, RouterError, Unreachable, Unsupported, WorkerError
from slime_router.fleet.routes import Route
from slime_router.fleet.worker import Worker
from slime_router.generate import decisions
from slime_router.generate.attempt import Attempt
from slime_router.generate.decisions import Cause, Next, Progress
from slime_router.generate.failures import Failures
from slime_router.generate.job import Job
from slime_router.generate.placing import Placing
from slime_router.generate.prepared import Prepared
from slime_router.generate.reading import OnOutput, has_gone_back, read_reply
from slime_router.generate.sentinels import Sentinel, cause_of_abort
from slime_router.generate.served_model import ServedModel
from slime_router.generate.worker_request import MediaFindings, worker_request
from slime_router.generation import Finish

logger = logging.getLogger(__name__)

# Reading a prompt token takes about this share of the time that sampling one does.
PREFILL_COST = 0.02
# How long an aborted attempt waits to see whether its sentinel falls too. Its lease meanwhile keeps those that wait in
# the router from being sent only to be aborted, so it waits longer if there are any.
PATIENCE_SECONDS, LONG_PATIENCE_SECONDS = 0.1, 1.0


class Execution:
    def __init__(self, served: ServedModel, job: Job, prepared: Prepared, on_output: OnOutput | None) -> None:
        self.output = prepared.new_output()
        self.route: Route | None = None  # Of the last attempt.
        self.epoch = served.fleet.versions.epoch
        self._served = served
        self._job = job
        self._prepared = prepared
        # Bytes that were streamed cannot be taken back, so a reply that might restart is sent when it is complete.
        self._on_output = None if prepared.request.might_restart else on_output
        self._media = MediaFindings()
        self._failures = Failures(served, prepared.request)
        self._used: set[Worker] = set()
        self._unable: set[str] = set()  # The engines that cannot honour the request.
        self._aborts = 0  # Since the weights last moved.
        self._aborted_under: str | None = None
        self._was_interrupted = False  # Its last attempt met an abort or a pause, so an update may be under way.
        self._needs_tempered = prepared.request.sampling.reshapes_logits and not served.fleet.config.accept_raw_logprobs
        self._shuns_raw = False  # It needs tempered logprobs, and some worker gives them.
        self._recalls = 0
        self._fruitless = 0  # Attempts in a row that made no progress.

    @property
    def streams(self) -> bool:
        return self._on_output is not None

    async def run(self) -> None:
        try:
            while await self._try_once():
                if self._fruitless and not self._job.stopped:
                    await asyncio.sleep(decisions.back_off_seconds(self._fruitless))
        except RouterError as error:
            if not self.output.ids:
                raise
            logger.warning("rid=%s: returning a partial reply as an abort: %s", self._job.request.rid, error)
            self._do(Next.RETURN)
        finally:
            await self._served.sentinels.wait_for_those_left_by(self._job)

    def _do(self, step: Next) -> bool:
        """Like every method here that returns a bool, it says whether to make another attempt."""
        output, stats = self.output, self._served.stats
        match step:
            case Next.FINISH:
                output.end_as_complete()
            case Next.RETURN if output.finish is None or output.finish.type != "abort":
                output.end_as(Finish("abort"))
            case Next.RESUME:
                stats["resumes"] += 1
            case Next.RESTART:
                stats["restarts"] += 1
                stats["tokens_left_out.restarted"] += len(output.ids)
                self.output = self._prepared.new_output()
        return step in (Next.RESUME, Next.RESTART)

    def _progress(self) -> Progress:
        output = self.output
        return Progress(
            mode=output.request.on_abort,
            has_tokens=bool(output.ids),
            is_complete=output.is_complete,
            has_one_version=output.has_one_version,
            is_resumable=output.request.resumable and output.joinable,
            is_streamed=self.streams,
            is_stopped=self._job.stopped,
            is_suspended=self._prepared.rollout.is_suspended,
        )

    async def _try_once(self) -> bool:
        job, prepared = self._job, self._prepared
        self._shuns_raw = self._needs_tempered and self._served.scheduler.has(_is_not_raw)
        if self._must_change_mode():
            self._do(Next.RESTART)
        while prepared.rollout.is_suspended and not job.stopped:
            await job.wait()
        if job.stopped:
            return self._do(Next.RETURN)
        affinity = prepared.affinity(self._failures.workers)
        if self.route:
            affinity = affinity._replace(parent=self.route.place)
        if self.route or self._shuns_raw:
            affinity = affinity._replace(suits=self._suits)
        lease = prepared.lease(affinity, len(self.output.ids))
        with Placing(self._served, job, lease) as placing:
            route = await placing.route(was_interrupted=self._was_interrupted)
            self._was_interrupted = False
            if route is None or job.stopped:
                return self._do(Next.RETURN)
            try:
                if prepared.rollout.is_suspended:
                    return True
                with self._watching(route) as sentinel:
                    return await self._try_on(route, sentinel, placing)
            finally:
                lease.length = self.output.prompt_length + len(self.output.ids)

    def _watching(self, route: Route) -> AbstractContextManager[Sentinel | None]:
        if self._job.request.on_abort == "auto" and route.worker.engine.has_abort_all:
            return self._served.sentinels.watching(route, self._job)
        return nullcontext()

    def _can_honour(self, worker: Worker) -> bool:
        return worker.engine.name not in self._unable and (_is_not_raw(worker) or not self._shuns_raw)

    def _suits(self, worker: Worker) -> bool:
        """All of a turn's logprobs must mean the same."""
        output = self.output
        if not output.ids or output.request.sampling.same_in_every_mode:
            return self._can_honour(worker)
        return self._can_honour(worker) and worker.config.logprobs_mode == output.logprobs_mode

    def _must_change_mode(self) -> bool:
        """Whether workers are left, but none that can go on from the tokens so far."""
        if not self.output.ids or self.streams or self._job.stopped or self._served.scheduler.has(self._suits):
            return False
        return self._served.scheduler.has(self._can_honour)

    async def _try_on(self, route: Route, sentinel: Sentinel | None, placing: Placing) -> bool:
        fleet, worker, had = self._served.fleet, route.worker, len(self.output.ids)
        if self._needs_tempered and self._job.request.wants_logprobs and not _is_not_raw(worker):
            raise RawLogprobs(f"worker {worker.url} cannot answer this request, since its")
        if not had:
            # The worker would add its own defaults, and the turn must say how it was sampled.
            if self.route or worker.config.preferred_sampling_params:
                self.output = self._prepared.new_output(worker.config.preferred_sampling_params)
            self.output.logprobs_mode = worker.config.logprobs_mode
        attempt = self._job.attempt = Attempt(fleet, route, self.output.request, self._used)
        attempt.may_be_recalled = self._recalls < fleet.config.max_attempts
        if not had:
            self.output.adapter_load = attempt.adapter_load
        self.route = route
        self._used.update(route.workers)
        try:
            await self._sample(attempt, self._on_output and placing.sending(self._on_output))
        except (Unreachable, WorkerError) as error:
            return await self._after_failure(attempt, error, had)
        except Unsupported:
            self._unable.add(worker.engine.name)
            if not self._served.scheduler.has(self._can_honour):
                raise
            return True
        finally:
            self._job.attempt = None
        output = self.output
        worker.wants_media_as_text |= self._media.needs_text
        if output.request.adapter and output.request.adapter not in fleet.versions.adapters.loaded:
            fleet.versions.adapters.load(output.request.adapter)  # Its engine does not list them.
        if had and not (self.streams or self._job.stopped or output.joinable):
            return self._do(Next.RESTART)  # This attempt has a per-token field that the earlier ones lacked.
        if output.finish_type == "abort":
            return await self._after_abort(attempt, sentinel, had)
        work = len(output.ids) - had + PREFILL_COST * output.prompt_length
        worker.pace.note(time.monotonic() - attempt.began, max(work, 1))
        return False

    async def _sample(self, attempt: Attempt, on_output: OnOutput | None) -> None:
        fleet, output = self._served.fleet, self.output
        interval = fleet.config.stream_interval
        request = worker_request(
            self._prepared, output, attempt, self._media, stream=self.streams, stream_interval=interval
        )
        await read_reply(fleet, attempt, request, output, on_output)
        if attempt.recalled and not self.streams:  # Its reply was quicker.
            self._do(Next.RESTART)
            raise Unreachable("the worker may have restarted")
        if await has_gone_back(fleet, attempt, output.version) and not self.streams:
            self._do(Next.RESTART)
            raise Unreachable(f"it has gone back to version {output.version}")

    async def _after_abort(self, attempt: Attempt, sentinel: Sentinel | None, had: int) -> bool:
        served, progress = self._served, self._progress()
        served.stats["aborts"] += 1
        self._was_interrupted = True
        if progress.is_stopped or progress.is_suspended:  # The router asked for it.
            return self._do(decisions.after_abort(progress, aborts_left=0))
        has_grown = len(self.output.ids) > had
        self._note_progress(has_grown)
        # A long reply may meet any number of updates. Its budget bounds those that each leave it longer.
        if had and has_grown and attempt.version != self._aborted_under:
            self._aborts = 0
        self._aborts, self._aborted_under = self._aborts + 1, attempt.version
        aborts_left = served.fleet.config.max_attempts - self._aborts
        step = decisions.after_abort(progress, aborts_left)
        if step is Next.ASK_WORKER or served.scheduler.waiting:
            cause = await self._cause(attempt, sentinel or served.sentinels.on(attempt.route.worker))
            step = decisions.after_abort(self._progress(), aborts_left, cause)
        return self._do(step)

    async def _cause(self, attempt: Attempt, sentinel: Sentinel | None) -> Cause:
        served, job = self._served, self._job
        cause = Cause.ALONE
        if job.request.on_abort == "update":  # Asked at once, since a short pause would be over after the wait.
            cause = await cause_of_abort(
                served.fleet, attempt.route, attempt.version, began_paused=attempt.began_paused
            )
        if sentinel and cause is not Cause.UPDATE:
            patience = LONG_PATIENCE_SECONDS if served.scheduler.waiting else PATIENCE_SECONDS
            verdict = await sentinel.cause(patience)
            cause = cause if verdict is Cause.ALONE else verdict
        if cause is Cause.ALONE and job.request.on_abort == "auto" and sentinel:
            sentinel.stop_if_it_falls(job)
        return cause

    async def _after_failure(self, attempt: Attempt, error: Unreachable | WorkerError, had: int) -> bool:
        worker, failures = attempt.blamed, self._failures
        if isinstance(error, Paused) and self._fruitless < self._served.fleet.config.max_attempts:
            self._was_interrupted = True
            self._note_progress(False)
            return True
        if isinstance(error, WorkerError) and self._job.request.media:
            known, self._media = self._media, self._media.after(error, worker, self._prepared)
            if self._media != known:
                return True
        if not await failures.is_workers_fault(worker, error):
            raise error
        if self._job.stopped:
            return self._do(Next.RETURN)
        if attempt.recalled:
            self._recalls += 1
        else:
            self._note_progress(worker not in failures.workers)
            await failures.add(worker, error, had_tokens=bool(had))
        if len(self.output.ids) > had and not self._do(decisions.after_failure(self._progress())):
            return False
        failures.raise_if_too_many(worker, error)
        return True

    def _note_progress(self, progress: bool) -> None:
        self._fruitless = 0 if progress else self._fruitless + 1


def _is_not_raw(worker: Worker) -> bool:
    return worker.config.logprobs_mode != "raw"
