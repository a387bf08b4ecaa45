"""The row filters, as `/trajectories` and `/groups` take them in their query."""

from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any, get_args

from fastapi import Query, Request

from slime_router.errors import RouterError
from slime_router.rollouts.filters import METADATA, Filter, Layout
from slime_router.rollouts.groups.grouper import MAX_SIZE
from slime_router.rollouts.trajectories import Flag, Status

Names = Annotated[list[str] | None, Query(description="Repeated, or separated by commas.")]
MAX_LIMIT = MAX_SIZE
MAX_READER_NAME = 128
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]


async def row_filter(
    request: Request,
    session_id: str | None = None,
    group_id: str | None = None,
    train: bool | None = None,
    status: Names = None,
    rewarded: bool = False,
    model: str | None = None,
    agent: str | None = None,
    flag: Names = None,
    without_flag: Names = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    since: float | None = None,
    until: float | None = None,
    version: str | None = None,
    rolled_back: bool | None = None,
    min_version: str | None = None,
    max_staleness: Annotated[int | None, Query(ge=0, le=2**31)] = None,
    mask_stale: bool = False,
    per_turn: bool = False,
    routed_experts: bool = False,
    text: bool = False,
    top_p: bool = False,
    top_logprobs: bool = False,
    layout: Layout = "flat",
) -> Filter:
    given = request.query_params
    return Filter(
        session_id=session_id or None,
        group_id=group_id or None,
        metadata={name.removeprefix(METADATA): given[name] for name in given if name.startswith(METADATA)},
        train=train,
        status=_among("status", status, get_args(Status)),
        rewarded=rewarded,
        model=model,
        agent=agent,
        flag=_among("flag", flag, get_args(Flag)),
        without_flag=_among("without_flag", without_flag, get_args(Flag)),
        min_reward=min_reward,
        max_reward=max_reward,
        min_length=min_length,
        max_length=max_length,
        since=since,
        until=until,
        version=version or None,
        rolled_back=rolled_back,
        min_version=min_version or None,
        max_staleness=max_staleness,
        mask_stale=mask_stale,
        per_turn=per_turn,
        routed_experts=routed_experts,
        text=text,
        top_p=top_p,
        top_logprobs=top_logprobs,
        layout=layout,
    )


def _among(parameter: str, given: list[str] | None, known: tuple[str, ...]) -> Any:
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
