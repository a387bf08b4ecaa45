"""Taking the shards' logs into the feed, one entry at a time. The same entries always give the same groups."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from slime_router.core.session_settings import MAX_GROUP_SIZE
from slime_router.rollouts.groups.group import NO_GROUP, UNSCORED, FeedGroup, Member
from slime_router.rollouts.groups.readers import least_size, stored_readers
from slime_router.rollouts.groups.table import FeedState, FeedTables
from slime_router.rollouts.store.log import Entry

# Members that have left the store are remembered, so that readers can count them, in about a twentieth of its room.
ROOM_PER_GONE = 4000
LEAST_GONE, MOST_GONE = 256, 100_000


def take_in(tables: FeedTables, entries: Sequence[tuple[int, Entry]], room: float) -> None:
    """Each entry comes with its shard. `room` is the bound of the store."""
    with tables.database.transaction():
        state = tables.state()
        grouper = _Grouper(tables, state, [entry for _, entry in entries])
        for shard, entry in entries:
            state.position = max(entry.stamp, state.position + 1)
            state.offsets[shard] = entry.stamp
            grouper.take(entry)
        tables.save(state, grouper.groups.values(), grouper.members.values())
        tables.delete([group.id for group in grouper.groups.values() if not (group.size or group.joined)], ())
        forget_gone(tables, int(min(max(room / ROOM_PER_GONE, LEAST_GONE), MOST_GONE)))


def forget_gone(tables: FeedTables, kept: int) -> None:
    """Let go of the members that left the store longest ago."""
    state = tables.state()
    oldest = tables.gone_up_to(state.gone - kept)
    if not oldest:
        return
    forgotten = [member for member in oldest if member.group_key == NO_GROUP]
    groups, needed, emptied = tables.groups(member.group_key for member in oldest), [], []
    for key, members in tables.members_of(groups).items():
        gone = [member for member in members if member.gone]
        if len(gone) == len(members):
            emptied.append(key)
        elif not groups[key].is_forgotten and all(member.result == "failed" for member in gone):
            needed += [replace(member, gone=state.gone) for member in gone]  # The group can still be handed out.
            continue
        groups[key].is_forgotten = True
        forgotten += gone
    tables.save(state, groups.values(), needed)
    tables.delete(emptied, [member.rollout for member in forgotten])


class _Grouper:
    """The grouper loads all that some entries can concern, and changes only those copies."""

    def __init__(self, tables: FeedTables, state: FeedState, entries: Sequence[Entry]) -> None:
        self._tables = tables
        self._state = state
        self.members = tables.members(id for entry in entries for id in (entry.rollout, entry.details.replaces))
        declared = [entry.details.declared.id for entry in entries if entry.details.declared]
        self.groups = tables.groups([*declared, *(member.group_key for member in self.members.values())])
        self._by_name: dict[str, list[FeedGroup]] = defaultdict(list)
        for group in tables.joinable({entry.group for entry in entries if entry.group is not None}):
            self._by_name[group.name].append(self.groups.setdefault(group.id, group))

    def take(self, entry: Entry) -> None:
        if entry.kind == "closed":
            self._close(group for group in self._by_name[entry.group or ""] if group.id < entry.stamp)
        elif entry.kind == "dropped":
            self._drop(self.members.get(entry.rollout))
        else:
            self._make_way(entry)
            self._update(entry)

    def _close(self, groups: Iterable[FeedGroup]) -> None:
        for group in groups:
            if not group.closed:
                group.closed = group.last = self._state.position

    @contextmanager
    def _changing(self, member: Member) -> Iterator[None]:
        """Keeps its group's counts right, and completes a declared group."""
        self._count(member, -1)
        yield
        self._count(member, +1)
        group = self.groups.get(member.group_key)
        if group is None or member.is_late:
            return
        if member.ready != UNSCORED and (not group.closed or member.ended <= group.closed):
            group.last = max(group.last, member.ready)
        if group.size and (group.rewarded >= group.size or group.ended >= group.sessions):
            self._close([group])

    def _count(self, member: Member, sign: int) -> None:
        if member.group_key != NO_GROUP:
            self.groups[member.group_key].count(member, sign)

    def _fail_if_running(self, member: Member) -> None:
        if not member.ended:
            member.result, member.ended_by_router = "failed", True
            member.ended = member.ready = self._state.position

    def _drop(self, member: Member | None) -> None:
        if member is None:
            return
        with self._changing(member):
            self._fail_if_running(member)
            self._stop_waiting_for_teacher(member)
            self._state.gone += 1
            member.gone = self._state.gone

    def _stop_waiting_for_teacher(self, member: Member) -> None:
        if member.ready == UNSCORED:
            member.ready = self._state.position
        if member.finished == UNSCORED:
            member.finished = self._state.position

    def _make_way(self, entry: Entry) -> None:
        """A member's session was opened again. In a declared group that is a second try, which takes its place."""
        earlier = self.members.get(entry.details.replaces)
        if earlier is None:
            return
        group, declared = self.groups.get(earlier.group_key), entry.details.declared
        with self._changing(earlier):
            self._fail_if_running(earlier)
            if group and declared and declared.id == group.id and not group.closed:
                earlier.is_late = True

    def _update(self, entry: Entry) -> None:
        details, position = entry.details, self._state.position
        member = self.members.get(entry.rollout)
        group = self._group_for(entry, member)
        if member is None or member.group_key != (group.id if group else NO_GROUP):
            member = self._join(entry, group, member)
        with self._changing(member):
            member.train, member.is_delivered = entry.train, details.is_delivered
            if details.result == "running":
                return
            member.result, member.reward = details.result, details.reward
            member.ended_by_router = details.ended_by_router
            member.ended = member.ended or position
            member.ready, member.finished = member.ready or UNSCORED, member.finished or UNSCORED
            if not details.awaits_teacher:
                self._stop_waiting_for_teacher(member)

    def _group_for(self, entry: Entry, known: Member | None) -> FeedGroup | None:
        if entry.group is None:
            return None
        own = self.groups.get(known.group_key) if known else None
        if own and (own.name, own.train) == (entry.group, entry.train):
            return own
        declared = entry.details.declared
        if declared:
            return self.groups.get(declared.id) or self._begin(entry, declared.id, declared.size, declared.sessions)
        named = [group for group in self._by_name[entry.group] if not group.size and group.train == entry.train]
        if not named:
            return self._begin(entry, self._state.position)
        return named[-1] if named[-1].joined <= MAX_GROUP_SIZE else None

    def _begin(self, entry: Entry, key: int, size: int = 0, sessions: int = 0) -> FeedGroup:
        assert entry.group is not None
        given = entry.group if entry.details.group_id is None else entry.details.group_id
        group = self.groups[key] = FeedGroup(key, entry.group, given, entry.train, size, sessions)
        self._by_name[entry.group].append(group)
        return group

    def _join(self, entry: Entry, group: FeedGroup | None, before: Member | None) -> Member:
        details = entry.details
        member = Member(entry.rollout, group.id if group else NO_GROUP, entry.train, details.session, details.owner)
        member.is_late = bool(group and group.size and group.closed and details.replaces)
        member.is_of_format_2 = group is not None and details.group_id is None
        if before is not None:
            member.finished = before.finished
            self._leave(before)
        self.members[member.rollout] = member
        self._count(member, +1)
        return member

    def _leave(self, member: Member) -> None:
        """A named group that is not complete waits for another. Any other group goes on without."""
        group = self.groups.get(member.group_key)
        if group is None:
            return
        if not group.size and not group.is_complete(least_size(stored_readers(self._tables.database), group.train)):
            self._count(member, -1)
            return
        place = self.members[-member.rollout] = replace(member, rollout=-member.rollout, finished=0)
        with self._changing(place):
            place.result, place.reward = "failed", None
        self._drop(place)
