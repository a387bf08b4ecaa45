"""The feed of a folder that no router of ours is writing: begun for an older format, and brought up to date.

Every call blocks. `files` are the stores of all shards, and `feed` is the first of them or a copy.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from radix.clock import origin
from slime_router.rollouts.groups.feed import ENTRIES_AT_ONCE
from slime_router.rollouts.groups.group import FeedGroup, Member
from slime_router.rollouts.groups.grouper import take_in
from slime_router.rollouts.groups.table import FeedState, FeedTables
from slime_router.rollouts.queries import NEVER
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.encoding import RetentionClass
from slime_router.rollouts.store.log import Entry
from slime_router.rollouts.store.migrations import drop_old_groups

Entries = Iterator[tuple[int, Entry]]


def take_in_logs(feed: Database, files: Sequence[Database], until: int = NEVER) -> None:
    """The entries up to a stamp."""
    tables = FeedTables(feed)
    with feed.transaction():
        if feed.get("feed", FeedState) is None:
            _begin(tables, files, until)
        else:
            _take_in(tables, _entries(files, tables.state().offsets, until))


def _take_in(tables: FeedTables, entries: Entries) -> None:
    while some := list(islice(entries, ENTRIES_AT_ONCE)):
        take_in(tables, some, NEVER)


def _entries(files: Sequence[Database], offsets: dict[int, int], until: int) -> Entries:
    def log_of(file: Database) -> Entries:
        after = offsets.get(file.shard, 0)
        while entries := [entry for entry in file.log.after(after, ENTRIES_AT_ONCE) if entry.stamp <= until]:
            yield from ((file.shard, entry) for entry in entries)
            after = entries[-1].stamp

    return heapq.merge(*map(log_of, files), key=lambda pair: pair[1].stamp)


def _begin(tables: FeedTables, files: Sequence[Database], until: int) -> None:
    """What format 3 had grouped stays as it was. The rest is grouped from the logs, which it never pruned."""
    size, offsets = _last_grouping(files[0])
    if offsets:
        for (data,) in files[0].file.each_row("SELECT data FROM groups_3 WHERE size = ?", size):
            group, members = _converted(msgspec.msgpack.decode(data))
            tables.save(FeedState(), [group], _with_places_left(tables, members))

    def as_grouped(shard: int, entry: Entry) -> tuple[int, Entry]:
        if entry.stamp > offsets.get(origin(entry.stamp), 0) or entry.kind not in ("changed", "finished"):
            return shard, entry
        details = replace(entry.details, replaces=0)
        for member in tables.members([entry.rollout]).values():
            for group in tables.groups([member.group_key]).values():
                return shard, replace(entry, group=group.name, train=group.train, details=details)
        # Format 3 had forgotten its group. If no reader had given a size, it had grouped only the declared ones.
        return shard, replace(entry, group=None if size or details.declared else entry.group, details=details)

    _take_in(tables, (as_grouped(*pair) for pair in _entries(files, {}, until)))
    state = tables.state()
    last_stamp = min(max(file.last_id() for file in files), until)
    state.position = state.unnamed_until = max(state.position, last_stamp, *offsets.values())
    _note_stages(tables, state, files)
    drop_old_groups(tables.database.file)


def _with_places_left(tables: FeedTables, members: list[Member]) -> list[Member]:
    """A rollout that had left a declared group was in two: as a failure in that one, and in its own."""
    for member in list(members):
        for other in tables.members([member.rollout]).values():
            left = member if member.result == "failed" else other
            left.rollout = -left.rollout
            members.append(other)
    return members


def _note_stages(tables: FeedTables, state: FeedState, files: Sequence[Database]) -> None:
    """Earlier formats did not log that a finished rollout was delivered, or dropped."""
    first = -NEVER
    while members := tables.members_from(first, ENTRIES_AT_ONCE):
        first, last = members[0].rollout, members[-1].rollout
        stages = {rollout: stage for file in files for rollout, stage in file.stages_between(first, last).items()}
        for member in members:
            member.is_delivered = stages.get(member.rollout) == RetentionClass.DELIVERED
            if member.ended and member.rollout not in stages:
                state.gone += 1
                member.gone = state.gone
        tables.save(state, members=members)
        first = last + 1
    tables.save(state)


def _last_grouping(first: Database) -> tuple[int, dict[int, int]]:
    """Format 3 had a grouping for each size that was read, and one of size 0. Its `marks` say how far it had got."""
    if not first.file.value("SELECT 1 FROM sqlite_master WHERE name = 'groupings'"):
        return 0, {}
    groupings = {size: msgspec.msgpack.decode(data) for size, data in first.file.rows("SELECT * FROM groupings")}
    read = [size for size, grouping in groupings.items() if grouping["read_at"]]
    size = max(read, key=lambda size: groupings[size]["read_at"], default=0)
    return size, groupings[size]["marks"] if size in groupings else {}


def _converted(old: dict[str, Any]) -> tuple[FeedGroup, list[Member]]:
    """A named group that had all its members takes no more, so it becomes a declared one."""
    group = FeedGroup(old["id"], str(old["group_id"]), old["group_id"], old["train"])
    group.closed = group.last = old.get("closed", 0)
    own = [*old.get("members", {}).values(), *old.get("cancelling", ())]
    if old.get("sessions") or group.closed or len(own) >= old["size"]:
        group.size, group.sessions = old["size"], old.get("sessions") or old["size"]
    group.result = old["state"] if old.get("state") in ("incomplete", "late") else old.get("fate", "")
    members = []
    for one in own:
        member = Member(
            one["rollout"], group.id, group.train, one.get("session", ""), b"", one.get("result", "running")
        )
        member.ended = member.ready = one.get("finished", 0)
        group.count(member, +1)
        members.append(member)
    return group, members
