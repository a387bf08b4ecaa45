"""Passing a request on as it is: to a worker, or to the shard that owns its session."""

import asyncio
from urllib.parse import quote

import aiohttp
from yarl import URL

from slime_router.api.http import SENT_PATH, Exchange
from slime_router.api.services import Services
from slime_router.api.shards import ShardDown
from slime_router.errors import RouterError
from slime_router.fleet.policy import Affinity
from slime_router.fleet.upstream import NETWORK_ERRORS, Unreachable
from slime_router.fleet.worker import Worker

HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"te", b"trailer",
              b"transfer-encoding", b"upgrade", b"content-length"}  # fmt: skip
NOT_FORWARDED = HOP_BY_HOP | {b"host", b"expect", b"accept-encoding"}
NOT_RETURNED = HOP_BY_HOP | {b"server", b"date", b"content-encoding"}
CLIENT_KEYS = {b"authorization", b"x-api-key", b"cookie"}
MAX_TRIES = 3


class CutShort(Exception):
    """Makes the server drop the connection, so that the client cannot take half a reply for a whole one."""


def _headers(exchange: Exchange, without: set[bytes]) -> dict[str, str]:
    return {
        name.decode(): value.decode(errors="replace") for name, value in exchange.headers.items() if name not in without
    }


async def _relay(
    exchange: Exchange, session: aiohttp.ClientSession, url: str, headers: dict[str, str], body: bytes
) -> None:
    """Raises `Unreachable` if it failed before the client was sent anything."""
    if query := exchange.scope["query_string"]:
        url += "?" + query.decode("latin-1")
    method, target = exchange.scope["method"], URL(url, encoded=True)
    try:
        async with asyncio.timeout(None) as deadline:
            with exchange.watching(lambda: deadline.reschedule(0)):
                async with session.request(
                    method, target, data=body or None, headers=headers, allow_redirects=False
                ) as reply:
                    kept = [
                        (name.lower(), value) for name, value in reply.raw_headers if name.lower() not in NOT_RETURNED
                    ]
                    await exchange.start(reply.status, kept)
                    while chunk := await reply.content.readany():
                        await exchange.write(chunk)
        await exchange.write(b"", more=False)
    except NETWORK_ERRORS as error:
        if deadline.expired():
            return  # The client has left, and closing our connection tells the other side.
        if exchange.started:
            raise CutShort(f"the reply from {target.host}:{target.port} broke off: {error!r}") from None
        raise Unreachable(error) from None


async def to_worker(services: Services, exchange: Exchange, body: bytes, repeatable: bool = False) -> None:
    """Unless it is `repeatable`, a request goes to another worker only if the first cannot have seen it."""
    pipeline, upstream = services.pipeline, services.pipeline.fleet.upstream
    headers = _headers(exchange, NOT_FORWARDED | CLIENT_KEYS)
    if key := upstream.headers.get("Authorization"):
        headers["Authorization"] = key
    tried: list[Worker] = []
    while True:
        worker = (await pipeline.chooser.route(Affinity(exchange.session()), tried)).worker
        tried.append(worker)
        url = worker.base + quote(exchange.scope["path"])
        try:
            with worker.occupied():
                return await _relay(exchange, upstream.session, url, headers, body)
        except Unreachable as error:
            await pipeline.fleet.suspect(worker)
            if len(tried) == MAX_TRIES or not (error.refused or repeatable or exchange.scope["method"] == "GET"):
                raise RouterError(f"worker {worker.url} did not answer: {error}", 502) from None


async def to_owner(services: Services, exchange: Exchange, session: str, body: bytes) -> bool:
    """Have the session's shard answer. False if that is this one."""
    shards = services.shards
    if (owner := shards.owner(session)) == shards.index:
        return False
    url = shards.urls[owner] + exchange.scope[SENT_PATH]
    try:
        await _relay(exchange, shards.upstream.session, url, _headers(exchange, NOT_FORWARDED), body)
    except Unreachable as error:
        raise ShardDown(owner, error) from None
    return True
