"""Groups and their members as the feed holds them, and what a reader gets of each.

A position is a place in the feed. It is close to the stamp of the log entry that it came from, and 0 means "not yet".
"""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from radix.clock import seconds
from slime_router.rollouts.model import GroupId
from slime_router.rollouts.store.log import Result

NO_GROUP = 0
UNSCORED = 2**63 - 1  # The position of a member that waits for its teacher.

# Only `complete` is handed out. `overfull` is an error, and the others are counted.
Verdict = Literal["complete", "overfull", "late", "incomplete", "ungrouped", "earlier"]


class Member(Struct, array_like=True, gc=False):
    """A rollout that has ended, or that is in a group. A negative id holds the place of one that has left its group."""

    rollout: int
    group_key: int = NO_GROUP
    train: bool = True
    session: str = ""
    owner: bytes = b""
    result: Result = "running"
    reward: float | None = None
    ended: int = 0  # From here on it counts toward its group's size,
    ready: int = 0  # and from here on its group need not wait for it.
    finished: int = 0  # Where a reader of single rollouts gets it.
    gone: int = 0  # Numbers those that have left the store.
    is_late: bool = False  # It has no place in its declared group: it came after the end, or a second try took it.
    is_delivered: bool = False
    ended_by_router: bool = False
    is_of_format_2: bool = False

    def is_from_before(self, since: int) -> bool:
        """Whether nobody has ended it since. A timeout does not show that its experiment is still going on."""
        return abs(self.rollout) < since and (self.ended < since or self.ended_by_router)


class FeedGroup(Struct, array_like=True, gc=False):
    id: int
    name: str
    group_id: GroupId  # The name as it was given.
    train: bool
    size: int = 0  # 0 if it is only named. Each reader then says the size.
    sessions: int = 0  # Of a declared group: `size` and the spares.
    closed: int = 0  # Where a declared group became complete, or where a trainer closed the group.
    # Counts of its members.
    joined: int = 0
    ended: int = 0
    rewarded: int = 0
    unscored: int = 0
    last: int = 0  # The latest position at which it can be handed out.
    result: str = ""  # Once the trainer has read it: `taken`, or why it was skipped.
    is_forgotten: bool = False  # The feed has let go of some of its members, which had left the store.

    def count(self, member: Member, sign: int) -> None:
        if member.is_late:
            return
        self.joined += sign
        self.ended += sign * bool(member.ended)
        self.rewarded += sign * (member.result == "rewarded")
        self.unscored += sign * (member.ready == UNSCORED)

    def is_complete(self, size: int) -> bool:
        """`size` is a reader's, or 0 if none has said one."""
        return bool(self.closed) or (not self.size and 0 < size <= self.ended)

    def described(self, members: list[Member], size: int, now: float) -> dict[str, Any]:
        """As one that is open."""
        return {
            "group_id": self.group_id,
            "train": self.train,
            "size": self.size or size,
            "age": now - seconds(self.id),
            "rewarded": self.rewarded,
            "failed": self.ended - self.rewarded,
            "waiting_for": [one.session or None for one in members if not one.ended and not one.is_late],
            "missing": max((self.sessions or size) - self.joined, 0),
        }


class Handout(Struct, array_like=True, gc=False):
    """What a reader meets at one position: a group, or a single rollout."""

    position: int
    verdict: Verdict
    train: bool
    members: list[Member]  # In the order of ending.
    group: FeedGroup | None = None


def handouts_of(group: FeedGroup, members: list[Member], size: int, since: int = 0) -> Iterator[Handout]:
    """All that a reader of this `size` meets of a group so far. `since` is its cursor's."""
    for together in [members] if group.size else _apart(members, size, since):
        for handout in _handouts(group, together, size, since):
            if all(member.is_from_before(since) for member in handout.members) and group.id < since:
                handout.verdict = "earlier"
            yield handout


def _apart(members: list[Member], size: int, since: int) -> list[list[Member]]:
    """The rollouts of one name are one group. But those of an earlier experiment never join this one's.

    And up to format 2, each `size` rollouts of a name that finished were a group.
    """
    old = sorted((member for member in members if member.is_of_format_2), key=lambda member: member.ended)
    grouped = len(old) - len(old) % size
    rest = old[grouped:] + [member for member in members if not member.is_of_format_2]
    parts = [old[first : first + size] for first in range(0, grouped, size)]
    parts.append([member for member in rest if abs(member.rollout) < since])
    parts.append([member for member in rest if abs(member.rollout) >= since])
    return list(filter(None, parts))


def _handouts(group: FeedGroup, members: list[Member], size: int, since: int) -> Iterator[Handout]:
    ended = sorted((member for member in members if member.ended), key=lambda member: member.ended)
    completed = group.closed
    if not group.size:
        if group.closed < since <= abs(members[0].rollout):  # An earlier experiment closed its own group.
            completed = 0
        if len(ended) >= size:
            completed = min(ended[size - 1].ended, completed or UNSCORED)
    if not completed and not group.is_forgotten:
        return
    is_overfull = not group.size and len(members) > size
    counted = [member for member in ended if member.ended <= completed and not member.is_late]
    if group.is_forgotten:
        counted = []
    else:
        verdict: Verdict = "overfull" if is_overfull else "complete"
        if group.result == "incomplete" or group.result == "late":  # As format 3 had decided.
            verdict = "late" if group.result == "late" else "incomplete"
        yield Handout(max([completed, *(member.ready for member in counted)]), verdict, group.train, counted, group)
    in_time = {member.rollout for member in counted}
    for member in ended:
        if member.rollout not in in_time and (is_overfull or member.result == "rewarded"):
            yield Handout(member.ready, "overfull" if is_overfull else "late", group.train, [member], group)


def handout_of(member: Member, position: int, verdict: Verdict, since: int) -> Handout:
    """A rollout on its own."""
    return Handout(position, "earlier" if member.is_from_before(since) else verdict, member.train, [member])
