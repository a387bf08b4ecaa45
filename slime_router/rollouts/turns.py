"""Adding turns to rollouts, and what becomes known of them later."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

from radix import sharing
from radix.forest import NewTurn
from radix.index import Match
from radix.pending import PendingTurn
from radix.trajectory import as_root
from radix.tree import CachedTurn
from radix.turn import PromptText, Turn
from slime_router.core.sqlite import DiskFull, StoreError
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import LastError, Rollout, State, rollout_of
from slime_router.rollouts.records import ErrorRecord, FlagRecord, TurnRecord
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.responses import ResponseRecord

Begun = tuple[Rollout, PendingTurn]


class Turns:
    def __init__(self, rollouts: Rollouts) -> None:
        self.forest = rollouts.forest
        self.clock = rollouts.clock
        self._rollouts = rollouts
        self._cache = rollouts.cache
        self._stats = rollouts.stats
        self._sources_being_stored: dict[tuple[int, int, int], asyncio.Event] = {}

    def begin(self, session: str, match: Match | None, within: Rollout | None, pins: Pins) -> Begun:
        """Begin a turn: after `match`, else as a new root of `within`, of the session, or of a new rollout.

        A match in a finished rollout only lends its tokens. Both rollouts are pinned.
        """
        parent, kept = (match.cached, match.kept) if match else (None, 0)
        known = within or self._cache.sessions.get(session)
        if parent is not None:
            lender = pins.add(rollout_of(parent.tree))
            known = known if lender.finished else lender
            pins.go_on_from(parent)
        rollout = pins.add(known) if known else self._cache.begin(self.clock.next(), session, pins)
        return rollout, PendingTurn(rollout, self.clock.next(), parent, kept)

    def begin_sibling(self, rollout: Rollout, pending: PendingTurn, pins: Pins) -> Begun:
        """Begin another reply to the same prompt, while `pending` is still open."""
        if not (rollout.session or rollout.turns):  # Then each reply to a first prompt is a rollout of its own.
            rollout = self._cache.begin(self.clock.next(), "", pins)
        elif pending.parent is not None:
            pins.go_on_from(pending.parent)
        return rollout, replace(pending, tree=rollout)

    async def record(
        self, rollout: Rollout, pending: PendingTurn, new: NewTurn, images: dict[str, str] | None = None
    ) -> Rollout | None:
        """Store a turn, and only then let prompts match it. Returns the rollout that has it, if any does."""
        if await self._add(rollout, pending, new, images):
            return rollout
        if rollout.state is State.REWARDED and not rollout.was_opened:
            # Not under its session, whose id may be another episode's by now.
            with Pins(self._cache) as pins:
                own = self._cache.begin(self.clock.next(), "", pins)
                return own if await self._add(own, pending, new, images) else None
        cause = "session_deleted" if rollout.state is State.DELETED else "episode_ended"
        self._stats["tokens_left_out"].labels(cause).inc(new.turn.length)
        return None

    async def _add(self, rollout: Rollout, pending: PendingTurn, new: NewTurn, images: dict[str, str] | None) -> bool:
        parent, turn, reply_text = pending.parent, new.turn, new.reply_text
        if parent is not None and parent.tree is not rollout:
            if parent.tree.indexing == "removed":
                return False
            text = new.prompt_text and PromptText(after_reply=False, text=sharing.whole_text(parent, new.prompt_text))
            parent, new = None, NewTurn(as_root(turn, pending.path()), text, reply_text=reply_text)
            self._stats["turns_after_reward"].inc()
        has_siblings = parent is None or parent.continuations > 1  # One is this turn's own request.
        may_borrow = has_siblings and sharing.could_borrow(new.turn)
        async with self._in_line_to_borrow(rollout, new.turn) if may_borrow else nullcontext():
            if may_borrow and rollout.state is State.OPEN:
                new = NewTurn(*sharing.share(rollout, new.turn, new.prompt_text), new.spelled_context, reply_text)
            extends_a_leaf = parent is not None and parent.leaf and turn.link == "whole"
            if not await self._commit(rollout, new, images):
                return False
        self._stats["rollouts"].inc(next(iter(rollout.turns)) == turn.id)
        self._stats["trajectories"].inc(not extends_a_leaf)
        return True

    @asynccontextmanager
    async def _in_line_to_borrow(self, rollout: Rollout, turn: Turn) -> AsyncIterator[None]:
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

    async def _commit(self, rollout: Rollout, new: NewTurn, images: dict[str, str] | None) -> bool:
        record = TurnRecord(new.turn, new.prompt_text)
        try:
            try:
                return await self._rollouts.commit_if_open(rollout, record, new, images)
            except DiskFull:
                await self._rollouts.retention.make_room()
                return await self._rollouts.commit_if_open(rollout, record, new, images)
        except StoreError:
            self._stats["tokens_left_out"].labels("not_stored").inc(new.turn.length)
            raise

    async def flag(self, cached: CachedTurn, flag: str) -> None:
        rollout = rollout_of(cached.tree)
        if rollout.indexing != "removed" and flag not in rollout.turns[cached.turn.id].flags:
            with Pins(self._cache) as pins:
                await self._rollouts.commit_if_open(pins.add(rollout), FlagRecord(cached.turn.id, flag))

    async def note_error(self, rollout: Rollout, last_error: LastError) -> None:
        """Why the latest request of a pinned rollout got no reply. Empty if it got one."""
        if rollout.changed and rollout.last_error != last_error:
            await self._rollouts.commit_if_open(rollout, ErrorRecord(last_error))

    async def keep_response(self, response_id: str, rollout: int, items: Sequence[bytes]) -> None:
        record = ResponseRecord.of(response_id, rollout, items)
        await self._rollouts.store.write(lambda database: database.responses.add(record))

    async def response_items(self, response_id: str, session: str) -> list[bytes] | None:
        return await self._rollouts.store.read(lambda database: database.responses.items(response_id, session))
