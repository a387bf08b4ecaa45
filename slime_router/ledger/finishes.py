"""The log of finishes, which trainers' cursors and groups go by.

An entry outlives its rollout, so that a cursor can count what it has lost. Each entry of a group is numbered, so that
the group's count is known from its latest entry alone, even once the oldest have been pruned.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from radix.clock import MAX_SHARDS, origin
from radix.turn import Reward
from slime_router.ledger.sqlite import SqliteFile

ORIGIN = f"stamp % {MAX_SHARDS}"
SCHEMA = (
    "CREATE TABLE {schema}.finishes (stamp INTEGER PRIMARY KEY, rollout INTEGER NOT NULL, group_name TEXT,"
    " train INTEGER NOT NULL, is_first INTEGER NOT NULL, number INTEGER NOT NULL, gone INTEGER)",
    f"CREATE INDEX {{schema}}.finishes_by_origin ON finishes ({ORIGIN}, stamp)",
    "CREATE INDEX {schema}.finishes_by_group ON finishes (group_name, train, stamp) WHERE group_name IS NOT NULL",
    "CREATE INDEX {schema}.finishes_by_rollout ON finishes (rollout)",
    "CREATE INDEX {schema}.finishes_gone ON finishes (gone) WHERE gone IS NOT NULL",
)
COLUMNS = "stamp, rollout, group_name, train, is_first, number"
# The entries of rollouts that are gone may take a twentieth of the room, at about 100 bytes each.
ROOM_PER_GONE = 2000
LEAST_GONE_KEPT = 1000

Marks = Mapping[int, int]  # A cursor: the last stamp that it has passed, for each shard that issued stamps.


class Finish(Struct, array_like=True, gc=False):
    stamp: int
    rollout: int
    group: str | None
    train: bool
    is_first: bool  # False if the rollout had finished before, and only joins this group now.
    number: int = 0  # Among its group's entries in this log, from 1.

    @classmethod
    def of(cls, stamp: int, rollout: int, reward: Reward, *, is_first: bool) -> "Finish":
        return cls(stamp, rollout, None if reward.group_id is None else str(reward.group_id), reward.train, is_first)


def has_passed(marks: Marks, stamp: int) -> bool:
    return stamp <= marks.get(origin(stamp), 0)


def create(file: SqliteFile, schema: str = "main") -> None:
    for statement in SCHEMA:
        file.rows(statement.format(schema=schema))


class Finishes:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    def add(self, entries: Iterable[Finish]) -> None:
        last = "SELECT number FROM finishes WHERE group_name = ?3 AND train = ?4 ORDER BY stamp DESC LIMIT 1"
        sql = f"INSERT OR IGNORE INTO finishes ({COLUMNS}) VALUES (?1, ?2, ?3, ?4, ?5, 1 + coalesce(({last}), 0))"
        for entry in entries:
            self._file.rows(sql, *astuple(entry)[:5])

    def _select(self, condition: str, *values: object) -> list[Finish]:
        rows = self._file.rows(f"SELECT {COLUMNS} FROM finishes WHERE {condition}", *values)
        return msgspec.convert(rows, list[Finish], strict=False)

    def after(self, marks: Marks, limit: int) -> list[Finish]:
        condition = f"{ORIGIN} = ? AND stamp > ? ORDER BY stamp LIMIT ?"
        with self._file.transaction():
            lists = [self._select(condition, shard, marks.get(shard, 0), limit) for shard in self._origins()]
        return list(islice(heapq.merge(*lists, key=lambda entry: entry.stamp), limit))

    def _origins(self) -> list[int]:
        """One step of the index for each, where `DISTINCT` would read all of it."""
        sql = f"SELECT {ORIGIN} FROM finishes WHERE {ORIGIN} > ? ORDER BY 1 LIMIT 1"
        shards = []
        shard = self._file.value(sql, -1)
        while shard is not None:
            shards.append(shard)
            shard = self._file.value(sql, shard)
        return shards

    def latest_passed(self, group: str, train: bool, marks: Marks, count: int) -> list[Finish]:
        """A group's last `count` entries that a cursor has passed, the latest first."""
        condition = "group_name = ? AND train = ? AND stamp <= ? ORDER BY stamp DESC LIMIT ?"
        found: list[Finish] = []
        last = max(marks.values(), default=0)
        while len(found) < count and (entries := self._select(condition, group, train, last, count)):
            found += [entry for entry in entries if has_passed(marks, entry.stamp)]
            last = entries[-1].stamp - 1 if len(entries) == count else 0
        return found[:count]

    def of_rollout(self, rollout: int) -> list[Finish]:
        return self._select("rollout = ?", rollout)

    def of_gone_rollouts(self) -> list[Finish]:
        return self._select("gone IS NOT NULL")

    def mark_gone(self, rollouts: Sequence[int], room: float) -> None:
        """`room` is the bound of the cache or the store, which says how many such entries are kept."""
        last = self._file.value("SELECT coalesce(max(gone), 0) FROM finishes WHERE gone IS NOT NULL")
        for number, rollout in enumerate(rollouts, last + 1):
            self._file.rows("UPDATE finishes SET gone = ? WHERE rollout = ?", number, rollout)
        self._file.rows("DELETE FROM finishes WHERE gone <= ?", last - max(room / ROOM_PER_GONE, LEAST_GONE_KEPT))

    def remove(self, rollouts: Iterable[int]) -> None:
        for rollout in rollouts:
            self._file.rows("DELETE FROM finishes WHERE rollout = ?", rollout)

    def renumber(self) -> None:
        """After entries have been moved between logs."""
        place = "row_number() OVER (PARTITION BY group_name, train ORDER BY stamp)"
        self._file.rows(
            f"UPDATE finishes SET number = place FROM (SELECT stamp AS id, {place} AS place FROM finishes)"
            " WHERE stamp = id"
        )
