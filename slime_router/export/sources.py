"""Where an export's rows come from: a live router, or a data folder."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import msgspec
from anyio.from_thread import start_blocking_portal
from msgspec import Raw, Struct

from radix.spelling import Vocabulary
from radix.versions import SavedVersions
from slime_router.config import key_header
from slime_router.errors import RouterError
from slime_router.export.cursors import parse_cursor, parse_group_cursor
from slime_router.export.filters import Filter
from slime_router.export.groups import Grouping, page_of_groups
from slime_router.export.pages import Planner, encoded_rows
from slime_router.ledger.database import Database
from slime_router.ledger.folder import MOVING, stores
from slime_router.ledger.reader import CurrentVersions, Found, Query, answer
from slime_router.ledger.records import SavedModel
from slime_router.pacing import Pacer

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


# Takes a cursor, and whether it is a trainer's.
Source = Callable[[str | None, bool], Page]


@contextmanager
def from_router(url: str, key: str | None, wanted: Filter, grouping: Grouping | None = None) -> Iterator[Source]:
    def read(cursor: str | None, finished: bool) -> Page:
        query: dict[str, Any] = wanted.as_query() | {"limit": PAGE_ROWS, "cursor": cursor or ""}
        query |= grouping._asdict() if grouping else {"finished": finished}
        path = "groups" if grouping else "trajectories"
        try:
            response = http.get(f"{url}/{path}", params=query)
            if response.is_error:
                raise RouterError(f"{url} answered {response.status_code}: {response.text[:300]}")
            reply = msgspec.json.decode(response.content, type=_Reply)
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise RouterError(f"cannot read trajectories from {url}: {error}") from None
        rows = reply.trajectories + [row for group in reply.groups for row in group.trajectories]
        return Page(rows, reply.next_cursor, reply.more, reply.skipped)

    with httpx.Client(headers=key_header(key), timeout=600, trust_env=False) as http:
        yield read


class Folder:
    """A data folder's files, open for reading, and asked as shards would be."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.databases = [stack.enter_context(closing(Database(path, write=False))) for path in stores(folder)]
        if self.databases[0].get("shards", int) == MOVING:
            raise RouterError(f"{folder} is being moved to another shard count: start the router on it to finish that")
        model = self.databases[0].get("model", SavedModel)
        self.vocabulary = model.vocabulary() if model else Vocabulary()

    async def ask(self, query: Query) -> list[Found]:
        answers = [answer(database, query) for database in self.databases]
        for shard, found in enumerate(answers):
            found.shard = shard
            if isinstance(query, CurrentVersions):
                found.versions = self.databases[shard].get("versions", SavedVersions)
        return answers


@contextmanager
def from_folder(path: Path, wanted: Filter, grouping: Grouping | None = None) -> Iterator[Source]:
    def read(text: str | None, finished: bool) -> Page:
        if grouping:
            page = portal.call(page_of_groups, planner, grouping, parse_group_cursor(text, grouping.size), PAGE_ROWS)
        else:
            page = portal.call(planner.page, parse_cursor(text, finished), PAGE_ROWS)
        parts = [page.planned, *(group.members for group in page.groups)]
        rows = (Raw(row) for planned in parts for row in encoded_rows(planned))
        return Page(rows, str(page.cursor), page.more, page.end()["skipped"])

    # Its loop has a thread of its own, since the caller's thread may be running one, as a notebook's is.
    with ExitStack() as stack, start_blocking_portal() as portal:
        folder = Folder(path, stack)
        planner = Planner(folder.ask, wanted, folder.vocabulary, Pacer())
        yield read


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
            page = self._source(self.cursor, self._finished)
            for row in page.rows:
                yield row
                self.count += 1
                self._advance(1)
            self.cursor = page.next_cursor
            self.skipped.update(page.skipped)
            if not page.more or page.next_cursor is None:
                return
