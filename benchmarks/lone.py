"""The time that the router adds to a turn when nothing else runs, so that it must ask its worker for the version."""

import asyncio
import json
import os
import tempfile
import time
from statistics import median

from slime_router.cli import launch
from slime_router.core.config import state_folder

from .bench import Bench, Row
from .load import connect, post
from .orders import order

PAUSE_SECONDS = 0.02
TOKENS = 16
MOST_ADDED_MS = 3


def _fsync_ms(times: int) -> float:
    taken = []
    with tempfile.TemporaryFile(buffering=0, dir=state_folder()) as file:
        for _ in range(times):
            time.sleep(PAUSE_SECONDS)
            began = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            taken.append(time.perf_counter() - began)
    return 1000 * median(taken)


async def _latencies_ms(urls: list[str], times: int) -> list[float]:
    """The medians for short text turns, which go to each URL in turn."""
    taken: dict[str, list[float]] = {url: [] for url in urls}
    async with connect() as http:
        for number in range(times):
            for place, url in enumerate(urls):
                rid = order(2 * number + place, TOKENS, 0).decode()
                body = {"rid": rid, "text": f"Question {number}:", "return_logprob": True}
                body["sampling_params"] = {"max_new_tokens": TOKENS, "ignore_eos": True}
                await asyncio.sleep(PAUSE_SECONDS)
                began = time.perf_counter()
                await post(http, f"{url}/generate", json.dumps(body).encode())
                taken[url].append(time.perf_counter() - began)
    return [1000 * median(taken[url]) for url in urls]


def added_by(bench: Bench, router: launch.Process, worker: launch.Process) -> Row:
    times = bench.size(300, 3)
    direct, routed = asyncio.run(_latencies_ms([worker.wait().url, router.wait().url], times))
    fsync = _fsync_ms(times)
    return {"direct": direct, "through the router": routed, "one fsync": fsync, "added": routed - direct - fsync}


def lone_turn(bench: Bench) -> None:
    with bench.worker() as worker, bench.router([worker]) as router:
        row = added_by(bench, router, worker)
    bench.tables["A lone turn, ms"] = [row]
    bench.target("Time added to a lone turn beyond one fsync, ms", row["added"], MOST_ADDED_MS)
