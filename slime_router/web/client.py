"""Requests to workers and to other shards, other than generations."""

import asyncio
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import msgspec

from slime_router.core.errors import Refused, Unreachable
from slime_router.core.keys import key_header
from slime_router.core.open_files import despite_shortage
from slime_router.web.connection import CONNECT_SECONDS, KEEPALIVE_SECONDS, ConnectionPool
from slime_router.web.reading import read_body, refuse_redirect

NETWORK_ERRORS = (aiohttp.ClientError, OSError)  # OSError covers TimeoutError.
# What a request gets when the other side had just closed its idle connection.
CLOSED_ERRORS = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError)


class HttpAnswer(NamedTuple):
    status: int
    body: bytes


def json_headers(key: str | None) -> dict[str, str]:
    return {"Content-Type": "application/json"} | key_header(key)


def as_unreachable(error: BaseException) -> Unreachable:
    message = str(error) or type(error).__name__
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ConnectionRefusedError):
        return Refused(message)
    return Unreachable(message)


async def quick_get(endpoint: ConnectionPool, url: str, timeout: float) -> HttpAnswer:
    """As `HttpClient.call`, over the connections that generations use."""
    try:
        async with asyncio.timeout(timeout):
            return HttpAnswer(*await endpoint.get(url))
    except TimeoutError:
        raise Unreachable(f"no answer in {timeout:g} s") from None
    except OSError as error:
        raise as_unreachable(error) from None


class HttpClient:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    @property
    def session(self) -> aiohttp.ClientSession:
        """The session ignores `http_proxy` and its like, which clusters set for other traffic."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                read_bufsize=2**18,
            )
        return self._session

    async def call(
        self, method: str, url: str, headers: dict[str, str], body: Any = None, timeout: float | None = None
    ) -> HttpAnswer:
        """A request with bytes or JSON as its body, sent again once if an idle connection had just been closed."""
        if not isinstance(body, bytes | None):
            body = msgspec.json.encode(body)
        send = partial(self._call, method, url, headers, body, timeout)
        try:
            try:
                return await despite_shortage(send)
            except CLOSED_ERRORS as error:
                if type(error) not in CLOSED_ERRORS:
                    raise  # A subclass, such as a failure to connect.
                return await despite_shortage(send)
        except TimeoutError:
            raise Unreachable(f"no answer in {timeout or CONNECT_SECONDS:g} s") from None
        except NETWORK_ERRORS as error:
            raise as_unreachable(error) from None

    async def _call(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None, timeout: float | None
    ) -> HttpAnswer:
        limit = aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_SECONDS)
        request = self.session.request(method, url, data=body, headers=headers, timeout=limit, allow_redirects=False)
        async with request as response:
            refuse_redirect(response.status, response.headers.get("Location", ""))
            return HttpAnswer(response.status, await read_body(response.content.readany))

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None
