"""The turns in memory: recorded, indexed by text and by ids, and evicted."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from radix.clock import Clock
from radix.draft import Draft
from radix.eviction import EvictionQueue
from radix.index import Index, Match
from radix.resident import Entry, Namesakes, Resident
from radix.spelling import UNSPELLED, Spelled, Vocabulary, follow_ids, spell_ids, spell_packed
from radix.turn import ID_BYTES, Reward, Turn, Wording, unpack_ids
from radix.versions import Versions

logger = logging.getLogger(__name__)

# The Python objects around a turn and a rollout, as measured by tracemalloc.
TURN_BYTES = 1000
ROLLOUT_BYTES = 750
REWARD_BYTES = 350
HEAD_BYTES = 32
WARN_EVERY_SECONDS = 10


def _size(turn: Turn) -> int:
    parts = (turn.context, turn.sampled, turn.logprobs, turn.params, turn.experts, turn.unexpanded, turn.note)
    return TURN_BYTES + sum(map(len, parts)) + len(turn.top_p_ids) + len(turn.top_p_offsets)


def _rewards_size(rewards: dict[int, Reward]) -> int:
    return sum(REWARD_BYTES + len(reward.metadata) for reward in rewards.values())


def _tokens(turn: Turn) -> int:
    return (len(turn.context) + len(turn.sampled)) // ID_BYTES


class TurnCache:
    def __init__(
        self, *, max_bytes: float = math.inf, max_tokens: float = math.inf, keep_versions: int = 5, shard: int = 0
    ) -> None:
        self.max_bytes, self.max_tokens, self.keep_versions = max_bytes, max_tokens, keep_versions
        self.backed = False  # Whether a store still has what is evicted.
        self.clock = Clock(shard)
        self.versions = Versions()
        self.by_ids = Index(follow_ids)
        self.vocabulary = Vocabulary()
        self.by_text = Index(self.vocabulary.follow)
        self.rollouts: dict[int, Resident] = {}
        self.sessions: dict[str, Resident] = {}
        self.finished: dict[int, Resident] = {}
        self.counts: Counter[str] = Counter()
        self.turns = self.tokens = 0
        self._turn_bytes = 0
        self._tags: dict[bytes, Namesakes] = {}
        self._unread: dict[bytes, dict[Entry, None]] = {}
        self._idle = EvictionQueue()
        self._warned = -math.inf

    def __del__(self) -> None:
        for resident in self.rollouts.values():
            for entry in resident.entries.values():
                entry.in_ids = entry.in_text = None
            resident.entries.clear()
        self.by_ids.trie.clear()
        self.by_text.trie.clear()

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.by_text.follow = vocabulary.follow

    @property
    def bytes_used(self) -> int:
        return self._turn_bytes + ROLLOUT_BYTES * len(self.rollouts) + self.by_ids.trie.bytes + self.by_text.trie.bytes

    @property
    def full(self) -> bool:
        return self.bytes_used > self.max_bytes or self.tokens > self.max_tokens

    def tagged(self, tag: bytes) -> tuple[Entry, ...]:
        return self._tags[tag].entries if tag in self._tags else ()

    def admit(self, session: str, rollout_id: int = 0) -> Resident:
        """An empty rollout, which the caller must pin."""
        resident = Resident(rollout_id or self.clock.next(), session)
        self.rollouts[resident.id] = resident
        if session:
            self.sessions[session] = resident
        return resident

    def pin(self, resident: Resident) -> None:
        self._idle.discard(resident)
        resident.pins += 1

    def unpin(self, resident: Resident) -> None:
        resident.pins -= 1
        if resident.pins or resident.dropped:
            return
        if resident.entries:
            self._idle.add(resident)
            self._evict()
        else:
            self.drop(resident)

    def open(self, session: str, match: Match | None, within: Resident | None = None) -> Draft:
        """Begin a turn: after `match`, else as a new root of `within`, of the session, or of a new rollout."""
        resident = match.entry.resident if match else within or self.sessions.get(session) or self.admit(session)
        self.pin(resident)
        if match is None:
            return Draft(resident, self.clock.next())
        match.entry.users += 1
        return Draft(resident, self.clock.next(), match.entry, match.kept)

    def open_twin(self, draft: Draft) -> Draft:
        """Begin another reply to the same prompt. A first prompt without a session begins another rollout."""
        alone = not (draft.parent or draft.resident.session or draft.resident.entries)
        twin = replace(draft, resident=self.admit("") if alone else draft.resident)
        self.pin(twin.resident)
        if twin.parent:
            twin.parent.users += 1
        return twin

    def release(self, draft: Draft) -> None:
        if draft.parent:
            draft.parent.users -= 1
        self.unpin(draft.resident)

    def add(self, resident: Resident, turn: Turn, wording: Wording | None, spelled: Spelled = UNSPELLED) -> Entry:
        """Record a turn in a pinned rollout."""
        parent = resident.entries[turn.parent] if turn.parent else None
        if parent:
            entry = Entry(turn, resident, parent.depth + 1, parent.head)
            parent.users += 1
            parent.leaf &= turn.link != "whole"
        else:
            opening = unpack_ids(turn.context[: 2 * HEAD_BYTES * ID_BYTES])
            head = (wording.text if wording else self.vocabulary.prompt_key(opening))[:HEAD_BYTES]
            entry = Entry(turn, resident, 0, head if len(head) == HEAD_BYTES else b"")
        resident.entries[turn.id] = entry
        resident.fetched = False
        if turn.spans:
            resident.version = self.versions.rank(turn.spans[-1].newest, turn.spans[-1].epoch)
        if turn.tag:
            self._tags[turn.tag] = Namesakes((*self.tagged(turn.tag), entry))
        self.turns += 1
        self.tokens += _tokens(turn)
        self._turn_bytes += _size(turn)

        self._index_ids(entry, spelled.context_ids)
        if wording:
            if parent and parent.in_text is None:
                self._read(parent)
            self._index_text(entry, wording, spelled.reply_text)
        else:
            self._unread.setdefault(entry.head, {})[entry] = None
            resident.unread += 1
        return entry

    def _index_ids(self, entry: Entry, spelled_context: bytes) -> None:
        turn, anchor = entry.turn, self.by_ids.trie.root
        prompt = spelled_context or spell_packed(turn.context)
        if parent := entry.parent:
            assert parent.in_ids is not None
            shown = parent.turn.shown.tokens
            anchor, first = (parent.in_ids.end, shown) if turn.kept >= shown else (parent.in_ids.start, 0)
            prompt = spell_ids(parent.turn.sampled_ids(first, turn.kept)) + prompt
        reply = spell_packed(turn.sampled[: turn.shown.tokens * ID_BYTES])
        entry.in_ids = self.by_ids.add(entry, anchor, prompt, reply)

    def _index_text(self, entry: Entry, wording: Wording, reply: bytes | None = None) -> None:
        if reply is None:
            reply = self.vocabulary.shown_text(entry.turn.sampled_ids(), entry.turn.shown)
        anchor = self.by_text.trie.root
        if parent := entry.parent:
            assert parent.in_text is not None
            anchor = parent.in_text.end if wording.after_reply else parent.in_text.start
        entry.in_text = self.by_text.add(entry, anchor, wording.text, reply)

    @contextmanager
    def reading_for(self, key: bytes, session: str | None) -> Iterator[Iterator[None]]:
        """Rule 7: gives steps that decode the turns which came as ids and which a lookup of `key` could need.

        Decoding takes memory, so their rollouts are pinned until the block ends: else they could evict themselves.
        """
        if session:
            resident = self.sessions.get(session)
            waiting = list(resident.entries.values()) if resident and resident.unread else []
        else:
            waiting = [*self._unread.get(key[:HEAD_BYTES], ()), *self._unread.get(b"", ())]
            waiting = [entry for entry in waiting if session in (None, entry.resident.session)]
        residents = dict.fromkeys(entry.resident for entry in waiting)
        for resident in residents:
            self.pin(resident)
        try:
            yield self._read_each(waiting)
        finally:
            for resident in residents:
                self.unpin(resident)

    def _read_each(self, entries: list[Entry]) -> Iterator[None]:
        for entry in entries:
            if entry.in_text is None and not entry.resident.dropped:
                self._read(entry)
                yield

    def _read(self, last: Entry) -> None:
        chain = [last]
        while (parent := chain[-1].parent) and parent.in_text is None:
            chain.append(parent)
        for entry in reversed(chain):
            turn, context = entry.turn, unpack_ids(entry.turn.unexpanded or entry.turn.context)
            if parent := entry.parent:
                whole = turn.kept >= parent.turn.shown.tokens
                kept = parent.turn.sampled_ids(parent.turn.shown.tokens if whole else 0, turn.kept)
                wording = Wording(whole, self.vocabulary.spell(kept + context))
            else:
                wording = Wording(False, self.vocabulary.prompt_key(context))
            self._index_text(entry, wording)
            self._forget_unread(entry)

    def _forget_unread(self, entry: Entry) -> None:
        entry.resident.unread -= 1
        del self._unread[entry.head][entry]
        if not self._unread[entry.head]:
            del self._unread[entry.head]

    def set_rewards(self, resident: Resident, rewards: dict[int, Reward], finished: int) -> None:
        self._turn_bytes += _rewards_size(rewards) - _rewards_size(resident.rewards)
        resident.rewards = rewards
        if finished != resident.finished:
            self.finished.pop(resident.finished, None)
            resident.finished = finished
            if finished:
                self.finished[finished] = resident

    def drop(self, resident: Resident) -> None:
        """Forget a rollout. Requests in flight that belong to it see `dropped`, and record nothing."""
        resident.dropped = True
        self._idle.discard(resident)
        del self.rollouts[resident.id]
        self.sessions.pop(resident.session, None)
        self.set_rewards(resident, {}, 0)
        # Newest first, so that no trie node is merged only to be removed.
        for entry in reversed(resident.entries.values()):
            assert entry.in_ids is not None
            self.by_ids.remove(entry.in_ids)
            if entry.in_text:
                self.by_text.remove(entry.in_text)
            else:
                self._forget_unread(entry)
            entry.in_ids = entry.in_text = None
            if (tag := entry.turn.tag) and (others := tuple(e for e in self._tags.pop(tag).entries if e is not entry)):
                self._tags[tag] = Namesakes(others)
            self.turns -= 1
            self.tokens -= _tokens(entry.turn)
            self._turn_bytes -= _size(entry.turn)
        resident.entries = {}

    def _evict(self) -> None:
        while self.full and (resident := self._idle.first(self.versions.oldest_kept(self.keep_versions))):
            self.counts["rollouts"] += 1
            self.counts["turns"] += len(resident.entries)
            if not resident.fetched and not self.backed:
                self.counts["unfetched_rollouts"] += 1
                if time.monotonic() - self._warned > WARN_EVERY_SECONDS:
                    self._warned = time.monotonic()
                    logger.warning(
                        "the cache is full and is dropping rollouts that nobody has fetched (%d so far): "
                        "fetch them sooner, raise --max-cache-mb, or use --data-dir",
                        self.counts["unfetched_rollouts"],
                    )
            self.drop(resident)
