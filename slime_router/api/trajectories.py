"""`GET /trajectories` and `GET /groups`."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated

import msgspec
from fastapi import Depends, Query, Request, Response
from msgspec import Struct
from msgspec.structs import replace

from radix.trajectory import TRAINABLE
from slime_router.api.query import refuse_unknown, row_filter
from slime_router.api.routes import Routes
from slime_router.errors import RouterError
from slime_router.export.cursors import parse_cursor, parse_group_cursor
from slime_router.export.filters import Filter
from slime_router.export.groups import Grouping, page_of_groups
from slime_router.export.pages import Page, Planned, Planner, encoded_rows
from slime_router.ledger import reader
from slime_router.services import Services
from slime_router.web.exchange import JSON, Exchange, ExchangeResponse

MAX_LIMIT = 10_000
PIECE_BYTES = 200_000
# A page is a receipt's worth of rollouts, until its next cursor comes back. This many are remembered.
MAX_AWAITED_ROLLOUTS = 100_000

Wanted = Annotated[Filter, Depends(row_filter)]
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]


class Handover(Struct):
    """A reader has sent one cursor, which shows that it has the page before, and is sent the page up to another."""

    reader: str  # Its filter, since two readers can stand at one cursor with different rollouts behind them.
    cursor: str
    next_cursor: str
    fetched: list[int]
    done_with: list[int]


class TrajectoryRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "trajectories")
        self._read = self.shards.operation(self._read_here)
        self._hand_over = self.shards.operation(self._hand_over_here)
        self._awaited: OrderedDict[tuple[str, str], list[int]] = OrderedDict()
        self._awaited_rollouts = 0
        self.router.get("/trajectories")(self.trajectories)
        self.router.get("/groups")(self.groups)

    async def trajectories(
        self,
        request: Request,
        wanted: Wanted,
        finished: Annotated[bool, Query(description="Hand out finished rollouts, whole and once.")] = False,
        limit: Limit = 100,
        cursor: str | None = None,
    ) -> Response:
        """A page of trajectory rows. `metadata.KEY=` filters too."""
        refuse_unknown(request, ("finished", "limit", "cursor"))
        wanted = replace(wanted, session_id=self.exchange(request).session(wanted.session_id) or None)
        page = await self._planner(wanted).page(parse_cursor(cursor, finished), limit)
        return await self._respond(page, wanted, cursor, _trajectories_json(page))

    async def groups(
        self,
        request: Request,
        wanted: Wanted,
        size: Annotated[int, Query(ge=1, le=MAX_LIMIT, description="Rollouts in a group.")] = 8,
        informative: Annotated[bool, Query(description="Skip groups whose rewards are all equal.")] = False,
        normalize: Annotated[bool, Query(description="Divide advantages by the rewards' deviation.")] = True,
        limit: Limit = 100,
        cursor: str | None = None,
    ) -> Response:
        """Complete groups, whole and once, with advantages. `metadata.KEY=` filters too."""
        refuse_unknown(request, ("size", "informative", "normalize", "limit", "cursor"))
        if wanted.session_id:
            raise RouterError("a group has many sessions, so session_id cannot choose one: use group_id")
        wanted = replace(wanted, status=wanted.status or TRAINABLE)
        start = parse_group_cursor(cursor, size)
        page = await page_of_groups(self._planner(wanted), Grouping(size, informative, normalize), start, limit)
        return await self._respond(page, wanted, cursor, _groups_json(page))

    def _planner(self, wanted: Filter) -> Planner:
        return Planner(partial(self.ask, wanted.session_id), wanted, self.ledger.cache.vocabulary, self.pipeline.pacer)

    async def ask(self, session: str | None, query: reader.Query) -> list[reader.Found]:
        answers = await self._read.at_owner_or_everywhere(session, query)
        for found in answers:
            for rollout in found.rollouts:
                rollout.link()
        return answers

    async def _read_here(self, query: reader.Query) -> reader.Found:
        if isinstance(query, reader.CurrentVersions):
            await self.fleet.check(self.fleet.live())  # A trainer may just have updated them behind our back.
            return reader.Found(versions=self.ledger.cache.versions.save(), shard=self.shards.index)
        settled = self.ledger.settled()
        found = await self.ledger.reader.read(query)
        rollouts = [rollout.unlinked() for rollout in found.rollouts]
        return replace(found, rollouts=rollouts, settled=settled, shard=self.shards.index)

    async def _respond(self, page: Page, wanted: Filter, cursor: str | None, parts: Iterator[bytes]) -> Response:
        sent = [*page.planned, *(member for group in page.groups for member in group.members)]
        fetched = [planned.rollout.id for planned in sent]
        handover = Handover(repr(wanted), cursor or "", str(page.cursor), fetched, page.done_with)
        await self._hand_over.where_possible(handover)
        return ExchangeResponse(self.config, partial(self._send, parts))

    async def _hand_over_here(self, handover: Handover) -> None:
        self.ledger.mark_fetched(handover.fetched)
        self.ledger.mark_delivered(self._stop_awaiting((handover.reader, handover.cursor)))
        if not handover.done_with:
            return
        receipt = handover.reader, handover.next_cursor
        self._stop_awaiting(receipt)
        self._awaited[receipt] = handover.done_with
        self._awaited_rollouts += len(handover.done_with)
        while self._awaited_rollouts > MAX_AWAITED_ROLLOUTS:
            self._stop_awaiting(next(iter(self._awaited)))

    def _stop_awaiting(self, receipt: tuple[str, str]) -> list[int]:
        rollouts = self._awaited.pop(receipt, [])
        self._awaited_rollouts -= len(rollouts)
        return rollouts

    async def _send(self, parts: Iterator[bytes], exchange: Exchange) -> None:
        """A row is made only once the client has taken those before it, so a page of any size takes little memory."""
        gone: list[bool] = []
        piece = bytearray()
        await exchange.start(200, [(b"content-type", JSON)])
        with exchange.watching(lambda: gone.append(True)):
            for part in parts:
                for start in range(0, len(part), PIECE_BYTES):
                    piece += memoryview(part)[start : start + PIECE_BYTES]
                    if len(piece) >= PIECE_BYTES:
                        await exchange.write(bytes(piece))
                        await self.pipeline.pacer.step(len(piece))
                        piece.clear()
                if gone:
                    return
        await exchange.write(bytes(piece), more=False)


def _rows_json(planned: Iterable[Planned]) -> Iterator[bytes]:
    yield b'"trajectories":['
    for index, row in enumerate(encoded_rows(planned)):
        if index:
            yield b","
        yield row
    yield b"]"


def _trajectories_json(page: Page) -> Iterator[bytes]:
    yield b"{"
    yield from _rows_json(page.planned)
    yield b"," + msgspec.json.encode(page.end())[1:]


def _groups_json(page: Page) -> Iterator[bytes]:
    yield b'{"groups":['
    for index, group in enumerate(page.groups):
        yield b'%b{"group_id":%b,' % (b"," * bool(index), msgspec.json.encode(group.id))
        yield from _rows_json(group.members)
        yield b"}"
    yield b"]," + msgspec.json.encode(page.end())[1:]
