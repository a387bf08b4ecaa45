"""One generation: match its prompt; lease a worker, make an attempt and decide, until it is done; then record it."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Iterator
from typing import Any, Protocol

from slime_router.core.errors import Paused, RawLogprobs, RouterError, Unreachable, Unsupported, WorkerError
from slime_router.core.reply import Finish
from slime_router.core.request import GenerationRequest
from slime_router.fleet.routes import Route
from slime_router.fleet.scheduler import Lease
from slime_router.fleet.worker import Worker
from slime_router.generate import decisions
from slime_router.generate.attempt import Attempt, MediaFindings, StreamTarget
from slime_router.generate.decisions import Cause, Next, Progress
from slime_router.generate.output import Output
from slime_router.generate.prompt import Prompt
from slime_router.generate.served_model import ServedModel
from slime_router.rollouts.cache import Pins

logger = logging.getLogger(__name__)

QUEUE_FULL = 503
# With one of these, something else may have taken the worker's port.
NOT_A_WORKERS_STATUSES = (401, 403, 404, 405)
LAST_TOKENS_SECONDS = 2


class TurnHandler(Protocol):
    """The policy, or a frozen model."""

    served: ServedModel

    async def match(self, request: GenerationRequest, pins: Pins) -> Prompt: ...
    def sibling(self, prompt: Prompt, request: GenerationRequest, pins: Pins) -> Prompt: ...
    async def record(self, generation: "Generation") -> None: ...
    async def note_error(self, prompt: Prompt, error: RouterError) -> None: ...


class Generation:
    prompt: Prompt  # Once it is matched,
    output: Output  # as is this.

    def __init__(
        self, request: GenerationRequest, model: TurnHandler, in_flight: "InFlight", client: StreamTarget | None = None
    ) -> None:
        """`client` gets the output as it grows."""
        self.request = request  # Once it is matched, with all that its session and its chat imply.
        self.is_choice = False  # It is one of several replies to a single call.
        self.rollout = 0  # The one whose end also ends this generation.
        self.route: Route | None = None  # Of the last attempt.
        self.attempt: Attempt | None = None  # While one is running.
        self.stopped = False  # No further attempt may begin.
        self.client_left = False
        self.queued_until = -math.inf  # When it last waited for room in a KV cache.
        self.epoch = model.served.fleet.versions.epoch
        self._model = model
        self._served = model.served
        self._in_flight = in_flight
        self._client = client
        self._woken: asyncio.Future[None] | None = None

        # What its attempts have shown.
        self._media = MediaFindings()
        self._used: set[Worker] = set()
        self._failed_on: list[Worker] = []
        self._unable: tuple[Worker, ...] = ()  # Those that cannot honour the request.
        self._aborts = 0  # Since the weights last moved.
        self._aborted_under: str | None = None
        self._was_aborted_alone = False
        self._was_interrupted = False  # Its last attempt met an abort or a pause, so an update may be under way.
        self._resends = 0
        self._fruitless = 0  # Attempts in a row that made no progress.

    async def run(self, pins: Pins) -> None:
        self.take(await self._model.match(self.request, pins))
        try:
            await self.sample()
            await self.record()
        except RouterError as error:
            await self._model.note_error(self.prompt, error)
            raise

    def take(self, prompt: Prompt) -> None:
        self.prompt, self.request, self.output = prompt, prompt.request, prompt.new_output()
        if prompt.episode is not None:
            self._in_flight.assign(self, prompt.episode.id)
            if prompt.episode.session and prompt.episode.stops_generations:  # It ended during the match.
                self.stop()

    async def sample(self) -> None:
        step = Next.RESUME
        while step in (Next.RESUME, Next.RESTART):
            if self._fruitless and not self.stopped:
                await asyncio.sleep(decisions.back_off_seconds(self._fruitless))
            lease = self._new_lease()
            try:
                route = await self._route_for(lease)
                step = await self._attempt_on(route, lease) if route else Next.RETURN
            except RouterError as error:
                if not (self.output.ids and self.request.takes_aborts):
                    self._served.stats["tokens_left_out"].labels("gave_up").inc(len(self.output.ids))
                    raise
                logger.warning("rid=%s: returning a partial reply as an abort: %s", self.request.rid, error)
                step = Next.RETURN
            finally:
                lease.length = self.output.prompt_length + len(self.output.ids)
                self._served.scheduler.give_up(lease)
            self._take_step(step)

    async def record(self) -> None:
        """Only then is the client told of the finish."""
        await self._model.record(self)
        if self._client:
            await self._client.send(self.output)

    @property
    def streams(self) -> bool:
        """Bytes that were streamed cannot be taken back, so a reply that might restart is sent when it is complete."""
        return self._client is not None and not self.request.might_restart

    # Leasing.

    def _new_lease(self) -> Lease:
        scheduler = self._served.scheduler
        is_picky = self.route is not None or self._needs_tempered or self.request.caller.worker
        can_go_on = not self.output.ids or self.streams or self.stopped or scheduler.has(self._suits)
        if not can_go_on and scheduler.has(self._can_honour):
            self._restart()
        return self.prompt.lease(len(self.output.ids), self.route, self._failed_on, self._suits if is_picky else None)

    @property
    def _needs_tempered(self) -> bool:
        return self.request.sampling.reshapes_logits and not self._served.fleet.config.accept_raw_logprobs

    def _can_honour(self, worker: Worker) -> bool:
        if worker in self._unable:
            return False
        if self.request.caller.worker:
            return self._served.fleet.goes_with(worker, self.request.caller.worker)
        return _is_not_raw(worker) or not (self._needs_tempered and self._served.scheduler.has(_is_not_raw))

    def _suits(self, worker: Worker) -> bool:
        """All of a turn's logprobs must mean the same."""
        if self.output.ids and not self.output.request.sampling.same_in_every_mode:
            return self._can_honour(worker) and worker.config.logprobs_mode == self.output.logprobs_mode
        return self._can_honour(worker)

    async def _route_for(self, lease: Lease) -> Route | None:
        """None if the generation was stopped while it waited."""
        scheduler = self._served.scheduler
        while not self.stopped:
            scheduler.give_up(lease)  # What it had before something came between.
            if self.prompt.rollout.is_suspended:
                await self._wait()
                continue
            await scheduler.ask(lease)
            while lease.news and not lease.news.done() and not self.stopped:
                self.queued_until = math.inf
                await self._wait(lease.news)
                self.queued_until = time.monotonic()
            route = lease.route
            if route is None or self.stopped or (self._must_ask(route) and not await self._is_running(route)):
                continue
            if route.worker.usable and not self.stopped and not self.prompt.rollout.is_suspended:
                self._was_interrupted = False
                return route._replace(rank=None) if self.request.picks_rank else route
        return None

    def _must_ask(self, route: Route) -> bool:
        """Trainers update workers behind our back. While one is busy, its replies and aborts tell us."""
        worker = route.worker
        if self._was_interrupted or route.is_paused or not worker.attempts or self.request.on_abort == "update":
            return True
        return worker.suspicions > 0 and not worker.gives_spans

    async def _is_running(self, route: Route) -> bool:
        """A request is salted by its worker's version, so it waits out a pause here, where the next can be learnt.

        False for a pause that was not known before, since another worker may be running.
        """
        fleet, was_paused = self._served.fleet, route.is_paused
        with route.occupied():
            await fleet.check(route.workers)
            if route.is_paused and not was_paused:
                return False
            for worker in route.workers:
                if self._was_interrupted or worker.paused or not worker.reports_pause:
                    running = fleet.until_running(worker)
                    while running and not running.done() and not self.stopped and not worker.failures:
                        await self._wait(running)
        return True

    # Attempting, and deciding what follows.

    async def _attempt_on(self, route: Route, lease: Lease) -> Next:
        served, worker, had = self._served, route.worker, len(self.output.ids)
        if self.request.wants_logprobs and not _is_not_raw(worker) and self._needs_tempered:
            raise RawLogprobs(f"worker {worker.url} cannot answer this request, since its")
        if self.request.adapter in served.fleet.versions.adapters.unloaded:
            await served.require_adapter(self.request.adapter)
        if not had and (self.route or worker.config.preferred_sampling_params):
            # The worker would add its own defaults, and the turn must say how it was sampled.
            self.output = self.prompt.new_output(worker.config.preferred_sampling_params)
        attempt = self.attempt = Attempt(served, route, lease, self.output.request, self._used)
        attempt.may_be_resent = self._resends < served.fleet.config.max_attempts
        self.route = route
        self._used.update(route.workers)
        try:
            await attempt.run(self.prompt, self.output, self._media, self._client if self.streams else None)
            await self._require_current_weights(attempt)
        except (Unreachable, WorkerError) as error:
            self.attempt = None
            return await self._after_failure(attempt, error, had)
        except Unsupported:
            self._unable += (worker,)
            if not served.scheduler.has(self._can_honour):
                raise
            return Next.RESUME
        finally:
            self.attempt = None
        if had and not (self.streams or self.stopped or self.output.joinable):
            return self._counted(Next.RESTART)  # This attempt has a per-token field that the earlier ones lacked.
        if attempt.was_aborted:
            return self._counted(await self._after_abort(attempt, had))
        return Next.DONE

    async def _require_current_weights(self, attempt: Attempt) -> None:
        """A worker that restarted with old weights between two checks is caught by the version in its reply."""
        if attempt.must_resend and not self.streams:  # Its reply was quicker.
            problem = "the worker may have restarted"
        elif await attempt.has_gone_back(self.output.version) and not self.streams:
            problem = f"it has gone back to version {self.output.version}"
        else:
            return
        self._restart()
        raise Unreachable(problem)

    async def _after_abort(self, attempt: Attempt, had: int) -> Next:
        served, progress = self._served, self._progress()
        served.stats["aborts"].inc()
        self._was_interrupted = True
        if progress.is_stopped or progress.is_suspended:  # The router asked for it.
            return decisions.after_abort(progress, aborts_left=0)
        wave = served.witnesses.note(attempt)
        has_grown = len(self.output.ids) > had
        self._note_progress(has_grown)
        # A long reply may meet any number of updates. Its budget bounds those that each leave it longer.
        if had and has_grown and attempt.version != self._aborted_under:
            self._aborts = 0
        self._aborts, self._aborted_under = self._aborts + 1, attempt.version
        aborts_left = served.fleet.config.max_attempts - self._aborts
        step = decisions.after_abort(progress, aborts_left)
        # Its lease meanwhile keeps those that wait in the router from being sent after their step has ended.
        if step is Next.ASK_WORKER or served.scheduler.waiting:
            cause = Cause.ALONE
            if await served.witnesses.was_for_update(attempt):
                cause = Cause.UPDATE
            elif progress.mode == "auto" or served.scheduler.waiting:
                cause = await served.witnesses.cause(attempt, wave, self._in_flight.end_step)
            step = decisions.after_abort(self._progress(), aborts_left, cause)
            self._was_aborted_alone |= cause is Cause.ONLY_ONE
        if step is Next.GIVE_UP:
            raise RouterError(f"workers have aborted this generation {self._aborts} times (--max-attempts)", 503)
        return step

    async def _after_failure(self, attempt: Attempt, error: Unreachable | WorkerError, had: int) -> Next:
        fleet, worker = self._served.fleet, attempt.blamed
        if isinstance(error, Paused) and self._fruitless < fleet.config.max_attempts:
            self._was_interrupted = True
            self._note_progress(False)
            return Next.RESUME
        if isinstance(error, WorkerError):
            known, self._media = self._media, self._media.after(error, worker, self.prompt)
            if self._media != known:
                return Next.RESUME
            if error.status in NOT_A_WORKERS_STATUSES:
                await fleet.suspect(worker)
            if error.status != QUEUE_FULL and (worker.alive or error.status not in NOT_A_WORKERS_STATUSES):
                raise error  # It is the request's own, and its answer.
        if self.stopped:
            return Next.RETURN
        if attempt.must_resend:
            self._resends += 1
        else:
            await self._blame(worker, error, had)
        step = self._counted(decisions.after_failure(self._progress())) if len(self.output.ids) > had else Next.RESUME
        failures = len(self._failed_on)
        if step in (Next.RESUME, Next.RESTART) and failures >= fleet.config.max_attempts + len(fleet.workers):
            raise RouterError(f"{failures} attempts failed; the last on worker {worker.url}: {error}", 502)
        return step

    async def _blame(self, worker: Worker, error: Unreachable | WorkerError, had: int) -> None:
        request, fleet = self.request, self._served.fleet
        logger.warning("rid=%s session=%r: worker %s failed: %s", request.rid, request.session, worker.url, error)
        self._served.stats["worker_failures"].inc()
        self._note_progress(worker not in self._failed_on)
        self._failed_on.append(worker)
        if isinstance(error, Unreachable):
            await fleet.lost(worker)
            return
        alike = (other for other in fleet.workers.values() if other.usable and other.role == worker.role)
        if error.status == QUEUE_FULL and not had and all(other in self._failed_on for other in alike):
            raise error  # A request that waited in the router would miss a trainer's abort.

    def _note_progress(self, progress: bool) -> None:
        self._fruitless = 0 if progress else self._fruitless + 1

    def _progress(self) -> Progress:
        output = self.output
        return Progress(
            mode=output.request.on_abort,
            has_tokens=bool(output.ids),
            is_complete=output.is_complete,
            has_one_version=output.has_one_version,
            is_resumable=output.request.resumable and output.joinable,
            is_streamed=self.streams,
            is_stopped=self.stopped,
            is_suspended=self.prompt.rollout.is_suspended,
            takes_aborts=output.request.takes_aborts,
            was_aborted_alone=self._was_aborted_alone,
        )

    def _counted(self, step: Next) -> Next:
        """Count a step that follows an attempt which had sampled, or was aborted."""
        self._served.stats["resumes"].inc(step is Next.RESUME)
        return step

    def _take_step(self, step: Next) -> None:
        output = self.output
        match step:
            case Next.FINISH:
                output.end_as_complete()
            case Next.RETURN if output.finish is None or output.finish.type != "abort":
                output.end_as(Finish("abort"))
            case Next.RESTART:
                self._restart()

    def _restart(self) -> None:
        self._served.stats["restarts"].inc()
        self._served.stats["tokens_left_out"].labels("restarted").inc(len(self.output.ids))
        self.output = self.prompt.new_output()

    # What the rest of the router does to it.

    async def _wait(self, *events: asyncio.Future[Any]) -> None:
        """Wait in the router, until one of the events, or until it is woken."""
        self._woken = asyncio.get_running_loop().create_future()
        await asyncio.wait([*events, self._woken], return_when=asyncio.FIRST_COMPLETED)
        self._woken = None

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def stop(self) -> None:
        """Begin no further attempt."""
        self.stopped = True
        self.wake()

    def abort(self) -> None:
        """End as an abort, with the tokens that its worker hands back in time."""
        self.stop()
        if self.attempt:
            self.attempt.abort_soon()
            asyncio.get_running_loop().call_later(LAST_TOKENS_SECONDS, self.cut)

    def cut(self) -> None:
        """Stop now, with what has arrived."""
        self.stop()
        if self.attempt:
            self.attempt.end("it was cut off")

    def abandon(self) -> None:
        self.client_left = True
        self.cut()


class InFlight:
    """All generations that have begun and not ended."""

    def __init__(self) -> None:
        self._all: set[Generation] = set()
        self._by_rollout: dict[int, set[Generation]] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Generation]:
        return iter(self._all)

    def of(self, rollout: int) -> Collection[Generation]:
        return self._by_rollout.get(rollout, ())

    def add(self, generations: list[Generation]) -> None:
        self._all.update(generations)

    def assign(self, generation: Generation, rollout: int) -> None:
        generation.rollout = rollout
        self._by_rollout.setdefault(rollout, set()).add(generation)

    def remove(self, generations: list[Generation]) -> None:
        for generation in generations:
            self._all.remove(generation)
            if generation.rollout:
                self._by_rollout[generation.rollout].remove(generation)
                if not self._by_rollout[generation.rollout]:
                    del self._by_rollout[generation.rollout]

    def end_step(self, since: float) -> None:
        """End those that may have missed a trainer's `abort_all`, since they waited for room at some time after."""
        for generation in self._all:
            if generation.queued_until > since and generation.request.on_abort in decisions.ENDED_WITH_THE_STEP:
                generation.abort()


def _is_not_raw(worker: Worker) -> bool:
    return worker.config.logprobs_mode != "raw"
