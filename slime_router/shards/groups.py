"""Groups across shards. Their members are on any shard, and the first shard keeps the book of them all."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from slime_router.errors import RouterError
from slime_router.rollouts import sessions
from slime_router.rollouts.groups import views
from slime_router.rollouts.groups.book import Closed, ClosedGroups, GroupBook, Tables
from slime_router.rollouts.groups.demand import Demand, DemandMeter, Fate, Reading
from slime_router.rollouts.groups.group import Group, Member
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.log import Entry
from slime_router.rollouts.store.sqlite import SqliteFile
from slime_router.shards.peers import Shards
from slime_router.shards.reading import ShardReader
from slime_router.tasks import Background, Coalesced

logger = logging.getLogger(__name__)

FIRST_SHARD = 0
RETRY_SECONDS = 1


class OpenGroups(Struct):
    size: int | None
    first: int
    limit: int


class ShardGroups:
    def __init__(self, rollouts: Rollouts, reader: ShardReader, shards: Shards, background: Background) -> None:
        self._rollouts = rollouts
        self._shards = shards
        tables = Tables(self._read_file, self._write_file, rollouts.store.max_bytes * shards.count)
        self._book = GroupBook(tables, reader.ask, self._cancel_members)
        self._following = Coalesced(self._follow_declared, background)
        self._background = background
        self._look = shards.operation(self._look_here)
        self._meter = DemandMeter(rollouts.versions)
        self._note_reading = shards.operation(self._note_reading_here)
        self._demand = shards.operation(self._demand_here)
        self._closed = shards.operation(self._closed_groups_here)
        self._open = shards.operation(self._open_groups_here)
        self._declare = shards.operation(self._declare_group_here)
        self._close = shards.operation(self._close_group_here)
        self._is_in_complete = shards.operation(self._is_in_complete_group_here)
        self._follow = shards.operation(self._follow_declared_here)
        self._cancel = shards.operation(self._cancel_here)
        rollouts.on_logged = self._on_logged

    async def _read_file(self, work: Callable[[SqliteFile], Any]) -> Any:
        return await self._rollouts.store.read(lambda database: work(database.file))

    async def _write_file(self, work: Callable[[SqliteFile], Any]) -> Any:
        return await self._rollouts.store.write(lambda database: work(database.file))

    def start(self) -> None:
        """A group may have become complete just before this shard stopped."""
        self._following.request()

    def _on_logged(self, entry: Entry) -> None:
        """Spares are cancelled as soon as their group is complete, whether or not anyone reads."""
        if entry.details.declared and entry.details.result != "running":
            self._following.request()

    async def _follow_declared(self) -> None:
        while True:
            try:
                return await self._follow.at(FIRST_SHARD, None)
            except RouterError as error:
                logger.debug("groups cannot be brought up to date yet: %s", error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _follow_declared_here(self, _: None) -> None:
        await self._book.follow_declared()

    async def _cancel_members(self, members: list[Member]) -> None:
        by_shard = defaultdict(list)
        for member in members:
            by_shard[self._shards.owner(member.session)].append(member.rollout)
        for shard, rollouts in by_shard.items():
            await self._cancel.at(shard, rollouts)

    async def _cancel_here(self, rollouts: list[int]) -> None:
        await sessions.end(self._rollouts, rollouts, "cancelled")

    async def closed(self, asked: Closed) -> ClosedGroups:
        return await self._closed.at(FIRST_SHARD, asked)

    async def _closed_groups_here(self, asked: Closed) -> ClosedGroups:
        return await self._book.closed(asked)

    async def note_reading(self, reading: Reading) -> None:
        await self._note_reading.at(FIRST_SHARD, reading)

    async def _note_reading_here(self, reading: Reading) -> None:
        if not self._meter.is_the_trainers(reading):
            return
        self._meter.note(reading)
        if reading.fates:  # They are only for the viewer, so the trainer does not wait for their commit.
            self._background.spawn(self._book.note_fates(reading, self._count))

    def _count(self, fate: Fate) -> None:
        stats = self._rollouts.stats
        stats[f"groups_read.{fate.cause}"] += 1
        stats[f"group_rollouts.{fate.cause}"] += fate.rollouts
        stats[f"group_tokens.{fate.cause}"] += fate.sampled
        stats["identical_groups"] += fate.is_identical

    @property
    def wanted(self) -> int:
        """The groups that a trainer is waiting for. Only the first shard knows."""
        return self._meter.latest.wanted if self._meter.latest else 0

    async def look(self, asked: views.Look) -> views.Seen:
        return await self._look.at(FIRST_SHARD, asked)

    async def _look_here(self, asked: views.Look) -> views.Seen:
        return await views.look(self._book, asked)

    async def waiting_here(self) -> views.Waiting:
        """Other shards have none."""
        return await views.waiting(self._book) if self._shards.index == FIRST_SHARD else views.Waiting()

    async def demand(self) -> Demand:
        return await self._demand.at(FIRST_SHARD, None)

    async def _demand_here(self, _: None) -> Demand:
        """Groups that are taken during this call count twice, which errs towards starting fewer."""
        return self._meter.demand(await self._book.count_unread(self._meter.latest))

    async def open_groups(self, asked: OpenGroups) -> list[Group]:
        return await self._open.at(FIRST_SHARD, asked)

    async def _open_groups_here(self, asked: OpenGroups) -> list[Group]:
        return await self._book.open_groups(asked.size, asked.first, asked.limit)

    async def declare(self, name: str) -> int:
        """Close any unfinished group of this name. Returns an id for the next one."""
        return await self._declare.at(FIRST_SHARD, name)

    async def _declare_group_here(self, name: str) -> int:
        await self._book.begin_following_declared()
        stamp = await self._rollouts.log_closing(name)
        self._following.request()
        return stamp

    async def close(self, name: str) -> bool:
        """Returns whether the name is known."""
        return await self._close.at(FIRST_SHARD, name)

    async def _close_group_here(self, name: str) -> bool:
        if not await self._book.knows(name):
            return False
        await self._rollouts.log_closing(name)
        await self._book.catch_up_after_closing()
        return True

    async def is_in_complete_group(self, rollout: int) -> bool:
        return await self._is_in_complete.at(FIRST_SHARD, rollout)

    async def _is_in_complete_group_here(self, rollout: int) -> bool:
        return await self._book.is_in_complete_group(rollout)
