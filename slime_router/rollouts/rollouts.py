"""One shard's rollouts. `turns`, `sessions` and `rewards` decide on changes, and `commit` makes them."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from radix.clock import Clock
from radix.forest import NewTurn
from radix.spelling import Vocabulary
from slime_router.config import MB, Config
from slime_router.pacing import Pacer
from slime_router.rollouts.cache import Cache, CachedRollout
from slime_router.rollouts.deadlines import Deadlines
from slime_router.rollouts.entries import entry_for
from slime_router.rollouts.finder import Finder
from slime_router.rollouts.loader import Loader
from slime_router.rollouts.model import NO_SETUP, WHOLE_ROLLOUT, Rollout
from slime_router.rollouts.reader import Reader
from slime_router.rollouts.records import Record, SetupRecord, TurnRecord, after, with_teachers_part
from slime_router.rollouts.retention import Retention
from slime_router.rollouts.store.database import Database, Listed
from slime_router.rollouts.store.encoding import Columns, EncodedRecord, SavedModel, encode_record
from slime_router.rollouts.store.log import Details, Entry
from slime_router.rollouts.store.sqlite import StoreError
from slime_router.rollouts.store.writer import Change, Store
from slime_router.stats import Stats


class Rollouts:
    def __init__(self, config: Config, folder: Path, shard: int, stats: Stats, pacer: Pacer) -> None:
        """It opens the store and loads its latest rollouts, which blocks."""
        self.stats = stats
        self.store = Store(folder, shard, config.shards, config.max_disk_mb and config.max_disk_mb * MB)
        self.versions = self.store.versions
        self.clock = Clock(shard)
        self.cache = Cache(config.max_cache_mb * MB)
        self.forest = self.cache.forest
        self.reader = Reader(self.store.database.path)
        self.retention = Retention(self.store, stats, self._in_use, self.forget)
        self.loader = Loader(self.cache, self.store, self.clock, pacer)
        self.finder = Finder(self.cache, self.store, self.loader, pacer)
        self.hold = self.loader.hold
        self.last_logged = 0
        self.being_rewarded: set[int] = set()  # Turns, so that a second reward for the same text goes to another.
        self.on_change: Callable[[Rollout], None] = lambda rollout: None  # Told of every change but a new turn.
        self.on_logged: Callable[[Entry], None] = lambda entry: None
        self._being_logged: set[int] = set()
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        try:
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

    async def close(self) -> None:
        await self.finder.close()
        await self.retention.close()
        self.deadlines.save()
        await self.store.close()

    def use_vocabulary(self, name: str, vocabulary: Vocabulary) -> None:
        """It blocks, so it is for before serving."""
        if self._is_new_to_store(name, vocabulary):
            self.store.database.put("model", SavedModel.of(name, vocabulary))
            self.store.measure()
        self.forest.use_vocabulary(vocabulary)

    async def use_vocabulary_while_serving(self, name: str, vocabulary: Vocabulary) -> None:
        if self._is_new_to_store(name, vocabulary):
            await self.store.write(lambda database: database.put("model", SavedModel.of(name, vocabulary)))
        self.forest.use_vocabulary(vocabulary)

    def _is_new_to_store(self, name: str, vocabulary: Vocabulary) -> bool:
        """A store belongs to one vocabulary, and refuses any other."""
        saved = self._saved_model
        if saved and saved.pieces != vocabulary.pieces:
            raise StoreError(
                f"{self.store.database.path.parent} holds rollouts of {saved.name!r}, whose tokenizer is not that of "
                f"{name!r}: use another --data-dir"
            )
        return saved is None

    def lock(self, subject: object) -> asyncio.Lock:
        """Whoever decides on a change by a rollout's state holds the lock of its id until that change is applied."""
        return self._locks.setdefault(subject, asyncio.Lock())

    def commit(
        self,
        rollout: CachedRollout,
        record: Record,
        *,
        new: NewTurn | None = None,
        images: dict[str, str] | None = None,
        replaces: int = 0,
    ) -> asyncio.Future[Any]:
        """Store a record, and then apply it. The rollout must be pinned.

        `new` is a turn record's turn with its spellings, and `images` are its `data:` URLs by digest.
        `replaces` is as for `entry_for`.
        """
        if not rollout.changed and rollout.setup is not NO_SETUP:  # It has its session's earlier setup.
            setup = encode_record(rollout, SetupRecord(rollout.setup), self.clock.next())
            self.store.write_behind(setup._replace(columns=Columns.of(rollout)))
        stamp, record = self.clock.next(), with_teachers_part(rollout, record)
        encoded = encode_record(rollout, record, stamp)
        if images:
            seen = {digest for turn in rollout.turns.values() for digest in turn.media}
            encoded = encoded._replace(images={digest: url for digest, url in images.items() if digest not in seen})
        if not isinstance(record, TurnRecord):
            encoded = self._with_consequences(encoded, rollout, after(rollout, record, stamp), replaces)

        def apply(_: object) -> None:
            had_ended = rollout.finished
            self.cache.apply(rollout, record, stamp, new)
            if rollout.finished and not had_ended:
                self._count_end(rollout)
            self.retention.after_write()
            if not isinstance(record, TurnRecord):
                self.deadlines.follow(rollout)
                self.on_change(rollout)

        return self._write(encoded, [encoded.entry] if encoded.entry else [], apply)

    def _count_end(self, rollout: Rollout) -> None:
        self.stats[f"outcomes.{rollout.outcome}"] += 1
        reward = rollout.reward_of(WHOLE_ROLLOUT)
        if reward and reward.train:
            self.stats.note_reward(reward.value, reward.parts or {})

    def _with_consequences(
        self, encoded: EncodedRecord, was: Rollout, will_be: Rollout, replaces: int
    ) -> EncodedRecord:
        columns = Columns.of(will_be)
        entry = entry_for(was, will_be, encoded.id, self.versions, replaces)
        return encoded._replace(columns=None if columns == Columns.of(was) else columns, entry=entry)

    def _write(self, change: Change, entries: Sequence[Entry], then: Callable[[Any], None]) -> asyncio.Future[Any]:
        """The stamps of the `entries` must be newer than any that was written, so take them just before."""
        if not entries:
            return self.store.write(change, then)

        def note(result: Any) -> None:
            then(result)
            self.last_logged = entries[-1].stamp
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

    async def log_closing(self, name: str) -> int:
        """Close the open groups of a name. Returns the entry's stamp."""
        entry = Entry(self.clock.next(), 0, "closed", name)

        def add(database: Database) -> None:
            database.log.add([entry])
            database.log.mark_gone([entry.rollout], self.store.max_bytes)

        await self._write(add, [entry], lambda _: None)
        return entry.stamp

    async def forget(self, rollouts: Sequence[int]) -> None:
        """Delete rollouts. They leave memory first, so that no request adds to them meanwhile."""
        for rollout_id in rollouts:
            self.deadlines.forget(rollout_id)
            rollout = self.cache.rollouts.get(rollout_id)
            if rollout is not None:
                self.cache.drop(rollout)
                self.on_change(rollout)
        details = Details(fleet_version=self.versions.current, result="failed")
        entries = [Entry(self.clock.next(), rollout, "dropped", details=details) for rollout in rollouts]

        def delete(database: Database) -> None:
            database.log.add([entry for entry in entries if database.is_running_member(entry.rollout)])
            database.delete(rollouts)
            database.log.mark_gone(rollouts, self.store.max_bytes)

        await self._write(delete, entries, lambda _: None)

    def _in_use(self, listed: Listed) -> bool:
        """Also if it has changed its state since it was listed."""
        rollout = self.cache.rollouts.get(listed.id)
        if rollout is not None and (rollout.pins or rollout.state != listed.state):
            return True
        return self.loader.is_loading(listed.id) or self.loader.is_loading(listed.session)
