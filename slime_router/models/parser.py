"""From a reply's text to reasoning, content and tool calls."""

import importlib.util
import json
import logging
import re
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from slime_router.core.config import ReplyFormat
from slime_router.core.reply import Parsed
from slime_router.core.request import Tool
from slime_router.core.sampling import Json
from slime_router.models import formats
from slime_router.models.formats import END_THINK, THINK
from slime_router.models.model import Model
from slime_router.models.template import SAMPLE_FUNCTION, ChatTemplate
from slime_router.web.json_body import is_nested_beyond

logger = logging.getLogger(__name__)

PARSER_RELEASE = "5.15"
PROMPT_TAIL = 400
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
MAX_ARGUMENT_NESTING = 48
# Beyond this many calls in a reply that has a malformed one, the rest is content.
MAX_CALLS_APART = 128
CALL_NAME = re.compile(r"[^\s<>\"'{}\[\]()]+")
CALL_FIELDS = {"name", "arguments", "parameters", "id", "type"}
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
# With these escaped in JSON strings, no marker can be found inside one.
MARKER_STARTS = {ord(start): f"\\u{ord(start):04x}" for start in "<[`"}


def checked_call(function: Any) -> Json:
    arguments = function.get("arguments", function.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not CALL_NAME.fullmatch(function["name"]) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    if function.keys() - CALL_FIELDS or function.keys() >= {"arguments", "parameters"}:
        raise ValueError("a call has a field that would be lost")
    if is_nested_beyond(arguments, MAX_ARGUMENT_NESTING):
        raise ValueError("a call's arguments are nested too deeply")
    # Raises for what Python's parser lets through but JSON cannot carry: NaN, and half a surrogate pair.
    json.dumps([function["name"], arguments], allow_nan=False, ensure_ascii=False).encode()
    return {"name": function["name"], "arguments": arguments}


class Texts(NamedTuple):
    reasoning: str
    content: str


class WorkersParsers(NamedTuple):
    """What the workers were started with."""

    calls: str | None = None
    thinks: bool = False
    can_be_asked: bool = False


def _calls_format(model: Model, template: ChatTemplate, chosen: ReplyFormat, workers: WorkersParsers) -> str | None:
    if chosen != "auto":
        return chosen
    if not template.shows_calls:
        return "hermes"  # The form in which `ChatTemplate` then writes them.
    named = formats.WORKER_NAMES.get(workers.calls or "")
    return named or next((name for name in formats.CALLS if _reads(name, model, template)), None)


def _reads(form: Any, model: Model, template: ChatTemplate) -> bool:
    """Whether a format finds the call that a template has written. The reply ends at one of the markers after it."""
    sample = template.sample_call
    sign = re.search(formats.CALLS[form].sign, sample)
    if sign is None:
        return False
    parser = ReplyParser(
        ReplyParsers(model, template, form, WorkersParsers()),
        "",
        Expected([{"function": {"name": SAMPLE_FUNCTION["name"]}}]),
    )
    ends = [marker.start() for marker in re.finditer(r"[<\[]|\Z", sample) if marker.start() > sign.start()]
    replies = (sample[start:end] for start in (0, sign.start()) for end in reversed(ends))
    return any(parser.parse(reply, "stop").calls == [SAMPLE_FUNCTION] for reply in replies)


def transformers_parser() -> tuple[Any, Any]:
    """Its class, and the function that compiles a format for it. Trainers pin releases of transformers without them."""
    if importlib.util.find_spec("transformers.utils.chat_parsing") is None:
        return None, None
    from transformers.utils.chat_parsing import ResponseParser
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return ResponseParser, load_response_template


class ReplyParsers:
    """One model's formats, compiled with and without tool calls. None is a format with nothing to parse."""

    is_models_own = False
    may_end_open = True
    calls: formats.Calls | None = None
    reasoning: formats.Reasoning | None = None
    plain: Any = None
    with_calls: Any = None

    def __init__(self, model: Model, template: ChatTemplate, chosen: ReplyFormat, workers: WorkersParsers) -> None:
        self.parser_class, load_response_template = transformers_parser()
        self.why_no_calls = "this model's tool-call format is unknown; set --reply-format"
        if self.parser_class is None and chosen != "none":
            self.why_no_calls = f"the router needs transformers {PARSER_RELEASE} to parse calls; upgrade that"
            self.parses_calls, self.left_to_workers = False, workers.can_be_asked
            return
        self.is_models_own = chosen == "auto" and model.response_template is not None
        self.eos = model.special_tokens.get("eos_token", "")
        if self.is_models_own:
            spec = model.response_template or {}
            plain = spec | {"fields": {name: one for name, one in spec["fields"].items() if name != "tool_calls"}}
        else:
            if chosen != "none":
                self.calls = formats.CALLS.get(_calls_format(model, template, chosen, workers) or "")
                self.reasoning = formats.reasoning_in(template.source) or (formats.THINKING if workers.thinks else None)
            spec = formats.response_template(self.calls, self.reasoning)
            plain = formats.response_template(None, self.reasoning)
        self.parses_calls = "tool_calls" in spec["fields"] or chosen == "none"
        self.left_to_workers = not self.parses_calls and workers.can_be_asked
        self.may_end_open = self.calls is None or self.calls.may_end_open
        self.plain = load_response_template(plain) if self.is_models_own or self.reasoning else None
        self.with_calls = load_response_template(spec) if "tool_calls" in spec["fields"] else self.plain


@dataclass
class Expected:
    """What a request lets its replies be."""

    tools: list[Tool] = field(default_factory=list)
    forced_call: bool = False  # A grammar makes each a JSON list of calls.
    one_call: bool = False
    has_grammar: bool = False


class ReplyParser:
    """Parses the replies to one prompt."""

    def __init__(self, parsers: ReplyParsers, prompt: str, expected: Expected) -> None:
        self._parsers = parsers
        self.expected = expected
        self._spec = parsers.with_calls if expected.tools else parsers.plain
        self._parsed: dict[tuple[str, str], Parsed] = {}
        opening = (parsers.reasoning or formats.THINKING).opening
        self.opens_reasoning = prompt[-40:].rstrip().endswith(opening.rstrip())  # The template does, for the model.
        self._prefix = ""
        if parsers.is_models_own:
            self._prefix = prompt[-PROMPT_TAIL:]
        elif self.opens_reasoning and parsers.reasoning:
            self._prefix = opening

    @property
    def needs_worker(self) -> bool:
        return self._parsers.left_to_workers and not self.expected.forced_call

    @property
    def is_live(self) -> bool:
        """False if nothing can be said of a reply before its end."""
        expected = self.expected
        return not (self.needs_worker or expected.forced_call or (expected.has_grammar and self.opens_reasoning))

    def begin(self, spec: Any = None, prefix: str | None = None) -> Any:
        """One of transformers' streaming parsers, or None if there is nothing to parse."""
        spec = spec or self._spec
        if spec is None:
            return None
        prefix = self._prefix if prefix is None else prefix
        return self._parsers.parser_class(spec, prefix=prefix, tools=self.expected.tools)

    def parse(self, text: str, finish: str) -> Parsed:
        if (text, finish) not in self._parsed:
            self.remember(text, finish, self._parse_leniently(text, finish))
        return self._parsed[text, finish]

    def remember(self, text: str, finish: str, parsed: Parsed) -> None:
        if self.expected.one_call:
            del parsed.calls[1:]
        self._parsed[text, finish] = parsed

    def _parse_leniently(self, text: str, finish: str) -> Parsed:
        """A malformed or cut-off call is left in the content."""
        if self.expected.forced_call:
            return self._parse_forced(text, finish)
        if (
            self.expected.has_grammar
            and self.opens_reasoning
            and finish == "stop"
            and self._end_of_reasoning(text) == 0
        ):
            return Parsed(content=text)  # The worker applied the grammar from the first token.
        try:
            parsed = self._parse(self._spec, text, finish)
        except MALFORMED as error:
            logger.debug("a reply's tool call is returned as content: %s", type(error).__name__)
            parsed = self._parse_each_call(text, finish)
        calls = self._parsers.calls
        if self.expected.tools and calls and re.search(calls.sign, parsed.content):
            parsed.malformed = True
        if self._spec is not None:
            parsed.reasoning, parsed.content = parsed.reasoning.strip(), parsed.content.strip()
        return parsed

    def _parse_forced(self, text: str, finish: str) -> Parsed:
        reasoning, _, calls = text.rpartition(END_THINK)
        try:
            return Parsed(reasoning.strip().removeprefix(THINK).strip(), "", list(map(checked_call, json.loads(calls))))
        except MALFORMED:
            parsed = self._without_calls(text, finish)
            return Parsed(parsed.reasoning.strip(), parsed.content.strip(), malformed=True)

    def _without_calls(self, text: str, finish: str, prefix: str | None = None) -> Parsed:
        try:
            return self._parse(self._parsers.plain, text, finish, prefix)
        except MALFORMED:
            return Parsed(content=text)

    def _end_of_reasoning(self, text: str) -> int:
        closing = (self._parsers.reasoning or formats.THINKING).closing
        at = text.find(closing)
        return 0 if at < 0 else at + len(closing)

    def _call_starts(self, text: str) -> list[Any]:
        calls = self._spec.fields.get("tool_calls") if self._spec else None
        if calls is None or calls.open_re is None:
            return []
        thinks_first = self.opens_reasoning or not calls.open_re.match(text.lstrip())
        return list(calls.open_re.finditer(text, self._end_of_reasoning(text) if thinks_first else 0))

    def _parse_each_call(self, text: str, finish: str) -> Parsed:
        """So that a malformed call does not cost the sound ones beside it."""
        cuts = [0, *(start.start() for start in self._call_starts(text)[1:MAX_CALLS_APART]), len(text)]
        whole = Parsed(malformed=True)
        for start, end in pairwise(cuts):
            piece, prefix = text[start:end], "" if start else None
            try:
                parsed = self._parse(self._spec, piece, finish if end == len(text) else "stop", prefix)
            except MALFORMED:
                parsed = self._without_calls(piece, finish, prefix)
            whole.reasoning += parsed.reasoning
            whole.content += parsed.content
            whole.calls += parsed.calls
        return whole

    def _readable(self, text: str) -> str:
        """The same calls, spelled so that the parser, which knows nothing of quoting, finds their ends."""
        calls = self._parsers.calls
        if calls and calls.respell:
            return calls.respell(text)
        pieces, done = [], 0
        for start in self._call_starts(text)[:MAX_CALLS_APART]:
            if start.start() < done:
                continue
            begin = len(text) - len(text[start.end() :].lstrip())
            try:
                _, end = json.JSONDecoder().raw_decode(text, begin)
            except (ValueError, RecursionError):
                continue
            escaped = JSON_STRING.sub(lambda string: string[0].translate(MARKER_STARTS), text[begin:end])
            pieces += [text[done:begin], escaped]
            done = end
        return "".join(pieces) + text[done:]

    def _parse(self, spec: Any, text: str, finish: str, prefix: str | None = None) -> Parsed:
        if spec is None:
            return Parsed(content=text)
        if "tool_calls" in spec.fields:
            text = self._readable(text)
        if self._parsers.is_models_own and finish == "stop":
            text += self._parsers.eos  # A model's own response template expects to see the end token.
        parser = self.begin(spec, prefix)
        events = parser.feed(text)
        message, closing = parser.finalize()
        if any(event["field"] == "tool_calls" for event in closing) and not self._ends_soundly(spec, text, finish):
            raise ValueError("a call is cut off")
        functions = _flat([call["function"] for call in _flat(message.get("tool_calls", ()))])
        calls = list(map(checked_call, functions))
        events += closing
        _require_whole_arguments(spec, events)
        return Parsed(*texts_of(events), calls)

    def _ends_soundly(self, spec: Any, text: str, finish: str) -> bool:
        """Whether a reply that ends in a call has all of it."""
        closing = spec.fields["tool_calls"].close_re
        if closing is not None and any(found.end() == len(text) for found in closing.finditer(text)):
            return True
        return finish == "stop" and self._parsers.may_end_open


def _flat(calls: list[Any]) -> list[Any]:
    """Some formats have a list of calls between one pair of markers."""
    return [call for listed in calls for call in (listed if isinstance(listed, list) else [listed])]


def _text_of(events: list[Json], fields: tuple[str, ...]) -> str:
    return "".join(event["text"] for event in events if event["type"] == "region_chunk" and event["field"] in fields)


def texts_of(events: list[Json]) -> Texts:
    return Texts(_text_of(events, REASONING_FIELDS), _text_of(events, ("content",)))


def _require_whole_arguments(spec: Any, events: list[Json]) -> None:
    """The parser for arguments in tags passes over whatever it cannot read, and keeps the last of two with one name."""
    calls = spec.fields.get("tool_calls")
    if calls is None or calls.content != "xml-inline":
        return
    argument = re.compile(calls.content_args["tag_pattern"], re.DOTALL)
    for _, of_one_call in groupby(events, lambda event: event["type"] == "region_chunk"):
        text = _text_of(list(of_one_call), ("tool_calls",))
        found = list(argument.finditer(text))
        if not formats.BETWEEN_ARGUMENTS.fullmatch(argument.sub("", text)):
            raise ValueError("a call has text that is no argument")
        if any(formats.ARGUMENT_TAG.search(one["value"]) for one in found):
            raise ValueError("an argument is not closed, and has taken in the next")
        if len({one["key"] for one in found}) < len(found) and not calls.content_args.get("merge_duplicates"):
            raise ValueError("an argument is given twice")
