"""Everything recorded: the cache and the store behind it, kept in step. A turn is stored before it is answered."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from radix import sharing
from radix.cache import TurnCache
from radix.cached import CachedRollout, CachedTurn
from radix.pending import PendingTurn
from radix.spelling import Vocabulary
from radix.turn import NO_SETUP, PromptText, Reward, Setup, Turn, labels_of
from slime_router.config import MB, Config
from slime_router.ledger import finishes
from slime_router.ledger.database import Database, Listed
from slime_router.ledger.finder import Finder
from slime_router.ledger.finishes import Finish, Finishes
from slime_router.ledger.loader import Loader
from slime_router.ledger.reader import Reader
from slime_router.ledger.records import (
    EncodedRecord,
    FlagRecord,
    RewardRecord,
    SavedModel,
    SetupRecord,
    TurnRecord,
    encode_record,
)
from slime_router.ledger.retention import Retention
from slime_router.ledger.sqlite import DiskFull, SqliteFile, StoreError
from slime_router.ledger.store import Store
from slime_router.pacing import Pacer
from slime_router.stats import Stats


class Ledger:
    def __init__(self, config: Config, shard: int, stats: Stats, pacer: Pacer) -> None:
        self.stats = stats
        self.cache = TurnCache(max_bytes=config.max_cache_mb * MB, keep_versions=config.keep_versions, shard=shard)
        self.store: Store | None = None
        self._max_disk_bytes = config.max_disk_mb * MB
        self._retention: Retention | None = None
        self._memory = SqliteFile(None, write=True)  # For the tables that a router without a store needs too.
        finishes.create(self._memory)
        self._finishes = Finishes(self._memory)
        if config.data_dir:
            self.store = Store(Path(config.data_dir), shard, self._max_disk_bytes)
            self._retention = Retention(self.store, self._max_disk_bytes, stats, self._in_use, self._forget)
        self.reader = Reader(self.cache, self.store or self._finishes)
        self._loader = Loader(self.cache, self.store, pacer)
        self.finder = Finder(self.cache, self.store, self._loader, pacer)
        self.hold = self._loader.hold
        self.on_end: Callable[[int], None] = lambda rollout: None  # Told of each that is rewarded or deleted.
        self._saved_model: SavedModel | None = None
        self.restored_any_without_session = False
        self._rewards_being_stored: set[int] = set()
        self._lenders_being_stored: dict[tuple[int, int, int], asyncio.Event] = {}
        if self.store:
            self._restore(self.store)
        self.cache.on_evict = self._on_evict

    def _restore(self, store: Store) -> None:
        cache, database = self.cache, store.database
        cache.backed = True
        cache.versions = store.versions
        cache.clock.last = database.last_id()
        try:
            self._saved_model = database.get("model", SavedModel)
            if self._saved_model:
                cache.use_vocabulary(self._saved_model.vocabulary())
            self._loader.restore(database)
            self.finder.restore(database)
            self.restored_any_without_session = database.count("session IS NULL") > 0
        except StoreError:
            store.abandon()
            self._memory.close()
            raise

    async def close(self) -> None:
        await self.finder.close()
        if self._retention:
            await self._retention.close()
        if self.store:
            await self.store.close()
        self._memory.close()

    def use_vocabulary(self, name: str, vocabulary: Vocabulary) -> None:
        """It blocks, so it is for before serving."""
        if self._is_new_to_store(name, vocabulary) and self.store:
            self.store.database.put("model", SavedModel.of(name, vocabulary))
            self.store.measure()
        self.cache.use_vocabulary(vocabulary)

    async def use_vocabulary_while_serving(self, name: str, vocabulary: Vocabulary) -> None:
        if self._is_new_to_store(name, vocabulary) and self.store:
            await self.store.write(lambda database: database.put("model", SavedModel.of(name, vocabulary)))
        self.cache.use_vocabulary(vocabulary)

    def _is_new_to_store(self, name: str, vocabulary: Vocabulary) -> bool:
        """A store belongs to one vocabulary, and refuses any other."""
        saved = self._saved_model
        if saved and self.store and saved.pieces != vocabulary.pieces:
            raise StoreError(
                f"{self.store.database.path.parent} holds rollouts of {saved.name!r}, whose tokenizer is not that of "
                f"{name!r}: use another --data-dir"
            )
        return saved is None

    @property
    def holds_every_rollout(self) -> bool:
        """Whether none that could still be rewarded has been lost for want of room."""
        if self.store:
            return not self.stats["dropped_from_disk.undelivered"]
        return not self.cache.counts["rollouts"]

    async def open_session(self, session: str, setup: Setup) -> int:
        """Begin a rollout, which replaces any that the session has. Returns its id."""
        async with self.hold(session):
            with self.cache.new_rollout(session) as rollout:
                self.cache.set_setup(rollout, setup)
                await self._write(encode_record(rollout, self.cache.clock.next(), SetupRecord(setup)))
                rollout.opened = True
                return rollout.id

    @contextmanager
    def begin_again(self, earlier: CachedRollout) -> Iterator[CachedRollout]:
        """A session's next rollout, for when nobody has opened it. Of the setup, only the labels are not kept."""
        with self.cache.new_rollout(earlier.session) as rollout:
            if earlier.setup.key:
                setup = earlier.setup
                self.cache.set_setup(
                    rollout, Setup(None, b"null", setup.train, setup.sampling, setup.history, setup.key)
                )
            yield rollout

    async def record(self, pending: PendingTurn, turn: Turn, reply_text: bytes) -> bool:
        """Store a turn, and only then let prompts match it. False if its rollout was deleted meanwhile."""
        rollout, prompt_text = pending.rollout, pending.prompt_text
        async with self._in_line_to_borrow(rollout, turn):
            if sharing.could_borrow(turn) and not rollout.dropped:
                turn, prompt_text = sharing.share(rollout, turn, prompt_text)
            if self.store and not rollout.dropped:
                await self._store_turn(rollout, turn, prompt_text)
            if rollout.dropped:
                self.stats["tokens_left_out.session_deleted"] += turn.length
                return False
            extends_a_leaf = pending.parent is not None and pending.parent.leaf and turn.link == "whole"
            self.stats["rollouts"] += not rollout.turns
            self.stats["trajectories"] += not extends_a_leaf
            self.stats["turns_after_reward"] += bool(rollout.finished)
            self.cache.add(rollout, turn, prompt_text, spelled_context=pending.spelled_context, reply_text=reply_text)
        return True

    @asynccontextmanager
    async def _in_line_to_borrow(self, rollout: CachedRollout, turn: Turn) -> AsyncIterator[None]:
        """Only a stored turn can lend, so siblings that end together wait for the first of them."""
        place = rollout.id, turn.parent, turn.kept
        if place in self._lenders_being_stored:
            await self._lenders_being_stored[place].wait()
            yield
            return
        stored = self._lenders_being_stored[place] = asyncio.Event()
        try:
            yield
        finally:
            del self._lenders_being_stored[place]
            stored.set()

    async def _store_turn(self, rollout: CachedRollout, turn: Turn, prompt_text: PromptText | None) -> None:
        taken_over = rollout.setup if rollout.is_empty and rollout.setup is not NO_SETUP else None
        # Its id orders it after its lender, which may have ended later than it did.
        record = encode_record(rollout, self.cache.clock.next(), TurnRecord(turn, prompt_text, taken_over))
        try:
            try:
                await self._write(record)
            except DiskFull:
                assert self._retention is not None
                await self._retention.make_room()
                if not rollout.dropped:
                    await self._write(record)
        except StoreError:
            self.stats["tokens_left_out.not_stored"] += turn.length
            raise

    def record_inserted(self, rollout: CachedRollout, turn: Turn, prompt_text: PromptText) -> None:
        """Store a turn that a plug-in put straight into the cache."""
        if self.store:
            self.store.write_behind(encode_record(rollout, turn.id, TurnRecord(turn, prompt_text)))

    def flag(self, cached: CachedTurn, flag: str) -> None:
        if cached.rollout.dropped or flag in cached.turn.flags:
            return
        cached.turn = cached.turn.flagged(flag)
        cached.rollout.changes += 1
        if self.store:
            record = FlagRecord(cached.turn.id, flag)
            self.store.write_behind(encode_record(cached.rollout, self.cache.clock.next(), record))

    async def reward(self, rollout: CachedRollout, turn: int, reward: Reward) -> None:
        """It takes effect before it is stored, so that a reward given meanwhile for the same text goes elsewhere."""
        stamp = self.cache.clock.next()
        before = rollout.rewards.get(turn)
        finish = _new_finish(rollout, stamp, reward)
        self.on_end(rollout.id)
        self._rewards_being_stored.add(stamp)
        with self.cache.pinned(rollout):
            self._set_reward(rollout, turn, reward, stamp)
            try:
                await self._write(encode_record(rollout, stamp, RewardRecord(turn, reward), finish))
            except StoreError:
                if not rollout.dropped:
                    self._set_reward(rollout, turn, before, stamp)
                raise
            finally:
                self._rewards_being_stored.remove(stamp)
            if finish and not self.store:
                self._finishes.add([finish])

    def _set_reward(self, rollout: CachedRollout, turn: int, reward: Reward | None, stamp: int) -> None:
        rewards = {key: value for key, value in rollout.rewards.items() if key != turn}
        if reward is not None:
            rewards[turn] = reward
        finished = (rollout.finished or stamp) if rewards else 0
        self.cache.set_rewards(rollout, rewards, finished)
        rollout.delivered = False

    def settled(self) -> int:
        """A stamp up to which every finish can be read."""
        return min(self._rewards_being_stored, default=self.cache.clock.next() + 1) - 1

    async def _write(self, record: EncodedRecord) -> None:
        if self.store and self._retention:
            await self.store.write(record)
            self._retention.after_write()

    def mark_fetched(self, rollouts: Sequence[int]) -> None:
        for rollout in rollouts:
            if rollout in self.cache.rollouts:
                self.cache.rollouts[rollout].fetched = True

    def mark_delivered(self, rollouts: Sequence[int]) -> None:
        """A reader has shown that it has them. That counts only for those that are finished."""
        for rollout in rollouts:
            if rollout in self.cache.rollouts:
                self.cache.set_delivered(self.cache.rollouts[rollout])
        if self.store and rollouts:
            self.store.write_behind(lambda database: database.mark_delivered(rollouts))

    async def delete(self, session: str) -> bool:
        """Every rollout that the session has had."""
        async with self.hold(session):
            rollouts = set()
            if self.store:
                rollouts.update(await self.store.read(lambda database: database.rollouts_of(session)))
            for rollout in rollouts:
                await self._loader.until_loaded(rollout)
            rollouts.update(rollout.id for rollout in self.cache.rollouts_of(session))
            if rollouts:
                await self._forget(sorted(rollouts))
            return bool(rollouts)

    async def _forget(self, rollouts: Sequence[int]) -> None:
        for rollout_id in rollouts:
            self.on_end(rollout_id)
            rollout = self.cache.rollouts.get(rollout_id)
            if rollout is not None:
                self._note_gone(rollout)
                self.cache.drop(rollout)

        def delete(database: Database) -> None:
            database.delete(rollouts)
            database.finishes.mark_gone(rollouts, self._max_disk_bytes)

        if self.store:
            await self.store.write(delete)

    def _note_gone(self, rollout: CachedRollout) -> None:
        if rollout.finished and not self.store:
            self._finishes.mark_gone([rollout.id], self.cache.max_bytes)

    def _on_evict(self, rollout: CachedRollout) -> None:
        self._note_gone(rollout)
        if self.store:
            self.finder.remember(rollout)

    def _in_use(self, listed: Listed) -> bool:
        rollout = self.cache.rollouts.get(listed.id)
        if rollout is not None and rollout.pins:
            return True
        return self._loader.is_loading(listed.id) or self._loader.is_loading(listed.session)


def _new_finish(rollout: CachedRollout, stamp: int, reward: Reward) -> Finish | None:
    """A later reward needs an entry only if it puts the rollout into another group."""
    finish = Finish.of(stamp, rollout.id, reward, is_first=not rollout.finished)
    if finish.is_first:
        return finish
    earlier = labels_of(rollout.rewards, rollout.setup)
    if finish.group is None or (finish.group, finish.train) == (str(earlier.group_id), earlier.train):
        return None
    return finish
