"""From a reply's text to reasoning, content and tool calls."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slime_router.config import ReplyFormat
from slime_router.generation import Tool
from slime_router.text import formats
from slime_router.text.formats import END_THINK, THINK
from slime_router.text.model import Model

logger = logging.getLogger(__name__)

PROMPT_TAIL = 400
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # Each a `name` and its decoded `arguments`.


def _call(function: Any) -> dict[str, Any]:
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    # Raises for what Python's parser lets through but JSON cannot carry: NaN, and half a surrogate pair.
    json.dumps([function["name"], arguments], allow_nan=False, ensure_ascii=False).encode()
    return {"name": function["name"], "arguments": arguments}


class Texts(NamedTuple):
    reasoning: str
    content: str


def _response_template(
    template: str, chosen: ReplyFormat, worker_parser: str | None, worker_thinks: bool
) -> dict[str, Any]:
    if chosen == "none":
        return formats.response_template(calls=None, reasoning=False)
    calls = formats.detect(template, worker_parser) if chosen == "auto" else chosen
    return formats.response_template(calls, reasoning=worker_thinks or END_THINK in template)


class ReplyParsers:
    """One model's formats, compiled with and without tool calls. None is a format with nothing to parse."""

    def __init__(
        self, model: Model, template: str, chosen: ReplyFormat, worker_parser: str | None, worker_thinks: bool
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.parser_class = ResponseParser
        self.is_models_own = chosen == "auto" and model.response_template is not None
        self.eos = model.special_tokens.get("eos_token", "")
        if self.is_models_own:
            spec = model.response_template or {}
        else:
            spec = _response_template(template, chosen, worker_parser, worker_thinks)
        fields = spec["fields"]
        self.parses_calls = "tool_calls" in fields or chosen == "none"
        self.calls_must_close = "close" in fields.get("tool_calls", {})
        without_calls = {name: value for name, value in fields.items() if name != "tool_calls"}
        self.plain = None
        if self.is_models_own or len(without_calls) > 1:
            self.plain = load_response_template(spec | {"fields": without_calls})
        self.with_calls = self.plain
        if "tool_calls" in fields:
            self.with_calls = load_response_template(spec)


class ReplyParser:
    """Parses the replies to one prompt. `forced` means that a grammar makes each a JSON list of calls."""

    def __init__(self, parsers: ReplyParsers, prompt: str, tools: list[Tool], forced: bool, one_call: bool) -> None:
        self.forced = forced
        self._parsers = parsers
        self._tools = tools
        self._one_call = one_call
        self._spec = parsers.with_calls if tools else parsers.plain
        self._parsed: dict[tuple[str, str], Parsed] = {}
        self._prefix = ""
        if parsers.is_models_own:
            self._prefix = prompt[-PROMPT_TAIL:]
        elif prompt[-20:].rstrip().endswith(THINK):  # Some templates open the reasoning for the model.
            self._prefix = THINK

    def begin(self, spec: Any = None) -> Any:
        """One of transformers' streaming parsers, or None if there is nothing to parse."""
        spec = spec or self._spec
        if spec is None:
            return None
        return self._parsers.parser_class(spec, prefix=self._prefix, tools=self._tools)

    def parse(self, text: str, finish: str) -> Parsed:
        if (text, finish) not in self._parsed:
            parsed = self._parse_leniently(text, finish)
            if self._one_call:
                del parsed.calls[1:]
            self._parsed[text, finish] = parsed
        return self._parsed[text, finish]

    def _parse_leniently(self, text: str, finish: str) -> Parsed:
        """A malformed or cut-off call is left in the content."""
        try:
            if self.forced:
                reasoning, _, calls = text.rpartition(END_THINK)
                return Parsed(reasoning.strip().removeprefix(THINK).strip(), "", list(map(_call, json.loads(calls))))
            return self._parse(self._spec, text, finish)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            logger.debug("a reply's tool call is returned as content: %s", type(error).__name__)
        try:
            return self._parse(self._parsers.plain, text, finish)
        except ValueError:
            return Parsed(content=text)

    def _parse(self, spec: Any, text: str, finish: str) -> Parsed:
        if spec is None:
            return Parsed(content=text)
        if self._parsers.is_models_own and finish == "stop":
            text += self._parsers.eos  # A model's own response template expects to see the end token.
        parser = self.begin(spec)
        events = parser.feed(text)
        message, closing = parser.finalize()
        left_open = any(event["type"] == "region_close" and event["field"] == "tool_calls" for event in closing)
        if left_open and (finish != "stop" or self._parsers.calls_must_close):
            raise ValueError("a call is cut off")
        reasoning, content = _texts_of([*events, *closing])
        calls = [_call(call["function"]) for call in message.get("tool_calls", ())]
        if calls:
            content = content.replace(formats.CALLS_END, "")
        return Parsed(reasoning.strip(), content.strip(), calls)


def _texts_of(events: list[dict[str, Any]]) -> Texts:
    chunks = [event for event in events if event["type"] == "region_chunk"]
    return Texts(
        "".join(event["text"] for event in chunks if event["field"] in REASONING_FIELDS),
        "".join(event["text"] for event in chunks if event["field"] == "content"),
    )


class _Stripped:
    """A text that is sent as it arrives, without the whitespace at its two ends."""

    def __init__(self) -> None:
        self.sent = 0
        self._spaces = ""

    def feed(self, text: str) -> str:
        text = self._spaces + text if self.sent else text.lstrip()
        ready = text.rstrip()
        self._spaces = text[len(ready) :]
        self.sent += len(ready)
        return ready


class LiveReply:
    """Reasoning and content as they arrive. From the first tool call on, all waits for the end: it may be malformed."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser.begin()
        self._holding = parser.forced
        self._fed = 0
        self._reasoning = _Stripped()
        self._content = _Stripped()

    def advance(self, text_so_far: str) -> Texts:
        """What can be sent of the text that is new since the last call."""
        text = text_so_far[self._fed :]
        self._fed += len(text)
        if self._holding:
            return Texts("", "")
        if self._parser is None:
            self._content.sent += len(text)
            return Texts("", text)
        reasoning, content = _texts_of(self._events_before_a_call(text))
        return Texts(self._reasoning.feed(reasoning), self._content.feed(content))

    def _events_before_a_call(self, text: str) -> list[dict[str, Any]]:
        try:
            events: list[dict[str, Any]] = self._parser.feed(text)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._holding = True  # A malformed call, which `finish` delivers as content.
            return []
        for index, event in enumerate(events):
            if event["field"] == "tool_calls":
                self._holding = True
                return events[:index]
        return events

    def finish(self, parsed: Parsed) -> Texts:
        """What the whole reply has beyond that which was sent."""
        return Texts(parsed.reasoning[self._reasoning.sent :], parsed.content[self._content.sent :])
