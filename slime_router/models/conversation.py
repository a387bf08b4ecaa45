"""From messages to a prompt, with our own replies put back as they were sampled.

The prompt is the text of the latest turn that `recognition` knows, followed by whatever the template writes after a
marker that stands in for that turn's reply:

    rendered with the marker:  ...<|im_start|>assistant\\nMARKER<|im_end|>\\n<|im_start|>user\\nAnd now?...
    the prompt:                (the recorded turn's tokens)    <|im_end|>\\n<|im_start|>user\\nAnd now?...
"""

import hashlib
import re
import secrets
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec import structs

from radix.forest import Forest
from radix.index import Match
from radix.tree import CachedTurn, Tree
from slime_router.core.errors import BadParameter, RouterError
from slime_router.core.reply import Parsed
from slime_router.core.request import IMAGE, ChatPrompt, GenerationRequest, Message
from slime_router.core.transcript import ChatPart
from slime_router.models.formats import END_THINK
from slime_router.models.messages import NO_ATTACHMENT, NO_IMAGE, tool_listing
from slime_router.models.parser import Expected, ReplyParser, ReplyParsers
from slime_router.models.recognition import ChatHistory, Digests, Note, digest_of, read_note, reasoning_of
from slime_router.models.template import ChatTemplate

# Claude Code opens its system prompt with this line, and changes it on every call.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
# Unguessable, so that no message can hold them.
CONTENT_MARKER = secrets.token_hex(12)
REASONING_MARKER = secrets.token_hex(12)
MAX_MARKED_RENDERS = 3
# How much longer the end of a call can be than in a trial, as when the template ends a list of several.
CALL_ENDING_SLACK = 32
MAX_LINES_COMPARED = 2000


@dataclass(frozen=True)
class ChatModel:
    template: ChatTemplate
    parsers: ReplyParsers
    end_tokens: tuple[str, ...]
    sees_images: bool


@dataclass(slots=True)
class Composed:
    """A text prompt, and how it relates to recorded turns where a conversation knows better than a text match."""

    text: str
    match: Match | None = None  # If set, `text` is only what follows this turn's shown reply.
    expected: CachedTurn | None = None  # The turn that it would continue, had history come back as it was sampled.
    fork: str = ""  # Why it may not.
    is_chat: bool = False
    drops_reply: bool = False  # It goes on from an earlier request as if that had got no reply.

    @property
    def expected_tree(self) -> Tree | None:
        if self.expected is None or self.expected.tree.indexing == "removed":
            return None
        return self.expected.tree

    def fork_after(self, match: Match | None) -> str:
        """Why the prompt leaves the recorded history, given what its text matched."""
        if self.drops_reply:
            return "reply_dropped"
        if match and match.whole and match.cached is self.expected:
            return ""
        if match and not match.whole and self.is_chat:
            return self.fork or "message_changed"
        return self.fork


class NamedReply(NamedTuple):
    tag: bytes
    note: bytes
    name: str  # For the ids of its calls.


class Conversation:
    """One chat request. `compose` must run before `resolved`, and before its replies are parsed.

    With `append`, earlier replies stay as they were sampled, whatever the template makes of them.
    """

    parser: ReplyParser

    def __init__(
        self, request: GenerationRequest, model: ChatModel, forest: Forest, tree: Tree | None, *, append: bool
    ) -> None:
        """`tree` has the turns of its session."""
        chat, parsers = request.prompt, model.parsers
        assert isinstance(chat, ChatPrompt)
        if chat.tools and not (chat.forced_call or chat.no_call or parsers.parses_calls or parsers.left_to_workers):
            advice = "or give an SGLang worker its --tool-call-parser"
            raise BadParameter("tools", f"cannot be honoured: {parsers.why_no_calls}, {advice}")
        self._has_grammar = request.sampling.has_grammar
        self._model = model
        self._forest = forest
        self._tree = tree
        self._append = append
        self._instructions_changed = False
        self._follows: CachedTurn | None = None  # The turn whose reply is its last assistant message, if known.
        self._messages = _without_billing_line(chat.messages)
        self._leaves_images_out = not model.sees_images and any(message.get("images") for message in self._messages)
        if self._leaves_images_out:
            self._messages = list(map(_without_images, self._messages))
        self._chat = replace(chat, messages=self._messages)
        digests = [[_image_digest(url) for url in message.get("images", ())] for message in self._messages]
        self._media = tuple(digest for some in digests for digest in some)
        self._history = ChatHistory(self._chat, request, digests, forest, tree)

    @property
    def possible_tags(self) -> list[bytes]:
        return self._history.possible_tags(self._append)

    @cached_property
    def rendered(self) -> str:
        """As the template has it, with nothing put back."""
        return self._render(self._messages)

    @cached_property
    def _digests(self) -> Digests:
        return Digests("" if self._append else self.rendered)

    def _render(self, messages: list[Message]) -> str:
        return self._model.template.render(messages, self._chat.tools, self._chat.template_arguments)

    def compose(self) -> Composed:
        chat = self._chat
        prompt = self._compose()
        prompt.text += chat.prefill
        prompt.is_chat = True
        self._follows = prompt.expected
        prompt.drops_reply = self._history.drops_a_reply()
        expected = Expected([] if chat.no_call else chat.tools, chat.forced_call, chat.one_call, self._has_grammar)
        self.parser = ReplyParser(self._model.parsers, prompt.text, expected)
        return prompt

    def resolved(self, request: GenerationRequest) -> GenerationRequest:
        """The request, with all that the chat implies."""
        parsers, sampling, extras, flags = self._model.parsers, request.sampling, request.extras, request.flags
        if self._chat.tools or parsers.plain or parsers.left_to_workers:
            # The markers to be parsed can be special tokens.
            sampling = sampling.with_defaults({"skip_special_tokens": False})
        images = [url for message in self._messages for url in message.get("images", ())]
        if images:
            extras = extras | {"image_data": images}
        if self._leaves_images_out:
            flags += ("image_left_out",)
        if any(NO_ATTACHMENT in message["content"] for message in self._messages):
            flags += ("attachment_left_out",)
        if self._instructions_changed:
            flags += ("instructions_changed",)
        reasons_first = sampling.has_grammar and self.parser.opens_reasoning
        return structs.replace(
            request, sampling=sampling, extras=extras, flags=flags, media=self._media, reasons_first=reasons_first
        )

    def _compose(self) -> Composed:
        """Go back through the assistant's messages to the latest that can be put back."""
        last = max(self._history.tags, default=None)
        expected: CachedTurn | None = None
        fork = ""
        renders = 0
        for index in reversed(self._history.tags):
            if renders == MAX_MARKED_RENDERS:
                break
            cached = self._history.recognise(index, self._append)
            if cached is None:
                if self._session_has_turns():
                    fork = fork or "message_changed"
                continue
            if index == last:
                expected = cached
            note = read_note(cached.turn.note)
            after = None
            if self._append or self._digests.of_first(note.prompt_chars) == note.prompt_digest:
                renders += 1
                after = self._text_after(index, note, self._news(cached, note))
            if after is None:
                fork = fork or note.fork
                continue
            rest = note.beyond_tokens + after.encode()
            kept, end = self._forest.vocabulary.follow(cached.turn, cached.turn.shown.tokens, rest, 0)
            if index == last and kept:
                return Composed(rest.decode(), Match(cached, kept, end, after_reply=True), expected)
            text = (self._forest.by_text.entry_of(cached).reply_end.key() + rest).decode(errors="replace")
            return Composed(text, expected=expected, fork=fork or "message_changed")
        return Composed(self.rendered, expected=expected, fork=fork)

    def _session_has_turns(self) -> bool:
        return self._tree is not None and bool(self._tree.turns)

    @property
    def _system_prompt(self) -> str:
        first = self._messages[0]
        return str(first["content"]) if first["role"] == "system" else ""

    @cached_property
    def _instructions_digest(self) -> bytes:
        if not self._append:
            return b""
        return digest_of(self._system_prompt + msgspec.json.encode(self._chat.tools).decode())

    def _news(self, cached: CachedTurn, note: Note) -> list[Message]:
        """Under `append` the start of the prompt stays, so what is new in the instructions is told at its end."""
        if not self._append or note.instructions_digest in (b"", self._instructions_digest):
            return []
        self._instructions_changed = True
        seen = self._forest.by_text.entry_of(cached).prompt_end.key().decode(errors="replace")
        lines = self._system_prompt.split("\n", MAX_LINES_COMPARED)
        news = [line for line in lines if line.strip() not in seen]
        words = set(re.findall(r"[\w.-]+", seen)) if self._chat.tools else set()
        tools = [tool for tool in self._chat.tools if tool["function"]["name"] not in words]
        if tools:
            news.append(tool_listing(tools))
        if not news:
            return []
        return [{"role": "user", "content": "\n".join(["Your instructions now also say:", *news])}]

    def _text_after(self, index: int, note: Note, news: list[Message]) -> str | None:
        """What the template writes after a reply's own text. None if the reply cannot be put back."""
        message = self._messages[index]
        marked: Message = {"role": "assistant", "content": CONTENT_MARKER}
        if reasoning_of(message):
            marked |= {"reasoning_content": REASONING_MARKER}
        around = None
        if message.get("tool_calls") and self._model.template.shows_calls:
            around = self._around_calls(index, marked, news)
        before, after = around or self._around(index, marked, news) or ("", None)
        if after is None or self._append:
            return after
        sign_of_reasoning = REASONING_MARKER if note.reasoning_digest else END_THINK
        if note.thought and sign_of_reasoning not in before[note.prompt_chars :]:
            return None
        if not self.rendered.endswith(after):
            return None
        return after

    def _around(self, index: int, marked: Message, news: list[Message]) -> tuple[str, str] | None:
        try:
            text = self._render([*self._messages[:index], marked, *self._messages[index + 1 :], *news])
        except RouterError:
            return None  # It insists on the tool call that the marker replaced. A real fault shows in the full render.
        before, found, after = text.partition(CONTENT_MARKER)
        return (before, after) if found else None

    def _around_calls(self, index: int, marked: Message, news: list[Message]) -> tuple[str, str] | None:
        """Some templates show results only after calls, so the marker goes into the last call. An end token follows."""
        *calls, last = self._messages[index]["tool_calls"]
        if calls and not self._model.template.shows_parallel_calls:
            return None
        calls.append(last | {"function": last["function"] | {"arguments": {"marker": CONTENT_MARKER}}})
        before, after = self._around(index, marked | {"content": "", "tool_calls": calls}, news) or ("", "")
        ending = self._model.template.call_ending  # An end token further on would be some later message's.
        ends = [
            after.find(token, 0, len(ending) + CALL_ENDING_SLACK) for token in self._model.end_tokens if token in ending
        ]
        end = min((end for end in ends if end >= 0), default=None)
        if end is None:
            return None
        return before, after[end:]

    def _message_of(self, parsed: Parsed) -> Message:
        return {
            "role": "assistant",
            "content": self._chat.prefill + parsed.content,
            "reasoning_content": parsed.reasoning,
            "tool_calls": [{"type": "function", "function": call} for call in parsed.calls],
        }

    def part(self, parsed: Parsed, tree: Tree) -> ChatPart:
        """What a reply's turn adds to the chats of the `tree` that it is recorded in."""
        reply, tools = _for_storing(self._message_of(parsed)), self._chat.tools
        if self._follows is None or self._follows.tree is not tree or not self._follows.turn.chat:
            return ChatPart(0, list(map(_for_storing, self._messages)), reply, tools)
        known, *new = self._messages[max(self._history.tags) :]
        call_ids = [call["id"] for call in known.get("tool_calls", ())]
        has_same_tools = read_note(self._follows.turn.note).tools_digest == self._tools_digest
        return ChatPart(
            self._follows.turn.id, list(map(_for_storing, new)), reply, None if has_same_tools else tools, call_ids
        )

    @cached_property
    def _tools_digest(self) -> bytes:
        return digest_of(msgspec.json.encode(self._chat.tools).decode()) if self._chat.tools else b""

    def name_reply(self, text: str, parsed: Parsed, whole_tokens: bytes) -> NamedReply:
        """`whole_tokens` is the reply's text, less a token that a stop cut."""
        message = self._message_of(parsed)
        tag, chars = self._history.tag_of_reply(message), 0 if self._append else len(self.rendered)
        reasoning = reasoning_of(message)
        note = Note(chars, self._digests.of_first(chars), b"", bool(reasoning) or END_THINK in text, b"")
        note.request_tag, note.tools_digest = self._history.request_tag, self._tools_digest
        if self._append:
            note.loose_tag = self._history.loose_tag(len(self._messages), message)
            note.instructions_digest = self._instructions_digest
        if reasoning:
            note.reasoning_digest = digest_of(reasoning)
        if text.encode().startswith(whole_tokens):
            note.beyond_tokens = text.encode().removeprefix(whole_tokens)
        return NamedReply(tag, msgspec.msgpack.encode(note), f"{tag.hex()}x{len(self._messages)}x")


def _for_storing(message: Message) -> Message:
    """Without empty fields, and without its images, which the store keeps apart."""
    return {name: value for name, value in message.items() if name == "content" or (value and name != "images")}


def _image_digest(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()


def _without_images(message: Message) -> Message:
    return message | {"content": message["content"].replace(IMAGE, NO_IMAGE), "images": ()}


def _without_billing_line(messages: list[Message]) -> list[Message]:
    first, *rest = messages
    if first["role"] != "system":
        return messages
    return [first | {"content": BILLING_LINE.sub("", first["content"])}, *rest]
