"""Turns by their text. One that came as ids is decoded only when a text lookup could need it."""

from collections.abc import Iterator
from itertools import product

from radix.index import Index
from radix.spelling import Vocabulary
from radix.tree import CachedTurn, IndexEntry
from radix.turn import ID_BYTES, PromptText, Turn, unpack_ids

# Undecoded roots are filed under this many first bytes of their text.
OPENING_BYTES = 32
TOO_SHORT = b""

BucketKey = tuple[bool, bytes]  # Whether its roots have a session, and their opening.


class TextIndex(Index):
    def __init__(self) -> None:
        super().__init__()
        self.vocabulary = Vocabulary()
        self.undecoded = 0
        self._undecoded_roots: dict[BucketKey, dict[CachedTurn, None]] = {}

    def follow(self, turn: Turn, first: int, key: bytes, offset: int) -> tuple[int, int]:
        return self.vocabulary.follow(turn, first, key, offset)

    def text_of(self, key: bytes, offset: int, size: int, vocabulary: Vocabulary) -> bytes:
        return key[offset : offset + size]

    def add(self, cached: CachedTurn, prompt_text: PromptText | None, reply_text: bytes | None = None) -> None:
        """`reply_text` spares decoding the turn's shown reply again."""
        if prompt_text is not None:
            self._add(cached, prompt_text, reply_text)
            return
        self.undecoded += 1
        cached.tree.undecoded += 1
        if not cached.turn.parent:
            cached.opening = self._opening(cached.turn)
            self._undecoded_roots.setdefault(_bucket_key(cached), {})[cached] = None

    def _opening(self, root: Turn) -> bytes:
        first_ids = (root.unexpanded or root.context)[: 2 * OPENING_BYTES * ID_BYTES]
        text = self.vocabulary.prompt_key(unpack_ids(first_ids))
        if len(text) < OPENING_BYTES:
            return TOO_SHORT
        return text[:OPENING_BYTES]

    def remove(self, cached: CachedTurn) -> None:
        if cached.in_text is None:
            self._forget_undecoded(cached)
        else:
            self._erase(cached.in_text)
            cached.in_text = None

    def undecoded_roots_like(self, key: bytes, with_sessions: bool) -> list[CachedTurn]:
        """The roots whose text could be a start of `key`."""
        buckets = product({False, with_sessions}, {key[:OPENING_BYTES], TOO_SHORT})
        return [root for bucket in buckets for root in self._undecoded_roots.get(bucket, ())]

    def decode_each(self, turns: list[CachedTurn]) -> Iterator[None]:
        """Pauses after each turn, so that an event loop can do other work."""
        for cached in turns:
            if cached.in_text is None and cached.tree.indexing != "removed":
                self.entry_of(cached)
                yield

    def _add(self, cached: CachedTurn, prompt_text: PromptText, reply_text: bytes | None = None) -> None:
        if reply_text is None:
            reply_text = self.vocabulary.shown_text(cached.turn.sampled_ids(), cached.turn.shown)
        parent = cached.parent
        anchor, text = self.trie.root, prompt_text.text
        if prompt_text.borrowed:
            source = self.entry_of(cached.tree.indexed[cached.turn.source_id])
            anchor, rest = source.prompt_end.back_to(prompt_text.borrowed)
            text = rest + text
        elif parent is not None:
            entry = self.entry_of(parent)
            anchor = entry.reply_end if prompt_text.after_reply else entry.prompt_end
        cached.in_text = self._enter(cached, anchor, text, reply_text)

    def entry_of(self, cached: CachedTurn) -> IndexEntry:
        """The turn and its ancestors are decoded first, as far as they are not yet."""
        undecoded = []
        last: CachedTurn | None = cached
        while last is not None and last.in_text is None:
            undecoded.append(last)
            last = last.parent
        for one in reversed(undecoded):
            self._add(one, self._decoded_prompt(one))
            self._forget_undecoded(one)
        assert cached.in_text is not None
        return cached.in_text

    def _decoded_prompt(self, cached: CachedTurn) -> PromptText:
        turn, parent = cached.turn, cached.parent
        context = unpack_ids(turn.unexpanded or turn.context)
        if parent is None:
            return PromptText(after_reply=False, text=self.vocabulary.prompt_key(context))
        after_reply = turn.kept >= parent.turn.shown.tokens
        first = parent.turn.shown.tokens if after_reply else 0
        kept = parent.turn.sampled_ids(first, turn.kept)
        return PromptText(after_reply, self.vocabulary.spell(kept + context))

    def _forget_undecoded(self, cached: CachedTurn) -> None:
        self.undecoded -= 1
        cached.tree.undecoded -= 1
        if cached.turn.parent:
            return
        alike = self._undecoded_roots[_bucket_key(cached)]
        del alike[cached]
        if not alike:
            del self._undecoded_roots[_bucket_key(cached)]


def _bucket_key(root: CachedTurn) -> BucketKey:
    return bool(root.tree.session), root.opening
