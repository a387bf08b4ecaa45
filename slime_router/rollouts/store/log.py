"""The log of what trainers wait for: rollouts that finish, and rollouts that join or leave groups.

Cursors are places in it, and groups are worked out from it. An entry outlives its rollout, so that a cursor can count
what it has lost.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Literal

import msgspec
from msgspec import Struct

from radix.clock import MAX_SHARDS, origin
from slime_router.rollouts.model import Declaration, GroupId
from slime_router.rollouts.store.sqlite import SqliteFile
from slime_router.versions import Weights

ORIGIN = f"stamp % {MAX_SHARDS}"
COLUMNS = "stamp, rollout, kind, group_name, train, details"
# The entries of rollouts that are gone may take a twentieth of the room, at up to 400 bytes for each rollout.
ROOM_PER_GONE = 8000
LEAST_GONE_KEPT = 1000

Marks = Mapping[int, int]  # A cursor: the last stamp that it has passed, for each shard that issued stamps.
# `changed`: the rollout was opened, or got other labels. `dropped`: it was deleted while it was open.
# `closed`: a trainer closed the groups of this name; such an entry is about no rollout.
Kind = Literal["changed", "finished", "dropped", "closed"]


class Details(Struct, frozen=True, gc=False, omit_defaults=True):
    """What a group needs to know of a rollout. Entries from before format 3 have only the defaults."""

    session: str = ""
    group_id: GroupId = None  # As it was given.
    declared: Declaration | None = None
    opened: bool = False  # By a trainer, with this group.
    replaces: int = 0  # An open rollout of the same session.
    began_under: Weights | None = None
    fleet_version: str | None = None  # At the time of this entry.
    result: Literal["running", "rewarded", "failed"] = "rewarded"


NO_DETAILS = Details()
_decode_details = msgspec.msgpack.Decoder(Details).decode


class Entry(Struct, array_like=True, gc=False):
    stamp: int
    rollout: int
    kind: Kind
    group: str | None = None
    train: bool = True
    details: Details = NO_DETAILS


def has_passed(marks: Marks, stamp: int) -> bool:
    return stamp <= marks.get(origin(stamp), 0)


class Log:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    def add(self, entries: Iterable[Entry]) -> None:
        rows = [
            (one.stamp, one.rollout, one.kind, one.group, one.train, msgspec.msgpack.encode(one.details))
            for one in entries
        ]
        self._file.for_rows(f"INSERT OR IGNORE INTO log ({COLUMNS}) VALUES {{}}", rows)

    def _select(self, condition: str, *values: object) -> list[Entry]:
        rows = self._file.rows(f"SELECT {COLUMNS} FROM log WHERE {condition}", *values)
        with self._file.explaining_errors():
            return [
                Entry(stamp, rollout, kind, group, bool(train), _decode_details(details) if details else NO_DETAILS)
                for stamp, rollout, kind, group, train, details in rows
            ]

    def after(self, marks: Marks, limit: int, kind: Kind | None = None) -> list[Entry]:
        condition = f"{ORIGIN} = ? AND stamp > ? AND kind = coalesce(?, kind) ORDER BY stamp LIMIT ?"
        with self._file.transaction():
            lists = [self._select(condition, shard, marks.get(shard, 0), kind, limit) for shard in self._origins()]
        return list(islice(heapq.merge(*lists, key=lambda entry: entry.stamp), limit))

    def end(self) -> dict[int, int]:
        """The marks of a cursor that has passed every entry."""
        sql = f"SELECT stamp FROM log WHERE {ORIGIN} = ? ORDER BY stamp DESC LIMIT 1"
        with self._file.transaction():
            return {shard: self._file.value(sql, shard) for shard in self._origins()}

    def _origins(self) -> list[int]:
        """One step of the index for each, where `DISTINCT` would read all of it."""
        sql = f"SELECT {ORIGIN} FROM log WHERE {ORIGIN} > ? ORDER BY 1 LIMIT 1"
        shards = []
        shard = self._file.value(sql, -1)
        while shard is not None:
            shards.append(shard)
            shard = self._file.value(sql, shard)
        return shards

    def of_rollout(self, rollout: int) -> list[Entry]:
        return self._select("rollout = ?", rollout)

    def of_gone_rollouts(self) -> list[Entry]:
        return self._select("gone IS NOT NULL")

    def mark_gone(self, rollouts: Sequence[int], room: float) -> None:
        """`room` is the bound of the store, which says how many such entries are kept."""
        last = self._file.value("SELECT coalesce(max(gone), 0) FROM log WHERE gone IS NOT NULL")
        for number, rollout in enumerate(rollouts, last + 1):
            self._file.rows("UPDATE log SET gone = ? WHERE rollout = ? AND gone IS NULL", number, rollout)
        self._file.rows("DELETE FROM log WHERE gone <= ?", last - max(room / ROOM_PER_GONE, LEAST_GONE_KEPT))

    def remove(self, rollouts: Iterable[int]) -> None:
        for rollout in rollouts:
            self._file.rows("DELETE FROM log WHERE rollout = ?", rollout)
