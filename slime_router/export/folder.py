"""A data folder, open for reading and asked as a router's shards would be. Every call blocks."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import TypeVar

from radix.clock import stamp_at
from radix.spelling import Vocabulary
from slime_router.errors import RouterError
from slime_router.rollouts.groups.table import FeedState, FeedTables
from slime_router.rollouts.groups.upgrade import take_in_logs
from slime_router.rollouts.queries import NEVER, ForRollouts, Found, Query, answer
from slime_router.rollouts.store.database import Database, store_path
from slime_router.rollouts.store.encoding import SavedModel
from slime_router.rollouts.store.folder import MOVING, ReadOnlyStore, stores
from slime_router.versions import SavedVersions, Versions

T = TypeVar("T")

COMMIT_SECONDS = 30  # A record is in the store this long after its stamp, at the latest.
FEED_SECONDS = 3
COPIED_AT_ONCE = 10_000


class Folder:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.stores = [stack.enter_context(closing(ReadOnlyStore(path))) for path in stores(folder)]
        self._stack = stack
        self._vocabulary: Vocabulary | None = None
        self._versions: dict[int, Versions] = {}  # By shard.
        self._feed: FeedTables | None = None
        self._copied: object = None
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

    def answer(self, store: ReadOnlyStore, query: Query) -> Found:
        database = store.current()
        found = answer(database, query)
        if isinstance(query, ForRollouts) and query.age:
            if found.shard not in self._versions:
                self._versions[found.shard] = Versions(database.get("versions", SavedVersions))
            found.judge_age(query.age, self._versions[found.shard])
        return found

    def in_feed(self, work: Callable[[FeedTables], T], *, as_of_now: bool = False) -> T:
        """Work on a copy of the router's feed, which has taken in the rest of the logs."""
        if self._feed is None:
            scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="slime-router-feed-")))
            self._feed = FeedTables(self._stack.enter_context(closing(Database(store_path(scratch, 0), write=True))))
            as_of_now = True
        if as_of_now:
            self._bring_up_to_date(self._feed.database)
        return work(self._feed)

    def _bring_up_to_date(self, copy: Database) -> None:
        files = [store.current() for store in self.stores]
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
        if state is None or all(state.marks.get(shard, 0) >= stamp for shard, stamp in logged.items()):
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
