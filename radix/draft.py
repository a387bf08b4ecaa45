"""A turn between its request and its reply."""

from dataclasses import dataclass
from typing import Any

from radix.resident import Entry, Path, Resident
from radix.spelling import Vocabulary, spell_ids
from radix.turn import ID_BYTES, Link, Turn, Wording, unpack_ids

# An end this long does not come back by chance; a closing tag alone, which is shorter, does.
END_BYTES = 32
# Invented and real tool output can end alike too, so this many pieces from all over the text are looked for.
PIECES, PIECE_BYTES = 16, 8


def _reappears(dropped: bytes, rest: bytes) -> bool:
    """Whether the `rest` of a prompt holds the `dropped` end of a reply: whole, or changed in places but not cut."""
    if dropped and rest.startswith(dropped):
        return True
    if len(dropped) < END_BYTES or dropped[-END_BYTES:] not in rest:
        return False
    step = max(len(dropped) // PIECES, PIECE_BYTES)
    pieces = [dropped[start : start + PIECE_BYTES] for start in range(0, len(dropped) - PIECE_BYTES + 1, step)]
    return sum(piece in rest for piece in pieces) >= 0.75 * len(pieces)


@dataclass(slots=True)
class Draft:
    """Holds its rollout in memory, and counts as continuing its parent, until the cache releases it."""

    resident: Resident
    asked: int
    parent: Entry | None = None
    kept: int = 0
    link: Link = "whole"
    fork: str = ""
    context: bytes = b""
    spelled_context: bytes = b""  # As `spell_ids` writes it, if that is at hand.
    wording: Wording | None = None  # None for a prompt that came as ids.

    @property
    def reused(self) -> int:
        """How many of the prompt's tokens come from recorded turns."""
        return self.parent.turn.start + self.kept if self.parent else 0

    @property
    def length(self) -> int:
        return self.reused + len(self.context) // ID_BYTES

    def path(self) -> Path:
        return self.parent.path(self.kept) if self.parent else []

    def spell_reused(self) -> list[bytes]:
        """The reused ids as JSON, in the index's own pieces, so that a request in flight holds no copy of them."""
        if self.parent is None:
            return []
        turn, mark = self.parent.turn, self.parent.in_ids
        assert mark is not None
        if self.kept >= turn.shown.tokens:
            return [*mark.end.labels(), spell_ids(turn.sampled_ids(turn.shown.tokens, self.kept))]
        return [*mark.start.labels(), spell_ids(turn.sampled_ids(0, self.kept))]

    def turn(self, **reply: Any) -> Turn:
        return Turn(
            asked=self.asked,
            parent=self.parent.turn.id if self.parent else 0,
            kept=self.kept,
            link=self.link,
            fork=self.fork,
            start=self.length,
            context=self.context,
            **reply,
        )

    def judge_link(self, vocabulary: Vocabulary) -> None:
        """Rule 4: tell a reply whose end was cut off from one that was changed further up."""
        if self.parent is None or self.kept >= self.parent.turn.shown.tokens:
            return
        turn = self.parent.turn
        dropped = vocabulary.spell(turn.sampled_ids(self.kept, turn.shown.tokens), True).strip()
        rest = vocabulary.spell(unpack_ids(self.context[: (len(dropped) + 2 * END_BYTES) * ID_BYTES]), True).lstrip()
        reappears = _reappears(dropped, rest)
        self.link = "branch" if reappears or self.fork else "cut"
        self.fork = self.fork or ("edited" if reappears else "trimmed")
