"""Workers that cost next to nothing, in the other engines' words.

Not every engine is told a request's rid, so here its `stop_token_ids` say what to answer: see `load.requests`.
"""

import argparse
import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Any, cast

import httptools

from slime_router.core.open_files import raise_file_limit
from slime_router.server.listener import BACKLOG

from .corpus import Column, Corpus
from .load import place_in

ORDER = re.compile(rb'"stop_token_ids":\[(\d+),(\d+)\]')
BUDGET = re.compile(rb'"max_(?:new_)?tokens":(\d+)')
OWNERS = {"vllm": "vllm", "trtllm": "tensorrt_llm", "dynamo": "nvidia"}
GENERATING = (b"/inference/v1/generate", b"/v1/completions", b"/generate")
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
VLLM_ENTRY = '{{"token_id":{0},"logprob":{1},"rank":1,"top_logprobs":[{{"token_id":{0},"logprob":{1},"rank":1}}]}},'
VLLM_REPLY = (
    b'{"request_id":"generate-tokens-0","usage":{"prompt_tokens":%d},"choices":[{"index":0,"finish_reason":"stop",'
    b'"token_ids":[%b],"weight_versions":[{"version":"0","start":0,"end":%d}],"logprobs":{"content":[%b]}}]}'
)
TRTLLM_EVENT = (
    b'{"id":"cmpl-00000000000000000000000000000000","object":"text_completion","created":0,"model":"m","choices":[{'
    b'"index":0,"text":"","token_ids":[%b],"logprobs":{"text_offset":[],"token_logprobs":[%b],"tokens":[%b],'
    b'"top_logprobs":[]},"finish_reason":%b,"stop_reason":null,"avg_decoded_tokens_per_iter":1.0}],"usage":null}'
)
DYNAMO_EVENT = (
    b'{"text":"%b","output_ids":[%b],"meta_info":{"id":"0","finish_reason":%b,"prompt_tokens":%d,"weight_version":"0",'
    b'"num_retractions":0,"input_token_logprobs":[],"output_token_logprobs":[%b],"reasoning_tokens":0,'
    b'"completion_tokens":%d,"cached_tokens":0,"cached_tokens_details":{"device":0,"host":0}}}'
)


class Worker:
    """A reply is a passage of the corpus and then the end token."""

    def __init__(self, corpus: Corpus, engine: str, interval: int, token_seconds: float) -> None:
        self.corpus = corpus
        self.engine = engine
        self.token_seconds = token_seconds
        self._interval = interval  # Tokens in each event of a stream.
        self._entries = Column(VLLM_ENTRY.format(*pair) for pair in zip(corpus.tokens, corpus.values, strict=True))
        self._values = Column(f"{value}," for value in corpus.values)

    def other(self, path: bytes) -> Any:
        if path == b"/v1/models":
            return {"data": [{"id": self.corpus.model.name, "owned_by": OWNERS[self.engine]}]}
        if path.startswith(b"/server_info?"):
            settings = {
                "model_config": {"logprobs_mode": "raw_logprobs"},
                "scheduler_config": {},
                "parallel_config": {},
            }
            return {"vllm_config": settings}
        return {"weight_version": "0"} if path == b"/weight_info" else {}

    def whole(self, start: int, length: int, prompt: int) -> bytes:
        end = self.corpus.end_id
        ids = self.corpus.ids.of(start, length - 1) + b"%d" % end
        entries = self._entries.of(start, length - 1) + VLLM_ENTRY.format(end, -0.5).encode()
        return VLLM_REPLY % (prompt, ids, length, entries[:-1])

    def events(self, start: int, length: int, prompt: int) -> list[tuple[int, bytes]]:
        """Each with the number of its tokens, and framed for HTTP."""
        events = []
        for done in range(0, length, self._interval):
            count = min(self._interval, length - done)
            data = b"data: %b\n\n" % self._event(start + done, count, done + count == length, prompt, done + count)
            events.append((count, b"%x\r\n%b\r\n" % (len(data), data)))
        return [*events, (0, b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")]

    def _event(self, start: int, count: int, ends: bool, prompt: int, total: int) -> bytes:
        corpus, end, said = self.corpus, self.corpus.end_id, count - ends
        ids = corpus.ids.of(start, said) + b"%d," % end * ends
        text = corpus.text.of(start, said)
        if self.engine == "trtllm":
            values = self._values.of(start, said) + b"-0.5," * ends
            return TRTLLM_EVENT % (ids[:-1], values[:-1], b'"%b"' % text, b'"stop"' if ends else b"null")
        entries = corpus.logprobs.of(start, said) + b"[-0.5,%d,null]," % end * ends
        finish = b'{"type":"stop","matched":%d}' % end if ends else b"null"
        return DYNAMO_EVENT % (text, ids[:-1], finish, prompt, entries[:-1], total)


class Connection(asyncio.Protocol):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._parser = httptools.HttpRequestParser(cast(Any, self))
        self._path = b""
        self._chunks: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path = url

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        body, worker = b"".join(self._chunks), self._worker
        self._chunks.clear()
        order, budget = ORDER.search(body), BUDGET.search(body)
        if self._path not in GENERATING or not order or not budget:
            return self._send(json.dumps(worker.other(self._path)).encode())
        start, length = place_in(int(order[1]), int(order[2])), int(budget[1])
        prompt = body.count(b",", body.rindex(b"[")) + 1
        if worker.engine == "vllm":
            return self._send(worker.whole(start, length, prompt))
        self._transport.write(STREAM_HEAD)
        events = worker.events(start, length, prompt)
        if worker.token_seconds:
            self._streaming = asyncio.create_task(self._stream(events))
        else:
            self._transport.write(b"".join(event for _, event in events))

    async def _stream(self, events: list[tuple[int, bytes]]) -> None:
        for tokens, event in events:
            await asyncio.sleep(tokens * self._worker.token_seconds)
            self._transport.write(event)

    def _send(self, body: bytes) -> None:
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        self._transport.write(head + body)


async def serve_grpc(corpus: Corpus, port: int) -> None:
    import grpc
    from smg_grpc_proto.generated import sglang_scheduler_pb2 as messages
    from smg_grpc_proto.generated import sglang_scheduler_pb2_grpc as service

    class Scheduler(service.SglangSchedulerServicer):  # type: ignore[misc]
        async def GetModelInfo(self, request: Any, context: Any) -> Any:
            return messages.GetModelInfoResponse(weight_version="0")

        async def GetServerInfo(self, request: Any, context: Any) -> Any:
            return messages.GetServerInfoResponse()

        async def GetLoads(self, request: Any, context: Any) -> Any:
            return messages.GetLoadsResponse()

        async def Generate(self, request: Any, context: Any) -> AsyncIterator[Any]:
            start = place_in(*request.sampling_params.stop_token_ids)
            said = slice(start, start + request.sampling_params.max_new_tokens - 1)
            ids = [*corpus.tokens[said], corpus.end_id]
            complete = messages.GenerateComplete(
                output_ids=ids,
                output_logprobs={"token_ids": ids, "token_logprobs": [*corpus.values[said], -0.5]},
                finish_reason="stop",
                matched_token_id=corpus.end_id,
                prompt_tokens=len(request.tokenized.input_ids),
            )
            yield messages.GenerateResponse(complete=complete)

    server = grpc.aio.server()
    service.add_SglangSchedulerServicer_to_server(Scheduler(), server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("engine")
    parser.add_argument("interval", type=int)
    parser.add_argument("token_seconds", type=float)
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    raise_file_limit()
    corpus = Corpus(options.model)
    if options.engine == "sglang_grpc":
        return await serve_grpc(corpus, options.port)
    worker = Worker(corpus, options.engine, options.interval, options.token_seconds)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(worker), "127.0.0.1", options.port, backlog=BACKLOG)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
