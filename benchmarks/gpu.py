"""A simulated engine: a prefix cache that evicts the least recently used, prefill, and batched decoding.

A `scale` divides both tokens and time by that much.
"""

import asyncio
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

KV_TOKENS = 850_000
BLOCK_TOKENS = 128  # Before scaling.


class Costs(NamedTuple):
    """In seconds. By default, those of a 32B model on four H100s."""

    prefill_a_token: float = 1 / 25_000
    prefill_a_pair: float = 0  # For each token before a token that is read.
    step: float = 0.010
    step_a_token: float = 21e-9  # For each token in the batch's contexts.


# "measured" is fitted to SGLang 0.5.16 with an 8B model on one H200. A decode worker is sent its prompts' KV.
COSTS = {"32b": Costs(), "measured": Costs(22e-6, 3.7e-9, 0.005, 50e-9), "decode": Costs(prefill_a_token=0)}


class Sampled(NamedTuple):
    ids: Sequence[int]
    cached_tokens: int


class Gauges(NamedTuple):
    running: int
    waiting: int
    cache_in_use: float  # The share that running requests hold.


@dataclass(eq=False)
class Request:
    blocks: list[int]  # Of the prompt and the reply, each a hash of all up to its end.
    prompt: int
    reply: int
    done: asyncio.Future[int]
    cached: int = 0
    sampled: float = 0


class Gpu:
    def __init__(self, kv_tokens: int, scale: float, costs: Costs = COSTS["32b"], keeps: bool = True) -> None:
        self._costs = costs
        self._keeps = keeps  # Whether it has a prefix cache.
        self.capacity = int(kv_tokens / scale)
        self._scale = scale
        self._block = max(round(BLOCK_TOKENS / scale), 1)
        self._pinned: Counter[int] = Counter()
        self._unpinned: OrderedDict[int, None] = OrderedDict()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._arrival = asyncio.Event()

    async def generate(self, prompt: Sequence[int], reply: Sequence[int]) -> Sampled:
        tokens, blocks = (*prompt, *reply), []
        key = 0 if self._keeps else random.getrandbits(60)
        for start in range(0, len(tokens) - self._block + 1, self._block):
            key = hash((key, tokens[start : start + self._block]))
            blocks.append(key)
        request = Request(blocks, len(prompt), len(reply), asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        self._arrival.set()
        return Sampled(reply, await request.done)

    def gauges(self) -> Gauges:
        return Gauges(len(self._running), len(self._waiting), len(self._pinned) * self._block / self.capacity)

    async def run(self) -> None:
        """It keeps its own clock, so that late timers do not add up."""
        loop = asyncio.get_running_loop()
        clock = loop.time()
        while True:
            self._arrival.clear()
            if self._waiting and self._fits(self._waiting[0]):
                clock += self._start(self._waiting.popleft())
                await asyncio.sleep(clock - loop.time())
                if not self._running[-1].reply:
                    self._finish(self._running[-1])
            elif self._running:
                clock = await self._decode(clock)
            else:
                await self._arrival.wait()
                clock = loop.time()

    def _fits(self, request: Request) -> bool:
        new = sum(block not in self._pinned for block in request.blocks)
        return not self._running or (len(self._pinned) + new) * self._block <= self.capacity

    def _start(self, request: Request) -> float:
        """Returns the time that its prefill takes, during which nothing is decoded."""
        known = 0
        while known < len(request.blocks) and (
            request.blocks[known] in self._pinned or request.blocks[known] in self._unpinned
        ):
            known += 1
        request.cached = min(known * self._block, request.prompt)
        for block in request.blocks:
            self._unpinned.pop(block, None)
        self._pinned.update(request.blocks)
        while self._unpinned and (len(self._pinned) + len(self._unpinned)) * self._block > self.capacity:
            self._unpinned.popitem(last=False)
        self._running.append(request)
        mean_context = self._scale * (request.prompt + request.cached) / 2
        return (request.prompt - request.cached) * (
            self._costs.prefill_a_token + self._costs.prefill_a_pair * mean_context
        )

    async def _decode(self, clock: float) -> float:
        """Until the next request ends or arrives."""
        loop = asyncio.get_running_loop()
        context = sum(request.prompt + request.sampled for request in self._running) * self._scale
        step = self._costs.step + self._costs.step_a_token * context
        end = clock + step * min(request.reply - request.sampled for request in self._running)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(end):
                await self._arrival.wait()
            end = max(min(end, loop.time()), clock)
        for request in list(self._running):
            request.sampled += (end - clock) / step
            if request.sampled > request.reply - 1e-6:
                self._finish(request)
        return end

    def _finish(self, request: Request) -> None:
        self._running.remove(request)
        for block in reversed(request.blocks):  # A prefix outlives what follows it.
            self._pinned[block] -= 1
            if not self._pinned[block]:
                del self._pinned[block]
                self._unpinned[block] = None
        request.done.set_result(request.cached)


class Pair:
    """Prefill and decode workers in one process. Each request is sent to the prefill worker and to one decoder."""

    def __init__(self) -> None:
        self._rooms: dict[int, asyncio.Future[int]] = defaultdict(asyncio.get_running_loop().create_future)

    async def prefill(self, gpu: Gpu, room: int, prompt: Sequence[int]) -> Sampled:
        handed_over = self._rooms[room]
        sampled = await gpu.generate(prompt, ())
        handed_over.set_result(sampled.cached_tokens)
        return sampled

    async def decode(self, gpu: Gpu, room: int, prompt: Sequence[int], reply: Sequence[int]) -> Sampled:
        cached = await self._rooms[room]
        del self._rooms[room]
        return Sampled((await gpu.generate(prompt, reply)).ids, cached)
