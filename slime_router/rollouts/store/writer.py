"""The store as the event loop sees it: ordered operations, committed in groups by one thread."""

import asyncio
import logging
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from slime_router.rollouts.store.database import WAL_BYTES, Database, store_path
from slime_router.rollouts.store.disk import Disk
from slime_router.rollouts.store.encoding import EncodedRecord
from slime_router.rollouts.store.folder import lock
from slime_router.rollouts.store.sqlite import DiskFull, StoreError
from slime_router.versions import SavedVersions, Versions

logger = logging.getLogger(__name__)
T = TypeVar("T")

# While changes keep coming, commits are this far apart. Each costs about as much CPU as a turn, whatever it holds.
GATHER_SECONDS = 0.015
FULL_ADVICE = "fetch finished rollouts with a cursor, delete sessions, or free some space"

# Unless it is given a bound, a folder takes no more than this share of the room that its disk has for it.
DEFAULT_SHARE_OF_DISK = 0.25
DEFAULT_MOST_BYTES = 100 * 2**30

Change = EncodedRecord | Callable[[Database], Any]


class Waiting(NamedTuple):
    change: Change
    then: Callable[[Any], object] | None
    done: asyncio.Future[Any]


def default_bound(path: Path, shards: int) -> float:
    """For each shard's store."""
    own = path.stat().st_size if path.exists() else 0
    return min(DEFAULT_SHARE_OF_DISK * (shutil.disk_usage(path.parent).free / shards + own), DEFAULT_MOST_BYTES)


class Store:
    """Each waiting operation belongs to a request in flight, which is what bounds the queue."""

    def __init__(self, folder: Path, shard: int, shards: int, max_bytes: float | None) -> None:
        self._lock = lock(folder, shard)
        try:
            self.max_bytes = max_bytes or default_bound(store_path(folder, shard), shards)
            wal_bytes = int(min(WAL_BYTES, self.max_bytes / 16, shutil.disk_usage(folder).total / 32))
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
        self._waiting: list[Waiting] = []
        self._flushing: asyncio.Task[None] | None = None

    def write(self, change: Change, then: Callable[[Any], object] | None = None) -> asyncio.Future[Any]:
        """Resolves when the change is on disk, with what it returned. Changes are made in the order of these calls.

        `then` gets that result first, in the same order, and even if nobody waits any more.
        """
        done = asyncio.get_running_loop().create_future()
        self._waiting.append(Waiting(change, then, done))
        if self._flushing is None:
            self._flushing = asyncio.create_task(self._flush())
        return done

    def write_behind(self, change: Change) -> None:
        """For a change that no reply waits for. `_flush` logs a failure."""
        self.write(change).add_done_callback(lambda done: done.exception())

    def write_blocking(self, change: Change) -> None:
        """For when no event loop runs."""
        [result] = self._commit([change])
        if isinstance(result, DiskFull):
            raise result

    async def read(self, query: Callable[[Database], T]) -> T:
        """Sees every deletion that was asked for before."""
        if any(not isinstance(change, EncodedRecord) for change, _, _ in self._waiting):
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
                results = await self._in_thread(self._results_of, [waiting.change for waiting in group])
            except Exception as error:  # Every waiter gets it.
                results = [error] * len(group)
            errors = [result for result in results if isinstance(result, Exception)]
            if errors:
                self._saved_versions = None
                logger.error("%d change(s) were not stored: %s", len(errors), errors[0])
            for waiting, result in zip(group, results, strict=True):
                _resolve(waiting, result)
            if self._waiting:
                await asyncio.sleep(GATHER_SECONDS)
        self._flushing = None

    def _results_of(self, changes: list[Change]) -> list[Any]:
        """An error that is one change's own must not cost the others that were to be committed with it."""
        try:
            return self._commit(changes)
        except StoreError as error:
            return [error] * len(changes)
        except Exception as error:
            if len(changes) == 1:
                return [error]
        return [result for change in changes for result in self._results_of([change])]

    def _commit(self, changes: list[Change]) -> list[Any]:
        """Without room for its turns, the rest is still committed: rewards and deletions are what makes room."""
        turns = [change for change in changes if isinstance(change, EncodedRecord) and change.is_turn]
        needed = sum(len(turn.data) for turn in turns) + sum(len(one.data) for one in {t.prompt for t in turns} if one)
        needed += sum(len(url) for turn in turns for url in (turn.images or {}).values())
        try:
            if needed > self.disk.room:
                self.measure()
            if needed <= self.disk.room:
                with suppress(DiskFull):
                    results = self._make(changes)
                    self._refusing &= not turns
                    return results
            self._refusing = True
            self.disk.release()
            with suppress(DiskFull):
                self.database.file.rows("PRAGMA wal_checkpoint")  # So that the log's room can be used again.
            others = iter(self._make([change for change in changes if not _is_turn(change)]))
            no_room = DiskFull(f"the disk of the store {self.database.path} is full: {FULL_ADVICE}")
            return [no_room if _is_turn(change) else next(others) for change in changes]
        finally:
            self.measure()

    def _make(self, changes: list[Any]) -> list[Any]:
        results: list[Any] = []
        with self.database.transaction():
            for are_records, run in groupby(changes, lambda change: isinstance(change, EncodedRecord)):
                if are_records:
                    records = list(run)
                    self.database.append(records)
                    results += [None] * len(records)
                else:
                    results += [change(self.database) for change in run]
        return results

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


def _resolve(waiting: Waiting, result: Any) -> None:
    if waiting.then and not isinstance(result, Exception):
        try:
            waiting.then(result)
        except Exception as error:  # The other changes of this commit must still be applied.
            logger.exception("a stored change could not be applied")
            result = error
    if waiting.done.cancelled():
        return
    if isinstance(result, Exception):
        waiting.done.set_exception(result)
    else:
        waiting.done.set_result(result)


def _is_turn(change: Change) -> bool:
    return isinstance(change, EncodedRecord) and change.is_turn
