"""`GET /trajectories`, and forgetting a session."""

from functools import partial
from typing import Annotated, Any, get_args

import msgspec
from fastapi import Query, Request, Response
from msgspec import Struct

from radix.trajectory import Status
from radix.versions import Versions
from slime_router.api.routes import Routes
from slime_router.errors import RouterError
from slime_router.export import pages
from slime_router.export.rows import Filter, RowMaker
from slime_router.services import Services
from slime_router.web.exchange import JSON, Exchange, ExchangeResponse, json_response

MAX_LIMIT = 10_000
PIECE_BYTES = 200_000


class PageOrder(Struct):
    filter: Filter
    cursor: pages.Cursor
    limit: int


class TrajectoryRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "trajectories")
        self._part = self.shards.operation(self._part_here)
        self._deliver = self.shards.operation(self._deliver_here)
        self._delete = self.shards.operation(self._delete_here)
        self.router.get("/trajectories")(self.trajectories)
        self.router.delete("/sessions/{session:path}")(self.delete_session)

    async def trajectories(
        self,
        request: Request,
        session_id: str | None = None,
        group_id: str | None = None,
        status: Annotated[
            list[str] | None, Query(description="Repeated, or separated by commas. Default: all.")
        ] = None,
        rewarded: bool = False,
        min_version: str | None = None,
        max_staleness: Annotated[int | None, Query(ge=0, le=2**31)] = None,
        mask_stale: bool = False,
        per_turn: bool = False,
        routed_experts: bool = False,
        text: bool = False,
        top_p: bool = False,
        finished: Annotated[bool, Query(description="Hand out finished rollouts, whole and once.")] = False,
        limit: Annotated[int, Query(ge=1, le=MAX_LIMIT)] = 100,
        cursor: str | None = None,
    ) -> Response:
        """A page of trajectory rows."""
        wanted = Filter(
            session_id=self.exchange(request).session(session_id) or None,
            group_id=group_id or None,
            status=_statuses(status or []),
            rewarded=rewarded,
            min_version=min_version or None,
            max_staleness=max_staleness,
            mask_stale=mask_stale,
            per_turn=per_turn,
            routed_experts=routed_experts,
            text=text,
            top_p=top_p,
        )
        order = PageOrder(wanted, pages.parse_cursor(cursor, finished), limit)
        parts = await self._part.at_owner_or_everywhere(wanted.session_id, order)
        page = pages.merge(parts, order.cursor, limit)
        await self._deliver.where_possible(page.delivered)
        return ExchangeResponse(self.config, partial(self._send_page, page))

    async def _send_page(self, page: pages.Page, exchange: Exchange) -> None:
        """In pieces, since joining megabytes of rows would hold up generations."""
        await exchange.start(200, [(b"content-type", JSON)])
        piece = bytearray(b'{"trajectories":[')
        for index, row in enumerate(page.rows):
            if index:
                piece += b","
            for start in range(0, len(row), PIECE_BYTES):
                piece += memoryview(row)[start : start + PIECE_BYTES]
                if len(piece) >= PIECE_BYTES:
                    await exchange.write(bytes(piece))
                    await self.pipeline.pacer.step(len(piece))
                    piece.clear()
        await exchange.write(bytes(piece) + b"]," + msgspec.json.encode(_page_end(page))[1:], more=False)

    async def _part_here(self, order: PageOrder) -> pages.Part:
        wanted, cache, reader = order.filter, self.ledger.cache, self.ledger.reader
        if wanted.judges_age:
            await self.fleet.check(self.fleet.live())  # A trainer may just have updated them behind our back.
        maker = RowMaker(wanted, Versions(cache.versions.save()), cache.vocabulary)
        batch = await reader.batch(pages.selection(wanted, order.cursor, order.limit))
        part = pages.Part([], more=not batch.is_last)
        # Not in a thread: each long row would hold the GIL, and the loop gives that up at every system call.
        async with reader.turn:
            await self.pipeline.pacer.run(pages.fill(part, batch.rollouts, maker, order.cursor, order.limit))
        return part

    async def _deliver_here(self, rollouts: list[int]) -> None:
        self.ledger.mark_delivered(rollouts)

    async def delete_session(self, session: str) -> Response:
        """Forget a session. It is no error if there is none."""
        deleted = await self._delete.at(self.shards.owner(session), session)
        return json_response({"status": "success", "deleted": deleted})

    async def _delete_here(self, session: str) -> bool:
        return await self.ledger.delete(session)


def _statuses(given: list[str]) -> Any:
    statuses = tuple(name for names in given for name in names.split(",") if name)
    for name in statuses:
        if name not in get_args(Status):
            raise RouterError(f"status must be among {', '.join(get_args(Status))}, not {name!r:.40}")
    return statuses


def _page_end(page: pages.Page) -> dict[str, Any]:
    if isinstance(page.cursor, pages.FinishCursor):
        return {"next_cursor": str(page.cursor), "more": page.more}
    if page.more:
        return {"next_cursor": str(page.cursor)}
    return {"next_cursor": None}
