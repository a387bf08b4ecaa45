"""The SQLite file. Every call blocks, so the router makes them from a thread."""

import heapq
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from radix.clock import MAX_SHARDS
from radix.spelling import Vocabulary
from radix.turn import Reward, Rollout, Turn, Wording
from slime_router.errors import RouterError

FORMAT_VERSION = 2
APPLICATION_ID = 0x534C4D52
PAGE_BYTES = 16_384  # Of a new store. A turn is a few KB, and every page is a system call.
ROWS_PER_STATEMENT = 200

SCHEMA = f"""
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE rollouts (id INTEGER PRIMARY KEY, session TEXT, finished INTEGER, delivered INTEGER NOT NULL DEFAULT 0);
CREATE UNIQUE INDEX by_session ON rollouts (session) WHERE session IS NOT NULL;
CREATE INDEX by_finish ON rollouts (finished % {MAX_SHARDS}, finished) WHERE finished IS NOT NULL;
CREATE INDEX by_delivery ON rollouts (id) WHERE delivered;
CREATE TABLE records (id INTEGER PRIMARY KEY, rollout INTEGER NOT NULL, crc INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX by_rollout ON records (rollout);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

T = TypeVar("T")


class StoreError(RouterError):
    def __init__(self, message: str) -> None:
        super().__init__(message, 507)


class TurnRecord(Struct, tag="turn", gc=False):
    turn: Turn
    wording: Wording | None = None


class RewardRecord(Struct, tag="reward", gc=False):
    turn: int
    reward: Reward


class SavedModel(Struct):
    """Makes a store readable without its model, and ties it to that model's vocabulary."""

    name: str
    pieces: tuple[bytes, ...]
    specials: frozenset[int]
    bos: int | None
    dummy_space: bool

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.pieces, self.specials, self.bos, self.dummy_space)


class Stored(NamedTuple):
    rollout: Rollout
    wordings: dict[int, Wording | None]
    delivered: bool


class Append(NamedTuple):
    """One encoded record, with the state of its rollout."""

    id: int
    rollout: int
    session: str | None
    finished: int | None
    crc: int
    data: bytes


_decode_record = msgspec.msgpack.Decoder(TurnRecord | RewardRecord).decode


def store_path(folder: Path, shard: int) -> Path:
    return folder / (f"rollouts-{shard}.db" if shard else "rollouts.db")


class Database:
    def __init__(self, path: Path, *, write: bool, wal_bytes: int = 2**24) -> None:
        self.path = path
        if not write and not path.is_file():
            raise StoreError(f"there is no store at {path}")
        with self._explained():
            uri = f"{path.resolve().as_uri()}?mode={'rwc' if write else 'ro'}"
            self._sql = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False, timeout=30)
        try:
            with self._explained():
                self._prepare(write, wal_bytes)
        except StoreError:
            self._sql.close()
            raise

    def _prepare(self, write: bool, wal_bytes: int) -> None:
        if write and not self._value("SELECT count(*) FROM sqlite_master"):
            self._sql.executescript(f"PRAGMA page_size = {PAGE_BYTES};" + SCHEMA)
        if self._value("PRAGMA application_id") != APPLICATION_ID:
            raise StoreError(f"{self.path} is not a slime-router store")
        if (version := self._value("PRAGMA user_version")) > FORMAT_VERSION:
            raise StoreError(
                f"{self.path} has format version {version}; upgrade slime-router, which reads {FORMAT_VERSION}"
            )
        self._page_bytes = int(self._value("PRAGMA page_size"))
        if write:
            self._sql.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;"
                f"PRAGMA wal_autocheckpoint = {wal_bytes // self._page_bytes};"
                f"PRAGMA journal_size_limit = {2 * wal_bytes}"
            )

    def upgrade(self) -> None:
        """Format 1's records are valid in format 2. The number keeps an older release from misreading newer ones."""
        if self._value("PRAGMA user_version") < FORMAT_VERSION:
            self._rows(f"PRAGMA user_version = {FORMAT_VERSION}")

    def close(self) -> None:
        self._sql.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            hint = "; is the disk full?" if "disk" in str(error) else ""
            raise StoreError(f"the store {self.path} cannot be used: {error}{hint}") from None
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise StoreError(f"the store {self.path} is damaged: {error}") from None

    def _rows(self, sql: str, *values: Any) -> list[Any]:
        with self._explained():
            return self._sql.execute(sql, values).fetchall()

    def _value(self, sql: str, *values: Any) -> Any:
        rows = self._rows(sql, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._rows("BEGIN")
        try:
            yield
            self._rows("COMMIT")
        finally:
            if self._sql.in_transaction:
                self._sql.rollback()

    def _insert(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
        # Many rows a statement: each statement gives up the GIL, and may wait milliseconds to get it back.
        for first in range(0, len(rows), ROWS_PER_STATEMENT):
            some = rows[first : first + ROWS_PER_STATEMENT]
            slots = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self._rows(statement.format(slots), *chain.from_iterable(some))

    def append(self, records: Sequence[Append]) -> None:
        self._insert(
            "INSERT INTO rollouts (id, session, finished) VALUES {} ON CONFLICT (id) DO UPDATE"
            " SET finished = coalesce(finished, excluded.finished), delivered = 0"
            " WHERE delivered OR (finished IS NULL AND excluded.finished IS NOT NULL)",
            [(record.rollout, record.session, record.finished) for record in records],
        )
        rows = [(record.id, record.rollout, record.crc, record.data) for record in records]
        self._insert("INSERT OR IGNORE INTO records VALUES {}", rows)

    def delete(self, rollouts: Iterable[int]) -> None:
        for rollout in rollouts:
            self._rows("DELETE FROM records WHERE rollout = ?", rollout)
            self._rows("DELETE FROM rollouts WHERE id = ?", rollout)

    def mark_delivered(self, rollouts: Sequence[int]) -> None:
        self._insert("UPDATE rollouts SET delivered = 1 WHERE id IN (VALUES {})", [(rollout,) for rollout in rollouts])

    def get(self, key: str, kind: type[T]) -> T | None:
        data = self._value("SELECT value FROM meta WHERE key = ?", key)
        with self._explained():
            return None if data is None else msgspec.msgpack.decode(data, type=kind)

    def put(self, key: str, value: Any) -> None:
        self._rows("REPLACE INTO meta VALUES (?, ?)", key, msgspec.msgpack.encode(value))

    def last_id(self) -> int:
        return int(self._value("SELECT coalesce(max(id), 0) FROM records"))

    def used_bytes(self) -> int:
        return self._page_bytes * int(self._value("PRAGMA page_count") - self._value("PRAGMA freelist_count"))

    def find_session(self, session: str) -> int | None:
        found: int | None = self._value("SELECT id FROM rollouts WHERE session = ?", session)
        return found

    def raw(self, rollout: int) -> tuple[list[Append], bool]:
        """A rollout's records, checked but not decoded, and whether it was delivered."""
        rows = self._rows(
            "SELECT records.id, session, finished, delivered, crc, data FROM rollouts"
            " JOIN records ON rollout = rollouts.id WHERE rollouts.id = ? ORDER BY records.id",
            rollout,
        )
        if any(not isinstance(data, bytes) or zlib.crc32(data) != crc for *_, crc, data in rows):
            raise StoreError(f"the store {self.path} is damaged: a record of rollout {rollout:x} fails its checksum")
        return [Append(row[0], rollout, row[1], row[2], row[4], row[5]) for row in rows], bool(rows and rows[0][3])

    def load(self, rollout_id: int) -> Stored | None:
        records, delivered = self.raw(rollout_id)
        if not records:
            return None
        rollout = Rollout(rollout_id, records[0].session or "", {}, {}, records[0].finished or 0)
        wordings = {}
        with self._explained():
            decoded = [_decode_record(record.data) for record in records]
        for record in decoded:
            if isinstance(record, RewardRecord):
                rollout.rewards.pop(record.turn, None)
                rollout.rewards[record.turn] = record.reward
            elif record.turn.parent and record.turn.parent not in rollout.turns:
                raise StoreError(f"the store {self.path} is damaged: rollout {rollout_id:x} lacks a turn")
            else:
                rollout.turns[record.turn.id], wordings[record.turn.id] = record.turn, record.wording
        return Stored(rollout, wordings, delivered)

    def count(self) -> int:
        return int(self._value("SELECT count(*) FROM rollouts"))

    def ids_from(self, first: int, limit: int, backwards: bool = False) -> list[int]:
        order = "<= ? ORDER BY id DESC" if backwards else ">= ? ORDER BY id"
        return [row[0] for row in self._rows(f"SELECT id FROM rollouts WHERE id {order} LIMIT ?", first, limit)]

    def finished_after(self, marks: Mapping[int, int], limit: int) -> list[int]:
        """Rollouts in order of finishing, after the mark of the shard that finished each."""
        shard_of = f"finished % {MAX_SHARDS}"
        lists, shard = [], -1
        with self.transaction():
            while (
                shard := self._value(
                    f"SELECT {shard_of} FROM rollouts WHERE finished IS NOT NULL AND {shard_of} > ? ORDER BY 1 LIMIT 1",
                    shard,
                )
            ) is not None:
                sql = (
                    f"SELECT finished, id FROM rollouts WHERE {shard_of} = ? AND finished > ? ORDER BY finished LIMIT ?"
                )
                lists.append(self._rows(sql, shard, marks.get(shard, 0), limit))
        return [rollout for _, rollout in islice(heapq.merge(*lists), limit)]

    def _sized(self, order: str, limit: int) -> list[tuple[int, str | None, int, int]]:
        size = "(SELECT sum(length(data)) FROM records WHERE rollout = rollouts.id)"
        return self._rows(f"SELECT id, session, delivered, {size} FROM rollouts {order} LIMIT ?", limit)

    def oldest(self, limit: int) -> list[tuple[int, str | None, int, int]]:
        """`(id, session, delivered, bytes)`, delivered ones first."""
        found = self._sized("WHERE delivered ORDER BY id", limit)
        return found + self._sized("WHERE NOT delivered ORDER BY id", limit - len(found))

    def newest(self, size: float) -> list[int]:
        """About `size` bytes of rollouts, the unfinished and then the latest, in the order to load them."""
        found = []
        for (rollout,) in self._rows("SELECT id FROM rollouts ORDER BY finished IS NOT NULL, id DESC"):
            if size <= 0:
                break
            size -= self._value("SELECT total(length(data)) FROM records WHERE rollout = ?", rollout)
            found.append(rollout)
        return found[::-1]
