"""From vLLM's replies and streamed events, which have one shape, to chunks."""

import io
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct

from slime_router.core.errors import Unreachable
from slime_router.core.reply import TOP_LOGPROBS, TOP_P, Alternatives, Chunk, Column, Finish, Score, VersionSpan
from slime_router.core.request import WorkerRequest
from slime_router.core.sampling import Json
from slime_router.engines.openai_style import WorkerUsage, add_usage, finish_of, unfloored
from slime_router.engines.sampling import Count


class Candidate(Struct, gc=False):
    logprob: float | None
    token_id: Count | None = None
    token: str = ""  # Older releases have only this, as `token_id:N`.

    def __post_init__(self) -> None:
        if self.token_id is None:
            self.token_id = int(self.token.removeprefix("token_id:"))


class WithAlternatives(Candidate, gc=False):
    top_logprobs: list[Candidate] = []  # The sampled token comes first, whatever its rank.


C = TypeVar("C", bound=Candidate)


class Logprobs(Struct, Generic[C], gc=False):
    content: list[C] | None = None


class Choice(Struct, Generic[C], gc=False):
    token_ids: list[Count] | None = None
    logprobs: Logprobs[C] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    weight_versions: list[VersionSpan] | None = None
    sampling_mask: list[list[Count]] | None = None
    routed_experts: bytes | None = None  # An `.npy` file.


class Ranked(Struct, gc=False):
    logprob: float | None
    rank: int


class Reply(Struct, Generic[C], gc=False):
    choices: list[Choice[C]] = []
    usage: WorkerUsage | None = None
    kv_transfer_params: Raw = Raw(b"null")
    error: Any = None
    prompt_token_ids: list[Count] | None = None
    mm_placeholders: Json | None = None
    prompt_logprobs: list[dict[int, Ranked] | None] | None = None

    @property
    def finishes(self) -> bool:
        return bool(self.choices) and self.choices[0].finish_reason is not None


ABORTED: Reply[Any] = Reply([Choice(finish_reason="abort", weight_versions=[])])
PLAIN, RANKED = Reply[Candidate], Reply[WithAlternatives]


def reply_kind(request: WorkerRequest) -> type[Reply[Any]]:
    """Every token comes with its alternatives, which are read only if the client wants them."""
    return RANKED if request.generation.top_logprobs else PLAIN


def chunk_of(replies: list[Reply[Any]], request: WorkerRequest) -> Chunk:
    choices = [choice for reply in replies for choice in reply.choices]
    ids = [token for choice in choices for token in choice.token_ids or ()]
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content or ()]
    chunk = Chunk(ids=ids, logprobs=[], stops_checked=False)
    if [entry.token_id for entry in entries] != ids:
        chunk.misaligned = True
    else:
        chunk.logprobs = unfloored([entry.logprob for entry in entries])
        if ids and request.generation.top_logprobs:
            likeliest = [_likeliest(entry, request.generation.top_logprobs) for entry in entries]
            chunk.columns[TOP_LOGPROBS] = Column(likeliest)
    masks = [mask for choice in choices for mask in choice.sampling_mask or ()]
    if ids and len(masks) == len(ids):
        chunk.columns[TOP_P] = Column(masks)
    if choices and choices[-1].finish_reason:
        last = choices[-1]
        if last.routed_experts and request.experts_start is not None:
            chunk.experts, chunk.experts_top_k = _as_int32(last.routed_experts)
        chunk.finish = finish_of(choices[-1].finish_reason, last.stop_reason, aborts=("abort",))
        chunk.spans = last.weight_versions
        if chunk.spans:
            chunk.version = chunk.spans[-1].version
    elif replies and replies[-1].usage:  # Older releases end an aborted stream with its usage, and no finish.
        chunk.finish = Finish("abort")
    if replies:
        add_usage(chunk, replies[-1].usage)
        chunk.prompt_ids, chunk.media_places = replies[0].prompt_token_ids, replies[0].mm_placeholders
        if replies[0].prompt_logprobs:
            prompt = chunk.prompt_ids or msgspec.json.decode(b"[%b]" % b"".join(request.ids).removesuffix(b","))
            chunk.prompt_scores = list(map(_score, prompt[1:], replies[0].prompt_logprobs[1:]))
    return chunk


def _score(token: int, candidates: dict[int, Ranked] | None) -> Score:
    """The prompt's own token is among the candidates, whatever its rank."""
    if not candidates or token not in candidates:
        raise Unreachable("its prompt_logprobs leave out a token of the prompt")
    ranked = sorted(candidates, key=lambda one: candidates[one].rank)
    own, *others = unfloored([candidates[one].logprob for one in (token, *ranked)])
    return Score(own, list(zip(others, ranked, strict=True)), candidates[token].rank)


def _as_int32(npy: bytes) -> tuple[bytes, int]:
    """With the size of their last axis."""
    try:
        experts = np.load(io.BytesIO(npy))
        return experts.astype("<i4").tobytes(), experts.shape[-1]
    except (ValueError, EOFError) as error:
        raise Unreachable(f"its routed experts are garbled: {error}") from None


def _likeliest(entry: WithAlternatives, count: int) -> Alternatives:
    distinct = {candidate.token_id or 0: candidate.logprob for candidate in entry.top_logprobs}
    ranked = sorted(distinct, key=lambda token: -(distinct[token] or 0))[:count]
    return list(zip(unfloored([distinct[token] for token in ranked]), ranked, strict=True))
