"""Turns by their ids, spelled as in JSON, so that the known part of a prompt is never parsed."""

from radix.index import Index
from radix.spelling import Vocabulary, spell_ids, spell_packed
from radix.tree import CachedTurn
from radix.turn import ID_BYTES, Turn

MOST_ID_BYTES = 8


class IdIndex(Index):
    def follow(self, turn: Turn, first: int, key: bytes, offset: int) -> tuple[int, int]:
        kept = first
        for token in turn.sampled_ids(first):
            piece = b"%d," % token
            if not key.startswith(piece, offset):
                break
            kept += 1
            offset += len(piece)
        return kept, offset

    def text_of(self, key: bytes, offset: int, size: int, vocabulary: Vocabulary) -> bytes:
        """These ids have not been checked yet."""
        numbers = key[offset : offset + MOST_ID_BYTES * size].split(b",")[:-1][:size]
        return vocabulary.spell([int(one) for one in numbers if one.isdigit() and len(one) <= MOST_ID_BYTES])[:size]

    def add(self, cached: CachedTurn, spelled_context: bytes = b"") -> None:
        """`spelled_context` spares spelling the turn's context again."""
        turn, parent = cached.turn, cached.parent
        prompt = spelled_context or spell_packed(turn.context)
        anchor = self.trie.root
        if parent is not None:
            assert parent.in_ids is not None
            if turn.kept >= parent.turn.shown.tokens:
                anchor, first = parent.in_ids.reply_end, parent.turn.shown.tokens
            else:
                anchor, first = parent.in_ids.prompt_end, 0
            prompt = spell_ids(parent.turn.sampled_ids(first, turn.kept)) + prompt
        reply = spell_packed(turn.sampled[: turn.shown.tokens * ID_BYTES])
        cached.in_ids = self._enter(cached, anchor, prompt, reply)

    def remove(self, cached: CachedTurn) -> None:
        assert cached.in_ids is not None
        self._erase(cached.in_ids)
        cached.in_ids = None
