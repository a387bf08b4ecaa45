"""The feed: the finished rollouts and groups of all shards, in the one order that cursors go by.

The first shard keeps it up to date with every shard's log. Whoever reads a folder works on a copy.
"""

import asyncio
import heapq
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from slime_router.core.errors import RouterError
from slime_router.rollouts.cursors import NOW, START, Cursor
from slime_router.rollouts.groups import views
from slime_router.rollouts.groups.group import NO_GROUP, Handout, handout_of, handouts_of
from slime_router.rollouts.groups.grouper import take_in
from slime_router.rollouts.groups.table import FeedState, FeedTables
from slime_router.rollouts.queries import NEVER, LogBatch, Queries
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.log import Entry
from slime_router.rollouts.store.writer import Store
from slime_router.shards.operations import Sharded, on_first

T = TypeVar("T")

DEFAULT_SIZE = 8
ENTRIES_AT_ONCE = 500
# An entry is taken in only once no shard can still log an earlier one, which takes about one commit.
SETTLE_SECONDS, SETTLE_TRIES = 0.02, 25


class OtherStore(RouterError):
    def __init__(self, cursor: Cursor, where: str = "") -> None:
        advice = f"that store is {where}, so start the router with that as --data-dir" if where else "find that store"
        super().__init__(f"the cursor {cursor} was not given by this store: {advice}, or read with no cursor", 409)
        self.cursor = cursor


class Stretch(NamedTuple):
    handouts: list[Handout]
    end: int  # The position up to which these are all.
    more: bool


class FeedQueries(Sharded, ABC):
    """What pages and the viewer ask of the feed. Nothing here counts as reading it."""

    @abstractmethod
    async def current(self, work: Callable[[FeedTables], T]) -> T:
        """Run `work` on the feed, once that has taken in the logs."""

    @on_first
    async def after(self, cursor: Cursor, limit: int, among: list[int] | None) -> Stretch:
        return await self.current(lambda tables: stretch_after(tables, cursor, limit, among))

    @on_first
    async def lowest_rewards(self, rollouts: list[int]) -> dict[int, float]:
        return await self.current(lambda tables: _lowest_rewards(tables, rollouts))

    @on_first
    async def overview(self, query: views.GroupQuery) -> views.GroupOverview:
        return await self.current(lambda tables: views.overview(tables, query))


class Feed(FeedQueries):
    """A running router's feed."""

    def __init__(self, queries: Queries, store: Store) -> None:
        super().__init__(queries.shards)
        self._queries = queries
        self._store = store
        self._updating = asyncio.Lock()
        self._updates_begun = self._last_update_done = 0

    async def read(self, work: Callable[[FeedTables], T]) -> T:
        """`work` sees the feed as it was at one moment."""

        def read(database: Database) -> T:
            with database.transaction():
                return work(FeedTables(database))

        return await self._queries.reader.run(read)

    async def current(self, work: Callable[[FeedTables], T]) -> T:
        await self.catch_up()
        return await self.read(work)

    @on_first
    async def overview(self, query: views.GroupQuery) -> views.GroupOverview:
        await self._store.read(lambda database: None)  # This waits until the last page's results are stored.
        return await super().overview(query)

    async def catch_up(self) -> None:
        """Take in all that was logged before this call. Callers that wait together share one update."""
        begun_before = self._updates_begun
        async with self._updating:
            if self._last_update_done <= begun_before:
                self._updates_begun += 1
                await self._update()
                self._last_update_done = self._updates_begun

    async def _update(self) -> None:
        began, waits, store = None, 0, self._store
        while True:
            logs = await self._queries.logged((await self.read(FeedTables.state)).offsets, ENTRIES_AT_ONCE)
            began = began or max(log.settled for log in logs)
            entries, more = _in_order(logs)
            if entries:
                await store.write(lambda database: take_in(FeedTables(database), entries, store.max_bytes))  # noqa: B023
            is_held_back = len(entries) < sum(len(log.entries) for log in logs)
            if not (more or is_held_back) or (entries and entries[-1][1].stamp >= began) or waits == SETTLE_TRIES:
                return
            if not more:
                waits += 1
                await asyncio.sleep(SETTLE_SECONDS)


def _in_order(logs: list[LogBatch]) -> tuple[list[tuple[int, Entry]], bool]:
    """The entries, each with its shard, as far as no earlier one can still come. Also says whether more are waiting."""
    unfinished = [log for log in logs if not log.is_last]
    horizon = min([NEVER, *(log.entries[-1].stamp for log in unfinished)])
    settled = min(log.settled for log in logs) if len(logs) > 1 else NEVER
    by_shard = [[(shard, entry) for entry in log.entries] for shard, log in enumerate(logs)]
    merged = heapq.merge(*by_shard, key=lambda pair: pair[1].stamp)
    entries = [(shard, entry) for shard, entry in merged if entry.stamp <= min(horizon, settled)]
    return entries, bool(unfinished) and horizon <= settled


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


def stretch_after(tables: FeedTables, cursor: Cursor, limit: int, among: list[int] | None = None) -> Stretch:
    """What follows a cursor, looking at about `limit` rollouts. With `among`, only those count, each on its own."""
    present = tables.state().position
    if cursor.size:
        return _groups_after(tables, cursor, present, limit)
    if among is None:
        members = tables.members_after("finished", cursor.position, present, limit)
    else:
        members = [one for one in tables.members(among).values() if cursor.position < one.finished <= present]
        members.sort(key=lambda member: member.finished)
    end = members[-1].finished if len(members) >= limit else present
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


def _lowest_rewards(tables: FeedTables, rollouts: list[int]) -> dict[int, float]:
    """The lowest reward so far in the group of each of these rollouts."""
    members = tables.members(rollouts).values()
    groups = tables.groups(one.group_key for one in members)
    members_of = tables.members_of(groups)
    lowest = {}
    for member in members:
        if member.group_key in groups:
            closed = groups[member.group_key].closed
            in_time = (one for one in members_of[member.group_key] if not one.is_late and not 0 < closed < one.ended)
            lowest[member.rollout] = min((one.reward for one in in_time if one.reward is not None), default=0.0)
    return lowest
