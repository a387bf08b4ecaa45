"""A branch's chat, with each message beside the turn that brought it."""

import json
from typing import NamedTuple

from radix.spelling import Vocabulary
from radix.turn import Path, Turn
from slime_router.core.request import IMAGE, Message
from slime_router.core.transcript import ChatPart
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.transcripts import part_of, transcript_of
from slime_router.viewer.outlines import outlined_part


class ShownMessage(NamedTuple):
    role: str
    text: str
    calls: tuple[tuple[str, str], ...]  # Each function's name, and its arguments.
    reasoning: str

    @classmethod
    def of(cls, message: Message) -> "ShownMessage":
        functions = (call["function"] for call in message.get("tool_calls") or ())
        calls = tuple((one["name"], json.dumps(one.get("arguments", "?"), ensure_ascii=False)) for one in functions)
        text = message["content"].replace(IMAGE, "[image]").strip()
        return cls(message["role"], text, calls, message.get("reasoning_content") or "")

    @property
    def gist(self) -> tuple[object, ...]:
        """Templates and agents drop reasoning, which makes it no other message."""
        return self.role, self.text, self.calls


class Chats:
    """The chats of one rollout."""

    def __init__(self, rollout: Rollout, vocabulary: Vocabulary) -> None:
        self._rollout = rollout
        self._vocabulary = vocabulary

    def part(self, turn: Turn) -> ChatPart | None:
        return part_of(turn) or outlined_part(self._rollout, turn, self._vocabulary)

    def through(self, turn: Turn) -> list[ShownMessage]:
        """The messages that a turn answers, and its reply. Empty if it was no chat."""
        transcript = transcript_of(self._rollout, turn, self.part)
        return list(map(ShownMessage.of, transcript.messages if transcript else ()))

    def along(self, path: Path) -> dict[int, list[ShownMessage]]:
        """By turn. A branch can take its first tokens from a turn whose messages it never had, and that gets none."""
        own = [message.gist for message in self.through(path[-1][0])]
        by_turn: dict[int, list[ShownMessage]] = {}
        shown = last = 0
        for turn, _ in path:
            part = self.part(turn)
            if part and last and part.after == last:
                start, messages = shown, list(map(ShownMessage.of, [*part.messages, part.reply]))
            else:
                start, messages = 0, self.through(turn)
            end = start + len(messages)
            if end > shown and [message.gist for message in messages] == own[start:end]:
                by_turn[turn.id], shown, last = messages[shown - start :], end, turn.id
        return by_turn
