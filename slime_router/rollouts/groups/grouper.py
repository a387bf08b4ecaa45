"""Working out groups from the log, one entry at a time. The same entries always give the same groups."""

from collections.abc import Iterable

from msgspec.structs import replace

from radix.clock import origin
from slime_router.rollouts.groups.group import Group, GroupState, Member
from slime_router.rollouts.groups.table import ONLY_DECLARED, GroupTable
from slime_router.rollouts.groups.uses import comes_too_late, possible_ends, straddles, use_of
from slime_router.rollouts.model import Declaration
from slime_router.rollouts.store.log import Entry, has_passed


def take_in(table: GroupTable, entries: Iterable[Entry], room: float) -> None:
    """Run it within one transaction. `room` is the bound of all the stores."""
    grouping, grouper = table.grouping(), _Grouper(table)
    for entry in entries:
        if not has_passed(grouping.marks, entry.stamp):
            grouper.take(entry)
            grouping.marks[origin(entry.stamp)] = entry.stamp
    for group in grouper.groups.values():
        table.put(group)
    grouping.members += grouper.joined
    table.save(grouping)
    table.prune(grouping, room)
    table.save(grouping)


class _Grouper:
    """It writes a group at once only when that changes what the table's queries find."""

    def __init__(self, table: GroupTable) -> None:
        self.groups: dict[int, Group] = {}  # Those that it has loaded or begun.
        self.joined = 0
        self._table = table
        self._entry = Entry(0, 0, "changed")

    def _get(self, group_id: int | None) -> Group | None:
        if group_id is None or group_id in self.groups:
            return self.groups.get(group_id or 0)
        group = self._table.get(group_id)
        if group is not None:
            self.groups[group_id] = group
        return group

    def _group_of(self, rollout: int) -> Group | None:
        return self._get(self._table.group_of(rollout))

    def take(self, entry: Entry) -> None:
        self._entry = entry
        if entry.kind == "closed":
            self._close_named()
        elif entry.kind == "dropped":
            self._fail(entry.rollout)
        elif not (entry.details.replaces and self._take_place_of(entry.details.replaces)) and entry.group is not None:
            self._update_or_join()

    def _member(self) -> Member:
        entry, details = self._entry, self._entry.details
        member = Member(entry.rollout, details.session, details.opened, details.began_under, details.result)
        if member.result != "running":
            member.finished, member.ended_under = entry.stamp, details.fleet_version
        return member

    def _is_named_by_entry(self, group: Group) -> bool:
        return (group.name, group.train) == (self._entry.group, self._entry.train)

    def _update_or_join(self) -> None:
        member = self._member()
        group = self._group_of(member.rollout)
        if group is not None and self._is_named_by_entry(group):
            self._update(group, member)
            return
        if group is None:
            self.joined += 1
        else:
            self._leave(group, member.rollout)
        is_opening = group is None and member.opened and member.result == "running"
        if self._entry.details.declared:
            self._add(self._declared(self._entry.details.declared), member)
            return
        if is_opening and self._place_if_opened_before(member):
            return
        if self._table.size != ONLY_DECLARED:
            self._join(member)
        elif group is None:
            self.joined -= 1

    def _place_if_opened_before(self, member: Member) -> bool:
        """Place a member by what became of its session's last rollout under this name. Returns whether it did."""
        last = self._table.last_opened(member.session)
        group = self._group_of(last)
        if group is None or not self._is_named_by_entry(group):
            return False
        # If it is missing, it was still running when its group was closed, or came too late for it.
        earlier = group.members.get(last) or Member(last, may_be_second_try=True)
        if not group.sessions:
            self._join_again(replace(member, follows=last), earlier, group)
        elif earlier.result == "rewarded":
            return False
        elif group.state is GroupState.OPEN:
            self._replace(group, earlier, member)
        else:
            self._keep_out(group, member)
        return True

    def _join_again(self, member: Member, earlier: Member, its_group: Group) -> None:
        """In a named group one that has failed stays counted, since its id may just be the next sample's too."""
        if earlier.result == "rewarded":
            self._join(member)
        elif its_group.state is GroupState.COMPLETE or its_group.is_full:
            self._join(replace(member, may_be_second_try=True))
        else:
            self._join(replace(member, may_be_second_try=earlier.may_be_second_try), may_be_extra=True)

    def _keep_out(self, group: Group, member: Member) -> None:
        """It is no member, so its reward will count as late."""
        self._table.assign(member, group.id)

    def _update(self, group: Group, news: Member) -> None:
        known = group.members.get(news.rollout)
        if known is not None and group.state is GroupState.OPEN:
            self._end(group, known, news)
        elif news.result == "rewarded" and (known is None or known.result != "rewarded"):
            self._count_as_late(news)

    def _end(self, group: Group, member: Member, news: Member) -> None:
        group.put(replace(member, result=news.result, finished=news.finished, ended_under=news.ended_under))
        if group.is_complete:
            self._close(group, GroupState.COMPLETE)

    def _fail(self, rollout: int) -> None:
        group = self._group_of(rollout)
        if group is not None and group.state is GroupState.OPEN and rollout in group.members:
            news = Member(rollout, result="failed", finished=self._entry.stamp)
            self._end(group, group.members[rollout], replace(news, ended_under=self._entry.details.fleet_version))

    def _leave(self, group: Group, rollout: int) -> None:
        """A named group waits for another. A declared one cannot get another, so it goes on without."""
        if group.state is not GroupState.OPEN:
            return
        if group.sessions:
            self._fail(rollout)
            return
        group.remove(rollout)
        self._table.put(group)
        if not group.members:
            self._table.delete(self.groups.pop(group.id).id)

    def _take_place_of(self, rollout: int) -> bool:
        """A running member's session was opened again. That is a second try, unless the name has moved on."""
        group = self._group_of(rollout)
        member = replace(self._member(), follows=rollout)
        if group is None or group.state is not GroupState.OPEN or rollout not in group.members:
            return False
        is_second_try = self._is_named_by_entry(group)
        if is_second_try and not group.sessions:
            newer = [one for one in self._table.with_room(group.name, group.train) if one > group.id]
            fits = not group.ended or use_of(member, _without(group, rollout), self._before(group)) == "same"
            is_second_try = fits and not newer
        if not is_second_try:
            self._fail(rollout)
            return False
        self.joined += 1
        self._replace(group, group.members[rollout], member)
        return True

    def _replace(self, group: Group, earlier: Member, member: Member) -> None:
        group.remove(earlier.rollout)
        in_its_place = replace(
            member, replaces=earlier.rollout, follows=earlier.follows, may_be_second_try=earlier.may_be_second_try
        )
        self._add(group, in_its_place)

    def _declared(self, declared: Declaration) -> Group:
        group = self._get(declared.id)
        if group is None:
            group = self._begin(declared.id, declared.size, declared.sessions)
        return group

    def _begin(self, group_id: int, size: int, sessions: int = 0) -> Group:
        entry = self._entry
        name = entry.group if entry.details.group_id is None else entry.details.group_id
        group = Group(id=group_id, group_id=name, train=entry.train, size=size, sessions=sessions)
        self.groups[group_id] = group
        self._table.put(group)
        return group

    def _before(self, group: Group) -> Group | None:
        return self._get(self._table.latest_before(group.name, group.train, group.id))

    def _join(self, member: Member, *, may_be_extra: bool = False) -> None:
        """`may_be_extra` is for one that may be the second try of a member that has been counted."""
        group = self._use_for(member)
        if group is None:
            self._count_as_late(member)
        elif comes_too_late(member, group):
            group.may_end_at |= {group.size - 1}  # If it was of this use after all, the use ends one short.
            self._keep_out(group, member)
        else:
            if may_be_extra:
                group.may_end_at |= {end + 1 for end in (group.size, *group.may_end_at)}
            self._add(group, member)

    def _use_for(self, member: Member) -> Group | None:
        """The use of its name that has room for it, which may be a new one. None if its own is over."""
        entry = self._entry
        assert entry.group is not None
        may_end_at: frozenset[int] = frozenset()
        for group in filter(None, map(self._get, self._table.with_room(entry.group, entry.train))):
            match use_of(member, group, self._before(group)):
                case "same":
                    return group
                case "later":
                    may_end_at = possible_ends(group, member)
                    self._close(group, GroupState.INCOMPLETE)
                case "earlier":
                    return None
        group = self._begin(entry.stamp, self._table.size)
        previous = self._before(group)
        if previous is not None and previous.is_full and previous.may_end_at:  # Its use may go on in this group.
            may_end_at = possible_ends(previous, member)
        group.may_end_at = may_end_at
        if previous is not None and previous.state is GroupState.OPEN:
            self._take_back_second_tries(previous, group, member)
            if straddles(previous, member):
                self._close(previous, GroupState.INCOMPLETE)
        return group

    def _take_back_second_tries(self, previous: Group, group: Group, newcomer: Member) -> None:
        """A session that has finished in `previous` is opened again, so the trainer uses its ids for every step.

        Then one that was opened again after all the others had finished was no second try, but the first of this step.
        """
        ended = [member for member in previous.members.values() if member.result != "running"]
        if not newcomer.session or newcomer.session not in (member.session for member in ended):
            return
        # Leave out the member that this very opening has ended.
        last_end = max((member.finished for member in ended if member.finished != self._entry.stamp), default=0)
        for member in previous.running():
            if member.replaces and member.rollout > last_end:
                previous.remove(member.rollout)
                previous.put(Member(member.replaces, member.session, result="failed", finished=member.rollout))
                self._add(group, replace(member, replaces=0, follows=member.replaces, may_be_second_try=True))
        if previous.is_complete:
            self._close(previous, GroupState.COMPLETE)

    def _add(self, group: Group, member: Member) -> None:
        self._table.assign(member, group.id)
        if group.state is not GroupState.OPEN:  # It was closed while its sessions were being opened.
            if member.result == "running":
                group.cancelling.append(member)
            return
        had_room = group.has_room
        group.put(member)
        group.may_end_at = frozenset(end for end in group.may_end_at if end >= len(group.members))
        if group.is_complete:
            self._close(group, GroupState.COMPLETE)
        elif group.has_room != had_room:
            self._table.put(group)

    def _count_as_late(self, member: Member) -> None:
        """As a group of its own, so that a reader counts it and shows that it is done with it."""
        if self._table.size == ONLY_DECLARED:
            return
        group = self._begin(self._entry.stamp, self._table.size)
        self._table.assign(member, group.id)
        group.put(member)
        self._close(group, GroupState.LATE)

    def _close_named(self) -> None:
        assert self._entry.group is not None
        for group in filter(None, map(self._get, self._table.open_ids(self._entry.group))):
            if group.id < self._entry.stamp:  # Else it is the one that this very entry declares.
                self._close(group, GroupState.COMPLETE)

    def _close(self, group: Group, state: GroupState) -> None:
        running = group.running()
        for member in running:
            group.remove(member.rollout)
        if state is GroupState.COMPLETE:
            group.cancelling = running
        group.state, group.closed = state, self._entry.stamp
        self._table.put(group)


def _without(group: Group, rollout: int) -> Group:
    return replace(group, members={key: member for key, member in group.members.items() if key != rollout})
