"""From messages to a prompt, with our own replies put back as they were sampled.

Every reply is tagged with a digest of the conversation up to and including it. The digest ignores spelling, so the
reply is recognised when it comes back. The prompt is then that turn's own text, followed by whatever the template
writes after a marker that stands in for the reply:

    rendered with the marker:  ...<|im_start|>assistant\\nMARKER<|im_end|>\\n<|im_start|>user\\nAnd now?...
    the prompt:                (the recorded turn's tokens)    <|im_end|>\\n<|im_start|>user\\nAnd now?...
"""

import hashlib
import re
import secrets
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Struct

from radix.cache import TurnCache
from radix.cached import CachedRollout, CachedTurn
from radix.index import Match, not_continued
from slime_router.errors import BadParameter, RouterError
from slime_router.generation import ChatPrompt, GenerationRequest, Message
from slime_router.rollout.output import Output
from slime_router.text.formats import END_THINK, THINK
from slime_router.text.parser import ReplyParser, ReplyParsers
from slime_router.text.template import ChatTemplate

# Claude Code opens its system prompt with this line, and changes it on every call.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
# Unguessable, so that no message can hold them.
CONTENT_MARKER = secrets.token_hex(12)
REASONING_MARKER = secrets.token_hex(12)
MAX_MARKED_RENDERS = 3
DIGEST_BYTES = 16
# In the id of a call that we wrote: its reply's tag, and that reply's place among the messages.
REPLY_NAME = re.compile(r"([0-9a-f]{32})x([0-9]{1,9})x")


@dataclass(frozen=True)
class ChatModel:
    template: ChatTemplate
    parsers: ReplyParsers
    append: bool  # `--history append`: earlier replies stay as they were sampled, whatever the template makes of them.


@dataclass(slots=True)
class Composed:
    """A text prompt, and how it relates to recorded turns where a conversation knows better than a text match."""

    text: str
    match: Match | None = None  # If set, `text` is only what follows this turn's shown reply.
    expected: CachedTurn | None = None  # The turn that it would continue, had history come back as it was sampled.
    fork: str = ""  # Why it may not.
    is_chat: bool = False

    @property
    def expected_rollout(self) -> CachedRollout | None:
        if self.expected is None or self.expected.rollout.dropped:
            return None
        return self.expected.rollout

    def fork_after(self, match: Match | None) -> str:
        """Why the prompt leaves the recorded history, given what its text matched."""
        if match and match.whole and match.cached is self.expected:
            return ""
        if match and not match.whole and self.is_chat:
            return self.fork or "message_changed"
        return self.fork


class Note(Struct, array_like=True):
    """Stored with a turn: what is needed to tell whether a later render still shows it as it was."""

    prompt_chars: int
    prompt_digest: bytes
    reasoning_digest: bytes
    thought: bool  # It has a reasoning block, even an empty one.
    beyond_tokens: bytes  # Shown text from a token that a stop string cut.

    @property
    def fork(self) -> str:
        """The likely reason, when the template no longer shows it so."""
        if self.thought:
            return "reasoning_dropped"
        return "history_rewritten"


_read_note = msgspec.msgpack.Decoder(Note).decode


class Conversation:
    """One chat request. `compose` must run before its replies are parsed."""

    parser: ReplyParser

    def __init__(self, chat: ChatPrompt, request: GenerationRequest, model: ChatModel, cache: TurnCache) -> None:
        if chat.tools and not chat.forced_call and not model.parsers.parses_calls:
            why = "cannot be honoured: this model's tool-call format is unknown; set --reply-format"
            raise BadParameter("tools", why)
        if chat.tools or model.parsers.plain:
            request.sampling.show_specials()  # The markers to be parsed can be special tokens.
        self._chat = chat
        self._model = model
        self._cache = cache
        self._session = request.session
        self._adapter = request.adapter
        self._messages = _without_billing_line(chat.messages)
        setting = (request.session, request.adapter, chat.tools, chat.template_arguments)
        self._history = hashlib.sha256(msgspec.json.encode(setting, order="sorted"))
        self._tags: dict[int, bytes] = {}  # Of each assistant message, by its index.
        for index, message in enumerate(self._messages):
            self._history.update(_essence(message))
            if message["role"] == "assistant":
                self._tags[index] = self._history.digest()[:DIGEST_BYTES]

    @cached_property
    def rendered(self) -> str:
        """As the template has it, with nothing put back."""
        return self._render(self._messages)

    def _render(self, messages: list[Message]) -> str:
        return self._model.template.render(messages, self._chat.tools, self._chat.template_arguments)

    def compose(self) -> Composed:
        chat = self._chat
        prompt = self._compose()
        prompt.text += chat.prefill
        prompt.is_chat = True
        self.parser = ReplyParser(self._model.parsers, prompt.text, chat.tools, chat.forced_call, chat.one_call)
        return prompt

    def _compose(self) -> Composed:
        """Go back through the assistant's messages to the latest that can be put back."""
        last = max(self._tags, default=None)
        expected: CachedTurn | None = None
        fork = ""
        renders = 0
        for index in reversed(self._tags):
            if renders == MAX_MARKED_RENDERS:
                break
            cached = self._recognise(index)
            if cached is None:
                if self._session_has_turns():
                    fork = fork or "message_changed"
                continue
            if index == last:
                expected = cached
            note = _read_note(cached.turn.note)
            after = None
            if self._model.append or _digest(self.rendered[: note.prompt_chars]) == note.prompt_digest:
                renders += 1
                after = self._text_after(index, note)
            if after is None:
                fork = fork or note.fork
                continue
            rest = note.beyond_tokens + after.encode()
            kept, end = self._cache.vocabulary.follow(cached.turn, cached.turn.shown.tokens, rest, 0)
            if index == last and kept:
                return Composed(rest.decode(), Match(cached, kept, end, after_reply=True))
            assert cached.in_text is not None
            text = (cached.in_text.reply_end.key() + rest).decode(errors="replace")
            return Composed(text, expected=expected, fork=fork or "message_changed")
        return Composed(self.rendered, expected=expected, fork=fork)

    def _session_has_turns(self) -> bool:
        rollout = self._cache.sessions.get(self._session)
        return rollout is not None and bool(rollout.turns)

    def _recognise(self, index: int) -> CachedTurn | None:
        """The turn that produced a message. Of several, the latest that nobody has continued, else the latest."""
        turns = self._cache.tagged(self._tags[index])
        reasoning = _reasoning(self._messages[index])
        if turns and reasoning:  # Dropped reasoning is the same message, and changed reasoning is not.
            digest = _digest(reasoning)
            turns = tuple(cached for cached in turns if _read_note(cached.turn.note).reasoning_digest == digest)
        if not turns and self._model.append:
            turns = self._named_by_calls(index)
        if not turns:
            return None
        return next(filter(not_continued, reversed(turns)), turns[-1])

    def _named_by_calls(self, index: int) -> tuple[CachedTurn, ...]:
        """Harnesses rewrite a call's arguments, but keep its id."""
        for call in self._messages[index].get("tool_calls", ()):
            name = REPLY_NAME.search(call["id"] or "")
            # If the reply has moved, the harness has compacted its history, and the long one must not come back.
            if name and int(name[2]) == index:
                turns = self._cache.tagged(bytes.fromhex(name[1]))
                ours = (self._session, self._adapter)
                return tuple(cached for cached in turns if (cached.rollout.session, cached.turn.adapter) == ours)
        return ()

    def _text_after(self, index: int, note: Note) -> str | None:
        """What the template writes after a reply's own text. None if the reply cannot be put back."""
        marked = {"role": "assistant", "content": CONTENT_MARKER}
        if _reasoning(self._messages[index]):
            marked |= {"reasoning_content": REASONING_MARKER, "thinking": REASONING_MARKER}
        try:
            text = self._render([*self._messages[:index], marked, *self._messages[index + 1 :]])
        except RouterError:
            return None  # It insists on the tool call that the marker replaced. A real fault shows in the full render.
        before, found, after = text.partition(CONTENT_MARKER)
        if not found:
            return None
        if self._model.append:
            return after
        sign_of_reasoning = REASONING_MARKER if note.reasoning_digest else END_THINK
        if note.thought and sign_of_reasoning not in before[note.prompt_chars :]:
            return None
        if not self.rendered.endswith(after):
            return None
        return after

    def name_reply(self, output: Output, whole_tokens: bytes) -> tuple[bytes, bytes]:
        """The tag and the note to record with a reply. `whole_tokens` is its text, less a token that a stop cut.

        It also gives the output its `name`.
        """
        parsed, text = output.parsed(), output.text
        message = {
            "role": "assistant",
            "content": self._chat.prefill + parsed.content,
            "reasoning_content": parsed.reasoning,
            "tool_calls": [{"function": call} for call in parsed.calls],
        }
        history = self._history.copy()
        history.update(_essence(message))
        prompt = "" if self._model.append else self.rendered
        reasoning = _reasoning(message)
        note = Note(len(prompt), _digest(prompt), b"", bool(reasoning) or END_THINK in text, b"")
        if reasoning:
            note.reasoning_digest = _digest(reasoning)
        if text.encode().startswith(whole_tokens):
            note.beyond_tokens = text.encode().removeprefix(whole_tokens)
        tag = history.digest()[:DIGEST_BYTES]
        output.name = f"{tag.hex()}x{len(self._messages)}x"
        return tag, msgspec.msgpack.encode(note)


def _without_billing_line(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return messages
    return [first | {"content": BILLING_LINE.sub("", first["content"])}, *rest]


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:DIGEST_BYTES]


def _reasoning(message: Message) -> str:
    inline = message["content"].rpartition(END_THINK)[0]
    reasoning: str = message.get("reasoning_content") or inline.strip().removeprefix(THINK)
    return reasoning.strip()


def _essence(message: Message) -> bytes:
    """A message without its spelling, its call ids, or its reasoning, which clients often drop.

    Stored turns are found by digests of this, so it must not change.
    """
    if message["role"] != "assistant":
        return msgspec.msgpack.encode((message["role"], message["content"], message.get("name")))
    content = message["content"].rpartition(END_THINK)[2].strip()
    calls = b""
    if message.get("tool_calls"):
        calls = msgspec.json.encode([_by_value(call["function"]) for call in message["tool_calls"]])
    return msgspec.msgpack.encode((content, calls))


def _by_value(value: Any) -> Any:
    """The same for any key order, and for `1` and `1.0`."""
    if isinstance(value, dict):
        return {key: _by_value(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_by_value, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
