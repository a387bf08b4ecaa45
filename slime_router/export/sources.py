"""Where an export's rows come from: a live router, or a data folder."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import httpx
import msgspec
from anyio.from_thread import BlockingPortal, start_blocking_portal
from msgspec import Raw, Struct

from radix.spelling import Vocabulary
from slime_router.config import key_header
from slime_router.errors import RouterError, message_in
from slime_router.export import pages
from slime_router.export.cursors import parse_cursor, parse_group_cursor
from slime_router.export.groups import GroupOptions, fill_with_groups
from slime_router.export.pages import Planner, encoded_rows
from slime_router.pacing import Pacer
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.book import GroupBook, Tables
from slime_router.rollouts.groups.table import GroupTable
from slime_router.rollouts.reader import Found, Query, answer, image
from slime_router.rollouts.store import schema
from slime_router.rollouts.store.encoding import SavedModel
from slime_router.rollouts.store.folder import MOVING, ReadOnlyStore, stores
from slime_router.rollouts.store.sqlite import SqliteFile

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

    def read(self, cursor: str | None, finished: bool) -> Page:
        return self._get(cursor, finished, {"limit": PAGE_ROWS, "confirm": False})

    def confirm(self, cursor: str) -> None:
        self._get(cursor, True, {"limit": 1})

    def image(self, digest: str) -> bytes:
        try:
            response = self.http.get(f"{self.url}/images/{digest}")
        except httpx.HTTPError as error:
            raise RouterError(f"cannot read an image from {self.url}: {error}") from None
        if response.is_error:
            raise RouterError(message_in(response.content), response.status_code)
        return response.content

    def _get(self, cursor: str | None, finished: bool, query: dict[str, Any]) -> Page:
        query |= self.wanted.as_query() | {"cursor": cursor or ""}
        query |= self.options._asdict() if self.options else {"finished": finished}
        try:
            response = self.http.get(f"{self.url}/{'groups' if self.options else 'trajectories'}", params=query)
            if response.is_error:
                raise RouterError(f"{self.url} answered {response.status_code}: {response.text[:300]}")
            reply = msgspec.json.decode(response.content, type=_Reply)
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise RouterError(f"cannot read trajectories from {self.url}: {error}") from None
        rows = reply.trajectories + [row for group in reply.groups for row in group.trajectories]
        return Page(rows, reply.next_cursor, reply.more, reply.skipped)


@contextmanager
def from_router(url: str, key: str | None, wanted: Filter, options: GroupOptions | None = None) -> Iterator[Source]:
    with httpx.Client(headers=key_header(key), timeout=600, trust_env=False) as http:
        yield _Router(http, url, wanted, options)


class Folder:
    """A data folder's files, open for reading, and asked as shards would be."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.stores = [stack.enter_context(closing(ReadOnlyStore(path))) for path in stores(folder)]
        self._stack = stack
        self._vocabulary: Vocabulary | None = None
        if self.stores[0].current().get("shards", int) == MOVING:
            raise RouterError(f"{folder} is being moved to another shard count: start the router on it to finish that")
        self.look_for_vocabulary()

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary or Vocabulary()

    def look_for_vocabulary(self) -> None:
        """A router that is writing the folder may not have met its model yet."""
        if self._vocabulary is None:
            model = self.stores[0].current().get("model", SavedModel)
            self._vocabulary = model.vocabulary() if model else None

    async def ask(self, query: Query) -> list[Found]:
        answers = [answer(store.current(), query) for store in self.stores]
        for shard, found in enumerate(answers):
            found.shard = shard
        return answers

    def groups(self, size: int) -> GroupBook:
        """A copy of the router's, brought up to date in memory."""
        copy, first = self._stack.enter_context(closing(SqliteFile(None, write=True))), self.stores[0].current()
        for statement in schema.GROUPS:
            copy.rows(statement)
        if first.format == schema.FORMAT_VERSION:
            with first.transaction():
                GroupTable(copy, size).copy_from(first.file)

        async def run(work: Callable[[SqliteFile], Any]) -> Any:
            return work(copy)

        return GroupBook(Tables(run, run, math.inf), self.ask, cancel=None)


class _FolderSource:
    def __init__(self, folder: Folder, portal: BlockingPortal, wanted: Filter, options: GroupOptions | None) -> None:
        self._portal = portal
        self._planner = Planner(folder.ask, wanted, folder.vocabulary, Pacer())
        self._grouping = (folder.groups(options.size).closed, options) if options else None

    def read(self, cursor: str | None, finished: bool) -> Page:
        if self._grouping:
            ask, options = self._grouping
            page = pages.Page(parse_group_cursor(cursor, options.size))
            self._portal.call(fill_with_groups, page, self._planner, ask, options, PAGE_ROWS)
        else:
            page = self._portal.call(self._planner.fill, pages.Page(parse_cursor(cursor, finished)), PAGE_ROWS)
        parts = [page.planned, *(group.members for group in page.groups)]
        rows = (Raw(row) for planned in parts for row in encoded_rows(planned))
        return Page(rows, str(page.cursor), page.more, page.end()["skipped"])

    def confirm(self, cursor: str) -> None:
        """Only a router writes to a folder, so nothing counts as delivered."""

    def image(self, digest: str) -> bytes:
        return self._portal.call(image, self._planner.ask, digest)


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
