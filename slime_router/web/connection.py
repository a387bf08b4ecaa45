"""Kept-alive HTTP connections, which generations use.

So do the checks that a generation may wait for. Every other request goes through aiohttp, which costs several times
as much CPU.
A connection that fails raises an `OSError`.
"""

import asyncio
import ssl
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Self, cast
from urllib.parse import urlsplit

import httptools

from slime_router.core.errors import WorkerError
from slime_router.core.open_files import despite_shortage
from slime_router.web.reading import MAX_REPLY_BYTES, read_body, refuse_redirect

# Workers close a connection after 5 idle seconds; we let go of it first.
KEEPALIVE_SECONDS = 4
CONNECT_SECONDS = 30
# Past this much unread, the worker is made to wait for a slow client.
BUFFER_BYTES = 2**20


_making_context = threading.Lock()
_default_context = cache(lambda: ssl.create_default_context())


def _tls_context() -> ssl.SSLContext:
    """One for all connections: making it reads every root certificate."""
    with _making_context:
        return _default_context()


class Connection(asyncio.Protocol):
    """One request at a time: `send` it, await its `head`, then `read` until that gives nothing."""

    def __init__(self, idle: "dict[Connection, float]") -> None:
        self._idle = idle
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(cast(Any, self))
        self._waiter: asyncio.Future[None] | None = None
        self._failure = ""  # Not the exception, whose traceback would hold the whole request in a cycle.
        self._begin()

    def _begin(self) -> None:
        self.status = self._unread = 0
        self.headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        # Gets what arrives while `read` waits. If it returns True it has dealt with that, and `read` goes on waiting.
        self.tap: Callable[[bytes], bool] | None = None
        self._inflate: Any = None
        self._complete = self._reusable = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        ends_with_connection = not self.headers.keys() & {b"content-length", b"transfer-encoding"}
        if self.status and ends_with_connection and not error and not self._failure:
            self._complete = True
        self._parser = None
        self._fail(str(error or "") or "it closed the connection")

    def data_received(self, data: bytes) -> None:
        if self._parser is None or self._complete:
            return self._fail("it sent more than was asked for")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            return self._fail(f"its reply is not sound HTTP: {error.__context__ or error}")
        is_waiting = self._waiter is not None and not self._waiter.done() and not self._complete
        if self.tap and is_waiting and len(self._chunks) == 1 and self.tap(self._chunks[0]):
            self._chunks, self._unread = [], 0
            return
        if self._unread > BUFFER_BYTES:
            self._transport.pause_reading()
        self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if self.status:
            raise ValueError("it answered twice")
        if self._parser.get_status_code() < 200:
            self.headers = {}  # An interim reply, such as 100 Continue. The real one follows.
            return
        self.status = self._parser.get_status_code()
        self._reusable = self._parser.should_keep_alive()
        if self.headers.get(b"content-encoding") in (b"gzip", b"deflate"):
            self._inflate = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def on_body(self, chunk: bytes) -> None:
        if self._inflate:
            chunk = self._inflate.decompress(chunk, MAX_REPLY_BYTES)
        if chunk:
            self._chunks.append(chunk)
            self._unread += len(chunk)

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)

    def _fail(self, why: str) -> None:
        self._failure = self._failure or why
        self.close()
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _news(self) -> asyncio.Future[None]:
        if self._failure:
            raise ConnectionError(self._failure)
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def send(self, request: bytes) -> None:
        self._begin()
        self._transport.write(request)

    async def head(self) -> None:
        """Wait for a 200. Any other status raises."""
        while not self.status:
            await self._news()
        if self.status != 200:
            refuse_redirect(self.status, self.headers.get(b"location", b"").decode("latin-1"))
            content_type = self.headers.get(b"content-type", b"text/plain").decode("ascii", "ignore")
            raise WorkerError(self.status, await read_body(self.read), content_type)

    async def read(self) -> bytes:
        """What has arrived of the body, or `b""` at its end."""
        while not (self._chunks or self._complete):
            await self._news()
        if self._unread > BUFFER_BYTES:
            self._transport.resume_reading()
        data = b"".join(self._chunks)
        self._chunks = []
        self._unread = 0
        return data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Closing it in mid-reply is what tells the worker that nobody is waiting."""
        self.tap = None
        is_clean = not (self._failure or self._chunks or self._transport.get_write_buffer_size())
        if self._complete and self._reusable and is_clean:
            self._idle[self] = time.monotonic()
        else:
            self.close()

    def close(self) -> None:
        self._idle.pop(self, None)
        self._transport.abort()


class ConnectionPool:
    """A URL to post JSON to, and the idle connections to it."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self._url = urlsplit(url)
        self._headers = "\r\n".join([f"Host: {self._url.netloc}", *map(": ".join, headers.items())]).encode()
        self._head = b"POST %b HTTP/1.1\r\n%b" % (self._url.path.encode(), self._headers)
        self._idle: dict[Connection, float] = {}  # Each with the time of its last reply, oldest first.

    async def connect(self) -> Connection:
        """Use it in a `with` block."""
        while self._idle:
            connection, since = self._idle.popitem()
            if time.monotonic() - since < KEEPALIVE_SECONDS:
                return connection
            connection.close()
        return await despite_shortage(self._open)

    async def _open(self) -> Connection:
        port, tls = 80, None
        if self._url.scheme == "https":
            port, tls = 443, await asyncio.to_thread(_tls_context)
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(CONNECT_SECONDS):
            _, connection = await loop.create_connection(
                lambda: Connection(self._idle), self._url.hostname or "", self._url.port or port, ssl=tls
            )
        return connection

    def request(self, *body: bytes, headers: dict[str, str] | None = None) -> bytes:
        head = self._head
        for name, value in (headers or {}).items():
            head += f"\r\n{name}: {value}".encode()
        return b"".join((head, b"\r\nContent-Length: %d\r\n\r\n" % sum(map(len, body)), *body))

    async def get(self, url: str) -> tuple[int, bytes]:
        """The status and the body of another URL on the same server."""
        request = b"GET /%b HTTP/1.1\r\n%b\r\n\r\n" % (url.split("/", 3)[3].encode(), self._headers)
        if self._idle:
            with suppress(ConnectionError):  # The server may just have closed that connection.
                return await _answer(await self.connect(), request)
        return await _answer(await despite_shortage(self._open), request)

    def close(self) -> None:
        for connection in list(self._idle):
            connection.close()


async def _answer(connection: Connection, request: bytes) -> tuple[int, bytes]:
    with connection:
        connection.send(request)
        try:
            await connection.head()
        except WorkerError as error:
            return error.status, error.body
        return 200, await read_body(connection.read)
