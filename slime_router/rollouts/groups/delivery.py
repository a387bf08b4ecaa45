"""The readers of a running router: their positions, their pace, and what they have been given."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from slime_router.core.demand import Demand
from slime_router.core.errors import RouterError
from slime_router.core.sqlite import StoreError
from slime_router.rollouts import default_folder
from slime_router.rollouts.cursors import NOW, Cursor
from slime_router.rollouts.groups.demand import DemandMeter, GroupResult, PageReport
from slime_router.rollouts.groups.feed import DEFAULT_SIZE, Feed, OtherStore, place_cursor, require_own
from slime_router.rollouts.groups.readers import Reader, key_of, passed_by_all, stored_readers, trainer_among
from slime_router.rollouts.groups.table import FeedState, FeedTables
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.database import Database
from slime_router.shards.operations import Sharded, on_first

MAX_READERS = 256


class Delivery(Sharded):
    def __init__(self, rollouts: Rollouts, feed: Feed) -> None:
        """This blocks, so it is for before serving."""
        super().__init__(feed.shards)
        self._rollouts = rollouts
        self._store = rollouts.store
        self._feed = feed
        self._started = self._store.database.get("started", int) or 0
        self.readers = {reader.key: reader for reader in stored_readers(self._store.database)}
        self._meters: dict[str, DemandMeter] = {}

    @on_first
    async def begin(self, given: str | None, size: int, train: bool, name: str | None, confirms: bool) -> Cursor:
        """Where the page begins that a reader asks for with the `given` cursor. Without a `name`, it only looks."""
        if given == NOW:
            await self._feed.catch_up()
        cursor = await self._own(lambda state: place_cursor(state, given, size, train, self._started))
        known = self.readers.get(key_of(name or "", cursor))
        if not given:  # The reader passes over what is unread from before the start, so as to count that.
            read = known.cursor.position if known else await self.horizon()
            cursor = cursor._replace(position=min(read, cursor.position))
        if name is not None:
            is_new = all(reader.name != name for reader in self.readers.values())
            if is_new or (given and (confirms or not known)):
                with suppress(StoreError):  # It is logged, and reading is what makes room.
                    await self._move(name, cursor)
        return cursor

    @on_first
    async def confirm(self, name: str, given: str) -> None:
        def checked(state: FeedState) -> Cursor:
            cursor = Cursor.parse(given)
            require_own(state, cursor)
            return cursor._replace(store_name=state.store_name)

        await self._move(name, await self._own(checked))

    async def _own(self, check: Callable[[FeedState], Cursor]) -> Cursor:
        with suppress(OtherStore):
            return check(await self._feed.read(FeedTables.state))
        await self._feed.catch_up()  # An export of the folder may have got further than the router.
        try:
            return check(await self._feed.read(FeedTables.state))
        except OtherStore as error:
            folder = await asyncio.to_thread(default_folder.find, error.cursor.store_name)
            is_elsewhere = folder not in (None, self._store.database.path.parent)
            raise OtherStore(error.cursor, f"in {folder}" if is_elsewhere else "") from None

    async def _move(self, name: str, cursor: Cursor) -> None:
        """A reader may move back, as when a trainer goes on from a checkpoint."""
        reader = self.readers.get(key_of(name, cursor))
        if reader is None:
            if len(self.readers) >= MAX_READERS:
                raise RouterError(f"there are {MAX_READERS} readers already: DELETE /readers/{{name}} forgets one", 409)
            reader = Reader(name, cursor, cursor.position, time.time())
            self.readers[reader.key] = reader
        elif reader.cursor == cursor:
            return
        reader.cursor, reader.served = cursor, max(reader.served, cursor.position)
        await self._store.write(self._saving({}))

    def _saving(self, results: dict[int, str]) -> Callable[[Database], None]:
        readers = list(self.readers.values())

        def save(database: Database) -> None:
            database.put("readers", readers)
            FeedTables(database).note_results(results)

        return save

    @on_first
    async def forget_reader(self, name: str) -> bool:
        kept = {key: reader for key, reader in self.readers.items() if reader.name != name}
        if len(kept) == len(self.readers):
            return False
        self.readers = kept
        self._meters.pop(name, None)
        await self._store.write(self._saving({}))
        return True

    @on_first
    async def note_page(self, page: PageReport) -> None:
        """Each position counts once, however often it is read."""
        reader, cursor = self.readers.get(key_of(page.reader, page.cursor)), page.cursor
        if reader is None:
            return
        reader.read_at = time.time()
        if reader.lineage != self._rollouts.versions.lineage:
            self._begin_lineage(reader, page.start)
        if cursor.position < reader.served:
            return
        results = [result for result in page.results if result.position > reader.served]
        is_news = (reader.served, reader.choice) != (cursor.position, page.choice)
        reader.served, reader.choice = cursor.position, page.choice
        if page.confirms:
            reader.cursor = cursor
        if cursor.size and cursor.train:
            self._meter(reader.name).note(results, page.wanted)
        if reader is not self.trainer():
            results = []
        for result in results:
            self._count(result)
        if is_news:  # A page need not wait for this, which is only for the viewer and the pace.
            self._store.write_behind(self._saving({result.group: result.cause for result in results}))

    def _begin_lineage(self, reader: Reader, position: int) -> None:
        """A trainer has gone back to a checkpoint, so whatever follows the checkpoint's cursor is new to it again."""
        if reader.lineage and reader is self.trainer():
            self._store.write_behind(lambda database: FeedTables(database).forget_results_after(position))
        if reader.lineage:
            reader.served = position
        reader.lineage, reader.began_at = self._rollouts.versions.lineage, position
        self._store.write_behind(self._saving({}))

    def _count(self, result: GroupResult) -> None:
        stats = self._rollouts.stats
        stats["groups_read"].labels(result.cause).inc()
        stats["group_rollouts"].labels(result.cause).inc(result.rollouts)
        stats["group_tokens"].labels(result.cause).inc(result.sampled)
        stats["identical_groups"].inc(result.is_identical)

    def trainer(self, name: str | None = None) -> Reader | None:
        return trainer_among(self.readers.values(), name)

    def _meter(self, name: str) -> DemandMeter:
        if name not in self._meters:
            self._meters[name] = DemandMeter(self._rollouts.versions)
        return self._meters[name]

    def wanted(self, reader: Reader) -> int:
        """The groups that it is waiting for."""
        return self._meter(reader.name).wanted if reader.cursor.size and reader.cursor.train else 0

    @on_first
    async def latest_groups(self) -> dict[str, list[GroupResult]]:
        """What became of the last groups that each reader of training groups has passed."""
        return {name: list(meter.latest) for name, meter in self._meters.items()}

    @on_first
    async def demand(self, name: str | None) -> Demand:
        """Groups that are taken during this call count twice, which errs towards starting fewer."""
        reader = self.trainer(name)
        position, size = (reader.served, reader.cursor.size) if reader else (self._started, DEFAULT_SIZE)
        ready = await self._feed.current(lambda tables: tables.count_groups_after(position, size, train=True))
        return self._meter(reader.name if reader else "").demand(ready)

    @on_first
    async def listed(self) -> list[dict[str, Any]]:
        await self._feed.catch_up()
        return await self.described()

    async def described(self) -> list[dict[str, Any]]:
        """The reader that is furthest behind comes first."""
        readers = sorted(self.readers.values(), key=lambda reader: reader.cursor.position)
        lags = await self._feed.read(lambda tables: [_lag(tables, reader.cursor) for reader in readers])
        return [
            {
                "name": reader.name,
                "reads": "groups" if reader.cursor.size else "trajectories",
                "train": reader.cursor.train,
                "cursor": str(reader.cursor),
                "lag": lag,
                "wanted": self.wanted(reader),
                "idle": time.time() - reader.read_at,
            }
            for reader, lag in zip(readers, lags, strict=True)
        ]

    @on_first
    async def passed(self, rollouts: list[int]) -> list[int]:
        readers = list(self.readers.values())
        return await self._feed.read(lambda tables: passed_by_all(tables, readers, rollouts))

    @on_first
    async def horizon(self) -> int:
        """Every reader of training rollouts has got this far."""
        return min((reader.cursor.position for reader in self.readers.values() if reader.cursor.train), default=0)

    @on_first
    async def why_undelivered(self) -> str:
        behind = next((reader for reader in await self.described() if reader["train"]), None)
        if behind is None:
            return "no reader has taken: read them with a cursor, or send `delivered: true` with their rewards"
        name, lag = behind["name"], behind["lag"]
        advice = f"have it read on, or forget it with DELETE /readers/{name}"
        if behind["reads"] == "groups":
            advice += "; if it waits for the groups in GET /groups/open, close those"
        return f"the reader {name!r} has not passed, {lag} of them, after {behind['idle']:.0f} s idle: {advice}"


def _lag(tables: FeedTables, cursor: Cursor) -> int:
    return tables.count_rollouts_after(cursor.position, cursor.size, cursor.train)
