"""Parsing a reply while it is streamed."""

from slime_router.core.reply import Parsed
from slime_router.core.sampling import Json
from slime_router.models.parser import ReplyParser, Texts, texts_of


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
        self._holding = not parser.is_live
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
        reasoning, content = texts_of(self._events_before_a_call(text))
        return Texts(self._reasoning.feed(reasoning), self._content.feed(content))

    def _events_before_a_call(self, text: str) -> list[Json]:
        try:
            events: list[Json] = self._parser.feed(text)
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
