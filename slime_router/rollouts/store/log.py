"""A shard's log of what readers wait for: rollouts that end, and rollouts that join or leave groups.

An entry is committed with the change that it tells of, and is kept until the feed has taken it in.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct

from slime_router.core.sqlite import SqliteFile
from slime_router.rollouts.model import Declaration, GroupId

# `changed`: how a rollout stands now. Format 3 wrote `finished` for some of those. `dropped`: it has left the store.
# `closed`: a trainer closed the groups of this name; such an entry is about no rollout.
Kind = Literal["changed", "finished", "dropped", "closed"]
Result = Literal["running", "rewarded", "failed"]


class Details(Struct, frozen=True, gc=False, omit_defaults=True):
    """What the feed needs to know of a rollout. Entries from before format 3 have only the defaults."""

    session: str = ""
    owner: bytes = b""
    group_id: GroupId = None  # As it was given.
    declared: Declaration | None = None
    replaces: int = 0  # The rollout that its session had before, if that was a group's member and has no row.
    result: Result = "rewarded"
    reward: float | None = None  # Its lowest.
    awaits_teacher: bool = False
    is_delivered: bool = False
    ended_by_router: bool = False


NO_DETAILS = Details()
_decode_details = msgspec.msgpack.Decoder(Details).decode


class Entry(Struct, array_like=True, gc=False):
    stamp: int
    rollout: int
    kind: Kind
    group: str | None = None
    train: bool = True
    details: Details = NO_DETAILS


class Log:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    def add(self, entries: Iterable[Entry]) -> None:
        rows = [
            (one.stamp, one.rollout, one.kind, one.group, one.train, msgspec.msgpack.encode(one.details))
            for one in entries
        ]
        self._file.for_rows("INSERT OR IGNORE INTO log VALUES {}", rows)

    def after(self, stamp: int, limit: int) -> list[Entry]:
        columns = "stamp, rollout, kind, group_name, train, details"
        rows = self._file.rows(f"SELECT {columns} FROM log WHERE stamp > ? ORDER BY stamp LIMIT ?", stamp, limit)
        with self._file.explaining_errors():
            return [
                Entry(stamp, rollout, kind, group, bool(train), _decode_details(details) if details else NO_DETAILS)
                for stamp, rollout, kind, group, train, details in rows
            ]

    def last_stamp(self) -> int:
        return int(self._file.value("SELECT coalesce(max(stamp), 0) FROM log"))

    def prune(self, taken_in: int) -> None:
        """The last entry stays, so that a shard whose clock was set back still goes on after it."""
        self._file.rows("DELETE FROM log WHERE stamp < ?", taken_in)
