"""One request to one worker, or to a prefill and decode pair."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from radix.spelling import spell_ids
from slime_router.core.errors import PrefillFailed, PromptTooLong, RouterError, Unreachable, WorkerError
from slime_router.core.reply import Chunk, Finish, Relay
from slime_router.core.request import GenerationRequest, WorkerRequest, new_rid
from slime_router.core.versions import DEFAULT
from slime_router.fleet.routes import Route
from slime_router.fleet.scheduler import Lease
from slime_router.fleet.worker import Worker
from slime_router.generate.gather import Gatherer
from slime_router.generate.logprobs_mode import confirm_tempered
from slime_router.generate.output import Output
from slime_router.generate.prompt import Prompt
from slime_router.generate.served_model import ServedModel

# Reading a prompt token takes about this share of the time that sampling one does.
PREFILL_COST = 0.02
# SGLang gives an error with these words for an abort that comes while a grammar compiles, or KV is handed over.
ABORT_AS_ERROR = "Aborted by AbortReq"


class StreamTarget(NamedTuple):
    """Where a stream goes."""

    send: Callable[[Output], Awaitable[None]]  # Gets the output whenever that has grown. The last has a `finish`.
    relay: Callable[[bytes], bool] | None = None  # As a `Relay` writes, if it can take a worker's own events.


class MediaFindings(NamedTuple):
    """What a worker makes of a prompt's media, which only its refusal tells."""

    needs_text: bool = False  # Some processors take only text.
    added_tokens: int = 0

    def after(self, error: WorkerError, worker: Worker, prompt: Prompt) -> "MediaFindings":
        """Each thing is learnt once, so the same findings mean that another try is of no use."""
        if not prompt.request.media:
            return self
        sent_ids = prompt.text is None and not (self.needs_text or worker.wants_media_as_text)
        if error.status == 500 and sent_ids:
            return self._replace(needs_text=True)
        added = (worker.engine.prompt_length_in(error) or 0) - prompt.pending.length
        if prompt.request.fits_context and not self.added_tokens and added > 0:
            return self._replace(added_tokens=added)
        return self


class Attempt:
    def __init__(
        self, served: ServedModel, route: Route, lease: Lease, request: GenerationRequest, used: Collection[Worker]
    ) -> None:
        """`used` are the workers that this generation's earlier attempts went to."""
        worker, versions = route.worker, served.fleet.versions
        self.route = route
        self.rid = _choose_rid(request, route.workers, used)
        self.began = time.monotonic()
        self.began_paused = worker.paused
        self.version = worker.version
        may_end_unlabelled = request.stream and not worker.engine.streams_versions
        self.watches_version = request.on_abort in ("auto", "update") or may_end_unlabelled
        self.is_running = self.was_aborted = self.must_resend = False
        self.may_be_resent = True
        self.blamed = worker  # If it fails.
        self._adapter_load = versions.adapters.load_of(request.adapter)
        self._salt = ""
        if worker.engine.takes_salt and not request.own_salt:
            self._salt = _salt(self.version, versions.epoch, self._adapter_load if request.adapter else 0)
        self._fleet = served.fleet
        self._unread = served.scheduler.unread
        self._lease = lease
        self._on_prefilled = partial(served.scheduler.note_prefilled, lease)
        self._finished = False  # The worker has ended it, so there is nothing to abort.
        self._deadline: asyncio.Timeout | None = None
        self._why_ended = ""

    async def run(self, prompt: Prompt, output: Output, media: MediaFindings, client: StreamTarget | None) -> None:
        """Add what the worker samples to `output`, which keeps it even if this raises.

        Any failure comes out as `Unreachable` or a `RouterError`.
        """
        route, worker, fleet = self.route, self.route.worker, self._fleet
        if not output.ids:
            output.logprobs_mode, output.adapter_load = worker.config.logprobs_mode, self._adapter_load
        request = self._request(prompt, output, media, client)
        # The oldest weights whose KV it can find.
        kv_version = (route.prefill or worker).first_version_under(output.request.own_salt or self._salt, self.version)
        gatherer = Gatherer(output, request, self.version, kv_version, fleet.versions)
        self._begin()
        try:
            async with asyncio.timeout(fleet.config.timeout) as self._deadline:
                if self._mode_is_in_doubt(request) and not await confirm_tempered(route, request):
                    self.was_aborted, output.finish = True, Finish("abort")
                else:
                    await self._read(request, gatherer, client)
        except (OSError, Unreachable, PrefillFailed, RouterError) as error:
            self._handle(error, gatherer)
        finally:
            self._end()
            try:
                gatherer.catch_up()
                knows_versions = worker.engine.streams_versions or (self._finished and worker.gives_spans)
                if gatherer.count and not knows_versions:
                    await fleet.check([worker])
                    gatherer.may_be_as_new_as(worker.version)
            finally:
                gatherer.close()
        if output.finish is None:
            raise Unreachable("its stream ended early")
        self._learn(output, media, gatherer.count)
        if not self.was_aborted:
            self._lease.cached = gatherer.cached_tokens

    def _mode_is_in_doubt(self, request: WorkerRequest) -> bool:
        return self.route.worker.config.logprobs_mode_is_assumed and request.sampling.reshapes_logits

    def _request(
        self, prompt: Prompt, output: Output, media: MediaFindings, client: StreamTarget | None
    ) -> WorkerRequest:
        request, worker = output.request, self.route.worker
        length = output.prompt_length + len(output.ids)
        sampling = request.sampling.after(len(output.ids)) if output.ids else request.sampling
        bounds = request.max_length, worker.config.most_tokens if request.fits_context else None
        most = min(filter(None, bounds), default=None)
        if most:
            expanded = length + media.added_tokens
            if expanded >= most:
                raise PromptTooLong(expanded, most - 1)
            if sampling.budget is None and most == request.max_length:
                sampling = sampling.with_defaults({"max_new_tokens": most - expanded})
            sampling = sampling.within(most - expanded)
        text = prompt.text
        if request.media and (media.needs_text or worker.wants_media_as_text):
            text = text or prompt.as_text()
        must_be_read = bool(output.ids or prompt.model.placeholder_ids)
        return WorkerRequest(
            generation=request,
            rid=self.rid,
            ids=[*prompt.ids, spell_ids(output.ids)] if output.ids else prompt.ids,
            text=text,
            length=length,
            vocab_size=prompt.model.vocab_size,
            sampling=sampling,
            stream=client is not None,
            resumed=bool(output.ids),
            rank=self.route.rank,
            experts_start=None if request.experts_start is None else output.experts_end or prompt.known_experts,
            stream_interval=self._fleet.config.stream_interval,
            salt=self._salt,
            on_prefilled=self._on_prefilled,
            relay=Relay(client.relay) if client and client.relay and not must_be_read else None,
        )

    async def _read(self, request: WorkerRequest, gatherer: Gatherer, client: StreamTarget | None) -> None:
        route, output = self.route, gatherer.output
        chunks = route.worker.engine.generate(request, route.prefill.engine if route.prefill else None)
        try:
            async for chunk in chunks:
                gatherer.add(chunk)
                if chunk.finish:
                    self._note_finish(chunk, output)
                elif output.finish:
                    return  # At a stop string that the worker could not see, or at a placeholder.
                elif client and not chunk.was_relayed:
                    self._unread[self._lease] = time.monotonic()  # For as long as the client keeps it waiting.
                    await client.send(output)
                    del self._unread[self._lease]
        finally:
            self._unread.pop(self._lease, None)
            await chunks.aclose()

    def _note_finish(self, chunk: Chunk, output: Output) -> None:
        worker = self.route.worker
        self._finished, self.was_aborted = True, output.finish_type == "abort"
        worker.gives_spans = chunk.spans is not None
        if chunk.finish and chunk.finish.keeps_state:
            worker.rids.retire(self.rid)

    def _handle(self, error: Exception, gatherer: Gatherer) -> None:
        """Raises it as `run` promises, unless the attempt has its finish all the same."""
        route, deadline = self.route, self._deadline
        if isinstance(error, PrefillFailed):
            self.blamed, error = route.prefill or route.worker, error.cause
        elif isinstance(error, RouterError):  # The worker has refused it, or its engine has sent nothing.
            self._finished = route.prefill is None or not isinstance(error, WorkerError)
        if isinstance(error, WorkerError) and ABORT_AS_ERROR in str(error):
            self.was_aborted = True
            gatherer.output.end_as(Finish("abort"))
        elif isinstance(error, OSError) and deadline and deadline.expired() and not self._why_ended:
            raise RouterError(f"worker {route.worker.url} took longer than --timeout", 504) from None
        elif self._finished and not isinstance(error, RouterError):
            return  # Only the end of the stream is missing.
        elif isinstance(error, OSError):
            raise Unreachable(self._why_ended or str(error) or type(error).__name__) from None
        else:
            raise error from None

    def _begin(self) -> None:
        self.is_running = True
        for worker in self.route.workers:
            worker.begin(self.rid, self, self.route.rank)

    def _end(self) -> None:
        self.is_running, self._deadline = False, None
        for worker in self.route.workers:
            worker.end(self.rid, self.route.rank)
            if not self._finished:
                worker.rids.retire(self.rid)
        if not self._finished:
            self.abort_soon()

    def _learn(self, output: Output, media: MediaFindings, sampled: int) -> None:
        """What an attempt that was answered shows of its worker."""
        worker, adapter, adapters = self.route.worker, output.request.adapter, self._fleet.versions.adapters
        worker.wants_media_as_text |= media.needs_text
        if adapter and adapter not in adapters.loaded and not (self.was_aborted or worker.adapters is not None):
            adapters.load(adapter)  # Its engine does not list them.
        if not self.was_aborted:
            worker.pace.note(time.monotonic() - self.began, max(sampled + PREFILL_COST * output.prompt_length, 1))

    async def has_gone_back(self, version: str | None) -> bool:
        """Whether the `version` in its reply shows that the worker has older weights than the fleet."""
        fleet, worker = self._fleet, self.route.worker
        if version is None or version == self.version == worker.version:
            return False
        if worker.engine.is_router and fleet.versions.rank(version) < fleet.versions.rank(worker.version):
            return False
        fleet.observe(worker, version, self.began)
        if version == self.version or worker.caught_up:
            return False
        await fleet.check(fleet.live())  # It restarted, or they all did.
        return not worker.caught_up

    def end(self, why: str) -> None:
        """Stop waiting for the worker: `run` raises."""
        if self._deadline and not self._deadline.expired() and not self._why_ended:
            self._why_ended = why
            self._deadline.reschedule(0)

    def resend(self) -> None:
        if self.may_be_resent:
            self.must_resend = True
            self.end("the worker may have restarted")

    def abort_soon(self) -> None:
        self._fleet.network.background.spawn(self.abort())

    async def abort(self) -> None:
        for worker in self.route.workers:
            worker.rids.retire(self.rid)
            with suppress(Unreachable):  # Then it has no generation left to abort, or health checks will notice.
                await worker.engine.abort(self.rid)


def _salt(version: str, epoch: int, adapter_load: int) -> str:
    """The load counts, since vLLM reuses the KV of an adapter that is loaded again under its name."""
    if (version, epoch, adapter_load) == (DEFAULT, 0, 0):
        return ""
    return f"{epoch}-{adapter_load}-{version}"


def _choose_rid(request: GenerationRequest, workers: list[Worker], used: Collection[Worker]) -> str:
    """A trainer may abort at the worker by its own rid, so that is sent wherever it can harm no other request."""
    rid = request.rid
    if used and any(worker in used for worker in workers):
        rid = f"{rid}-{os.urandom(8).hex()}"
    if not request.caller.is_agent and all(worker.rids.allow(rid) for worker in workers):
        return rid
    return f"{new_rid()}-{request.rid:.64}"  # Its end is for whoever searches the worker's log.
