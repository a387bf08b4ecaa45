"""`POST /generate`: SGLang's own protocol, recorded."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from starlette.types import ASGIApp, Receive, Scope, Send

from slime_router.api import proxy, sglang
from slime_router.api.gate import Gate
from slime_router.api.http import Exchange
from slime_router.api.services import Services
from slime_router.errors import RouterError, WorkerError
from slime_router.rollout.execute import Outcome
from slime_router.rollout.pipeline import Call
from slime_router.rollout.prepare import parse_in_slices
from slime_router.rollout.reply import DressedError
from slime_router.rollout.request import Request


class Router(Protocol):
    _services: Services

    @property
    def _start(self) -> Callable[[], Awaitable[None]]: ...


class RadixTreeMiddleware:
    """Answers `/generate` through `router`, and hands every other request to `app`.

    A `SlimeRouter`'s own app already has it.
    """

    def __init__(self, app: ASGIApp, *, router: Router) -> None:
        self.app = app
        self._services = router._services
        # In someone else's app there is no gate in front of us.
        self._gated = Gate(self._dispatch, self._services.config, router._start)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["method"] in ("POST", "PUT") and scope["path"].endswith("/generate"):
            await self._gated(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/generate":
            await self.app(scope, receive, send)
            return
        exchange = Exchange(scope, receive, send, self._services.config)
        try:
            await generate(self._services, exchange)
        except RouterError as error:
            await exchange.fail(error)


async def generate(services: Services, exchange: Exchange) -> None:
    config, pipeline = services.config, services.pipeline
    body = await exchange.body()
    await pipeline.pacer.before(len(body))
    fields, text = sglang.read_fields(body, config)
    hidden_context = sglang.has_hidden_context(fields)
    if "input_embeds" in fields and hidden_context:
        return await pass_through(services, exchange, body, [], "unknown_context")

    batch = sglang.split_batch(fields, config)
    requests = []
    for item in batch or [fields]:
        session = exchange.session(sglang.take(item, "session_id", str | int))
        requests.append(request := sglang.read_request(item, text))
        request.session, request.on_abort = session, exchange.on_abort()
        request.routing_key = exchange.routing_key()
    if hidden_context or all(request.budget == 0 for request in requests):
        return await pass_through(
            services, exchange, body, requests, "unknown_context" if hidden_context else "scoring"
        )
    if len({services.shards.owner(request.session) for request in requests}) > 1:
        raise RouterError("the sessions of this batch belong to different shards: send them as separate requests")
    if await proxy.to_owner(services, exchange, requests[0].session, body):
        return None

    counts = {request.params.pop("n", None) or 1 for request in requests}
    if len(counts) > 1:
        raise RouterError("sampling_params.n must be the same for every prompt of a batch")
    n = counts.pop()
    sglang.check_batch(len(requests) * n, config)
    listed = batch is not None or n > 1
    del body, fields, text, batch  # Else the prompt would stay in memory for the whole generation.
    await _answer(services, exchange, requests, n, listed)


async def _answer(services: Services, exchange: Exchange, requests: list[Request], n: int, listed: bool) -> None:
    async def send_event(index: int, event: bytes, outcome: Outcome | None) -> None:
        await exchange.event(b'%b,"index":%d}' % (event.rstrip()[:-1], index) if listed else event)

    call, stream = Call(), requests[0].stream
    try:
        with exchange.watching(call.abandon):
            outcomes = await services.pipeline.generate(call, requests, n, send_event if stream else None)
    except WorkerError as error:
        if stream and (exchange.started or isinstance(error, DressedError)):
            await exchange.event(b" ".join(error.body.splitlines()))
            await exchange.end_events()
        else:
            await exchange.reply(
                error.body, 200 if isinstance(error, DressedError) else error.status, error.content_type.encode()
            )
        return
    if stream:
        await exchange.end_events()
    else:
        await exchange.reply(b"[%b]" % b",".join(outcome.body for outcome in outcomes) if listed else outcomes[0].body)


async def pass_through(services: Services, exchange: Exchange, body: bytes, requests: list[Request], why: str) -> None:
    """Not a rollout, or not one that we could vouch for. It must still not kill the worker."""
    for request in requests:
        model, tokenizer = services.pipeline.loaded()
        if request.ids is not None:
            await parse_in_slices(request.ids, model.vocab_size, services.pipeline.pacer)
        elif not (await tokenizer.prompt(request.text or ""))[0]:
            raise RouterError("the prompt is empty: its text has no tokens")
    services.pipeline.stats[f"unrecorded.{why}"] += max(len(requests), 1)
    as_text = any(request.ids is None for request in requests)
    await proxy.to_worker(services, exchange, body, repeatable=True, as_text=as_text)
