"""Answering the viewer's questions about one shard, or one file of a data folder.

Each question brings the catalog up to date. Until the first, it only gets the figures of rollouts that are dropped.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec import Struct

from radix.clock import seconds, stamp_at
from radix.spelling import Vocabulary
from radix.turn import unpack_ids
from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.core.sqlite import StoreError
from slime_router.core.tasks import Background, Coalesced
from slime_router.core.versions import Versions
from slime_router.rollouts.folder import COMMIT_SECONDS
from slime_router.rollouts.groups.feed import FeedQueries
from slime_router.rollouts.groups.views import GroupQuery
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.queries import BATCH_BYTES, NEVER, Batch, Queries, read_batch
from slime_router.rollouts.store.database import Database
from slime_router.shards.operations import Sharded, on_live
from slime_router.viewer.catalog import Catalog
from slime_router.viewer.health import Sums
from slime_router.viewer.search import Position, SearchForm
from slime_router.viewer.summary import Summary, summarise

logger = logging.getLogger(__name__)
T = TypeVar("T")

READ_AT_ONCE = 256
GROUPED_AT_ONCE = 4096
# A question waits this long for the catalog, and a search of texts goes on for this long. The page then asks again.
PATIENCE_SECONDS = 1.5
SHARD_SECONDS = 8  # A shard that takes longer is left out, and the page says so.


class ShardSums(NamedTuple):
    pending: int  # Rollouts that the catalog does not have yet.
    sums: Sums


class ShardList(Struct):
    pending: int
    count: int
    listed: list[tuple[Position, Json]] = []
    named: list[Json] = []  # Those whose name is the very text that is searched for.
    stopped_at: Position | None = None  # If the list goes on.


class Explorer(Sharded):
    def __init__(self, queries: Queries, feed: FeedQueries, *, write: bool) -> None:
        super().__init__(queries.shards)
        self.queries = queries
        self.feed = feed
        self._path = queries.reader.path.with_suffix(".catalog")
        self._write = write
        self._catalog: Catalog | None = None
        self._in_use = asyncio.Lock()
        self._background = Background()
        self._updates = Coalesced(self._update, self._background)
        self._groupings = Coalesced(self._group, self._background)
        self._pending = 0
        self._complete_before = 0  # The catalog has every record with an earlier stamp.

    async def close(self) -> None:
        async with self._in_use:
            await self._background.close()
            if self._catalog:
                self._catalog.close()

    async def _with_catalog(self, work: Callable[[Catalog], T]) -> T:
        async with self._in_use:
            if self._catalog is None:
                self._catalog = await asyncio.to_thread(Catalog, self._path, write=self._write)
            try:
                return await asyncio.to_thread(work, self._catalog)
            except StoreError:  # As on a full disk. The next question gets a copy in memory.
                self._catalog.close()
                self._catalog, self._write, self._complete_before = None, False, 0
                raise

    async def _outdated(self, since: int) -> tuple[dict[int, int], list[int]]:
        def read(database: Database) -> tuple[dict[int, int], int]:
            with database.transaction():
                return dict(database.changes(since)), database.count()

        changes, count = await self.queries.reader.run(read)
        outdated = await self._with_catalog(lambda catalog: catalog.outdated(changes, count))
        return await self._outdated(0) if outdated is None else (changes, outdated)

    async def _update(self) -> None:
        changes, outdated = await self._outdated(self._complete_before)
        self._pending = len(outdated)
        try:
            # A copy, since another thread will read it.
            versions = Versions((await self.queries.versions()).save() if outdated else None)
            vocabulary = await self.queries.vocabulary()
            while outdated:
                batch = await self._read(outdated[: -READ_AT_ONCE - 1 : -1])
                summaries = (summarise(one, versions, vocabulary) for one in batch.rollouts())
                await self._with_catalog(partial(Catalog.add, summaries=summaries, changes=changes))
                del outdated[-batch.taken :]
                self._pending = len(outdated)
        finally:
            self._pending = 0
        if changes:
            self._complete_before = stamp_at(seconds(max(changes.values())) - COMMIT_SECONDS)

    async def _group(self) -> None:
        await asyncio.shield(self._updates.request())
        try:
            ungrouped = await self._with_catalog(Catalog.ungrouped)
            for first in range(0, len(ungrouped), GROUPED_AT_ONCE):
                some = ungrouped[first : first + GROUPED_AT_ONCE]
                group_of = dict.fromkeys(some, 0) | (await self.feed.overview(GroupQuery(rollouts=some))).group_of
                await self._with_catalog(partial(Catalog.set_groups, group_of=group_of))
        except RouterError as error:  # The page says so, since it asks about groups too.
            logger.debug("the viewer cannot learn the groups: %s", error)

    async def _read(self, ids: list[int], most_bytes: int = BATCH_BYTES) -> Batch:
        return await self.queries.reader.run(lambda database: read_batch(database, ids, most_bytes))

    async def summaries(self, ids: list[int]) -> list[Summary]:
        versions, vocabulary = Versions((await self.queries.versions()).save()), await self.queries.vocabulary()
        summaries: list[Summary] = []
        while ids:
            batch = await self._read(ids)
            summaries += await asyncio.to_thread(
                list, (summarise(one, versions, vocabulary) for one in batch.rollouts())
            )
            ids = ids[batch.taken :]
        return summaries

    async def keep_figures(self, summaries: list[Summary]) -> None:
        """Of rollouts that the store has dropped to make room."""
        await self._with_catalog(partial(Catalog.add_dropped, summaries=summaries))

    async def _wait_for(self, work: Coalesced) -> int:
        """Wait a little for the catalog. Returns how many rollouts it still lacks."""
        update = work.request()
        is_far_behind = self._pending > 100 * READ_AT_ONCE
        await asyncio.wait([update], timeout=0 if is_far_behind else PATIENCE_SECONDS)
        if not update.done():
            return max(self._pending, 1)
        update.result()
        return 0

    @on_live(SHARD_SECONDS)
    async def whole(self, ids: list[int]) -> Batch:
        return await self._read(ids, NEVER)

    @on_live(SHARD_SECONDS)
    async def totals(self) -> ShardSums:
        return ShardSums(await self._wait_for(self._updates), Sums(await self._with_catalog(Catalog.versions), []))

    @on_live(SHARD_SECONDS)
    async def sums(self, search: SearchForm) -> ShardSums:
        pending = await self._wait_for(self._groupings)
        return ShardSums(pending, await self._with_catalog(lambda catalog: catalog.sums(search)))

    @on_live(SHARD_SECONDS)
    async def listing(self, search: SearchForm, after: Position | None, limit: int) -> ShardList:
        pending = await self._wait_for(self._updates)
        found = ShardList(pending, await self._with_catalog(lambda catalog: catalog.count(search)))
        if search.text:
            await self._search_texts(search, after, limit, found)
            return found
        listed = await self._listed(search, after, limit + 1)
        found.listed = listed[:limit]
        if len(listed) > limit:
            found.stopped_at = found.listed[-1][0]
        return found

    async def _listed(
        self, search: SearchForm, after: Position | None, limit: int, name: str = ""
    ) -> list[tuple[Position, Json]]:
        return await self._with_catalog(lambda catalog: catalog.listed(search, after, limit, name))

    async def _search_texts(self, search: SearchForm, after: Position | None, limit: int, found: ShardList) -> None:
        deadline, vocabulary = time.monotonic() + PATIENCE_SECONDS, await self.queries.vocabulary()
        if after is None:
            found.named = [row for _, row in await self._listed(search, None, limit, search.text)]
        candidates = await self._listed(search, after, 16 * READ_AT_ONCE)
        found.stopped_at = candidates[-1][0] if len(candidates) == 16 * READ_AT_ONCE else None
        while candidates:
            batch = await self._read([rollout for (_, rollout), _ in candidates[:READ_AT_ONCE]])
            hits = await asyncio.to_thread(_mentioning, batch.unlinked, search.text.lower(), vocabulary)
            seen, candidates = candidates[: batch.taken], candidates[batch.taken :]
            found.listed += [(position, row) for position, row in seen if position[1] in hits]
            if len(found.listed) > limit:
                del found.listed[limit:]
                found.stopped_at = found.listed[-1][0]
                return
            if candidates and (found.named or time.monotonic() > deadline):
                found.stopped_at = seen[-1][0]
                return


def _mentioning(rollouts: list[Rollout], needle: str, vocabulary: Vocabulary) -> set[int]:
    def mentions(rollout: Rollout) -> bool:
        if needle in f"{rollout.session} {rollout.labels.group_id or ''}".lower():
            return True
        own = b"".join(turn.own_context + turn.sampled for turn in rollout.turns.values())
        return needle in vocabulary.decode(unpack_ids(own)).lower()

    return {rollout.id for rollout in rollouts if mentions(rollout)}
