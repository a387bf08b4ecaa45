"""Clients that play seeded multi-turn rollouts."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import aiohttp

from slime_router.core.errors import RouterError

from .corpus import Corpus
from .orders import order

Kind = Literal["ids", "text", "chat"]
JSON = {"Content-Type": "application/json"}
STOP_ID_BASE = 1000


@dataclass(frozen=True)
class Workload:
    kind: Kind
    clients: int = 64
    turns: int = 16
    new: int = 512
    sampled: int = 512
    rollouts: int = 1  # For each client.
    delay: float = 0  # The worker takes half to one and a half times this, and `first_delay` more in the first turn.
    first_delay: float = 0
    fields: bytes = b""
    order_in_stops: bool = False  # For workers that are not told the rid.

    @property
    def total(self) -> int:
        return self.clients * self.rollouts * self.turns


def place_in(high: int, low: int) -> int:
    """The place in the corpus that two `stop_token_ids` stand for."""
    return high * STOP_ID_BASE + low


def requests(corpus: Corpus, workload: Workload, chance: random.Random) -> Iterator[tuple[bytes, float]]:
    """The bodies of one rollout, each with the time that the worker will take over it."""
    history, size = b"", workload.sampled
    for turn in range(workload.turns):
        delay = round(workload.delay * chance.uniform(0.5, 1.5) + workload.first_delay * (turn == 0), 3)
        reply, column = corpus.place(chance, size), corpus.spaced_ids if workload.kind == "ids" else corpus.text
        # Passages of a bounded length, since a very long prompt needs more than the corpus holds.
        sizes = [min(workload.new - done, 4096) for done in range(0, workload.new, 4096)]
        new = b"".join(column.of(corpus.place(chance, length), length) for length in sizes)
        said, head = column.of(reply, size - 1), b'{"rid": "%b", %b' % (order(reply, size, delay), workload.fields)
        if workload.kind == "chat":
            history += b'{"role": "user", "content": "%b"}' % new
            model = corpus.model.name.encode()  # The gateways go by it.
            head += b'"safety_identifier": "%b", ' % order(reply, size, delay)  # sglang-router drops a chat's rid.
            yield b'%b"model": "%b", "max_tokens": %d, "messages": [%b]}' % (head, model, size, history), delay
            history += b', {"role": "assistant", "content": "%b"}, ' % said
            continue
        params = b'"temperature": 1.0, "max_new_tokens": %d' % size
        if workload.order_in_stops:
            params += b', "stop_token_ids": [%d, %d]' % divmod(reply, STOP_ID_BASE)
        head += b'"return_logprob": true, "sampling_params": {%b}, ' % params
        history += new
        if workload.kind == "ids":
            yield b'%b"input_ids": [%b]}' % (head, history[:-2]), delay
            history += b"%b%d, " % (said, corpus.end_id)
        else:
            yield b'%b"text": "%b"}' % (head, history), delay
            history += said + corpus.end_text


def connect() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=600))


async def post(http: aiohttp.ClientSession, url: str, body: bytes, headers: dict[str, str] | None = None) -> bytes:
    """A request that fails ends the benchmark."""
    async with http.post(url, data=body, headers=JSON | (headers or {})) as reply:
        content = await reply.read()
    if reply.status != 200:
        raise RouterError(f"{url} answered {reply.status}: {content[:300]!r}")
    return content


async def play(
    corpus: Corpus,
    workload: Workload,
    url: str | Callable[[str], str],
    seed: int,
    after_turn: Callable[[int, int], Awaitable[object]] | None = None,
) -> list[float]:
    """Each turn's latency, less the worker's own time. `url` may depend on a name for the rollout."""
    latencies: list[float] = []
    path = "/v1/chat/completions" if workload.kind == "chat" else "/generate"

    async def client(number: int) -> None:
        await asyncio.sleep(workload.delay * number / workload.clients)
        for rollout in range(workload.rollouts):
            name = f"{seed}-{number}-{rollout}"
            target = (url if isinstance(url, str) else url(name)) + path
            for turn, (body, delay) in enumerate(requests(corpus, workload, random.Random(name)), 1):
                began = time.perf_counter()
                await post(http, target, body)
                latencies.append(time.perf_counter() - began - delay)
                if after_turn:
                    await after_turn(turn, len(body))

    async with connect() as http:
        await asyncio.gather(*map(client, range(workload.clients)))
    return latencies
