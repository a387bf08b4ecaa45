"""From a rollout's whole text to the tokens behind it."""

from typing import NamedTuple

from radix.index import Match
from radix.spelling import REPLACEMENT, Vocabulary
from radix.turn import Path


class Retrieval(NamedTuple):
    path: Path
    rest: bytes  # The end of the text, which no turn covers.
    ambiguous: bool


def retrieve(vocabulary: Vocabulary, key: bytes, matches: list[Match]) -> Retrieval:
    """Read off the first of some equal matches. A text that ends at a reply gets that reply's hidden tail too."""
    if not matches:
        return Retrieval([], key, ambiguous=False)
    match, *others = matches
    turn = match.cached.turn
    path = match.cached.path(match.kept)
    identity = _identity(path)
    ambiguous = any(_identity(other.cached.path(other.kept)) != identity for other in others)
    rest = key[match.end :]
    if match.whole and _begins_tail(vocabulary, rest, turn.sampled_ids(match.kept)):
        return Retrieval([*path[:-1], (turn, turn.length)], b"", ambiguous)
    return Retrieval(path, rest, ambiguous)


def _identity(path: Path) -> list[object]:
    return [(turn.context, turn.sampled, kept, turn.spans) for turn, kept in path]


def _begins_tail(vocabulary: Vocabulary, text: bytes, tail: tuple[int, ...]) -> bool:
    if tail and text == REPLACEMENT:
        return True
    return any(vocabulary.decode(tail, hide).encode().startswith(text) for hide in (False, True))


def ends_with(vocabulary: Vocabulary, key: bytes, match: Match, may_go_on: bool) -> bool:
    """Whether a text holds all of a matched reply, and that is the last reply in it.

    Only whitespace and special tokens may follow. With `may_go_on` so may other text, such as a last observation,
    once the reply has clearly ended: ` 4` is not the reply in `It is 42`.
    """
    turn = match.cached.turn
    left_out = vocabulary.spell(turn.sampled_ids(match.kept, turn.shown.tokens), hide_specials=True)
    if left_out.strip():
        return False
    rest = retrieve(vocabulary, key, [match]).rest
    if not vocabulary.without_specials(rest).strip():
        return True
    if not (may_go_on and match.whole and turn.finish == "stop"):
        return False
    has_end_mark = turn.length > turn.shown.tokens or turn.sampled_ids()[-1] in vocabulary.specials
    spells_end_mark = has_end_mark and match.kept == turn.length
    return spells_end_mark or rest.startswith(b"\n")
