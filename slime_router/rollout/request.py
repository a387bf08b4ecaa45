"""The one request context that every protocol is translated into."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from radix.index import Match
from radix.resident import Entry
from slime_router.config import OnAbort

DEFAULT_MAX_NEW_TOKENS = 128
# With any of these, prompt + partial output is not sampled as the uninterrupted call would have been.
STATEFUL_PARAMS = ("json_schema", "regex", "ebnf", "structural_tag", "stop_regex", "frequency_penalty",
                   "presence_penalty", "beam_width", "watermark")  # fmt: skip


@dataclass(slots=True)
class Prompt:
    """A text, and how it relates to recorded turns where the protocol knows better than a text match."""

    text: str
    match: Match | None = None  # If set, `text` is only what follows this turn's shown reply.
    expected: Entry | None = None  # The turn that it would continue, had history come back as it was sampled.
    fork: str = ""  # Why it may not.


@dataclass(slots=True)
class Request:
    """One generation. Exactly one of `text`, `ids` and `compose` is set."""

    text: str | None = None
    ids: bytes | None = None  # As `spell_ids` writes them, not yet validated.
    compose: Callable[[], Prompt] | None = None  # Called once the session's turns are in memory.
    params: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)  # Passed to the worker as they are.
    rid: str = ""
    session: str = ""
    routing_key: bytes = b""
    on_abort: OnAbort = "auto"
    adapter: str = ""
    media: tuple[str, ...] = ()
    experts_start: int | None = None  # The first row of routed experts that the client wants, if it wants any.
    unmergeable: bool = False  # It asks for output that cannot be joined across attempts.
    stream: bool = False
    deltas: bool = False  # Stream increments, whatever the worker does.
    # Given the reply's text, its finish type, and the text beyond its whole tokens: a tag and a note for the turn.
    annotate: Callable[[str, str, bytes], tuple[bytes, bytes]] | None = None

    def forget_prompt(self) -> None:
        """For when it has been prepared: a generation can take minutes, and thousands run at once."""
        self.text, self.ids = self.text and "", self.ids and b""

    @property
    def mode(self) -> OnAbort:
        if self.on_abort != "auto":
            return self.on_abort
        return "return" if self.ids is not None or self.media else "resume"

    @property
    def stops(self) -> list[str]:
        stop = self.params.get("stop") or []
        return [text for text in ([stop] if isinstance(stop, str) else stop) if text]

    @property
    def budget(self) -> int | None:
        budget: int | None = self.params.get("max_new_tokens", DEFAULT_MAX_NEW_TOKENS)
        return budget

    @property
    def hides_specials(self) -> bool:
        return self.params.get("skip_special_tokens") is not False

    @property
    def might_restart(self) -> bool:
        return self.mode == "restart" or (self.mode != "return" and not self.resumable)

    @property
    def resumable(self) -> bool:
        params = self.params
        return not (
            self.unmergeable
            or self.media  # The worker tokenizes such a prompt again, partial output included.
            or any(params.get(name) for name in STATEFUL_PARAMS)
            or params.get("repetition_penalty") not in (None, 1)
            # A stream that we end at a stop string never gets the event that carries the experts.
            or (self.stream and self.experts_start is not None and self.stops)
        )
