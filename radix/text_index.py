"""Turns by their text. One that came as ids is decoded only when a text lookup could need it."""

from collections.abc import Iterator

from radix.cached import CachedRollout, CachedTurn
from radix.index import Index
from radix.spelling import Vocabulary
from radix.turn import ID_BYTES, PromptText, Turn, unpack_ids

# Undecoded turns are filed under this many first bytes of their rollout's text.
OPENING_BYTES = 32
TOO_SHORT = b""


class TextIndex(Index):
    def __init__(self) -> None:
        super().__init__()
        self.vocabulary = Vocabulary()
        self._undecoded: dict[bytes, dict[CachedTurn, None]] = {}

    def follow(self, turn: Turn, first: int, key: bytes, offset: int) -> tuple[int, int]:
        return self.vocabulary.follow(turn, first, key, offset)

    def opening(self, root: Turn, prompt_text: PromptText | None) -> bytes:
        if prompt_text:
            text = prompt_text.text
        else:
            text = self.vocabulary.prompt_key(unpack_ids(root.context[: 2 * OPENING_BYTES * ID_BYTES]))
        if len(text) < OPENING_BYTES:
            return TOO_SHORT
        return text[:OPENING_BYTES]

    def add(self, cached: CachedTurn, prompt_text: PromptText | None, reply_text: bytes | None = None) -> None:
        """`reply_text` spares decoding the turn's shown reply again."""
        if prompt_text is None:
            self._undecoded.setdefault(cached.opening, {})[cached] = None
            cached.rollout.undecoded += 1
            return
        self._decode(cached.parent)
        self._add(cached, prompt_text, reply_text)

    def remove(self, cached: CachedTurn) -> None:
        if cached.in_text is None:
            self._forget_undecoded(cached)
        else:
            self._erase(cached.in_text)
            cached.in_text = None

    def undecoded_in(self, rollout: CachedRollout) -> list[CachedTurn]:
        if not rollout.undecoded:
            return []
        return list(rollout.turns.values())

    def undecoded_like(self, key: bytes) -> list[CachedTurn]:
        """The undecoded turns whose text could be a start of `key`."""
        return [*self._undecoded.get(key[:OPENING_BYTES], ()), *self._undecoded.get(TOO_SHORT, ())]

    def decode_each(self, turns: list[CachedTurn]) -> Iterator[None]:
        """Pauses after each turn, so that an event loop can do other work."""
        for cached in turns:
            if cached.in_text is None and not cached.rollout.dropped:
                self._decode(cached)
                yield

    def _add(self, cached: CachedTurn, prompt_text: PromptText, reply_text: bytes | None = None) -> None:
        if reply_text is None:
            reply_text = self.vocabulary.shown_text(cached.turn.sampled_ids(), cached.turn.shown)
        parent = cached.parent
        anchor = self.trie.root
        if parent is not None:
            assert parent.in_text is not None
            anchor = parent.in_text.reply_end if prompt_text.after_reply else parent.in_text.prompt_end
        cached.in_text = self._enter(cached, anchor, prompt_text.text, reply_text)

    def _decode(self, last: CachedTurn | None) -> None:
        """Index a turn and its ancestors by their text, as far as they are not yet."""
        undecoded = []
        while last is not None and last.in_text is None:
            undecoded.append(last)
            last = last.parent
        for cached in reversed(undecoded):
            self._add(cached, self._decoded_prompt(cached))
            self._forget_undecoded(cached)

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
        cached.rollout.undecoded -= 1
        alike = self._undecoded[cached.opening]
        del alike[cached]
        if not alike:
            del self._undecoded[cached.opening]
