"""One HTTP request from a client and its reply, on plain ASGI."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from slime_router.core.config import MB, ON_ABORT, Config, OnAbort
from slime_router.core.errors import RouterError
from slime_router.core.request import Caller
from slime_router.web.json_body import check_nesting, convert, decode_json, decode_pythons_json
from slime_router.web.json_size import VALUES_PER_STRUCTURE, check_structure, check_values

T = TypeVar("T")
Header = tuple[bytes, bytes]

# Set in the scope by `AccessControl`: the session in the URL, or "", and the path as the client sent it.
URL_SESSION = "slime_router.session"
SENT_PATH = "slime_router.path"
KEY_DIGEST = "slime_router.key"  # Only if the request came with a session's own key.
RESTRICTED = "slime_router.restricted"  # As in a `Caller`.
OFFERED_KEYS = "slime_router.offered"
ONLY_AN_OWNER = "slime_router.owner"  # As in an `Authority`.
SOCKET = "slime_router.socket"  # Set only by our own server.
# A sub-agent belongs to its parent's rollout.
SESSION_HEADERS = (b"x-parent-session-id", b"x-session-id")
# Those of slime's gateway, Claude Code and Codex.
OTHERS_SESSION_HEADERS = (b"x-smg-routing-key", b"x-claude-code-session-id", b"session-id")
AGENT_HEADERS = (b"x-agent-id", b"x-claude-code-agent-id", b"x-openai-subagent")
MAX_NAME_LENGTH = 256
JSON = b"application/json"
EVENT_STREAM = b"text/event-stream; charset=utf-8"


class Disconnected(Exception):
    """The client left before it had sent its body."""


class Socket(Protocol):
    """What a request needs of its connection, and ASGI lacks."""

    def say_processing(self) -> None:
        """Send an interim reply."""

    def is_behind(self, send: Send) -> bool:
        """Whether that function writes straight to it."""

    def write_now(self, data: bytes) -> bool:
        """Add to a stream that has begun, without a round of the event loop. False if the client has fallen behind."""


class ServerEvent(NamedTuple):
    """A server-sent event. Its data is one line. Without data it is a comment, which clients skip."""

    data: bytes
    name: str = ""

    def encode(self) -> bytes:
        if not self.data:
            return b": keep-alive\n\n"
        if self.name:
            return b"event: %b\ndata: %b\n\n" % (self.name.encode(), self.data)
        return b"data: %b\n\n" % self.data


DONE = ServerEvent(b"[DONE]")


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, config: Config) -> None:
        self.scope = scope
        self.config = config
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.started = False
        self._receive = receive
        self._send = send

    async def body(self) -> bytes:
        declared = self.headers.get(b"content-length", b"")
        if declared.isdigit():
            self._check_size(int(declared))
        chunks = []
        size = 0
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Disconnected
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            self._check_size(size)
            if not message.get("more_body"):
                return await self._checked(b"".join(chunks))

    async def _checked(self, body: bytes) -> bytes:
        most = self.config.max_json_values // VALUES_PER_STRUCTURE
        if len(body) > 2 * most:  # Else it cannot have too many.
            await asyncio.to_thread(check_structure, body, most)
        return body

    def _check_size(self, size: int) -> None:
        if size > self.config.max_body_mb * MB:
            raise RouterError(f"the body is larger than {self.config.max_body_mb:g} MB (--max-body-mb)", 413)

    def parse(self, body: bytes, kind: type[T]) -> T:
        """An empty body counts as `{}`."""
        check_values(body, self.config.max_json_values)
        content = decode_json(body or b"{}", dict[str, Any])
        check_nesting(content, self.config.max_nesting)
        return convert(content, kind)

    def parse_trainers(self, body: bytes) -> Any:
        """Any JSON, in which NaN and Infinity count as null: trainers' metrics hold them."""
        check_values(body, self.config.max_json_values)
        content = decode_pythons_json(body or b"{}")
        check_nesting(content, self.config.max_nesting)
        return content

    async def read(self, kind: type[T]) -> T:
        return self.parse(await self.body(), kind)

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode(errors="replace")

    def session(self, in_body: str | int | None = None) -> str:
        """The request's session, or `""`."""
        named_in_body = "" if in_body is None else str(in_body)
        in_url: str = self.scope[URL_SESSION]
        session = in_url or self._first_of(SESSION_HEADERS) or named_in_body or self._first_of(OTHERS_SESSION_HEADERS)
        self.check_session(session)
        return session

    def check_session(self, session: str) -> None:
        limit = self.config.max_session_id_length
        if len(session) > limit:
            raise RouterError(f"the session id is longer than {limit} characters (--max-session-id-length)")

    def caller(self, model: str | None = None) -> Caller:
        agent = self._first_of(AGENT_HEADERS)
        if not agent and self.headers.get(b"x-parent-session-id"):  # opencode's sub-agents have sessions of their own.
            agent = self.header(b"x-session-id")
        key, is_restricted = self.scope.get(KEY_DIGEST, b""), self.scope.get(RESTRICTED, False)
        worker = "" if key or is_restricted else self.header(b"x-worker-id")
        return Caller((model or "")[:MAX_NAME_LENGTH], agent[:MAX_NAME_LENGTH], key, is_restricted, worker)

    def _first_of(self, names: Sequence[bytes]) -> str:
        for name in names:
            if self.headers.get(name):
                return self.header(name)
        return ""

    def is_retry(self) -> bool:
        """Whether OpenAI's or Anthropic's SDK is asking again, having lost the reply."""
        return self.headers.get(b"x-stainless-retry-count", b"0") != b"0"

    def routing_key(self) -> bytes:
        """The key for a worker that is a gateway itself, or that schedules by this key."""
        return self.headers.get(b"x-smg-routing-key", b"")

    def on_abort(self) -> OnAbort:
        value = self.header(b"x-on-abort").lower() or self.config.on_abort
        for mode in ON_ABORT:
            if mode == value:
                return mode
        raise RouterError(f"X-On-Abort must be one of {', '.join(ON_ABORT)}, not {value!r:.40}")

    @property
    def takes_interim_replies(self) -> bool:
        """OpenAI's and Anthropic's Python SDKs do. `requests` would take one for the reply."""
        return self.headers.get(b"x-stainless-lang") == b"python" and SOCKET in self.scope

    def say_processing(self) -> None:
        if not self.started:
            self.scope[SOCKET].say_processing()

    @property
    def write_now(self) -> Callable[[bytes], bool] | None:
        """As a `Socket` has it, unless some middleware must see what is sent."""
        socket: Socket | None = self.scope.get(SOCKET)
        return socket.write_now if socket and socket.is_behind(self._send) else None

    async def until_disconnected(self) -> None:
        """Call this once the body has been read."""
        while (await self._receive())["type"] != "http.disconnect":
            pass

    @contextmanager
    def watching(self, on_disconnect: Callable[[], object]) -> Iterator[None]:
        async def watch() -> None:
            await self.until_disconnected()
            on_disconnect()

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()

    async def start(self, status: int, headers: list[Header]) -> None:
        self.started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, data: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def reply(self, body: bytes, status: int = 200, kind: bytes = JSON, headers: Sequence[Header] = ()) -> None:
        await self.start(status, [(b"content-type", kind), (b"content-length", b"%d" % len(body)), *headers])
        await self.write(body, more=False)

    async def events(self, events: Sequence[ServerEvent], more: bool = True) -> None:
        """The stream starts with its first event, so that an error before it can have its own status."""
        if more and not events:
            return
        if not self.started:
            await self.start(200, [(b"content-type", EVENT_STREAM), (b"cache-control", b"no-cache")])
        await self.write(b"".join([event.encode() for event in events]), more)


class ExchangeResponse(Response):
    """Lets a FastAPI route answer through an `Exchange`."""

    def __init__(self, config: Config, answer: Callable[[Exchange], Awaitable[None]]) -> None:
        super().__init__()
        self._config = config
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(Exchange(scope, receive, send, self._config))


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type=JSON.decode())
