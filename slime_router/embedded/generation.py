"""One generation inside the worker, and its replies in SGLang's shape."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from slime_router.core.sampling import Json
from slime_router.models.model import Model


class SamplingParams(Struct, forbid_unknown_fields=True):
    max_new_tokens: int | None = 128
    min_new_tokens: int = 0
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    sampling_seed: int | None = None  # Ignored, as by SGLang on its default flags.
    stream_interval: int | None = None
    custom_params: Json | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Json | None = None
    stop_regex: Any = None
    json_schema: Any = None
    regex: Any = None
    ebnf: Any = None
    structural_tag: Any = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class Sample(NamedTuple):
    token: int
    logprob: float
    top: tuple[tuple[float, int], ...] = ()


@dataclass(eq=False)
class RunningRequest:
    rid: str
    prompt: list[int]
    sampling: SamplingParams
    body: Json
    model: Model
    budget: int
    output: list[int] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    spans: list[Json] = field(default_factory=list)
    input_logprobs: list[list[Any]] = field(default_factory=list)
    finish: Json | None = None
    abort: bool = False
    queued: bool = True
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    began: float = field(default_factory=time.monotonic)
    _sent: tuple[int, int] = (0, 0)

    def end(self, finish: Json) -> None:
        self.finish = finish
        self.changed.set()

    def add(self, sample: Sample, version: str) -> None:
        self.output.append(sample.token)
        self.samples.append(sample)
        if not self.spans or self.spans[-1]["version"] != version:
            self.spans.append({"version": version, "start": len(self.output) - 1})
        self.spans[-1]["end"] = len(self.output)
        self.finish = self._reason_to_finish(sample.token)
        if self.finish or self.body.get("stream"):
            self.changed.set()

    def _reason_to_finish(self, token: int) -> Json | None:
        sampling = self.sampling
        if self.abort:
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        for stop in sampling.stops:
            if stop in self.model.encoder.vocabulary.decode(self.output[-len(stop.encode()) - 1 :]):
                return {"type": "stop", "matched": stop}
        stops = token in self.model.stop_ids or token in (sampling.stop_token_ids or ())
        if stops and not sampling.ignore_eos and len(self.output) > sampling.min_new_tokens:
            return {"type": "stop", "matched": token}
        if len(self.output) >= self.budget:
            return {"type": "length", "length": self.budget}
        return None

    def _text(self) -> str:
        sampling, vocabulary, matched = self.sampling, self.model.encoder.vocabulary, (self.finish or {}).get("matched")
        ids = self.output[:-1] if isinstance(matched, int) and not sampling.no_stop_trim else self.output
        # As SGLang does, decode after the prompt's end, and so omit a character that began there.
        before = vocabulary.decode(self.prompt[-5:], sampling.skip_special_tokens)
        text = vocabulary.decode(self.prompt[-5:] + ids, sampling.skip_special_tokens)[len(before) :]
        if isinstance(matched, str) and matched in text:
            return text[: text.index(matched) + len(matched) * sampling.no_stop_trim]
        if self.finish:
            return text
        return text.rstrip("\ufffd")

    @property
    def may_stream(self) -> bool:
        """Not while the text ends in what may become a stop string."""
        text = self._text() if self.sampling.stops and not self.finish else ""
        return not any(text.endswith(stop[:size]) for stop in self.sampling.stops for size in range(1, len(stop)))

    def _entry(self, logprob: float, token: int) -> list[Any]:
        wanted = self.body.get("return_text_in_logprobs")
        return [logprob, token, self.model.encoder.vocabulary.decode([token]) if wanted else None]

    def reply(self, version: str, incremental: bool = False) -> Json:
        text, count = self._text(), len(self.output)
        first, chars = self._sent if incremental else (0, 0)
        self._sent = count, len(text)
        meta: Json = {"id": self.rid, "finish_reason": self.finish, "completion_tokens": count}
        meta["weight_version"] = self.spans[-1]["version"] if self.spans else version
        if self.body.get("return_logprob"):
            meta["input_token_logprobs"] = self.input_logprobs
            meta["output_token_logprobs"] = [
                self._entry(sample.logprob, sample.token) for sample in self.samples[first:]
            ]
            meta["output_token_logprobs_length"] = count
            if self.body.get("top_logprobs_num"):
                meta["input_top_logprobs"] = []
                meta["output_top_logprobs"] = [
                    [self._entry(*top) for top in sample.top] for sample in self.samples[first:]
                ]
        if not self.queued:
            meta |= {"prompt_tokens": len(self.prompt), "num_retractions": 0, "reasoning_tokens": 0, "cached_tokens": 0}
            meta |= {"cached_tokens_details": None, "dp_rank": None}
        if self.finish:
            meta["weight_versions"] = self.spans or [{"version": version, "start": 0, "end": 0}]
            meta |= {"e2e_latency": time.monotonic() - self.began, "response_sent_to_client_ts": time.time()}
        reply: Json = {"text": text[chars:], "output_ids": self.output[first:], "meta_info": meta}
        if self.body.get("return_prompt_token_ids"):
            reply["prompt_token_ids"] = self.prompt
        return reply
