"""Where a prompt does not go on from the turn before, and how the two differ. Why they do is not known."""

import re
from collections.abc import Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple

from radix.spelling import Vocabulary
from radix.trajectory import flatten
from radix.turn import ID_BYTES, Turn, unpack_ids
from slime_router.core.sampling import Json
from slime_router.rollouts.model import Rollout
from slime_router.viewer.dialogue import Chats, ShownMessage

MOST_COMPARED = 2000  # Messages, lines or words, after their common start. The comparison takes quadratic time.
MOST_CHANGES = 40
WORD = re.compile(r"\w+|\s|[^\w\s]+")


class Piece(NamedTuple):
    """A message, or a line of text."""

    role: str  # Empty for a line.
    text: str


def tokens_through(rollout: Rollout, turn: Turn) -> bytes:
    return flatten(rollout.path_to(turn)).ids.tobytes()


def forks_of(rollout: Rollout) -> dict[int, Turn]:
    """By the id of each turn that forks, the turn before it: the last that the same agent got from the same model.

    Another sample for a prompt that was sent before is no fork.
    """
    forks, last = {}, dict[tuple[str, str], Turn]()
    prompts, continued = set(), set()
    for turn in rollout.turns.values():
        before, prompt = last.get((turn.agent, turn.model)), (turn.parent, turn.kept, turn.context)
        takes_up_whole = bool(turn.parent) and turn.link == "whole"
        goes_on = takes_up_whole and not turn.fork and turn.parent not in continued
        if before and not goes_on and prompt not in prompts:
            forks[turn.id] = before
        last[turn.agent, turn.model] = turn
        prompts.add(prompt)
        if takes_up_whole:
            continued.add(turn.parent)
    return forks


def changes_at(rollout: Rollout, turn: Turn, before: Turn, chats: Chats, vocabulary: Vocabulary) -> Json:
    """Two chats are compared by their messages, unless the new one only adds to those. Anything else is by text."""
    old, new = (list(map(_piece, messages)) for messages in (chats.through(before), chats.through(turn)[:-1]))
    is_by_messages = bool(old and new) and old != new[: len(old)]
    if not is_by_messages:
        prompt = tokens_through(rollout, turn)[: turn.start * ID_BYTES]
        texts = (vocabulary.decode(unpack_ids(tokens)) for tokens in (tokens_through(rollout, before), prompt))
        old, new = ([Piece("", line) for line in text.splitlines(keepends=True)] for text in texts)
    changes = list(_changes(old, new))
    return {
        "before": f"{before.id:x}",
        "by": "messages" if is_by_messages else "text",
        "changes": [_described(*change) for change in changes[:MOST_CHANGES]],
        "more": max(len(changes) - MOST_CHANGES, 0),
    }


def _piece(message: ShownMessage) -> Piece:
    return Piece(message.role, "\n".join(filter(None, [message.text, *map(" ".join, message.calls)])))


def _opcodes(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[bool, slice, slice]]:
    """Stretches of the two, each with whether it is alike in both."""
    start = next((at for at, pair in enumerate(zip_longest(old, new)) if pair[0] != pair[1]), len(old))
    end = start + MOST_COMPARED
    yield True, slice(0, start), slice(0, start)
    for kind, *ends in SequenceMatcher(None, old[start:end], new[start:end], autojunk=False).get_opcodes():
        old_start, old_end, new_start, new_end = (start + at for at in ends)
        yield kind == "equal", slice(old_start, old_end), slice(new_start, new_end)
    if old[end:] or new[end:]:
        yield old[end:] == new[end:], slice(end, None), slice(end, None)


def _changes(old: list[Piece], new: list[Piece]) -> Iterator[tuple[Piece | None, Piece | None]]:
    """A message counts as changed if one with the same role stands in its place, and nothing else has moved."""
    for is_alike, in_old, in_new in _opcodes(old, new):
        gone, come = _joined(old[in_old]), _joined(new[in_new])
        if is_alike:
            continue
        is_end = in_new.stop is None or in_new.stop >= len(new)
        in_place = [piece.role for piece in (come[: len(gone)] if is_end else come)] == [piece.role for piece in gone]
        if in_place:
            yield from zip_longest(gone, come)
        else:
            yield from [*((piece, None) for piece in gone), *((None, piece) for piece in come)]


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Lines that follow one another are shown as one text."""
    if pieces and not pieces[0].role:
        return [Piece("", "".join(piece.text for piece in pieces))]
    return pieces


def _described(old: Piece | None, new: Piece | None) -> Json:
    """Each side is runs of text, with whether the other side lacks that run."""
    words = [WORD.findall(piece.text) if piece else [] for piece in (old, new)]
    stretches = list(_opcodes(*words))
    return {
        "kind": "changed" if old and new else "dropped" if old else "added",
        "role": (old or new or Piece("", "")).role,
        "recorded": _marked([(is_alike, words[0][part]) for is_alike, part, _ in stretches]),
        "sent": _marked([(is_alike, words[1][part]) for is_alike, _, part in stretches]),
    }


def _marked(stretches: list[tuple[bool, list[str]]]) -> list[tuple[str, bool]]:
    """A lone space or mark that both sides have is no common ground."""
    runs: list[tuple[str, bool]] = []
    for is_alike, words in filter(lambda stretch: stretch[1], stretches):
        text = "".join(words)
        differs = not is_alike or (bool(runs) and not any(map(str.isalnum, text)))
        if runs and runs[-1][1] == differs:
            text = runs.pop()[0] + text
        runs.append((text, differs))
    return runs
