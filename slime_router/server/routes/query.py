"""The row filters, as `/trajectories` and `/groups` take them in their query."""

from collections.abc import Collection
from contextlib import suppress
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args

from fastapi import Query, Request
from msgspec.structs import fields

from slime_router.core.errors import RouterError
from slime_router.core.rows import Status
from slime_router.rollouts.filters import METADATA, Filter
from slime_router.rollouts.trajectories import Flag

Names = Annotated[list[str] | None, Query(description="Repeated, or separated by commas.")]
MAX_LIMIT = 10_000
MAX_READER_NAME = 128
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]


# The query has a parameter for each of a filter's fields. These have another type there.
IN_QUERY = {
    **dict.fromkeys(("status", "flag", "without_flag"), Names),
    "max_staleness": Annotated[int | None, Query(ge=0, le=2**31)],
}


async def row_filter(request: Request, **given: Any) -> Filter:
    query = request.query_params
    given["metadata"] = {name.removeprefix(METADATA): query[name] for name in query if name.startswith(METADATA)}
    for name in ("session_id", "group_id", "version", "min_version"):
        given[name] = given[name] or None
    for name, known in (("status", Status), ("flag", Flag), ("without_flag", Flag)):
        given[name] = _among(name, given[name], get_args(known))
    return Filter(**given)


def _parameter(name: str, kind: Any, default: Any = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=IN_QUERY.get(name, kind), default=default)


row_filter.__signature__ = Signature(  # type: ignore[attr-defined]
    [_parameter("request", Request)]
    + [_parameter(one.name, one.type, one.default) for one in fields(Filter) if one.name != "metadata"]
)


def _among(parameter: str, given: list[str] | None, known: tuple[str, ...]) -> tuple[str, ...]:
    chosen = tuple(name for names in given or () for name in names.split(",") if name)
    for name in chosen:
        if name not in known:
            raise RouterError(f"{parameter} must be among {', '.join(known)}, not {name!r:.40}")
    return chosen


def first_id(cursor: str | None) -> int:
    """Where a list of what is open goes on."""
    with suppress(ValueError):
        if 0 <= int(cursor or "0", 16) < 2**63:
            return int(cursor or "0", 16)
    raise RouterError(f"{cursor!r:.80} is not a cursor that this list gave")


def refuse_unknown(request: Request, own: Collection[str]) -> None:
    """A misspelled filter would hand a trainer the rows that it meant to leave out."""
    known = [*own, *(name for name in Filter.__struct_fields__ if name != "metadata")]
    for name in request.query_params:
        if name not in known and not name.startswith(METADATA):
            raise RouterError(f"{name!r:.40} is not a parameter here; there are {', '.join(known)} and metadata.KEY")
