"""Everything recorded: the cache and the store behind it, kept in step. A turn is stored before it is answered."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from radix.cache import TurnCache
from radix.cached import CachedRollout
from radix.index import Match, Search
from radix.pending import PendingTurn
from radix.spelling import Vocabulary
from radix.turn import PromptText, Reward, Turn
from slime_router.config import MB, Config
from slime_router.ledger.database import Listed
from slime_router.ledger.loader import Loader
from slime_router.ledger.reader import Reader
from slime_router.ledger.records import Record, RewardRecord, SavedModel, TurnRecord, encode_record
from slime_router.ledger.retention import Retention
from slime_router.ledger.sqlite import StoreError
from slime_router.ledger.store import Store
from slime_router.pacing import Pacer
from slime_router.stats import Stats


class Ledger:
    def __init__(self, config: Config, shard: int, stats: Stats, pacer: Pacer) -> None:
        self.stats = stats
        self.cache = TurnCache(max_bytes=config.max_cache_mb * MB, keep_versions=config.keep_versions, shard=shard)
        self.store: Store | None = None
        self._retention: Retention | None = None
        if config.data_dir:
            self.store = Store(Path(config.data_dir), shard, config.max_disk_mb * MB)
            self._retention = Retention(self.store, config.max_disk_mb * MB, stats, self._in_use, self._forget)
        self.reader = Reader(self.cache, self.store)
        self._loader = Loader(self.cache, self.store, pacer)
        self.hold = self._loader.hold
        self._pacer = pacer
        self._saved_model: SavedModel | None = None
        self._restored_all = True
        if self.store:
            self._restore(self.store)

    def _restore(self, store: Store) -> None:
        cache, database = self.cache, store.database
        cache.backed = True
        cache.versions = store.versions
        cache.clock.last = database.last_id()
        self._saved_model = database.get("model", SavedModel)
        if self._saved_model:
            cache.use_vocabulary(self._saved_model.vocabulary())
        self._loader.restore(database)
        self._restored_all = len(cache.rollouts) == database.count()
        database.upgrade()

    async def close(self) -> None:
        if self._retention:
            await self._retention.close()
        if self.store:
            await self.store.close()

    def use_vocabulary(self, name: str, vocabulary: Vocabulary) -> None:
        """It blocks, so it is for before serving."""
        if self._is_new_to_store(name, vocabulary) and self.store:
            self.store.database.put("model", SavedModel.of(name, vocabulary))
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

    @asynccontextmanager
    async def find_text(self, key: bytes, search: Search) -> AsyncIterator[list[Match]]:
        """The best matches for a text, never from a rollout that is half loaded. Read them before the next await."""
        async with AsyncExitStack() as stack:
            if search.session:
                await stack.enter_async_context(self.hold(search.session))
            while True:
                with self.cache.decoding_for(key, search.session) as steps:
                    await self._pacer.run(steps)
                    matches = self.cache.by_text.find(key, search)
                    loading = [match.cached.rollout for match in matches if match.cached.rollout.loading]
                    if not loading:
                        yield matches
                        return
                await self._loader.until_loaded(loading[0].id)

    @property
    def holds_every_rollout(self) -> bool:
        """Whether no rollout has ever left memory for want of room."""
        lost_one = self.cache.counts["rollouts"] or self.stats["dropped_from_disk.undelivered"]
        return self._restored_all and not lost_one

    async def record(self, pending: PendingTurn, turn: Turn, reply_text: bytes) -> bool:
        """Store a turn, and only then let prompts match it. False if its rollout was deleted meanwhile."""
        rollout = pending.rollout
        if not rollout.dropped:
            try:
                await self._write(rollout, turn.id, TurnRecord(turn, pending.prompt_text))
            except StoreError:
                self.stats["tokens_left_out.not_stored"] += turn.length
                raise
        if rollout.dropped:
            self.stats["tokens_left_out.session_deleted"] += turn.length
            return False
        extends_a_leaf = pending.parent is not None and pending.parent.leaf and turn.link == "whole"
        self.stats["rollouts"] += not rollout.turns
        self.stats["trajectories"] += not extends_a_leaf
        self.stats["turns_after_reward"] += bool(rollout.finished)
        spelled = pending.spelled_context
        self.cache.add(rollout, turn, pending.prompt_text, spelled_context=spelled, reply_text=reply_text)
        return True

    def record_inserted(self, rollout: CachedRollout, turn: Turn, prompt_text: PromptText) -> None:
        """Store a turn that a plug-in put straight into the cache."""
        if self.store:
            self.store.write_behind(encode_record(rollout, turn.id, TurnRecord(turn, prompt_text)))

    async def reward(self, rollout: CachedRollout, turn: int, reward: Reward) -> None:
        """It takes effect before it is stored, so that a reward given meanwhile for the same text goes elsewhere."""
        stamp = self.cache.clock.next()
        before = rollout.rewards.get(turn)
        self._set_reward(rollout, turn, reward, stamp)
        with self.cache.pinned(rollout):
            try:
                await self._write(rollout, stamp, RewardRecord(turn, reward))
            except StoreError:
                if not rollout.dropped:
                    self._set_reward(rollout, turn, before, stamp)
                raise

    def _set_reward(self, rollout: CachedRollout, turn: int, reward: Reward | None, stamp: int) -> None:
        rewards = {key: value for key, value in rollout.rewards.items() if key != turn}
        if reward is not None:
            rewards[turn] = reward
        finished = (rollout.finished or stamp) if rewards else 0
        self.cache.set_rewards(rollout, rewards, finished)

    async def _write(self, rollout: CachedRollout, stamp: int, record: Record) -> None:
        if self.store and self._retention:
            await self.store.write(encode_record(rollout, stamp, record))
            self._retention.after_write()

    def mark_delivered(self, rollouts: Sequence[int]) -> None:
        for rollout in rollouts:
            if rollout in self.cache.rollouts:
                self.cache.rollouts[rollout].fetched = True
        if self.store and rollouts:
            self.store.write_behind(lambda database: database.mark_delivered(rollouts))

    async def delete(self, session: str) -> bool:
        async with self.hold(session) as rollout:
            if rollout is not None:
                await self._forget([rollout.id])
            return rollout is not None

    async def _forget(self, rollouts: Sequence[int]) -> None:
        for rollout in rollouts:
            if rollout in self.cache.rollouts:
                self.cache.drop(self.cache.rollouts[rollout])
        if self.store:
            await self.store.write(lambda database: database.delete(rollouts))

    def _in_use(self, listed: Listed) -> bool:
        rollout = self.cache.rollouts.get(listed.id)
        if rollout is not None and rollout.pins:
            return True
        return self._loader.is_loading(listed.id) or self._loader.is_loading(listed.session)
