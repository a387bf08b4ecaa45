"""Passing a client's request on as it is, and streaming the reply back."""

import asyncio
from functools import partial

from yarl import URL

from slime_router.core.open_files import despite_shortage
from slime_router.web.client import NETWORK_ERRORS, HttpClient, as_unreachable
from slime_router.web.exchange import Exchange

HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te", b"trailer",
              b"transfer-encoding", b"upgrade", b"content-length"}  # fmt: skip
NOT_FORWARDED = HOP_BY_HOP | {b"host", b"expect", b"accept-encoding"}
NOT_RETURNED = HOP_BY_HOP | {b"server", b"date", b"content-encoding"}
CLIENT_KEYS = {b"authorization", b"x-api-key", b"cookie"}


class CutShort(Exception):
    """Makes the server drop the connection, so that the client cannot take half a reply for a whole one."""


def forwarded_headers(exchange: Exchange, *, with_keys: bool = False) -> dict[str, str]:
    left_out = NOT_FORWARDED if with_keys else NOT_FORWARDED | CLIENT_KEYS
    return {name.decode(): exchange.header(name) for name in exchange.headers if name not in left_out}


async def relay(exchange: Exchange, http: HttpClient, url: str, headers: dict[str, str], body: bytes) -> None:
    """Raises `Unreachable` if it failed before the client was sent anything."""
    if exchange.scope["query_string"]:
        url += "?" + exchange.scope["query_string"].decode("latin-1")
    target = URL(url, encoded=True)
    client_left = asyncio.timeout(None)
    try:
        async with client_left:
            with exchange.watching(lambda: client_left.reschedule(0)):
                await _copy_reply(exchange, http, target, headers, body)
        await exchange.write(b"", more=False)
    except NETWORK_ERRORS as error:
        if client_left.expired():
            return  # Closing our connection tells the other side.
        if exchange.started:
            raise CutShort(f"the reply from {target.host}:{target.port} broke off: {error!r}") from None
        raise as_unreachable(error) from None


async def _copy_reply(exchange: Exchange, http: HttpClient, target: URL, headers: dict[str, str], body: bytes) -> None:
    method = exchange.scope["method"]
    send = partial(http.session.request, method, target, data=body or None, headers=headers, allow_redirects=False)
    async with await despite_shortage(send) as reply:
        returned = [(name.lower(), value) for name, value in reply.raw_headers if name.lower() not in NOT_RETURNED]
        await exchange.start(reply.status, returned)
        async for part in reply.content.iter_any():
            await exchange.write(part)
