"""What a worker has sampled, in one form for all engines.

An engine answers each attempt with `Chunk`s. A chunk may carry the worker's own bytes, for a client that speaks the
same dialect.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from slime_router.core.sampling import Json

Alternatives = list[tuple[float | None, int | None]]  # The likeliest tokens at one position: logprob and id.
# JSON has no minus infinity, so the lowest float32 stands for it.
MINUS_INFINITY = -3.4028234663852886e38

# The columns that every engine has in one form. Any other has the name that its engine gave it.
TOP_LOGPROBS = "top logprobs"  # `Alternatives`.
TOP_P = "top-p sets"  # The tokens that top-p left to choose from.
TOP_P_LOGPROBS = "logprobs within the top-p sets"  # If that is not what a chunk's `logprobs` are.


@dataclass
class Parsed:
    """A reply to a chat."""

    reasoning: str = ""
    content: str = ""
    calls: list[Json] = field(default_factory=list)  # Each a `name` and its decoded `arguments`.
    malformed: bool = False  # It has a call, or an argument, that could not be read.


@dataclass(slots=True)
class Relay:
    """Lets an engine that speaks the client's dialect pass events on as they arrive, and give their chunks later."""

    write: Callable[[bytes], bool]  # False if the client cannot take them just now.
    # Set by the engine, for an attempt that breaks off: the chunks of the events that have had none yet.
    catch_up: Callable[[], list["Chunk"]] = list


class Finish(Struct, frozen=True, gc=False):
    type: str  # `stop`, `length` or `abort`.
    matched: str | int | None = None  # The stop string or stop token.
    numerical_failure: bool = False  # The model gave NaN, so none of the tokens can be trusted.
    keeps_state: bool = False  # The worker holds on to something under this rid, which must not be used again.


class VersionSpan(Struct, gc=False, omit_defaults=True):
    """The tokens `start:end` came from `version`, or from one between that and `through`."""

    version: str
    start: int
    end: int
    through: str = ""
    kv_version: str = ""  # Other weights, whose KV it may have read.


class Score(NamedTuple):
    """The logprob of one token of a prompt, at temperature 1."""

    logprob: float | None
    likeliest: Alternatives
    rank: int | None = None


class Column(NamedTuple):
    """A field that has an entry for each token."""

    values: list[Any]
    required: bool = True  # It is known to be per token, so a reply is not whole without all of it.


class RawReply(Struct):
    """A reply or an event in the worker's own words."""

    dialect: str
    body: bytes
    forwardable: bool  # It can stand as the client's reply or event.
    incremental: bool = False  # Its stream's events hold only what is new.


class Chunk(Struct, kw_only=True):
    """What one attempt has sampled since its last chunk. A reply that is not streamed is a single chunk.

    Each per-token list is about the attempt's last tokens, as many as it has entries. That is usually `ids`, but a
    worker may report something for all tokens only at the end.
    """

    ids: list[int]
    logprobs: list[float | None]
    misaligned: bool = False  # The worker's logprobs were for other tokens than `ids`, and are left out.
    columns: dict[str, Column] = {}  # Its other per-token fields.
    text: str | None = None  # The worker's text for just these tokens, if it gives one.
    version: str | None = None  # The worker's weight version when it sent this.
    began_under: str | None = None  # Its version when it began to sample, if the engine knows better than the fleet.
    spans: list[VersionSpan] | None = None  # Over all of the attempt's tokens, from a worker that keeps track.
    finish: Finish | None = None
    stops_checked: bool = True  # False if the worker may have sampled on past a stop string.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_ids: list[int] | None = None  # With media: the prompt as the worker's processor made it.
    media_places: Json | None = None  # Where the media are among those, as vLLM's `mm_placeholders`.
    prompt_scores: list[Score] | None = None  # For the prompt's last tokens: at least those after `scores_after`.
    experts: bytes = b""
    experts_top_k: int | None = None  # If the worker says their shape.
    raw_reply: RawReply | None = None
    was_relayed: bool = False  # The client has had its events already, through a `Relay`.
