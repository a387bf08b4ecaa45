"""The turns in memory: recorded, indexed by text and by ids, and evicted.

A rollout can be evicted at any moment unless it is pinned, and every pin is a `with` block:

    with cache.begin_turn(session, match) as pending:
        cache.add(pending.rollout, pending.turn(...), pending.prompt_text)
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from msgspec import Struct, structs

from radix.cached import CachedRollout, CachedTurn
from radix.clock import Clock
from radix.eviction import EvictionQueue
from radix.id_index import IdIndex
from radix.index import Match
from radix.pending import PendingTurn
from radix.spelling import Vocabulary
from radix.text_index import TextIndex
from radix.turn import ID_BYTES, PromptText, Reward, Setup, Turn
from radix.versions import Versions

logger = logging.getLogger(__name__)

# The Python objects around a turn, a rollout and a reward, as measured by tracemalloc.
TURN_BYTES = 1060
ROLLOUT_BYTES = 800
REWARD_BYTES = 350
WARN_EVERY_SECONDS = 10
# A root's context of this size is held once for all the rollouts that have it, such as those of a group.
SHARED_PROMPT_BYTES = 4096


class TaggedTurns(Struct, gc=False, eq=False):
    """The turns that share a tag. The garbage collector would walk a whole dict of bare tuples."""

    turns: tuple[CachedTurn, ...]


class SharedPrompt(Struct, gc=False, eq=False):
    context: bytes
    roots: int = 0


def is_shared_prompt(turn: Turn) -> bool:
    return not turn.parent and len(turn.own_context) >= SHARED_PROMPT_BYTES


class TurnCache:
    def __init__(
        self, *, max_bytes: float = math.inf, max_tokens: float = math.inf, keep_versions: int = 5, shard: int = 0
    ) -> None:
        self.max_bytes = max_bytes
        self.max_tokens = max_tokens
        self.keep_versions = keep_versions
        self.backed = False  # Whether a store still has what is evicted.
        self.clock = Clock(shard)
        self.versions = Versions()
        self.by_ids = IdIndex()
        self.by_text = TextIndex()
        self.rollouts: dict[int, CachedRollout] = {}
        self.sessions: dict[str, CachedRollout] = {}  # The latest rollout of each.
        self.on_evict: Callable[[CachedRollout], None] | None = None  # Called just before.
        self.counts: Counter[str] = Counter()  # Of what was evicted.
        self.turns = 0
        self.tokens = 0
        self._content_bytes = 0
        self._tags: dict[bytes, TaggedTurns] = {}
        self._replaced: dict[str, dict[int, CachedRollout]] = {}
        self._prompts: dict[bytes, SharedPrompt] = {}
        self._pinned = 0
        self._unpinned = EvictionQueue()
        self._warned_at = -math.inf

    def __del__(self) -> None:
        # The garbage collector cannot see these cycles.
        for rollout in self.rollouts.values():
            for cached in rollout.turns.values():
                cached.in_ids = cached.in_text = None
            rollout.turns.clear()
        self.by_ids.trie.clear()
        self.by_text.trie.clear()

    @property
    def vocabulary(self) -> Vocabulary:
        return self.by_text.vocabulary

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.by_text.vocabulary = vocabulary

    @property
    def bytes_used(self) -> int:
        indexes = self.by_ids.trie.bytes + self.by_text.trie.bytes
        return self._content_bytes + ROLLOUT_BYTES * len(self.rollouts) + indexes

    def tagged(self, tag: bytes) -> tuple[CachedTurn, ...]:
        if tag not in self._tags:
            return ()
        return self._tags[tag].turns

    def rollouts_of(self, session: str) -> list[CachedRollout]:
        """Oldest first."""
        found = sorted(self._replaced.get(session, {}).values(), key=lambda rollout: rollout.id)
        if session in self.sessions:
            found.append(self.sessions[session])
        return found

    @contextmanager
    def pinned(self, rollout: CachedRollout) -> Iterator[CachedRollout]:
        """Keep a rollout from eviction. One that is still empty when its last pin ends is forgotten."""
        if not rollout.pins:
            self._unpinned.discard(rollout)
            self._pinned += 1
        rollout.pins += 1
        try:
            yield rollout
        finally:
            rollout.pins -= 1
            if not rollout.pins:
                self._release(rollout)

    def _release(self, rollout: CachedRollout) -> None:
        self._pinned -= 1
        if rollout.dropped:
            return
        if not rollout.is_empty:
            self._unpinned.add(rollout)
            self._evict()
            return
        self.drop(rollout)
        earlier = self.rollouts.get(rollout.replaces)
        if earlier is not None and not rollout.replaced:  # Nothing came of using its id again.
            self._forget_session(earlier)
            earlier.replaced = False
            self.sessions[earlier.session] = earlier

    def new_rollout(
        self, session: str, rollout_id: int = 0, *, replaced: bool = False
    ) -> AbstractContextManager[CachedRollout]:
        """An empty rollout, pinned. Unless it is `replaced` itself, it replaces the one that the session has."""
        rollout = CachedRollout(rollout_id or self.clock.next(), session)
        self.rollouts[rollout.id] = rollout
        if replaced:
            self._replace(rollout)
        elif session:
            if session in self.sessions:
                rollout.replaces = self.sessions[session].id
                self._replace(self.sessions[session])
            self.sessions[session] = rollout
        return self.pinned(rollout)

    def _replace(self, rollout: CachedRollout) -> None:
        rollout.replaced = True
        self._replaced.setdefault(rollout.session, {})[rollout.id] = rollout

    def _forget_session(self, rollout: CachedRollout) -> None:
        if not rollout.replaced:
            self.sessions.pop(rollout.session, None)
            return
        del self._replaced[rollout.session][rollout.id]
        if not self._replaced[rollout.session]:
            del self._replaced[rollout.session]

    @contextmanager
    def begin_turn(
        self, session: str, match: Match | None, within: CachedRollout | None = None
    ) -> Iterator[PendingTurn]:
        """Begin a turn: after `match`, else as a new root of `within`, of the session, or of a new rollout."""
        if match is not None:
            with self.pinned(match.cached.rollout) as rollout, _continuing(match.cached):
                yield PendingTurn(rollout, self.clock.next(), match.cached, match.kept)
            return
        known = within or self.sessions.get(session)
        with self.pinned(known) if known else self.new_rollout(session) as rollout:
            yield PendingTurn(rollout, self.clock.next())

    @contextmanager
    def begin_sibling(self, pending: PendingTurn) -> Iterator[PendingTurn]:
        """Begin another reply to the same prompt, while `pending` is still open."""
        if pending.parent is not None:
            with _continuing(pending.parent):
                yield replace(pending)
        elif pending.rollout.session or pending.rollout.turns:
            yield replace(pending)
        else:
            # Without a session, each reply to a first prompt is a rollout of its own.
            with self.new_rollout("") as rollout:
                yield replace(pending, rollout=rollout)

    def decode_for(self, key: bytes, session: str | None, pins: ExitStack) -> Iterator[None]:
        """The steps that decode the turns which came as ids and which a text lookup of `key` could need.

        Decoding takes memory, so their rollouts are pinned: else they could evict themselves.
        """
        index = self.by_text
        if not index.undecoded:
            return
        if session:
            rollouts = [self.sessions[session]] if session in self.sessions else []
        else:
            yield from index.decode_each(index.undecoded_roots_like(key, with_sessions=session is None))
            rollouts = list(dict.fromkeys(cached.rollout for cached in index.begun_by(key, session)))
        rollouts = [pins.enter_context(self.pinned(rollout)) for rollout in rollouts if rollout.undecoded]
        for rollout in rollouts:
            yield from index.decode_each(list(rollout.turns.values()))

    def add(
        self,
        rollout: CachedRollout,
        turn: Turn,
        prompt_text: PromptText | None,
        *,
        spelled_context: bytes = b"",
        reply_text: bytes | None = None,
    ) -> CachedTurn:
        """Record a turn in a pinned rollout. The last two are spellings that the caller may have at hand."""
        if is_shared_prompt(turn):
            shared = self._prompts.setdefault(turn.own_context, SharedPrompt(turn.own_context))
            turn = structs.replace(turn, own_context=shared.context)
        if turn.lender_id:
            turn = structs.replace(turn, lender=rollout.turns[turn.lender_id].turn)
        cached = CachedTurn(turn, rollout, 0, as_text=prompt_text is not None)
        if turn.parent:
            parent = rollout.turns[turn.parent]
            parent.continuations += 1
            if turn.link == "whole":
                parent.leaf = False
            cached.depth = parent.depth + 1
        rollout.turns[turn.id] = cached
        rollout.fetched = rollout.delivered = False
        rollout.changes += 1
        if turn.spans:
            rollout.version = self.versions.rank(turn.spans[-1].newest, turn.spans[-1].epoch)
        if turn.tag:
            self._tags[turn.tag] = TaggedTurns((*self.tagged(turn.tag), cached))
        self._count(turn, +1)
        self.by_ids.add(cached, spelled_context)
        self.by_text.add(cached, prompt_text, reply_text)
        return cached

    def set_rewards(self, rollout: CachedRollout, rewards: dict[int, Reward], finished: int) -> None:
        """In a pinned rollout."""
        self._content_bytes += _rewards_size(rewards) - _rewards_size(rollout.rewards)
        rollout.rewards = rewards
        rollout.finished = finished
        rollout.changes += 1

    def set_setup(self, rollout: CachedRollout, setup: Setup) -> None:
        self._content_bytes += _setup_size(setup) - _setup_size(rollout.setup)
        rollout.setup = setup

    def set_delivered(self, rollout: CachedRollout) -> None:
        rollout.fetched = True
        if rollout.finished and not rollout.delivered:
            rollout.delivered = True
            if not rollout.pins:
                self._unpinned.discard(rollout)
                self._unpinned.add(rollout)

    def drop(self, rollout: CachedRollout) -> None:
        """Forget a rollout. Requests in flight that belong to it see `dropped`, and record nothing."""
        rollout.dropped = True
        self._unpinned.discard(rollout)
        del self.rollouts[rollout.id]
        self._forget_session(rollout)
        self.set_rewards(rollout, {}, 0)
        self._content_bytes -= _setup_size(rollout.setup)
        # Newest first, so that no trie node is merged only to be removed.
        for cached in reversed(rollout.turns.values()):
            self.by_ids.remove(cached)
            self.by_text.remove(cached)
            self._untag(cached)
            self._count(cached.turn, -1)
        rollout.turns = {}

    def _untag(self, cached: CachedTurn) -> None:
        tag = cached.turn.tag
        if not tag:
            return
        others = tuple(other for other in self._tags.pop(tag).turns if other is not cached)
        if others:
            self._tags[tag] = TaggedTurns(others)

    def _count(self, turn: Turn, sign: int) -> None:
        tokens = (turn.own_context, turn.sampled)
        extras = (turn.logprobs, turn.params, turn.experts, turn.own_unexpanded, turn.note, turn.model, turn.agent)
        top_p = (turn.top_p_ids, turn.top_p_offsets)
        size = TURN_BYTES + sum(map(len, tokens + extras + top_p))
        if is_shared_prompt(turn) and not self._is_only_holder(turn.own_context, sign):
            size -= len(turn.own_context)
        self.turns += sign
        self.tokens += sign * (sum(map(len, tokens)) // ID_BYTES)
        self._content_bytes += sign * size

    def _is_only_holder(self, context: bytes, sign: int) -> bool:
        """Counts a root in or out, and says whether it is the first or the last to have this context."""
        shared = self._prompts[context]
        shared.roots += sign
        if not shared.roots:
            del self._prompts[context]
        return shared.roots == max(sign, 0)

    def _evict(self) -> None:
        while self.bytes_used > self.max_bytes or self.tokens > self.max_tokens:
            rollout = self._unpinned.first(self.versions.oldest_kept(self.keep_versions), self.backed, self._pinned)
            if rollout is None:
                return
            self.counts["rollouts"] += 1
            self.counts["turns"] += len(rollout.turns)
            if not rollout.fetched and not self.backed:
                self._report_unfetched()
            if self.on_evict:
                self.on_evict(rollout)
            self.drop(rollout)

    def _report_unfetched(self) -> None:
        self.counts["unfetched_rollouts"] += 1
        if time.monotonic() - self._warned_at > WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning(
                "the cache is full and is dropping rollouts that nobody has fetched (%d so far): "
                "fetch them sooner, raise --max-cache-mb, or use --data-dir",
                self.counts["unfetched_rollouts"],
            )


@contextmanager
def _continuing(parent: CachedTurn) -> Iterator[None]:
    parent.continuations += 1
    try:
        yield
    finally:
        parent.continuations -= 1


def _rewards_size(rewards: dict[int, Reward]) -> int:
    return sum(REWARD_BYTES + len(reward.metadata) for reward in rewards.values())


def _setup_size(setup: Setup) -> int:
    if not setup.key:
        return 0
    return REWARD_BYTES + len(setup.metadata) + len(setup.sampling)
