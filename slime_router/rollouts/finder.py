"""Finding the turns that a text or ids continue, whether their rollout is in memory or only in the store."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from radix.fingerprints import BloomFilter, fingerprints, prefix_hashes, tag_fingerprint
from radix.index import Index, Match, Search, not_continued
from slime_router.core.pacing import Pacer
from slime_router.core.tasks import Background
from slime_router.rollouts.cache import Cache, Pins
from slime_router.rollouts.loader import Loader
from slime_router.rollouts.model import Rollout, rollout_of
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.writer import Store

logger = logging.getLogger(__name__)

MAX_HITS = 256
# Where many rollouts say the same, they are loaded a few at a time until one is free to take.
MAX_LOADED = 8
MAX_ROUNDS = 32
# A lookup that takes more fingerprints than this may give way to other work, and so looks in memory again.
QUICK_BYTES = 32_768
READ_AT_ONCE = 20_000
FILED_AT_ONCE = 256
# The filter cannot forget, so it is made anew once it has taken this many fingerprints more than it began with.
STALE_FINGERPRINTS = 1_000_000


class Finder:
    def __init__(self, cache: Cache, store: Store, loader: Loader, pacer: Pacer) -> None:
        self._cache = cache
        self._forest = cache.forest
        self._store = store
        self._loader = loader
        self._pacer = pacer
        self._filter = BloomFilter()
        self._next_filter: BloomFilter | None = None
        self._stale_at = STALE_FINGERPRINTS
        self._background = Background()

    def restore(self, database: Database) -> None:
        """Store the prefix hashes of the rollouts that stay out of memory. This blocks, so it is for start-up."""
        lacking = [rollout for rollout in database.unfindable() if rollout not in self._cache.rollouts]
        if len(lacking) > FILED_AT_ONCE:
            logger.info("indexing %d stored rollouts, which is needed only once", len(lacking))
        for first in range(0, len(lacking), FILED_AT_ONCE):
            with database.transaction():
                for rollout_id in lacking[first : first + FILED_AT_ONCE]:
                    with self._loader.visit(database, rollout_id) as rollout:
                        database.set_prefix_hashes(rollout_id, prefix_hashes(self._forest, rollout))
        last = -(2**63)
        while values := database.fingerprints_after(last, READ_AT_ONCE):
            self._filter.add(values)
            last = values[-1]
        self._stale_at += self._filter.added

    async def close(self) -> None:
        await self._background.close()

    def remember(self, rollout: Rollout) -> None:
        """Keep the prefix hashes of a rollout that is about to leave memory."""
        found, rollout_id = prefix_hashes(self._forest, rollout), rollout.id
        for bloom in filter(None, (self._filter, self._next_filter)):
            bloom.add(prefix.fingerprint for prefix in found)
        self._store.write_behind(lambda database: database.set_prefix_hashes(rollout_id, found))
        if self._filter.added > self._stale_at and self._next_filter is None:
            self._next_filter = BloomFilter()
            self._background.spawn(self._renew_filter(self._store, self._next_filter))

    async def _renew_filter(self, store: Store, bloom: BloomFilter) -> None:
        last = -(2**63)
        try:
            while values := await store.read(lambda database: database.fingerprints_after(last, READ_AT_ONCE)):  # noqa: B023
                bloom.add(values)
                last = values[-1]
            self._filter = bloom
        finally:
            self._next_filter = None
            self._stale_at = self._filter.added + STALE_FINGERPRINTS

    async def find(self, index: Index, key: bytes, search: Search, pins: Pins) -> list[Match]:
        """The best matches, never from a rollout that is half loaded. Read them before the next await.

        A session that `search` names must be held already.
        """
        matches = await self._in_memory(index, key, search, pins)
        if search.session or not self._filter.added:
            return matches
        if matches:
            pins.add(rollout_of(matches[0].cached.tree))
        shortest = _shortest_better(matches, search)
        hits: list[int] = []
        await self._pacer.run(self._probe(key, shortest, hits))
        if hits or len(key) - shortest > QUICK_BYTES:
            tried: set[int] = set()
            for _ in range(MAX_ROUNDS):
                has_more = await self._bring_back(hits, search.session is None, tried, pins)
                matches = await self._in_memory(index, key, search, pins)
                if not has_more or (matches and search.prefer(matches[0].cached)):
                    break
        elif any(match.cached.tree.indexing == "removed" for match in matches):
            matches = index.find(key, search)
        return matches

    async def pin_tagged(self, tags: Sequence[bytes], pins: Pins) -> None:
        """Hold the rollout without a session that has the latest of these tags."""
        if not tags or not self._filter.added:
            return
        for cached in self._forest.tagged(tags[-1]):
            if not_continued(cached) and cached.tree.indexing != "loading":
                return
        hits = self._filter.passing(np.fromiter(map(tag_fingerprint, tags), np.int64))
        await self._bring_back(hits, False, set(), pins)

    async def _in_memory(self, index: Index, key: bytes, search: Search, pins: Pins) -> list[Match]:
        while True:
            if index is self._forest.by_text and self._forest.by_text.undecoded:
                await self._pacer.run(self._decode_for(key, search.session, pins))
            matches = index.find(key, search)
            loading = next((match.cached.tree for match in matches if match.cached.tree.indexing == "loading"), None)
            if loading is None:
                return matches
            await self._loader.until_loaded(loading.id)

    def _decode_for(self, key: bytes, session: str | None, pins: Pins) -> Iterator[None]:
        cache = self._cache
        if not session:
            return self._forest.decode_for(key, session, lambda tree: pins.add(rollout_of(tree)))
        if session in cache.sessions:
            return self._forest.decode(cache.sessions[session])
        return iter(())

    def _probe(self, key: bytes, shortest: int, hits: list[int]) -> Iterator[None]:
        for values in fingerprints(key, shortest):
            hits += self._filter.passing(values)
            del hits[:-MAX_HITS]
            yield

    async def _bring_back(self, hits: list[int], with_sessions: bool, tried: set[int], pins: Pins) -> bool:
        """A few of the rollouts with the last of the `hits` that the store has. Returns whether there are more."""
        if not hits:
            return False

        limit = len(tried) + MAX_LOADED + 1

        def at_last_hit(database: Database) -> list[int]:
            listings = (database.with_prefix_hash(hit, with_sessions, limit) for hit in reversed(hits))
            return next(filter(None, listings), [])

        untried = [rollout for rollout in await self._store.read(at_last_hit) if rollout not in tried]
        for rollout in untried[:MAX_LOADED]:
            tried.add(rollout)
            await self._loader.pin(rollout, pins)
        return len(untried) > MAX_LOADED


def _shortest_better(matches: list[Match], search: Search) -> int:
    """How far into the key a stored rollout must reach, to be a better match than those in memory."""
    if matches and matches[0].whole and matches[0].cached.leaf and search.prefer(matches[0].cached):
        return matches[0].end + 1
    return 0
