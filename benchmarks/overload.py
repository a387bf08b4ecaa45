"""Twice as many requests at once as the router's limit on open files allows."""

import asyncio
import resource
import time
from collections import Counter

import aiohttp

from .bench import Bench, get, require_recorded
from .load import JSON, connect
from .orders import order

# The worker holds each request for this long, so that they are all in flight together.
HOLD_SECONDS = 5


async def _flood(url: str, requests: int) -> tuple[Counter[str], list[float]]:
    """How each request and each check of `/health` ended, and how long the checks took."""
    ends: Counter[str] = Counter()
    waits = []

    async def call(name: str, method: str, path: str, body: bytes | None = None) -> None:
        try:
            async with http.request(method, url + path, data=body, headers=JSON) as reply:
                await reply.read()
            ends[f"{name} {reply.status}"] += 1
        except aiohttp.ClientError as error:
            ends[f"{name} {type(error).__name__}"] += 1

    async with connect() as http:
        body = b'{"rid": "%b", "input_ids": [1000, %%d]}' % order(1, 16, HOLD_SECONDS)
        flood = asyncio.gather(*(call("generate", "POST", "/generate", body % (1 + n)) for n in range(requests)))
        while not flood.done():
            began = time.perf_counter()
            await call("health", "GET", "/health")
            waits.append(time.perf_counter() - began)
            await asyncio.sleep(0.1)
    return ends, waits


def overload(bench: Bench) -> None:
    rows = []
    for files in [500] if bench.quick else [1000, 8000]:
        # A generation needs two files, so this is twice as many as could fit if nothing else needed one.
        requests = files

        def limit_files(files: int = files) -> None:
            resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))

        with bench.worker() as worker, bench.router([worker], preexec_fn=limit_files) as router:
            ends, waits = asyncio.run(_flood(router.wait().url, requests))
            finished, refused = ends["generate 200"], ends["generate 429"]
            require_recorded(router, finished)
            is_healthy = get(router, "/workers")["workers"][0]["is_healthy"]
        others, unanswered = requests - finished - refused, len(waits) - ends["health 200"]
        rows.append(
            {
                "open files": files,
                "requests": requests,
                "finished": finished,
                "refused with 429": refused,
                "other ends": others,
                "/health failed": unanswered,
                "/health, slowest ms": 1000 * max(waits),
                "worker healthy": is_healthy,
            }
        )
        bench.target(f"Overload at {files} files, requests and health checks that failed", others + unanswered, 0)
    bench.tables["Overload"] = rows
