"""Where a prompt left the recorded history, and why.

When a turn is recorded, the router sees only that the prompt does not go on from a reply. Here there is the whole
rollout to compare it with, and time to do so.
"""

from collections.abc import Iterator
from typing import NamedTuple

from radix.spelling import Vocabulary
from radix.trajectory import flatten
from radix.trie import common_length
from radix.turn import ID_BYTES, Turn, unpack_ids
from slime_router.models.formats import END_THINK
from slime_router.models.outline import Said
from slime_router.rollouts.model import Rollout
from slime_router.viewer.dialogue import outline_of, whole_chat

MOST_TIES = 4


class Fork(NamedTuple):
    cause: str
    left: Turn  # The last turn of the history that it leaves.
    position: int  # Of the first token that differs.
    lost_replies: int = 0


class HistoryPiece(NamedTuple):
    """Whether a prompt still has one piece of a history: a reply, or what stood before one."""

    is_reply: bool
    is_kept: bool


def tokens_through(rollout: Rollout, turn: Turn) -> bytes:
    return flatten(rollout.path_to(turn)).ids.tobytes()


def prompt_of(rollout: Rollout, turn: Turn) -> bytes:
    return tokens_through(rollout, turn)[: turn.start * ID_BYTES]


def _shared_with(rollout: Rollout, tokens: bytes) -> dict[int, int]:
    """How many of these tokens each turn's path begins with."""
    shared: dict[int, int] = {}
    for turn in rollout.turns.values():
        reused = rollout.turns[turn.parent].start + turn.kept if turn.parent else 0
        shared[turn.id] = min(shared.get(turn.parent, 0), reused)
        if shared[turn.id] == reused:
            shared[turn.id] += common_length(turn.context + turn.sampled, tokens, reused * ID_BYTES) // ID_BYTES
    return shared


def may_be_forks(rollout: Rollout) -> Iterator[Turn]:
    """All but the first turn and those that simply go on from the end of a history."""
    continued = set()
    for place, turn in enumerate(rollout.turns.values()):
        if turn.fork or (place and (not turn.parent or turn.parent in continued)):
            yield turn
        if turn.link == "whole":
            continued.add(turn.parent)


def fork_at(rollout: Rollout, turn: Turn, vocabulary: Vocabulary) -> Fork | None:
    """None for another try at the same prompt, or for a side conversation, such as a sub-agent's."""
    prompt = prompt_of(rollout, turn)
    shared = _shared_with(rollout, prompt)
    earlier = [other for other in rollout.turns.values() if other.id < turn.id]
    continued = {other.parent for other in earlier if other.link == "whole"}
    ends = [other for other in earlier if other.id not in continued and shared[other.id] < other.end]
    if turn.link != "whole":
        ends = [other for other in ends if shared[other.id] >= shared[turn.parent]] or [rollout.turns[turn.parent]]
    if not ends:
        return None

    def likeness(other: Turn) -> tuple[bool, int]:
        return other.agent == turn.agent, shared[other.id]

    best = max(map(likeness, ends))
    ties = [other for other in reversed(ends) if likeness(other) == best][:MOST_TIES]
    kept = {other.id: _kept(rollout, other, turn, prompt, vocabulary) for other in ties}
    left = max(ties, key=lambda other: sum(piece.is_kept for piece in kept[other.id]))
    position, pieces = shared[left.id], kept[left.id]
    lost_replies = sum(piece.is_reply and not piece.is_kept for piece in pieces)
    loses_more = any(not piece.is_reply and not piece.is_kept for piece in pieces)
    if lost_replies and loses_more and position < turn.start:
        if _only_drops(rollout, left, turn, pieces):
            return Fork("turns_dropped", left, position, lost_replies)
        if (left.agent, left.model) == (turn.agent, turn.model) and not _is_taken_up_again(rollout, left, turn):
            return Fork("history_replaced", left, position, lost_replies)
    if loses_more and not lost_replies and position < turn.start and turn.fork in ("", "message_changed"):
        return Fork("context_changed", left, position)
    return Fork(turn.fork, left, position) if turn.fork else None


def _only_drops(rollout: Rollout, left: Turn, turn: Turn, pieces: list[HistoryPiece]) -> bool:
    """Whether the prompt has `left`'s reply, and before it nothing new, such as a summary."""
    old, new = outline_of(left), outline_of(turn)
    if not (old and new):  # Text has no messages to tell apart, so the last exchange must do.
        return all(piece.is_kept for piece in pieces[-2:])
    known, sent = list(map(_gist, whole_chat(rollout, old))), list(map(_gist, whole_chat(rollout, new)))
    places = [at for at, message in enumerate(sent) if message == _gist(old.reply)]
    return bool(places) and all(message in known for message in sent[: places[-1]])


def _gist(said: Said) -> tuple[object, ...]:
    """Templates and agents drop reasoning, which makes it no other message."""
    return said.role, said.texts, said.calls


def _is_taken_up_again(rollout: Rollout, left: Turn, turn: Turn) -> bool:
    """Whether a later prompt is more like the history that a turn left than like that turn's own."""
    with_left, with_turn = (_shared_with(rollout, tokens_through(rollout, one)) for one in (left, turn))
    return any(with_left[later] > with_turn[later] for later in rollout.turns if later > turn.id)


def _kept(rollout: Rollout, left: Turn, turn: Turn, prompt: bytes, vocabulary: Vocabulary) -> list[HistoryPiece]:
    """The pieces of `left`'s history, in order. They are sought from the end, so that none is found twice."""
    old, new = outline_of(left), outline_of(turn)
    kept = []
    if old and new:
        sent = list(map(_gist, whole_chat(rollout, new)))
        for said in reversed([*whole_chat(rollout, old), old.reply]):
            message = _gist(said)
            at = next((at for at in reversed(range(len(sent))) if sent[at] == message), None)
            kept.append(HistoryPiece(said.role == "assistant", at is not None))
            sent = sent[:at]
        return kept[::-1]
    text = vocabulary.decode(unpack_ids(prompt), True)
    for one, count in reversed(rollout.path_to(left)):
        reply = vocabulary.decode(one.sampled_ids(0, min(count, one.shown.tokens)), True).rpartition(END_THINK)[2]
        for is_reply, piece in ((True, reply), (False, vocabulary.decode(unpack_ids(one.context), True))):
            found = text.rfind(piece.strip())
            kept.append(HistoryPiece(is_reply, found >= 0))
            text = text[:found] if found >= 0 else text
    return kept[::-1]
