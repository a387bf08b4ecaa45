"""Readers: whoever pages through the feed under a name. What all of them have passed is delivered."""

from collections.abc import Collection, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slime_router.core.advantages import Baseline
from slime_router.rollouts.cursors import Cursor
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.group import NO_GROUP, UNSCORED, Member, handouts_of
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.trajectories import TRAINABLE

TRAINER = "trainer"


class AdvantageOptions(Struct, frozen=True):
    """What of a reader's query decides the advantages."""

    wanted: Filter = Filter(status=TRAINABLE)
    normalize: bool = True
    baseline: Baseline = "mean"

    def filter_for(self, train: bool) -> Filter:
        """The reader's filter for any group, whichever groups it takes, and however old it is by now."""
        ages: dict[str, Any] = dict.fromkeys(("min_version", "max_staleness", "rolled_back"))
        return replace(self.wanted, train=train, group_id=None, metadata={}, mask_stale=False, **ages)


class Reader(Struct):
    """One name can read groups and single rollouts, and evaluations too. It then has a position for each."""

    name: str
    cursor: Cursor  # The last that it has confirmed.
    served: int  # The furthest position that a page has taken it to.
    read_at: float
    choice: AdvantageOptions = AdvantageOptions()
    lineage: str = ""  # That of the weights at its last page,
    began_at: int = 0  # and where its first page under that lineage began.

    @property
    def key(self) -> tuple[str, bool, bool]:
        return key_of(self.name, self.cursor)


def key_of(name: str, cursor: Cursor) -> tuple[str, bool, bool]:
    return name, bool(cursor.size), cursor.train


def stored_readers(database: Database) -> list[Reader]:
    return database.get("readers", list[Reader]) or []


def trainer_among(readers: Iterable[Reader], name: str | None = None) -> Reader | None:
    """The reader of training groups with this name. Without a name it is `trainer`, or else the only one."""
    of_groups = [reader for reader in readers if reader.cursor.size and reader.cursor.train]
    if name is None and len(of_groups) == 1:
        return of_groups[0]
    return next((reader for reader in of_groups if reader.name == (name or TRAINER)), None)


def least_size(readers: Iterable[Reader], train: bool) -> int:
    """With this many members, a named group is complete for some reader. 0 if none reads groups."""
    return min((one.cursor.size for one in readers if one.cursor.size and one.cursor.train == train), default=0)


def passed_by_all(tables: FeedTables, readers: Collection[Reader], rollouts: Iterable[int]) -> list[int]:
    """The rollouts that have a reader, and that no reader has still to pass. It blocks."""
    with tables.database.transaction():
        members = tables.members(rollouts).values()
        passed = {member.rollout for member in members if any(_waits_for(member, reader) for reader in readers)}
        for reader in readers:
            positions = _positions(tables, members, reader.cursor)
            behind = (member for member in members if positions.get(member.rollout, UNSCORED) > reader.cursor.position)
            passed -= {member.rollout for member in behind if _waits_for(member, reader)}
        return sorted(passed)


def _waits_for(member: Member, reader: Reader) -> bool:
    """A reader of evaluations holds nothing else back."""
    return reader.cursor.train or not member.train


def _positions(tables: FeedTables, members: Collection[Member], cursor: Cursor) -> dict[int, int]:
    """Where a reader meets each. One whose group is not complete has no position yet."""
    if not cursor.size:
        return {member.rollout: member.finished for member in members if member.finished}
    positions, waiting = {}, set()
    for member in members:
        if member.group_key != NO_GROUP and member.result == "rewarded" and member.train == cursor.train:
            waiting.add(member.group_key)
        elif member.ready:
            positions[member.rollout] = member.ready
    groups = tables.groups(waiting)
    for key, together in tables.members_of(groups).items():
        for handout in handouts_of(groups[key], together, cursor.size, cursor.since):
            positions |= {member.rollout: handout.position for member in handout.members}
    return positions
