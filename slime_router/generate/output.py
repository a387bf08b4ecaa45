"""What a generation has sampled so far, over all of its attempts. Protocols write their replies from it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Raw

from slime_router.core.reply import TOP_P, Column, Finish, Parsed, RawReply, Score, VersionSpan
from slime_router.core.request import GenerationRequest
from slime_router.core.sampling import Json, LogprobsMode
from slime_router.models.model import Model
from slime_router.models.parser import ReplyParser
from slime_router.models.reply_text import FoundStop, ReplyText


class Sent(NamedTuple):
    """How much of an output the client of an incremental stream has."""

    tokens: int = 0
    chars: int = 0


class MaskedSpan(NamedTuple):
    """Why the tokens `start:end` must not train."""

    cause: str
    start: int
    end: int


class Output:
    def __init__(
        self,
        request: GenerationRequest,
        model: Model,
        prompt_length: int,
        parser: ReplyParser | None = None,
        sent_ids: Sequence[bytes] = (),
    ) -> None:
        self.request = request
        self.model = model
        self.prompt_length = prompt_length  # As we count it.
        self.parser = parser  # For a chat.
        self._sent_ids = sent_ids  # In pieces that join to what `spell_ids` writes.

        # Once it is recorded.
        self.rollout = 0
        self.name = ""  # Of a chat's reply.

        self.ids: list[int] = []
        self.logprobs: list[float | None] = []
        self.logprobs_mode: LogprobsMode = "tempered"
        self.columns: dict[str, Column] = {}  # Each is about the first tokens, as many as it has entries.
        self.spans: list[VersionSpan] = []
        self.adapter_load = 0  # As `Adapters.load_of` gave it for the first attempt.
        self.masked: list[MaskedSpan] = []
        self.left_out = 0  # How many tokens were dropped from a placeholder on.
        self.finish: Finish | None = None

        # As the worker reported them.
        self.version: str | None = None
        self.prompt_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.prompt_ids: list[int] | None = None
        self.media_places: Json | None = None
        self.prompt_scores: list[Score] | None = None
        self.experts = b""
        self.experts_top_k = model.experts_top_k
        self.experts_end = 0  # The position up to which `experts` has rows.

        self.raw_replies: list[RawReply] = []  # The last of each attempt.
        self.verbatim: bytes | None = None  # The worker's latest bytes, while they can go to the client as they are.
        self.verbatim_chars = 0  # How much text those have held, if they are increments.
        self.relayed = Sent()  # What the client got straight from the worker.
        self.workers_text: str | None = None  # While one whole reply is all there is.
        self.decoded = ReplyText(self.ids, request.sampling, model.encoder.vocabulary)

    @property
    def text(self) -> str:
        """Before the finish, only as much as cannot be taken back."""
        if self.workers_text is not None:
            return self.workers_text
        if self.finish is None:
            return self.decoded.settled()
        return self.decoded.final(self.finish)

    @property
    def sent_ids(self) -> Raw:
        """The prompt as JSON, before a worker has expanded any media in it."""
        return Raw(b"[%b]" % b"".join(self._sent_ids).removesuffix(b","))

    @property
    def finish_type(self) -> str:
        assert self.finish is not None
        return self.finish.type

    def parsed(self) -> Parsed:
        assert self.parser is not None
        return self.parser.parse(self.text, self.finish_type)

    @property
    def joinable(self) -> bool:
        """Whether every per-token field is whole, so that another attempt's can follow it."""
        if max(self.ids, default=0) >= self.model.embedding_rows:
            return False  # Sent back in a prompt, that id would kill the worker.
        if self.request.sampling_mask and TOP_P not in self.columns:
            return False  # SGLang sends none for a request that it aborts after a retraction.
        return all(len(values) == len(self.ids) for values, required in self.columns.values() if required)

    def whole_column(self, name: str) -> list[Any] | None:
        """None unless it has an entry for every token."""
        column = self.columns.get(name)
        if column is None or len(column.values) != len(self.ids):
            return None
        return column.values

    @property
    def has_all_experts(self) -> bool:
        return bool(self.experts) and self.experts_end == self.prompt_length + len(self.ids) - 1

    @property
    def oldest_version(self) -> str | None:
        """Trainers judge a reply's staleness by one version, so they are told this one."""
        return self.spans[0].version if self.spans else self.version

    @property
    def has_one_version(self) -> bool:
        return len({(span.version, span.through) for span in self.spans}) == 1 and not self.spans[0].through

    def end_as(self, finish: Finish) -> None:
        """Give it a finish that is not the worker's, whose own bytes then no longer tell the whole story."""
        self.finish = finish
        self.verbatim = None
        self.workers_text = None

    def end_at(self, found: FoundStop) -> None:
        self._keep(found.tokens)
        self.end_as(Finish("stop", found.stop))

    def end_before_placeholder(self, start: int) -> None:
        """A token that stands for an image has none behind it when it is sampled. A trainer would crash on that."""
        for at in range(max(start, 0), len(self.ids)):
            if self.ids[at] in self.model.placeholder_ids:
                self.left_out = len(self.ids) - at
                self._keep(at)
                self.decoded.begin_again()
                self.end_as(Finish("length"))
                return

    def _keep(self, tokens: int) -> None:
        del self.ids[tokens:]
        del self.logprobs[tokens:]
        for column in self.columns.values():
            del column.values[tokens:]
        self.spans = [span for span in self.spans if span.start < tokens]
        if self.spans:
            self.spans[-1].end = min(self.spans[-1].end, tokens)

    def _own_end(self) -> FoundStop | Finish | None:
        if not self.ids:
            return None
        sampling = self.request.sampling
        found = self.decoded.first_stop()
        if found:
            return found
        if sampling.stops_at(self.ids[-1], self.model.stop_ids):
            return Finish("stop", self.ids[-1])
        if sampling.budget is not None and len(self.ids) >= sampling.budget:
            return Finish("length")
        return None

    @property
    def is_complete(self) -> bool:
        """An abort outranks every other reason to finish, so an aborted reply may have had one."""
        return self._own_end() is not None

    def end_as_complete(self) -> None:
        end = self._own_end()
        if isinstance(end, Finish):
            self.end_as(end)
        elif end is not None:
            self.end_at(end)

    def replace_experts(self, rows: bytes) -> None:
        self.experts = rows
        self.verbatim = None
