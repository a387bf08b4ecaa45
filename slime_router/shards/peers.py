"""Reaching the other shards. A single router is a cluster of one, and takes the same paths.

Whoever needs it makes each method that reads one shard's state into an `Operation`, and then calls that:

    self._count = shards.operation(self._count_here)
    total = sum(await self._count.everywhere(None))
"""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar, get_type_hints

import msgspec

from slime_router.errors import RouterError, Unreachable, message_in
from slime_router.shards.owners import shard_of
from slime_router.web.client import HttpClient, json_headers
from slime_router.web.exchange import SENT_PATH, Exchange
from slime_router.web.json_body import decode_json
from slime_router.web.relay import forwarded_headers, relay

A = TypeVar("A")
R = TypeVar("R")

FINAL_SHARD = b"x-slime-router-shard"
FORWARDED = b"x-slime-router-forwarded"
PEER_SECONDS = 120
# For what is asked often, and can do without a shard that hangs.
QUICK_SECONDS = 2


class ShardDown(RouterError):
    def __init__(self, shard: int, cause: Exception) -> None:
        super().__init__(f"shard {shard} is not answering; try again once it has restarted: {cause}", 503)


class Shards:
    def __init__(self, index: int, urls: Sequence[str], admin_key: str | None, secret: str = "") -> None:
        self.index = index
        self.urls = urls  # Whoever started us changes them in place when a shard moves.
        self.count = max(len(urls), 1)
        self.http = HttpClient()
        self._secret = (secret or admin_key or "").encode()
        self.headers = json_headers(admin_key)
        self._operations: dict[str, Operation[Any, Any]] = {}

    @property
    def name(self) -> str:
        return self.name_of(self.index)

    def name_of(self, shard: int) -> str:
        """Signed, so that a client can neither put a turn on the wrong shard, nor pass for another shard."""
        return hmac.new(self._secret, b"%d" % shard, "sha256").hexdigest()

    def owner(self, session: str | None) -> int:
        return shard_of(session, self.count)

    async def forward(self, shard: int, exchange: Exchange, body: bytes, *, is_final: bool) -> None:
        """Have another shard answer a client. Unless that `is_final`, it may pass the request on once more."""
        url = self.urls[shard] + exchange.scope[SENT_PATH]
        headers = forwarded_headers(exchange, with_keys=True) | {FORWARDED.decode(): "1"}
        if is_final:
            headers[FINAL_SHARD.decode()] = self.name_of(shard)
        try:
            await relay(exchange, self.http, url, headers, body)
        except Unreachable as error:
            raise ShardDown(shard, error) from None

    def operation(self, work: Callable[[A], Awaitable[R]]) -> "Operation[A, R]":
        """Make a function of one annotated argument callable on any shard."""
        operation = Operation(self, work)
        self._operations[work.__name__] = operation
        return operation

    def on_first(self, work: Callable[[A], Awaitable[R]]) -> Callable[[A], Awaitable[R]]:
        """The same function, but it runs on the first shard, wherever it is called."""
        return partial(self.operation(work).at, 0)

    async def serve(self, name: str, signature: str, body: bytes) -> Any:
        """Run an operation for another shard."""
        if self.count == 1 or name not in self._operations:
            raise RouterError("no such shard operation", 404)
        if not hmac.compare_digest(signature.encode(), self.name.encode()):
            raise RouterError("only another shard may ask for this", 403)
        operation = self._operations[name]
        return await operation.work(decode_json(body, operation.argument_type))


class Operation(Generic[A, R]):
    def __init__(self, shards: Shards, work: Callable[[A], Awaitable[R]]) -> None:
        self._shards = shards
        self.work = work
        self.argument_type, self._result_type = get_type_hints(work).values()

    async def at(self, shard: int, argument: A, timeout: float = PEER_SECONDS) -> R:
        shards = self._shards
        if shard == shards.index:
            return await self.work(argument)
        url = f"{shards.urls[shard]}/_shard/{self.work.__name__}"
        headers = shards.headers | {FINAL_SHARD.decode(): shards.name_of(shard)}
        try:
            answer = await shards.http.call("POST", url, headers, msgspec.json.encode(argument), timeout)
            if answer.status != 200:
                raise RouterError(message_in(answer.body), answer.status)
            result: R = msgspec.json.decode(answer.body, type=self._result_type)
        except (Unreachable, ValueError) as error:
            raise ShardDown(shard, error) from None
        return result

    async def everywhere(self, argument: A) -> list[R]:
        """Every shard's result, in order. Raises if one is down, since an answer would then be incomplete."""
        results = await self._gather(argument, PEER_SECONDS)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    async def at_owner_or_everywhere(self, session: str | None, argument: A) -> list[R]:
        if session:
            return [await self.at(self._shards.owner(session), argument)]
        return await self.everywhere(argument)

    async def where_possible(self, argument: A, timeout: float = PEER_SECONDS) -> dict[int, R]:
        """The results of the shards that are up."""
        found = {}
        for shard, result in enumerate(await self._gather(argument, timeout)):
            if isinstance(result, ShardDown):
                continue
            if isinstance(result, BaseException):
                raise result
            found[shard] = result
        return found

    async def _gather(self, argument: A, timeout: float) -> list[Any]:
        calls = (self.at(shard, argument, timeout) for shard in range(self._shards.count))
        return await asyncio.gather(*calls, return_exceptions=True)
