"""Methods that run on the right shard, wherever they are called. A decorator says which shard that is.

    class Words(Sharded):
        @on_every
        async def count(self, word: str) -> int: ...

    total = sum(await words.count("token"))

Arguments and results cross to another process as JSON, so each needs an annotation that msgspec can read.
"""

import asyncio
import hmac
import inspect
from collections.abc import Callable, Coroutine
from functools import cached_property
from types import GenericAlias
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

from slime_router.core.errors import RouterError
from slime_router.shards.peers import PEER_SECONDS, ShardDown, Shards
from slime_router.web.json_body import decode_json

S = TypeVar("S", bound="Sharded")
P = ParamSpec("P")
R = TypeVar("R")
Session = TypeVar("Session", bound=str | None)

Method = Callable[Concatenate[S, P], Coroutine[Any, Any, R]]

_operations: dict[str, "Operation"] = {}


class Sharded:
    """An object that has a counterpart on every shard."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        for kind in type(self).__mro__:
            shards.in_process[shards.index, kind.__name__] = self


class Operation:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method
        self.class_name = method.__qualname__.partition(".")[0]
        _operations[method.__qualname__] = self

    @cached_property
    def types(self) -> tuple[Any, Any]:
        """The arguments' types, as one tuple type, and the result's."""
        *arguments, result = get_type_hints(self.method).values()
        return GenericAlias(tuple, tuple(arguments)), result

    async def call(self, caller: Sharded, shard: int, args: Any, kwargs: Any, timeout: float = PEER_SECONDS) -> Any:
        counterpart = caller.shards.in_process.get((shard, self.class_name))
        if counterpart is not None:
            return await self.method(counterpart, *args, **kwargs)
        bound = inspect.signature(self.method).bind(caller, *args, **kwargs)
        bound.apply_defaults()
        return await caller.shards.call(shard, self.method.__qualname__, bound.args[1:], self.types[1], timeout)

    async def call_all(self, caller: Sharded, args: Any, kwargs: Any, timeout: float | None = None) -> dict[int, Any]:
        """With a `timeout`, a shard that gives no answer is left out. Without one, that is an error."""
        shards = range(caller.shards.count)
        calls = (self.call(caller, shard, args, kwargs, timeout or PEER_SECONDS) for shard in shards)
        results = {}
        for shard, result in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
            if not isinstance(result, BaseException):
                results[shard] = result
            elif not (timeout and isinstance(result, ShardDown)):
                raise result
        return results


async def serve_operation(shards: Shards, name: str, signature: str, body: bytes) -> Any:
    """Run an operation that another shard has called."""
    operation = _operations.get(name)
    if shards.count == 1 or operation is None:
        raise RouterError("no such shard operation", 404)
    if not hmac.compare_digest(signature.encode(), shards.name.encode()):
        raise RouterError("only another shard may ask for this", 403)
    counterpart = shards.in_process[shards.index, operation.class_name]
    return await operation.method(counterpart, *decode_json(body, operation.types[0]))


def on_chosen(method: Method[S, P, R]) -> Method[S, Concatenate[int, P], R]:
    """The caller gives the shard's number before the other arguments."""
    operation = Operation(method)
    return lambda self, shard, /, *args, **kwargs: operation.call(self, shard, args, kwargs)


def on_first(method: Method[S, P, R]) -> Method[S, P, R]:
    operation = Operation(method)
    return lambda self, /, *args, **kwargs: operation.call(self, 0, args, kwargs)


def on_owner(method: Method[S, Concatenate[Session, P], R]) -> Method[S, Concatenate[Session, P], R]:
    """The first argument is a session, and the method runs on that session's shard."""
    operation = Operation(method)

    def call(self: S, session: Session, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R]:
        return operation.call(self, self.shards.owner(session), (session, *args), kwargs)

    return call


def on_owner_or_every(method: Method[S, Concatenate[Session, P], R]) -> Method[S, Concatenate[Session, P], list[R]]:
    """As `on_owner`, but without a session the method runs on every shard."""
    operation = Operation(method)

    async def call(self: S, session: Session, /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        if session:
            return [await operation.call(self, self.shards.owner(session), (session, *args), kwargs)]
        return list((await operation.call_all(self, (session, *args), kwargs)).values())

    return call


def on_every(method: Method[S, P, R]) -> Method[S, P, list[R]]:
    """The caller gets each shard's result, in order. It gets an error if a shard is down."""
    operation = Operation(method)

    async def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        return list((await operation.call_all(self, args, kwargs)).values())

    return call


def on_live(timeout: float = PEER_SECONDS) -> Callable[[Method[S, P, R]], Method[S, P, dict[int, R]]]:
    """The caller gets the results of the shards that answer in time, by shard."""

    def decorate(method: Method[S, P, R]) -> Method[S, P, dict[int, R]]:
        operation = Operation(method)
        return lambda self, /, *args, **kwargs: operation.call_all(self, args, kwargs, timeout)

    return decorate
