"""From a text to the tokens behind it."""

from typing import NamedTuple

from radix.index import Match
from radix.resident import Path
from radix.spelling import REPLACEMENT, Vocabulary


class Retrieval(NamedTuple):
    path: Path
    rest: bytes  # The end of the text, which no turn covers.
    ambiguous: bool


def _identity(path: Path) -> list[object]:
    return [(turn.context, turn.sampled, kept, turn.spans) for turn, kept in path]


def retrieve(vocabulary: Vocabulary, key: bytes, matches: list[Match]) -> Retrieval:
    """Read off the first of some equal matches. A text that ends at a reply gets its hidden tail too (rule 3)."""
    if not matches:
        return Retrieval([], key, False)
    match = matches[0]
    turn, kept, rest = match.entry.turn, match.kept, key[match.end :]
    path = match.entry.path(kept)
    identity = _identity(path)
    ambiguous = any(_identity(other.entry.path(other.kept)) != identity for other in matches[1:])
    if match.whole:
        tail = turn.sampled_ids(kept)
        spellings = (vocabulary.spell(tail, hide).decode(errors="replace").encode() for hide in (False, True))
        if any(spelling.startswith(rest) for spelling in spellings) or (tail and rest == REPLACEMENT):
            path[-1], rest = (turn, turn.length), b""
    return Retrieval(path, rest, ambiguous)
