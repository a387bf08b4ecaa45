"""Groups and readers across shards. Members are on any shard, and the first shard has the feed of them all."""

import asyncio
import logging
from collections import defaultdict
from typing import Any

from slime_router.core.errors import RouterError
from slime_router.core.tasks import Background, Coalesced
from slime_router.rollouts import sessions
from slime_router.rollouts.groups import views
from slime_router.rollouts.groups.delivery import Delivery
from slime_router.rollouts.groups.feed import DEFAULT_SIZE, Feed
from slime_router.rollouts.groups.readers import least_size
from slime_router.rollouts.groups.runs import Runs
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.keys import Authority
from slime_router.rollouts.model import State
from slime_router.rollouts.queries import Queries
from slime_router.rollouts.rewards import InFeed
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.log import Entry
from slime_router.shards.operations import Sharded, on_chosen, on_first

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1
FOLLOW_SECONDS = 0.5  # While nobody reads, the feed is at most this far behind.


class Groups(Sharded):
    def __init__(self, rollouts: Rollouts, queries: Queries, background: Background) -> None:
        super().__init__(queries.shards)
        self._rollouts = rollouts
        self.feed = Feed(queries, rollouts.store)
        self.delivery = rollouts.retention.readers = Delivery(rollouts, self.feed)
        self.runs = Runs(rollouts, self.feed, self.delivery)
        self._following = Coalesced(self._follow, background)
        self._following_soon = Coalesced(self._follow_soon, background)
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
        """Wait until the feed is up to date. The caller may give up waiting."""
        await asyncio.shield(self._following.request())

    async def _follow_soon(self) -> None:
        await asyncio.sleep(FOLLOW_SECONDS)
        self._following.request()

    async def _follow(self) -> None:
        while True:
            try:
                taken_in = (await self._catch_up()).get(self.shards.index, 0)
                break
            except RouterError as error:
                logger.debug("the feed cannot be brought up to date yet: %s", error)
                await asyncio.sleep(RETRY_SECONDS)
        self._rollouts.prune_log(taken_in)

    @on_first
    async def _catch_up(self) -> dict[int, int]:
        """Also cancels the members that no group needs. Returns how much of each shard's log has been taken in."""
        await self.feed.catch_up()
        by_shard = defaultdict(list)
        for member in await self.feed.read(FeedTables.to_cancel):
            by_shard[self.shards.owner(member.session)].append(member.rollout)
        for shard, rollouts in by_shard.items():
            await self._cancel(shard, rollouts)
        return (await self.feed.read(FeedTables.state)).offsets

    @on_chosen
    async def _cancel(self, rollouts: list[int]) -> None:
        await sessions.end(self._rollouts, rollouts, State.CANCELLED)

    @on_first
    async def store_name(self) -> str:
        return (await self.feed.read(FeedTables.state)).store_name

    @on_first
    async def open_groups(self, size: int | None, first: int, limit: int) -> dict[int, dict[str, Any]]:
        trainer = self.delivery.trainer()
        size = size or (trainer.cursor.size if trainer else DEFAULT_SIZE)
        return await self.feed.current(lambda tables: views.open_groups(tables, size, first, limit))

    @on_first
    async def in_feed(self, rollout: int) -> InFeed:
        readers = list(self.delivery.readers.values())

        def is_in_complete_group(tables: FeedTables) -> bool:
            groups = tables.groups(member.group_key for member in tables.members([rollout]).values())
            return any(group.is_complete(least_size(readers, group.train)) for group in groups.values())

        return InFeed(await self.feed.current(is_in_complete_group), bool(await self.delivery.passed([rollout])))

    @on_first
    async def declare(self, name: str, authority: Authority) -> int:
        """Close any unfinished group of this name. Returns an id for the next one."""
        readers = list(self.delivery.readers.values())

        def owners(tables: FeedTables) -> set[bytes]:
            groups = [group for group in tables.joinable([name]) if not group.closed]
            members_of, owners = tables.members_of(group.id for group in groups), set()
            for group in groups:
                is_open = not group.is_complete(least_size(readers, group.train))
                owners |= {member.owner for member in members_of[group.id] if is_open or not member.ended}
            return owners

        unfinished = await self.feed.current(owners)
        for owner in unfinished or {b""}:
            authority.require(owner, f"the group {name!r:.80}")
        stamp = await self._rollouts.log_closing(name)
        if unfinished:
            await self._catch_up()
        return stamp

    @on_first
    async def close(self, name: str, authority: Authority) -> bool:
        """Returns whether the name is known."""
        if not await self.feed.current(lambda tables: tables.latest_named(name, 1)):
            return False
        await self.declare(name, authority)
        return True
