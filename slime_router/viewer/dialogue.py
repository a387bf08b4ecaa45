"""A turn as a conversation. Only tokens are recorded, so this is read off the marks that templates and models write."""

import re

from slime_router.generation import Json
from slime_router.text import formats

ROLE = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<\|turn>|<start_of_turn>|<\|start\|>)(system|developer|user|assistant|"
    r"model|tool|ipython|environment|functions)(?:<\|end_header_id\|>|<\|im_sep\|>)?"
    r"|<[|｜](system|user|assistant|observation|tool)[|｜]>"
    r"|(\[INST\]|\[/INST\]|\[SYSTEM_PROMPT\]|\[TOOL_RESULTS\]|<\|tool_response>|<｜tool▁output▁begin｜>)"
    r"|(?:^|(?<=\|>))(system|user|assistant|tool):",
    re.IGNORECASE | re.MULTILINE,
)
ROLES = {
    **dict.fromkeys(("ipython", "environment", "functions", "observation", "[tool_results]"), "tool"),
    **dict.fromkeys(("<|tool_response>", "<｜tool▁output▁begin｜>"), "tool"),
    **dict.fromkeys(("developer", "[system_prompt]"), "system"),
    **dict.fromkeys(("model", "[/inst]"), "assistant"),
    "[inst]": "user",
}
# Marks that say nothing once the text has been taken apart.
MARKS = re.compile(
    r"<\|channel\|>\w+|<[|｜][^<>\s]{1,40}>|<\w{1,30}\|>|</?(?:tool_call|tool_response|think|s|end_of_\w+)>|\[/[A-Z_]+\]"
)
NAME = re.compile(r'"name":\s*"([^"]+)"|([\w.-]+)\(')


def _tidy(text: str) -> str:
    return MARKS.sub("", text).strip()


def context_messages(text: str) -> list[Json]:
    """Without any mark, it is all one message of no role."""
    messages = []
    role, start = "context", 0
    for mark in (*ROLE.finditer(text), None):
        said = text[start : mark.start() if mark else len(text)]
        if role == "user" and said.lstrip().startswith("<tool_response>"):
            role = "tool"
        if _tidy(said):
            messages.append(reply_message(said) if role == "assistant" else {"role": role, "text": _tidy(said)})
        if mark:
            name = next(filter(None, mark.groups())).lower()
            role, start = ROLES.get(name, name), mark.end()
    return messages


def reply_message(text: str, prompt_end: str = "") -> Json:
    reasoning = ""
    for form in formats.REASONING.values():
        if text.lstrip().startswith(form.opening) or prompt_end.rstrip().endswith(form.opening.rstrip()):
            reasoning, _, text = text.lstrip().removeprefix(form.opening).partition(form.closing)
            break
    calls = []
    field = formats.CALLS[name].field if (name := formats.calls_in(text)) else None
    openings = list(re.finditer(field.get("open_pattern") or re.escape(field["open"]), text)) if field else []
    for opening, following in zip(openings, [*openings[1:], None], strict=False):
        arguments = text[opening.end() : following.start() if following else len(text)]
        named = NAME.search(arguments)
        function = opening.groupdict().get("name") or (named and next(filter(None, named.groups())))
        calls.append({"name": function or "?", "text": _tidy(arguments)})
    said = text[: openings[0].start()] if openings else text
    return {
        "role": "assistant",
        "reasoning": _tidy(reasoning),
        "text": _tidy(ROLE.sub("", said) if calls else said),
        "calls": calls,
    }
