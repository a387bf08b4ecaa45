"""Which parts of a chat turn's text were which messages, for the viewer.

The text is in the turn's tokens already, so an outline only says how to find each piece of it again.
"""

import zlib

import msgspec
from msgspec import Struct

from slime_router.core.request import IMAGE, Message

HEAD_CHARS = 12
MOST_TRIES = 2000


class Excerpt(Struct, array_like=True, frozen=True):
    head: str
    length: int
    checksum: int

    @classmethod
    def of(cls, text: str) -> "Excerpt":
        return cls(text[:HEAD_CHARS], len(text), zlib.crc32(text.encode()))

    def last_in(self, text: str, end: int) -> int | None:
        """Where it last begins, within `text[:end]`. None if a template has rewritten it."""
        at = end - self.length + 1
        for _ in range(MOST_TRIES):
            at = text.rfind(self.head, 0, max(at - 1 + len(self.head), 0))
            if at < 0:
                break
            if zlib.crc32(text[at : at + self.length].encode()) == self.checksum:
                return at
        return None


class Said(Struct, array_like=True, omit_defaults=True):
    role: str
    texts: list[Excerpt]  # Images may lie between them.
    reasoning: Excerpt | None = None
    calls: list[str] = []  # The functions' names.

    @classmethod
    def of(cls, message: Message) -> "Said":
        texts = [Excerpt.of(text) for text in map(str.strip, message["content"].split(IMAGE)) if text]
        reasoning = (message.get("reasoning_content") or "").strip()
        calls = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        return cls(message["role"], texts, Excerpt.of(reasoning) if reasoning else None, calls)


class Outline(Struct, array_like=True):
    after: int  # The turn whose messages and reply come before these, or 0.
    messages: list[Said]
    reply: Said


read_outline = msgspec.msgpack.Decoder(Outline).decode
