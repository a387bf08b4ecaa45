"""A worker that costs next to nothing. A request's rid says what to answer: see `orders.py`."""

import argparse
import asyncio
import base64
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import httptools
from cachetools import LRUCache

from radix.turn import unpack_ids
from slime_router.core.open_files import raise_file_limit
from slime_router.server.listener import BACKLOG

from .corpus import Corpus
from .gpu import COSTS, Gpu, Pair
from .mocker import Mocker
from .orders import ORDER

BUDGET, EXPERTS_START = (
    re.compile(rb'"%b": ?(\d+)' % name) for name in (b"max_new_tokens", b"routed_experts_start_len")
)
EXPERT_ROW_BYTES = 48 * 8 * 4  # Layers, experts for each, and bytes for each.
BLOCK_BYTES = 80  # About 16 ids.
REPLY = (
    b'{"text":"%b","output_ids":[%b],"meta_info":{"id":"%b","finish_reason":%b,"prompt_tokens":%d,"weight_version":"%b",'
    b'"input_token_logprobs":[],"output_token_logprobs":[%b],"completion_tokens":%d,"cached_tokens":%d,'
    b'"weight_versions":[{"version":"%b","start":0,"end":%d}],"e2e_latency":1.0%b}}'
)
INTERVAL, STREAM = re.compile(rb'"stream_interval": ?(\d+)'), re.compile(rb'"stream": ?true')
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
EVENT = (
    b'data: {"text":"%b","output_ids":[%b],"meta_info":{"id":"%b","finish_reason":%b,"prompt_tokens":%d,'
    b'"weight_version":"%b","input_token_logprobs":[],"output_token_logprobs":[%b],"completion_tokens":%d,'
    b'"cached_tokens":0}}\n\n'
)
CHAT_EVENT = (
    b'data: {"id":"%b","object":"chat.completion.chunk","created":0,"model":"m",'
    b'"choices":[{"index":0,"delta":{"content":"%b"},"logprobs":null,"finish_reason":%b}]}\n\n'
)
VLLM_GENERATE = b"/inference/v1/generate"
VLLM_METRICS = (
    b'vllm:num_requests_running{engine="0"} %d\n'
    b'vllm:num_requests_waiting{engine="0"} %d\n'
    b'vllm:kv_cache_usage_perc{engine="0"} %f\n'
)


class Worker:
    def __init__(
        self, corpus: Corpus, cache_blocks: int, gpu: Gpu | Mocker | None = None, incremental: bool = False
    ) -> None:
        self.corpus, self.version, self._cache_blocks = corpus, b"0", cache_blocks
        self.gpu, self.incremental = gpu, incremental
        self.stated = gpu.capacity if gpu else 0  # The size that it gives for its cache.
        self.pair: Pair | None = None
        self.role = "null"
        self.counts: Counter[str] = Counter()
        self._blocks: LRUCache[int, None] = LRUCache(max(cache_blocks, 1))

    def _cached(self, prompt: bytes, reply: bytes) -> int:
        """Stands in for a prefix cache: blocks of ids, the least recently used going first."""
        ids, key, matched, keys = prompt + b"," + reply, 0, 0, []
        for start in range(0, len(ids) - BLOCK_BYTES, BLOCK_BYTES):
            keys.append(key := hash((key, ids[start : start + BLOCK_BYTES])))
            matched += BLOCK_BYTES * (matched == start and key in self._blocks)
        for key in reversed(keys):
            self._blocks[key] = None
        return prompt.count(b",", 0, matched)

    def generate(self, body: bytes) -> tuple[bytes, float]:
        corpus, asked = self.corpus, ORDER.match(body, body.find(b'"rid"'))
        assert asked, "the request has no order"
        start, length, delay, abort = map(int, asked.groups()[1:])
        finish, ends = b'{"type":"stop","matched":%d}' % corpus.end_id, True
        if abort and (budget := BUDGET.search(body)) and (done := length - int(budget[1])):
            start, length = start + done, length - done
        elif abort:
            finish, ends, length = b'{"type":"abort","message":"Aborted"}', False, length // 2
        text, ids, logprobs = (
            column.of(start, max(length - ends, 0)) for column in (corpus.text, corpus.ids, corpus.logprobs)
        )
        if ends:
            ids, logprobs = ids + b"%d," % corpus.end_id, logprobs + b"[-0.5,%d,null]," % corpus.end_id
        if not start and not length:  # A replay, which brings its own tokens.
            given = json.loads(body)["sampling_params"]["custom_params"]["reply"]
            text, length = json.dumps(corpus.model.encoder.vocabulary.decode(given, True))[1:-1].encode(), len(given)
            ids, logprobs = (b"".join(form % token for token in given) for form in (b"%d,", b"[-0.5,%d,null],"))

        first = body.find(b"[", at) + 1 if (at := body.find(b'"input_ids"')) >= 0 else 0
        prompt = body[first : body.find(b"]", first)] if first else b""
        size, cached = prompt.count(b",") + 1, self._cached(prompt, ids) if self._cache_blocks else 0
        self.counts.update(prompt_tokens=size, cached_tokens=cached)
        more = b""
        if wanted := EXPERTS_START.search(body, 0, first):
            rows = bytes(EXPERT_ROW_BYTES * (size + length - 1 - int(wanted[1])))
            self.counts["expert_bytes"] += len(rows)
            more = b',"routed_experts":"%b"' % base64.b64encode(rows)
        version = self.version
        values = (text, ids[:-1], asked[1], finish, size, version, logprobs[:-1], length, cached, version, length, more)
        return REPLY % values, delay / 1000

    async def simulate(self, gpu: Gpu | Mocker, body: bytes) -> bytes:
        """The reply is the request's `stop_token_ids`, and takes as long as the simulated engine does.

        It is in vLLM's words if the request was.
        """
        request = json.loads(body)
        prompt = request.get("input_ids") or request["token_ids"]
        wanted, room = request["sampling_params"]["stop_token_ids"], request.get("bootstrap_room")
        if self.pair is None or isinstance(gpu, Mocker):
            reply, cached = await gpu.generate(prompt, wanted)
        elif self.role == "prefill":
            reply, cached = await self.pair.prefill(gpu, room, prompt)
        else:
            reply, cached = await self.pair.decode(gpu, room, prompt, wanted)
        self.counts.update(prompt_tokens=len(prompt), cached_tokens=cached)
        if "token_ids" in request:
            usage = {"prompt_tokens": len(prompt), "completion_tokens": len(reply)}
            usage["total_tokens"] = len(prompt) + len(reply)
            choices = [{"index": 0, "token_ids": reply, "finish_reason": "stop"}]
            details = {"prompt_tokens_details": {"cached_tokens": cached}}
            return json.dumps({"choices": choices, "usage": usage | details}).encode()
        text = json.dumps(self.corpus.model.encoder.vocabulary.decode(reply, True))[1:-1].encode()
        ids, logprobs = (b",".join(form % token for token in reply) for form in (b"%d", b"[-0.5,%d,null]"))
        finish, version, count = b'{"type":"length"}', self.version, len(reply)
        rid = request.get("rid", "").encode()
        return REPLY % (text, ids, rid, finish, len(prompt), version, logprobs, count, cached, version, count, b"")

    def events(self, body: bytes, is_chat: bool) -> Iterator[tuple[bytes, float]]:
        """Each with the time from the request until it is due."""
        corpus, asked = self.corpus, ORDER.search(body)
        assert asked, "the request has no order"
        start, length, delay, _ = map(int, asked.groups()[1:])
        given = INTERVAL.search(body)
        first = body.find(b'"input_ids"')
        size, sent = body.count(b",", first, body.find(b"]", first)) + 1, 0
        for end in (*range(1, length, int(given[1]) if given else 1), length):
            begin, is_last = sent if self.incremental or is_chat else 0, end == length
            text, ids, logprobs = (
                one.of(start + begin, end - is_last - begin) for one in (corpus.text, corpus.ids, corpus.logprobs)
            )
            finish = b"null"
            if is_last:
                ids, logprobs = ids + b"%d," % corpus.end_id, logprobs + b"[-0.5,%d,null]," % corpus.end_id
                finish = b'{"type":"stop","matched":%d}' % corpus.end_id
            event = EVENT % (text, ids[:-1], asked[1], finish, size, self.version, logprobs[:-1], end)
            if is_chat:  # Only a gateway asks a worker for a chat.
                event = CHAT_EVENT % (asked[1], text, b'"stop"' if is_last else b"null")
            yield event + b"data: [DONE]\n\n" * is_last, delay / 1000 * end / length
            sent = end

    def other(self, path: str, body: bytes) -> Any:
        name = self.corpus.model.name
        if path == "/counts":
            counts, self.counts = self.counts, Counter(running=self.counts["running"])
            return counts
        if path == "/flush_cache":
            self._blocks.clear()
        elif path == "/update_weight_version":
            self.version = json.loads(body)["new_version"].encode()
        elif path == "/tokenize":
            return {"tokens": unpack_ids(self.corpus.model.encoder.encode_prompt(json.loads(body)["prompt"]))}
        info = {"model_path": name, "served_model_name": name, "weight_version": self.version.decode(), "dp_size": 1}
        sizes = {"max_total_num_tokens": self.stated or None, "disaggregation_mode": self.role} if self.gpu else {}
        return info | sizes | {"incremental_streaming_output": self.incremental}


class Connection(asyncio.Protocol):
    def __init__(self, worker: Worker) -> None:
        self._worker, self._parser, self._path = worker, httptools.HttpRequestParser(cast(Any, self)), b""
        self._chunks: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError:
            self._transport.close()  # sglang-router tries gRPC too.

    def on_url(self, url: bytes) -> None:
        self._path = url

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        body, worker = b"".join(self._chunks), self._worker
        self._chunks.clear()
        if b'"rid":"slime-router-' in body[:1000]:  # The router asks whether a pause is over.
            return self._send(b"{}", 0)
        if self._path in (b"/generate", b"/v1/chat/completions") and STREAM.search(body):
            self._transport.write(STREAM_HEAD)
            return self._stream(worker.events(body, self._path != b"/generate"), asyncio.get_running_loop().time(), b"")
        if self._path == b"/metrics" and worker.gpu:
            return self._send(VLLM_METRICS % worker.gpu.gauges(), 0)
        if self._path in (b"/generate", VLLM_GENERATE) and worker.gpu:
            self._simulating = asyncio.ensure_future(worker.simulate(worker.gpu, body))
            return self._simulating.add_done_callback(lambda done: self._send(done.result(), 0))
        if self._path == b"/version":  # Or smg would take this worker for vLLM.
            return self._transport.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
        if self._path != b"/generate":
            return self._send(json.dumps(worker.other(self._path.decode(), body)).encode(), 0)
        reply, delay = worker.generate(body)
        worker.counts["running"] += 1
        worker.counts["most_running"] = max(worker.counts["most_running"], worker.counts["running"])
        if delay:
            asyncio.get_running_loop().call_later(delay, self._send, reply, 1)
        else:
            self._send(reply, 1)

    def _stream(self, events: Iterator[tuple[bytes, float]], began: float, due: bytes) -> None:
        if due:
            self._transport.write(b"%x\r\n%b\r\n" % (len(due), due))
        event, at = next(events, (b"", 0))
        if event:
            asyncio.get_running_loop().call_at(began + at, self._stream, events, began, event)
        else:
            self._transport.write(b"0\r\n\r\n")

    def _send(self, body: bytes, ended: int) -> None:
        self._worker.counts["running"] -= ended
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        self._transport.write(head + body)


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("cache_tokens", type=int)
    parser.add_argument("--port", type=int)
    parser.add_argument("--scripts", action="store_true")
    parser.add_argument("--events", choices=("cumulative", "incremental"))
    parser.add_argument("--kv-tokens", type=int, help="simulate an engine")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--stated", type=float, default=1, help="the size that it gives, over its cache's true one")
    parser.add_argument("--costs", choices=COSTS, default="32b")
    parser.add_argument("--no-prefix-cache", action="store_true")
    parser.add_argument("--decoders", type=int, default=0, help="only prefill, with these on the next ports")
    parser.add_argument("--mocker", help="the URL of a Dynamo frontend that simulates it instead")
    options = parser.parse_args()
    raise_file_limit()
    loop = asyncio.get_running_loop()
    gpu: Gpu | Mocker | None = None
    if options.mocker:
        gpu = Mocker(options.mocker, options.kv_tokens, options.scale)
    elif options.kv_tokens:
        gpu = Gpu(options.kv_tokens, options.scale, COSTS[options.costs], not options.no_prefix_cache)
    corpus = Corpus(options.model, options.scripts)
    worker = Worker(corpus, options.cache_tokens // 16, gpu, options.events == "incremental")
    worker.stated = int(worker.stated * options.stated)
    decoders = [
        Worker(corpus, 0, Gpu(options.kv_tokens, options.scale, COSTS["decode"], False))
        for _ in range(options.decoders)
    ]
    workers, pair = [worker, *decoders], Pair()
    for number, one in reversed(list(enumerate(workers))):  # The first answers only once all do.
        if decoders:
            one.pair, one.role = pair, "decode" if number else "prefill"
        server = await loop.create_server(partial(Connection, one), "127.0.0.1", options.port + number, backlog=BACKLOG)
    await asyncio.gather(*(one.gpu.run() if one.gpu else server.serve_forever() for one in workers))


if __name__ == "__main__":
    asyncio.run(main())
