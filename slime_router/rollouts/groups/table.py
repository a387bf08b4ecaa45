"""The feed's tables: every rollout that has ended or is in a group, in one order. Every call blocks."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from slime_router.core.sqlite import AMONG, listed
from slime_router.rollouts.groups.group import NO_GROUP, FeedGroup, Member
from slime_router.rollouts.store.database import Database

Row = TypeVar("Row", FeedGroup, Member)

# A rollout that a reader can still get, and that no reward has called delivered.
AWAITED = "result = 'rewarded' AND NOT gone AND NOT is_delivered"


class FeedState(Struct):
    store_name: str = ""  # Its cursors have it.
    unnamed_until: int = 0  # Up to this position, it gave cursors without that name.
    position: int = 0  # The latest.
    offsets: dict[int, int] = {}  # By shard, the last stamp of its log that was taken in.
    gone: int = 0  # The latest number in `Member.gone`.


class FeedTables:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._file = database.file

    def state(self) -> FeedState:
        return self.database.get("feed", FeedState) or FeedState()

    def save(self, state: FeedState, groups: Iterable[FeedGroup] = (), members: Iterable[Member] = ()) -> None:
        self.database.put("feed", state)
        self._file.for_rows("REPLACE INTO groups VALUES {}", list(map(astuple, groups)))
        self._file.for_rows("REPLACE INTO members VALUES {}", list(map(astuple, members)))

    def _select(self, kind: type[Row], condition: str, *values: object) -> list[Row]:
        rows = self._file.rows(
            f"SELECT * FROM {'groups' if kind is FeedGroup else 'members'} WHERE {condition}", *values
        )
        with self._file.explaining_errors():
            return msgspec.convert(rows, list[kind], strict=False)  # type: ignore[valid-type]

    def groups(self, ids: Iterable[int]) -> dict[int, FeedGroup]:
        return {group.id: group for group in self._select(FeedGroup, f"id {AMONG}", listed(ids))}

    def members(self, rollouts: Iterable[int]) -> dict[int, Member]:
        return {member.rollout: member for member in self._select(Member, f"rollout {AMONG}", listed(rollouts))}

    def members_of(self, groups: Iterable[int]) -> dict[int, list[Member]]:
        by_group = defaultdict(list)
        for member in self._select(Member, f"group_key {AMONG}", listed(set(groups) - {NO_GROUP})):
            by_group[member.group_key].append(member)
        return by_group

    def joinable(self, names: Collection[str]) -> list[FeedGroup]:
        """The groups of these names that are only named, or declared and not complete. Oldest first."""
        slots = ",".join("?" * len(names))  # Not as JSON, in which SQLite ends a text at a NUL.
        return self._select(FeedGroup, f"name IN ({slots}) AND NOT (size AND closed) ORDER BY id", *names)

    def latest_named(self, name: str, limit: int) -> list[FeedGroup]:
        return self._select(FeedGroup, "name = ? ORDER BY id DESC LIMIT ?", name, limit)

    def members_after(self, column: str, after: int, until: int, limit: int) -> list[Member]:
        """Members by their position in a column. Those at one position come together, even past the limit."""
        members = self._select(Member, f"{column} > ? AND {column} <= ? ORDER BY {column} LIMIT ?", after, until, limit)
        if len(members) < limit:
            return members
        last = getattr(members[-1], column)
        return [one for one in members if getattr(one, column) < last] + self._select(Member, f"{column} = ?", last)

    def closed_after(self, after: int, until: int, limit: int = -1) -> list[FeedGroup]:
        return self._select(FeedGroup, "closed > ? AND closed <= ? ORDER BY closed LIMIT ?", after, until, limit)

    def to_cancel(self) -> list[Member]:
        """The members that still run, though their group is closed."""
        closed = "SELECT id FROM groups WHERE closed AND ended < joined AND NOT is_forgotten"
        return self._select(Member, f"group_key IN ({closed}) AND +ended = 0 AND NOT is_late")

    @staticmethod
    def _open_ids(size: int) -> str:
        declared, named = "closed = 0 AND size > 0", f"closed = 0 AND size = 0 AND ended < {size:d}"
        return " UNION ALL ".join(
            f"SELECT id FROM groups WHERE {one} AND NOT is_forgotten" for one in (declared, named)
        )

    def open_groups(self, size: int, first: int, limit: int) -> list[FeedGroup]:
        return self._select(FeedGroup, f"id IN ({self._open_ids(size)}) AND +id >= ? ORDER BY id LIMIT ?", first, limit)

    def awaits_teacher(self) -> bool:
        return bool(self._file.value("SELECT 1 FROM groups WHERE unscored LIMIT 1"))

    def count_open(self, size: int) -> int:
        return int(self._file.value(f"SELECT count(*) FROM ({self._open_ids(size)})"))

    def count_groups_after(self, position: int, size: int, train: bool) -> int:
        """The complete groups that a reader has still to get."""
        later = "SELECT id FROM groups WHERE last > ?1 UNION SELECT id FROM groups WHERE unscored"
        has_rows = f"EXISTS (SELECT 1 FROM members WHERE group_key = id AND {AWAITED})"
        condition = f"id IN ({later}) AND train = ?2 AND (closed OR (NOT size AND ended >= ?3)) AND {has_rows}"
        return int(self._file.value(f"SELECT count(*) FROM groups WHERE {condition}", position, train, size))

    def count_rollouts_after(self, position: int, size: int, train: bool) -> int:
        """The rewarded rollouts that a reader has not passed. With a `size`, each waits for the rest of its group."""
        unread = "SELECT rollout FROM members WHERE finished > ?1"
        if size:
            groups = f"{self._open_ids(size)} UNION ALL SELECT id FROM groups WHERE last > ?1 OR unscored"
            unread += f" UNION SELECT rollout FROM members WHERE group_key IN ({groups})"
        sql = f"SELECT count(*) FROM members WHERE rollout IN ({unread}) AND train = ?2 AND {AWAITED}"
        return int(self._file.value(sql, position, train))

    def note_results(self, results: dict[int, str]) -> None:
        sql = "UPDATE groups SET result = column2 FROM (VALUES {}) WHERE id = column1 AND result = ''"
        self._file.for_rows(sql, list(results.items()))

    def forget_results_after(self, position: int) -> None:
        self._file.rows(
            "UPDATE groups SET result = '' WHERE last > ? AND result NOT IN ('incomplete', 'late')", position
        )

    def members_from(self, rollout: int, limit: int) -> list[Member]:
        return self._select(Member, "rollout >= ? ORDER BY rollout LIMIT ?", rollout, limit)

    def all_groups(self) -> list[FeedGroup]:
        return self._select(FeedGroup, "1")

    def gone_up_to(self, number: int) -> list[Member]:
        return self._select(Member, "gone > 0 AND gone <= ?", number)

    def delete(self, groups: Collection[int], rollouts: Collection[int]) -> None:
        self._file.rows(f"DELETE FROM groups WHERE id {AMONG}", listed(groups))
        self._file.rows(f"DELETE FROM members WHERE rollout {AMONG}", listed(rollouts))
