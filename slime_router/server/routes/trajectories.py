"""`GET /trajectories` and `GET /groups`."""

import asyncio
import time
from functools import partial
from typing import Annotated, NamedTuple

from fastapi import Depends, Query, Request, Response
from msgspec.structs import replace

from slime_router.core.advantages import Baseline
from slime_router.core.errors import RouterError
from slime_router.rollouts.cursors import NOW, START, Cursor, ListCursor
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.demand import PageReport
from slime_router.rollouts.groups.feed import DEFAULT_SIZE
from slime_router.rollouts.groups.readers import TRAINER, AdvantageOptions
from slime_router.rollouts.pages.planner import Page, Planner
from slime_router.rollouts.pages.taking import GroupOptions, Taker
from slime_router.rollouts.trajectories import TRAINABLE
from slime_router.server.routes.base import Routes
from slime_router.server.routes.page_json import groups_json, send_page, trajectories_json
from slime_router.server.routes.query import MAX_LIMIT, MAX_READER_NAME, Limit, refuse_unknown, row_filter
from slime_router.server.services import Services
from slime_router.shards.operations import on_owner_or_every
from slime_router.web.exchange import ExchangeResponse

MAX_WAIT_SECONDS = 3600
# Entries are held back while another shard's clock is behind, and then come out though no log has grown.
LOOK_AGAIN_SECONDS = 1
POLL_SECONDS = 0.05


class Taking(NamedTuple):
    limit: int
    cursor: str | None
    wait: float
    reader: str
    confirm: bool
    ahead: bool
    arrays: bool


async def taking(
    limit: Limit = 100,
    cursor: Annotated[str | None, Query(description="The last `next_cursor`, `now` or `start`.")] = None,
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for something.")] = 0,
    reader: Annotated[str, Query(max_length=MAX_READER_NAME, description="Whose position the cursor is.")] = TRAINER,
    confirm: Annotated[bool, Query(description="False only looks, and is no reader.")] = True,
    ahead: Annotated[bool, Query(description="Read on, without confirming the pages before the cursor.")] = False,
    arrays: Annotated[bool, Query(description="Send the rows' columns as binary arrays.")] = False,
) -> Taking:
    return Taking(limit, cursor and cursor.strip(), wait, reader or TRAINER, confirm, ahead, arrays)


Wanted = Annotated[Filter, Depends(row_filter)]
HowTaken = Annotated[Taking, Depends(taking)]


class TrajectoryRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "trajectories")
        self._queries = services.queries
        self._delivery = services.groups.delivery
        self.router.get("/trajectories")(self.trajectories)
        self.router.get("/groups")(self.groups)
        self.router.get("/images/{digest}")(self.image)

    async def image(self, digest: str) -> Response:
        """The file of an image that a row's turns name."""
        content = await self._queries.image(digest)
        return Response(content, headers={"x-content-type-options": "nosniff"}, media_type="application/octet-stream")

    async def trajectories(
        self,
        request: Request,
        wanted: Wanted,
        how: HowTaken,
        finished: Annotated[bool, Query(description="Hand out finished rollouts, whole and once.")] = False,
    ) -> Response:
        """A page of trajectory rows. `metadata.KEY=` filters too."""
        refuse_unknown(request, ("finished", *Taking._fields))
        wanted = replace(wanted, session_id=self.exchange(request).session(wanted.session_id) or None)
        if finished:
            page = await self._take(request, replace(wanted, status=wanted.status or TRAINABLE), how, None)
        elif how.wait or how.cursor in (NOW, START):
            raise RouterError(
                "wait, cursor=now and cursor=start go by the order of finishing, so they need finished=true"
            )
        else:
            page = Page(ListCursor.parse(how.cursor))
            await self._planner(wanted).list_rows(page, how.limit)
        return ExchangeResponse(
            self.config, partial(send_page, partial(trajectories_json, page), how.arrays, self.pipeline.pacer)
        )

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
        refuse_unknown(request, (*GroupOptions._fields, *Taking._fields))
        if wanted.session_id:
            raise RouterError("a group has many sessions, so session_id cannot choose one: use group_id")
        wanted = replace(wanted, status=wanted.status or TRAINABLE, rolled_back=bool(wanted.rolled_back))
        page = await self._take(request, wanted, how, GroupOptions(size, informative, normalize, baseline))
        return ExchangeResponse(
            self.config, partial(send_page, partial(groups_json, page), how.arrays, self.pipeline.pacer)
        )

    def _planner(self, wanted: Filter) -> Planner:
        vocabulary = self.rollouts.forest.vocabulary
        return Planner(self._queries, self.services.groups.feed, wanted, vocabulary, self.pipeline.pacer)

    @on_owner_or_every
    async def _last_logged(self, session: str | None) -> int:
        return self.rollouts.last_logged

    async def _take(self, request: Request, wanted: Filter, how: Taking, options: GroupOptions | None) -> Page:
        """A reader's page. Whoever asks for one session passes over nothing else, and so is no reader."""
        reader = how.reader if how.confirm and not wanted.session_id else None
        size, train = options.size if options else 0, wanted.train is not False
        cursor = await self._delivery.begin(how.cursor, size, train, reader, confirms=not how.ahead)
        page, deadline = Page(cursor), time.monotonic() + how.wait
        taker = Taker(page, self._planner(wanted), options, how.limit)
        asked = how.limit if "limit" in request.query_params else 1
        choice = AdvantageOptions(wanted, options.normalize, options.baseline) if options else AdvantageOptions()

        async def is_over() -> bool:
            return time.monotonic() >= deadline or self.services.is_stopping or await request.is_disconnected()

        while True:
            positions = await self._last_logged(wanted.session_id) if how.wait else []
            has_ended = train and await self.services.groups.runs.have_ended(cursor.since)
            await taker.fill()
            page.ended = has_ended and not page.more
            if not self.config.accept_raw_logprobs:
                page.refuse_raw_logprobs()
            is_last = taker.is_done or page.ended or await is_over()
            if reader:
                assert isinstance(page.cursor, Cursor)
                # What it passes over while it waits must not fill the store.
                confirms = not is_last and bool(how.cursor) and not how.ahead
                results, page.results = page.results, []
                wants = max(asked - len(page.groups), 0)
                await self._delivery.note_page(
                    PageReport(reader, cursor.position, page.cursor, wants, results, choice, confirms)
                )
            if is_last:
                return page
            look_again = time.monotonic() + LOOK_AGAIN_SECONDS
            while time.monotonic() < look_again and not await is_over():
                await asyncio.sleep(POLL_SECONDS)
                if await self._last_logged(wanted.session_id) != positions:
                    break
