"""What to sample, in one form for all protocols.

A protocol turns a client's request into a `GenerationRequest`. For each attempt, the router hands an engine a
`WorkerRequest`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from slime_router.core.config import OnAbort
from slime_router.core.reply import Relay
from slime_router.core.sampling import Json, Sampling

# `role`, `content` as a string, and perhaps `reasoning_content`, `tool_calls` (arguments decoded) and `tool_call_id`.
# In a message with `images`, a list of URLs, each has its place in the content marked by `IMAGE`.
Message = Json
Tool = Json

IMAGE = "\ufdd0"  # Unicode keeps it for a program's own use.


# As the first row of routed experts that the client wants: past any prompt, so it is sent none.
ONLY_RECORDED = 2**31
MEDIA = ("image_data", "video_data", "audio_data")  # Among a request's `extras`.
FEATURES = "features"  # Also there: media that a client has processed itself, as only vLLM takes them.
SALTS = ("extra_key", "cache_salt")  # Requests share KV only if these are equal.
PROBE_PREFIX = "slime-router-"  # Of the rid of a request that the router makes for itself.
RID_PREFIX = "~"  # Of a rid that the router chooses for a client's request.
RID_LENGTH = 25


def new_rid(prefix: str = RID_PREFIX) -> str:
    return prefix + os.urandom(RID_LENGTH // 2).hex()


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


class Caller(NamedTuple):
    """Who asked."""

    model: str = ""
    agent: str = ""
    key: bytes = b""  # The digest of the session's own key, if that is what let the request in.
    is_restricted: bool = False  # The router has keys, and the request had neither the admin's nor a session's.
    worker: str = ""  # The id of the only one that may answer.

    @property
    def is_agent(self) -> bool:
        """An agent may only generate, and may be running code that the model wrote."""
        return bool(self.key) or self.is_restricted


NOBODY = Caller()
Prompt = TextPrompt | IdsPrompt | ChatPrompt


class GenerationRequest(Struct, frozen=True):
    """One generation, as a client asked for it. What a session or a chat implies makes a new one."""

    prompt: Prompt
    sampling: Sampling
    rid: str
    session: str = ""
    on_abort: OnAbort = "resume"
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
        """The URLs under one of `MEDIA`, in order. None for an item that is neither a URL nor base64."""
        given = self.extras.get(name)
        return _urls_in(msgspec.json.decode(given) if isinstance(given, msgspec.Raw) else given or [])

    @property
    def as_text(self) -> bool:
        return not isinstance(self.prompt, IdsPrompt)

    def without_prompt(self) -> "GenerationRequest":
        """A copy to keep once it is prepared: a generation can take minutes, and thousands run at once."""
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
    on_prefilled: Callable[[], object] = object  # For a pair to call when its prefill worker has answered.
