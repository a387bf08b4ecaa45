"""Passing a request on as it is: to a worker, or to the shard that owns its session."""

import asyncio
import logging
import random
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from slime_router.api.http import SENT_PATH, Exchange, decode_json
from slime_router.api.services import Services
from slime_router.api.shards import ShardDown
from slime_router.errors import RouterError
from slime_router.fleet.control import is_about_one_worker, may_change_a_worker
from slime_router.fleet.policy import Affinity
from slime_router.fleet.upstream import NETWORK_ERRORS, Unreachable
from slime_router.fleet.worker import Worker
from slime_router.rollout.reply import worker_error

logger = logging.getLogger(__name__)

GENERATING = ("/generate", "/v1/chat/completions", "/v1/completions")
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


async def other_route(services: Services, exchange: Exchange) -> None:
    """A route that the router does not know goes to one worker, but never in silence if it may change that worker."""
    method, path, workers = exchange.scope["method"], exchange.scope["path"], services.pipeline.fleet.workers
    if len(workers) > 1 and may_change_a_worker(method, path):
        if is_about_one_worker(path):
            raise RouterError(
                f"{path:.80} changes a single worker, and the router has {len(workers)}: "
                "send it to each of those that GET /workers lists"
            )
        logger.warning("%s %r goes to only one of the %d workers", method, path[:80], len(workers))
    await to_worker(services, exchange, await exchange.body())


async def to_worker(
    services: Services, exchange: Exchange, body: bytes, repeatable: bool = False, as_text: bool = False
) -> None:
    """Unless it is `repeatable`, a request goes to another worker only if the first cannot have seen it."""
    pipeline, upstream, path = services.pipeline, services.pipeline.fleet.upstream, exchange.scope["path"]
    headers = _headers(exchange, NOT_FORWARDED | CLIENT_KEYS)
    is_admin = is_about_one_worker(path) or path.startswith(("/list_external_corpora", "/dumper/"))
    if key := (upstream.admin_headers if is_admin else upstream.headers).get("Authorization"):
        headers["Authorization"] = key
    tried: list[Worker] = []
    while True:
        route = await pipeline.chooser.route(Affinity(exchange.session(), as_text=as_text), tried)
        tried.append(worker := route.worker)
        try:
            with worker.occupied():
                if route.prefill and path in GENERATING:
                    return await _relay_to_pair(services, exchange, route.prefill, worker, headers, body)
                return await _relay(exchange, upstream.session, worker.base + quote(path), headers, body)
        except Unreachable as error:
            if route.prefill:
                tried.append(route.prefill)
                await pipeline.fleet.suspect(route.prefill)
            await pipeline.fleet.suspect(worker)
            if len(tried) >= MAX_TRIES or not (error.refused or repeatable or exchange.scope["method"] == "GET"):
                raise RouterError(f"worker {worker.url} did not answer: {error}", 502) from None


async def _relay_to_pair(
    services: Services, exchange: Exchange, prefill: Worker, decode: Worker, headers: dict[str, str], body: bytes
) -> None:
    """Both servers get the request, with one room to meet in. Only the prefill server scores the prompt."""
    upstream, path = services.pipeline.fleet.upstream, exchange.scope["path"]
    fields = decode_json(body, dict[str, Any]) | prefill.bootstrap | {"bootstrap_room": random.getrandbits(62)}
    twin = msgspec.json.encode(fields | {"stream": False, "stream_options": None})

    async def prefilled() -> bytes:
        status, reply = await upstream.call("POST", prefill.base + path, twin, None, headers)
        if status != 200:
            raise worker_error(status, reply)
        return reply

    async def scored() -> None:
        status, reply = await upstream.call("POST", decode.base + path, fields, None, headers)
        await exchange.reply(_with_prompt_scores(reply, await first) if status == 200 else reply, status)

    scoring = path == "/generate" and fields.get("return_logprob") and not fields.get("stream")
    first = asyncio.create_task(prefilled())
    relay = (
        _relay(exchange, upstream.session, decode.base + path, headers, msgspec.json.encode(fields))
        if not scoring
        else scored()
    )
    second = asyncio.create_task(relay)
    try:
        await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        if first.done():
            first.result()  # If it failed, the decode server would wait for a KV cache that never comes.
        await second
    finally:
        first.cancel()
        second.cancel()


def _with_prompt_scores(decoded: bytes, prefilled: bytes) -> bytes:
    try:
        replies, scored = msgspec.json.decode(decoded), msgspec.json.decode(prefilled)
        pairs = zip(replies, scored, strict=True) if isinstance(replies, list) else [(replies, scored)]
        for reply, other in pairs:
            reply["meta_info"] |= {key: value for key, value in other["meta_info"].items() if key.startswith("input_")}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unreachable(f"its reply is garbled: {error!r}") from None
    return msgspec.json.encode(replies)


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
