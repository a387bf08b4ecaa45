"""The queries on a store's rollouts and records. `schema` has the tables."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from radix.fingerprints import Landmark
from radix.turn import Rollout
from slime_router.ledger import schema
from slime_router.ledger.finishes import Finish, Finishes
from slime_router.ledger.records import EncodedPrompt, EncodedRecord, StoredRollout, decode_record, digest_of
from slime_router.ledger.sqlite import SqliteFile, StoreError

WAL_BYTES = 2**24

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
        self.finishes = Finishes(self.file)
        self.transaction = self.file.transaction
        try:
            self._open(write, wal_bytes)
        except BaseException:
            self.close()
            raise

    def _open(self, write: bool, wal_bytes: int) -> None:
        file = self.file
        if write and not file.value("SELECT count(*) FROM sqlite_master"):
            file.script(schema.FORMAT_1)
        if file.value("PRAGMA application_id") != schema.APPLICATION_ID:
            raise StoreError(f"{self.path} is not a slime-router store")
        version = file.value("PRAGMA user_version")
        if version > schema.FORMAT_VERSION:
            advice = f"upgrade slime-router, which reads {schema.FORMAT_VERSION}"
            raise StoreError(f"{self.path} has format version {version}; {advice}")
        self._page_bytes = int(file.value("PRAGMA page_size"))
        if not schema.is_current(file):
            schema.migrate(file, self._finishes_in_records(), write=write)
        if write:
            file.script(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = OFF;"
                f"PRAGMA wal_autocheckpoint = {max(wal_bytes // self._page_bytes, 1)};"
                f"PRAGMA journal_size_limit = {2 * wal_bytes}"
            )

    def _finishes_in_records(self) -> Iterator[Finish]:
        for (rollout_id,) in self.file.rows("SELECT id FROM rollouts WHERE finished IS NOT NULL ORDER BY finished"):
            stored = self.load(rollout_id)
            if stored and stored.rollout.rewards:
                *_, reward = stored.rollout.rewards.values()
                yield Finish.of(stored.rollout.finished, rollout_id, reward, is_first=True)

    def close(self) -> None:
        self.file.close()

    def append(self, records: Sequence[EncodedRecord]) -> None:
        self.file.for_rows(
            "INSERT INTO rollouts (id, session, finished, changed) VALUES {} ON CONFLICT (id) DO UPDATE"
            " SET finished = coalesce(finished, excluded.finished), changed = max(changed, excluded.changed),"
            " delivered = 0, findable = 0",
            [(record.rollout, record.session, record.finished, record.id) for record in records],
        )
        prompts = {record.prompt.digest: record.prompt for record in records if record.prompt}
        self.file.for_rows("INSERT OR IGNORE INTO prompts VALUES {}", list(prompts.values()))
        self.file.for_rows(
            "INSERT OR IGNORE INTO records VALUES {}",
            [(one.id, one.rollout, one.crc, one.data, one.prompt and one.prompt.digest) for one in records],
        )
        self.finishes.add(record.finish for record in records if record.finish)

    def delete(self, rollouts: Iterable[int]) -> None:
        """Their entries in the log of finishes stay."""
        unused = "DELETE FROM prompts WHERE digest = ?1 AND NOT EXISTS (SELECT 1 FROM records WHERE prompt = ?1)"
        for rollout in rollouts:
            prompts = self.file.rows("DELETE FROM records WHERE rollout = ? RETURNING prompt", rollout)
            for digest in {digest for (digest,) in prompts if digest}:
                self.file.rows(unused, digest)
            self.file.rows("DELETE FROM landmarks WHERE rollout = ?", rollout)
            self.file.rows("DELETE FROM rollouts WHERE id = ?", rollout)

    def mark_delivered(self, rollouts: Sequence[int]) -> None:
        sql = "UPDATE rollouts SET delivered = 1 WHERE finished IS NOT NULL AND id IN (VALUES {})"
        self.file.for_rows(sql, [(rollout,) for rollout in rollouts])

    def copy_state(self, source: "Database", rollout: int) -> None:
        """What a rollout's records do not say of it."""
        [state] = source.file.rows("SELECT delivered, replaced FROM rollouts WHERE id = ?", rollout)
        self.file.rows("UPDATE rollouts SET delivered = ?, replaced = ? WHERE id = ?", *state, rollout)
        self.finishes.add(source.finishes.of_rollout(rollout))

    def get(self, key: str, kind: type[T]) -> T | None:
        data = self.file.value("SELECT value FROM meta WHERE key = ?", key)
        if data is None:
            return None
        with self.file.explaining_errors():
            return msgspec.msgpack.decode(data, type=kind)

    def put(self, key: str, value: Any) -> None:
        self.file.rows("REPLACE INTO meta VALUES (?, ?)", key, msgspec.msgpack.encode(value))

    def last_id(self) -> int:
        last_finish = "SELECT coalesce(max(stamp), 0) FROM finishes"
        return int(self.file.value(f"SELECT max(coalesce(max(id), 0), ({last_finish})) FROM records"))

    def count(self, condition: str = "1") -> int:
        return int(self.file.value(f"SELECT count(*) FROM rollouts WHERE {condition}"))

    def sizes(self) -> tuple[int, int]:
        """The bytes that are in use, and those of freed pages."""
        [(pages, freed)] = self.file.rows("SELECT * FROM pragma_page_count, pragma_freelist_count")
        return self._page_bytes * (pages - freed), self._page_bytes * freed

    def _ids(self, sql: str, *values: Any) -> list[int]:
        return [row[0] for row in self.file.rows(sql, *values)]

    def find_session(self, session: str) -> int | None:
        found: int | None = self.file.value("SELECT id FROM rollouts WHERE session = ? AND NOT replaced", session)
        return found

    def rollouts_of(self, session: str) -> list[int]:
        return self._ids("SELECT id FROM rollouts WHERE session = ? ORDER BY id", session)

    def records(self, rollout: int) -> list[EncodedRecord]:
        """Checked, but not decoded."""
        return self._read(rollout)[0]

    def _read(self, rollout: int) -> tuple[list[EncodedRecord], bool, bool]:
        """Its records, and whether it is replaced and delivered, all as of one moment."""
        rows = self.file.rows(
            "SELECT records.id, rollout, session, finished, crc, records.data, prompt, prompts.data, replaced,"
            " delivered FROM rollouts JOIN records ON rollout = rollouts.id LEFT JOIN prompts ON digest = prompt"
            " WHERE rollouts.id = ? ORDER BY records.id",
            rollout,
        )
        records = []
        for *fields, digest, prompt, _, _ in rows:
            record = EncodedRecord(*fields)._replace(prompt=EncodedPrompt(digest, prompt) if digest else None)
            is_sound = isinstance(record.data, bytes) and zlib.crc32(record.data) == record.crc
            if not is_sound or (digest and not (isinstance(prompt, bytes) and digest_of(prompt) == digest)):
                raise self.file.damaged(f"a record of rollout {rollout:x} fails its checksum")
            records.append(record)
        return records, bool(rows and rows[0][-2]), bool(rows and rows[0][-1])

    def load(self, rollout_id: int) -> StoredRollout | None:
        records, replaced, delivered = self._read(rollout_id)
        if not records:
            return None
        rollout = Rollout(rollout_id, records[0].session or "", {}, {}, records[0].finished or 0, replaced=replaced)
        stored = StoredRollout(rollout, {}, delivered)
        try:
            with self.file.explaining_errors():
                for record in records:
                    stored.apply(decode_record(record))
        except KeyError:
            raise self.file.damaged(f"rollout {rollout_id:x} lacks a turn") from None
        return stored

    def rollout(self, rollout_id: int) -> Rollout | None:
        stored = self.load(rollout_id)
        return stored.rollout if stored else None

    def ids_from(self, first: int, limit: int) -> list[int]:
        return self._ids("SELECT id FROM rollouts WHERE id >= ? ORDER BY id LIMIT ?", first, limit)

    def changes(self) -> list[tuple[int, int]]:
        return self.file.rows("SELECT id, 2 * changed + replaced FROM rollouts")

    def listed(self, condition: str, order: str, limit: int) -> list[Listed]:
        size = "(SELECT sum(length(records.data) + coalesce(length(prompts.data), 0)) FROM records"
        size += " LEFT JOIN prompts ON digest = prompt WHERE rollout = rollouts.id)"
        sql = f"SELECT id, session, delivered, {size} FROM rollouts WHERE {condition} ORDER BY {order} LIMIT ?"
        return list(map(Listed._make, self.file.rows(sql, limit)))

    def newest(self, size: float) -> list[int]:
        """About `size` bytes of the rollouts that were changed last, the open ones first, in the order to load them."""
        found: list[int] = []
        for condition, order in (("finished IS NULL", "changed"), ("finished IS NOT NULL", "id")):
            sql = f"SELECT id FROM rollouts WHERE {condition} ORDER BY {order} DESC"
            for (rollout,) in self.file.rows(sql):
                if size <= 0:
                    return found[::-1]
                size -= self.listed(f"id = {rollout}", "id", 1)[0].size or 0
                found.append(rollout)
        return found[::-1]

    def unfindable(self) -> list[int]:
        return self._ids("SELECT id FROM rollouts WHERE NOT findable")

    def set_landmarks(self, rollout: int, landmarks: Iterable[Landmark]) -> None:
        if not self.file.rows("UPDATE rollouts SET findable = 1 WHERE id = ? AND NOT findable RETURNING id", rollout):
            return
        self.file.rows("DELETE FROM landmarks WHERE rollout = ?", rollout)
        rows = [(fingerprint, rollout, is_end) for fingerprint, is_end in sorted(landmarks)]
        self.file.for_rows("REPLACE INTO landmarks VALUES {}", rows)

    def fingerprints_after(self, last: int, limit: int) -> list[int]:
        return self._ids("SELECT fingerprint FROM landmarks WHERE fingerprint > ? ORDER BY 1 LIMIT ?", last, limit)

    def at_landmark(self, fingerprint: int, with_sessions: bool, limit: int) -> list[int]:
        """First those that end there and have no reward, and among them the newest."""
        return self._ids(
            "SELECT id FROM landmarks JOIN rollouts ON id = rollout WHERE fingerprint = ? AND (? OR session IS NULL)"
            " ORDER BY is_end DESC, finished IS NOT NULL, id DESC LIMIT ?",
            fingerprint,
            with_sessions,
            limit,
        )
