"""One HTTP request and its reply, on plain ASGI."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slime_router.config import MB, ON_ABORT, Config, OnAbort
from slime_router.errors import RouterError

T = TypeVar("T")

# Set by the gate: the session in the URL, or "", and the path as the client sent it.
URL_SESSION, SENT_PATH = "slime_router.session", "slime_router.path"
# Set in the state by our own server: gives a future that is done when the connection has closed.
WHEN_CLOSED = "slime_router.when_closed"
JSON = b"application/json"
EVENT_STREAM = b"text/event-stream; charset=utf-8"
COUNT_FIELDS = {"max_tokens", "max_completion_tokens", "max_new_tokens", "min_tokens", "min_new_tokens", "n", "top_k",
                "seed", "sampling_seed", "logprobs", "top_logprobs", "best_of", "stream_interval"}  # fmt: skip


class Disconnected(Exception):
    """The client left before it had sent its body."""


def error_body(path: str, error: RouterError) -> bytes:
    """Each API has its own shape of error."""
    detail: dict[str, Any] = {"message": str(error), "type": error.type}
    if path.startswith("/v1/messages"):
        detail["type"] = (
            error.type if error.status < 500 else "overloaded_error" if error.status == 503 else "api_error"
        )
        return msgspec.json.encode({"type": "error", "error": detail})
    if path.startswith("/v1/"):
        detail |= {"param": getattr(error, "param", None), "code": None}
    return msgspec.json.encode({"error": detail})


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type=JSON.decode())


def decode_json(data: bytes | msgspec.Raw, kind: type[T], name: str = "the body") -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise RouterError(f"{name} is not valid: {error}") from None
    except RecursionError:
        raise RouterError(f"{name} is nested too deeply (--max-nesting)") from None
    except ValueError as error:
        raise RouterError(f"{name} is not valid JSON: {error}") from None


def convert(content: Any, kind: type[T], name: str = "the body") -> T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise RouterError(f"{name} is not valid: {error}") from None


def with_whole_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """A count that went through a float, as `max_tokens: 64.0` did, is made an integer again."""
    for name in COUNT_FIELDS & fields.keys():
        value = fields[name]
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            fields[name] = int(value)
    return fields


def check_nesting(value: Any, limit: int) -> None:
    level = [value]
    for _ in range(limit):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent if type(parent) is list else ())
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise RouterError(f"the body is nested more than {limit} deep (--max-nesting)")


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, config: Config) -> None:
        self.scope, self._receive, self._send, self.config = scope, receive, send, config
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.started = False

    async def body(self) -> bytes:
        limit, chunks, size = self.config.max_body_mb * MB, [], 0
        declared = self.headers.get(b"content-length", b"")
        while not (declared.isdigit() and int(declared) > limit) and size <= limit:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Disconnected
            chunks.append(chunk := message.get("body", b""))
            size += len(chunk)
            if not message.get("more_body") and size <= limit:
                return b"".join(chunks)
        raise RouterError(f"the body is larger than {self.config.max_body_mb:g} MB (--max-body-mb)", 413)

    def parse(self, body: bytes, kind: type[T]) -> T:
        """An empty body counts as `{}`."""
        content = decode_json(body or b"{}", dict[str, Any])
        check_nesting(content, self.config.max_nesting)
        return convert(content, kind)

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode(errors="replace")

    def session(self, in_body: object = None) -> str:
        if not isinstance(in_body, str | int | None) or isinstance(in_body, bool):
            raise RouterError("session_id must be a string")
        named = self.scope[URL_SESSION] or self.header(b"x-session-id") or ("" if in_body is None else str(in_body))
        session: str = named or self.header(b"x-smg-routing-key")
        if len(session) > (limit := self.config.max_session_id_length):
            raise RouterError(f"the session id is longer than {limit} characters (--max-session-id-length)")
        return session

    def routing_key(self) -> bytes:
        """For a worker that is a gateway itself, or that schedules by this key."""
        return self.headers.get(b"x-smg-routing-key", b"")

    def on_abort(self) -> OnAbort:
        value = self.header(b"x-on-abort").lower() or self.config.on_abort
        for mode in ON_ABORT:
            if mode == value:
                return mode
        raise RouterError(f"X-On-Abort must be one of {', '.join(ON_ABORT)}, not {value!r:.40}")

    @contextmanager
    def watching(self, on_disconnect: Callable[[], object]) -> Iterator[None]:
        """To be entered once the body has been read."""

        def notify(_: object) -> None:
            if watched:  # It may have been scheduled just before the end.
                on_disconnect()

        watched, when_closed = True, self.scope.get("state", {}).get(WHEN_CLOSED)
        closed = when_closed() if when_closed else asyncio.create_task(self._until_disconnect())
        closed.add_done_callback(notify)
        try:
            yield
        finally:
            watched = False
            closed.remove_done_callback(notify)
            if not when_closed:
                closed.cancel()

    async def _until_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def reply(self, body: bytes, status: int = 200, kind: bytes = JSON, *extra: tuple[bytes, bytes]) -> None:
        await self.start(status, [(b"content-type", kind), (b"content-length", b"%d" % len(body)), *extra])
        await self.write(body, more=False)

    async def event(self, data: bytes, name: str = "") -> None:
        """The stream starts with its first event, so that an error before it can have its own status."""
        if not self.started:
            await self.start(200, [(b"content-type", EVENT_STREAM), (b"cache-control", b"no-cache")])
        await self.write(b"%bdata: %b\n\n" % (b"event: %b\n" % name.encode() if name else b"", data))

    async def end_events(self, done: bool = True) -> None:
        if done:
            await self.event(b"[DONE]")
        await self.write(b"", more=False)

    async def fail(self, error: RouterError) -> None:
        path = self.scope["path"]
        if not self.started:
            await self.reply(error_body(path, error), error.status)
            return
        anthropic = path.startswith("/v1/messages")
        await self.event(error_body(path, error), "error" if anthropic else "")
        await self.end_events(done=not anthropic)


class Handover(Response):
    """Lets a FastAPI route answer through an `Exchange`."""

    def __init__(self, config: Config, handle: Callable[[Exchange], Awaitable[None]]) -> None:
        self.background = None
        self._config, self._handle = config, handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._config)
        try:
            await self._handle(exchange)
        except RouterError as error:
            await exchange.fail(error)
