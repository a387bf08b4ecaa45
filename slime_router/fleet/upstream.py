"""The connection to workers and to other shards."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
import msgspec

from slime_router.config import key_header
from slime_router.fleet.connection import CONNECT_SECONDS, KEEPALIVE_SECONDS, MAX_REPLY_BYTES

Read = Callable[[], Awaitable[bytes]]  # The next part of a body, or `b""` at its end.
NETWORK_ERRORS = (aiohttp.ClientError, OSError)  # OSError covers TimeoutError.


class Unreachable(Exception):
    """A peer gave no whole, well-formed answer. `refused` means that nothing listens there."""

    def __init__(self, cause: BaseException | str) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.refused = isinstance(cause, aiohttp.ClientConnectorError) and isinstance(
            cause.os_error, ConnectionRefusedError
        )


async def read_body(read: Read) -> bytes:
    chunks, size = [], 0
    while chunk := await read():
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise Unreachable(f"its reply is over {MAX_REPLY_BYTES} bytes")
        chunks.append(chunk)
    return b"".join(chunks)


async def _lines(read: Read) -> AsyncIterator[bytes]:
    partial: list[bytes] = []
    size = 0
    while chunk := await read():
        *lines, rest = chunk.split(b"\n")
        for line in lines:
            if partial:
                line, partial, size = b"".join((*partial, line)), [], 0
            yield line
        if rest:
            partial.append(rest)
            if (size := size + len(rest)) > MAX_REPLY_BYTES:
                raise Unreachable(f"an event is over {MAX_REPLY_BYTES} bytes")
    yield b""


async def read_events(read: Read) -> AsyncIterator[bytes]:
    """The JSON of each server-sent event, on one line, and without `[DONE]`."""
    parts: list[bytes] = []
    size = 0
    async for line in _lines(read):
        if line.startswith(b"data:"):
            parts.append(line[5:].strip())
            if (size := size + len(line)) > MAX_REPLY_BYTES:
                raise Unreachable(f"an event is over {MAX_REPLY_BYTES} bytes")
        elif parts and not line.strip():
            data, parts, size = b" ".join(parts), [], 0
            if data != b"[DONE]":
                yield data


def refuse_redirect(status: int, location: str) -> None:
    """Following one would turn a POST into a GET, or send the key elsewhere."""
    if 300 <= status < 400:
        raise Unreachable(f"it redirects ({status}) to {location[:200]!r}: use that address instead")


class Upstream:
    def __init__(self, key: str | None, admin_key: str | None = None) -> None:
        self.headers = {"Content-Type": "application/json"} | key_header(key)
        self.admin_headers = self.headers | key_header(admin_key)
        self._session: aiohttp.ClientSession | None = None

    @property
    def session(self) -> aiohttp.ClientSession:
        """It ignores `http_proxy` and its like, which clusters set for other traffic."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                read_bufsize=2**18,
            )
        return self._session

    async def call(
        self,
        method: str,
        url: str,
        body: Any = None,
        timeout: float | None = None,
        headers: dict[str, str] | None = None,
    ) -> tuple[int, bytes]:
        """A small request with a JSON body, sent again once if an idle connection had just been closed."""
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        limit = aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_SECONDS)
        retried = False
        while True:
            try:
                async with self.session.request(
                    method, url, data=data, headers=headers or self.headers, timeout=limit, allow_redirects=False
                ) as response:
                    refuse_redirect(response.status, response.headers.get("Location", ""))
                    return response.status, await read_body(response.content.readany)
            except TimeoutError:
                raise Unreachable(f"no answer in {timeout or CONNECT_SECONDS:g} s") from None
            except NETWORK_ERRORS as error:
                closed = type(error) in (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError)
                if retried or not closed:
                    raise Unreachable(error) from None
                retried = True

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None
