"""A turn between its request and its reply."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Any

from radix.spelling import Vocabulary, spell_ids
from radix.tree import CachedTurn, Tree
from radix.turn import ID_BYTES, Link, Path, PromptText, Turn, unpack_ids

# An end this long does not come back by chance; a closing tag alone, which is shorter, does.
END_BYTES = 32
# Invented and real tool output can end alike too, so pieces from all over the text are looked for as well.
PIECES = 16
PIECE_BYTES = 8
SHARE_OF_PIECES = 0.75
COMPARED_BYTES = 100


@dataclass(slots=True)
class PendingTurn:
    """Its tree must stay in the forest meanwhile."""

    tree: Tree
    asked: int
    parent: CachedTurn | None = None
    kept: int = 0
    link: Link = "whole"
    fork: str = ""
    context: bytes = b""
    spelled_context: bytes = b""  # As `spell_ids` writes it, if that is at hand.
    prompt_text: PromptText | None = None  # None for a prompt that came as ids.

    @property
    def reused(self) -> int:
        """How many of the prompt's tokens come from recorded turns."""
        if self.parent is None:
            return 0
        return self.parent.turn.start + self.kept

    @property
    def length(self) -> int:
        return self.reused + len(self.context) // ID_BYTES

    def path(self) -> Path:
        if self.parent is None:
            return []
        return self.parent.path(self.kept)

    def spell_reused(self) -> list[bytes]:
        """The reused ids as JSON, in the index's own pieces, so that a request in flight holds no copy of them."""
        if self.parent is None:
            return []
        turn, entry = self.parent.turn, self.parent.in_ids
        assert entry is not None
        if self.kept >= turn.shown.tokens:
            return [*entry.reply_end.labels(), spell_ids(turn.sampled_ids(turn.shown.tokens, self.kept))]
        return [*entry.prompt_end.labels(), spell_ids(turn.sampled_ids(0, self.kept))]

    def turn(self, **reply: Any) -> Turn:
        """The whole turn, given the fields that come from its reply."""
        return Turn(
            asked=self.asked,
            parent=self.parent.turn.id if self.parent else 0,
            kept=self.kept,
            link=self.link,
            fork=self.fork,
            start=self.length,
            own_context=self.context,
            **reply,
        )

    def judge_link(self, vocabulary: Vocabulary) -> None:
        """Tell a parent's reply whose end the client cut off from one that it changed further up."""
        if self.parent is None or self.kept >= self.parent.turn.shown.tokens:
            return
        if self.fork:
            self.link = "branch"
            return
        turn = self.parent.turn
        dropped = vocabulary.spell(turn.sampled_ids(self.kept, turn.shown.tokens), hide_specials=True).strip()
        nearby = unpack_ids(self.context[: (len(dropped) + 2 * END_BYTES) * ID_BYTES])
        rest = vocabulary.spell(nearby, hide_specials=True).lstrip()
        if reappears(dropped, rest):
            self.link, self.fork = "branch", "edited"
            return
        # An invented result that was replaced by the real one can look like an edit, so neither trains by default.
        instead = vocabulary.spell(list(takewhile(lambda token: token not in vocabulary.specials, nearby))).strip()
        is_replaced = 0 < len(instead) < len(rest) and max(len(instead), len(dropped)) < END_BYTES // 2
        self.link, self.fork = "cut", "edited" if is_replaced or resembles(dropped, rest) else "trimmed"


def resembles(dropped: bytes, rest: bytes) -> bool:
    """Whether the `rest` of a prompt begins much as the `dropped` text did. This only names a fork."""
    dropped = dropped[:COMPARED_BYTES]
    blocks = SequenceMatcher(None, dropped, rest[: len(dropped) + PIECE_BYTES], autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks if block.size > 2) > len(dropped) / 2


def reappears(dropped: bytes, rest: bytes) -> bool:
    """Whether the `rest` of a prompt holds the `dropped` end of a reply: whole, or changed in places but not cut."""
    if dropped and rest.startswith(dropped):
        return True
    if len(dropped) < END_BYTES or dropped[-END_BYTES:] not in rest:
        return False
    step = max(len(dropped) // PIECES, PIECE_BYTES)
    starts = range(0, len(dropped) - PIECE_BYTES + 1, step)
    found = sum(dropped[start : start + PIECE_BYTES] in rest for start in starts)
    return found >= SHARE_OF_PIECES * len(starts)
