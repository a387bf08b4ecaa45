"""Everything recorded: the cache, and behind it the store, kept in step."""

import asyncio
import logging
import time
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, closing
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec

from radix.cache import TurnCache
from radix.index import Match, Search
from radix.resident import Entry, Resident
from radix.spelling import Spelled, Vocabulary
from radix.turn import Reward, Rollout, Turn, Wording
from radix.versions import SavedVersions, Versions
from slime_router.config import MB, Config
from slime_router.rollout.stats import Stats
from slime_router.store import pages
from slime_router.store.database import Append, Database, RewardRecord, SavedModel, Stored, StoreError, TurnRecord
from slime_router.store.rows import Filter, RowMaker
from slime_router.store.writer import Store
from slime_router.tasks import Background, Coalesced

logger = logging.getLogger(__name__)
T = TypeVar("T")

SLICE_SECONDS = 0.004
# A full store is trimmed to this share of its bound, so that it is not trimmed on every turn.
TRIM_TO = 0.9
TRIMMED_AT_ONCE = 64
# A turn in memory, with its indexes, is about this much larger than its record.
MEMORY_PER_DISK_BYTE = 1.7


async def in_slices(steps: Iterable[object]) -> None:
    """Run steps on the loop, giving way to other work every few milliseconds."""
    began = time.monotonic()
    for _ in steps:
        if time.monotonic() - began > SLICE_SECONDS:
            await asyncio.sleep(1e-6)  # After a sleep of 0, the next slice would run before what has arrived.
            began = time.monotonic()


class Ledger:
    def __init__(self, config: Config, shard: int, stats: Stats) -> None:
        self.config, self.stats = config, stats
        self.cache = TurnCache(max_bytes=config.max_cache_mb * MB, keep_versions=config.keep_versions, shard=shard)
        self.store: Store | None = None
        self._background = Background()
        self._trim = Coalesced(self._trim_store, self._background)
        self._reader = asyncio.Semaphore(1)
        self._loading: dict[str | int, asyncio.Future[None]] = {}
        self._saved_model: SavedModel | None = None
        self._warned_at = 0.0
        self._restored_all = True
        if config.data_dir:
            self.store = Store(Path(config.data_dir), shard, config.max_disk_mb * MB)
            self._restore(self.store)

    def _restore(self, store: Store) -> None:
        cache, database = self.cache, store.database
        cache.backed = True
        cache.versions = store.versions = Versions(database.get("versions", SavedVersions))
        cache.clock.last = database.last_id()
        self._saved_model = database.get("model", SavedModel)
        if self._saved_model:
            cache.use_vocabulary(self._saved_model.vocabulary())
        for rollout in database.newest(cache.max_bytes / MEMORY_PER_DISK_BYTE):
            if stored := database.load(rollout):
                resident = cache.admit(stored.rollout.session, rollout)
                cache.pin(resident)
                for _ in self._fill(resident, stored):
                    pass
                cache.unpin(resident)
        database.upgrade()
        self._restored_all = len(cache.rollouts) == database.count()

    def _fill(self, resident: Resident, stored: Stored) -> Iterable[object]:
        self.cache.set_rewards(resident, stored.rollout.rewards, stored.rollout.finished)
        for turn in stored.rollout.turns.values():
            yield self.cache.add(resident, turn, stored.wordings[turn.id])

    def use_model(self, name: str, vocabulary: Vocabulary) -> SavedModel | None:
        """Returns what the store must be told, if it is new. A store belongs to one vocabulary."""
        if self._saved_model and self._saved_model.pieces != vocabulary.pieces:
            raise StoreError(
                f"{self.config.data_dir} holds rollouts of {self._saved_model.name!r}, whose tokenizer is not that of "
                f"{name!r}: use another --data-dir"
            )
        self.cache.use_vocabulary(vocabulary)
        if self.store is None or self._saved_model:
            return None
        return SavedModel(name, vocabulary.pieces, vocabulary.specials, vocabulary.bos, vocabulary.dummy_space)

    async def close(self) -> None:
        await self._background.close()
        if self.store:
            await self.store.close()

    async def hold(self, key: str | int, create: bool = False) -> Resident | None:
        """Pin a rollout, by session or by id, loading it if it was evicted. The caller must unpin it."""
        cache = self.cache
        while (loading := self._loading.get(key)) is not None:
            await asyncio.shield(loading)
        resident = cache.sessions.get(key) if isinstance(key, str) else cache.rollouts.get(key)
        if resident is None and self.store:
            resident = await self._load(self.store, key)
            if resident is not None:
                return resident
        if resident is None and create:
            resident = cache.admit(str(key))
        if resident is not None:
            cache.pin(resident)
        return resident

    async def _load(self, store: Store, key: str | int) -> Resident | None:
        def read(database: Database) -> Stored | None:
            rollout = database.find_session(key) if isinstance(key, str) else key
            return None if rollout is None else database.load(rollout)

        names, loaded = {key}, asyncio.get_running_loop().create_future()
        self._loading[key] = loaded
        try:
            if (stored := await store.read(read)) is None:
                return None
            if isinstance(key, int) and stored.rollout.session:
                # By its session, so that there is only one way in.
                del self._loading[names.pop()]
                return await self.hold(stored.rollout.session)
            names.add(stored.rollout.id)
            self._loading[stored.rollout.id] = loaded
            resident = self.cache.admit(stored.rollout.session, stored.rollout.id)
            self.cache.pin(resident)
            resident.loading = True
            try:
                await in_slices(self._fill(resident, stored))
            except BaseException:
                self.cache.drop(resident)
                raise
            resident.loading = False
            return resident
        finally:
            for name in names:
                self._loading.pop(name, None)
            loaded.set_result(None)

    @asynccontextmanager
    async def find_text(self, key: bytes, search: Search) -> AsyncIterator[list[Match]]:
        """The best matches for a text, never from a rollout that is half loaded. Read them before the next await."""
        held = await self.hold(search.session) if search.session else None
        try:
            while True:
                with self.cache.reading_for(key, search.session) as steps:
                    await in_slices(steps)
                    matches = self.cache.by_text.find(key, search)
                    loading = [match.entry.resident for match in matches if match.entry.resident.loading]
                    if not loading:
                        yield matches
                        return
                await asyncio.shield(self._loading[loading[0].id])
        finally:
            if held:
                self.cache.unpin(held)

    @property
    def holds_every_rollout(self) -> bool:
        """Whether no rollout has ever left memory for want of room."""
        return (
            self._restored_all and not self.cache.counts["rollouts"] and not self.stats["dropped_from_disk.undelivered"]
        )

    def _append(self, resident: Resident, stamp: int, record: TurnRecord | RewardRecord) -> Append:
        finished = resident.finished if isinstance(record, RewardRecord) else None
        # The checksum is taken here: in the store's thread, each one would give up the GIL and wait to get it back.
        data = msgspec.msgpack.encode(record)
        return Append(stamp, resident.id, resident.session or None, finished, zlib.crc32(data), data)

    async def _write(self, resident: Resident, stamp: int, record: TurnRecord | RewardRecord) -> None:
        if self.store:
            await self.store.write(self._append(resident, stamp, record))
            if self.store.used_bytes > self.config.max_disk_mb * MB and not self._trim.busy:
                self._trim.request()

    async def record(self, resident: Resident, turn: Turn, wording: Wording | None, spelled: Spelled) -> Entry | None:
        """Store a turn of a pinned rollout, and only then let prompts match it. None if the rollout was deleted."""
        if not resident.dropped:
            try:
                await self._write(resident, turn.id, TurnRecord(turn, wording))
            except StoreError:
                self.stats["tokens_left_out.not_stored"] += turn.length
                raise
        if resident.dropped:
            self.stats["tokens_left_out.session_deleted"] += turn.length
            return None
        parent = resident.entries.get(turn.parent)
        self.stats["rollouts"] += not resident.entries
        self.stats["trajectories"] += not (parent and parent.leaf and turn.link == "whole")
        self.stats["turns_after_reward"] += bool(resident.finished)
        return self.cache.add(resident, turn, wording, spelled)

    def record_inserted(self, resident: Resident, turn: Turn, wording: Wording) -> None:
        """Store a turn that a plug-in put straight into the cache."""
        if self.store:
            self.store.write_behind(self._append(resident, turn.id, TurnRecord(turn, wording)))

    async def reward(self, resident: Resident, turn: int, reward: Reward) -> None:
        """It takes effect before it is stored, so that a reward given meanwhile for the same text goes elsewhere."""
        cache, stamp, before = self.cache, self.cache.clock.next(), resident.rewards.get(turn)
        others = {key: value for key, value in resident.rewards.items() if key != turn}
        cache.set_rewards(resident, others | {turn: reward}, resident.finished or stamp)
        cache.pin(resident)
        try:
            await self._write(resident, stamp, RewardRecord(turn, reward))
        except StoreError:
            if not resident.dropped:
                kept = {key: value for key, value in resident.rewards.items() if key != turn}
                kept |= {turn: before} if before else {}
                cache.set_rewards(resident, kept, resident.finished if kept else 0)
            raise
        finally:
            cache.unpin(resident)

    async def delete(self, session: str) -> bool:
        if (resident := await self.hold(session)) is None:
            return False
        await self._forget([resident.id])
        return True

    async def _forget(self, rollouts: Sequence[int]) -> None:
        for rollout in rollouts:
            if resident := self.cache.rollouts.get(rollout):
                self.cache.drop(resident)
        if self.store:
            await self.store.write(lambda database: database.delete(rollouts))

    async def _trim_store(self) -> None:
        store, bound = self.store, self.config.max_disk_mb * MB
        assert store is not None
        in_use = 0
        while (excess := store.used_bytes - TRIM_TO * bound) > 0:
            wanted = TRIMMED_AT_ONCE + in_use
            oldest = await store.read(lambda database: database.oldest(wanted))  # noqa: B023
            chosen, in_use = [], 0
            for rollout, session, delivered, size in oldest:
                resident = self.cache.rollouts.get(rollout)
                if (resident and resident.pins) or rollout in self._loading or session in self._loading:
                    in_use += 1
                elif excess > 0:
                    chosen.append(rollout)
                    excess -= size
                    self.stats["dropped_from_disk." + ("delivered" if delivered else "undelivered")] += 1
            if not chosen and len(oldest) < wanted:
                break
            await self._forget(chosen)
        if time.monotonic() - self._warned_at > 10:
            self._warned_at = time.monotonic()
            logger.warning(
                "the store is at --max-disk-mb and drops its oldest rollouts: %d delivered, %d undelivered so far",
                *(self.stats[f"dropped_from_disk.{kind}"] for kind in ("delivered", "undelivered")),
            )

    def mark_delivered(self, rollouts: Sequence[int]) -> None:
        for rollout in rollouts:
            if resident := self.cache.rollouts.get(rollout):
                resident.fetched = True
        if self.store and rollouts:
            self.store.write_behind(lambda database: database.mark_delivered(rollouts))

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Run bulk reading in a thread, one at a time, since each competes with generations for the GIL."""
        async with self._reader:
            return await asyncio.to_thread(work)

    async def from_disk(self, work: Callable[[Database], T]) -> T:
        """Read on a connection of its own, so that commits do not wait."""
        assert self.store is not None
        path = self.store.database.path

        def read() -> T:
            with closing(Database(path, write=False)) as database:
                return work(database)

        return await self.off_loop(read)

    async def part(self, wanted: Filter, cursor: pages.Cursor, limit: int) -> pages.Part:
        """This shard's share of a page of rows."""
        maker = RowMaker(wanted, Versions(self.cache.versions.save()), self.cache.vocabulary)
        if self.store:
            rollouts, last = await self.from_disk(
                lambda database: pages.from_store(database, wanted.session_id, cursor, limit)
            )
        else:
            rollouts, last = pages.from_memory(self.cache, wanted.session_id, cursor, limit)
        # Not in a thread: each long row would hold the GIL, and the loop gives that up at every system call.
        async with self._reader:
            await in_slices(pages.fill(part := pages.Part([], not last), rollouts, maker, cursor, limit))
        return part

    async def newest(self, last: int, limit: int, work: Callable[[Iterable[Rollout], bool], T]) -> T:
        """Off the loop, give `work` the rollouts from id `last` backwards, and whether they are all that is left."""

        def from_store(database: Database) -> T:
            ids = database.ids_from(last, limit, backwards=True)
            return work((stored.rollout for stored in map(database.load, ids) if stored), len(ids) < limit)

        if self.store:
            return await self.from_disk(from_store)
        older = (resident for resident in reversed(self.cache.rollouts.values()) if resident.id <= last)
        rollouts = [resident.snapshot() for resident in islice(older, limit)]
        return await self.off_loop(lambda: work(rollouts, len(rollouts) < limit))

    async def snapshot(self, rollout: int) -> Rollout | None:
        if self.store:
            stored = await self.from_disk(lambda database: database.load(rollout))
            return stored.rollout if stored else None
        resident = self.cache.rollouts.get(rollout)
        return resident.snapshot() if resident and resident.entries else None
