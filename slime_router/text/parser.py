"""From a reply's text to reasoning, content and tool calls."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

from slime_router.config import ReplyFormat
from slime_router.text import formats
from slime_router.text.formats import END_THINK, THINK
from slime_router.text.model import Model
from slime_router.text.template import Tool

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
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    # Raises for what Python's parser lets through but JSON cannot carry: NaN, and half a surrogate pair.
    json.dumps([function["name"], arguments], allow_nan=False, ensure_ascii=False).encode()
    return {"name": function["name"], "arguments": arguments}


class ReplyParsers:
    """One model's formats, compiled with and without tool calls."""

    def __init__(
        self, model: Model, template: str, chosen: ReplyFormat, worker_parser: str | None, worker_thinks: bool
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.parser_class = ResponseParser
        self.own = chosen == "auto" and model.response_template is not None
        self.eos = model.special_tokens.get("eos_token", "")
        spec = model.response_template or {}
        if not self.own:
            calls = (
                formats.detect(template, worker_parser) if chosen == "auto" else None if chosen == "none" else chosen
            )
            spec = formats.response_template(calls, chosen != "none" and (worker_thinks or END_THINK in template))
        fields = spec["fields"]
        plain = {name: value for name, value in fields.items() if name != "tool_calls"}
        self.parses_calls = "tool_calls" in fields or chosen == "none"
        self.calls_must_close = "close" in fields.get("tool_calls", {})
        self.plain = load_response_template(spec | {"fields": plain}) if self.own or len(plain) > 1 else None
        self.with_calls = load_response_template(spec) if "tool_calls" in fields else self.plain


class ReplyParser:
    """Parses the replies to one prompt. `forced` means that a grammar makes each a JSON list of calls."""

    def __init__(self, parsers: ReplyParsers, prompt: str, tools: list[Tool], forced: bool) -> None:
        self._parsers, self._tools, self.forced = parsers, tools, forced
        self._spec = parsers.with_calls if tools else parsers.plain
        # Some templates open the reasoning for the model.
        self._prefix = prompt[-PROMPT_TAIL:] if parsers.own else THINK if prompt[-20:].rstrip().endswith(THINK) else ""

    def begin(self, spec: Any = None) -> Any:
        spec = spec or self._spec
        return spec and self._parsers.parser_class(spec, prefix=self._prefix, tools=self._tools)

    def parse(self, text: str, finish: str) -> Parsed:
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
        parser = self.begin(spec)
        # A model's own response template expects to see the end token.
        events = parser.feed(text + (self._parsers.eos if self._parsers.own and finish == "stop" else ""))
        message, closing = parser.finalize()
        left_open = any(event["type"] == "region_close" and event["field"] == "tool_calls" for event in closing)
        if left_open and (finish != "stop" or self._parsers.calls_must_close):
            raise ValueError("a call is cut off")
        reasoning, content = texts_of([*events, *closing])
        calls = [_call(call["function"]) for call in message.get("tool_calls", ())]
        return Parsed(reasoning.strip(), (content.replace(formats.CALLS_END, "") if calls else content).strip(), calls)


def texts_of(events: list[dict[str, Any]]) -> tuple[str, str]:
    chunks = [event for event in events if event["type"] == "region_chunk"]
    return (
        "".join(event["text"] for event in chunks if event["field"] in REASONING_FIELDS),
        "".join(event["text"] for event in chunks if event["field"] == "content"),
    )


class LiveReply:
    """Reasoning and content as they arrive. From the first tool call on, all waits for the end: it may be malformed."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser.begin()
        self._holding = parser.forced
        self._sent = [0, 0]
        self._spaces = ["", ""]

    def feed(self, text: str) -> tuple[str, str]:
        if self._holding:
            return "", ""
        if self._parser is None:
            self._sent[1] += len(text)
            return "", text
        try:
            events = self._parser.feed(text)
        except (ValueError, KeyError, TypeError, RecursionError):
            self._holding, events = True, []  # A malformed call, which `finish` delivers as content.
        for index, event in enumerate(events):
            if event["field"] == "tool_calls":
                self._holding, events = True, events[:index]
                break
        reasoning, content = texts_of(events)
        return self._stripped(0, reasoning), self._stripped(1, content)

    def _stripped(self, part: int, text: str) -> str:
        text = self._spaces[part] + text if self._sent[part] else text.lstrip()
        ready = text.rstrip()
        self._spaces[part] = text[len(ready) :]
        self._sent[part] += len(ready)
        return ready

    def finish(self, parsed: Parsed) -> tuple[str, str]:
        """What the whole reply has beyond that which was fed through."""
        return parsed.reasoning[self._sent[0] :], parsed.content[self._sent[1] :]
