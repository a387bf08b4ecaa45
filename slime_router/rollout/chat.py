"""From messages to a prompt, with our own replies put back as they were sampled.

Every reply is tagged with a digest of the conversation up to and including it. The digest ignores spelling, so the
reply is recognised when it comes back. The prompt is then that turn's own text, followed by whatever the template
writes after a marker that stands in for the reply.
"""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from radix.cache import TurnCache
from radix.index import Match, not_continued
from radix.resident import Entry
from slime_router.errors import RouterError
from slime_router.rollout.request import Prompt
from slime_router.text.formats import END_THINK, THINK
from slime_router.text.parser import Parsed, ReplyParser, ReplyParsers
from slime_router.text.template import ChatTemplate, Message, Tool

# Claude Code opens its system prompt with this line, and changes it on every call.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
# Unguessable, so that no message can hold them.
CONTENT_MARK, REASONING_MARK = (secrets.token_hex(12) for _ in range(2))
MAX_MARKED_RENDERS = 3


class Note(Struct, array_like=True):
    """Kept with a turn: what is needed to tell whether a later render still shows it as it was."""

    prompt_chars: int
    prompt_digest: bytes
    reasoning_digest: bytes
    thought: bool  # It has a reasoning block, even an empty one.
    beyond_tokens: bytes  # Shown text from a token that a stop string cut.


_read_note = msgspec.msgpack.Decoder(Note).decode


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:16]


def _by_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _by_value(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return list(map(_by_value, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _reasoning_and_content(message: Message) -> tuple[str, str]:
    inline, _, content = message["content"].rpartition(END_THINK)
    return (message.get("reasoning_content") or inline.strip().removeprefix(THINK)).strip(), content.strip()


def _essence(message: Message) -> bytes:
    """A message without its spelling, its call ids, or its reasoning, which clients often drop."""
    if message["role"] != "assistant":
        return msgspec.msgpack.encode((message["role"], message["content"], message.get("name")))
    calls = [_by_value(call["function"]) for call in message.get("tool_calls", ())]
    return msgspec.msgpack.encode((_reasoning_and_content(message)[1], msgspec.json.encode(calls) if calls else b""))


@dataclass(frozen=True)
class ChatModel:
    template: ChatTemplate
    parsers: ReplyParsers
    append: bool


@dataclass
class Conversation:
    """One chat request. `compose` must run before its replies are parsed."""

    model: ChatModel
    cache: TurnCache
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    session: str = ""
    adapter: str = ""
    prefill: str = ""  # The start of the reply, written by the client.
    forced_call: bool = False
    one_call: bool = False

    def __post_init__(self) -> None:
        first = self.messages[0]
        if first["role"] == "system":
            self.messages[0] = first | {"content": BILLING_LINE.sub("", first["content"])}
        self._history = hashlib.sha256(
            msgspec.json.encode((self.session, self.adapter, self.tools, self.kwargs), order="sorted")
        )
        self._tags: dict[int, bytes] = {}
        for index, message in enumerate(self.messages):
            self._history.update(_essence(message))
            if message["role"] == "assistant":
                self._tags[index] = self._history.digest()[:16]
        self._full: str | None = None
        self._parsed: dict[tuple[str, str], Parsed] = {}

    def full_render(self) -> str:
        if self._full is None:
            self._full = self.model.template.render(self.messages, self.tools, self.kwargs)
        return self._full

    def compose(self) -> Prompt:
        prompt = self._compose()
        prompt.text += self.prefill
        self.parser = ReplyParser(self.model.parsers, prompt.text, self.tools, self.forced_call)
        return prompt

    def _compose(self) -> Prompt:
        expected: Entry | None = None
        fork, renders = "", 0
        for index in reversed(self._tags):
            if renders == MAX_MARKED_RENDERS:
                break
            if (entry := self._recognise(index)) is None:
                resident = self.cache.sessions.get(self.session)
                fork = fork or ("message_changed" if resident and resident.entries else "")
                continue
            note, is_last = _read_note(entry.turn.note), index == next(reversed(self._tags))
            expected = entry if is_last else expected
            if not self.model.append and _digest(self.full_render()[: note.prompt_chars]) != note.prompt_digest:
                fork = fork or ("reasoning_dropped" if note.thought else "history_rewritten")
                continue
            renders += 1
            if (after := self._after(index, note)) is None:
                fork = fork or ("reasoning_dropped" if note.thought else "history_rewritten")
                continue
            rest = note.beyond_tokens + after.encode()
            kept, end = self.cache.vocabulary.follow(entry.turn, entry.turn.shown.tokens, rest, 0)
            if is_last and kept:
                return Prompt(rest.decode(), Match(entry, kept, end, True))
            assert entry.in_text is not None
            text = (entry.in_text.end.key() + rest).decode(errors="replace")
            return Prompt(text, expected=expected, fork=fork or "message_changed")
        return Prompt(self.full_render(), expected=expected, fork=fork)

    def _recognise(self, index: int) -> Entry | None:
        """The turn that produced a message, by rule 5 if several did. Changed reasoning is a changed message."""
        entries = self.cache.tagged(self._tags[index])
        if entries and (reasoning := _reasoning_and_content(self.messages[index])[0]):
            digest = _digest(reasoning)
            entries = tuple(entry for entry in entries if _read_note(entry.turn.note).reasoning_digest == digest)
        return next(filter(not_continued, reversed(entries)), entries[-1] if entries else None)

    def _after(self, index: int, note: Note) -> str | None:
        """What the template writes after a reply's own text. None if the reply cannot be put back."""
        marked = {"role": "assistant", "content": CONTENT_MARK}
        if _reasoning_and_content(self.messages[index])[0]:
            marked |= {"reasoning_content": REASONING_MARK, "thinking": REASONING_MARK}
        try:
            text = self.model.template.render(
                [*self.messages[:index], marked, *self.messages[index + 1 :]], self.tools, self.kwargs
            )
        except RouterError:
            return None  # It insists on the tool call that the marker replaced. A real fault shows in the full render.
        before, found, after = text.partition(CONTENT_MARK)
        if not found or self.model.append:
            return after if found else None
        opening = before[note.prompt_chars :]
        shows_reasoning = REASONING_MARK in opening if note.reasoning_digest else END_THINK in opening
        return after if (shows_reasoning or not note.thought) and self.full_render().endswith(after) else None

    def parse(self, text: str, finish: str) -> Parsed:
        if (parsed := self._parsed.get((text, finish))) is None:
            parsed = self._parsed[text, finish] = self.parser.parse(text, finish)
            del parsed.calls[1 if self.one_call else len(parsed.calls) :]
        return parsed

    def annotate(self, text: str, finish: str, beyond_tokens: bytes) -> tuple[bytes, bytes]:
        parsed = self.parse(text, finish)
        message = {
            "role": "assistant",
            "content": self.prefill + parsed.content,
            "reasoning_content": parsed.reasoning,
            "tool_calls": [{"function": call} for call in parsed.calls],
        }
        history = self._history.copy()
        history.update(_essence(message))
        prompt, reasoning = "" if self.model.append else self.full_render(), _reasoning_and_content(message)[0]
        thought = bool(reasoning) or END_THINK in text
        note = Note(len(prompt), _digest(prompt), _digest(reasoning) if reasoning else b"", thought, beyond_tokens)
        return history.digest()[:16], msgspec.msgpack.encode(note)
