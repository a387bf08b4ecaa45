"""Rendering messages with a model's chat template."""

import json
from pathlib import Path
from typing import Any

import jinja2

from slime_router.errors import RouterError, one_line
from slime_router.generation import Message, Tool

RESERVED_KWARGS = (
    "conversations",
    "messages",
    "tools",
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
)


def _tools_as_text(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """For a template that knows nothing of tools, write them, their calls and their results into the messages."""
    written = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif message.get("tool_calls"):
            calls = message["tool_calls"]
            parts = [f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in calls]
            message = {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *parts]))}
        written.append(message)
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f'Tools:\n{listing}\nTo use one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>.'
        if written[0]["role"] == "system":
            guide = written.pop(0)["content"] + "\n\n" + guide
        written.insert(0, {"role": "system", "content": guide})
    return written


def _arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def read_template(path: str) -> str:
    """The file that `--chat-template` names, if Jinja can compile it."""
    try:
        source = Path(path).read_text(encoding="utf-8-sig")
        _check_syntax(source)
    except (OSError, ValueError) as error:
        raise RouterError(f"cannot read --chat-template {path}: {error}") from None
    return source


def _check_syntax(source: str) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    if not source.strip():
        raise ValueError("it is empty")
    try:
        render_jinja_template([], chat_template=source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self.source = source
        self._special_tokens = special_tokens
        self._render = render_jinja_template
        self._knows_tools = "tool" in source
        self._wants_text_arguments = False
        self.render([{"role": "user", "content": "a"}], [], {})
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
        try:
            self.render(
                [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}], [], {}
            )
        except RouterError:
            self._wants_text_arguments = True

    def render(self, messages: list[Message], tools: list[Tool], kwargs: dict[str, Any]) -> str:
        """The prompt for the assistant's next message."""
        if not self._knows_tools:
            messages, tools = _tools_as_text(messages, tools), []
        elif self._wants_text_arguments:
            messages = list(map(_arguments_as_text, messages))
        try:
            rendered, _ = self._render(
                [messages],
                tools=tools or None,
                chat_template=self.source,
                add_generation_prompt=True,
                **self._special_tokens | kwargs,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RouterError(f"the chat template cannot render these messages: {one_line(error)}") from None
        return str(rendered[0])
