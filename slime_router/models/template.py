"""Rendering messages with a model's chat template.

Templates drop or refuse much of what agents send. So each is first tried on small conversations, and gets the steps
from `messages.py` that it turns out to need.
"""

from functools import cached_property
from pathlib import Path

import jinja2

from radix.trie import common_length
from slime_router.core.errors import RouterError, one_line
from slime_router.core.request import IMAGE, Message, Tool
from slime_router.core.sampling import Json
from slime_router.models import messages as steps
from slime_router.models.messages import Step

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


# What a trial looks for in the rendered text.
SHOWN = "zq7shown"
USER: Message = {"role": "user", "content": "Hello"}
REPLY: Message = {"role": "assistant", "content": "Yes"}
EFFORT, EFFORTS = "reasoning_effort", ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SAMPLE_FUNCTION = {"name": "tool_name", "arguments": {"parameter": "the value"}}  # As `sample_call` has it.
HERMES_EXAMPLE = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'


def nearest_effort(effort: str, known: list[str]) -> str:
    """If two are equally near, the higher wins."""
    return min(reversed(known), key=lambda one: abs(EFFORTS.index(one) - EFFORTS.index(effort)), default=effort)


def _common_start(first: str, second: str) -> str:
    return first[: common_length(first.encode("utf-32-le"), second.encode("utf-32-le"), 0) // 4]


def _said(role: str, content: str = SHOWN) -> Message:
    return {"role": role, "content": content}


def _tool(**fields: object) -> Tool:
    return {"type": "function", "function": {"name": "tool_name", **fields}}


def _exchange(*values: str, result: str = "Done", **fields: str) -> list[Message]:
    """A reply with one call for each value, and their results."""
    calls, results = [], []
    for index, value in enumerate(values):
        function = {"name": "tool_name", "arguments": {"parameter": value}}
        calls.append({"id": f"call_{index:020}", "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": calls[-1]["id"], "content": result})
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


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
        self._jinja = render_jinja_template
        self._wants_parts = False
        self._wants_descriptions = False
        self._tool_steps: list[Step] = []
        self._role_steps: list[Step] = []
        self._call_example = ""  # If the template does not show the tools, we do, with this.

        self._wants_parts = not self._shows([_said("user")])
        self.render([USER], [], {})  # One that cannot even render this says why.
        self._learn_roles()
        self.shows_images = self._try([_said("user", IMAGE + "Hello")]) not in ("", self._try([USER]))
        self.shows_images &= "'type'" not in self._try([_said("user", IMAGE)])  # It printed the list of parts.
        self.shows_parallel_calls = True
        self.shows_calls = self._learn_calls()
        if self.shows_calls:
            self._learn_results()
            self._learn_reasoning()
        else:
            self._tool_steps = [steps.calls_as_text, steps.results_as_user]
            self._call_example = HERMES_EXAMPLE
        self._learn_tools()

    def render(self, messages: list[Message], tools: list[Tool], kwargs: Json) -> str:
        """The prompt for the assistant's next message."""
        if tools and self._call_example:
            guide = f"{steps.tool_listing(tools)}\nTo use one, write {self._call_example}."
            messages, tools = steps.with_system_text(messages, guide), []
        if kwargs.get(EFFORT) in EFFORTS:
            kwargs = kwargs | {EFFORT: nearest_effort(kwargs[EFFORT], self._efforts)}
        if self._wants_descriptions:
            tools = list(map(steps.described, tools))
        for step in (*self._tool_steps, *self._role_steps):
            messages = step(messages)
        messages = [steps.with_parts(one) if self._wants_parts or IMAGE in one["content"] else one for one in messages]
        return self._rendered(messages, tools, kwargs)

    def _rendered(self, messages: list[Message], tools: list[Tool], kwargs: Json) -> str:
        try:
            rendered, _ = self._jinja(
                [messages],
                tools=tools or None,
                chat_template=self.source,
                add_generation_prompt=True,
                **self._special_tokens | kwargs,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise RouterError(f"the chat template cannot render these messages: {one_line(error)}") from None
        return str(rendered[0])

    @cached_property
    def _efforts(self) -> list[str]:
        """The levels that it knows. It may refuse the others, print them, or take them all for its default."""

        def rendered(effort: str) -> str | None:
            try:
                return self._rendered([steps.with_parts(USER) if self._wants_parts else USER], [], {EFFORT: effort})
            except RouterError:
                return None

        if EFFORT not in self.source:
            return []
        unknown = rendered(SHOWN)
        if unknown is None:
            return [effort for effort in EFFORTS if rendered(effort) is not None]
        if SHOWN in unknown.lower():
            return ["low", "medium", "high"]
        named = [effort for effort in EFFORTS if f'"{effort}"' in self.source or f"'{effort}'" in self.source]
        return [effort for effort in named if rendered(effort) is not None]

    @cached_property
    def sample_call(self) -> str:
        """What the template writes from a user's message up to the result of a call."""
        text = self._try([_said("user", SHOWN), *_exchange("the value", result=SHOWN)])
        return text.partition(SHOWN)[2].partition(SHOWN)[0]

    @cached_property
    def call_ending(self) -> str:
        """What it writes from a call's last argument up to the result."""
        return self.sample_call.rpartition("the value")[2]

    @property
    def reply_marker(self) -> str:
        """What stands between a user's message and the reply, both in a prompt and in later history."""
        prompt = self._try([_said("user")]).partition(SHOWN)[2]
        history = self._try([_said("user"), REPLY, USER]).partition(SHOWN)[2]
        return _common_start(prompt, history).strip()

    def _try(self, messages: list[Message], tools: list[Tool] | None = None) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, tools or [], {})
        except RouterError:
            return ""

    def _shows(self, messages: list[Message], tools: list[Tool] | None = None) -> bool:
        return SHOWN in self._try(messages, tools)

    def _learn_roles(self) -> None:
        if not self._shows([USER, _said("user")]):
            self._role_steps.append(steps.joining("user", "user"))
        if not self._shows([_said("system"), USER]):
            self._role_steps.insert(0, steps.system_as_user)
        elif self._try([_said("system"), USER, _said("system", SHOWN * 2), USER, REPLY, USER]).count(SHOWN) != 3:
            self._role_steps.insert(0, steps.late_system_as_user)

    def _learn_calls(self) -> bool:
        for id_steps in ([], [steps.short_ids]):
            for argument_steps in ([], [steps.arguments_as_text]):
                self._tool_steps = [*id_steps, *argument_steps]
                text = self._try([USER, *_exchange(SHOWN)])
                if SHOWN not in text:
                    continue
                if "tool_name" not in text:
                    self._tool_steps.append(steps.numbered_ids)
                if not self._shows([USER, *_exchange("value", SHOWN)]):
                    self._tool_steps.insert(0, steps.one_call_each)
                    self.shows_parallel_calls = False
                return True
        return False

    def _learn_results(self) -> None:
        if not self._shows([USER, *_exchange("value", result=SHOWN)]):
            self._tool_steps.append(steps.results_as_user)
            return
        with_image = self._try([USER, *_exchange("value", result=IMAGE + "Done")])
        if with_image in ("", self._try([USER, *_exchange("value")])) or "'type'" in with_image:
            self._tool_steps.append(steps.result_images_as_user)
        if not self._shows([USER, *_exchange("value"), _said("system")]):
            self._role_steps.insert(0, steps.late_system_as_user)
        if not self._shows([USER, *_exchange("value"), _said("user")]):
            self._role_steps.append(steps.joining("tool", "user"))

    def _learn_reasoning(self) -> None:
        if self._shows([USER, *_exchange("value", reasoning_content=SHOWN)]):
            return
        for key in ("thinking", "reasoning"):
            if self._shows([USER, *_exchange("value", **{key: SHOWN})]):
                self._tool_steps.append(steps.reasoning_as(key))
                if not self._shows([USER, *_exchange("value", content="Wait", reasoning_content=SHOWN)]):
                    self._tool_steps.append(steps.preamble_as_reasoning(key))
                return

    def _learn_tools(self) -> None:
        if self._call_example:
            return
        if self._shows([USER], [steps.described(_tool(description=SHOWN))]):
            self._wants_descriptions = not self._try([USER], [_tool()])
            return
        # The first DeepSeek V3 templates write calls, and have no place for the tools.
        with_call = self.sample_call
        without = self._try([_said("user"), _said("assistant", ""), _said("user")]).split(SHOWN)[1]
        call = with_call[len(_common_start(with_call, without).rpartition("<")[0]) :]
        self._call_example = call.partition(self._special_tokens.get("eos_token", "\0"))[0].strip()
