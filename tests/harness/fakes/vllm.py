"""vLLM's token route: it ignores unknown fields, refuses requests while paused, and aborts by whole id."""

import asyncio
import base64
import io
import uuid
from contextlib import aclosing

import numpy as np
from starlette.responses import JSONResponse, PlainTextResponse, Response

from slime_router.core.request import PROBE_PREFIX
from tests.harness.fakes.front import HttpFront, constant, event_stream, pairs_in
from tests.harness.serving import until
from tests.harness.worker import EXPERT_LAYERS, EXPERT_TOP_K, experts_for

ID_PREFIX = "generate-tokens-"
TRANSFER = ("init_weight_transfer_engine", "start_weight_update", "update_weights")
PAUSED = {"error": {"message": "Generation is paused. Please retry after it resumes.", "code": 503}}
METRICS = """vllm:num_requests_running{engine="0"} 3.0
vllm:num_requests_waiting{engine="0"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:cache_config_info{block_size="32",kv_cache_size_tokens="8192"} 1.0
"""


def error(message, status=400):
    return JSONResponse({"error": {"message": message, "code": status}}, status)


class FakeVLLM(HttpFront):
    def __init__(
        self,
        worker,
        mode="raw_logprobs",
        dev_mode=True,
        tokens_only=False,
        scale_out=True,
        replays=False,
        parallel=(),
        world_size=1,
        old=False,
    ):
        """With `replays` it returns sampling masks and routed experts. An `old` one is like 0.24."""
        self._old = old
        self._replays, self.adapters = replays, {}
        self.ranks = []  # That each of its `requests` asked for.
        super().__init__(worker)
        self._mode, self._tokens_only, self._scale_out = mode, tokens_only, scale_out
        self.refuses, self._running = False, {}
        self.core_is_free = asyncio.Event()
        self.core_is_free.set()
        self._card = {"id": worker.model.name, "root": worker.model.name, "owned_by": "vllm", "max_model_len": 2048}
        settings = {
            "model_config": {"logprobs_mode": mode, "return_sampling_mask": replays},
            "aux_output_config": {"enable_return_routed_experts": replays},
            "scheduler_config": {"max_num_seqs": 256},
            "parallel_config": dict(parallel),
        }
        routes = {
            "GET /health": constant({}),
            "GET /v1/models": self._models,
            "GET /metrics": constant(PlainTextResponse(METRICS)),
            "POST /tokenize": self._tokenize,
            "POST /inference/v1/generate": self._generate,
            "POST /inference/v1/abort_requests": self._abort,
            "POST /v1/load_lora_adapter": self._load_adapter,
            "POST /v1/unload_lora_adapter": self._unload_adapter,
        }
        if dev_mode:
            routes |= {
                "GET /server_info": constant({"vllm_config": settings}),
                "GET /is_paused": self._is_paused,
                "GET /weight_info": self._weight_info,
                "POST /pause": self._pause,
                "POST /resume": self._resume,
                "POST /abort_requests": self._abort_all,
                "POST /update_weight_version": self._set_version,
                "POST /reset_prefix_cache": self._flush,
                "GET /get_world_size": constant({"world_size": world_size}),
                "POST /finish_weight_update": self._finish_transfer,
                **{f"POST /{name}": constant({}) for name in ("collective_rpc", "sleep", "wake_up", *TRANSFER)},
                "POST /reset_encoder_cache": constant({}),
            }
        if old:
            for route in ("POST /inference/v1/abort_requests", "POST /abort_requests", "GET /weight_info"):
                routes.pop(route, None)
            routes.pop("POST /update_weight_version", None)
        self.serve(routes | {"GET /version": constant({"version": "0.24.0" if old else "0.33.0"})})

    async def _models(self, request, body):
        adapters = [{"id": name, "root": path, "parent": self._card["id"]} for name, path in self.adapters.items()]
        return {"data": [self._card, *adapters]}

    async def _unload_adapter(self, request, body):
        del self.adapters[body["lora_name"]]
        return Response()

    async def _load_adapter(self, request, body):
        self.adapters[body["lora_name"]] = body["lora_path"]
        return PlainTextResponse("Success")

    async def _tokenize(self, request, body):
        return (await self.worker.http.post("/tokenize", body)).ok

    async def _is_paused(self, request, body):
        await self.core_is_free.wait()
        return {"is_paused": self.refuses or self.worker.scheduler.paused}

    async def _weight_info(self, request, body):
        return {"weight_version": self.worker.scheduler.version}

    async def _set_version(self, request, body):
        if not isinstance(body["new_version"], str):
            return error("new_version must be a string")
        self.worker.set_version(body["new_version"])
        return {"success": True}

    async def _finish_transfer(self, request, body):
        self.worker.set_version(body.get("weight_version") or self.worker.scheduler.version)
        return {}

    async def _flush(self, request, body):
        return {"success": not self._running or "reset_running_requests" in request.query_params}

    async def _pause(self, request, body):
        mode = request.query_params.get("mode", "abort")  # In the body, it is ignored.
        self.refuses = mode != "keep"
        if mode == "wait":
            await until(lambda: not self._running)
        await self.worker.scheduler.pause("abort" if mode == "abort" else "in_place")
        return {"status": "paused"}

    async def _resume(self, request, body):
        self.refuses = False
        self.worker.scheduler.carry_on()
        return {"status": "resumed"}

    async def _abort(self, request, body):
        for rid, name in self._running.items():
            if name in body["request_ids"]:
                self.worker.scheduler.abort(rid)
        return Response()

    async def _abort_all(self, request, body):
        self.worker.scheduler.abort()
        return {}

    async def _generate(self, request, body):
        params = body["sampling_params"]
        if not self._scale_out:
            return error("this route is off", 403)
        if self._tokens_only and params.get("stop"):
            return error("stop strings are not supported on a --tokens-only server")
        if max(body["token_ids"]) >= self.model.vocab_size:
            return error("Token id is out of vocabulary")
        if body["request_id"].startswith(PROBE_PREFIX):  # The router's test token.
            logprob = {"raw_logprobs": -1.5, "processed_logprobs": 0.0}.get(self._mode, 12.5)
            return {"choices": [{"logprobs": {"content": [{"token_id": 5, "logprob": logprob}]}}]}
        if self.refuses:
            return event_stream(self._only(PAUSED)) if body.get("stream") else JSONResponse(PAUSED, 503)
        self.requests.append(body)
        self.ranks.append(request.headers.get("X-data-parallel-rank"))
        if body.get("content_parts"):
            body = body | {"token_ids": self.worker.prompt_ids_with_images(body["token_ids"])}
        if self.faults:
            return self.faults.popleft()
        if body.get("stream"):
            return event_stream(self._events(body))
        whole = asyncio.ensure_future(self._whole(body))
        left = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([whole, left], return_when=asyncio.FIRST_COMPLETED)
            return whole.result() if whole.done() else Response()
        finally:
            whole.cancel()
            left.cancel()

    async def _only(self, event):
        yield event

    async def _whole(self, body):
        *events, usage = [event async for event in self._events(body | {"stream_options": True})]
        choices = [event["choices"][0] for event in events]
        choice = choices[-1] | {
            "token_ids": [token for one in choices for token in one["token_ids"]],
            "logprobs": {"content": [entry for one in choices for entry in one["logprobs"]["content"]]},
        }
        if self._replays:
            choice["sampling_mask"] = [mask for one in choices for mask in one["sampling_mask"]]
        hands_over = (body.get("kv_transfer_params") or {}).get("do_remote_decode")
        handoff = (
            {"do_remote_prefill": True, "remote_block_ids": [[16]], "remote_id": 2**60 + 1} if hands_over else None
        )
        usage["prompt_token_ids"] = body["token_ids"] if body.get("return_token_ids") else None
        return usage | {"choices": [choice], "kv_transfer_params": handoff}

    async def _events(self, body):
        given, rid = body["sampling_params"], uuid.uuid4().hex
        params = {name: given[name] for name in ("stop", "stop_token_ids", "ignore_eos") if name in given}
        params["max_new_tokens"] = given.get("max_tokens", 6)  # As if the model's own defaults had a limit.
        self._running[rid] = ID_PREFIX + body["request_id"]
        try:
            async with aclosing(self.sampled(body["token_ids"], params, rid)) as events:
                tokens = list(body["token_ids"])
                async for event in events:
                    tokens += event["output_ids"]
                    if self._old and body.get("stream") and not event["output_ids"]:
                        continue
                    yield {"choices": [self._choice(event) | self._replay(event, tokens, body)]}
        finally:
            del self._running[rid]
        if body.get("stream_options"):
            yield {"choices": [], "usage": {"prompt_tokens": len(body["token_ids"])}}

    def _replay(self, event, tokens, body):
        if not self._replays:
            return {}
        fields = {"sampling_mask": [[token, 0] for token in event["output_ids"]]}
        if event["meta_info"]["finish_reason"]:
            start = body["sampling_params"].get("routed_experts_prompt_start", 0)
            rows = np.frombuffer(experts_for(tokens, start), "<i4").reshape(-1, EXPERT_LAYERS, EXPERT_TOP_K).copy()
            if (body.get("kv_transfer_params") or {}).get("do_remote_prefill"):
                rows[: len(body["token_ids"]) - start] = 0
            np.save(file := io.BytesIO(), rows.astype(np.uint16))
            fields["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return fields

    def _choice(self, event):
        entries = [{"token_id": token, "logprob": logprob} for token, logprob in pairs_in(event)]
        if self._old:
            entries = [{"token": f"token_id:{entry['token_id']}", "logprob": entry["logprob"]} for entry in entries]
        content = [entry | {"top_logprobs": [entry]} for entry in entries]
        choice = {"token_ids": event["output_ids"], "logprobs": {"content": content}}
        reason = event["meta_info"]["finish_reason"]
        if reason and self._old:
            choice["finish_reason"] = reason["type"]
        elif reason:
            matched = None if reason.get("matched") == self.worker.eos else reason.get("matched")
            spans = event["meta_info"]["weight_versions"]
            choice |= {"finish_reason": reason["type"], "stop_reason": matched, "weight_versions": spans}
        return choice
