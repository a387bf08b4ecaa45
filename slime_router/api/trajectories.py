"""`GET /trajectories` and `GET /groups`."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, NamedTuple

from fastapi import Depends, Query, Request, Response
from msgspec.structs import replace

from slime_router.api.page_json import groups_json, send_parts, trajectories_json
from slime_router.api.query import MAX_LIMIT, Limit, refuse_unknown, row_filter
from slime_router.api.routes import Routes
from slime_router.errors import RouterError
from slime_router.export.cursors import NOW, LogCursor, parse_cursor, parse_group_cursor
from slime_router.export.groups import GroupOptions, fill_with_groups
from slime_router.export.pages import Page, Planner
from slime_router.rollouts import reader
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.advantages import Baseline
from slime_router.rollouts.groups.book import DEFAULT_SIZE, Closed
from slime_router.rollouts.groups.demand import Reading
from slime_router.rollouts.groups.table import Choice
from slime_router.rollouts.reader import end_of_log
from slime_router.rollouts.store.receipts import Receipt
from slime_router.rollouts.trajectories import TRAINABLE
from slime_router.services import Services
from slime_router.web.exchange import ExchangeResponse

MAX_WAIT_SECONDS = 3600
# Entries are held back while another shard's clock is behind, and then come out though no log has grown.
LOOK_AGAIN_SECONDS = 1
# A page that has only passed over this many rollouts is sent, since its receipt lists them.
MOST_PASSED_OVER = 10_000
TAKING = ("limit", "cursor", "wait", "confirm")


class Taking(NamedTuple):
    limit: int
    cursor: str | None
    wait: float
    confirm: bool


async def taking(
    limit: Limit = 100,
    cursor: Annotated[str | None, Query(description="The last `next_cursor`, or `now`.")] = None,
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for something.")] = 0,
    confirm: Annotated[bool, Query(description="The cursor shows that the pages before it have arrived.")] = True,
) -> Taking:
    return Taking(limit, cursor, wait, confirm)


Wanted = Annotated[Filter, Depends(row_filter)]
HowTaken = Annotated[Taking, Depends(taking)]


class TrajectoryRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "trajectories")
        self._reader = services.reader
        self.router.get("/trajectories")(self.trajectories)
        self.router.get("/groups")(self.groups)
        self.router.get("/images/{digest}")(self.image)

    async def image(self, digest: str) -> Response:
        """The file of an image that a row's turns name."""
        content = await reader.image(self._reader.ask, digest)
        return Response(content, headers={"x-content-type-options": "nosniff"}, media_type="application/octet-stream")

    async def trajectories(
        self,
        request: Request,
        wanted: Wanted,
        how: HowTaken,
        finished: Annotated[bool, Query(description="Hand out finished rollouts, whole and once.")] = False,
    ) -> Response:
        """A page of trajectory rows. `metadata.KEY=` filters too."""
        refuse_unknown(request, ("finished", *TAKING))
        wanted = replace(wanted, session_id=self.exchange(request).session(wanted.session_id) or None)
        planner = self._planner(wanted)
        if not finished and (how.wait or how.cursor == NOW):
            raise RouterError("wait and cursor=now go by the order of finishing, so they need finished=true")
        cursor = LogCursor(await end_of_log(planner.ask)) if how.cursor == NOW else parse_cursor(how.cursor, finished)
        page = Page(cursor)
        if finished:
            await self._take(request, page, wanted, how, partial(planner.fill, page, how.limit))
        else:
            await planner.fill(page, how.limit)
        return ExchangeResponse(self.config, partial(send_parts, trajectories_json(page), self.pipeline.pacer))

    async def groups(
        self,
        request: Request,
        wanted: Wanted,
        how: HowTaken,
        size: Annotated[int, Query(ge=1, le=MAX_LIMIT, description="Of a group that is only named.")] = DEFAULT_SIZE,
        informative: Annotated[bool, Query(description="Skip groups whose rewards are all equal.")] = False,
        normalize: Annotated[bool, Query(description="Divide advantages by the rewards' deviation.")] = True,
        baseline: Baseline = "mean",
    ) -> Response:
        """Complete groups, whole and once, with advantages. `metadata.KEY=` filters too."""
        refuse_unknown(request, (*GroupOptions._fields, *TAKING))
        if wanted.session_id:
            raise RouterError("a group has many sessions, so session_id cannot choose one: use group_id")
        wanted = replace(wanted, status=wanted.status or TRAINABLE, rolled_back=bool(wanted.rolled_back))
        closed, options = self.services.groups.closed, GroupOptions(size, informative, normalize, baseline)
        if how.cursor == NOW:
            page = Page(LogCursor((await closed(Closed(size, None, 1))).end, size))
        else:
            page = Page(parse_group_cursor(how.cursor, size))
        planner = self._planner(wanted)

        async def fill() -> Page:
            await fill_with_groups(page, planner, closed, options, how.limit)
            if wanted.train is not False and isinstance(page.cursor, LogCursor):
                asked = how.limit if "limit" in request.query_params else 1
                taken = len(page.groups)
                fates, page.fates, choice = page.fates, [], Choice(wanted, normalize, baseline)
                reading = Reading(
                    size, page.cursor.marks, taken, max(asked - taken, 0), wanted.bounds_age, fates, choice
                )
                await self.services.groups.note_reading(reading)
            return page

        await self._take(request, page, wanted, how, fill)
        return ExchangeResponse(self.config, partial(send_parts, groups_json(page), self.pipeline.pacer))

    def _planner(self, wanted: Filter) -> Planner:
        ask = partial(self._reader.ask, session=wanted.session_id)
        return Planner(ask, wanted, self.rollouts.forest.vocabulary, self.pipeline.pacer)

    async def _take(
        self, request: Request, page: Page, wanted: Filter, how: Taking, fill: Callable[[], Awaitable[Page]]
    ) -> None:
        """Fill a trainer's page, and keep a receipt for it."""
        reader, session, start = wanted.reader(), wanted.session_id, str(page.cursor)
        deadline = time.monotonic() + how.wait

        async def is_over() -> bool:
            return self.services.is_stopping or await request.is_disconnected()

        if how.confirm and how.cursor not in (None, "", NOW):
            await self._reader.confirm(reader, start)
        while True:
            positions = await self._reader.log_positions(session) if how.wait else []
            await fill()
            is_enough = page.rows or len(page.done_with) > MOST_PASSED_OVER
            if is_enough or time.monotonic() >= deadline or await is_over():
                break
            if not page.more:
                soon = min(deadline, time.monotonic() + LOOK_AGAIN_SECONDS)
                await self._reader.until_logged(session, positions, soon, is_over)
        if not self.config.accept_raw_logprobs:
            page.refuse_raw_logprobs()
        if str(page.cursor) != start:
            await self._reader.await_receipt(Receipt(reader, str(page.cursor), start, page.done_with), session)
