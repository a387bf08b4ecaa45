"""The path of every generation, whatever its protocol and its engine: prepare, execute, record."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from slime_router.config import Config
from slime_router.engines.base import Network
from slime_router.errors import RouterError
from slime_router.fleet.admission import Admission
from slime_router.fleet.events import Event, Events
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.placement import Place, Placement
from slime_router.generation import GenerationRequest
from slime_router.ledger.ledger import Ledger
from slime_router.ledger.store import Store
from slime_router.pacing import Pacer
from slime_router.rollout.execute import Job, Shared
from slime_router.rollout.output import Output
from slime_router.rollout.prepare import Prepared, Preparer
from slime_router.rollout.record import Recorder
from slime_router.rollout.served_model import ServedModel
from slime_router.rollout.suspensions import Suspensions
from slime_router.rollout.workers_parser import parse_on_worker
from slime_router.stats import Stats

logger = logging.getLogger(__name__)

# Gets the index of a choice and its output, whenever that has grown. The last call has a `finish`.
OnOutput = Callable[[int, Output], Awaitable[None]]


class Pipeline:
    def __init__(self, config: Config, shard: int = 0) -> None:
        self.config = config
        self.stats = Stats()
        self.pacer = Pacer()
        self.served = ServedModel(config, self.pacer)
        self.ledger = Ledger(config, shard, self.stats, self.pacer)
        self.fleet = Fleet(config, Network(config, self.pacer), self.ledger.cache.versions, self.served.meet)
        self.served.attach(self.ledger, self.fleet)
        if self.ledger.store:
            _keep_in(self.ledger.store, self.fleet.events)
        self.placement = Placement(self.fleet)
        self.preparer = Preparer(config, self.ledger, self.served, self.pacer)
        self.jobs: set[Job] = set()
        self.suspensions = Suspensions(config.max_in_flight)
        self.admission = Admission(self._kv_tokens, self.stats, config.shards)
        self.ledger.on_end = self.admission.end
        self._admits = config.policy == "rollout_aware"
        admission = self.admission if self._admits else None
        self._shared = Shared(self.fleet, self.placement, self.stats, self.suspensions, admission)
        self._recorder = Recorder(self.ledger)
        self._connections: AbstractAsyncContextManager[Any] = nullcontext()
        if config.max_connections:
            self._connections = asyncio.Semaphore(config.max_connections)

    def _kv_tokens(self, place: Place) -> int:
        worker = self.fleet.workers.get(place.address)
        return worker.engine.kv_tokens if worker else 0

    async def close(self) -> None:
        await self.fleet.close()
        await self.ledger.close()

    @contextmanager
    def admit(self, requests: Sequence[GenerationRequest], n: int, on_output: OnOutput | None) -> Iterator[list[Job]]:
        """A job for each of `n` choices of each request. They count as in flight until the block ends."""
        limit = self.config.max_in_flight
        if len(self.jobs) + len(requests) * n > limit:
            raise RouterError(f"over {limit} generations are in flight (--max-in-flight)", 429)
        if n > 1:
            requests = [replace(request, rid=f"{request.rid}_{choice}") for request in requests for choice in range(n)]
        jobs = []
        for index, request in enumerate(requests):
            emit = partial(on_output, index) if on_output else None
            jobs.append(Job(request, self._shared, emit))
        self.jobs.update(jobs)
        try:
            yield jobs
        finally:
            self.jobs.difference_update(jobs)
            jobs.clear()  # Whatever still refers to the list must not keep their outputs alive.

    async def run(self, jobs: list[Job], n: int, on_output: OnOutput | None) -> list[Output]:
        """Each job's output, recorded before anyone is told of its finish."""
        async with AsyncExitStack() as held:
            prompts = []
            for first in range(0, len(jobs), n):
                if first:  # The first prompt was paced as its request was read.
                    await self.pacer.step(jobs[first].request.prompt_size)
                prompts += await self._prepare(jobs[first : first + n], held)

            async def run_one(index: int) -> Output:
                output = await self._execute(jobs[index], prompts[index])
                await self._record(jobs[index], prompts[index], output, is_choice=len(jobs) > 1)
                if on_output:
                    await on_output(index, output)
                return output

            if len(jobs) == 1:
                return [await run_one(0)]
            if on_output:
                return await _all_or_none(jobs, [run_one(index) for index in range(len(jobs))])
            # If one fails the client gets none, so none is recorded before all have succeeded.
            outputs = await _all_or_none(jobs, list(map(self._execute, jobs, prompts)))
            await _all_or_none([], list(map(partial(self._record, is_choice=True), jobs, prompts, outputs)))
            return outputs

    async def _prepare(self, choices: list[Job], held: AsyncExitStack) -> list[Prepared]:
        """The choices share one prompt."""
        request = choices[0].request
        first = await held.enter_async_context(self.preparer.prepare(request))
        for job in choices[1:]:
            job.request = replace(request, rid=job.request.rid)  # With what preparing has added to it.
        for job in choices:
            job.request.prompt = None
        prompts = [first]
        self._count(first, first.pending.reused + first.cached_tokens)
        for _ in choices[1:]:
            sibling = held.enter_context(self.ledger.cache.begin_sibling(first.pending))
            prompts.append(replace(first, pending=sibling))
            self._count(first, sibling.length)
        return prompts

    def _count(self, prepared: Prepared, reused: int) -> None:
        self.stats["requests"] += 1
        self.stats["request_hits"] += bool(reused)
        self.stats["prompt_tokens"] += prepared.pending.length
        self.stats["reused_tokens"] += reused

    async def _execute(self, job: Job, prepared: Prepared) -> Output:
        began = time.monotonic()
        if self._admits:
            self.admission.habits.note_turn(prepared.gap)
        async with self._connections:
            output = await job.run(prepared)
        self._note_cache_use(job, prepared, output)
        logger.debug(
            "rid=%s session=%r: %d prompt tokens (%d reused), %d sampled, %s, %.3f s",
            job.request.rid,
            job.request.session,
            prepared.pending.length,
            prepared.pending.reused,
            len(output.ids),
            output.finish_type,
            time.monotonic() - began,
        )
        return output

    def _note_cache_use(self, job: Job, prepared: Prepared, output: Output) -> None:
        self.admission.habits.note_reply(len(output.ids))
        if job.route is None or output.cached_tokens is None or not output.prompt_tokens:
            return
        worker, parent = job.route.prefill or job.route.worker, prepared.pending.parent
        worker.prompt_tokens += output.prompt_tokens
        worker.cached_tokens += output.cached_tokens
        self.stats["worker_prompt_tokens"] += output.prompt_tokens
        self.stats["worker_cached_tokens"] += output.cached_tokens
        if self.config.policy != "cache_aware" or parent is None or not worker.engine.kv_tokens:
            return
        if parent.turn.worker == worker.address and all(span.newest == output.version for span in parent.turn.spans):
            self.fleet.advice.on_later_turn(prepared.pending.reused, output.cached_tokens)

    async def _record(self, job: Job, prepared: Prepared, output: Output, *, is_choice: bool) -> None:
        if job.client_left:
            self.stats["disconnects"] += 1
            # A streaming trainer aborts by leaving, and sends what it has received as its next prompt.
            if not job.streams:
                return
        elif output.finish_type == "abort":
            self.stats["aborts_returned"] += 1
        if output.parser and output.parser.needs_worker:
            await parse_on_worker(self.fleet, output)
        await self.pacer.go_on(len(prepared.pending.context))
        await self._recorder.record(job, prepared, output, is_choice=is_choice)


def _keep_in(store: Store, events: Events) -> None:
    events.latest.extend(store.database.get("events", list[Event]) or ())
    events.on_change = lambda latest: store.write_behind(lambda database: database.put("events", latest))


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
