"""The store as the event loop sees it: ordered operations, committed in groups by one thread."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from radix.versions import SavedVersions, Versions
from slime_router.ledger.database import WAL_BYTES, Database, store_path
from slime_router.ledger.folder import lock
from slime_router.ledger.records import EncodedRecord
from slime_router.ledger.sqlite import StoreError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# While changes keep coming, commits are this far apart. Each costs about as much CPU as a turn, whatever it holds.
GATHER_SECONDS = 0.015

Change = EncodedRecord | Callable[[Database], None]


class Store:
    """Each waiting operation belongs to a request in flight, which is what bounds the queue."""

    def __init__(self, folder: Path, shard: int, max_bytes: float) -> None:
        self._lock = lock(folder, shard)
        try:
            wal_bytes = int(min(WAL_BYTES, max_bytes / 16))
            self.database = Database(store_path(folder, shard), write=True, wal_bytes=wal_bytes)
            self.used_bytes = self.database.used_bytes()
            self.versions = Versions(self.database.get("versions", SavedVersions))
        except StoreError:
            self._lock.close()
            raise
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
                self.used_bytes = await self._in_thread(self._commit, [change for change, _ in group])
            except Exception as error:  # Every waiter gets it.
                logger.error("%d change(s) were not stored: %s", len(group), error)
                self._saved_versions = None
                for _, done in group:
                    if not done.cancelled():
                        done.set_exception(error)
            for _, done in group:
                if not done.done():
                    done.set_result(None)
            if self._waiting:
                await asyncio.sleep(GATHER_SECONDS)
        self._flushing = None

    def _commit(self, changes: list[Any]) -> int:
        with self.database.transaction():
            for are_records, run in groupby(changes, lambda change: isinstance(change, EncodedRecord)):
                if are_records:
                    self.database.append(list(run))
                else:
                    for change in run:
                        change(self.database)
            return self.database.used_bytes()

    async def close(self) -> None:
        self.save_versions()
        if self._flushing:
            await self._flushing
        await self._in_thread(self.database.close)
        self._thread.shutdown()
        self._lock.close()
