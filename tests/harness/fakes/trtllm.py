"""`trtllm-serve`, written from its `openai_protocol.py`, `postprocess_handlers.py` and `disagg_auth.py`.

It is strict: an unknown field is refused, and the traps that its source shows are all here.
"""

import hashlib
import hmac
import json
from contextlib import aclosing
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import JSONResponse

from tests.harness.fakes.front import HttpFront, constant, event_stream, pairs_in


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Handoff(Strict):
    request_type: Literal["context_only", "generation_only"]
    disagg_request_id: int
    first_gen_tokens: list[int] | None = None
    first_gen_log_probs: list[float] | None = None
    ctx_request_id: int | None = None
    encoded_opaque_state: str | None = None
    ctx_info_endpoint: str | None = None
    field_of_a_later_release: str | None = None


class Adapter(Strict):
    lora_name: str
    lora_int_id: int
    lora_path: str


class Format(Strict):
    type: Literal["json", "regex", "ebnf"]
    json_schema: dict | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None


class StreamOptions(Strict):
    include_usage: bool = True
    continuous_usage_stats: bool = False


class Completion(Strict):
    model: str
    prompt: list[int]
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = None
    top_k: int = Field(0, ge=0)
    min_p: float = 0.0
    frequency_penalty: float | None = 0.0
    presence_penalty: float | None = 0.0
    repetition_penalty: float = 1.0
    prompt_ignore_length: int | None = 0
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    logprobs: int | None = None
    stop: str | list[str] | None = []
    stop_token_ids: list[int] | None = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    detokenize: bool = True
    add_special_tokens: bool = True
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    response_format: Format | None = None
    lora_request: Adapter | None = None
    disaggregated_params: Handoff | None = None


def error(message, status=400):
    return JSONResponse({"object": "error", "message": message, "type": "BadRequestError", "code": status}, status)


def signature(key, payload):
    return "sha256=" + hmac.new(key.encode(), payload, hashlib.sha256).hexdigest()


class FakeTensorRT(HttpFront):
    def __init__(self, worker, key=None):
        super().__init__(worker)
        self._key = key
        signed = {f"POST /{name}": self._signed for name in ("update_weights", "release_memory", "resume_memory")}
        models = constant({"data": [{"id": worker.model.name, "owned_by": "tensorrt_llm"}]})
        self.serve(
            {"GET /health": constant({}), "GET /v1/models": models, "POST /v1/completions": self._complete, **signed}
        )

    async def _signed(self, request, body):
        if request.headers.get("x-trtllm-rl-control-auth") != signature(self._key, await request.body()):
            return error("the signature is wrong", 401)
        return {"status": "success"}

    async def _complete(self, request, body):
        try:
            asked = Completion.model_validate(body)
        except ValidationError as problem:
            return error(str(problem))
        if asked.stream_options and not asked.stream:
            return error("stream_options needs stream")
        self.requests.append(body)
        if self.faults:
            return self.faults.popleft()
        handoff = asked.disaggregated_params
        if handoff and handoff.request_type == "generation_only":
            if handoff != self._handoff(
                handoff, handoff.first_gen_tokens, handoff.first_gen_log_probs, handoff.request_type
            ):
                return error("the handoff is not whole")
            protected = {name: getattr(handoff, name) for name in ("ctx_info_endpoint", "encoded_opaque_state")}
            payload = json.dumps(protected, separators=(",", ":")).encode()
            if self._key and request.headers.get("x-trtllm-disagg-auth") != signature(self._key, payload):
                return error("the handoff is not signed")
        if asked.stream:
            return event_stream(self._events(asked))
        assert handoff and handoff.request_type == "context_only", "any other reply could not be aborted"
        [(pairs, reason, matched)] = [step async for step in self._steps(asked, asked.prompt, 1)]
        choice = self._choice(asked, pairs, "not_finished" if reason == "length" else reason, matched)
        tokens, logprobs = map(list, zip(*pairs, strict=True))
        choice["disaggregated_params"] = self._handoff(handoff, tokens, logprobs, "context_only").model_dump()
        return {"choices": [choice], "usage": {"prompt_tokens": len(asked.prompt)}, "prompt_token_ids": asked.prompt}

    def _handoff(self, given, tokens, logprobs, request_type):
        return Handoff(
            request_type=request_type,
            disagg_request_id=given.disagg_request_id,
            first_gen_tokens=tokens,
            first_gen_log_probs=logprobs,
            ctx_request_id=2**62 + 1,
            encoded_opaque_state="b3BhcXVl/w==",
            ctx_info_endpoint="tcp://context:1",
            field_of_a_later_release="kept",
        )

    async def _steps(self, asked, prompt, budget):
        """It finds a stop string only where the tokens are those that the string has by itself."""
        params = {"max_new_tokens": budget, "stop_token_ids": asked.stop_token_ids, "ignore_eos": asked.ignore_eos}
        output = []
        async with aclosing(self.sampled(prompt, params)) as events:
            async for event in events:
                pairs, reason = pairs_in(event), event["meta_info"]["finish_reason"] or {}
                for count, (token, _) in enumerate(pairs, 1):
                    output.append(token)
                    for stop in asked.stop:
                        if output[-len(self.worker.ids(stop)) :] == self.worker.ids(stop):
                            yield pairs[:count], "stop", stop
                            return
                matched = None if reason.get("matched") == self.worker.eos else reason.get("matched")
                yield pairs, {"abort": "cancelled"}.get(reason.get("type"), reason.get("type")), matched

    async def _events(self, asked):
        prompt, budget, handoff = asked.prompt, asked.max_tokens, asked.disaggregated_params
        if handoff:
            first = list(zip(handoff.first_gen_tokens, handoff.first_gen_log_probs, strict=True))
            yield {"choices": [self._choice(asked, first, None, None)]}
            prompt, budget = prompt + handoff.first_gen_tokens, budget and budget - 1
        async with aclosing(self._steps(asked, prompt, budget)) as steps:
            async for step in steps:
                yield {"choices": [self._choice(asked, *step)], "usage": None}
        if asked.stream_options and asked.stream_options.include_usage:
            yield {"choices": [], "usage": {"prompt_tokens": len(asked.prompt)}}

    def _choice(self, asked, pairs, reason, matched):
        ids = [token for token, _ in pairs]
        if matched is not None and not asked.include_stop_str_in_output:
            ids = ids[:-1]
        logprobs = {"token_logprobs": [logprob for _, logprob in pairs]} if asked.logprobs else None
        return {
            "text": self.worker.text(ids) if asked.detokenize else "",
            "token_ids": None if asked.detokenize else ids,
            "logprobs": logprobs,
            "finish_reason": reason,
            "stop_reason": matched,
        }
