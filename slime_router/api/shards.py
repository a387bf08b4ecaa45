"""Reaching the other shards. A single router is a cluster of one, and takes the same paths."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypeVar, get_type_hints

import msgspec

from slime_router.api.http import decode_json
from slime_router.errors import RouterError
from slime_router.fleet.upstream import Unreachable, Upstream
from slime_router.rollout.reply import worker_error
from slime_router.store.folder import shard_of

A = TypeVar("A")
R = TypeVar("R")

PEER_SECONDS = 120


class Shards:
    def __init__(self, index: int, urls: Sequence[str], admin_key: str | None) -> None:
        self.index, self.urls, self.count = index, urls, max(len(urls), 1)
        self.upstream = Upstream(admin_key)
        self._operations: dict[str, Operation[Any, Any]] = {}

    def owner(self, session: str | None) -> int:
        return shard_of(session, self.count)

    def operation(self, work: Callable[[A], Awaitable[R]]) -> "Operation[A, R]":
        """Make a function of one annotated argument callable on any shard."""
        operation = self._operations[work.__name__] = Operation(self, work)
        return operation

    async def serve(self, name: str, body: bytes) -> Any:
        if self.count == 1 or (operation := self._operations.get(name)) is None:
            raise RouterError("no such shard operation", 404)
        return await operation.work(decode_json(body, operation.argument_type))


class Operation(Generic[A, R]):
    def __init__(self, shards: Shards, work: Callable[[A], Awaitable[R]]) -> None:
        self._shards, self.work = shards, work
        self.argument_type, self._result_type = get_type_hints(work).values()

    async def at(self, shard: int, argument: A, timeout: float = PEER_SECONDS) -> R:
        if shard == self._shards.index:
            return await self.work(argument)
        url = f"{self._shards.urls[shard]}/_shard/{self.work.__name__}"
        try:
            status, body = await self._shards.upstream.call("POST", url, msgspec.json.encode(argument), timeout)
        except Unreachable as error:
            raise ShardDown(shard, error) from None
        if status != 200:
            raise RouterError(str(worker_error(status, body)), status)
        try:
            result: R = msgspec.json.decode(body, type=self._result_type)
        except ValueError as error:
            raise ShardDown(shard, error) from None
        return result

    async def everywhere(self, argument: A) -> list[R]:
        """Every shard's result, in order. Raises if one is down, since an answer would then be incomplete."""
        if self._shards.count == 1:
            return [await self.work(argument)]
        results = await self._gather(argument, PEER_SECONDS)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    async def where_possible(self, argument: A, timeout: float = PEER_SECONDS) -> dict[int, R]:
        """The results of the shards that are up."""
        results = await self._gather(argument, timeout)
        for result in results:
            if isinstance(result, BaseException) and not isinstance(result, ShardDown):
                raise result
        return {shard: result for shard, result in enumerate(results) if not isinstance(result, ShardDown)}

    async def _gather(self, argument: A, timeout: float) -> list[Any]:
        calls = (self.at(shard, argument, timeout) for shard in range(self._shards.count))
        return await asyncio.gather(*calls, return_exceptions=True)


class ShardDown(RouterError):
    def __init__(self, shard: int, cause: Exception) -> None:
        super().__init__(f"shard {shard} is not answering; try again once it has restarted: {cause}", 503)
