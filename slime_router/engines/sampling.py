"""A request in full, for an engine that does not speak SGLang's words.

Every sampling parameter has a value, with SGLang's default, so that no engine's own default creeps in. What an engine
cannot honour is refused by name.
"""

from collections.abc import Collection
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from slime_router.core.errors import BadParameter, Unsupported
from slime_router.core.request import WorkerRequest
from slime_router.core.sampling import DEFAULT_BUDGET, GRAMMARS, GREEDY_BELOW
from slime_router.web.json_body import convert

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]

# Fields of `/generate` that change nothing which is sampled, or that the router honours itself.
HARMLESS = ("log_metrics", "return_text_in_logprobs", "no_logs", "modalities", "routed_experts_start_len")
EMPTY = (b"false", b"[]", b"{}", b'""')


class FullSampling(Struct, kw_only=True):
    max_new_tokens: Count | None = DEFAULT_BUDGET
    min_new_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = -1
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.0
    logit_bias: dict[str, float] | None = None
    sampling_seed: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    stop: list[str] = []
    stop_token_ids: list[Count] = []
    ignore_eos: bool = False
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    stream_interval: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    # The router decodes the text, so these three are its own business.
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False

    @property
    def has_penalty(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty) or self.repetition_penalty != 1


def full_sampling(
    request: WorkerRequest, engine: str, lacks: Collection[str], extras: Collection[str] = (), *, scores: bool = False
) -> FullSampling:
    """Raises for what `engine` `lacks`, and for any field that only SGLang has, other than those among `extras`."""
    if not scores:
        lacks = (*lacks, "prompt_logprobs")
    given = {name: value for name, value in request.sampling.values.items() if _is_given(value)}
    unknown = [name for name in given if name not in FullSampling.__struct_fields__]
    wanted = [*given, *_named_fields(request)]
    refused = [*unknown, *(name for name in wanted if name in lacks), *_sglangs_own(request, extras)]
    if refused:
        raise Unsupported(refused[0], f"cannot be honoured by a {engine} worker")
    values = given | {"max_new_tokens": request.sampling.budget, "stop": request.sampling.stops}
    sampling = convert(values, FullSampling, "sampling_params")
    _check(sampling, request.vocab_size)
    if sampling.temperature < GREEDY_BELOW:
        sampling.temperature = 0.0
    if request.stream and sampling.stream_interval is None:
        sampling.stream_interval = request.stream_interval
    if sampling.top_k == 0:
        sampling.top_k = -1
    if sampling.ignore_eos:
        sampling.stop_token_ids = []  # As in SGLang, it turns these off too.
    return sampling


def _is_given(value: Any) -> bool:
    return value is not None and value not in ("", [], {})


def _named_fields(request: WorkerRequest) -> list[str]:
    generation = request.generation
    fields = {
        "lora_path": generation.adapter,
        "top_logprobs_num": generation.top_logprobs,
        "prompt_logprobs": generation.prompt_logprobs is not None,
        "return_sampling_mask": generation.sampling_mask,
        "return_routed_experts": request.experts_start is not None,
    }
    return [name for name, value in fields.items() if value]


def _sglangs_own(request: WorkerRequest, taken: Collection[str]) -> list[str]:
    names = []
    for name, value in request.generation.extras.items():
        spelled = msgspec.json.encode(value)
        scores_no_prompt = name == "logprob_start_len" and spelled == b"-1"
        if name not in HARMLESS and name not in taken and spelled not in EMPTY and not scores_no_prompt:
            names.append(name)
    return names


def _check(sampling: FullSampling, vocab_size: int) -> None:
    """Not every engine checks these, and some die of them."""
    budget = sampling.max_new_tokens
    if budget == 0:
        raise Unsupported("max_new_tokens", "must be at least 1: only SGLang over HTTP scores a prompt")
    if budget is not None and sampling.min_new_tokens > budget:
        raise BadParameter("min_new_tokens", "must not be more than max_new_tokens")
    grammars = [name for name in GRAMMARS if getattr(sampling, name)]
    if len(grammars) > 1:
        raise BadParameter(grammars[1], f"cannot be used together with {grammars[0]}")
    if max(sampling.stop_token_ids, default=0) >= vocab_size:
        raise BadParameter("stop_token_ids", f"must be ids of the vocabulary, 0 to {vocab_size - 1}")
    for key in sampling.logit_bias or ():
        if not (key.isascii() and key.isdecimal() and len(key) < 10 and int(key) < vocab_size):
            raise BadParameter("logit_bias", f"must have ids of the vocabulary as its keys, 0 to {vocab_size - 1}")
