"""One training step's rollouts, on simulated GPUs, through each proxy. There are no sessions and no rewards."""

import asyncio
import json
import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from .bench import Bench, get
from .gateways import gateway
from .gpu import KV_TOKENS
from .load import connect, post
from .worker import order

SCALE = 30
WORKERS, GROUP = 2, 8
LONGEST_CONTEXT = 128_000
FIRST_ID, LAST_ID = 1000, 40_000


@dataclass(frozen=True)
class Shape:
    """Means, before scaling. Each figure is log-normal, with `spread` as the deviation of its logarithm."""

    rollouts: int = 256
    task: int = 4000
    turns: int = 30
    sampled: int = 300
    tool_seconds: float = 2.0
    tool_output: int = 800
    spread: float = 0.6
    kv_tokens: int = KV_TOKENS


SHAPES = {
    "crowded": Shape(),
    "roomy": Shape(kv_tokens=10 * KV_TOKENS),
    "slow tools": Shape(tool_seconds=15),
    "heavy-tailed": Shape(spread=1.1),
    "single turns": Shape(rollouts=1024, turns=1, sampled=4000),
}


class Turn(NamedTuple):
    context: list[int]
    reply: list[int]
    tool_seconds: float


def turns_of(shape: Shape, number: int, scale: float) -> Iterator[Turn]:
    def around(mean: float, spread: float = shape.spread) -> float:
        return mean * chance.lognormvariate(-(spread**2) / 2, spread)

    def tokens(count: float) -> list[int]:
        return chance.choices(range(FIRST_ID, LAST_ID), k=math.ceil(count / scale))

    chance = random.Random(-1 - number // GROUP)
    context = tokens(shape.task)
    chance, length = random.Random(number), 0
    for _ in range(1 if shape.turns == 1 else math.ceil(around(shape.turns, shape.spread / 2))):
        reply = tokens(around(shape.sampled))
        length += len(context) + len(reply)
        if length * scale > LONGEST_CONTEXT:
            return
        yield Turn(context, reply, around(shape.tool_seconds) / scale)
        context = tokens(around(shape.tool_output))


async def _play(url: str, shape: Shape) -> float:
    async def rollout(number: int) -> None:
        ids: list[int] = []
        tool_seconds = 0.0
        for turn in turns_of(shape, number, SCALE):
            await asyncio.sleep(tool_seconds)
            ids += turn.context
            # The gateways pass `stop_token_ids` on, so the worker is told its reply there.
            params = {"max_new_tokens": len(turn.reply), "stop_token_ids": turn.reply}
            body = {"rid": order(0, 0).decode(), "sampling_params": params, "return_logprob": True, "input_ids": ids}
            await post(http, f"{url}/generate", json.dumps(body).encode())
            ids += turn.reply
            tool_seconds = turn.tool_seconds

    async with connect() as http:
        began = time.monotonic()
        await asyncio.gather(*map(rollout, range(shape.rollouts)))
        return time.monotonic() - began


def _run(bench: Bench, shape: Shape, proxy: str) -> tuple[float, float]:
    with ExitStack() as stack:
        flags = ("--kv-tokens", shape.kv_tokens, "--scale", SCALE)
        workers = [stack.enter_context(bench.worker(0, *flags)) for _ in range(WORKERS)]
        process = gateway("smg", workers) if proxy == "smg" else bench.router(workers, "--policy", proxy)
        seconds = asyncio.run(_play(stack.enter_context(process).wait().url, shape))
        counts = sum((Counter(get(worker, "/counts")) for worker in workers), Counter())
    return seconds, counts["cached_tokens"] / counts["prompt_tokens"]


def step(bench: Bench) -> None:
    rows = []
    shapes = {"crowded": Shape(rollouts=16, turns=3)} if bench.quick else SHAPES
    for name, shape in shapes.items():
        rival = "cache_aware" if name == "roomy" else "smg"
        (theirs, their_share), (ours, our_share) = (_run(bench, shape, proxy) for proxy in (rival, "rollout_aware"))
        row = {"workload": name, "against": rival, "its seconds": theirs, "its cached share": their_share}
        rows.append(row | {"rollout_aware, seconds": ours, "cached share": our_share, "times as fast": theirs / ours})
        bench.target(f"Step, {name}, times as fast as {rival}", theirs / ours, 2 if name == "crowded" else 0.95, True)
    bench.tables["A simulated step"] = rows
