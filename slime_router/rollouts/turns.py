"""Adding turns to rollouts, and what becomes known of them later."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from radix import sharing
from radix.forest import NewTurn
from radix.index import Match
from radix.pending import PendingTurn, begin_turn
from radix.tree import CachedTurn, Tree
from radix.turn import Turn
from slime_router.rollouts.cache import CachedRollout
from slime_router.rollouts.model import Setback, State
from slime_router.rollouts.records import FlagRecord, SetbackRecord, TurnRecord
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.encoding import encode_record
from slime_router.rollouts.store.responses import ResponseRecord
from slime_router.rollouts.store.sqlite import DiskFull, StoreError

Begun = tuple[CachedRollout, PendingTurn]


class Turns:
    def __init__(self, rollouts: Rollouts) -> None:
        self.forest = rollouts.forest
        self.clock = rollouts.clock
        self._rollouts = rollouts
        self._cache = rollouts.cache
        self._stats = rollouts.stats
        self._sources_being_stored: dict[tuple[int, int, int], asyncio.Event] = {}

    @property
    def epoch(self) -> int:
        return self._rollouts.versions.epoch

    @contextmanager
    def begin(self, session: str, match: Match | None, within: CachedRollout | None = None) -> Iterator[Begun]:
        """Begin a turn: after `match`, else as a new root of `within`, of the session, or of a new rollout.

        Its rollout stays in memory until the block ends.
        """
        cache = self._cache
        parent, kept = (match.cached, match.kept) if match else (None, 0)
        known = cache.owner(parent.tree) if parent else within or cache.sessions.get(session)
        pinned = cache.pinned(known) if known else cache.begin(self.clock.next(), session)
        with pinned as rollout, begin_turn(PendingTurn(rollout.tree, self.clock.next(), parent, kept)) as pending:
            yield rollout, pending

    @contextmanager
    def begin_sibling(self, rollout: CachedRollout, pending: PendingTurn) -> Iterator[Begun]:
        """Begin another reply to the same prompt, while `pending` is still open."""
        if pending.parent is not None or rollout.session or rollout.turns:
            with begin_turn(replace(pending)) as sibling:
                yield rollout, sibling
            return
        # Without a session, each reply to a first prompt is a rollout of its own.
        with self._cache.begin(self.clock.next(), "") as own:
            yield own, replace(pending, tree=own.tree)

    async def record(
        self,
        rollout: CachedRollout,
        pending: PendingTurn,
        turn: Turn,
        reply_text: bytes,
        images: dict[str, str] | None = None,
    ) -> bool:
        """Store a turn, and only then let prompts match it. False if its rollout was deleted meanwhile."""
        prompt_text = pending.prompt_text
        async with self._in_line_to_borrow(rollout, turn):
            if sharing.could_borrow(turn) and rollout.state is not State.GONE:
                turn, prompt_text = sharing.share(rollout.tree, turn, prompt_text)
            extends_a_leaf = pending.parent is not None and pending.parent.leaf and turn.link == "whole"
            await self._commit(rollout, NewTurn(turn, prompt_text, pending.spelled_context, reply_text), images)
        if rollout.state is State.GONE:
            self._stats["tokens_left_out.session_deleted"] += turn.length
            return False
        self._stats["rollouts"] += next(iter(rollout.turns)) == turn.id
        self._stats["trajectories"] += not extends_a_leaf
        self._stats["turns_after_reward"] += rollout.ending == "rewarded"
        return True

    @asynccontextmanager
    async def _in_line_to_borrow(self, rollout: CachedRollout, turn: Turn) -> AsyncIterator[None]:
        """A turn can borrow context only from a stored one, so siblings that end together wait for the first."""
        place = rollout.id, turn.parent, turn.kept
        if place in self._sources_being_stored:
            await self._sources_being_stored[place].wait()
            yield
            return
        stored = self._sources_being_stored[place] = asyncio.Event()
        try:
            yield
        finally:
            del self._sources_being_stored[place]
            stored.set()

    async def _commit(self, rollout: CachedRollout, new: NewTurn, images: dict[str, str] | None) -> None:
        async def commit() -> None:
            if rollout.state is not State.GONE:
                await self._rollouts.commit(rollout, TurnRecord(new.turn, new.prompt_text), new=new, images=images)

        try:
            try:
                await commit()
            except DiskFull:
                await self._rollouts.retention.make_room()
                await commit()
        except StoreError:
            self._stats["tokens_left_out.not_stored"] += new.turn.length
            raise

    async def flag(self, cached: CachedTurn, flag: str) -> None:
        rollout = self._cache.rollouts.get(cached.tree.id)
        if rollout is not None and flag not in rollout.turns[cached.turn.id].flags:
            with self._cache.pinned(rollout):
                await self._rollouts.commit(rollout, FlagRecord(cached.turn.id, flag))

    async def note_setback(self, rollout: CachedRollout, setback: Setback) -> None:
        """Why a request of a pinned rollout got no reply."""
        if rollout.changed and rollout.state is State.OPEN and rollout.setback != setback:
            await self._rollouts.commit(rollout, SetbackRecord(setback))

    async def keep_response(self, response_id: str, rollout: int, items: Sequence[bytes]) -> None:
        record = ResponseRecord.of(response_id, rollout, items)
        await self._rollouts.store.write(lambda database: database.responses.add(record))

    async def response_items(self, response_id: str, session: str) -> list[bytes] | None:
        return await self._rollouts.store.read(lambda database: database.responses.items(response_id, session))

    def insert(self, tree: Tree | None, turns: Sequence[NewTurn]) -> None:
        """`StringRadixTrie.insert` cannot wait, so its turns are applied at once, and undone if the commit fails."""
        cache, store = self._cache, self._rollouts.store
        pin = ExitStack()
        rollout = pin.enter_context(cache.pinned(cache.owner(tree)) if tree else cache.begin(self.clock.next(), ""))
        records = []
        for new in turns:
            record = TurnRecord(new.turn, new.prompt_text)
            records.append(encode_record(rollout, record, new.turn.id))
            cache.apply(rollout, record, new.turn.id, new)

        def undo_unless_stored(written: asyncio.Future[Any]) -> None:
            with pin:
                if written.exception():
                    cache.drop(rollout)

        try:
            asyncio.get_running_loop()
        except RuntimeError:  # The router is not serving yet.
            with pin:
                store.write_blocking(lambda database: database.append(records))
        else:
            store.write(lambda database: database.append(records)).add_done_callback(undo_unless_stored)
