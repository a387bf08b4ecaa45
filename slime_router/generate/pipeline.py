"""The path of every generation, whatever its protocol and its engine: prepare, execute, record."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

from msgspec import structs

from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.generate import aborts
from slime_router.generate.execute import Execution
from slime_router.generate.frozen import FrozenModel, Models
from slime_router.generate.job import Job, Jobs
from slime_router.generate.output import Output
from slime_router.generate.prepare import Preparer
from slime_router.generate.prepared import Prepared
from slime_router.generate.record import Circumstances, Recorder
from slime_router.generate.served_model import ServedModel
from slime_router.generate.teaching import Teaching
from slime_router.generate.workers_parser import parse_on_worker
from slime_router.generation import GenerationRequest
from slime_router.pacing import Pacer
from slime_router.rollouts.model import Rollout, State
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.turns import Turns
from slime_router.web import files

logger = logging.getLogger(__name__)

# Gets the index of a choice and its output, whenever that has grown. The last call has a `finish`.
OnOutput = Callable[[int, Output], Awaitable[None]]


class Pipeline:
    def __init__(self, config: Config, served: ServedModel, rollouts: Rollouts, pacer: Pacer) -> None:
        self.config = config
        self.served = served
        self.models = Models(config, served, pacer)
        self.teaching = Teaching(rollouts, self.models)
        self.stats = rollouts.stats
        self._rollouts = rollouts
        self.pacer = pacer
        self.turns = Turns(rollouts)
        self.preparer = Preparer(config, rollouts, self.turns, served, pacer)
        self.jobs = Jobs()
        self._recorder = Recorder(rollouts, self.turns, accepts_raw=config.accept_raw_logprobs)
        rollouts.on_change = self._follow

    def _follow(self, rollout: Rollout) -> None:
        """Bring a rollout's generations into line with a change to it."""
        if rollout.state is not State.OPEN or rollout.replaced:
            self.served.scheduler.end(rollout.id)
        self.teaching.follow(rollout)
        jobs = self.jobs.of(rollout.id)
        if _is_over(rollout):
            aborts.stop_all([job for job in jobs if not job.stopped])
        for job in jobs:
            job.wake()

    @property
    def max_in_flight(self) -> int:
        return min(self.config.max_in_flight, files.most_generations())

    async def require_room(self, requests: Sequence[GenerationRequest], n: int) -> None:
        """An agent that gives up after this refusal is not at fault, so its episode is told."""
        limit = self.max_in_flight
        if len(self.jobs) + len(requests) * n <= limit:
            return
        self.stats["refused_for_load"] += 1
        if requests[0].session:
            async with self._rollouts.hold(requests[0].session) as rollout:
                if rollout:
                    await self.turns.note_setback(rollout, "infrastructure")
        bound = "--max-in-flight" if limit == self.config.max_in_flight else "the limit on open files, `ulimit -Hn`"
        raise RouterError(f"over {limit} generations would be in flight ({bound})", 429)

    @contextmanager
    def admit(self, requests: Sequence[GenerationRequest], n: int) -> Iterator[list[Job]]:
        """A job for each of `n` choices of each request. They count as in flight until the block ends."""
        if n > 1:
            requests = [structs.replace(one, rid=f"{one.rid}_{choice}") for one in requests for choice in range(n)]
        jobs = list(map(Job, requests))
        del requests  # The jobs let go of their prompts once those are prepared.
        for job in jobs:
            self.jobs.add(job)
        try:
            yield jobs
        finally:
            for job in jobs:
                self.jobs.remove(job)

    async def run(self, jobs: list[Job], n: int, on_output: OnOutput | None) -> list[Output]:
        """Each job's output, recorded before anyone is told of its finish."""
        frozen = self.models.frozen.get(jobs[0].request.caller.model)
        if frozen:
            return await self._run_frozen(frozen, jobs, n, on_output)
        async with AsyncExitStack() as held:
            prompts = []
            for first in range(0, len(jobs), n):
                if first:  # The first prompt was paced as its request was read.
                    await self.pacer.step(jobs[first].request.prompt_size)
                prompts += await self._prepare(jobs[first : first + n], held)

            async def run_one(index: int) -> Output:
                job, prepared = jobs[index], prompts[index]
                execution = await self._execute(job, prepared, partial(on_output, index) if on_output else None)
                await self._record(job, prepared, execution, is_choice=len(jobs) > 1)
                if on_output:
                    await on_output(index, execution.output)
                return execution.output

            if len(jobs) == 1:
                return [await run_one(0)]
            if on_output:
                return await _all_or_none(jobs, [run_one(index) for index in range(len(jobs))])
            # If one fails the client gets none, so none is recorded before all have succeeded.
            executions = await _all_or_none(jobs, list(map(self._execute, jobs, prompts)))
            await _all_or_none([], list(map(partial(self._record, is_choice=True), jobs, prompts, executions)))
            return [execution.output for execution in executions]

    async def _run_frozen(
        self, model: FrozenModel, jobs: list[Job], n: int, on_output: OnOutput | None
    ) -> list[Output]:
        """The session's settings are for the policy. But these calls end with its episode, and can let it down."""
        session = jobs[0].request.session
        async with self._rollouts.hold(session) if session else nullcontext() as rollout:

            async def run_one(index: int, job: Job) -> Output:
                job.request = structs.replace(job.request, sampling=job.request.sampling.for_sibling(index % n))
                if rollout and not rollout.finished:
                    self.jobs.assign(job, rollout.id)
                output = await model.generate(job, partial(on_output, index) if on_output else None)
                output.rollout = rollout.id if rollout else 0
                if on_output:
                    await on_output(index, output)
                return output

            try:
                outputs = await _all_or_none(jobs, list(starmap(run_one, enumerate(jobs))))
            except RouterError as error:
                if rollout and error.status >= 500:
                    await self.turns.note_setback(rollout, "infrastructure")
                raise
            if rollout and rollout.setback != "overflow":
                is_aborted = any(output.finish_type == "abort" for output in outputs)
                has_left = any(job.client_left for job in jobs)
                await self.turns.note_setback(rollout, "infrastructure" if is_aborted and not has_left else "")
            return outputs

    async def _prepare(self, choices: list[Job], held: AsyncExitStack) -> list[Prepared]:
        """The choices share one prompt."""
        first = await held.enter_async_context(self.preparer.prepare(choices[0].request))
        prompts = [first]
        self._count(first, first.pending.reused + first.cached_tokens)
        for number, job in enumerate(choices[1:], 1):
            rollout, pending = held.enter_context(self.turns.begin_sibling(first.rollout, first.pending))
            request = structs.replace(
                first.request, rid=job.request.rid, sampling=first.request.sampling.for_sibling(number)
            )
            prompts.append(replace(first, request=request, rollout=rollout, pending=pending))
            self._count(first, pending.length)
        for job, prepared in zip(choices, prompts, strict=True):
            job.request = prepared.request
            self.jobs.assign(job, prepared.rollout.id)
            if prepared.rollout.session and _is_over(prepared.rollout):  # It ended while the prompt was prepared.
                job.stop()
        return prompts

    def _count(self, prepared: Prepared, reused: int) -> None:
        self.stats["requests"] += 1
        self.stats["request_hits"] += bool(reused)
        self.stats["prompt_tokens"] += prepared.pending.length
        self.stats["reused_tokens"] += reused

    async def _execute(
        self, job: Job, prepared: Prepared, on_output: Callable[[Output], Awaitable[None]] | None = None
    ) -> Execution:
        began = time.monotonic()
        self.served.scheduler.turn_stats.note_turn(prepared.gap)
        execution = Execution(self.served, job, prepared, on_output)
        await execution.run()
        self._note_cache_use(execution)
        logger.debug(
            "rid=%s session=%r: %d prompt tokens (%d reused), %d sampled, %s, %.3f s",
            job.request.rid,
            job.request.session,
            prepared.pending.length,
            prepared.pending.reused,
            len(execution.output.ids),
            execution.output.finish_type,
            time.monotonic() - began,
        )
        return execution

    def _note_cache_use(self, execution: Execution) -> None:
        output, route = execution.output, execution.route
        self.served.scheduler.turn_stats.note_reply(len(output.ids))
        if route is None or output.cached_tokens is None or not output.prompt_tokens:
            return
        worker = route.prefill or route.worker
        worker.prompt_tokens += output.prompt_tokens
        worker.cached_tokens += output.cached_tokens
        self.stats["worker_prompt_tokens"] += output.prompt_tokens
        self.stats["worker_cached_tokens"] += output.cached_tokens

    async def _record(self, job: Job, prepared: Prepared, execution: Execution, *, is_choice: bool) -> None:
        output = execution.output
        if output.finish_type == "abort":
            self.served.scheduler.note_cut_short()
        if job.client_left:
            self.stats["disconnects"] += 1
            # A streaming trainer aborts by leaving, and sends what it has received as its next prompt.
            if not execution.streams:
                return
        elif output.finish_type == "abort":
            self.stats["aborts_returned"] += 1
            if not output.ids:
                await self.turns.note_setback(prepared.rollout, "infrastructure")
        if output.parser and output.parser.needs_worker:
            await parse_on_worker(self.served.fleet, output)
        await self.pacer.go_on(len(prepared.pending.context))
        await self._recorder.record(execution, prepared, Circumstances(is_choice, job.client_left))
        self.teaching.follow(prepared.rollout)


def _is_over(rollout: Rollout) -> bool:
    """What waits in a suspended rollout that has been replaced would wait for ever."""
    return rollout.is_cut_off or (rollout.replaced and rollout.is_suspended)


async def _all_or_none(jobs: list[Job], work: Sequence[Awaitable[Any]]) -> list[Any]:
    """Wait for all of it. The first error stops the jobs, and is raised once they have ended."""

    async def guarded(one: Awaitable[Any]) -> Any:
        try:
            return await one
        except RouterError:
            for job in jobs:
                job.abandon()
            raise

    results = await asyncio.gather(*map(guarded, work), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
