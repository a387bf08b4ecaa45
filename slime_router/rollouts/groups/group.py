"""A group, its members, and when it is complete."""

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, field

from radix.clock import seconds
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
    follows: int = 0  # The rollout that its session had last, if that was in a group of this name.
    # The rollout that it follows gave no row, in a use that had all its members. So it is either a second try for that
    # use, or a member of the next.
    may_be_second_try: bool = False

    def ended_before_start_of(self, other: "Member") -> bool:
        return 0 < self.finished < other.rollout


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
    # Besides `size`, the numbers of members with which its use may end. It may be only the rest of a use, or have
    # counted both a member that failed and its second try.
    may_end_at: frozenset[int] = frozenset()

    @property
    def name(self) -> str:
        return str(self.group_id)

    @property
    def is_full(self) -> bool:
        return len(self.members) >= self.size

    @property
    def has_room(self) -> bool:
        """For a rollout that only names it."""
        return self.state is GroupState.OPEN and not self.sessions and not self.is_full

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
