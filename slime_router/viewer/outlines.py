"""The messages of a chat that format 3 has stored. It kept only how to find each one in its turn's text."""

import zlib

import msgspec
from msgspec import Struct

from radix.spelling import Vocabulary
from radix.trajectory import flatten
from radix.turn import Turn, unpack_ids
from slime_router.core.request import Message
from slime_router.core.transcript import ChatPart
from slime_router.models.recognition import read_note
from slime_router.rollouts.model import Rollout

NOT_FOUND = "[The template has rewritten this text. The tokens show it as the model read it.]"
MOST_TRIES = 2000


class Excerpt(Struct, array_like=True):
    head: str
    length: int
    checksum: int

    def within(self, text: str) -> str:
        at = -1
        for _ in range(MOST_TRIES):
            if (at := text.find(self.head, at + 1)) < 0:
                break
            if zlib.crc32(text[at : at + self.length].encode()) == self.checksum:
                return text[at : at + self.length]
        return NOT_FOUND


class Said(Struct, array_like=True):
    role: str
    texts: list[Excerpt]
    reasoning: Excerpt | None = None
    calls: list[str] = []  # The functions' names.

    def within(self, text: str) -> Message:
        return {
            "role": self.role,
            "content": "\n".join(excerpt.within(text) for excerpt in self.texts),
            "reasoning_content": self.reasoning and self.reasoning.within(text),
            "tool_calls": [{"function": {"name": name}} for name in self.calls],
        }


class Outline(Struct, array_like=True):
    after: int
    messages: list[Said]
    reply: Said


def outlined_part(rollout: Rollout, turn: Turn, vocabulary: Vocabulary) -> ChatPart | None:
    encoded = read_note(turn.note).outline if turn.note else b""
    if not encoded:
        return None
    outline = msgspec.msgpack.decode(encoded, type=Outline)
    is_continuation = outline.after and outline.after == turn.parent
    prompt = unpack_ids(turn.context) if is_continuation else flatten(rollout.path_to(turn)).ids[: turn.start].tolist()
    text, reply = vocabulary.decode(prompt), vocabulary.decode(turn.sampled_ids())
    return ChatPart(outline.after, [said.within(text) for said in outline.messages], outline.reply.within(reply))
