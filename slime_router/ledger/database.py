"""The store's tables, and every query on them."""

import heapq
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from radix.clock import MAX_SHARDS
from radix.turn import Rollout
from slime_router.ledger.records import EncodedRecord, RewardRecord, StoredRollout, decode_record
from slime_router.ledger.sqlite import SqliteFile, StoreError

FORMAT_VERSION = 2
APPLICATION_ID = 0x534C4D52
PAGE_BYTES = 16_384  # Of a new store. A turn is a few KB, and every page is a system call.
WAL_BYTES = 2**24
FINISHED_BY = f"finished % {MAX_SHARDS}"  # The shard that finished a rollout.

SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE rollouts (id INTEGER PRIMARY KEY, session TEXT, finished INTEGER, delivered INTEGER NOT NULL DEFAULT 0);
CREATE UNIQUE INDEX by_session ON rollouts (session) WHERE session IS NOT NULL;
CREATE INDEX by_finish ON rollouts ({FINISHED_BY}, finished) WHERE finished IS NOT NULL;
CREATE INDEX by_delivery ON rollouts (id) WHERE delivered;
CREATE TABLE records (id INTEGER PRIMARY KEY, rollout INTEGER NOT NULL, crc INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX by_rollout ON records (rollout);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

T = TypeVar("T")


class Listed(NamedTuple):
    id: int
    session: str | None
    delivered: bool
    size: int


def store_path(folder: Path, shard: int) -> Path:
    if shard == 0:
        return folder / "rollouts.db"
    return folder / f"rollouts-{shard}.db"


class Database:
    def __init__(self, path: Path, *, write: bool, wal_bytes: int = WAL_BYTES) -> None:
        self.path = path
        self.file = SqliteFile(path, write=write)
        self.transaction = self.file.transaction
        try:
            self._open(write, wal_bytes)
        except StoreError:
            self.close()
            raise

    def _open(self, write: bool, wal_bytes: int) -> None:
        file = self.file
        if write and not file.value("SELECT count(*) FROM sqlite_master"):
            file.script(SCHEMA)
        if file.value("PRAGMA application_id") != APPLICATION_ID:
            raise StoreError(f"{self.path} is not a slime-router store")
        version = file.value("PRAGMA user_version")
        if version > FORMAT_VERSION:
            advice = f"upgrade slime-router, which reads {FORMAT_VERSION}"
            raise StoreError(f"{self.path} has format version {version}; {advice}")
        self._page_bytes = int(file.value("PRAGMA page_size"))
        if write:
            file.script(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;"
                f"PRAGMA wal_autocheckpoint = {wal_bytes // self._page_bytes};"
                f"PRAGMA journal_size_limit = {2 * wal_bytes}"
            )

    def upgrade(self) -> None:
        """Format 1's records are valid in format 2. The number keeps an older release from misreading newer ones."""
        if self.file.value("PRAGMA user_version") < FORMAT_VERSION:
            self.file.rows(f"PRAGMA user_version = {FORMAT_VERSION}")

    def close(self) -> None:
        self.file.close()

    def append(self, records: Sequence[EncodedRecord]) -> None:
        self.file.for_rows(
            "INSERT INTO rollouts (id, session, finished) VALUES {} ON CONFLICT (id) DO UPDATE"
            " SET finished = coalesce(finished, excluded.finished), delivered = 0"
            " WHERE delivered OR (finished IS NULL AND excluded.finished IS NOT NULL)",
            [(record.rollout, record.session, record.finished) for record in records],
        )
        self.file.for_rows(
            "INSERT OR IGNORE INTO records VALUES {}",
            [(record.id, record.rollout, record.crc, record.data) for record in records],
        )

    def delete(self, rollouts: Iterable[int]) -> None:
        for rollout in rollouts:
            self.file.rows("DELETE FROM records WHERE rollout = ?", rollout)
            self.file.rows("DELETE FROM rollouts WHERE id = ?", rollout)

    def mark_delivered(self, rollouts: Sequence[int]) -> None:
        rows = [(rollout,) for rollout in rollouts]
        self.file.for_rows("UPDATE rollouts SET delivered = 1 WHERE id IN (VALUES {})", rows)

    def was_delivered(self, rollout: int) -> bool:
        return bool(self.file.value("SELECT delivered FROM rollouts WHERE id = ?", rollout))

    def get(self, key: str, kind: type[T]) -> T | None:
        data = self.file.value("SELECT value FROM meta WHERE key = ?", key)
        if data is None:
            return None
        with self.file.explaining_errors():
            return msgspec.msgpack.decode(data, type=kind)

    def put(self, key: str, value: Any) -> None:
        self.file.rows("REPLACE INTO meta VALUES (?, ?)", key, msgspec.msgpack.encode(value))

    def last_id(self) -> int:
        return int(self.file.value("SELECT coalesce(max(id), 0) FROM records"))

    def count(self) -> int:
        return int(self.file.value("SELECT count(*) FROM rollouts"))

    def used_bytes(self) -> int:
        pages = self.file.value("PRAGMA page_count") - self.file.value("PRAGMA freelist_count")
        return self._page_bytes * int(pages)

    def find_session(self, session: str) -> int | None:
        found: int | None = self.file.value("SELECT id FROM rollouts WHERE session = ?", session)
        return found

    def records(self, rollout: int) -> list[EncodedRecord]:
        """Checked, but not decoded."""
        rows = self.file.rows(
            "SELECT records.id, rollout, session, finished, crc, data FROM rollouts"
            " JOIN records ON rollout = rollouts.id WHERE rollouts.id = ? ORDER BY records.id",
            rollout,
        )
        records = list(map(EncodedRecord._make, rows))
        for record in records:
            if not isinstance(record.data, bytes) or zlib.crc32(record.data) != record.crc:
                raise self.file.damaged(f"a record of rollout {rollout:x} fails its checksum")
        return records

    def load(self, rollout_id: int) -> StoredRollout | None:
        encoded = self.records(rollout_id)
        if not encoded:
            return None
        with self.file.explaining_errors():
            records = [decode_record(record.data) for record in encoded]
        rollout = Rollout(rollout_id, encoded[0].session or "", {}, {}, encoded[0].finished or 0)
        prompt_texts = {}
        for record in records:
            if isinstance(record, RewardRecord):
                rollout.rewards.pop(record.turn, None)  # So that the latest comes last.
                rollout.rewards[record.turn] = record.reward
                continue
            turn = record.turn
            if turn.parent and turn.parent not in rollout.turns:
                raise self.file.damaged(f"rollout {rollout_id:x} lacks a turn")
            rollout.turns[turn.id] = turn
            prompt_texts[turn.id] = record.prompt_text
        return StoredRollout(rollout, prompt_texts)

    def ids_from(self, first: int, limit: int) -> list[int]:
        return [
            row[0] for row in self.file.rows("SELECT id FROM rollouts WHERE id >= ? ORDER BY id LIMIT ?", first, limit)
        ]

    def ids_back_from(self, last: int, limit: int) -> list[int]:
        sql = "SELECT id FROM rollouts WHERE id <= ? ORDER BY id DESC LIMIT ?"
        return [row[0] for row in self.file.rows(sql, last, limit)]

    def finished_after(self, marks: Mapping[int, int], limit: int) -> list[int]:
        """Rollouts in order of finishing, after the mark of the shard that finished each."""
        sql = f"SELECT finished, id FROM rollouts WHERE {FINISHED_BY} = ? AND finished > ? ORDER BY finished LIMIT ?"
        with self.transaction():
            lists = [self.file.rows(sql, shard, marks.get(shard, 0), limit) for shard in self._finishing_shards()]
        return [rollout for _, rollout in islice(heapq.merge(*lists), limit)]

    def _finishing_shards(self) -> list[int]:
        """One step of the index for each, where `DISTINCT` would read all of it."""
        sql = f"SELECT {FINISHED_BY} FROM rollouts WHERE finished IS NOT NULL AND {FINISHED_BY} > ? ORDER BY 1 LIMIT 1"
        shards = []
        shard = self.file.value(sql, -1)
        while shard is not None:
            shards.append(shard)
            shard = self.file.value(sql, shard)
        return shards

    def oldest(self, limit: int) -> list[Listed]:
        """Delivered ones first."""
        size = "(SELECT sum(length(data)) FROM records WHERE rollout = rollouts.id)"
        found: list[Listed] = []
        for condition in ("delivered", "NOT delivered"):
            sql = f"SELECT id, session, delivered, {size} FROM rollouts WHERE {condition} ORDER BY id LIMIT ?"
            found += map(Listed._make, self.file.rows(sql, limit - len(found)))
        return found

    def newest(self, size: float) -> list[int]:
        """About `size` bytes of rollouts, the unfinished and then the latest, in the order to load them."""
        found = []
        for (rollout,) in self.file.rows("SELECT id FROM rollouts ORDER BY finished IS NOT NULL, id DESC"):
            if size <= 0:
                break
            size -= self.file.value("SELECT total(length(data)) FROM records WHERE rollout = ?", rollout)
            found.append(rollout)
        return found[::-1]
