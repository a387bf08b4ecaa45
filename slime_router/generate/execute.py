"""Seeing one generation through aborts and worker failures: it makes attempts until it has something to answer with.

`decisions` says what follows each that ends early.
"""

import asyncio
import logging
import time

from slime_router.errors import RouterError, Unreachable, Unsupported, WorkerError
from slime_router.fleet.placement import Route
from slime_router.fleet.worker import Worker
from slime_router.generate import decisions
from slime_router.generate.attempt import Attempt
from slime_router.generate.decisions import Next, Progress, WorkerNews
from slime_router.generate.failures import Failures
from slime_router.generate.job import Job
from slime_router.generate.placing import Placing
from slime_router.generate.prepared import Prepared
from slime_router.generate.reading import OnOutput, has_gone_back, read_reply
from slime_router.generate.served_model import ServedModel
from slime_router.generate.worker_request import MediaFindings, worker_request
from slime_router.generation import Finish

logger = logging.getLogger(__name__)

# Reading a prompt token takes about this share of the time that sampling one does.
PREFILL_COST = 0.02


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
        self._aborts = 0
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
        if self._must_change_mode():
            self._do(Next.RESTART)
        while prepared.rollout.is_suspended and not job.stopped:
            await job.wait()
        if job.stopped:
            return self._do(Next.RETURN)
        affinity = prepared.affinity
        if self.route:
            affinity = affinity._replace(parent=self.route.place, suits=self._suits)
        lease = prepared.lease(len(self.output.ids)) if self._served.admits else None
        placing = Placing(self._served, job, lease)
        # Only a change of version from now on explains an abort.
        needs_version = job.request.on_abort == "update" and not self._aborts
        with placing.holding():
            route = await placing.route(affinity, self._failures.workers, needs_version=needs_version)
            if route is None or job.stopped:
                return self._do(Next.RETURN)
            try:
                return prepared.rollout.is_suspended or await self._try_on(route)
            finally:
                if lease:
                    lease.length = self.output.prompt_length + len(self.output.ids)

    def _can_honour(self, worker: Worker) -> bool:
        return worker.engine.name not in self._unable

    def _suits(self, worker: Worker) -> bool:
        """All of a turn's logprobs must mean the same."""
        output = self.output
        if not output.ids or output.request.sampling.same_in_every_mode:
            return self._can_honour(worker)
        return self._can_honour(worker) and worker.config.logprobs_mode == output.logprobs_mode

    def _must_change_mode(self) -> bool:
        """Whether workers are left, but none that can go on from the tokens so far."""
        if not self.output.ids or self.streams or self._job.stopped or self._served.placement.has(self._suits):
            return False
        return self._served.placement.has(self._can_honour)

    async def _try_on(self, route: Route) -> bool:
        fleet, worker, had = self._served.fleet, route.worker, len(self.output.ids)
        if not had:
            # The worker would add its own defaults, and the turn must say how it was sampled.
            if self.route or worker.config.preferred_sampling_params:
                self.output = self._prepared.new_output(worker.config.preferred_sampling_params)
            self.output.logprobs_mode = worker.config.logprobs_mode
        attempt = self._job.attempt = Attempt(fleet, route, self.output.request, self._used)
        attempt.may_be_recalled = self._recalls < fleet.config.max_attempts
        self.route = route
        self._used.update(route.workers)
        try:
            await self._sample(attempt)
        except (Unreachable, WorkerError) as error:
            return await self._after_failure(attempt, error, had)
        except Unsupported:
            self._unable.add(worker.engine.name)
            if not self._served.placement.has(self._can_honour):
                raise
            return True
        finally:
            self._job.attempt = None
        output = self.output
        worker.wants_media_as_text |= self._media.needs_text
        fleet.advice.on_sample(worker, output.request.sampling)
        if had and not (self.streams or self._job.stopped or output.joinable):
            return self._do(Next.RESTART)  # This attempt has a per-token field that the earlier ones lacked.
        if output.finish_type == "abort":
            return await self._after_abort(attempt, had)
        work = len(output.ids) - had + PREFILL_COST * output.prompt_length
        worker.pace.note(time.monotonic() - attempt.began, max(work, 1))
        return False

    async def _sample(self, attempt: Attempt) -> None:
        fleet, output = self._served.fleet, self.output
        interval = fleet.config.stream_interval
        request = worker_request(
            self._prepared, output, attempt, self._media, stream=self.streams, stream_interval=interval
        )
        await read_reply(fleet, attempt, request, output, self._on_output)
        if attempt.recalled and not self.streams:  # Its reply was quicker.
            self._do(Next.RESTART)
            raise Unreachable("the worker may have restarted")
        if await has_gone_back(fleet, attempt, output.version) and not self.streams:
            self._do(Next.RESTART)
            raise Unreachable(f"it has gone back to version {output.version}")

    async def _after_abort(self, attempt: Attempt, had: int) -> bool:
        served, progress = self._served, self._progress()
        served.stats["aborts"] += 1
        if progress.is_stopped or progress.is_suspended:  # The router asked for it.
            return self._do(decisions.after_abort(progress, aborts_left=0))
        self._aborts += 1
        self._note_progress(len(self.output.ids) > had)
        if served.admits:
            worker = attempt.route.prefill or attempt.route.worker
            served.admission.note_abort(worker.address, len(worker.attempts) + 1)
        aborts_left = served.fleet.config.max_attempts - self._aborts
        step = decisions.after_abort(progress, aborts_left)
        if step is Next.ASK_WORKER:
            was_update = await self._was_update(attempt)
            step = decisions.after_abort(self._progress(), aborts_left, was_update)
        return self._do(step)

    async def _was_update(self, attempt: Attempt) -> bool:
        route, worker, aborted_at = attempt.route, attempt.route.worker, time.monotonic()
        await self._served.fleet.check_paused(route.workers)
        is_paused = any(one.paused for one in route.workers)
        news = WorkerNews(is_paused, worker.version != attempt.version, worker.version_at, worker.resumed_at)
        return decisions.explains_abort(news, aborted_at, began_paused=attempt.began_paused)

    async def _after_failure(self, attempt: Attempt, error: Unreachable | WorkerError, had: int) -> bool:
        worker, failures = attempt.blamed, self._failures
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
