"""Reading a prompt that has been through the chat template back into its messages.

A trainer may hand its agent such a text, and the agent then sends it as a user's message.
"""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

from slime_router.core.errors import BadParameter, RouterError
from slime_router.core.request import IMAGE, ChatPrompt, Message, Tool
from slime_router.models.template import ChatTemplate

MARKER = secrets.token_hex(12)
MOST_EXCHANGES = 16


def read_back(chat: ChatPrompt, template: ChatTemplate) -> ChatPrompt:
    """With its first user message replaced, if that is a whole prompt. A system message in that joins the chat's."""
    at = next((at for at, message in enumerate(chat.messages) if message["role"] == "user"), None)
    if at is None:
        return chat
    before, message, after = chat.messages[:at], chat.messages[at], chat.messages[at + 1 :]
    reader = _TemplateReader(template, chat)
    text = message["content"].replace(IMAGE, "")
    if not reader.ending or reader.ending not in text:
        return chat
    read = reader.messages_in(text, message.get("images", []))
    if read is None:
        advice = "send the text as it is and alone, or leave out the trainer's --apply-chat-template"
        raise BadParameter("messages", f"has a templated prompt that cannot be read back into messages: {advice}")
    if before and before[-1]["role"] == read[0]["role"] == "system":
        joined = f"{before.pop()['content']}\n\n{read[0]['content']}"
        read[0] = {"role": "system", "content": joined}
    return replace(chat, messages=[*before, *read, *after])


class _TemplateReader:
    def __init__(self, template: ChatTemplate, chat: ChatPrompt) -> None:
        self._template = template
        self._chat = chat
        self.ending = self._render([{"role": "user", "content": MARKER}], []).partition(MARKER)[2].rstrip()

    def _render(self, messages: list[Message], tools: list[Tool]) -> str:
        return self._template.render(messages, tools, self._chat.template_arguments)

    def messages_in(self, text: str, images: list[str]) -> list[Message] | None:
        """The reading with the most messages that the template turns into this very text."""
        most = min(text.count(self._template.reply_marker or self.ending), MOST_EXCHANGES)
        for tools, roles in product([self._chat.tools, []] if self._chat.tools else [[]], _conversations(most)):
            with suppress(RouterError):  # A template may refuse some of these.
                frame = self._render([{"role": role, "content": MARKER} for role in roles], tools)
                contents = _between(frame.split(MARKER), text)
                if contents is None or len(contents) != len(roles):
                    continue
                messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
                read = self._with_images(messages, images) if images else messages
                if read and self._render(read, tools) == text:
                    return read
        return None

    def _with_images(self, messages: list[Message], images: list[str]) -> list[Message] | None:
        """Each image takes the place of what the template writes for one."""
        shown = self._render([{"role": "user", "content": MARKER + IMAGE + MARKER}], []).split(MARKER)[1]
        if not shown or sum(message["content"].count(shown) for message in messages) != len(images):
            return None
        unplaced = iter(images)
        return [
            one | {"content": one["content"].replace(shown, IMAGE), "images": [next(unplaced) for _ in range(count)]}
            for one in messages
            for count in [one["content"].count(shown)]
        ]


def _conversations(most_exchanges: int) -> Iterator[list[str]]:
    """The roles of each that is tried, the longest first. A template's own system message is none of the chat's."""
    for exchanges in range(most_exchanges, 0, -1):
        roles = ["user", *["assistant", "user"] * (exchanges - 1)]
        yield roles
        yield ["system", *roles]


def _between(pieces: list[str], text: str) -> list[str] | None:
    """What stands between each two of the pieces, if the text has them all in order."""
    if len(pieces) < 2 or not all(pieces[1:]) or not text.startswith(pieces[0]) or not text.endswith(pieces[-1]):
        return None
    rest, contents = text[len(pieces[0]) : -len(pieces[-1])], []
    for piece in pieces[1:-1]:
        content, found, rest = rest.partition(piece)
        if not found:
            return None
        contents.append(content)
    return [*contents, rest]
