"""One training step's rollouts, on simulated GPUs, through each proxy. There are no rewards."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import aiohttp
import orjson
import psutil

from slime_router.cli import launch

from .bench import Bench, Row, get
from .gateways import gateway, vllm_router
from .load import connect, post
from .step_workloads import LONGEST_REPLY, SHAPES, Figure, Shape, Turn, turns_of

WORKERS = 2
RIVALS = ("smg", "vllm-router")
OURS = "slime-router"
# On the crowded workload it also runs with the cap that did best there, of 24, 36, 48 and its guide's 154.
TUNED, TUNED_CAP = "vllm-router, tuned", 24


class Scale(NamedTuple):
    """How many times fewer of each there are than in the real step."""

    tokens: float
    seconds: float


SIMULATED = Scale(30, 30)
# The mockers must run with a `--speedup-ratio` of the quotient, and their caches be smaller by the first.
MOCKED = Scale(4, 8)


class Result(NamedTuple):
    seconds: float
    cached_share: float | None
    busy_share: float  # Of this machine's cores. Near 1, the figure measures them and not the proxy.


Sample = Callable[[aiohttp.ClientSession, int, list[int], Turn], Awaitable[list[int]]]


async def simulated(
    url: str, proxy: str, scale: Scale, http: aiohttp.ClientSession, number: int, ids: list[int], turn: Turn
) -> list[int]:
    """Every proxy passes `stop_token_ids` on, so the worker is told its reply there."""
    budget = math.ceil(LONGEST_REPLY / scale.tokens)
    if proxy.startswith("vllm-router"):  # It schedules only requests that name their session.
        body = {"token_ids": ids, "sampling_params": {"max_tokens": budget, "stop_token_ids": turn.reply}}
        reply = await post(http, f"{url}/inference/v1/generate", orjson.dumps(body), {"x-session-id": str(number)})
        return list(orjson.loads(reply)["choices"][0]["token_ids"])
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": budget, "stop_token_ids": turn.reply}}
    reply = await post(http, f"{url}/generate", orjson.dumps(body | {"return_logprob": True}))
    return list(orjson.loads(reply)["output_ids"])


async def play(sample: Sample, shape: Shape, scale: Scale, first: int = 0, cap: int | None = None) -> float:
    """With a `cap`, only so many rollouts are open at a time."""
    places = asyncio.Semaphore(cap or shape.rollouts)

    async def when_there_is_a_place(number: int) -> None:
        async with places:
            await rollout(number)

    async def rollout(number: int) -> None:
        ids: list[int] = []
        tool_seconds = 0.0
        for turn in turns_of(shape, number, scale.tokens):
            await asyncio.sleep(tool_seconds / scale.seconds)
            ids += turn.context
            ids += await sample(http, number, ids, turn)
            tool_seconds = turn.tool_seconds

    async with connect() as http:
        began = time.monotonic()
        await asyncio.gather(*map(when_there_is_a_place, range(first, first + shape.rollouts)))
        return time.monotonic() - began


def _proxy(bench: Bench, name: str, workers: list[launch.Process], shape: Shape, scale: Scale) -> launch.Process:
    if name.startswith("vllm-router"):
        return vllm_router(workers, shape.kv_tokens, shape.rollouts, *scale, TUNED_CAP if name == TUNED else None)
    return bench.router(workers) if name == OURS else gateway(name, workers)


def _run(bench: Bench, shape: Shape, proxy: str) -> Result:
    scale = MOCKED if bench.mockers else SIMULATED
    with ExitStack() as stack:
        flags = ("--kv-tokens", shape.kv_tokens, "--scale", scale.tokens)
        engines = [["--mocker", url] for url in bench.mockers] or [[]] * WORKERS
        workers = [stack.enter_context(bench.worker(0, *flags, *engine)) for engine in engines]
        url = stack.enter_context(_proxy(bench, proxy, workers, shape, scale)).wait().url
        if shape.is_second_pass and proxy == OURS:  # The rivals keep nothing of a task.
            asyncio.run(play(partial(simulated, url, proxy, scale), shape, scale, first=shape.rollouts))
            for worker in workers:
                get(worker, "/counts")
        psutil.cpu_percent()
        seconds = asyncio.run(play(partial(simulated, url, proxy, scale), shape, scale))
        busy_share = psutil.cpu_percent() / 100
        counts = sum((Counter(get(worker, "/counts")) for worker in workers), Counter())
    return Result(seconds, None if bench.mockers else counts["cached_tokens"] / counts["prompt_tokens"], busy_share)


def step(bench: Bench) -> None:
    shapes = {"crowded": SHAPES["crowded"]} if bench.mockers else SHAPES
    if bench.quick:
        shapes = {"small": SHAPES["crowded"]._replace(rollouts=16, turns=Figure(3))}
    rows = []
    for name, shape in shapes.items():
        rivals = (*RIVALS, TUNED) if name == "crowded" else RIVALS
        results = {proxy: _run(bench, shape, proxy) for proxy in (*rivals, OURS)}
        speed_ups = {rival: results[rival].seconds / results[OURS].seconds for rival in rivals}
        rows += [_row(name, proxy, result) for proxy, result in results.items()]
        least = 1.3 if name == "crowded" else 0.95
        bench.target(f"Step, {name}, times as fast as the best rival", min(speed_ups.values()), least, at_least=True)
        if name == "long replies":
            bench.target(f"Step, {name}, times as fast as smg", speed_ups["smg"], 1.15, at_least=True)
    bench.tables["A step on Dynamo's mocker" if bench.mockers else "A simulated step"] = rows


def _row(workload: str, proxy: str, result: Result) -> Row:
    row: Row = {"workload": workload, "proxy": proxy, "seconds": result.seconds, "CPU in use": result.busy_share}
    return row if result.cached_share is None else row | {"cached share": result.cached_share}
