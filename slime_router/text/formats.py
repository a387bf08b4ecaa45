"""How models write reasoning and tool calls, as response templates for transformers' parser."""

from typing import Any

from slime_router.config import ReplyFormat

THINK, END_THINK = "<think>", "</think>"

_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_DEEPSEEK_OPEN = r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"


def _tags(pattern: str) -> dict[str, Any]:
    return {
        "content": "xml-inline",
        "content_args": {"tag_pattern": pattern},
        "close": "</tool_call>",
        "transform": _NAMED,
    }


CALLS: dict[str, dict[str, Any]] = {
    "hermes": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"function": "{content}"},
    },
    "qwen_xml": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
        **_tags(r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    },
    "glm": {
        "open_pattern": r"<tool_call>(?P<name>[\w.-]+)(?=[\s<])",
        **_tags(r"<arg_key>(?P<key>[^<>\n]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    },
    "deepseek": {
        "open_pattern": _DEEPSEEK_OPEN + r"function<｜tool▁sep｜>(?P<name>[^\n]+)\n```json",
        "close": "```<｜tool▁call▁end｜>",
        "content": "json",
        "transform": _NAMED,
    },
    "deepseek_v31": {
        "open_pattern": _DEEPSEEK_OPEN + r"(?P<name>[^<]+)<｜tool▁sep｜>",
        "close": "<｜tool▁call▁end｜>",
        "content": "json",
        "transform": _NAMED,
    },
    "llama3": {
        "open_pattern": r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*"name")',
        "content": "json",
        "transform": {"function": "{content}"},
    },
}
# Closes a list of calls, and belongs to no field.
CALLS_END = "<｜tool▁calls▁end｜>"

# What gives a format away in a chat template, most telling first.
SIGNS: tuple[tuple[str, ReplyFormat], ...] = (
    ("<arg_key>", "glm"),
    ("<function=", "qwen_xml"),
    ("<tool_call>", "hermes"),
    ("```json", "deepseek"),
    ("<｜tool▁sep｜>", "deepseek_v31"),
    ('"parameters": ', "llama3"),
)
# SGLang's `--tool-call-parser` names.
WORKER_NAMES: dict[str, ReplyFormat] = {
    **dict.fromkeys(("qwen", "qwen25", "hermes"), "hermes"),
    **dict.fromkeys(("glm", "glm45", "glm47"), "glm"),
    "qwen3_coder": "qwen_xml",
    "deepseekv3": "deepseek",
    "deepseekv31": "deepseek_v31",
    "llama3": "llama3",
}


def detect(template: str, worker_parser: str | None) -> ReplyFormat | None:
    """None if the template has tool calls in a form that we do not know."""
    if "tool" not in template:
        return "hermes"  # The form in which `ChatTemplate` then writes them.
    if worker_parser in WORKER_NAMES:
        return WORKER_NAMES[worker_parser]
    return next((name for sign, name in SIGNS if sign in template), None)


def response_template(calls: str | None, reasoning: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": {"content": "text"}}
    if reasoning:
        fields["reasoning_content"] = {"open_pattern": r"\A\s*" + THINK, "close": END_THINK, "content": "text"}
    if calls:
        fields["tool_calls"] = CALLS[calls] | {"repeats": True}
    return {"start_anchor": "\0", "fields": fields}
