"""How models write reasoning and tool calls, as response templates for transformers' parser.

They serve models that ship no response template. TRL keeps some too, but the router cannot import it without torch.
A format that is not here is left to the worker's own parser.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from slime_router.core.config import ReplyFormat
from slime_router.core.sampling import Json

THINK, END_THINK = "<think>", "</think>"

_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_EACH = {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}, "transform_each": True}
_DEEPSEEK_OPEN = r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
_XML_FUNCTION = r"<function=[^<>\n]+>"


class Calls(NamedTuple):
    sign: str  # A pattern that gives the format away, in a call as a template writes it.
    field: Json
    between: str = ""  # A pattern for the markers around calls, which belong to no field.
    may_end_open: bool = False  # The token that closes a call also ends the reply, and so is not in its text.
    respell: Callable[[str], str] | None = None  # Makes a reply readable for `field`.


class Reasoning(NamedTuple):
    opening: str
    closing: str
    between: str = ""


def _json(opening: str, closing: str) -> Json:
    return {"open_pattern": opening, "close_pattern": closing, "content": "json", "transform": _NAMED}


def _tags(opening: str, argument: str, closing: str, **options: Any) -> Json:
    arguments = {"tag_pattern": argument, **options}
    return _json(opening, closing) | {"content": "xml-inline", "content_args": arguments}


def _python_list(opening: str, closing: str) -> Json:
    return {"open": opening, "close": closing, "content": "python-call-list", **_EACH}


def _lines_as_list(text: str) -> str:
    """OLMo writes one call to a line, where the parser wants a Python list."""

    def as_list(block: re.Match[str]) -> str:
        return f"[{', '.join(filter(str.strip, block[0].splitlines()))}]"

    return re.sub(r"(?<=<function_calls>).*(?=</function_calls>)", as_list, text, flags=re.DOTALL)


# The most telling sign comes first. In the XML formats a closing tag counts only between arguments, not inside one.
CALLS: dict[str, Calls] = {
    "glm": Calls(
        "<arg_key>",
        _tags(
            r"<tool_call>(?P<name>[\w.-]+)(?=[\s<])",
            r"<arg_key>(?P<key>[^<>\n]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
            r"</tool_call>(?<=(?:</arg_value>|<tool_call>[\w.-]+)\s*</tool_call>)",
        ),
    ),
    "qwen_xml": Calls(
        "<function=",
        _tags(
            r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
            r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
            rf"</tool_call>(?<=(?:</parameter>|{_XML_FUNCTION})\s*(?:</function>\s*)?</tool_call>)",
        ),
    ),
    "hermes": Calls(
        "<tool_call>",
        {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "transform": {"function": "{content}"}},
    ),
    "deepseek": Calls(
        "function<｜tool▁sep｜>",
        _json(_DEEPSEEK_OPEN + r"function<｜tool▁sep｜>(?P<name>[^\n]+)\n```json", "```<｜tool▁call▁end｜>"),
        between="<｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": Calls(
        "<｜tool▁sep｜>",
        _json(_DEEPSEEK_OPEN + r"(?P<name>[^<]+)<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
        between="<｜tool▁calls▁end｜>",
    ),
    "deepseek_v4": Calls(
        "<｜DSML｜",
        _tags(
            r'<｜DSML｜ ?invoke name="(?P<name>[^"]+)">',
            r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<is_text>\w+)">'
            r"(?P<value>.*?)</｜DSML｜ ?parameter>",
            r"</｜DSML｜ ?invoke>",
            value_parser_by={"group": "is_text", "parsers": {"false": {"name": "json"}}},
        ),
        between=r"</?｜DSML｜ ?\w*calls>",
    ),
    # The model names the function after the channel, and the template before it.
    "gpt_oss": Calls(
        r"to=functions\.",
        _json(
            r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[\w.-]+)"
            r"(?:\s|<\|channel\|>\w+|<\|constrain\|>\w*|(?<=\s)(?:json|code)){0,8}<\|message\|>",
            r"<\|call\|>",
        ),
        may_end_open=True,
    ),
    "gemma4": Calls(
        r"<\|tool_call>call:",
        _json(r"<\|tool_call>call:(?P<name>[\w.-]+)", r"<tool_call\|>")
        | {"content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}},
        between=r"<\|tool_response>",
    ),
    "kimi": Calls(
        r"<\|tool_call_argument_begin\|>",
        _json(
            r"<\|tool_call_begin\|>\s*(?:functions\.)?(?P<name>[\w.-]+)(?::\d+)?\s*<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>",
        ),
        between=r"<\|tool_calls_section_(?:begin|end)\|>",
    ),
    "mistral": Calls(
        r"\[ARGS\]",
        _json(r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
        may_end_open=True,
    ),
    "mistral_list": Calls(
        r"\[TOOL_CALLS\]",
        {"open": "[TOOL_CALLS]", "content": "json", "transform": {"function": "{content}"}},
        may_end_open=True,
    ),
    "olmo3": Calls(
        "(?<!:)<function_calls>", _python_list("<function_calls>", "</function_calls>"), respell=_lines_as_list
    ),
    "lfm2": Calls(r"<\|tool_call_start\|>", _python_list("<|tool_call_start|>", "<|tool_call_end|>")),
    "llama3": Calls(
        r'\{"name": "\w+", "parameters": ',
        {
            "open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"name")',
            "content": "json",
            "transform": {"function": "{content}"},
        },
        may_end_open=True,
    ),
}
# All that a call in tags may have beside its arguments, and the tags that begin one.
BETWEEN_ARGUMENTS = re.compile(r"(?:\s|</[^<>]*>)*")
ARGUMENT_TAG = re.compile(r'<parameter=[^<>\n]+>|<arg_value>|parameter name="[^"]+" string=')

THINKING = Reasoning(THINK, END_THINK)
# By what gives each away in a chat template.
REASONING = {
    "<|channel|>analysis": Reasoning(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        between=r"<\|start\|>assistant|<\|end\|>|"
        r"<\|channel\|>(?:final|commentary)(?: <\|constrain\|>\w+)?<\|message\|>",
    ),
    "<|channel>thought": Reasoning("<|channel>thought\n", "<channel|>"),
    "[THINK]": Reasoning("[THINK]", "[/THINK]"),
    END_THINK: THINKING,
    THINK: THINKING,
}

# The names of SGLang's `--tool-call-parser`, and of vLLM's.
WORKER_NAMES: dict[str, ReplyFormat] = {
    **dict.fromkeys(("qwen", "qwen25", "hermes"), "hermes"),
    **dict.fromkeys(("glm", "glm45", "glm47", "poolside_v1"), "glm"),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "step3p5", "nanbeige"), "qwen_xml"),
    **dict.fromkeys(("deepseekv32", "deepseekv4", "deepseekv41"), "deepseek_v4"),
    **dict.fromkeys(("gpt-oss", "openai"), "gpt_oss"),
    "deepseekv3": "deepseek",
    "deepseekv31": "deepseek_v31",
    "gemma4": "gemma4",
    "kimi_k2": "kimi",
    "lfm2": "lfm2",
    "llama3": "llama3",
}


def calls_in(text: str) -> str | None:
    """The name of the format that a text gives away, if any."""
    return next((name for name, calls in CALLS.items() if re.search(calls.sign, text)), None)


def reasoning_in(template: str) -> Reasoning | None:
    return next((reasoning for sign, reasoning in REASONING.items() if sign in template), None)


def response_template(calls: Calls | None, reasoning: Reasoning | None) -> Json:
    fields: Json = {"content": {"content": "text"}}
    between = [form.between for form in (calls, reasoning) if form and form.between]
    if between:
        fields["content"]["close_pattern"] = "|".join(between)  # Content goes on after it, so it is just dropped.
    if reasoning:
        opening = r"\A\s*" + re.escape(reasoning.opening)
        fields["reasoning_content"] = {"open_pattern": opening, "close": reasoning.closing, "content": "text"}
    if calls:
        fields["tool_calls"] = calls.field | {"repeats": True}
    return {"start_anchor": "\0", "fields": fields}


def hermes_call(function: Json) -> str:
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"
