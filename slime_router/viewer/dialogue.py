"""A chat turn as the messages that were sent, found in its text by its outline. Any other turn has only its text."""

from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from radix.spelling import Vocabulary
from radix.turn import Turn, unpack_ids
from slime_router.core.sampling import Json
from slime_router.models.outline import Excerpt, Outline, Said, read_outline
from slime_router.models.recognition import read_note
from slime_router.rollouts.model import Rollout


class Located(NamedTuple):
    said: Said
    texts: list[tuple[int, int]]  # Those that were found.
    reasoning: tuple[int, int] | None

    @property
    def spans(self) -> list[tuple[int, int]]:
        return sorted([*self.texts, *filter(None, [self.reasoning])])


def outline_of(turn: Turn) -> Outline | None:
    encoded = read_note(turn.note).outline if turn.note else b""
    return read_outline(encoded) if encoded else None


def whole_chat(rollout: Rollout, outline: Outline) -> list[Said]:
    """All the messages that a turn answers."""
    parts = [outline.messages]
    while outline.after in rollout.turns and (earlier := outline_of(rollout.turns[outline.after])):
        parts += [[earlier.reply], earlier.messages]
        outline = earlier
    return [said for part in reversed(parts) for said in part]


def _locate(messages: list[Said], text: str) -> list[Located]:
    """From the end, since a turn's own text may begin in the middle of its chat."""
    end = len(text)

    def span_of(excerpt: Excerpt | None) -> tuple[int, int] | None:
        nonlocal end
        at = excerpt.last_in(text, end) if excerpt else None
        if excerpt is None or at is None:
            return None
        end = at
        return at, at + excerpt.length

    located = []
    for said in reversed(messages):
        texts = list(filter(None, map(span_of, reversed(said.texts))))
        located.append(Located(said, texts[::-1], span_of(said.reasoning)))
    return located[::-1]


def _described(located: list[Located], text: str, end_tokens: Collection[str] = ()) -> list[Json]:
    """What was not found as it was sent is shown as the model read it: all that lies between its neighbours."""
    described, start = [], 0
    for place, one in enumerate(located):
        end = next((later.spans[0][0] for later in located[place + 1 :] if later.spans), len(text))
        said, is_whole = one.said, len(one.texts) == len(one.said.texts)
        after_reasoning = one.reasoning[1] if one.reasoning else start
        last = max((span[1] for span in one.spans), default=start)
        message = {
            "role": said.role,
            "reasoning": text[slice(*one.reasoning)] if one.reasoning else "",
            "text": "\n".join(text[slice(*span)] for span in one.texts)
            if is_whole
            else text[after_reasoning:end].strip(),
            "rewritten": not is_whole,
            "calls": _calls(said.calls, text[last:end] if is_whole else "", end_tokens),
        }
        described.append(message)
        start = last
    return described


def _calls(names: list[str], text: str, end_tokens: Collection[str]) -> list[Json]:
    """Each has its text from the line on which its name stands. The last runs to the token that ends the message."""
    starts, at = [], 0
    for name in names:
        found = text.find(name, at)
        starts.append(max(text.rfind("\n", at, found) + 1, at) if found >= 0 else at)
        at = found + len(name) if found >= 0 else at
    ends = [found for token in end_tokens if (found := text.find(token, at)) >= 0]
    spans = pairwise([*starts, min(ends, default=len(text))])
    return [{"name": name, "text": text[start:end].strip()} for name, (start, end) in zip(names, spans, strict=True)]


def _end_token(turn: Turn, vocabulary: Vocabulary) -> str:
    """The special token that it stopped on, if any."""
    last = turn.sampled_ids()[-1:]
    return vocabulary.decode(last) if turn.finish == "stop" and last[0] in vocabulary.specials else ""


def conversation(rollout: Rollout, turn: Turn, vocabulary: Vocabulary) -> Json | None:
    """The messages in a turn's own context, and its reply."""
    outline = outline_of(turn)
    if outline is None:
        return None
    text = vocabulary.decode(unpack_ids(turn.context))
    is_plain = outline.after == turn.parent and not turn.fork
    located = _locate(outline.messages if is_plain else whole_chat(rollout, outline), text)
    if turn.parent and not (is_plain and outline.after):  # The first messages are in the turns before it.
        first = next((place for place, one in enumerate(located) if one.spans), len(located) - 1)
        if turn.link != "whole" and first > 0 and located[first - 1].said.calls:
            first -= 1  # Its text begins in the middle of that message's tool call.
        located = located[first:]
    sampled = vocabulary.decode(turn.sampled_ids()).removesuffix(_end_token(turn, vocabulary))
    [reply] = _described(_locate([outline.reply], sampled), sampled)
    has_calls = any(one.said.calls for one in located)
    end_tokens = {_end_token(one, vocabulary) for one in rollout.turns.values() if has_calls} - {""}
    return {"messages": _described(located, text, end_tokens), "reply": reply}
