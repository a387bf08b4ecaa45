"""The feed: the finished rollouts and groups of all shards, in the one order that cursors go by.

The first shard keeps it up to date with every shard's log. Whoever reads a folder works on a copy.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from slime_router.errors import RouterError
from slime_router.rollouts.cursors import NOW, START, Cursor
from slime_router.rollouts.groups.group import NO_GROUP, Handout, handout_of, handouts_of
from slime_router.rollouts.groups.grouper import take_in
from slime_router.rollouts.groups.table import FeedState, FeedTables
from slime_router.rollouts.queries import Ask, Logged, in_order
from slime_router.rollouts.store.database import Database

T = TypeVar("T")

DEFAULT_SIZE = 8
ENTRIES_AT_ONCE = 500
# An entry is taken in only once no shard can still log an earlier one, which takes about one commit.
SETTLE_SECONDS, SETTLE_TRIES = 0.02, 25

OnDatabase = Callable[[Callable[[Database], Any]], Awaitable[Any]]


class OtherStore(RouterError):
    def __init__(self, cursor: Cursor, where: str = "") -> None:
        advice = f"that store is {where}, so start the router with that as --data-dir" if where else "find that store"
        super().__init__(f"the cursor {cursor} was not given by this store: {advice}, or read with no cursor", 409)
        self.cursor = cursor


class Next(Struct):
    """Asks for what follows a cursor."""

    cursor: Cursor
    rollouts: int  # About how many to look at.
    among: list[int] | None = None  # Only these rollouts, each on its own.


class Stretch(NamedTuple):
    handouts: list[Handout]
    end: int  # The position up to which these are all.
    more: bool


class Feed:
    def __init__(self, read: OnDatabase, write: OnDatabase, ask: Ask, room: Callable[[], float]) -> None:
        self._read, self._write = read, write
        self._ask = ask
        self._room = room
        self._updating = asyncio.Lock()
        self._updates_begun = self._last_update_done = 0

    async def read(self, work: Callable[[FeedTables], T]) -> T:
        """`work` sees the feed as it was at one moment."""

        def read(database: Database) -> T:
            with database.transaction():
                return work(FeedTables(database))

        result: T = await self._read(read)
        return result

    async def catch_up(self) -> None:
        """Take in all that was logged before this call. Callers that wait together share one update."""
        begun_before = self._updates_begun
        async with self._updating:
            if self._last_update_done <= begun_before:
                self._updates_begun += 1
                await self._update()
                self._last_update_done = self._updates_begun

    async def _update(self) -> None:
        began, waits = None, 0
        while True:
            answers = await self._ask(Logged((await self.read(FeedTables.state)).marks, ENTRIES_AT_ONCE))
            began = began or max(found.settled for found in answers)
            entries, more = in_order(answers)
            if entries:
                await self._write(lambda database: take_in(FeedTables(database), entries, self._room()))  # noqa: B023
            is_held_back = len(entries) < sum(len(found.entries) for found in answers)
            if not (more or is_held_back) or (entries and entries[-1][1].stamp >= began) or waits == SETTLE_TRIES:
                return
            if not more:
                waits += 1
                await asyncio.sleep(SETTLE_SECONDS)


def place_cursor(state: FeedState, text: str | None, size: int, train: bool, started: int = 0) -> Cursor:
    """Where a request goes on from. Without a cursor, that is where the router `started`."""
    if not text or text == START:
        since = 0 if text else started
        return Cursor(since, size, train, since, state.store_name)
    if text == NOW:
        return Cursor(state.position, size, train, started, state.store_name)
    cursor = Cursor.parse(text)
    if cursor.size != size:
        wanted = f"groups of size {size}" if size else "finished=true"
        raise RouterError(f"{text!r:.80} is not a cursor that was given for {wanted}")
    require_own(state, cursor)
    return cursor._replace(train=train, store_name=state.store_name)


def require_own(state: FeedState, cursor: Cursor) -> None:
    """A copy of a store has the same name, but not the positions that the other has reached since."""
    is_named_alike = cursor.store_name == state.store_name or (
        not cursor.store_name and cursor.position <= state.unnamed_until
    )
    if not is_named_alike or cursor.position > state.position:
        raise OtherStore(cursor)


def stretch_after(tables: FeedTables, asked: Next) -> Stretch:
    cursor, present = asked.cursor, tables.state().position
    if cursor.size:
        return _groups_after(tables, cursor, present, asked.rollouts)
    if asked.among is None:
        members = tables.members_after("finished", cursor.position, present, asked.rollouts)
    else:
        members = [one for one in tables.members(asked.among).values() if cursor.position < one.finished <= present]
        members.sort(key=lambda member: member.finished)
    end = members[-1].finished if len(members) >= asked.rollouts else present
    return Stretch([handout_of(one, one.finished, "complete", cursor.since) for one in members], end, end < present)


def _groups_after(tables: FeedTables, cursor: Cursor, present: int, limit: int) -> Stretch:
    """A group is handed out where one of its members became ready, or where it was closed."""
    closed = tables.closed_after(cursor.position, present, limit)
    end = closed[-1].closed if len(closed) == limit else present
    members = tables.members_after("ready", cursor.position, end, limit)
    if len(members) >= limit:
        end = members[-1].ready
    groups = tables.groups(member.group_key for member in members)
    groups |= {group.id: group for group in tables.closed_after(cursor.position, end)}
    alone = (one for one in members if one.group_key == NO_GROUP and one.result == "rewarded")
    handouts = [handout_of(member, member.ready, "ungrouped", cursor.since) for member in alone]
    members_of = tables.members_of(groups)
    for group in groups.values():
        own = handouts_of(group, members_of[group.id], cursor.size, cursor.since)
        handouts += [handout for handout in own if cursor.position < handout.position <= end]
    return Stretch(sorted(handouts, key=lambda handout: handout.position), end, end < present)


def lowest_rewards(tables: FeedTables, rollouts: list[int]) -> dict[int, float]:
    """For each of these rollouts that is in a group, the lowest reward in that group so far."""
    members = tables.members(rollouts).values()
    groups, members_of = (
        tables.groups(one.group_key for one in members),
        tables.members_of(one.group_key for one in members),
    )
    lowest = {}
    for member in members:
        if member.group_key in groups:
            closed = groups[member.group_key].closed
            in_time = (one for one in members_of[member.group_key] if not one.is_late and not 0 < closed < one.ended)
            lowest[member.rollout] = min((one.reward for one in in_time if one.reward is not None), default=0.0)
    return lowest
