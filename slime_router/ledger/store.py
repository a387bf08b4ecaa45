"""The store as the event loop sees it: ordered operations, committed in groups by one thread."""

import asyncio
import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from radix.versions import SavedVersions, Versions
from slime_router.ledger.database import WAL_BYTES, Database, store_path
from slime_router.ledger.disk import Disk
from slime_router.ledger.folder import lock
from slime_router.ledger.records import EncodedRecord
from slime_router.ledger.sqlite import DiskFull, StoreError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# While changes keep coming, commits are this far apart. Each costs about as much CPU as a turn, whatever it holds.
GATHER_SECONDS = 0.015
FULL_ADVICE = "fetch finished rollouts with a cursor, delete sessions, or free some space"

Change = EncodedRecord | Callable[[Database], None]


class Store:
    """Each waiting operation belongs to a request in flight, which is what bounds the queue."""

    def __init__(self, folder: Path, shard: int, max_bytes: float) -> None:
        self._lock = lock(folder, shard)
        try:
            wal_bytes = int(min(WAL_BYTES, max_bytes / 16, shutil.disk_usage(folder).total / 32))
            self.disk = Disk(store_path(folder, shard), reserve=2 * wal_bytes)
            self.database = Database(store_path(folder, shard), write=True, wal_bytes=wal_bytes)
            self.versions = Versions(self.database.get("versions", SavedVersions))
            self.measure()
        except StoreError:
            self._lock.close()
            raise
        self._refusing = False
        self._saved_versions: object = None
        self._thread = ThreadPoolExecutor(1, "store")
        self._waiting: list[tuple[Change, asyncio.Future[None]]] = []
        self._flushing: asyncio.Task[None] | None = None

    def write(self, change: Change) -> asyncio.Future[None]:
        """Resolves when the change is on disk. Changes apply in the order of these calls."""
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((change, done))
        if self._flushing is None:
            self._flushing = asyncio.create_task(self._flush())
        return done

    def write_behind(self, change: Change) -> None:
        """For a change that no reply waits for. `_flush` logs a failure."""
        self.write(change).add_done_callback(lambda done: done.exception())

    async def read(self, query: Callable[[Database], T]) -> T:
        """Sees every deletion that was asked for before."""
        if any(not isinstance(change, EncodedRecord) for change, _ in self._waiting):
            await self.write(lambda database: None)
        return await self._in_thread(query, self.database)

    def save_versions(self) -> None:
        """Queue the fleet's versions, if they have changed."""
        if self.versions.state != self._saved_versions:
            self._saved_versions = self.versions.state
            saved = self.versions.save()
            self.write_behind(lambda database: database.put("versions", saved))

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def _flush(self) -> None:
        while self._waiting:
            self.save_versions()
            group = self._waiting
            self._waiting = []
            try:
                no_room = await self._in_thread(self._commit, [change for change, _ in group])
                self._fail([done for change, done in group if no_room and _is_turn(change)], no_room)
            except Exception as error:  # Every waiter gets it.
                self._saved_versions = None
                self._fail([done for _, done in group], error)
            for _, done in group:
                if not done.done():
                    done.set_result(None)
            if self._waiting:
                await asyncio.sleep(GATHER_SECONDS)
        self._flushing = None

    def _fail(self, waiters: list[asyncio.Future[None]], error: Any) -> None:
        if waiters:
            logger.error("%d change(s) were not stored: %s", len(waiters), error)
        for done in waiters:
            if not done.cancelled():
                done.set_exception(error)

    def _commit(self, changes: list[Change]) -> DiskFull | None:
        """Without room for its turns, the rest is still committed: rewards and deletions are what makes room."""
        turns = [change for change in changes if isinstance(change, EncodedRecord) and change.is_turn]
        needed = sum(len(turn.data) for turn in turns) + sum(len(one.data) for one in {t.prompt for t in turns} if one)
        try:
            if needed > self.disk.room:
                self.measure()
            if needed <= self.disk.room:
                with suppress(DiskFull):
                    self._apply(changes)
                    self._refusing &= not turns
                    return None
            self._refusing = True
            self.disk.release()
            with suppress(DiskFull):
                self.database.file.rows("PRAGMA wal_checkpoint")  # So that the log's room can be used again.
            self._apply([change for change in changes if not _is_turn(change)])
            return DiskFull(f"the disk of the store {self.database.path} is full: {FULL_ADVICE}")
        finally:
            self.measure()

    def _apply(self, changes: list[Any]) -> None:
        with self.database.transaction():
            for are_records, run in groupby(changes, lambda change: isinstance(change, EncodedRecord)):
                if are_records:
                    self.database.append(list(run))
                else:
                    for change in run:
                        change(self.database)

    def measure(self) -> None:
        self.used_bytes, freed = self.database.sizes()
        self.disk.measure(freed)

    async def is_full(self) -> bool:
        """Whether a turn was refused, and there has been no room to speak of since."""
        if self._refusing:
            await self._in_thread(self.measure)
        return self._refusing and self.disk.room < self.disk.reserve

    async def close(self) -> None:
        self.save_versions()
        if self._flushing:
            await self._flushing
        await self._in_thread(self.abandon)
        self._thread.shutdown()

    def abandon(self) -> None:
        """Close it now, without what is waiting."""
        self.disk.release()
        self.database.close()
        self._lock.close()


def _is_turn(change: Change) -> bool:
    return isinstance(change, EncodedRecord) and change.is_turn
