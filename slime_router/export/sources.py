"""Where an export's rows come from: a live router, or a data folder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import msgspec
from msgspec import Raw, Struct

from radix.spelling import Vocabulary
from radix.versions import SavedVersions, Versions
from slime_router.config import key_header
from slime_router.errors import RouterError
from slime_router.export import pages
from slime_router.export.rows import Filter, RowMaker
from slime_router.ledger.database import Database
from slime_router.ledger.folder import MOVING, stores
from slime_router.ledger.reader import batch_from
from slime_router.ledger.records import SavedModel

PAGE_ROWS = 100


class Page(Struct):
    trajectories: list[Raw]
    next_cursor: str | None
    more: bool = True


# Takes a cursor, and whether it is a trainer's.
Source = Callable[[str | None, bool], Page]


@contextmanager
def from_router(url: str, key: str | None, wanted: Filter) -> Iterator[Source]:
    def read(cursor: str | None, finished: bool) -> Page:
        query = msgspec.to_builtins(wanted) | {"limit": PAGE_ROWS, "finished": finished, "cursor": cursor or ""}
        try:
            response = http.get(f"{url}/trajectories", params=query)
            if response.is_error:
                raise RouterError(f"{url} answered {response.status_code}: {response.text[:300]}")
            return msgspec.json.decode(response.content, type=Page)
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise RouterError(f"cannot read trajectories from {url}: {error}") from None

    with httpx.Client(headers=key_header(key), timeout=600, trust_env=False) as http:
        yield read


@contextmanager
def from_folder(folder: Path, wanted: Filter) -> Iterator[Source]:
    def read(text: str | None, finished: bool) -> Page:
        cursor = pages.parse_cursor(text, finished)
        parts = [_part(database, maker, cursor) for database, maker in zip(databases, makers, strict=True)]
        page = pages.merge(parts, cursor, PAGE_ROWS)
        return Page(page.rows, str(page.cursor), page.more)

    with ExitStack() as stack:
        databases = [stack.enter_context(closing(Database(path, write=False))) for path in stores(folder)]
        if databases[0].get("shards", int) == MOVING:
            raise RouterError(f"{folder} is being moved to another shard count: start the router on it to finish that")
        model = databases[0].get("model", SavedModel)
        vocabulary = model.vocabulary() if model else Vocabulary()
        makers = [RowMaker(wanted, Versions(one.get("versions", SavedVersions)), vocabulary) for one in databases]
        yield read


def _part(database: Database, maker: RowMaker, cursor: pages.Cursor) -> pages.Part:
    batch = batch_from(database, pages.selection(maker.filter, cursor, PAGE_ROWS))
    part = pages.Part([], more=not batch.is_last)
    for _ in pages.fill(part, batch.rollouts, maker, cursor, PAGE_ROWS):
        pass
    return part


class AllRows:
    """Every row of a source after a cursor. Once they have been read, `cursor` is the one to go on from."""

    def __init__(self, source: Source, cursor: str | None, finished: bool, advance: Callable[[int], object]) -> None:
        self.cursor = cursor
        self.count = 0
        self._source = source
        self._finished = finished
        self._advance = advance

    def __iter__(self) -> Iterator[Raw]:
        while True:
            page = self._source(self.cursor, self._finished)
            yield from page.trajectories
            self.cursor = page.next_cursor
            self.count += len(page.trajectories)
            self._advance(len(page.trajectories))
            if not page.more or page.next_cursor is None:
                return
