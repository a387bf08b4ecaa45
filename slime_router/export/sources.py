"""Where an export's rows come from: a live router, or a data folder."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

import httpx
import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal
from msgspec import Raw, Struct

from slime_router.config import key_header
from slime_router.errors import RouterError, message_in
from slime_router.export import pages
from slime_router.export.folder import Folder
from slime_router.export.pages import Planner, Stores, encoded_rows
from slime_router.export.taking import GroupOptions, Taker
from slime_router.pacing import Pacer
from slime_router.rollouts.cursors import ListCursor
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.feed import Next, Stretch, lowest_rewards, place_cursor, stretch_after
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.queries import Found, Query, image

PAGE_ROWS = 100


class Page(NamedTuple):
    rows: Iterable[Raw]
    next_cursor: str | None
    more: bool
    skipped: dict[str, int]


class _Group(Struct):
    trajectories: list[Raw]


class _Reply(Struct):
    next_cursor: str | None
    trajectories: list[Raw] = []
    groups: list[_Group] = []
    more: bool = True
    skipped: dict[str, int] = {}


class Source(Protocol):
    def read(self, cursor: str | None, finished: bool) -> Page:
        """`finished` says that the cursor is a trainer's."""

    def confirm(self, cursor: str) -> None:
        """Everything up to this cursor is safely in a file."""

    def image(self, digest: str) -> bytes: ...


class _Router(NamedTuple):
    http: httpx.Client
    url: str
    wanted: Filter
    options: GroupOptions | None
    reader: str | None  # Without one it only looks.

    def confirm(self, cursor: str) -> None:
        if self.reader and not self.wanted.session_id:
            self._send("POST", f"/readers/{quote(self.reader, safe='')}", json={"cursor": cursor})

    def image(self, digest: str) -> bytes:
        return self._send("GET", f"/images/{digest}")

    def read(self, cursor: str | None, finished: bool) -> Page:
        query: dict[str, Any] = self.wanted.as_query() | {"cursor": cursor or "", "limit": PAGE_ROWS}
        query |= self.options._asdict() if self.options else {"finished": finished}
        query |= {"reader": self.reader, "ahead": True} if self.reader else {"confirm": False}
        content = self._send("GET", "/groups" if self.options else "/trajectories", params=query)
        try:
            reply = msgspec.json.decode(content, type=_Reply)
        except msgspec.DecodeError as error:
            raise RouterError(f"cannot read trajectories from {self.url}: {error}") from None
        rows = reply.trajectories + [row for group in reply.groups for row in group.trajectories]
        return Page(rows, reply.next_cursor, reply.more, reply.skipped)

    def _send(self, method: str, path: str, **request: Any) -> bytes:
        try:
            response = self.http.request(method, self.url + path, **request)
        except httpx.HTTPError as error:
            raise RouterError(f"cannot read from {self.url}: {error}") from None
        if response.is_error:
            status = response.status_code
            raise RouterError(f"{self.url} answered {status}: {message_in(response.content)}", status)
        return response.content


@contextmanager
def from_router(
    url: str, key: str | None, wanted: Filter, options: GroupOptions | None = None, reader: str | None = None
) -> Iterator[Source]:
    with httpx.Client(headers=key_header(key), timeout=600, trust_env=False) as http:
        yield _Router(http, url, wanted, options, reader)


class _FolderSource:
    def __init__(self, folder: Folder, portal: BlockingPortal, wanted: Filter, options: GroupOptions | None) -> None:
        self._folder = folder
        self._portal = portal
        self._options = options
        self._planner = Planner(Stores(self._ask, self._next, self._lowest), wanted, folder.vocabulary, Pacer())

    async def _ask(self, query: Query) -> list[Found]:
        return [self._folder.answer(store, query) for store in self._folder.stores]

    async def _next(self, asked: Next) -> Stretch:
        return self._folder.in_feed(lambda tables: stretch_after(tables, asked))

    async def _lowest(self, rollouts: list[int]) -> dict[int, float]:
        return self._folder.in_feed(lambda tables: lowest_rewards(tables, rollouts))

    def read(self, cursor: str | None, finished: bool) -> Page:
        planner, options = self._planner, self._options
        if finished or options:
            size, train = options.size if options else 0, planner.wanted.train is not False
            page = pages.Page(place_cursor(self._folder.in_feed(FeedTables.state), cursor, size, train))
            self._portal.call(Taker(page, planner, options, PAGE_ROWS).fill)
        else:
            page = pages.Page(ListCursor.parse(cursor))
            self._portal.call(planner.list_rows, page, PAGE_ROWS)
        parts = [page.planned, *(group.members for group in page.groups)]
        rows = (Raw(row) for planned in parts for row in encoded_rows(planned))
        return Page(rows, str(page.cursor), page.more, page.end()["skipped"])

    def confirm(self, cursor: str) -> None:
        """Only a router writes to a folder, so nothing counts as delivered."""

    def image(self, digest: str) -> bytes:
        return self._portal.call(image, self._ask, digest)


@contextmanager
def from_folder(path: Path, wanted: Filter, options: GroupOptions | None = None) -> Iterator[Source]:
    # Its loop has a thread of its own, since the caller's thread may be running one, as a notebook's is.
    with ExitStack() as stack, start_blocking_portal() as portal:
        yield _FolderSource(Folder(path, stack), portal, wanted, options)


class AllRows:
    """Every row of a source after a cursor. Once they have been read, `cursor` is the one to go on from."""

    def __init__(self, source: Source, cursor: str | None, finished: bool, advance: Callable[[int], object]) -> None:
        self.cursor = cursor
        self.count = 0
        self.skipped: Counter[str] = Counter()
        self._source = source
        self._finished = finished
        self._advance = advance

    def __iter__(self) -> Iterator[Raw]:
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
