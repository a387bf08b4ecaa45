"""A data folder, open for reading. Pages and the viewer ask it what they would ask a running router."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import TypeVar

from radix.clock import stamp_at
from radix.spelling import Vocabulary
from slime_router.core.errors import RouterError
from slime_router.core.versions import Age, SavedVersions, Versions
from slime_router.rollouts.groups.feed import FeedQueries
from slime_router.rollouts.groups.table import FeedState, FeedTables
from slime_router.rollouts.groups.upgrade import take_in_logs
from slime_router.rollouts.queries import NEVER, Queries
from slime_router.rollouts.store.database import Database, store_path
from slime_router.rollouts.store.encoding import SavedModel
from slime_router.rollouts.store.folder import MOVING, stores
from slime_router.rollouts.store.reader import StoreReader
from slime_router.shards.operations import on_first
from slime_router.shards.peers import Shards

T = TypeVar("T")

COMMIT_SECONDS = 30  # A record is in the store this long after its stamp, at the latest.
FEED_SECONDS = 3
COPIED_AT_ONCE = 10_000


class Folder:
    def __init__(self, path: Path, stack: ExitStack, *, follows_router: bool = False) -> None:
        """Unless it `follows_router`, its feed stays as it was at the first question."""
        thread = ThreadPoolExecutor(1, "folder")
        readers = [stack.enter_context(closing(StoreReader(file, thread))) for file in stores(path)]
        if readers[0].current().get("shards", int) == MOVING:
            raise RouterError(f"{path} is being moved to another shard count: start the router on it to finish that")
        all_shards = Shards.in_one_process(len(readers))
        self.queries = [FolderQueries(shards, reader) for shards, reader in zip(all_shards, readers, strict=True)]
        self.feed = FeedCopy(all_shards[0], readers, stack, follows_router)


class FolderQueries(Queries):
    _vocabulary: Vocabulary | None = None

    @on_first
    async def vocabulary(self) -> Vocabulary:
        """A router that is writing the folder may not have met its model yet."""
        if self._vocabulary is None:
            model = await self.reader.run(lambda database: database.get("model", SavedModel))
            self._vocabulary = await asyncio.to_thread(model.vocabulary) if model else None
        return self._vocabulary or Vocabulary()

    async def versions(self, age: Age | None = None) -> Versions:
        return Versions(await self.reader.run(lambda database: database.get("versions", SavedVersions)))


class FeedCopy(FeedQueries):
    """A scratch copy of the router's feed, which has taken in the rest of the logs."""

    def __init__(self, shards: Shards, readers: list[StoreReader], stack: ExitStack, follows_router: bool) -> None:
        super().__init__(shards)
        self._readers = readers
        self._follows_router = follows_router
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slime-router-feed-")))
        self._copy = stack.enter_context(closing(Database(store_path(scratch, 0), write=True)))
        self._copied: object = None

    async def current(self, work: Callable[[FeedTables], T]) -> T:
        def on_copy(_: Database) -> T:
            if self._follows_router or self._copied is None:
                self._bring_up_to_date(self._copy)
            return work(FeedTables(self._copy))

        return await self._readers[0].run(on_copy)

    def _bring_up_to_date(self, copy: Database) -> None:
        files = [reader.current() for reader in self._readers]
        # A shard that runs may be about to commit an entry that comes before another shard's last.
        has_running_shards = len(files) > 1 and not all(file.file.is_snapshot for file in files)
        if has_running_shards:
            _wait_for_feed(files)
        with ExitStack() as snapshots:
            last_stamps = []
            for file in reversed(files):  # The feed last, so that it has all that any log has let go of.
                snapshots.enter_context(file.transaction())
                last_stamps.append(file.log.last_stamp())
            first = files[0]
            stored = first.get("feed", FeedState), first.get("readers", list)
            if stored != self._copied:
                _copy_feed(first, copy, *stored)
                self._copied = stored
            settled = max(min(last_stamps), stamp_at(time.time() - COMMIT_SECONDS))
            take_in_logs(copy, files, settled if has_running_shards else NEVER)


def _wait_for_feed(files: list[Database]) -> None:
    """Until the router has taken in what its shards have logged so far, if it does so soon."""
    logged, deadline = {file.shard: file.log.last_stamp() for file in files}, time.monotonic() + FEED_SECONDS
    while time.monotonic() < deadline:
        state = files[0].get("feed", FeedState)
        if state is None or all(state.offsets.get(shard, 0) >= stamp for shard, stamp in logged.items()):
            return
        time.sleep(0.05)


def _copy_feed(source: Database, copy: Database, state: FeedState | None, readers: list[object] | None) -> None:
    with copy.transaction():
        for table in ("meta", "groups", "members"):
            copy.file.rows(f"DELETE FROM {table}")
        if state is None:  # It has an older format.
            return
        copy.put("feed", state)
        copy.put("readers", readers or [])
        for table in ("groups", "members"):
            rows = source.file.each_row(f"SELECT * FROM {table}")
            while some := list(islice(rows, COPIED_AT_ONCE)):
                copy.file.for_rows(f"INSERT INTO {table} VALUES {{}}", some)
