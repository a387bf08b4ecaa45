"""The queries on a store's rollouts and records. `schema` has the tables."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from radix.fingerprints import PrefixHash
from radix.turn import PromptText
from slime_router.core.sqlite import AMONG, SqliteFile, StoreError, listed
from slime_router.core.versions import ToldLate, with_doubts
from slime_router.rollouts.model import GroupId, Rollout, name_of
from slime_router.rollouts.records import DeliveryRecord, ReplacementRecord, TurnRecord, apply
from slime_router.rollouts.store import migrations, schema
from slime_router.rollouts.store.encoding import (
    Columns,
    EncodedRecord,
    RetentionClass,
    SharedPart,
    decode_record,
    digest_of,
)
from slime_router.rollouts.store.images import Images
from slime_router.rollouts.store.log import Entry, Log
from slime_router.rollouts.store.responses import StoredResponses

WAL_BYTES = 2**24

T = TypeVar("T")


class Listed(NamedTuple):
    id: int
    session: str | None
    stage: str
    size: int
    order: int  # The value that the list is sorted by.


class OpenSession(NamedTuple):
    rollout: int
    session: str
    group_id: GroupId
    changed: int
    suspended: int


class Backlogged(NamedTuple):
    open_episodes: int  # Only those that a trainer opened, since no other need ever end.
    oldest_episode: int | None


class _Doubts(Struct):
    """The part of `SavedVersions` that turns are read with."""

    told_late: ToldLate = {}


class StoredRollout(NamedTuple):
    rollout: Rollout
    prompt_texts: dict[int, PromptText | None]


def store_path(folder: Path, shard: int) -> Path:
    if shard == 0:
        return folder / "rollouts.db"
    return folder / f"rollouts-{shard}.db"


def shard_in(path: Path) -> int:
    return int(path.stem.partition("-")[2] or 0)


class Database:
    def __init__(self, path: Path, *, write: bool, wal_bytes: int = WAL_BYTES) -> None:
        self.path = path
        self.shard = shard_in(path)
        self.file = SqliteFile(path, write=write)
        self.log = Log(self.file)
        self.responses = StoredResponses(self.file)
        self.images = Images(self.file)
        self.transaction = self.file.transaction
        try:
            self._open(write, wal_bytes)
        except BaseException:
            self.close()
            raise

    def _open(self, write: bool, wal_bytes: int) -> None:
        file = self.file
        if write and not file.value("SELECT count(*) FROM sqlite_master"):
            file.script(f"PRAGMA page_size = {schema.PAGE_BYTES}; BEGIN; {'; '.join(schema.STATEMENTS)}; COMMIT")
        if file.value("PRAGMA application_id") != schema.APPLICATION_ID:
            raise StoreError(f"{self.path} is not a slime-router store")
        version = file.value("PRAGMA user_version")
        if version > schema.FORMAT_VERSION:
            advice = f"upgrade slime-router, which reads {schema.FORMAT_VERSION}"
            raise StoreError(f"{self.path} has format version {version}; {advice}")
        self._page_bytes = int(file.value("PRAGMA page_size"))
        if version < schema.FORMAT_VERSION:
            self._migrate(version, write)
        if write:
            file.use_write_ahead_log()
            file.script(
                "PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;"
                f"PRAGMA wal_autocheckpoint = {max(wal_bytes // self._page_bytes, 1)};"
                f"PRAGMA journal_size_limit = {2 * wal_bytes}"
            )

    def _migrate(self, version: int, write: bool) -> None:
        """Migrate in one transaction, so that an interrupted migration leaves the file as it was."""
        with self.transaction():
            migrations.upgrade(self.file, version, write=write)
            if version == 1:
                self.log.add(self._finishes_in_records())
            if write and version < 3:  # Most columns came with format 3.
                stale = "stage = 'open' AND session IS NOT NULL" if version == 2 else "1"
                for rollout in filter(None, map(self.rollout, self._ids(f"SELECT id FROM rollouts WHERE {stale}"))):
                    self._set_columns(rollout.id, Columns.of(rollout))
            if write and self.shard:
                migrations.drop_old_groups(self.file)

    def _finishes_in_records(self) -> Iterator[Entry]:
        for rollout in map(self.rollout, self._ids("SELECT id FROM rollouts WHERE finished IS NOT NULL")):
            if rollout and rollout.finished:
                labels = rollout.labels
                yield Entry(rollout.finished, rollout.id, "changed", name_of(labels.group_id), labels.train)

    def close(self) -> None:
        self.file.close()

    def append(self, records: Sequence[EncodedRecord]) -> None:
        self.file.for_rows(
            "INSERT INTO rollouts (id, session, changed) VALUES {} ON CONFLICT (id) DO UPDATE"
            " SET changed = max(changed, excluded.changed), findable = 0",
            [(record.rollout, record.session, record.id) for record in records],
        )
        shared = {record.shared.digest: record.shared for record in records if record.shared}
        self.file.for_rows("INSERT OR IGNORE INTO prompts VALUES {}", list(shared.values()))
        self.file.for_rows(
            "INSERT OR IGNORE INTO records VALUES {}",
            [(one.id, one.rollout, one.crc, one.data, one.shared and one.shared.digest) for one in records],
        )
        for record in records:
            if record.columns:
                self._set_columns(record.rollout, record.columns)
            if record.is_replacement:
                self.file.rows("UPDATE rollouts SET replaced = 1 WHERE id = ?", record.rollout)
            if record.images:
                self.images.add(record.rollout, record.images)
        self.log.add(record.entry for record in records if record.entry)

    def _set_columns(self, rollout: int, columns: Sequence[Any]) -> None:
        names = ", ".join(f"{name} = ?" for name in Columns._fields)
        self.file.rows(f"UPDATE rollouts SET {names} WHERE id = ?", *columns, rollout)

    def delete(self, rollouts: Iterable[int]) -> None:
        unused = "DELETE FROM prompts WHERE digest = ?1 AND NOT EXISTS (SELECT 1 FROM records WHERE prompt = ?1)"
        for rollout in rollouts:
            prompts = self.file.rows("DELETE FROM records WHERE rollout = ? RETURNING prompt", rollout)
            for digest in {digest for (digest,) in prompts if digest}:
                self.file.rows(unused, digest)
            self.file.rows("DELETE FROM landmarks WHERE rollout = ?", rollout)
            self.file.rows("DELETE FROM rollouts WHERE id = ?", rollout)
            self.responses.delete(rollout)
            self.images.delete(rollout)

    def drop(self, entries: Sequence[Entry]) -> None:
        """Delete the rollouts of some `dropped` entries, and log that for those that the feed knows of."""
        sql = f"SELECT id FROM rollouts WHERE (finished OR group_id IS NOT NULL) AND id {AMONG}"
        ids = [entry.rollout for entry in entries]
        known = set(self._ids(sql, listed(ids)))
        self.log.add(entry for entry in entries if entry.rollout in known)
        self.delete(ids)

    def copy_from(self, source: "Database", rollout: int) -> None:
        self.append(list(source.records(rollout)))
        sql = f"SELECT replaced, {', '.join(Columns._fields)} FROM rollouts WHERE id = ?"
        [(replaced, *columns)] = source.file.rows(sql, rollout)
        self._set_columns(rollout, columns)
        self.file.rows("UPDATE rollouts SET replaced = ? WHERE id = ?", replaced, rollout)
        self.responses.copy_from(source.responses, rollout)
        self.images.copy_from(source.images, rollout)

    def get(self, key: str, kind: type[T]) -> T | None:
        data = self.file.value("SELECT value FROM meta WHERE key = ?", key)
        if data is None:
            return None
        with self.file.explaining_errors():
            return msgspec.msgpack.decode(data, type=kind)

    def put(self, key: str, value: Any) -> None:
        self.file.rows("REPLACE INTO meta VALUES (?, ?)", key, msgspec.msgpack.encode(value))

    def last_id(self) -> int:
        return max(int(self.file.value("SELECT coalesce(max(id), 0) FROM records")), self.log.last_stamp())

    def count(self, condition: str = "1") -> int:
        return int(self.file.value(f"SELECT count(*) FROM rollouts WHERE {condition}"))

    def sizes(self) -> tuple[int, int]:
        """The bytes that are in use, and those of freed pages."""
        [(pages, freed)] = self.file.rows("SELECT * FROM pragma_page_count, pragma_freelist_count")
        return self._page_bytes * (pages - freed), self._page_bytes * freed

    def _ids(self, sql: str, *values: Any) -> list[int]:
        return [row[0] for row in self.file.rows(sql, *values)]

    def find_session(self, session: str) -> int | None:
        found: int | None = self.file.value("SELECT max(id) FROM rollouts WHERE session = ? AND NOT replaced", session)
        return found

    def rollouts_of(self, session: str) -> list[int]:
        return self._ids("SELECT id FROM rollouts WHERE session = ? ORDER BY id", session)

    def owners_in(self, session: str) -> dict[int, bytes]:
        """The digests of a session's owner keys, by rollout."""
        return dict(self.file.rows("SELECT id, coalesce(owner, x'') FROM rollouts WHERE session = ?", session))

    def knows_owner(self, digest: bytes) -> bool:
        return bool(self.file.value("SELECT 1 FROM rollouts WHERE owner = ? LIMIT 1", digest))

    def session_of(self, rollout: int) -> str | None:
        session: str | None = self.file.value("SELECT session FROM rollouts WHERE id = ?", rollout)
        return session

    def open_sessions(self, first: int, limit: int) -> list[OpenSession]:
        rows = self.file.rows(
            "SELECT id, session, group_id, changed, suspended FROM rollouts WHERE stage = 'open'"
            " AND session IS NOT NULL AND NOT replaced AND id >= ? ORDER BY id LIMIT ?",
            first,
            limit,
        )
        return list(map(OpenSession._make, rows))

    def deadlines(self) -> list[tuple[int, float]]:
        return self.file.rows("SELECT id, deadline FROM rollouts WHERE deadline IS NOT NULL AND NOT replaced")

    def with_teachers(self) -> list[tuple[int, str]]:
        """The rollouts that may have turns to score."""
        return self.file.rows("SELECT id, teacher FROM rollouts WHERE teacher IS NOT NULL")

    def records(self, rollout: int) -> Iterator[EncodedRecord]:
        """Checked, but not decoded."""
        rows = self.file.each_row(
            "SELECT records.id, rollout, session, crc, records.data, prompt, prompts.data"
            " FROM records JOIN rollouts ON rollout = rollouts.id LEFT JOIN prompts ON digest = prompt"
            " WHERE rollout = ? ORDER BY records.id",
            rollout,
        )
        for stamp, _, session, crc, data, digest, prompt in rows:
            is_sound = isinstance(data, bytes) and zlib.crc32(data) == crc
            if not is_sound or (digest and not (isinstance(prompt, bytes) and digest_of(prompt) == digest)):
                raise self.file.damaged(f"a record of rollout {rollout:x} fails its checksum")
            yield EncodedRecord(stamp, rollout, session, crc, data, SharedPart(digest, prompt) if digest else None)

    def load(self, rollout_id: int, *, with_experts: bool = True) -> StoredRollout | None:
        """Routed experts are a hundred times the size of the rest, so a reader that does not need them says so."""
        with self.transaction():
            rows = self.file.rows("SELECT session, replaced, stage FROM rollouts WHERE id = ?", rollout_id)
            if not rows:
                return None
            [(session, replaced, stage)] = rows
            stored = StoredRollout(Rollout(rollout_id, session or ""), {})
            try:
                with self.file.explaining_errors():
                    self._replay(stored, with_experts)
            except KeyError:
                raise self.file.damaged(f"rollout {rollout_id:x} lacks a turn") from None
            turns = stored.rollout.turns
            if told_late := (self.get("versions", _Doubts) or _Doubts()).told_late:
                turns |= {key: with_doubts(turn, told_late) for key, turn in turns.items()}
        # Up to format 3 only the row said these two.
        if replaced:
            apply(stored.rollout, ReplacementRecord(), 0)
        if stage == RetentionClass.DELIVERED:
            apply(stored.rollout, DeliveryRecord(), 0)
        return stored

    def _replay(self, stored: StoredRollout, with_experts: bool) -> None:
        for encoded in self.records(stored.rollout.id):
            record = decode_record(encoded)
            if isinstance(record, TurnRecord):
                stored.prompt_texts[record.turn.id] = record.prompt_text
                if record.turn.experts and not with_experts:
                    record.turn = replace(record.turn, experts=b"")
            apply(stored.rollout, record, encoded.id)

    def rollout(self, rollout_id: int, *, with_experts: bool = False) -> Rollout | None:
        stored = self.load(rollout_id, with_experts=with_experts)
        return stored.rollout if stored else None

    def stages_between(self, first: int, last: int) -> dict[int, str]:
        return dict(self.file.rows("SELECT id, stage FROM rollouts WHERE id BETWEEN ? AND ?", first, last))

    def ids_at(self, stage: RetentionClass) -> list[int]:
        return self._ids("SELECT id FROM rollouts WHERE stage = ?", stage)

    def ids_from(self, first: int, limit: int) -> list[int]:
        return self._ids("SELECT id FROM rollouts WHERE id >= ? ORDER BY id LIMIT ?", first, limit)

    def changes(self, since: int) -> list[tuple[int, int]]:
        select = "SELECT id, changed FROM rollouts"
        if not since:
            return self.file.rows(select)
        every_stage = ", ".join(repr(stage.value) for stage in RetentionClass)  # Naming them lets SQLite use its index.
        return self.file.rows(f"{select} WHERE stage IN ({every_stage}) AND changed >= ?", since)

    def backlog(self) -> Backlogged:
        opened = "SELECT count(*), min(id) FROM rollouts WHERE stage = 'open' AND opened AND NOT replaced"
        return Backlogged(*self.file.rows(opened)[0])

    def listed(self, condition: str, order: str, limit: int, *, with_images: bool = True) -> list[Listed]:
        size = "(SELECT sum(length(records.data) + coalesce(length(prompts.data), 0)) FROM records"
        size += " LEFT JOIN prompts ON digest = prompt WHERE rollout = rollouts.id)"
        if with_images:
            size += " + (SELECT coalesce(sum(length(data)), 0) FROM image_uses JOIN images USING (digest)"
            size += " WHERE rollout = rollouts.id)"
        sql = f"SELECT id, session, stage, {size}, {order} FROM rollouts WHERE {condition} ORDER BY {order} LIMIT ?"
        return list(map(Listed._make, self.file.rows(sql, limit)))

    def newest(self, size: float) -> list[int]:
        """About `size` bytes of the rollouts that were changed last, the open ones first, in the order to load them."""
        found: list[int] = []
        for stage in (RetentionClass.OPEN, RetentionClass.UNREAD):
            for rollout in self._ids("SELECT id FROM rollouts WHERE stage = ? ORDER BY changed DESC", stage):
                if size <= 0:
                    return found[::-1]
                size -= self.listed(f"id = {rollout}", "id", 1, with_images=False)[0].size or 0
                found.append(rollout)
        return found[::-1]

    def unfindable(self) -> list[int]:
        return self._ids("SELECT id FROM rollouts WHERE NOT findable")

    def set_prefix_hashes(self, rollout: int, hashes: Iterable[PrefixHash]) -> None:
        if not self.file.rows("UPDATE rollouts SET findable = 1 WHERE id = ? AND NOT findable RETURNING id", rollout):
            return
        self.file.rows("DELETE FROM landmarks WHERE rollout = ?", rollout)
        rows = [(fingerprint, rollout, is_end) for fingerprint, is_end in sorted(hashes)]
        self.file.for_rows("REPLACE INTO landmarks VALUES {}", rows)

    def fingerprints_after(self, last: int, limit: int) -> list[int]:
        return self._ids("SELECT fingerprint FROM landmarks WHERE fingerprint > ? ORDER BY 1 LIMIT ?", last, limit)

    def with_prefix_hash(self, fingerprint: int, with_sessions: bool, limit: int) -> list[int]:
        """First those that end there and have no reward, and among them the newest."""
        return self._ids(
            "SELECT id FROM landmarks JOIN rollouts ON id = rollout WHERE fingerprint = ? AND (? OR session IS NULL)"
            " ORDER BY is_end DESC, finished IS NOT NULL, id DESC LIMIT ?",
            fingerprint,
            with_sessions,
            limit,
        )
