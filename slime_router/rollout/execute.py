"""Seeing one generation through aborts and worker failures.

A `Job` makes attempts until it has something to answer with. After an abort or a failure it does one of three things:

    resume    send prompt + the tokens so far, with what is left of the budget
    restart   send the prompt again, and drop the tokens so far
    return    answer with an abort, and the tokens so far
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from radix.spelling import spell_ids
from slime_router.errors import PromptTooLong, RouterError, Unreachable, Unsupported, WorkerError
from slime_router.fleet.admission import Admission, Seat
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.placement import Affinity, Placement, Route
from slime_router.fleet.worker import Worker
from slime_router.generation import Chunk, Finish, GenerationRequest, WorkerRequest
from slime_router.rollout.attempt import Attempt
from slime_router.rollout.gather import Gatherer
from slime_router.rollout.output import Output
from slime_router.rollout.prepare import Prepared
from slime_router.rollout.suspensions import Suspensions
from slime_router.stats import Stats

logger = logging.getLogger(__name__)

BACK_OFF_SECONDS = 0.05
MAX_BACK_OFF_SECONDS = 1.0
# Reading a prompt token takes about this share of the time that sampling one does.
PREFILL_COST = 0.02
# A change of version explains an abort only if we heard of it this recently. Workers are asked every second.
UPDATE_EXPLAINS_SECONDS = 1.5
QUEUE_FULL = 503
# With one of these, something else may have taken the worker's port.
STRANGERS_STATUSES = (401, 403, 404, 405)

OnOutput = Callable[[Output], Awaitable[None]]


class Next(Enum):
    ANSWER = auto()
    TRY_AGAIN = auto()


class Shared(NamedTuple):
    """What all jobs work with."""

    fleet: Fleet
    placement: Placement
    stats: Stats
    suspensions: Suspensions
    admission: Admission | None


class Job:
    """One generation in flight."""

    def __init__(self, request: GenerationRequest, shared: Shared, on_output: OnOutput | None) -> None:
        fleet, placement, stats, self._suspensions, self._admission = shared
        self.request = request
        self.epoch = fleet.versions.epoch
        self.attempt: Attempt | None = None  # While one is running.
        self.route: Route | None = None  # Of the last attempt.
        self.stopped = False  # No further attempt may begin.
        self.client_left = False
        self._fleet = fleet
        self._placement = placement
        self._stats = stats
        self._on_output = on_output
        self._stop: asyncio.Future[None] | None = None  # While it waits in the router.
        self._media_as_text = False
        self._expansion = 0  # The tokens that the worker makes of its media, if a refusal has told us.
        self._used: set[Worker] = set()
        self._failed_on: set[Worker] = set()
        self._unable: set[str] = set()  # The engines that cannot honour the request.
        self._aborts = 0
        self._failures = 0
        self._recalls = 0
        self._fruitless = 0  # Attempts in a row that made no progress.

    @property
    def streams(self) -> bool:
        return self._on_output is not None

    def stop(self) -> None:
        """Begin no further attempt."""
        self.stopped = True
        if self._stop and not self._stop.done():
            self._stop.set_result(None)

    async def _wait(self, event: asyncio.Future[Any]) -> None:
        """Until the event, or until it is stopped."""
        self._stop = asyncio.get_running_loop().create_future()
        await asyncio.wait([event, self._stop], return_when=asyncio.FIRST_COMPLETED)
        self._stop = None

    def cut(self) -> None:
        """Stop now, with what has arrived."""
        self.stop()
        if self.attempt:
            self.attempt.end("it was cut off")

    def abandon(self) -> None:
        self.client_left = True
        self.cut()

    async def run(self, prepared: Prepared) -> Output:
        self._prepared = prepared
        if self.request.might_restart:
            self._on_output = None  # Bytes that were streamed cannot be taken back, so it is sent when it is complete.
        self._output = prepared.new_output(self.request)
        try:
            while await self._try() is Next.TRY_AGAIN:
                if self._fruitless and not self.stopped:
                    await asyncio.sleep(min(BACK_OFF_SECONDS * 2 ** (self._fruitless - 1), MAX_BACK_OFF_SECONDS))
        except RouterError as error:
            if not self._output.ids:
                raise
            logger.warning("rid=%s: returning a partial reply as an abort: %s", self.request.rid, error)
            self._give_up()
        return self._output

    async def _try(self) -> Next:
        if self._must_change_mode():
            self._restart()
        while self.request.session in self._suspensions and not self.stopped:
            await self._wait(self._suspensions.end_of(self.request.session))
        if self.stopped:
            return self._give_up()
        if self._admission is None:
            return await self._try_on(await self._place(None))
        seat = self._prepared.seat(len(self._output.ids), drains=self.request.on_abort in ("return", "update"))
        with self._admission.holding(seat):
            route = await self._place(seat)
            try:
                return await self._try_on(route)
            finally:
                seat.length = self._output.prompt_length + len(self._output.ids)

    async def _try_on(self, route: Route | None) -> Next:
        if route is None or self.stopped:
            return self._give_up()
        if self.request.session in self._suspensions:
            return Next.TRY_AGAIN
        if self.route and not self._output.ids:  # An earlier attempt left nothing to keep.
            self._output = self._prepared.new_output(self.request)
        had = len(self._output.ids)
        if not had:
            self._output.logprobs_mode = route.worker.config.logprobs_mode
            # The worker would add these by itself, and the turn must say how it was sampled.
            self.request.sampling.default_to(route.worker.config.preferred_sampling_params or {})
        attempt = self.attempt = Attempt(self._fleet, route, self.request, self._used)
        attempt.may_be_recalled = self._recalls < self._fleet.config.max_attempts
        self.route = route
        self._used.update(route.workers)
        try:
            await self._sample(attempt)
            await self._check_version(attempt)
        except (Unreachable, WorkerError) as error:
            return await self._after_failure(attempt, error, had)
        except Unsupported:
            self._unable.add(route.worker.engine.name)
            if not self._placement.has(lambda worker: worker.engine.name not in self._unable):
                raise
            return Next.TRY_AGAIN
        finally:
            self.attempt = None
        route.worker.wants_media_as_text |= self._media_as_text
        self._fleet.advice.on_sample(route.worker, self.request.sampling)
        if had and not (self.streams or self.stopped or self._output.joinable):
            return self._restart()  # This attempt has a per-token field that the earlier ones lacked.
        if self._output.finish_type == "abort":
            return await self._after_abort(attempt, had)
        work = len(self._output.ids) - had + PREFILL_COST * self._output.prompt_length
        route.worker.pace.note(time.monotonic() - attempt.began, max(work, 1))
        return Next.ANSWER

    def _suits(self, worker: Worker) -> bool:
        """All of a turn's logprobs must mean the same."""
        if worker.engine.name in self._unable:
            return False
        if not self._output.ids or self.request.sampling.same_in_every_mode:
            return True
        return worker.config.logprobs_mode == self._output.logprobs_mode

    def _must_change_mode(self) -> bool:
        """Whether workers are left, but none that can go on from the tokens so far."""
        if not self._output.ids or self.streams or self.stopped or self._placement.has(self._suits):
            return False
        return self._placement.has(lambda worker: worker.engine.name not in self._unable)

    async def _place(self, seat: Seat | None) -> Route | None:
        """None if it was stopped or aborted while it waited."""
        affinity = self._prepared.affinity
        if self.route:
            affinity = affinity._replace(parent=self.route.place, suits=self._suits)
        while True:
            route: Route | None = await self._placement.route(affinity, self._failed_on)
            if seat and route:
                route = await self._admitted(seat, route, affinity)
                if self.stopped or (seat.drained_by and await self._ends_with_abort(seat)):
                    return None
            if route is None:
                continue
            if self._must_ask_version(route.worker):
                with route.worker.occupied():
                    await self._fleet.check([route.worker])
            if route.worker.usable:
                break
        if self.request.picks_rank:
            return route._replace(rank=None)
        return route

    async def _admitted(self, seat: Seat, route: Route, affinity: Affinity) -> Route | None:
        assert self._admission is not None
        self._admission.give_up(seat)  # What it had before its worker turned out to be unusable.
        seat.places = partial(self._placement.places, affinity, self._failed_on)
        self._admission.ask(seat, route.place)
        if seat.news is None and seat.place == route.place:
            return route
        if seat.news and not seat.news.done() and not self.stopped:
            await self._wait(seat.news)
        return seat.place and self._placement.route_to(seat.place, affinity, self._failed_on)

    async def _ends_with_abort(self, seat: Seat) -> bool:
        """An `abort_all` reached the workers while it waited here. It fares as if it had been among their requests."""
        worker, seat.drained_by = self._fleet.workers.get(seat.drained_by), ""
        self._stats["aborts"] += 1
        if self.request.on_abort == "return" or worker is None:
            return True
        aborted_at = time.monotonic()
        await self._fleet.check_paused([worker])
        return not (worker.paused or worker.version_at > max(aborted_at - UPDATE_EXPLAINS_SECONDS, seat.waiting_since))

    def _must_ask_version(self, worker: Worker) -> bool:
        """Trainers update workers behind our back."""
        if self.request.on_abort == "update" and not self._aborts:
            return True  # Only a change from now on explains an abort.
        # Without spans, a reply's version is exact only if the worker is known to have had it from the start.
        return not worker.gives_spans and (not worker.attempts or worker.suspicions > 0)

    async def _sample(self, attempt: Attempt) -> None:
        route, output = attempt.route, self._output
        request = self._worker_request(attempt)
        prefill = route.prefill.engine if route.prefill else None
        with Gatherer(output, request, attempt.version, self._fleet.versions) as gatherer:
            try:
                async with attempt.running(), aclosing(route.worker.engine.generate(request, prefill)) as chunks:
                    async for chunk in chunks:
                        gatherer.add(chunk)
                        if chunk.finish:
                            _note_finish(attempt, chunk)
                        elif output.finish:
                            return  # At a stop string that the worker could not see.
                        elif self._on_output:
                            await self._on_output(output)
            except Unreachable:
                if not attempt.finished:  # Else only the end of the stream is missing.
                    raise
            finally:
                if not attempt.finished and not route.worker.engine.streams_versions and gatherer.count:
                    await self._fleet.check([route.worker])
                    gatherer.may_be_as_new_as(route.worker.version)
        if not attempt.finished:
            raise Unreachable("its stream ended early")

    def _worker_request(self, attempt: Attempt) -> WorkerRequest:
        prepared, output = self._prepared, self._output
        request = WorkerRequest(
            generation=self.request,
            rid=attempt.rid,
            ids=[*prepared.ids, spell_ids(output.ids)],
            text=prepared.text,
            length=output.prompt_length + len(output.ids),
            vocab_size=prepared.model.vocab_size,
            sampling=self.request.sampling,
            stream=self.streams,
            resumed=bool(output.ids),
            rank=attempt.route.rank,
            experts_start=None,
            stream_interval=self._fleet.config.stream_interval,
        )
        if output.ids:
            request.sampling = self.request.sampling.after(len(output.ids))
        if self.request.media and (self._media_as_text or attempt.route.worker.wants_media_as_text):
            request.text = prepared.text or prepared.as_text()
        most, length = attempt.route.worker.config.most_tokens, request.length + self._expansion
        if self.request.fits_context and most:
            if length >= most:
                raise PromptTooLong(length, most - 1)
            request.sampling = request.sampling.within(most - length)
        if self.request.experts_start is not None:
            request.experts_start = output.experts_end or prepared.known_experts
        return request

    async def _check_version(self, attempt: Attempt) -> None:
        """A worker that restarted with old weights between two checks is caught by its reply."""
        worker, version = attempt.route.worker, self._output.version
        if attempt.recalled and not self.streams:  # Its reply was quicker.
            self._restart()
            raise Unreachable("the worker may have restarted")
        if version is None:
            return
        if worker.engine.is_router and self._fleet.versions.rank(version) < self._fleet.versions.rank(worker.version):
            return
        self._fleet.observe(worker, version, attempt.began)
        if version == attempt.version or worker.caught_up:
            return
        await self._fleet.check(self._fleet.live())  # It restarted, or they all did.
        if not worker.caught_up and not self.streams:
            self._restart()
            raise Unreachable(f"it has gone back to version {version}")

    async def _after_abort(self, attempt: Attempt, had: int) -> Next:
        mode, output = self.request.on_abort, self._output
        self._stats["aborts"] += 1
        if self.request.session in self._suspensions and not self.stopped:
            return Next.ANSWER if output.end_if_complete() else self._resume_or_restart()
        self._aborts += 1
        if self._admission and not self.stopped:
            worker = attempt.route.prefill or attempt.route.worker
            self._admission.note_abort(worker.address, len(worker.attempts) + 1)
        if self.stopped or mode == "return":
            return Next.ANSWER
        if (mode != "restart" or output.has_one_version) and output.end_if_complete():
            return Next.ANSWER
        if self._aborts >= self._fleet.config.max_attempts:
            return Next.ANSWER
        if mode == "update" and not await self._was_update(attempt):
            return Next.ANSWER
        if self.stopped:
            return Next.ANSWER
        self._note_progress(len(output.ids) > had)
        return self._resume_or_restart()

    async def _was_update(self, attempt: Attempt) -> bool:
        """An abort does not say why it happened, so the worker is asked whether it is paused or has just moved on."""
        route, aborted_at = attempt.route, time.monotonic()
        await self._fleet.check_paused(route.workers)
        if any(worker.paused for worker in route.workers):
            return True
        if route.worker.version == attempt.version:
            return False
        if attempt.began_paused and route.worker.version_at <= route.worker.resumed_at:
            return False  # That update was over before this attempt ran.
        return route.worker.version_at > aborted_at - UPDATE_EXPLAINS_SECONDS

    async def _after_failure(self, attempt: Attempt, error: Unreachable | WorkerError, had: int) -> Next:
        worker = attempt.blamed
        if isinstance(error, WorkerError) and self.request.media and self._learns_from(worker, error):
            return Next.TRY_AGAIN
        if isinstance(error, WorkerError) and not await self._is_workers_fault(worker, error):
            raise error
        if self.stopped:
            return self._give_up()
        if attempt.recalled:
            self._recalls += 1
        else:
            await self._blame(worker, error, had)
        if len(self._output.ids) > had:
            if self._output.end_if_complete():
                return Next.ANSWER
            if self._resume_or_restart() is Next.ANSWER:
                return self._give_up()
        if self._failures >= self._fleet.config.max_attempts + len(self._fleet.workers):
            raise RouterError(f"{self._failures} attempts failed; the last on worker {worker.url}: {error}", 502)
        return Next.TRY_AGAIN

    async def _blame(self, worker: Worker, error: Unreachable | WorkerError, had: int) -> None:
        request = self.request
        logger.warning("rid=%s session=%r: worker %s failed: %s", request.rid, request.session, worker.url, error)
        self._stats["worker_failures"] += 1
        self._failures += 1
        self._note_progress(worker not in self._failed_on)
        self._failed_on.add(worker)
        if isinstance(error, Unreachable):
            await self._fleet.lost(worker)
        elif error.status == QUEUE_FULL and not had and self._failed_on_all_like(worker):
            raise error  # A request that waited in the router would miss a trainer's abort.

    def _learns_from(self, worker: Worker, error: WorkerError) -> bool:
        """What a worker makes of media, only its refusal tells. Each thing is learnt once."""
        sent_ids = self._prepared.text is None and not (self._media_as_text or worker.wants_media_as_text)
        if error.status == 500 and sent_ids:
            self._media_as_text = True  # Some processors take only text.
            return True
        length = worker.engine.prompt_length_in(error) or 0
        if self.request.fits_context and not self._expansion and length > self._output.prompt_length:
            self._expansion = length - self._output.prompt_length
            return True
        return False

    async def _is_workers_fault(self, worker: Worker, error: WorkerError) -> bool:
        if error.status in STRANGERS_STATUSES:
            await self._fleet.suspect(worker)
            return not worker.alive
        return error.status == QUEUE_FULL

    def _failed_on_all_like(self, worker: Worker) -> bool:
        alike = (other for other in self._fleet.workers.values() if other.usable and other.role == worker.role)
        return all(other in self._failed_on for other in alike)

    def _note_progress(self, progress: bool) -> None:
        self._fruitless = 0 if progress else self._fruitless + 1

    def _resume_or_restart(self) -> Next:
        request, output = self.request, self._output
        can_resume = request.on_abort != "restart" and request.resumable and output.joinable
        if can_resume or not output.ids:
            self._stats["resumes"] += 1
            return Next.TRY_AGAIN
        if self.streams:
            return Next.ANSWER
        return self._restart()

    def _restart(self) -> Next:
        self._stats["restarts"] += 1
        self._stats["tokens_left_out.restarted"] += len(self._output.ids)
        self._output = self._prepared.new_output(self.request)
        return Next.TRY_AGAIN

    def _give_up(self) -> Next:
        self._output.end_as(Finish("abort"))
        return Next.ANSWER


def _note_finish(attempt: Attempt, chunk: Chunk) -> None:
    worker = attempt.route.worker
    attempt.finished = True
    worker.gives_spans = chunk.spans is not None
    if chunk.finish and chunk.finish.keeps_state:
        worker.spoil(attempt.rid)
