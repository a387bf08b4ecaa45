"""A group, and the rules for who belongs to it and when it is complete."""

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, field

from radix.clock import origin, seconds
from slime_router.rollouts.model import GroupId
from slime_router.versions import Weights


class GroupState(StrEnum):
    OPEN = "open"
    COMPLETE = "complete"
    INCOMPLETE = "incomplete"  # Its name was used again before it was complete.
    LATE = "late"  # Just one rollout, which got its reward after its own group had closed.


class Member(Struct, omit_defaults=True):
    rollout: int  # Its id, which is also the time at which it began.
    session: str = ""
    opened: bool = False  # It was in the group from its start, and did not only name it with its reward.
    began_under: Weights | None = None
    result: Literal["running", "rewarded", "failed"] = "running"
    finished: int = 0
    ended_under: str | None = None
    replaces: int = 0  # An earlier rollout of its session, whose place in the group it took.


class Group(Struct, omit_defaults=True, kw_only=True):
    id: int
    group_id: GroupId
    train: bool
    size: int
    sessions: int = 0  # Of a group that a trainer declared: `size` and the spares. 0 if it is only named.
    state: GroupState = GroupState.OPEN
    closed: int = 0  # The stamp of the log entry that ended its being open.
    members: dict[int, Member] = field(default_factory=dict)  # By rollout. Once it is closed, only those that ended.
    fate: str = ""  # Once a trainer has read it: `taken`, or why it was skipped.
    ended: int = 0
    rewarded: int = 0
    cancelling: list[Member] = field(default_factory=list)  # They were running when it closed.
    # It may be only the rest of a use whose first members were given up. Then that use ends with this many members.
    may_end_at: frozenset[int] = frozenset()

    @property
    def name(self) -> str:
        return str(self.group_id)

    @property
    def has_room(self) -> bool:
        """For a rollout that only names it."""
        return self.state is GroupState.OPEN and not self.sessions and len(self.members) < self.size

    @property
    def is_complete(self) -> bool:
        if self.sessions:
            return self.rewarded >= self.size or self.ended >= self.sessions
        return self.ended >= self.size

    def put(self, member: Member) -> None:
        self.remove(member.rollout)
        self.members[member.rollout] = member
        self._count(member, +1)

    def remove(self, rollout: int) -> None:
        if rollout in self.members:
            self._count(self.members.pop(rollout), -1)

    def _count(self, member: Member, sign: int) -> None:
        if member.result != "running":
            self.ended += sign
        if member.result == "rewarded":
            self.rewarded += sign

    def running(self) -> list[Member]:
        return [member for member in self.members.values() if member.result == "running"]

    def described(self, now: float) -> dict[str, Any]:
        """As one that is open."""
        return {
            "group_id": self.group_id,
            "train": self.train,
            "size": self.size,
            "age": now - seconds(self.id),
            "rewarded": self.rewarded,
            "failed": self.ended - self.rewarded,
            "waiting_for": [member.session or None for member in self.running()],
            "missing": max((self.sessions or self.size) - len(self.members), 0),
        }


Use = Literal["same", "earlier", "later"]


def use_of(newcomer: Member, group: Group, previous: Group | None) -> Use:
    """Whether a rollout that names a group belongs to this use of the name. `previous` is the use before this one.

    Under the same weights only the order of opening keeps uses apart.
    """
    if len(group.members) in group.may_end_at and _may_follow(newcomer, group):
        return "later"
    members = list(group.members.values()) if _may_differ(newcomer, group) else []
    earlier = [member for member in members if member.rollout < newcomer.rollout]
    later = [member for member in members if member.rollout > newcomer.rollout]
    if _are_apart(earlier, newcomer, previous):
        return "later"
    if any(_are_apart([newcomer], member, previous) for member in later):
        return "earlier"
    return "same"


def _may_follow(newcomer: Member, group: Group) -> bool:
    """False only if it was started together with the group's members."""
    has_outlived = any(0 < member.finished < newcomer.rollout for member in group.members.values())
    return has_outlived or _may_differ(newcomer, group)


def possible_ends(given_up: Group, newcomer: Member) -> frozenset[int]:
    """For the group that a newcomer begins: `may_end_at`, should it belong with those before it after all."""
    if all(_was_outlived(member, newcomer) for member in given_up.members.values()):
        return frozenset()
    count = len(given_up.members)
    return frozenset(end - count for end in (given_up.size, *given_up.may_end_at) if end > count)


def _was_outlived(earlier: Member, later: Member) -> bool:
    """It finished, and then the weights moved."""
    has_moved = later.began_under is not None and earlier.ended_under != later.began_under.version
    return 0 < earlier.finished < later.rollout and has_moved


def _may_differ(newcomer: Member, group: Group) -> bool:
    """Whoever is like the last to join is like the rest, which spares a look at each of them."""
    last = next(reversed(group.members.values()), None)
    return last is not None and last.began_under != newcomer.began_under


def _are_apart(earlier: list[Member], later: Member, previous: Group | None) -> bool:
    weights = later.began_under
    if weights is None:
        return False
    if any(_is_of_an_earlier_epoch(member, later) for member in earlier):
        return True
    older = [member for member in earlier if member.began_under and member.began_under.version != weights.version]
    if not older:
        return False
    # A trainer starts a group for one version. So these were either left over from the use before, ...
    if previous is not None and all(not previous.closed or member.rollout < previous.closed for member in older):
        return True
    # ... or they finished, and then the weights moved.
    outlived = [_was_outlived(member, later) for member in earlier]
    if later.opened and previous is None:
        # A trainer with few sandboxes opens a group bit by bit. Had it begun another, `straddles` will show that.
        return all(outlived)
    return any(outlived)


def _is_of_an_earlier_epoch(earlier: Member, later: Member) -> bool:
    if earlier.began_under is None or later.began_under is None:
        return False
    if origin(earlier.rollout) == origin(later.rollout):
        return earlier.began_under.epoch != later.began_under.epoch
    differs = earlier.began_under.epoch != later.began_under.epoch
    return differs and seconds(earlier.rollout) < later.began_under.epoch_began


def straddles(full: Group, newcomer: Member) -> bool:
    """Whether a full group's last members may belong with a rollout that found no room in it, not with its first."""
    if full.state is not GroupState.OPEN or full.sessions or newcomer.began_under is None:
        return False
    versions = {member.began_under.version for member in full.members.values() if member.began_under}
    return len(versions) > 1 and newcomer.began_under.version in versions
