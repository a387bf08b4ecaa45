"""What the OpenAI and Anthropic protocols share."""

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from slime_router.core.config import OnAbort
from slime_router.core.errors import BadParameter
from slime_router.core.request import IMAGE, ONLY_RECORDED, ChatPrompt, Message, Tool
from slime_router.core.sampling import Json, Sampling
from slime_router.generate.output import Output
from slime_router.models.live import LiveReply
from slime_router.models.messages import NO_ATTACHMENT
from slime_router.models.parser import MAX_ARGUMENT_NESTING, Texts
from slime_router.models.template import RESERVED_KWARGS
from slime_router.protocols.attachments import ImagePart
from slime_router.protocols.base import with_numbers
from slime_router.protocols.tidying import tidy
from slime_router.web.exchange import Exchange
from slime_router.web.json_body import convert, is_nested_beyond

MAX_MESSAGES = 10_000
MAX_TOOLS = 2048
FREE_TEXT = "input"
MAX_ARGUMENT_VALUES = 100_000
SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
# An escaped backslash, a whole surrogate pair, or half of one.
ESCAPES = re.compile(rb"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f]\w\w))", re.IGNORECASE)


def read_json(exchange: Exchange, body: bytes) -> Json:
    content = convert(exchange.parse_trainers(_without_half_characters(body)), Json)
    content = tidy(content, exchange.parse_trainers, may_have_nulls=b"null" in body or b"NaN" in body)
    return with_numbers(content)


def _without_half_characters(body: bytes) -> bytes:
    """JavaScript that cuts a tool's output in the middle of an emoji leaves half a surrogate pair."""
    if not SURROGATE.search(body):
        return body
    return ESCAPES.sub(lambda escape: b"\\ufffd" if escape["half"] else escape[0], body)


def effort_arguments(effort: str | None) -> Json:
    """What a reasoning effort means to a template."""
    if effort == "none":
        return {"enable_thinking": False, "thinking": False, "reasoning_effort": effort}
    if effort:
        return {"reasoning_effort": effort}
    return {}


def written_call(identifier: str | None, name: str, arguments: str | Json) -> Json:
    """A call in a client's history. Arguments that are not a JSON object are kept as text, so the episode goes on."""
    if isinstance(arguments, str):
        arguments = _decoded_arguments(arguments)
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def _decoded_arguments(text: str) -> Json:
    if text.count("[") + text.count("{") + text.count(",") <= MAX_ARGUMENT_VALUES:
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(text.strip() or "{}", type=Json)
            if not is_nested_beyond(arguments, MAX_ARGUMENT_NESTING):
                return arguments
    return {"malformed_arguments": text}


def message_of(role: str, parts: Iterable[str | ImagePart], joint: str = "") -> Message:
    """`joint` goes between two texts."""
    pieces: list[str] = []
    images = []
    for part in parts:
        if isinstance(part, ImagePart) and role not in ("user", "tool"):  # Templates have no place for it.
            part = NO_ATTACHMENT
        if isinstance(part, ImagePart):
            images.append(part.url)
            pieces.append(IMAGE)
            continue
        if pieces and pieces[-1] != IMAGE:
            pieces.append(joint)
        pieces.append(part.replace(IMAGE, "\ufffd"))
    message: Message = {"role": role, "content": "".join(pieces)}
    if not images:
        return message
    # A worker would take anything else for a path on its own machine.
    if not all(url.startswith(("data:", "http://", "https://")) for url in images):
        raise BadParameter("messages", "has an image that is neither a data: URL nor an http(s) one")
    return message | {"images": images}


def call_id(prefix: str, output: Output) -> str:
    """The id of a call in a reply.

    It holds the reply's name, by which that is recognised if it comes back rewritten.
    """
    return prefix + output.name + os.urandom(3).hex()


def abort_mode(exchange: Exchange, *, takes_aborts: bool = False) -> OnAbort:
    """These clients have no way to take an abort, unless they ask for ids: a trainer runs its own partial rollouts."""
    mode = exchange.on_abort()
    if mode == "auto":
        return "return" if takes_aborts else "resume"
    return mode


class Replay(Struct):
    """What any chat request may ask to have recorded, as a session can."""

    return_routed_experts: bool = False
    return_sampling_mask: bool = False

    @classmethod
    def of(cls, content: Json) -> "Replay":
        return convert(content, cls, strict=False)

    @property
    def experts_start(self) -> int | None:
        return ONLY_RECORDED if self.return_routed_experts else None


def free_text_function(name: str, description: str | None, form: Json | None) -> Tool:
    """A custom tool takes free text. Templates know only functions, so it becomes one with a single argument.

    Its grammar is shown to the model, and not enforced.
    """
    text: Json = {"type": "string"}
    if form and form.get("definition"):
        text["description"] = f"Text that follows this {form.get('syntax', '')} grammar:\n{form['definition']}"
    parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def free_text_of(arguments: Json) -> str:
    text = arguments.get(FREE_TEXT)
    return text if isinstance(text, str) else json.dumps(arguments, ensure_ascii=False)


@dataclass
class ToolOptions:
    tools: list[Tool] = field(default_factory=list)
    choice: Literal["auto", "none", "required"] = "auto"
    among: Collection[str] | None = None  # The tools that a required call may name, if not all.
    one_call: bool = False


def chat_prompt(
    messages: list[Message], options: ToolOptions, template_arguments: Json, sampling: Sampling, *, continues: bool
) -> tuple[ChatPrompt, Sampling]:
    """`continues` makes the last message the start of the reply. A required call adds a grammar to the sampling."""
    prefill = messages.pop()["content"] if continues else ""
    if not messages:
        raise BadParameter("messages", "is empty")
    if len(messages) > MAX_MESSAGES or len(options.tools) > MAX_TOOLS:
        raise BadParameter("messages", f"can be at most {MAX_MESSAGES}, with at most {MAX_TOOLS} tools")
    _sort_results(messages)
    reserved = template_arguments.keys() & RESERVED_KWARGS
    if reserved:
        raise BadParameter("chat_template_kwargs", f"cannot set {min(reserved)}")
    forced_call = options.choice == "required"
    if forced_call:
        if sampling.has_grammar:
            raise BadParameter("tool_choice", "cannot force a call while the reply has a format of its own")
        sampling = Sampling(sampling.values | {"json_schema": _calls_schema(options)})
    no_call = options.choice == "none"  # The tools stay in the prompt, or else the history would change.
    return ChatPrompt(
        messages, options.tools, template_arguments, prefill, forced_call, options.one_call, no_call
    ), sampling


def _sort_results(messages: list[Message]) -> None:
    """Harnesses send results in order of finishing. Most templates print no ids, so the model needs them as called."""
    for index, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            continue
        end = index + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        places = {call["id"]: place for place, call in enumerate(calls)}
        results = messages[index + 1 : end]
        if all(result.get("tool_call_id") in places for result in results):
            messages[index + 1 : end] = sorted(results, key=lambda result: places[result.get("tool_call_id")])


def _calls_schema(options: ToolOptions) -> str:
    functions = [tool["function"] for tool in options.tools]
    if options.among is not None:
        functions = [function for function in functions if function["name"] in options.among]
    if not functions:
        raise BadParameter("tool_choice", "asks for a tool that is not in tools")
    calls = []
    definitions: Json = {}
    for function in functions:
        arguments = dict(function.get("parameters") or {"type": "object"})
        if isinstance(arguments.get("$defs"), dict):
            definitions |= arguments.pop("$defs")  # References are resolved from the top of the schema.
        properties = {"name": {"enum": [function["name"]]}, "arguments": arguments}
        calls.append({"type": "object", "properties": properties, "required": ["name", "arguments"]})
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions}
    if options.one_call or len(options.among or ()) == 1:
        schema["maxItems"] = 1
    return msgspec.json.encode(schema).decode()


class LiveChoices:
    """Parses each choice of a stream as it grows."""

    def __init__(self) -> None:
        self._live: dict[int, LiveReply] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._live

    def news(self, index: int, output: Output) -> Texts:
        if index not in self._live:
            assert output.parser is not None
            self._live[index] = LiveReply(output.parser)
        if output.finish:
            return self._live[index].finish(output.parsed())
        return self._live[index].advance(output.text)


class Usage(NamedTuple):
    prompt: int
    cached: int
    sampled: int

    @classmethod
    def of(cls, outputs: list[Output], n: int = 1) -> "Usage":
        """The choices for one prompt count it once."""
        firsts = outputs[::n]
        return cls(
            sum(output.prompt_tokens or output.prompt_length for output in firsts),
            sum(output.cached_tokens or 0 for output in firsts),
            sum(len(output.ids) for output in outputs),
        )
