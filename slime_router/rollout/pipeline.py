"""The path of every generation: prepare, route and execute, record."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from radix.encoder import PROBE
from radix.turn import unpack_ids
from slime_router.config import MB, Config
from slime_router.errors import RouterError
from slime_router.fleet.control import fan_out, require_all
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.policy import NO_WORKERS, Chooser
from slime_router.fleet.upstream import Unreachable
from slime_router.fleet.worker import Worker
from slime_router.rollout.execute import Job, Outcome
from slime_router.rollout.ledger import Ledger
from slime_router.rollout.prepare import Prepared, prepare
from slime_router.rollout.record import Recorder
from slime_router.rollout.reply import decode
from slime_router.rollout.request import Request
from slime_router.rollout.stats import Stats
from slime_router.tasks import Pacer
from slime_router.text.model import Model, load_model
from slime_router.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

PROMPT_CACHE_BYTES = 16 * MB
CONTROL_SECONDS = 30
# An abort can overtake its request, so one that has not taken effect is repeated.
CHASE_ROUNDS = 6
CHASE_SECONDS = 0.5
LAST_TOKENS_SECONDS = 2

# Takes the index of a choice, one of its events, and its outcome if that event is the last.
Sink = Callable[[int, bytes, Outcome | None], Awaitable[None]]


class Call:
    """What one client request started."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.gone = False

    def abandon(self) -> None:
        self.gone = True
        for job in self.jobs:
            job.abandon()


class Pipeline:
    def __init__(self, config: Config, shard: int = 0) -> None:
        self.config = config
        self.stats = Stats()
        self._loaded: tuple[Model, Tokenizer] | None = None
        self._no_model = "no worker has answered so far: GET /workers shows their states"
        model = load_model(config.hf_checkpoint, config.trust_remote_code) if config.hf_checkpoint else None
        self.ledger = Ledger(config, shard, self.stats)
        if model and (saved := self._use(model)) and self.ledger.store:
            self.ledger.store.database.put("model", saved)
        self.fleet = Fleet(config, self.ledger.cache.versions, self._on_join)
        self.chooser = Chooser(self.fleet)
        self.pacer = Pacer()
        self.jobs: set[Job] = set()
        self._recorder = Recorder(self.ledger, self.fleet)
        self._loading = asyncio.Lock()
        self._connections: AbstractAsyncContextManager[Any] = nullcontext()
        if config.max_connections:
            self._connections = asyncio.Semaphore(config.max_connections)

    async def close(self) -> None:
        await self.fleet.close()
        await self.ledger.close()

    @property
    def has_model(self) -> bool:
        return self._loaded is not None

    def loaded(self) -> tuple[Model, Tokenizer]:
        if self._loaded is None:
            reason = self._no_model if self.fleet.workers else NO_WORKERS
            raise RouterError(f"the router has no tokenizer yet, because {reason}", 503)
        return self._loaded

    def _use(self, model: Model) -> object:
        saved = self.ledger.use_model(model.name, model.encoder.vocabulary)
        self._loaded = model, Tokenizer(model.encoder, min(PROMPT_CACHE_BYTES, self.config.max_cache_mb * MB / 16))
        return saved

    async def _on_join(self, worker: Worker) -> None:
        async with self._loading:
            if self._loaded is None:
                await self._take_model_from(worker)
        if self._loaded:
            await self._compare_tokenizers(worker, self._loaded[0])

    async def _take_model_from(self, worker: Worker) -> None:
        names = (worker.config.tokenizer_path, worker.config.model_path, worker.config.served_model_name)
        reasons = []
        for name in dict.fromkeys(filter(None, names)):
            try:
                saved = self._use(await asyncio.to_thread(load_model, name, self.config.trust_remote_code))
                if saved and self.ledger.store:
                    await self.ledger.store.write(lambda database: database.put("model", saved))  # noqa: B023
                return
            except RouterError as error:
                reasons.append(str(error))
        reason = reasons[0] if reasons else "it does not name its model"
        self._no_model = f"it could not take one from worker {worker.url} ({reason}): pass --hf-checkpoint"
        logger.error("the router has no tokenizer, because %s", self._no_model)

    async def _compare_tokenizers(self, worker: Worker, model: Model) -> None:
        try:
            status, body = await self.fleet.upstream.call("POST", worker.base + "/tokenize", {"prompt": PROBE}, 10)
            theirs = decode(body, dict[str, Any]).get("tokens") if status == 200 else None
        except Unreachable:
            theirs = None
        if theirs is None:
            worker.tokenizer_agrees = None
            logger.warning("worker %s did not answer /tokenize, so its tokenizer is unchecked", worker.url)
            return
        ours = list(unpack_ids(model.encoder.encode_prompt(PROBE)))
        worker.tokenizer_agrees = ours == theirs
        if ours != theirs:
            logger.error(
                "TOKENIZER MISMATCH: worker %s and %r give different ids for the same text, so it gets no text or "
                "chat prompts. Check --hf-checkpoint. Worker: %s. Router: %s",
                *(worker.url, model.name, theirs, ours),
            )

    async def generate(
        self, call: Call, requests: Sequence[Request], n: int = 1, sink: Sink | None = None
    ) -> list[Outcome]:
        """`n` outcomes for each request, all recorded. With a `sink`, they are streamed to it as well."""
        model, tokenizer = self.loaded()
        count = len(requests) * n
        if len(self.jobs) + count > self.config.max_in_flight:
            raise RouterError(f"over {self.config.max_in_flight} generations are in flight (--max-in-flight)", 429)
        for index in range(count):
            request = requests[index // n]
            request = replace(request, rid=f"{request.rid}_{index % n}") if n > 1 else request
            emit = partial(_emit_event, sink, index) if sink else None
            call.jobs.append(Job(request, self.chooser, model, self.stats, self.pacer, emit))
        self.jobs.update(call.jobs)
        prompts: list[Prepared] = []
        try:
            for request in requests:
                await self.pacer.step(len(request.ids or request.text or ""))
                prompts.append(await prepare(request, self.ledger, model, tokenizer, self.pacer))
            for request in (*requests, *(job.request for job in call.jobs)):
                request.forget_prompt()
            prompts = [self._for_choice(prepared, choice) for prepared in prompts for choice in range(n)]
            if call.gone:
                call.abandon()
            if count == 1:
                return [await self._run(call.jobs[0], prompts[0], 0, sink, False)]
            return await self._run_all(call, prompts, sink)
        finally:
            self.jobs.difference_update(call.jobs)
            for prepared in prompts:
                self.ledger.cache.release(prepared.draft)

    def _for_choice(self, prepared: Prepared, choice: int) -> Prepared:
        if choice:
            prepared = replace(prepared, draft=self.ledger.cache.open_twin(prepared.draft))
        draft, stats = prepared.draft, self.stats
        reused = draft.length if choice else draft.reused + prepared.cached
        stats["requests"] += 1
        stats["request_hits"] += bool(reused)
        stats["prompt_tokens"] += draft.length
        stats["reused_tokens"] += reused
        return prepared

    async def _run_all(self, call: Call, prompts: list[Prepared], sink: Sink | None) -> list[Outcome]:
        """If one fails the client gets none, so the others are stopped, and none is recorded that it has not seen."""

        async def run(index: int) -> Outcome:
            job, prepared = call.jobs[index], prompts[index]
            try:
                return await (self._run(job, prepared, index, sink, True) if sink else self._execute(job, prepared))
            except RouterError:
                for other in call.jobs:
                    other.abandon()
                raise

        outcomes = _all_or_raise(await asyncio.gather(*map(run, range(len(prompts))), return_exceptions=True))
        if not sink:
            recordings = (self._record(*parts, True) for parts in zip(call.jobs, prompts, outcomes, strict=True))
            _all_or_raise(await asyncio.gather(*recordings, return_exceptions=True))
        return outcomes

    async def _run(self, job: Job, prepared: Prepared, index: int, sink: Sink | None, choice: bool) -> Outcome:
        outcome = await self._execute(job, prepared)
        await self._record(job, prepared, outcome, choice)
        if sink:
            await sink(index, outcome.body, outcome)
        return outcome

    async def _execute(self, job: Job, prepared: Prepared) -> Outcome:
        began = time.monotonic()
        async with self._connections:
            outcome = await job.run(prepared)
        logger.debug(
            "rid=%s session=%r: %d prompt tokens (%d reused), %d sampled, %s, %.3f s",
            *(job.request.rid, job.request.session, prepared.draft.length, prepared.draft.reused),
            *(len(outcome.reply.ids), outcome.reply.finish.type, time.monotonic() - began),
        )
        return outcome

    async def _record(self, job: Job, prepared: Prepared, outcome: Outcome, choice: bool) -> None:
        if job.gone:
            self.stats["disconnects"] += 1
            # A streaming trainer aborts by leaving, and sends what it has received as its next prompt.
            if not job.streams:
                return
        elif outcome.reply.finish.type == "abort":
            self.stats["aborts_returned"] += 1
        await self.pacer.before(len(prepared.draft.context) + len(outcome.body))
        await self._recorder.record(job, prepared, outcome, choice)

    async def abort(self, rid: str | None, body: bytes, tell_all: bool) -> None:
        """Abort the generations whose rid starts with `rid`, or all, so that none of them is retried."""
        jobs = [job for job in self.jobs if rid is None or job.request.rid.startswith(rid)]
        for job in jobs:
            job.stopped = True
        orders = {worker: [body] for worker in self.fleet.live() if tell_all and (rid is None or not jobs)}
        for attempt in filter(None, (job.attempt for job in jobs)):
            for worker in attempt.workers:
                if rid is None:
                    orders[worker] = [body]
                else:
                    orders.setdefault(worker, []).append(msgspec.json.encode({"rid": attempt.rid}))
        if jobs:
            self.fleet.background.spawn(self._chase(jobs))
        calls = (
            fan_out(self.fleet.upstream, [worker], "POST", "/abort_request", order, CONTROL_SECONDS)
            for worker, bodies in orders.items()
            for order in bodies
        )
        require_all("/abort_request", [answer for answers in await asyncio.gather(*calls) for answer in answers])

    def stop_all(self) -> None:
        """End every generation as an abort, with the tokens that its worker hands back in time."""
        for job in self.jobs:
            job.stopped = True
            if job.attempt:
                self.fleet.background.spawn(job.attempt.abort())
            asyncio.get_running_loop().call_later(LAST_TOKENS_SECONDS, job.cut)

    async def _chase(self, jobs: list[Job]) -> None:
        for _ in range(CHASE_ROUNDS):
            await asyncio.sleep(CHASE_SECONDS)
            jobs = [job for job in jobs if job.attempt]
            await self.fleet.check_paused({job.attempt.route.worker for job in jobs if job.attempt})
            for job in jobs:
                if job.attempt and job.attempt.route.worker.paused:
                    job.cut()  # An abort misses a request that a pause is holding.
                elif job.attempt:
                    self.fleet.background.spawn(job.attempt.abort())


async def _emit_event(sink: Sink, index: int, event: bytes) -> None:
    await sink(index, event, None)


def _all_or_raise(results: Sequence[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return list(results)
