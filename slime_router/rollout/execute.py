"""Stages 2 and 3: route a prepared request and see it through aborts and worker failures."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from radix.spelling import spell_ids
from radix.trajectory import known_expert_rows
from slime_router.errors import RouterError, WorkerError
from slime_router.fleet.policy import Affinity, Chooser, Route
from slime_router.fleet.upstream import Read, Unreachable, read_body, read_events
from slime_router.fleet.worker import Worker
from slime_router.rollout.attempt import Attempt
from slime_router.rollout.meta import Json
from slime_router.rollout.output import Output
from slime_router.rollout.prepare import Prepared
from slime_router.rollout.reply import DressedError, Event, Reply, check_finish, decode, parse_reply, worker_error
from slime_router.rollout.request import Request
from slime_router.rollout.stats import Stats
from slime_router.tasks import Pacer
from slime_router.text.model import Model

logger = logging.getLogger(__name__)

BACK_OFF_SECONDS = 0.05
MAX_BACK_OFF_SECONDS = 1.0
# Reading a prompt token takes about this share of the time that sampling one does.
PREFILL_COST = 0.02
# A change of version explains an abort only if we heard of it this recently. Workers are asked every second.
UPDATE_EXPLAINS_SECONDS = 1.5

Emit = Callable[[bytes], Awaitable[None]]


@dataclass(slots=True)
class Outcome:
    reply: Reply  # Whole, however it was delivered.
    body: bytes  # What is left to send: the reply, or a stream's last event.
    route: Route | None
    unproven: list[tuple[str, int, int]] = field(default_factory=list)
    version_before: str = ""  # The worker's, when it got the request.


class Job:
    """One generation in flight."""

    def __init__(
        self, request: Request, chooser: Chooser, model: Model, stats: Stats, pacer: Pacer, emit: Emit | None
    ) -> None:
        self.request, self._chooser, self.model, self._stats = request, chooser, model, stats
        self._fleet, self._pacer = chooser.fleet, pacer
        self.epoch = self._fleet.versions.epoch
        self.attempt: Attempt | None = None
        self.stopped = False  # No further attempt may begin.
        self.gone = False
        self.experts_start = 0
        # Bytes that were streamed cannot be taken back, so a stream that might restart is sent when it is complete.
        self._emit = emit if emit and not request.might_restart else None
        self._deltas = request.deltas
        self._output: Output | None = None
        self._route: Route | None = None
        self._avoid: set[Worker] = set()
        self._used: set[Worker] = set()
        self._aborts = self._failures = self._idle = 0

    @property
    def streams(self) -> bool:
        return self._emit is not None

    def cut(self) -> None:
        """Stop now, with what has arrived."""
        self.stopped = True
        if self.attempt:
            self.attempt.end("it was cut off")

    def abandon(self) -> None:
        self.gone = True
        self.cut()

    async def run(self, prepared: Prepared) -> Outcome:
        self._prepared, draft = prepared, prepared.draft
        parent = draft.parent.turn if draft.parent else None
        if parent and not self.request.media:
            self.experts_start = known_expert_rows(parent, draft.kept)
        affinity = Affinity(
            self.request.session or str(draft.resident.id),
            (parent.worker, parent.rank) if parent else None,
            None if parent else hash(draft.context),
            self.request.ids is None,
        )
        while True:
            try:
                route = await self._chooser.route(affinity, self._avoid)
                if self._must_ask_version(route.worker):
                    with route.worker.occupied():
                        await self._fleet.check([route.worker])
                    if not (route.worker.alive and route.worker.caught_up):
                        continue
                if self.stopped:
                    return self._gathered()
                if "routed_dp_rank" in self.request.fields or "data_parallel_rank" in self.request.fields:
                    route = route._replace(rank=None)
                self._route = route
                affinity = affinity._replace(holder=(route.holder.base, route.rank))
                if outcome := await self._try(route):
                    return outcome
            except RouterError as error:
                if not (self._output and self._output.ids):
                    raise
                logger.warning("rid=%s: returning a partial reply as an abort: %s", self.request.rid, error)
                self._output.finish = None
                return self._gathered()
            if self._idle and not self.stopped:
                await asyncio.sleep(min(BACK_OFF_SECONDS * 2 ** (self._idle - 1), MAX_BACK_OFF_SECONDS))

    def _must_ask_version(self, worker: Worker) -> bool:
        """Trainers update workers behind our back."""
        if self.request.mode == "update" and not self._aborts:
            return True  # Only a change from now on explains an abort.
        # Without spans, a reply's version is exact only if the worker is known to have had it from the start.
        return not worker.gives_spans and not worker.attempts

    async def _try(self, route: Route) -> Outcome | None:
        """One attempt. None if there is to be another."""
        attempt = self.attempt = Attempt(self._fleet, route, self.request, self._used)
        self._used.update(attempt.workers)
        before = len(self._output.ids) if self._output else 0
        try:
            async with attempt.send(*self._body()) as read:
                if self._emit:
                    body = await self._stream(attempt, read, self._emit)
                else:
                    body = await read_body(read)
                    attempt.finished = True
            await self._pacer.step(len(body))
            outcome = await self._received(attempt, body.replace(attempt.suffix.encode(), b"", 1), before)
        except (Unreachable, WorkerError) as error:
            return await self._after_failure(attempt, error, before)
        finally:
            self.attempt = None
        if before and not self._emit and not self.stopped and self._output and not self._output.mergeable:
            self._restart(self._output)  # This attempt has a per-token field that the earlier ones lacked.
            return None
        if outcome.reply.finish.type != "abort":
            work = len(outcome.reply.ids) - before + PREFILL_COST * self._prepared.draft.length
            route.worker.note_pace(time.monotonic() - attempt.began, max(work, 1))
            return outcome
        return await self._after_abort(attempt, outcome, before)

    def _body(self) -> tuple[Json, list[bytes]]:
        """The next attempt's fields, and its ids."""
        request, prepared, output = self.request, self._prepared, self._output
        body = {**request.fields, "sampling_params": request.params, "return_logprob": True, "stream": bool(self._emit)}
        ids = prepared.ids
        if output and output.ids:
            ids, done = [*ids, spell_ids(output.ids)], len(output.ids)
            params = body["sampling_params"] = dict(request.params)
            if request.budget is not None:
                params["max_new_tokens"] = request.budget - done
            if params.get("min_new_tokens"):
                params["min_new_tokens"] = max(params["min_new_tokens"] - done, 0)
            body.pop("logprob_start_len", None)
        if request.experts_start is not None:
            body["routed_experts_start_len"] = output.experts_next if output else self.experts_start
        if request.media:
            body["return_prompt_token_ids"] = True
        return (body, ids) if prepared.text is None else (body | {"text": prepared.text}, [])

    def _new_output(self) -> Output:
        return Output(self.request, self.model, self._fleet.versions, self._prepared.draft.length, self.experts_start)

    async def _stream(self, attempt: Attempt, read: Read, emit: Emit) -> bytes:
        """Pass on all events but the last, which is returned. A first attempt's go as they came."""
        output = self._output = self._output or self._new_output()
        verbatim, config = not output.ids and not self.request.deltas, attempt.route.worker.config
        if verbatim:
            self._deltas = config.incremental_streaming_output
            verbatim = not (config.skip_tokenizer_init and self.request.ids is None)
        output.begin(attempt.version)
        last, unread, suffix = b"", b"", attempt.suffix.encode()
        try:
            async for data in read_events(read):
                if last:
                    continue  # Read to the end, so that the connection can be used again.
                peek = decode(data, Event)
                if peek.error is not None or peek.meta_info is None:
                    attempt.finished = peek.error is not None
                    code = peek.error.get("code") if isinstance(peek.error, dict) else None
                    if not attempt.finished:
                        raise Unreachable("an event has no meta_info")
                    raise DressedError(str(worker_error(200, data)), code if isinstance(code, int) else 400, data)
                check_finish(finish := peek.meta_info.finish_reason, data)
                same_version = str(peek.meta_info.weight_version) == output.version
                if verbatim and output.cumulative and not finish and same_version:
                    unread = data  # Each such event holds all before it, so only the latest needs reading.
                    await emit(data.replace(suffix, b"", 1))
                    continue
                self._catch_up(output, unread)
                unread, event = b"", output.absorb(data)
                if verbatim and output.cumulative is not None and not finish:
                    self._deltas = not output.cumulative
                if finish:
                    attempt.finished, last = True, data
                    attempt.route.worker.gives_spans = "weight_versions" in event["meta_info"]
                elif output.finish:
                    return b""  # A stop string across the cut, which the worker cannot see.
                else:
                    if not verbatim:
                        event = output.event(self.request.rid, final=False, deltas=self._deltas)
                    output.mark_sent(event.get("text") or "", self._deltas)
                    await emit(data.replace(suffix, b"", 1) if verbatim else msgspec.json.encode(event))
        except ConnectionError:
            if not last:
                raise
        finally:
            try:
                self._catch_up(output, unread)
            finally:
                output.end()
        if not last:
            raise Unreachable("its stream ended early")
        # After a retraction, an incremental stream's abort repeats what was sent.
        return last if verbatim and not (self._deltas and output.finish and output.finish["type"] == "abort") else b""

    def _catch_up(self, output: Output, sent: bytes) -> None:
        if sent:
            output.mark_sent(output.absorb(sent).get("text") or "", False)

    async def _received(self, attempt: Attempt, body: bytes, before: int) -> Outcome:
        if self._emit:
            outcome = self._gathered(body)
        else:
            outcome = Outcome(parse_reply(body), body, attempt.route, version_before=attempt.version)
            check_finish(outcome.reply.finish, body)
            attempt.route.worker.gives_spans = outcome.reply.meta_info.weight_versions is not None
        version, worker = outcome.reply.meta_info.weight_version, attempt.route.worker
        if version is not None:
            self._fleet.observe(worker, str(version), attempt.began)
            if str(version) != attempt.version and not worker.caught_up:
                await self._fleet.check(self._fleet.live())  # It restarted, or they all did.
                if not worker.caught_up and not self._emit:
                    raise Unreachable(f"it has gone back to version {version}")
        # A worker without a tokenizer sends no text.
        needs_text = (
            not outcome.reply.text and b'"text"' not in body and (self.request.ids is None or self.request.deltas)
        )
        if not self._emit and (before or needs_text or outcome.reply.finish.type == "abort"):
            output = self._output = self._output or self._new_output()
            output.begin(attempt.version)
            output.absorb(body)
            output.end()
            if before or needs_text:
                return self._gathered()
        return outcome

    def _gathered(self, last_event: bytes = b"") -> Outcome:
        """The outcome, from everything that has arrived."""
        output, rid = self._output or self._new_output(), self.request.rid
        whole = msgspec.json.encode(output.event(rid, final=True))
        if not last_event and self._emit and self._deltas:
            last_event = msgspec.json.encode(output.event(rid, final=True, deltas=True))
        return Outcome(parse_reply(whole), last_event or whole, self._route, output.unproven)

    async def _after_abort(self, attempt: Attempt, outcome: Outcome, before: int) -> Outcome | None:
        request, output = self.request, self._output
        assert output is not None
        self._stats["aborts"] += 1
        self._aborts += 1
        if "queue" in (outcome.reply.finish.message or "") and len(output.ids) > before:
            attempt.route.worker.spoil_rid(attempt.rid)  # Retracted: SGLang would put stale text into the next reply.
        if self.stopped or request.mode == "return":
            return outcome
        if (request.mode != "restart" or output.versions == 1) and output.settle_abort():
            return self._gathered()
        if self._aborts >= self._fleet.config.max_attempts:
            return outcome
        if request.mode == "update" and not await self._was_update(attempt):
            return outcome
        self._idle = 0 if len(output.ids) > before else self._idle + 1
        if self.stopped or not self._go_on(output):
            return outcome
        return None

    async def _was_update(self, attempt: Attempt) -> bool:
        """An abort does not say why it happened, so the worker is asked whether it is paused or has just moved on."""
        worker, aborted_at = attempt.route.worker, time.monotonic()
        await self._fleet.check_paused(attempt.workers)
        if any(worker.paused for worker in attempt.workers):
            return True
        if worker.version == attempt.version:
            return False
        if attempt.began_paused and worker.version_at <= worker.resumed_at:
            return False  # That update was over before this attempt ran.
        return worker.version_at > aborted_at - UPDATE_EXPLAINS_SECONDS

    def _go_on(self, output: Output) -> bool:
        """Set up the next attempt: from the partial output if that is sound, else from the prompt, if that can be."""
        if not output.ids or (self.request.mode != "restart" and self.request.resumable and output.mergeable):
            self._stats["resumes"] += 1
        elif self._emit:
            return False
        else:
            self._restart(output)
        return True

    def _restart(self, output: Output) -> None:
        self._stats["restarts"] += 1
        self._stats["tokens_left_out.restarted"] += len(output.ids)
        self._output = None

    async def _after_failure(self, attempt: Attempt, error: Unreachable | WorkerError, before: int) -> Outcome | None:
        worker, output = attempt.blamed, self._output
        if isinstance(error, WorkerError) and error.status in (401, 403, 404, 405):
            await self._fleet.suspect(worker)  # Something else may have taken its port.
            if worker.alive:
                raise error
            error = Unreachable(f"it answered {error.status}")
        if isinstance(error, WorkerError) and error.status != 503:
            raise error
        if output:
            output.finish = None
        if self.stopped:
            return self._gathered()
        self._stats["worker_failures"] += 1
        self._failures += 1
        logger.warning(
            "rid=%s session=%r: worker %s failed: %s", self.request.rid, self.request.session, worker.url, error
        )
        self._idle = self._idle + 1 if worker in self._avoid else 0
        self._avoid.add(worker)
        if isinstance(error, Unreachable):
            await self._fleet.suspect(worker)
        elif not before and all(w in self._avoid for w in self._fleet.live() if w.caught_up and w.role == worker.role):
            raise error  # Every queue is full, and a request that waits in the router would miss a trainer's abort.
        if output and len(output.ids) > before and (output.settle_abort() or not self._go_on(output)):
            return self._gathered()
        if self._failures >= self._fleet.config.max_attempts + len(self._fleet.workers):
            raise RouterError(f"{self._failures} attempts failed; the last on worker {worker.url}: {error}", 502)
        return None
