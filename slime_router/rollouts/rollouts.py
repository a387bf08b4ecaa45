"""One shard's rollouts. `turns`, `sessions` and `rewards` decide on changes, and `commit` makes them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from radix.clock import Clock
from radix.forest import NewTurn
from radix.spelling import Vocabulary
from slime_router.core.config import MB, Config
from slime_router.core.pacing import Pacer
from slime_router.core.sqlite import StoreError
from slime_router.core.stats import Stats
from slime_router.rollouts import default_folder
from slime_router.rollouts.cache import Cache
from slime_router.rollouts.deadlines import Deadlines
from slime_router.rollouts.entries import entry_for
from slime_router.rollouts.finder import Finder
from slime_router.rollouts.loader import Loader
from slime_router.rollouts.model import NO_SETUP, WHOLE_ROLLOUT, Rollout, State
from slime_router.rollouts.records import Record, ReplacementRecord, SetupRecord, TurnRecord, after
from slime_router.rollouts.retention import Retention
from slime_router.rollouts.store.database import Database, Listed
from slime_router.rollouts.store.encoding import Columns, EncodedRecord, RetentionClass, SavedModel, encode_record
from slime_router.rollouts.store.log import Entry
from slime_router.rollouts.store.reader import StoreReader
from slime_router.rollouts.store.writer import Change, Store
from slime_router.rollouts.training import side_calls

logger = logging.getLogger(__name__)

FORGOTTEN_AT_ONCE = PRUNED_AT_ONCE = 256


class Rollouts:
    def __init__(self, config: Config, folder: Path, shard: int, stats: Stats, pacer: Pacer) -> None:
        """This opens the store and loads its latest rollouts, which blocks."""
        self.stats = stats
        self.store = Store(folder, shard, config.shards, config.max_disk_mb and config.max_disk_mb * MB)
        self.versions = self.store.versions
        self.clock = Clock(shard)
        self.cache = Cache(config.max_cache_mb * MB)
        self.forest = self.cache.forest
        self.reader = StoreReader(self.store.database.path)
        self.loader = Loader(self.cache, self.store, self.clock, pacer)
        self.finder = Finder(self.cache, self.store, self.loader, pacer)
        self.hold = self.loader.hold
        self.last_logged = 0
        self.being_rewarded: set[int] = set()  # Turns, so that a second reward for the same text goes to another.
        self.on_change: Callable[[Rollout], None] = lambda rollout: None  # Told of every change but a new turn.
        self.on_logged: Callable[[Entry], None] = lambda entry: None
        self._logged_since_pruning = 0
        self._being_logged: set[int] = set()
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._last_commits: WeakValueDictionary[int, asyncio.Future[Any]] = WeakValueDictionary()
        self._next_model: SavedModel | None = None
        try:
            self.retention = Retention(self.store, stats, self._in_use, self.forget)
            self.deadlines = Deadlines(self.store)
            self._restore(self.store.database)
        except StoreError:
            self.store.abandon()
            raise
        self.cache.on_evict = self.finder.remember

    def _restore(self, database: Database) -> None:
        self.clock.last = database.last_id()
        self._saved_model = database.get("model", SavedModel)
        if self._saved_model:
            self.forest.use_vocabulary(self._saved_model.vocabulary())
        self.loader.restore(database)
        self.finder.restore(database)
        self.restored_any_without_session = database.count("session IS NULL") > 0

    async def start(self) -> None:
        if self._next_model:
            await self.use_vocabulary_while_serving(self._next_model.name, self._next_model.vocabulary())

    async def close(self) -> None:
        await self.finder.close()
        await self.retention.close()
        await asyncio.to_thread(self.reader.close)
        self.deadlines.save()
        await self.store.close()

    def use_vocabulary(self, name: str, vocabulary: Vocabulary) -> None:
        """This blocks, so it is for before `start`."""
        if self._has_another_vocabulary(name, vocabulary):
            self._next_model = SavedModel.of(name, vocabulary)
            return
        if self._saved_model is None:
            self.store.database.put("model", SavedModel.of(name, vocabulary))
            self.store.measure()
        self.forest.use_vocabulary(vocabulary)

    async def use_vocabulary_while_serving(self, name: str, vocabulary: Vocabulary) -> None:
        if self._has_another_vocabulary(name, vocabulary):
            await self._set_all_aside()
        if self._saved_model is None:
            await self.store.write(lambda database: database.put("model", SavedModel.of(name, vocabulary)))
        self.forest.use_vocabulary(vocabulary)

    def _has_another_vocabulary(self, name: str, vocabulary: Vocabulary) -> bool:
        """A store belongs to one vocabulary. One that the user has named refuses any other."""
        saved = self._saved_model
        if saved is None or saved.pieces == vocabulary.pieces:
            return False
        if self.store.is_default:
            return True
        raise StoreError(
            f"{self.store.database.path.parent} holds rollouts of {saved.name!r}, whose tokenizer is not that of "
            f"{name!r}: use another --data-dir"
        )

    async def _set_all_aside(self) -> None:
        """The same command now serves another model."""
        if await self.store.read(lambda database: database.count()):
            copy = await self.reader.run(default_folder.copy_aside)
            logger.warning("the workers serve another model now; the earlier model's rollouts are in %s", copy)
        while ids := await self.store.read(lambda database: database.ids_from(0, FORGOTTEN_AT_ONCE)):
            await self.forget(ids)
        self._saved_model = None

    @asynccontextmanager
    async def deciding(self, rollout: Rollout) -> AsyncIterator[None]:
        """Use this for a change that depends on how a rollout stands.

        Every earlier change is applied, and no other begins.
        """
        async with self._locks.setdefault(rollout.id, asyncio.Lock()):
            earlier = self._last_commits.get(rollout.id)
            if earlier is not None and not earlier.done():
                await asyncio.wait([earlier])
            yield

    async def commit_if_open(
        self, rollout: Rollout, record: Record, new: NewTurn | None = None, images: dict[str, str] | None = None
    ) -> bool:
        """Commit a turn, or what is known of one. Many can share one commit, and none can follow the rollout's end."""
        async with self._locks.get(rollout.id) or nullcontext():  # There is a lock only while someone is deciding.
            if rollout.state is not State.OPEN:
                return False
            committed = self.commit(rollout, record, new=new, images=images)
        await committed
        return rollout.indexing != "removed"

    def commit(
        self,
        rollout: Rollout,
        record: Record,
        *,
        new: NewTurn | None = None,
        images: dict[str, str] | None = None,
        replaces: int = 0,
    ) -> asyncio.Future[Any]:
        """Store a record, and then apply it. The rollout must be pinned, and the caller must be `deciding`.

        `new` is a turn record's turn with its spellings, and `images` are its `data:` URLs by digest.
        `replaces` is as for `entry_for`.
        """
        changes = [*self._with_first_record(rollout), (rollout, record)]
        encoded = [self._encoded(target, one, replaces if one is record else 0) for target, one in changes]
        if images:
            seen = {digest for turn in rollout.turns.values() for digest in turn.media}
            encoded[-1] = encoded[-1]._replace(images={key: url for key, url in images.items() if key not in seen})

        def apply(_: object) -> None:
            for (target, one), stored in zip(changes, encoded, strict=True):
                self._apply(target, one, stored.id, new if one is record else None)
            self.retention.after_write()

        committed = self._write(encoded, [one.entry for one in encoded if one.entry], apply)
        self._last_commits[rollout.id] = committed
        return committed

    def _with_first_record(self, rollout: Rollout) -> list[tuple[Rollout, Record]]:
        """What is so far only in memory, since a request that is refused must leave its session as it was."""
        if rollout.changed:
            return []
        changes: list[tuple[Rollout, Record]] = []
        earlier = self.cache.predecessors.get(rollout.id)
        if earlier is not None and earlier.state is not State.DELETED:
            changes += [*self._with_first_record(earlier), (earlier, ReplacementRecord())]
        if rollout.setup is not NO_SETUP:
            changes.append((rollout, SetupRecord(rollout.setup)))
        return changes

    def _encoded(self, rollout: Rollout, record: Record, replaces: int) -> EncodedRecord:
        stamp = self.clock.next()
        encoded = encode_record(rollout, record, stamp)
        if encoded.is_turn or encoded.is_replacement:
            return encoded
        will_be = after(rollout, record, stamp)
        columns = Columns.of(will_be)
        is_news = not rollout.changed or columns != Columns.of(rollout)
        return encoded._replace(
            columns=columns if is_news else None, entry=entry_for(rollout, will_be, stamp, replaces)
        )

    def _apply(self, rollout: Rollout, record: Record, stamp: int, new: NewTurn | None) -> None:
        had_ended = rollout.finished
        self.cache.apply(rollout, record, stamp, new)
        if rollout.finished and not had_ended:
            self._count_end(rollout)
        if not isinstance(record, TurnRecord):
            self.deadlines.follow(rollout)
            self.on_change(rollout)

    def _count_end(self, rollout: Rollout) -> None:
        self.stats["outcomes"].labels(rollout.outcome).inc()
        if rollout.labels.train:
            self.stats["tokens_masked"].labels("other_model").inc(
                sum(rollout.turns[turn].length for turn in side_calls(rollout))
            )
        reward = rollout.reward_of(WHOLE_ROLLOUT)
        if reward and reward.train:
            self.stats.note_reward(reward.value, reward.parts or {})

    def _write(self, change: Change, entries: Sequence[Entry], then: Callable[[Any], None]) -> asyncio.Future[Any]:
        """The stamps of the `entries` must be newer than any that was written, so take them just before."""
        if not entries:
            return self.store.write(change, then)

        def note(result: Any) -> None:
            then(result)
            self.last_logged = entries[-1].stamp
            self._logged_since_pruning += len(entries)
            for entry in entries:
                self.on_logged(entry)

        first = entries[0].stamp
        self._being_logged.add(first)
        written = self.store.write(change, note)
        written.add_done_callback(lambda _: self._being_logged.discard(first))
        return asyncio.shield(written)

    def settled(self) -> int:
        """A stamp up to which every entry of the log can be read."""
        return min(self._being_logged, default=self.clock.next() + 1) - 1

    def prune_log(self, taken_in: int) -> None:
        """Now and then, since it costs a commit."""
        if self._logged_since_pruning >= PRUNED_AT_ONCE:
            self._logged_since_pruning = 0
            self.store.write_behind(lambda database: database.log.prune(taken_in))

    async def log_closing(self, name: str) -> int:
        """Close the open groups of a name. Returns the entry's stamp."""
        entry = Entry(self.clock.next(), 0, "closed", name)
        await self._write(lambda database: database.log.add([entry]), [entry], lambda _: None)
        return entry.stamp

    async def forget(self, rollouts: Sequence[int]) -> None:
        """Delete rollouts. They leave memory first, so that no request adds to them meanwhile."""
        for rollout_id in rollouts:
            self.deadlines.forget(rollout_id)
            rollout = self.cache.rollouts.get(rollout_id)
            if rollout is not None:
                rollout.state = State.DELETED
                self.cache.drop(rollout)
                self.on_change(rollout)
        entries = [Entry(self.clock.next(), rollout, "dropped") for rollout in rollouts]
        await self._write(lambda database: database.drop(entries), entries, lambda _: None)

    def _in_use(self, listed: Listed) -> bool:
        """Also if it has reached another stage since it was listed."""
        rollout = self.cache.rollouts.get(listed.id)
        if rollout is not None and (self.cache.is_pinned(rollout.id) or RetentionClass.of(rollout) != listed.stage):
            return True
        return self.loader.is_loading(listed.id) or self.loader.is_loading(listed.session)
