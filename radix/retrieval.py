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


def ends_with(vocabulary: Vocabulary, key: bytes, match: Match, may_go_on: bool) -> bool:
    """Whether a text holds all of a matched reply, and that is the last reply in it.

    Only whitespace and special tokens may follow. With `may_go_on` so may other text, such as a last observation,
    once the reply has clearly ended: ` 4` is not the reply in `It is 42`.
    """
    turn = match.entry.turn
    if vocabulary.spell(turn.sampled_ids(match.kept, turn.shown.tokens), True).strip():
        return False
    rest = retrieve(vocabulary, key, [match]).rest
    if not vocabulary.without_specials(rest).strip():
        return True
    if not (may_go_on and match.whole and turn.finish == "stop"):
        return False
    has_end_mark = turn.length > turn.shown.tokens or turn.sampled_ids()[-1] in vocabulary.specials
    return rest.startswith(b"\n") or (has_end_mark and match.kept == turn.length)
