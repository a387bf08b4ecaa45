"""One shard's summaries, in SQLite, to be sorted, filtered and added up. Every call blocks.

It is a cache, apart from the sums of the rollouts that the store has dropped.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing, suppress
from functools import reduce
from pathlib import Path

import msgspec

from slime_router.core.sampling import Json
from slime_router.core.sqlite import AMONG, SqliteFile, StoreError, listed
from slime_router.viewer.health import GroupSums, Sums, VersionSums, group_sums, version_sums
from slime_router.viewer.search import Position, SearchForm, has_pair
from slime_router.viewer.summary import SEPARATOR, Summary

logger = logging.getLogger(__name__)

MOST_VERSIONS_DROPPED = 10_000
LAYOUT = 6  # A catalog with another is made anew.
# `use` is the id of its group as a trainer gets it, or 0 if it has none. It is null until that is known.
SCHEMA = f"""
DROP TABLE IF EXISTS summaries;
CREATE TABLE IF NOT EXISTS dropped (version TEXT UNIQUE, sums BLOB);
CREATE TABLE summaries (id INTEGER PRIMARY KEY, {", ".join(Summary._fields[1:])}, changed, use);
CREATE INDEX by_version ON summaries (version);
CREATE INDEX by_use ON summaries (use);
CREATE INDEX by_group ON summaries (trim(group_id));
PRAGMA user_version = {LAYOUT};
"""


class Catalog:
    def __init__(self, path: Path | None, *, write: bool) -> None:
        """Unless it may `write` there, it works on a copy in memory."""
        try:
            self._open(path if write else None, None if write else path)
        except StoreError as error:
            logger.warning("the viewer's catalog is kept in memory: %s", error)
            if path and write:
                path.unlink(missing_ok=True)
            self._open(None, None)
        # Sums are kept, and only those that a change has touched are made again.
        self._versions: dict[str, VersionSums] = {}
        self._groups: dict[int, GroupSums] = {}
        self._touched_versions = {version for (version,) in self._file.rows("SELECT DISTINCT version FROM summaries")}
        self._touched_groups = {use for (use,) in self._file.rows("SELECT DISTINCT use FROM summaries WHERE use")}

    def _open(self, path: Path | None, original: Path | None) -> None:
        file = self._file = SqliteFile(path, write=True)
        if original:
            with suppress(StoreError), closing(SqliteFile(original, write=False)) as source, source.explaining_errors():
                source.connection.backup(file.connection)
        if file.value("PRAGMA user_version") != LAYOUT:
            file.script(SCHEMA)
        file.connection.create_function("metadata_has", 2, has_pair, deterministic=True)
        self._changed: dict[int, int] = dict(file.rows("SELECT id, changed FROM summaries"))

    def close(self) -> None:
        self._file.close()

    def outdated(self, changes: Mapping[int, int], count: int) -> list[int] | None:
        """Which of these need a summary, the newest last. `count` is how many rollouts there are in all.

        None if some are gone and these are not all, so that it cannot tell which.
        """
        if len(changes) == count:
            self._remove(self._changed.keys() - changes.keys())
        elif len(self._changed) + sum(rollout not in self._changed for rollout in changes) != count:
            return None
        return sorted(rollout for rollout, changed in changes.items() if self._changed.get(rollout) != changed)

    def add(self, summaries: Iterable[Summary], changes: Mapping[int, int]) -> None:
        rows = {one.id: (*one, changes[one.id], 0 if one.group_id is None else None) for one in summaries}
        self._touch(rows)
        with self._file.transaction():
            self._file.for_rows("REPLACE INTO summaries VALUES {}", list(rows.values()))
        self._touch(rows)
        self._changed.update((rollout, changes[rollout]) for rollout in rows)

    def add_dropped(self, summaries: list[Summary]) -> None:
        ids = [one.id for one in summaries]
        self.add(summaries, dict.fromkeys(ids, 0))
        with self._file.transaction():
            for sums in version_sums(self._file, f"id {AMONG}", [listed(ids)]):
                sums.sums["dropped"] = sums.sums["rollouts"]
                whole = reduce(VersionSums.joined, self._dropped("version = ?", sums.version), sums)
                self._file.rows("REPLACE INTO dropped VALUES (?, ?)", sums.version, msgspec.json.encode(whole))
            kept = "SELECT rowid FROM dropped ORDER BY rowid DESC LIMIT 1 OFFSET ?"
            self._file.rows(f"DELETE FROM dropped WHERE rowid <= ({kept})", MOST_VERSIONS_DROPPED)
            self._remove(ids)

    def _dropped(self, condition: str = "1", *values: object) -> list[VersionSums]:
        rows = self._file.rows(f"SELECT sums FROM dropped WHERE {condition}", *values)
        return [msgspec.json.decode(sums, type=VersionSums) for (sums,) in rows]

    def _remove(self, rollouts: Collection[int]) -> None:
        self._touch(rollouts)
        self._file.rows(f"DELETE FROM summaries WHERE id {AMONG}", listed(rollouts))
        for rollout in rollouts:
            del self._changed[rollout]

    def _touch(self, rollouts: Collection[int]) -> None:
        for version, use in self._file.rows(f"SELECT version, use FROM summaries WHERE id {AMONG}", listed(rollouts)):
            self._touched_versions.add(version)
            self._touched_groups.add(use or 0)

    def ungrouped(self) -> list[int]:
        """The rollouts whose group is not known."""
        return [rollout for (rollout,) in self._file.rows("SELECT id FROM summaries WHERE use IS NULL")]

    def set_groups(self, group_of: Mapping[int, int]) -> None:
        sql = "UPDATE summaries SET use = column2 FROM (VALUES {}) WHERE id = column1"
        with self._file.transaction():
            self._file.for_rows(sql, list(group_of.items()))
        self._touched_groups.update(group_of.values())

    def listed(
        self, search: SearchForm, after: Position | None, limit: int, name: str = ""
    ) -> list[tuple[Position, Json]]:
        """With `name`, only those whose session, group or id is just that."""
        conditions, values = search.conditions()
        if after:
            conditions, values = f"{conditions} AND ({search.key}, id) < (?, ?)", [*values, *after]
        if name:
            conditions, values = f"{conditions} AND ? IN (session, group_id, printf('%x', id))", [*values, name]
        best = f"SELECT id, {search.key} AS key FROM summaries WHERE {conditions} ORDER BY key DESC, id DESC LIMIT ?"
        sql = f"SELECT key, summaries.* FROM ({best}) JOIN summaries USING (id) ORDER BY key DESC, id DESC"
        rows = self._file.rows(sql, *values, limit)
        return [((key, row[0]), _described(Summary._make(row[:-2])) | {"key": key}) for key, *row in rows]

    def count(self, search: SearchForm) -> int:
        conditions, values = search.conditions()
        if not values:
            return len(self._changed)
        return int(self._file.value(f"SELECT count(*) FROM summaries WHERE {conditions}", *values))

    def versions(self) -> list[VersionSums]:
        for version in self._touched_versions:
            self._versions.pop(version, None)
        touched = version_sums(self._file, f"version {AMONG}", [listed(self._touched_versions)])
        self._versions |= {sums.version: sums for sums in touched}
        self._touched_versions.clear()
        return list(self._versions.values())

    def sums(self, search: SearchForm) -> Sums:
        conditions, values = search.conditions()
        if values:
            ids = [listed(one for (one,) in self._file.rows(f"SELECT id FROM summaries WHERE {conditions}", *values))]
            return Sums(version_sums(self._file, f"id {AMONG}", ids), group_sums(self._file, f"id {AMONG}", ids))
        for group in self._touched_groups:
            self._groups.pop(group, None)
        touched = group_sums(self._file, f"use {AMONG}", [listed(self._touched_groups - {0})])
        self._groups |= {sums.id: sums for sums in touched}
        self._touched_groups.clear()
        return Sums(self.versions() + self._dropped(), list(self._groups.values()))


def _described(summary: Summary) -> Json:
    names = {
        name: getattr(summary, name).split(SEPARATOR)[1:-1] for name in ("statuses", "flags", "models", "versions")
    }
    return summary._asdict() | names | {"id": f"{summary.id:x}", "metadata": None, "replies": None}
