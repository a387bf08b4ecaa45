"""A worker that costs next to nothing. A request's rid says what to answer: see `order`."""

import argparse
import asyncio
import base64
import json
import re
from collections import Counter, OrderedDict
from typing import Any, cast

import httptools

from radix.turn import unpack_ids
from slime_router.process import raise_file_limit
from slime_router.server import BACKLOG

from .corpus import Corpus

ORDER = re.compile(rb'"rid": ?"((\d+)\.(\d+)\.(\d+)\.(\d)[^"]*)')
BUDGET, EXPERTS_START = (
    re.compile(rb'"%b": ?(\d+)' % name) for name in (b"max_new_tokens", b"routed_experts_start_len")
)
EXPERT_ROW_BYTES = 24 * 4 * 4  # Layers, experts for each, and bytes for each.
BLOCK_BYTES = 80  # About 16 ids.
REPLY = (
    b'{"text":"%b","output_ids":[%b],"meta_info":{"id":"%b","finish_reason":%b,"prompt_tokens":%d,"weight_version":"%b",'
    b'"input_token_logprobs":[],"output_token_logprobs":[%b],"completion_tokens":%d,"cached_tokens":%d,'
    b'"weight_versions":[{"version":"%b","start":0,"end":%d}],"e2e_latency":1.0%b}}'
)


def order(start: int, length: int, delay: float = 0, abort: bool = False) -> bytes:
    """A rid that asks for `length` tokens, from `start` in the corpus and ending in EOS. `abort` cuts them in two."""
    return b"%d.%d.%d.%d" % (start, length, delay * 1000, abort)


class Worker:
    def __init__(self, corpus: Corpus, cache_blocks: int) -> None:
        self.corpus, self.version, self._cache_blocks = corpus, b"0", cache_blocks
        self.counts: Counter[str] = Counter()
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def _cached(self, prompt: bytes, reply: bytes) -> int:
        """Stands in for a prefix cache: blocks of ids, the least recently used going first."""
        ids, key, matched, keys = prompt + b"," + reply, 0, 0, []
        for start in range(0, len(ids) - BLOCK_BYTES, BLOCK_BYTES):
            keys.append(key := hash((key, ids[start : start + BLOCK_BYTES])))
            matched += BLOCK_BYTES * (matched == start and key in self._blocks)
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._cache_blocks:
            self._blocks.popitem(last=False)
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
        return {"model_path": name, "served_model_name": name, "weight_version": self.version.decode(), "dp_size": 1}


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
        if self._path != b"/generate":
            return self._send(json.dumps(worker.other(self._path.decode(), body)).encode(), 0)
        reply, delay = worker.generate(body)
        worker.counts["running"] += 1
        worker.counts["most_running"] = max(worker.counts["most_running"], worker.counts["running"])
        if delay:
            asyncio.get_running_loop().call_later(delay, self._send, reply, 1)
        else:
            self._send(reply, 1)

    def _send(self, body: bytes, ended: int) -> None:
        self._worker.counts["running"] -= ended
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
        self._transport.write(head + body)


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("cache_tokens", type=int)
    parser.add_argument("--port", type=int)
    options = parser.parse_args()
    raise_file_limit()
    worker, loop = Worker(Corpus(options.model), options.cache_tokens // 16), asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(worker), "127.0.0.1", options.port, backlog=BACKLOG)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
