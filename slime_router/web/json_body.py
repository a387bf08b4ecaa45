"""Reading JSON: a client's, whose faults are a 400, and a worker's, whose faults are that worker's failure."""

import json
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar, cast, overload

import msgspec

from slime_router.core.errors import RouterError, Unreachable

T = TypeVar("T")


@lru_cache(maxsize=256)
def _decoder(kind: Any, strict: bool = True) -> Callable[[bytes | msgspec.Raw], Any]:
    """Working out a type such as `list[int]` takes msgspec longer than decoding a short value does."""
    return msgspec.json.Decoder(kind, strict=strict).decode


def decode_json(data: bytes | msgspec.Raw, kind: type[T], name: str = "the body", *, strict: bool = True) -> T:
    try:
        return cast(T, _decoder(cast(Hashable, kind), strict)(data))
    except msgspec.ValidationError as error:
        raise RouterError(f"{name} is not valid: {error}") from None
    except RecursionError:
        raise RouterError(f"{name} is nested too deeply (--max-nesting)") from None
    except ValueError as error:
        raise RouterError(f"{name} is not valid JSON: {error}") from None


def _with_nulls(data: bytes) -> bytes:
    """Trainers and workers in Python write NaN and Infinity, which JSON lacks and msgspec refuses. They become null."""
    return msgspec.json.encode(json.loads(data, parse_constant=lambda _: None))


def decode_pythons_json(data: bytes) -> Any:
    try:
        return decode_json(data, object)
    except RouterError:
        with suppress(ValueError, RecursionError):
            data = _with_nulls(data)
        return decode_json(data, object)


def convert(content: Any, kind: type[T], name: str = "the body", *, strict: bool = True) -> T:
    """Unless it is `strict`, a number or a boolean may come as text, and a whole number as a float."""
    try:
        return msgspec.convert(content, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise RouterError(f"{name} is not valid: {error}") from None


def check_nesting(value: Any, limit: int) -> None:
    if is_nested_beyond(value, limit):
        raise RouterError(f"the body is nested more than {limit} deep (--max-nesting)")


def is_nested_beyond(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [child for parent in level for child in _children(parent) if type(child) in (dict, list)]
        if not level:
            return False
    return True


def _children(value: Any) -> Iterable[Any]:
    if type(value) is dict:
        return value.values()
    if type(value) is list:
        return value
    return ()


@overload
def decode_reply(body: bytes, kind: type[T]) -> T: ...
@overload
def decode_reply(body: bytes, kind: Any) -> Any: ...
def decode_reply(body: bytes, kind: Any) -> Any:
    try:
        if not body.isascii():
            body.decode()  # msgspec does not check the fields that it skips, but the client will.
        try:
            return _decoder(kind)(body)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return _decoder(kind)(_with_nulls(body))
    except (ValueError, RecursionError, OverflowError) as error:
        raise Unreachable(f"its reply is garbled: {error}") from None
