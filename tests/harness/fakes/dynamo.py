"""Dynamo's frontend: it only streams, and has no route that aborts or pauses."""

from starlette.responses import JSONResponse, PlainTextResponse

from tests.harness.fakes.front import HttpFront, constant, event_stream

METRICS = """dynamo_frontend_model_kv_cache_block_size{model="m"} 16
dynamo_frontend_model_total_kv_blocks{model="m"} 256
"""
INSTANCES = [
    *[{"component": "backend", "endpoint": "generate"}] * 2,
    {"component": "backend", "endpoint": "worker_kv_query_source"},
]


class FakeDynamo(HttpFront):
    def __init__(self, worker, versions=False):
        """Without `versions` its replies always say "default", as the real one's did."""
        super().__init__(worker)
        self._versions = versions
        self.models = [{"id": worker.model.name, "owned_by": "nvidia", "context_window": 2048}]
        sizes = {"GET /health": constant({"instances": INSTANCES}), "GET /metrics": self._metrics}
        self.serve(sizes | {"GET /v1/models": self._models, "POST /generate": self._generate})

    async def _metrics(self, request, body):
        return PlainTextResponse(METRICS)

    async def _models(self, request, body):
        return {"data": self.models}

    async def _generate(self, request, body):
        if "input_ids" not in body:
            return JSONResponse({"error": {"message": "input_ids is required"}}, 400)
        if not body.get("stream"):
            return JSONResponse({"error": {"message": "set stream=true"}}, 501)
        self.requests.append(body)
        return self.faults.popleft() if self.faults else event_stream(self._events(body))

    async def _events(self, body):
        top = body.get("top_logprobs_num", 0)
        async for event in self.sampled(body["input_ids"], body["sampling_params"], top_logprobs_num=top):
            if not self._versions:
                event["meta_info"]["weight_version"] = "default"
                for span in event["meta_info"].get("weight_versions", ()):
                    span["version"] = "default"
            yield event
