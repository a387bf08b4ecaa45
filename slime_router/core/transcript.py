"""The messages of a chat, as they are stored with its turns."""

import msgspec
from msgspec import Struct

from slime_router.core.request import Message, Tool


class ChatPart(Struct, array_like=True):
    """What one turn adds to a chat. An image is marked by `IMAGE` in its message's content."""

    after: int  # The turn of the same rollout whose chat comes before these messages, or 0.
    messages: list[Message]
    reply: Message
    tools: list[Tool] | None = None  # None if they are those of the turn before.
    call_ids: list[str | None] = []  # Those of the calls in that turn's reply, as the client sent them back.

    def packed(self) -> bytes:
        return msgspec.json.encode(self)  # Unlike MessagePack, it holds a call's argument of any size.


unpack_part = msgspec.json.Decoder(ChatPart).decode


class Transcript(Struct):
    messages: list[Message] = []
    tools: list[Tool] = []
