"""Groups in SQLite. Every call blocks.

How rollouts that only name a group fall into groups depends on the `size` that a reader asks for. So there is a
grouping for each size in use, and each has the declared groups too.
"""

import heapq
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from radix.clock import MAX_SHARDS
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.advantages import Baseline
from slime_router.rollouts.groups.group import Group, GroupState, Member
from slime_router.rollouts.store.log import Marks, has_passed
from slime_router.rollouts.store.sqlite import SqliteFile
from slime_router.rollouts.trajectories import TRAINABLE

ONLY_DECLARED = 0  # The size of the grouping that leaves named groups out.
# For looking at named groups that no reader has given a size: each is all that the router cannot tell apart.
UNSIZED = 4096
TABLES = ("groupings", "groups", "members")
MAX_GROUPINGS = 8
PRUNED_AT_ONCE = 256
# Groups that a reader has passed are kept for other readers, in up to about a twentieth of the store.
ROOM_PER_MEMBER = 4000
LEAST_KEPT = 1000
LEAST_ROLLOUT_BYTES = 500


class Choice(Struct, frozen=True):
    """What of a trainer's query decides the advantages."""

    wanted: Filter = Filter(status=TRAINABLE)
    normalize: bool = True
    baseline: Baseline = "mean"

    def filter_for(self, train: bool) -> Filter:
        """For any group, whichever of them this trainer reads, and however old it is by now."""
        ages: dict[str, Any] = dict.fromkeys(("min_version", "max_staleness", "rolled_back"))
        return replace(self.wanted, train=train, group_id=None, metadata={}, mask_stale=False, **ages)


class Grouping(Struct):
    marks: dict[int, int] = {}  # How much of the log it has taken in.
    passed: dict[int, int] = {}  # The furthest cursor that a reader has sent.
    read_at: float = 0.0  # When a trainer last asked for groups of this size.
    members: int = 0
    choice: Choice = Choice()  # Of that trainer.


class GroupTable:
    def __init__(self, file: SqliteFile, size: int) -> None:
        self.size = size
        self._file = file

    def groupings(self) -> dict[int, Grouping]:
        rows = self._file.rows("SELECT size, data FROM groupings")
        return {size: msgspec.msgpack.decode(data, type=Grouping) for size, data in rows}

    def grouping(self) -> Grouping:
        return self.groupings().get(self.size) or Grouping()

    def save(self, grouping: Grouping) -> None:
        """Past `MAX_GROUPINGS`, the one that was read longest ago goes. It can be made again from the log."""
        self._file.rows("REPLACE INTO groupings VALUES (?, ?)", self.size, msgspec.msgpack.encode(grouping))
        others = {size: one for size, one in self.groupings().items() if size not in (self.size, ONLY_DECLARED)}
        if len(others) >= MAX_GROUPINGS:
            unused = min(others, key=lambda size: others[size].read_at)
            for table in TABLES:
                self._file.rows(f"DELETE FROM {table} WHERE size = ?", unused)

    def _select(self, condition: str, *values: object) -> list[Group]:
        rows = self._file.rows(f"SELECT data FROM groups WHERE size = ? AND {condition}", self.size, *values)
        with self._file.explaining_errors():
            return [msgspec.msgpack.decode(data, type=Group) for (data,) in rows]

    def _ids(self, condition: str, *values: object, index: str) -> list[int]:
        sql = f"SELECT id FROM groups INDEXED BY {index} WHERE size = ? AND {condition}"
        return [group for (group,) in self._file.rows(sql, self.size, *values)]

    def get(self, group: int) -> Group | None:
        return next(iter(self._select("id = ?", group)), None)

    def put(self, group: Group) -> None:
        columns = group.id, group.name, group.train, group.has_room, group.closed or None, bool(group.cancelling)
        data = msgspec.msgpack.encode(group)
        verdict = group.fate or group.state.value
        self._file.rows("REPLACE INTO groups VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", self.size, *columns, verdict, data)

    def delete(self, group: int) -> int:
        """Returns how many members it had."""
        self._file.rows("DELETE FROM groups WHERE size = ? AND id = ?", self.size, group)
        sql = "DELETE FROM members INDEXED BY members_by_group WHERE size = ? AND group_id = ? RETURNING 1"
        return len(self._file.rows(sql, self.size, group))

    def group_of(self, rollout: int) -> int | None:
        sql = "SELECT group_id FROM members WHERE size = ? AND rollout = ?"
        group: int | None = self._file.value(sql, self.size, rollout)
        return group

    def groups_of(self, rollouts: list[int]) -> dict[int, int]:
        sql = "SELECT rollout, group_id FROM members WHERE size = ? AND rollout IN (SELECT value FROM json_each(?))"
        return dict(self._file.rows(sql, self.size, msgspec.json.encode(rollouts).decode()))

    def verdicts(self) -> dict[int, str]:
        """For each group that trains: its fate, or else its state."""
        return dict(self._file.rows("SELECT id, verdict FROM groups WHERE size = ? AND train", self.size))

    def uses_of(self, name: str, limit: int) -> list[Group]:
        """The latest first."""
        ids = self._ids("name = ? ORDER BY id DESC LIMIT ?", name, limit, index="groups_by_name")
        return list(filter(None, map(self.get, ids)))

    def count_open(self) -> int:
        sql = "SELECT count(*) FROM groups INDEXED BY groups_open WHERE size = ? AND closed IS NULL"
        return int(self._file.value(sql, self.size))

    def assign(self, member: Member, group: int) -> None:
        session = member.session if member.opened else None
        self._file.rows("REPLACE INTO members VALUES (?, ?, ?, ?)", self.size, member.rollout, group, session)

    def last_opened(self, session: str) -> int:
        """The latest rollout that was opened in any group under a session's id, or 0."""
        sql = "SELECT max(rollout) FROM members INDEXED BY members_by_session WHERE size = ? AND session = ?"
        return self._file.value(sql, self.size, session) or 0

    def with_room(self, name: str, train: bool) -> list[int]:
        condition = "name = ? AND has_room = 1 AND closed IS NULL AND train = ?"
        return sorted(self._ids(condition, name, train, index="groups_open"))

    def open_ids(self, name: str) -> list[int]:
        return sorted(self._ids("name = ? AND closed IS NULL", name, index="groups_open"))

    def latest_before(self, name: str, train: bool, group: int) -> int | None:
        """The previous use of a name. The group that only counts a late rollout is not one."""
        condition = "name = ? AND train = ? AND id < ? AND verdict != 'late' ORDER BY id DESC LIMIT 1"
        return next(iter(self._ids(condition, name, train, group, index="groups_by_name")), None)

    def knows(self, name: str) -> bool:
        return bool(self._ids("name = ? LIMIT 1", name, index="groups_by_name"))

    def open_groups(self, first: int, limit: int) -> list[Group]:
        ids = self._ids("closed IS NULL AND id >= ? ORDER BY id LIMIT ?", first, limit, index="groups_open")
        return list(filter(None, map(self.get, ids)))

    def cancelling(self) -> list[Group]:
        return list(filter(None, map(self.get, self._ids("cancelling", index="groups_cancelling"))))

    def is_in_complete_group(self, rollout: int) -> bool:
        group = self.get(self.group_of(rollout) or 0)
        return group is not None and group.state is GroupState.COMPLETE and rollout in group.members

    def closed_after(self, marks: Marks, limit: int) -> list[Group]:
        """In the order of closing. A cursor cannot stand among those that one entry closed, so they come together."""
        of_shard = f"closed % {MAX_SHARDS} = ? AND closed IS NOT NULL"
        lists = [
            self._select(f"{of_shard} AND closed > ? ORDER BY closed LIMIT ?", shard, marks.get(shard, 0), limit)
            for shard in self.grouping().marks
        ]
        groups = list(islice(heapq.merge(*lists, key=lambda group: group.closed), limit))
        if len(groups) < limit:
            return groups
        last = groups[-1].closed
        together = self._select(f"{of_shard} AND closed = ?", last % MAX_SHARDS, last)
        return [group for group in groups if group.closed != last] + together

    def count_after(self, marks: Marks) -> int:
        """How many closed groups that train follow a cursor."""
        condition = f"size = ? AND closed % {MAX_SHARDS} = ? AND closed IS NOT NULL AND closed > ? AND train"
        sql = f"SELECT count(*) FROM groups WHERE {condition}"
        return sum(self._file.value(sql, self.size, shard, marks.get(shard, 0)) for shard in self.grouping().marks)

    def prune(self, grouping: Grouping, room: float) -> None:
        """Forget the oldest groups that a reader has passed."""
        kept = max(room / ROOM_PER_MEMBER, LEAST_KEPT)
        if grouping.members <= kept:
            return
        passed = grouping.marks if self.size == ONLY_DECLARED else grouping.passed
        for group in self.closed_after({}, PRUNED_AT_ONCE):
            if grouping.members > kept and has_passed(passed, group.closed) and not group.cancelling:
                grouping.members -= self.delete(group.id)
        if grouping.members > room / LEAST_ROLLOUT_BYTES:  # Then the rollouts of the oldest open groups are long gone.
            for group in self.open_groups(0, PRUNED_AT_ONCE):
                if not group.running():
                    grouping.members -= self.delete(group.id)

    def copy_from(self, source: SqliteFile) -> None:
        for table in TABLES:
            rows = source.rows(f"SELECT * FROM {table} WHERE size = ?", self.size)
            self._file.for_rows(f"INSERT INTO {table} VALUES {{}}", rows)
