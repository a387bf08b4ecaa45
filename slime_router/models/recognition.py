"""Knowing our own replies when they come back in a conversation.

Every reply is tagged with a digest of the conversation up to and including it. The digest ignores spelling, so the
reply is found again whatever the client did to its JSON or whitespace. Under `append`, a reply whose tag has changed is
also known by its call ids, and in a session by its words and its place.
"""

import hashlib
import re
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from radix.forest import Forest
from radix.index import not_continued
from radix.tree import CachedTurn, Tree
from slime_router.core.request import ChatPrompt, GenerationRequest, Message
from slime_router.models.formats import END_THINK, THINK

DIGEST_BYTES = 16
# In the id of a call that we wrote: its reply's tag, and that reply's place among the messages.
REPLY_NAME = re.compile(r"([0-9a-f]{32})x([0-9]{1,9})x")
MAX_TURNS_SEARCHED = 256
MAX_DROPPED_SEARCHED = 8


class Note(Struct, array_like=True):
    """Stored with a turn: what is needed to tell whether a later render still shows it as it was."""

    prompt_chars: int
    prompt_digest: bytes
    reasoning_digest: bytes
    thought: bool  # It has a reasoning block, even an empty one.
    beyond_tokens: bytes  # Shown text from a token that a stop string cut.
    loose_tag: bytes = b""
    instructions_digest: bytes = b""  # Of the system prompt and the tools.
    request_tag: bytes = b""  # Of the messages that it answers.
    outline: bytes = b""  # Only in format 3, for the viewer.
    tools_digest: bytes = b""

    @property
    def fork(self) -> str:
        """The likely reason, when the template no longer shows it so."""
        if self.thought:
            return "reasoning_dropped"
        return "history_rewritten"


read_note = msgspec.msgpack.Decoder(Note).decode


class ChatHistory:
    """The messages of one request. `image_digests` has those of each message's images, and `tree` is its session's."""

    def __init__(
        self,
        chat: ChatPrompt,
        request: GenerationRequest,
        image_digests: list[list[str]],
        forest: Forest,
        tree: Tree | None,
    ) -> None:
        self._messages = chat.messages
        self._image_digests = image_digests
        self._forest = forest
        self._tree = tree
        self._session = request.session
        self._adapter = request.adapter
        setting = (request.session, request.adapter, chat.tools, chat.template_arguments)
        self._exact = hashlib.sha256(msgspec.json.encode(setting, order="sorted"))
        self._agent = request.caller.agent
        last_reply = max((at for at, message in enumerate(chat.messages) if message["role"] == "assistant"), default=-1)
        self.tags: dict[int, bytes] = {}  # Of each assistant message, by its index.
        self._since_last_reply: list[bytes] = []  # The tag of the messages before each that follows the last reply.
        for index, message in enumerate(chat.messages):
            if index > last_reply + 1:
                self._since_last_reply.append(self.request_tag)
            self._exact.update(_essence(message) + "".join(image_digests[index]).encode())
            if message["role"] == "assistant":
                self.tags[index] = self._exact.digest()[:DIGEST_BYTES]

    @property
    def request_tag(self) -> bytes:
        return self._exact.digest()[:DIGEST_BYTES]

    def drops_a_reply(self) -> bool:
        """As a harness does that answers a malformed reply with an error, and keeps only the error."""
        if self._tree is None or not self._since_last_reply:
            return False
        latest = islice(reversed(self._tree.indexed.values()), MAX_DROPPED_SEARCHED)
        tags = set(self._since_last_reply)
        return any(cached.turn.note and read_note(cached.turn.note).request_tag in tags for cached in latest)

    def tag_of_reply(self, reply: Message) -> bytes:
        return _extended(self._exact, _essence(reply))

    def loose_tag(self, index: int, reply: Message) -> bytes:
        """A tag for the reply at that place, by only what no harness changes.

        The task, and what the assistant has said.
        """
        return _extended(self._loose_before[index], b"%d" % index + _essence(reply))

    @cached_property
    def _loose_before(self) -> dict[int, "hashlib._Hash"]:
        task = next((message["content"] for message in self._messages if message["role"] == "user"), "")
        digest, before = hashlib.sha256(msgspec.json.encode((self._agent, self._adapter, task))), {}
        for index in self.tags:
            before[index] = digest.copy()
            digest.update(_said(self._messages[index]).encode() + b"\0")
        return before | {len(self._messages): digest}

    def possible_tags(self, append: bool) -> list[bytes]:
        """The tags that its replies may have been recorded under, the latest last."""
        tags = []
        for index, tag in self.tags.items():
            named = self._tag_in_calls(index) if append else None
            tags += [tag, named] if named and named != tag else [tag]
        return tags

    def recognise(self, index: int, append: bool) -> CachedTurn | None:
        """The turn that produced a message. Of several, the latest that nobody has continued, else the latest."""
        turns = self._ours(self._forest.tagged(self.tags[index]), index)
        reasoning = reasoning_of(self._messages[index])
        if turns and reasoning:  # Dropped reasoning is the same message, and changed reasoning is not.
            digest = digest_of(reasoning)
            turns = [cached for cached in turns if read_note(cached.turn.note).reasoning_digest == digest]
        if not turns and append:
            turns = self._ours(self._forest.tagged(self._tag_in_calls(index) or b""), index) or self._loosely(index)
        if not turns:
            return None
        return next(filter(not_continued, reversed(turns)), turns[-1])

    def _ours(self, turns: Any, index: int) -> list[CachedTurn]:
        """A turn's tokens are good only with the very images that it had."""
        if not turns:
            return []
        images = tuple(digest for digests in self._image_digests[:index] for digest in digests)
        ours = self._session, self._adapter, images
        current = (cached for cached in turns if cached.tree.indexing == "whole" and not cached.tree.replaced)
        return [cached for cached in current if (cached.tree.session, cached.turn.adapter, cached.turn.media) == ours]

    def _tag_in_calls(self, index: int) -> bytes | None:
        """Harnesses rewrite a call's arguments, but keep its id."""
        for call in self._messages[index].get("tool_calls", ()):
            name = REPLY_NAME.search(call["id"] or "")
            # If the reply has moved, the harness has compacted its history, and the long one must not come back.
            if name and int(name[2]) == index:
                return bytes.fromhex(name[1])
        return None

    def _loosely(self, index: int) -> list[CachedTurn]:
        if self._tree is None:
            return []
        tag = self.loose_tag(index, self._messages[index])
        latest = islice(reversed(self._tree.indexed.values()), MAX_TURNS_SEARCHED)
        return self._ours([cached for cached in latest if tag in cached.turn.note][::-1], index)


def _extended(history: "hashlib._Hash", data: bytes) -> bytes:
    extended = history.copy()
    extended.update(data)
    return extended.digest()[:DIGEST_BYTES]


def digest_of(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:DIGEST_BYTES]


class Digests:
    """As `digest_of`, for starts of one text. A longer start costs only what it adds to the last."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._chars = 0
        self._hash = hashlib.sha256()

    def of_first(self, chars: int) -> bytes:
        if chars < self._chars:
            return digest_of(self._text[:chars])
        self._hash.update(self._text[self._chars : chars].encode())
        self._chars = chars
        return self._hash.digest()[:DIGEST_BYTES]


def reasoning_of(message: Message) -> str:
    inline = message["content"].rpartition(END_THINK)[0]
    reasoning: str = message.get("reasoning_content") or inline.strip().removeprefix(THINK)
    return reasoning.strip()


def _said(message: Message) -> str:
    content: str = message["content"].rpartition(END_THINK)[2].strip()
    return content


def _essence(message: Message) -> bytes:
    """A message without its spelling, its call ids, or its reasoning, which clients often drop.

    Stored turns are found by digests of this, so it must not change.
    """
    if message["role"] != "assistant":
        return msgspec.msgpack.encode((message["role"], message["content"], message.get("name")))
    calls = b""
    if message.get("tool_calls"):
        calls = msgspec.json.encode([_by_value(call["function"]) for call in message["tool_calls"]])
    return msgspec.msgpack.encode((_said(message), calls))


def _by_value(value: Any) -> Any:
    """The same for any key order, and for `1` and `1.0`."""
    if isinstance(value, dict):
        return {key: _by_value(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_by_value, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
