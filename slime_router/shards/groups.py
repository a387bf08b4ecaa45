"""Groups and readers across shards. Members are on any shard, and the first shard has the feed of them all."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from slime_router.errors import RouterError
from slime_router.rollouts import sessions
from slime_router.rollouts.groups import views
from slime_router.rollouts.groups.delivery import Delivery
from slime_router.rollouts.groups.feed import DEFAULT_SIZE, Feed, Next, Stretch, lowest_rewards, stretch_after
from slime_router.rollouts.groups.readers import least_size
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.keys import Authority
from slime_router.rollouts.model import State
from slime_router.rollouts.retention import Readers
from slime_router.rollouts.rewards import InFeed
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.log import Entry
from slime_router.shards.peers import Shards
from slime_router.shards.reading import ShardQueries
from slime_router.tasks import Background, Coalesced

logger = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_SECONDS = 1
FOLLOW_SECONDS = 0.5  # While nobody reads, the feed is at most this far behind.


class OpenGroups(Struct):
    size: int | None
    first: int
    limit: int


class Closing(Struct):
    name: str
    authority: Authority


class ShardGroups:
    def __init__(self, rollouts: Rollouts, queries: ShardQueries, shards: Shards, background: Background) -> None:
        self._rollouts = rollouts
        self._shards = shards
        self.feed = Feed(rollouts.queries.run, rollouts.store.write, queries.ask, lambda: rollouts.store.max_bytes)
        delivery = self.delivery = Delivery(rollouts, self.feed)
        self._following = Coalesced(self._follow, background)
        self._following_soon = Coalesced(self._follow_soon, background)
        self._cancel = shards.operation(self._cancel_here)
        # Each of these runs on the first shard.
        self._catch_up = shards.on_first(self._catch_up_here)
        self.next = shards.on_first(self._next_here)
        self.note_reading = shards.on_first(delivery.note_reading)
        self.lowest_rewards = shards.on_first(self._lowest_rewards_here)
        self.in_feed = shards.on_first(self._in_feed_here)
        self.look = shards.on_first(self._look_here)
        self.open_groups = shards.on_first(self._open_groups_here)
        self.declare = shards.on_first(self._declare_group_here)
        self.close = shards.on_first(self._close_group_here)
        self.begin = shards.on_first(delivery.begin)
        self.confirm = shards.on_first(delivery.confirm)
        self.readers = shards.on_first(self._readers_here)
        self.forget_reader = shards.on_first(delivery.forget_reader)
        self.demand = shards.on_first(delivery.demand)
        self.store_name = shards.on_first(self._store_name_here)
        rollouts.retention.readers = Readers(
            shards.on_first(delivery.horizon),
            shards.on_first(delivery.passed),
            shards.on_first(delivery.why_undelivered),
        )
        rollouts.on_logged = self._on_logged

    def start(self) -> None:
        """A group may have become complete just before this shard stopped."""
        self._following.request()

    def _on_logged(self, entry: Entry) -> None:
        """Spares are cancelled as soon as their group is complete, whether or not anyone reads."""
        declared = entry.details.declared
        may_end_spares = declared and declared.sessions > declared.size and entry.details.result != "running"
        (self._following if may_end_spares else self._following_soon).request()

    async def until_current(self) -> None:
        """It is safe to give up waiting."""
        await asyncio.shield(self._following.request())

    async def _follow_soon(self) -> None:
        await asyncio.sleep(FOLLOW_SECONDS)
        self._following.request()

    async def _follow(self) -> None:
        while True:
            try:
                taken_in = (await self._catch_up(None)).get(self._shards.index, 0)
                break
            except RouterError as error:
                logger.debug("the feed cannot be brought up to date yet: %s", error)
                await asyncio.sleep(RETRY_SECONDS)
        self._rollouts.prune_log(taken_in)

    async def _catch_up_here(self, _: None) -> dict[int, int]:
        """Also cancels the members that no group needs. Returns how much of each shard's log has been taken in."""
        await self.feed.catch_up()
        by_shard = defaultdict(list)
        for member in await self.feed.read(FeedTables.to_cancel):
            by_shard[self._shards.owner(member.session)].append(member.rollout)
        for shard, rollouts in by_shard.items():
            await self._cancel.at(shard, rollouts)
        return (await self.feed.read(FeedTables.state)).marks

    async def _cancel_here(self, rollouts: list[int]) -> None:
        await sessions.end(self._rollouts, rollouts, State.CANCELLED)

    async def _current(self, work: Callable[[FeedTables], T]) -> T:
        await self.feed.catch_up()
        return await self.feed.read(work)

    async def _next_here(self, asked: Next) -> Stretch:
        return await self._current(lambda tables: stretch_after(tables, asked))

    async def _lowest_rewards_here(self, rollouts: list[int]) -> dict[int, float]:
        return await self._current(lambda tables: lowest_rewards(tables, rollouts))

    async def _look_here(self, asked: views.Look) -> views.Seen:
        await self._rollouts.store.read(lambda database: None)  # Which waits for the fates of the last page.
        return await self._current(lambda tables: views.look(tables, asked))

    async def _store_name_here(self, _: None) -> str:
        return (await self.feed.read(FeedTables.state)).store_name

    async def _readers_here(self, _: None) -> list[dict[str, Any]]:
        await self.feed.catch_up()
        return await self.delivery.described()

    async def _open_groups_here(self, asked: OpenGroups) -> dict[int, dict[str, Any]]:
        trainer = self.delivery.trainer()
        size = asked.size or (trainer.cursor.size if trainer else DEFAULT_SIZE)
        return await self._current(lambda tables: views.open_groups(tables, size, asked.first, asked.limit))

    async def _in_feed_here(self, rollout: int) -> InFeed:
        readers = list(self.delivery.readers.values())

        def is_in_complete_group(tables: FeedTables) -> bool:
            groups = tables.groups(member.group_key for member in tables.members([rollout]).values())
            return any(group.is_complete(least_size(readers, group.train)) for group in groups.values())

        return InFeed(await self._current(is_in_complete_group), bool(await self.delivery.passed([rollout])))

    async def _declare_group_here(self, closing: Closing) -> int:
        """Close any unfinished group of this name. Returns an id for the next one."""
        readers = list(self.delivery.readers.values())

        def owners(tables: FeedTables) -> set[bytes]:
            groups = [group for group in tables.joinable([closing.name]) if not group.closed]
            members_of, owners = tables.members_of(group.id for group in groups), set()
            for group in groups:
                is_open = not group.is_complete(least_size(readers, group.train))
                owners |= {member.owner for member in members_of[group.id] if is_open or not member.ended}
            return owners

        unfinished = await self._current(owners)
        for owner in unfinished or {b""}:
            closing.authority.require(owner, f"the group {closing.name!r:.80}")
        stamp = await self._rollouts.log_closing(closing.name)
        if unfinished:
            await self._catch_up_here(None)
        return stamp

    async def _close_group_here(self, closing: Closing) -> bool:
        """Returns whether the name is known."""
        if not await self._current(lambda tables: tables.latest_named(closing.name, 1)):
            return False
        await self._declare_group_here(closing)
        return True
