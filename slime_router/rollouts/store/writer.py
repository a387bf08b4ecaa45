"""The store as the event loop sees it: ordered operations, committed in groups by one thread."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard, TypeVar

from slime_router.core.config import LEAST_DISK_MB, MB
from slime_router.core.sqlite import DiskFull, StoreError
from slime_router.core.versions import SavedVersions, Versions
from slime_router.rollouts.store.database import WAL_BYTES, Database, store_path
from slime_router.rollouts.store.disk import Disk, largest_file
from slime_router.rollouts.store.encoding import EncodedRecord
from slime_router.rollouts.store.folder import is_marked, lock

logger = logging.getLogger(__name__)
T = TypeVar("T")

# While changes keep coming, commits are this far apart. Each costs about as much CPU as a turn, whatever it holds.
GATHER_SECONDS = 0.015
FULL_ADVICE = "read finished rollouts with a cursor, delete sessions, or free some space"
STALLED_SECONDS = 5

# Unless it is given a bound, a folder takes no more than this share of the room that its disk has for it.
DEFAULT_SHARE_OF_DISK = 0.25
DEFAULT_MOST_BYTES = 100 * 2**30  # For each shard.
DEFAULT_FOLDER_BYTES = 10 * 10**9  # For all shards. The default folder is in a home, which often has a quota.

# Records that are committed together or not at all, or any other work on the file.
Change = list[EncodedRecord] | Callable[[Database], Any]


class Waiting(NamedTuple):
    change: Change
    then: Callable[[Any], object] | None
    done: asyncio.Future[Any]


def default_bound(path: Path, shards: int, *, is_default_folder: bool) -> float:
    """The default size of each shard's store."""
    own = path.stat().st_size if path.exists() else 0
    most = DEFAULT_FOLDER_BYTES / shards if is_default_folder else DEFAULT_MOST_BYTES
    return min(DEFAULT_SHARE_OF_DISK * (shutil.disk_usage(path.parent).free / shards + own), most)


class Store:
    """Each waiting operation belongs to a request in flight, which is what bounds the queue."""

    def __init__(self, folder: Path, shard: int, shards: int, max_bytes: float | None) -> None:
        self._lock = lock(folder, shard)
        self.is_default = is_marked(folder)
        try:
            path = store_path(folder, shard)
            self._bound = max_bytes or default_bound(path, shards, is_default_folder=self.is_default)
            wal_bytes = int(min(WAL_BYTES, self._bound / 16, largest_file() / 16, shutil.disk_usage(folder).total / 32))
            self.disk = Disk(path, reserve=2 * wal_bytes)
            self.database = Database(path, write=True, wal_bytes=wal_bytes)
            self.versions = Versions(self.database.get("versions", SavedVersions))
            self._vocabulary_bytes = 0
            self.measure()
        except StoreError:
            self._lock.close()
            raise
        self._refusing = False  # It has refused a turn, and taken none since.
        self._failure = ""  # Why its last commit failed altogether.
        self._busy_since: dict[object, float] = {}  # The work that was given to its thread, oldest first.
        self._saved_versions: object = None
        self._thread = ThreadPoolExecutor(1, "store")
        self._waiting: list[Waiting] = []
        self._flushing: asyncio.Task[None] | None = None

    @property
    def max_bytes(self) -> float:
        return min(self._bound, max(self.disk.bound - self._vocabulary_bytes, LEAST_DISK_MB * MB))

    @property
    def stalled_seconds(self) -> float:
        """How long the writer's thread has been at one piece of work."""
        now = time.monotonic()
        return now - next(iter(self._busy_since.values()), now)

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
        """Write a change that no reply waits for. `_flush` logs a failure."""
        self.write(change).add_done_callback(lambda done: done.exception())

    async def read(self, query: Callable[[Database], T]) -> T:
        """Sees every deletion that was asked for before."""
        if any(callable(change) for change, _, _ in self._waiting):
            await self.write(lambda database: None)
        return await self._in_thread(query, self.database)

    def save_versions(self) -> None:
        """Queue the fleet's versions, if they have changed."""
        if self.versions.state != self._saved_versions:
            self._saved_versions = self.versions.state
            saved = self.versions.save()
            self.write_behind(lambda database: database.put("versions", saved))

    async def _in_thread(self, work: Callable[..., T], *arguments: Any) -> T:
        done = asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        self._busy_since[done] = time.monotonic()
        try:
            return await done
        finally:
            del self._busy_since[done]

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
            results = self._commit(changes)
            self._failure = ""
            return results
        except StoreError as error:
            self._failure = str(error)
            return [error] * len(changes)
        except Exception as error:
            if len(changes) == 1:
                return [error]
        return [result for change in changes for result in self._results_of([change])]

    def _commit(self, changes: list[Change]) -> list[Any]:
        """Without room for its turns, the rest is still committed: rewards and deletions are what makes room."""
        needed = sum(map(_bytes_in, filter(_has_turn, changes)))
        try:
            if needed > self.disk.room:
                self.measure()
            if needed <= self.disk.room:
                try:
                    results = self._make(changes)
                    self._refusing &= not needed
                    return results
                except DiskFull:
                    self.disk.note_refusal()
            self._refusing = True
            self.disk.release()
            with suppress(DiskFull):
                self.database.file.rows("PRAGMA wal_checkpoint")  # So that the log's room can be used again.
            others = iter(self._make([change for change in changes if not _has_turn(change)]))
            no_room = DiskFull(f"the disk of the store {self.database.path} is full: {FULL_ADVICE}")
            return [no_room if _has_turn(change) else next(others) for change in changes]
        finally:
            self.measure()

    def _make(self, changes: list[Any]) -> list[Any]:
        results: list[Any] = []
        with self.database.transaction():
            for is_other_work, run in groupby(changes, callable):
                if is_other_work:
                    results += [change(self.database) for change in run]
                    continue
                lists = list(run)
                self.database.append([record for records in lists for record in records])
                results += [None] * len(lists)
        return results

    def measure(self) -> None:
        """The vocabulary does not count toward the bound, since it can never be dropped."""
        used, freed = self.database.sizes()
        if not self._vocabulary_bytes:
            self._vocabulary_bytes = self.database.file.value("SELECT length(value) FROM meta WHERE key = 'model'") or 0
        self.used_bytes = used - self._vocabulary_bytes
        self.disk.measure(used, freed)

    async def problem(self) -> str:
        """Why no turn can be recorded just now, or nothing."""
        if self.stalled_seconds > STALLED_SECONDS:
            return f"the store has been stuck in one write for {self.stalled_seconds:.0f} s, so no reply can be sent"
        return await self.refusal()

    async def refusal(self) -> str:
        """Why writes fail just now, or nothing."""
        if self._failure or self._refusing:  # It may be over.
            probe = self.write(lambda database: database.put("probed", time.time()))
            probe.add_done_callback(lambda done: done.exception())
            await asyncio.wait([probe], timeout=1)
        if self._failure:
            return f"nothing can be stored: {self._failure}"
        if self._refusing and self.disk.room < self.disk.reserve:
            return f"the store's disk is full, so turns are refused: {FULL_ADVICE}"
        return ""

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


def _has_turn(change: Change) -> TypeGuard[list[EncodedRecord]]:
    return isinstance(change, list) and change[-1].is_turn


def _bytes_in(records: list[EncodedRecord]) -> int:
    """The size of a turn, which is the last of these records."""
    turn = records[-1]
    return len(turn.data) + (len(turn.shared.data) if turn.shared else 0) + sum(map(len, (turn.images or {}).values()))
