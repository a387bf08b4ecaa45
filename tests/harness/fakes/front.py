"""What the fakes share."""

import json
import uuid
from collections import deque

from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from tests.harness.serving import Served


class Front:
    def __init__(self, worker):
        self.worker, self.model = worker, worker.model
        self.calls = []  # Every request, as (path with its query, body).
        self.requests = []  # Those that generate.
        self.faults = deque()  # Responses, each of which answers one generation in our place.

    @property
    def last(self):
        return self.requests[-1]

    async def sampled(self, ids, params, rid=None, **fields):
        """The scripted worker's events, as increments. Closing this ends the generation."""
        body = {"input_ids": ids, "sampling_params": params, "rid": rid or uuid.uuid4().hex, **fields}
        url, session = self.worker.url + "/generate", self.worker.http.session
        async with session.post(url, json=body | {"stream": True, "return_logprob": True}) as reply:
            assert reply.status == 200, await reply.text()
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])


class HttpFront(Front):
    def serve(self, routes):
        """`routes` maps "METHOD /path" to a function of the request and its JSON."""

        def endpoint(handler):
            async def handle(request):
                raw = await request.body()
                body = json.loads(raw) if raw else None
                self.calls.append((f"{request.url.path}?{request.url.query}".removesuffix("?"), body))
                answer = await handler(request, body)
                return JSONResponse(answer) if isinstance(answer, dict) else answer

            return handle

        table = [Route(name.split()[1], endpoint(one), methods=[name.split()[0]]) for name, one in routes.items()]
        self.served = Served(Starlette(routes=table))
        self.url = self.served.url

    async def start(self):
        await self.served.start()

    async def die(self):
        await self.served.stop()


def constant(answer):
    async def handler(request, body):
        return answer

    return handler


def event_stream(events):
    async def lines():
        async for event in events:
            yield f"data: {json.dumps(event)}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


def pairs_in(event):
    return [(token, logprob) for logprob, token, _ in event["meta_info"]["output_token_logprobs"]]
