"""Where an export's rows come from: a live router, or a data folder."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import httpx
import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal
from msgspec import Raw

from slime_router.client.blocking import Client
from slime_router.client.calls import HttpCall, confirmation, image_call
from slime_router.core.array_pages import read_page, rows_in
from slime_router.core.errors import RouterError
from slime_router.core.pacing import Pacer
from slime_router.core.sampling import Json
from slime_router.rollouts.cursors import ListCursor
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.folder import Folder
from slime_router.rollouts.groups.feed import place_cursor
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.pages.planner import Page, Planner, rows_of
from slime_router.rollouts.pages.taking import GroupOptions, Taker

PAGE_ROWS = 100


class SourcePage(NamedTuple):
    rows: Iterable[Json]  # Their columns are arrays.
    next_cursor: str | None
    more: bool
    skipped: dict[str, int]


class RowSource(Protocol):
    def read(self, cursor: str | None, finished: bool) -> SourcePage:
        """`finished` says that the cursor is a trainer's."""

    def confirm(self, cursor: str) -> None:
        """Everything up to this cursor is safely in a file."""

    def image(self, digest: str) -> bytes: ...


class _RouterSource(NamedTuple):
    client: Client
    wanted: Filter
    options: GroupOptions | None
    reader: str | None  # Without one it only looks.

    def confirm(self, cursor: str) -> None:
        if self.reader and not self.wanted.session_id:
            self._send(confirmation(self.reader, cursor))

    def image(self, digest: str) -> bytes:
        return self._send(image_call(digest))

    def read(self, cursor: str | None, finished: bool) -> SourcePage:
        query: dict[str, Any] = self.wanted.as_query() | {"cursor": cursor or "", "limit": PAGE_ROWS, "arrays": True}
        query |= self.options._asdict() if self.options else {"finished": finished}
        query |= {"reader": self.reader, "ahead": True} if self.reader else {"confirm": False}
        content = self._send(HttpCall("GET", "/groups" if self.options else "/trajectories", None, query=query))
        try:
            page = read_page(content)
        except msgspec.DecodeError:
            raise RouterError(
                f"cannot read trajectories from {self.client.url}: its answer is no page of rows"
            ) from None
        return SourcePage(rows_in(page), page["next_cursor"], page.get("more", True), page["skipped"])

    def _send(self, call: HttpCall) -> bytes:
        try:
            return bytes(self.client.send(call._replace(raw=True)))
        except httpx.HTTPError as error:
            raise RouterError(f"cannot read from {self.client.url}: {error}") from None
        except RouterError as error:
            raise RouterError(f"{self.client.url} answered {error.status}: {error}", error.status) from None


@contextmanager
def from_router(
    url: str, key: str | None, wanted: Filter, options: GroupOptions | None = None, reader: str | None = None
) -> Iterator[RowSource]:
    with Client(url, api_key=key, timeout=600) as client:
        yield _RouterSource(client, wanted, options, reader)


class _FolderSource:
    def __init__(self, folder: Folder, portal: BlockingPortal, wanted: Filter, options: GroupOptions | None) -> None:
        self._portal = portal
        self._options = options
        queries = folder.queries[0]
        self._planner = Planner(queries, folder.feed, wanted, portal.call(queries.vocabulary), Pacer())

    def read(self, cursor: str | None, finished: bool) -> SourcePage:
        page = self._portal.call(self._page, cursor, finished)
        parts = [page.planned, *(group.members for group in page.groups)]
        rows = (_decoded(row) for planned in parts for row in rows_of(planned))
        return SourcePage(rows, str(page.cursor), page.more, page.end()["skipped"])

    async def _page(self, cursor: str | None, finished: bool) -> Page:
        planner, options = self._planner, self._options
        if finished or options:
            size, train = options.size if options else 0, planner.wanted.train is not False
            page = Page(place_cursor(await planner.feed.current(FeedTables.state), cursor, size, train))
            await Taker(page, planner, options, PAGE_ROWS).fill()
        else:
            page = Page(ListCursor.parse(cursor))
            await planner.list_rows(page, PAGE_ROWS)
        return page

    def confirm(self, cursor: str) -> None:
        """Only a router writes to a folder, so nothing counts as delivered."""

    def image(self, digest: str) -> bytes:
        return self._portal.call(self._planner.queries.image, digest)


def _decoded(row: Json) -> Json:
    """The store holds some fields, such as `metadata`, as JSON."""
    return row | {name: msgspec.json.decode(value) for name, value in row.items() if isinstance(value, Raw)}


@contextmanager
def from_folder(path: Path, wanted: Filter, options: GroupOptions | None = None) -> Iterator[RowSource]:
    # Its loop has a thread of its own, since the caller's thread may be running one, as a notebook's is.
    with ExitStack() as stack, start_blocking_portal() as portal:
        yield _FolderSource(Folder(path, stack), portal, wanted, options)


class AllRows:
    """Every row of a source after a cursor. Once they have been read, `cursor` is the one to go on from."""

    def __init__(self, source: RowSource, cursor: str | None, finished: bool, advance: Callable[[int], object]) -> None:
        self.cursor = cursor
        self.count = 0
        self.skipped: Counter[str] = Counter()
        self._source = source
        self._finished = finished
        self._advance = advance

    def __iter__(self) -> Iterator[Json]:
        while True:
            page = self._source.read(self.cursor, self._finished)
            for row in page.rows:
                yield row
                self.count += 1
                self._advance(1)
            self.cursor = page.next_cursor
            self.skipped.update(page.skipped)
            if not page.more or page.next_cursor is None:
                return
