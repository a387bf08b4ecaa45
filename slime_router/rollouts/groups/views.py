"""The trainer's own groups, for the viewer and the metrics. Nothing here counts as reading them. Every call blocks."""

import time
from typing import Any

from msgspec import Struct

from slime_router.rollouts.groups.group import NO_GROUP, FeedGroup, Member
from slime_router.rollouts.groups.readers import AdvantageOptions, stored_readers, trainer_among
from slime_router.rollouts.groups.table import FeedTables

MOST_USES = 50


class GroupQuery(Struct):
    size: int | None = None  # Default: the trainer's.
    rollouts: list[int] = []
    name: str | None = None  # The latest groups of this name, and any that has one of the `rollouts`.
    verdicts: bool = False


class NamedGroup(Struct):
    """One group of a name. Only a name that is declared can have several."""

    group: FeedGroup
    state: str
    rollouts: list[int]


class GroupOverview(Struct):
    size: int = 0  # 0 if no reader has said one.
    choice: AdvantageOptions = AdvantageOptions()
    group_of: dict[int, int] = {}
    uses: list[NamedGroup] = []
    verdicts: dict[int, str] = {}  # For each group that trains: its result, or else its state.


def state_of(group: FeedGroup, size: int) -> str:
    if group.result in ("incomplete", "late"):
        return group.result
    if not (group.size or size or group.closed):
        return "unsized"
    if not group.size and group.joined > size > 0:
        return "overfull"
    return "complete" if group.is_complete(size) else "open"


def overview(tables: FeedTables, asked: GroupQuery) -> GroupOverview:
    trainer = trainer_among(stored_readers(tables.database))
    found = GroupOverview(
        asked.size or (trainer.cursor.size if trainer else 0), trainer.choice if trainer else AdvantageOptions()
    )
    members = tables.members(asked.rollouts).values()
    groups = tables.groups(member.group_key for member in members)
    for member in members:
        if member.group_key != NO_GROUP and _is_in(groups[member.group_key], member):
            found.group_of[member.rollout] = member.group_key
    if asked.name is not None:
        groups = {group.id: group for group in tables.latest_named(asked.name, MOST_USES)} | groups
        members_of = tables.members_of(groups)
        for group in groups.values():
            rollouts = [one.rollout for one in members_of[group.id] if one.rollout > 0 and _is_in(group, one)]
            found.uses.append(NamedGroup(group, state_of(group, found.size), rollouts))
    if asked.verdicts:
        found.verdicts = {one.id: one.result or state_of(one, found.size) for one in tables.all_groups() if one.train}
    return found


def _is_in(group: FeedGroup, member: Member) -> bool:
    return not member.is_late and (not group.closed or 0 < member.ended <= group.closed)


def open_groups(tables: FeedTables, size: int, first: int, limit: int) -> dict[int, dict[str, Any]]:
    """The open groups by id, oldest first. Without a `size`, only declared groups can be said to wait."""
    groups, now = tables.open_groups(size, first, limit), time.time()
    members_of = tables.members_of(group.id for group in groups)
    return {group.id: group.described(members_of[group.id], size, now) for group in groups}
