"""The types that cross every border: what to sample, and a chunk of what was sampled.

A protocol turns a client's request into a `GenerationRequest`. For each attempt the router hands an engine a
`WorkerRequest`, and gets `Chunk`s back. Sampling parameters have SGLang's names throughout, and a chunk
may carry the worker's own bytes for a client that speaks the same dialect.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

Json = dict[str, Any]
# `role`, `content` as a string, and perhaps `reasoning_content`, `tool_calls` (arguments decoded) and `tool_call_id`.
# In a message with `images`, a list of URLs, each has its place in the content marked by `IMAGE`.
Message = Json
Tool = Json
AbortMode = Literal["auto", "resume", "update", "restart", "return"]
# What a logprob is of. `raw`: the model's own distribution. `tempered`: that after temperature, penalties and biases.
# `processed`: that after top-k, top-p and min-p as well.
LogprobsMode = Literal["raw", "tempered", "processed"]
Alternatives = list[tuple[float | None, int | None]]  # The likeliest tokens at one position: logprob and id.
Count = Annotated[int, Meta(ge=0)]

IMAGE = "\ufdd0"  # Unicode keeps it for a program's own use.
DEFAULT_BUDGET = 128
GREEDY_BELOW = 1e-6
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
# With any of these, prompt + partial output is not sampled as the uninterrupted call would have been.
STATEFUL = (*GRAMMARS, "stop_regex", "frequency_penalty", "presence_penalty", "beam_width", "watermark")
BIASES = ("frequency_penalty", "presence_penalty", "logit_bias", "min_new_tokens")
TRUNCATIONS = {"top_k": (None, -1, 0), "top_p": (None, 1), "min_p": (None, 0)}  # Each with the values that turn it off.
# JSON has no minus infinity, so the lowest float32 stands for it.
MINUS_INFINITY = -3.4028234663852886e38

# The columns that every engine has in one form. Any other has the name that its engine gave it.
TOP_LOGPROBS = "top logprobs"  # `Alternatives`.
TOP_P = "top-p sets"  # The tokens that top-p left to choose from.
TOP_P_LOGPROBS = "logprobs within the top-p sets"  # If that is not what a chunk's `logprobs` are.

# As the first row of routed experts that the client wants: past any prompt, so it is sent none.
ONLY_RECORDED = 2**31
MEDIA = ("image_data", "video_data", "audio_data")  # Among a request's `extras`.
FEATURES = "features"  # Also there: media that a client has processed itself, as only vLLM takes them.
SALTS = ("extra_key", "cache_salt")  # Requests share KV only if these are equal.
PROBE_PREFIX = "slime-router-"  # Of the rid of a request that the router makes for itself.
RID_PREFIX = "~"  # Of a rid that the router chooses for a client's request.
RID_LENGTH = 25

Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


def new_rid(prefix: str = RID_PREFIX) -> str:
    return prefix + os.urandom(RID_LENGTH // 2).hex()


class SamplingSchema(Struct):
    """The types of the sampling parameters that the router acts on. An engine judges the others."""

    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: list[int] | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None


@dataclass(slots=True, frozen=True)
class Sampling:
    """Sampling parameters, under the names that a row's `sampling_params` has. Only those given are in `values`."""

    values: Json = field(default_factory=dict)

    @property
    def budget(self) -> int | None:
        """The most tokens to sample. None is as many as the context holds."""
        budget: int | None = self.values.get("max_new_tokens", DEFAULT_BUDGET)
        return budget

    @property
    def stops(self) -> list[str]:
        stop = self.values.get("stop") or []
        if isinstance(stop, str):
            return [stop]
        return [text for text in stop if text]

    @property
    def hides_specials(self) -> bool:
        return self.values.get("skip_special_tokens") is not False

    @property
    def trims_stop(self) -> bool:
        return not self.values.get("no_stop_trim")

    @property
    def has_grammar(self) -> bool:
        return any(self.values.get(name) for name in GRAMMARS)

    @property
    def is_stateful(self) -> bool:
        if self.values.get("repetition_penalty") not in (None, 1):
            return True
        return any(self.values.get(name) for name in STATEFUL)

    @property
    def temperature(self) -> float:
        """As it bears on logprobs, for which greedy sampling counts as 1."""
        temperature = self.values.get("temperature")
        if temperature is None or temperature < GREEDY_BELOW:
            return 1.0
        return float(temperature)

    def temperature_in(self, mode: LogprobsMode | None) -> float:
        """The one that logprobs of this mode are at."""
        return 1.0 if mode == "raw" else self.temperature

    @property
    def constraints(self) -> tuple[str, ...]:
        """As a turn's flags. Under each, the tokens were not drawn from a distribution that a trainer can compute."""
        temperature, flags = self.values.get("temperature"), []
        if self.has_grammar:
            flags.append("grammar")
        if (temperature is not None and temperature < GREEDY_BELOW) or self.values.get("top_k") == 1:
            flags.append("greedy")
        return tuple(flags)

    @property
    def bias(self) -> str | None:
        """The name of a parameter that shifts logits, which raw logprobs leave out."""
        if self.values.get("repetition_penalty") not in (None, 1):
            return "repetition_penalty"
        return next((name for name in BIASES if self.values.get(name)), None)

    @property
    def truncation(self) -> str | None:
        """The name of a parameter that cuts off unlikely tokens, which only processed logprobs take in."""
        return next((name for name, offs in TRUNCATIONS.items() if self.values.get(name) not in offs), None)

    @property
    def same_in_every_mode(self) -> bool:
        return not self.reshapes_logits and not self.truncation

    @property
    def reshapes_logits(self) -> bool:
        """Then raw logprobs are not those of the distribution that is sampled."""
        return self.temperature != 1 or bool(self.bias)

    def for_sibling(self, number: int) -> "Sampling":
        """Choices, and members of a group, that were given one seed would all be the same reply."""
        seed = self.values.get("sampling_seed")
        if seed is None or not number:
            return self
        digest = hashlib.sha256(f"{seed} {number}".encode()).digest()
        return Sampling(self.values | {"sampling_seed": int.from_bytes(digest[:4]) // 2})

    def stops_at(self, token: int, end_tokens: frozenset[int]) -> bool:
        if self.values.get("ignore_eos"):
            return False
        return token in end_tokens or token in (self.values.get("stop_token_ids") or ())

    def with_defaults(self, defaults: Json) -> "Sampling":
        return Sampling(self.values | {name: one for name, one in defaults.items() if self.values.get(name) is None})

    def forced(self, values: Json) -> "Sampling":
        """Under a session's parameters. Its `max_new_tokens` is a cap, and its `stop` is added to the request's."""
        merged = self.values | values
        budgets = [one for one in (self.values.get("max_new_tokens"), values.get("max_new_tokens")) if one is not None]
        if budgets:
            merged["max_new_tokens"] = min(budgets)
        if self.stops and "stop" in values:
            merged["stop"] = list(dict.fromkeys([*self.stops, *Sampling(values).stops]))
        return Sampling(merged)

    def within(self, room: int) -> "Sampling":
        if self.budget is None or self.budget <= room:
            return self
        values = self.values | {"max_new_tokens": room}
        if values.get("min_new_tokens"):
            values["min_new_tokens"] = min(values["min_new_tokens"], room)
        return Sampling(values)

    def after(self, sampled: int) -> "Sampling":
        """What is left to do once some tokens have been sampled."""
        values = dict(self.values)
        if self.budget is not None:
            values["max_new_tokens"] = self.budget - sampled
        if values.get("min_new_tokens"):
            values["min_new_tokens"] = max(values["min_new_tokens"] - sampled, 0)
        return Sampling(values)


class TextPrompt(NamedTuple):
    text: str


class IdsPrompt(NamedTuple):
    spelled: bytes  # As `spell_ids` writes them, not yet validated.


@dataclass(slots=True, frozen=True)
class ChatPrompt:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_arguments: Json = field(default_factory=dict)
    prefill: str = ""  # The start of the reply, written by the client.
    forced_call: bool = False  # A grammar makes the reply a JSON list of calls.
    one_call: bool = False
    no_call: bool = False  # The whole reply is content.


@dataclass
class Parsed:
    """A reply to a chat."""

    reasoning: str = ""
    content: str = ""
    calls: list[Json] = field(default_factory=list)  # Each a `name` and its decoded `arguments`.
    malformed: bool = False  # It has a call, or an argument, that could not be read.


class Caller(NamedTuple):
    """Who asked."""

    model: str = ""
    agent: str = ""
    key: bytes = b""  # The digest of the session's own key, if that is what let the request in.
    is_restricted: bool = False  # The router has keys, and the request had neither the admin's nor a session's.

    @property
    def is_agent(self) -> bool:
        """It may only generate, and may be running code that the model wrote."""
        return bool(self.key) or self.is_restricted


NOBODY = Caller()
Prompt = TextPrompt | IdsPrompt | ChatPrompt


class GenerationRequest(Struct, frozen=True):
    """One generation, as a client asked for it. What a session or a chat implies makes a new one."""

    prompt: Prompt
    sampling: Sampling
    rid: str
    session: str = ""
    on_abort: AbortMode = "resume"
    takes_aborts: bool = True  # Its client can tell a partial reply from a whole one.
    stream: bool = False
    adapter: str = ""
    media: tuple[str, ...] = ()  # Digests. The media themselves are among `extras`.
    wants_logprobs: bool = False  # The client reads them from the reply.
    top_logprobs: int = 0
    prompt_logprobs: int | None = None  # Score the prompt too, with this many alternatives at each position.
    scores_after: int = 0  # The position up to which it need not be scored, so that a worker can use its cache.
    is_scoring: bool = False  # It is asked only for that, and is no turn of a rollout.
    sampling_mask: bool = False  # Record the tokens that top-k and top-p left to choose from.
    experts_start: int | None = None  # The first row of routed experts that the client wants, if it wants any.
    routing_key: bytes = b""
    dialect: str = ""  # A worker that speaks this one may answer the client in its own bytes.
    extras: Json = {}  # Fields of `/generate` with no name here, which engines take or refuse.
    picks_rank: bool = False  # One of `extras` chooses the data-parallel rank.
    joinable: bool = True  # False if `extras` ask for output that cannot be joined across attempts.
    fits_context: bool = False  # A budget that would pass the context is lowered, and not refused.
    is_retry: bool = False  # The client may have lost a reply to this same request.
    max_length: int | None = None  # Of the prompt and the reply together, as its session bounds them.
    caller: Caller = NOBODY
    flags: tuple[str, ...] = ()  # For its turn.
    reasons_first: bool = False  # The prompt opens the reasoning, so a grammar applies only once that is closed.

    @property
    def own_salt(self) -> bytes:
        """Empty unless the client chose which requests may share KV with this one."""
        given = [self.extras[name] for name in SALTS if name in self.extras]
        return msgspec.json.encode(given) if given else b""

    def media_urls(self, name: str) -> list[str | None]:
        """Those under one of `MEDIA`, in order. None for an item that is neither a URL nor base64."""
        given = self.extras.get(name)
        return _urls_in(msgspec.json.decode(given) if isinstance(given, msgspec.Raw) else given or [])

    @property
    def as_text(self) -> bool:
        return not isinstance(self.prompt, IdsPrompt)

    def without_prompt(self) -> "GenerationRequest":
        """For once it is prepared: a generation can take minutes, and thousands run at once."""
        return replace(self, prompt=TextPrompt("") if self.as_text else IdsPrompt(b""))

    @property
    def prompt_size(self) -> int:
        """Roughly, in bytes."""
        match self.prompt:
            case TextPrompt(text):
                return len(text)
            case IdsPrompt(spelled):
                return len(spelled)
            case ChatPrompt(messages):
                return sum(len(message["content"]) for message in messages)

    @property
    def resumable(self) -> bool:
        """Whether prompt + partial output would go on as the uninterrupted call."""
        if self.media:
            return False  # The worker tokenizes such a prompt again, partial output included.
        if self.stream and self.experts_start is not None and self.sampling.stops:
            return False  # A stream that we end at a stop string never gets the event that carries the experts.
        return self.joinable and not self.sampling.is_stateful

    @property
    def might_restart(self) -> bool:
        if self.on_abort == "return":
            return False
        return self.on_abort == "restart" or not self.resumable or self.sampling_mask  # An abort can lose its masks.


def _urls_in(item: Any) -> list[str | None]:
    match item:
        case list():
            return [url for one in item for url in _urls_in(one)]
        case str(url) | {"url": str(url)}:
            is_base64 = ":" not in url[:16] and "." not in url
            return [f"data:application/octet-stream;base64,{url}" if is_base64 else url]
    return [None]


@dataclass(slots=True)
class Relay:
    """Lets an engine that speaks the client's dialect pass events on as they arrive, and give their chunks later."""

    write: Callable[[bytes], bool]  # False if the client cannot take them just now.
    # Set by the engine, for an attempt that breaks off: the chunks of the events that have had none yet.
    catch_up: Callable[[], list["Chunk"]] = list


class WorkerRequest(Struct, frozen=True):
    """One attempt at a generation, as an engine gets it."""

    generation: GenerationRequest
    rid: str
    ids: list[bytes]  # Pieces that join to what `spell_ids` writes.
    text: str | None  # To be sent instead, when the worker's media processor must be the first to read it.
    length: int  # Of the prompt, in tokens.
    vocab_size: int
    sampling: Sampling
    stream: bool
    resumed: bool  # The prompt ends in an earlier attempt's output.
    rank: int | None  # Of the worker that reads the prompt.
    experts_start: int | None
    stream_interval: int = 1  # Unless `sampling` has its own.
    salt: str = ""  # The router's, which keeps the KV of other weights away from it.
    relay: Relay | None = None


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
    """Of one token of a prompt, at temperature 1."""

    logprob: float | None
    likeliest: Alternatives
    rank: int | None = None


class Column(NamedTuple):
    """A field that has an entry for each token."""

    values: list[Any]
    required: bool = True  # It is known to be per token, so a reply is not whole without all of it.


class Original(Struct):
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
    original: Original | None = None
    was_relayed: bool = False  # The client has had its events already, through a `Relay`.
