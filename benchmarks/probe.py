"""A router with a plug-in that measures the longest time for which its event loop could not run a timer."""

import argparse
import asyncio
import time

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from slime_router import run_router

TICK_SECONDS = 0.001


class Probe:
    def __init__(self, app: ASGIApp, router: object) -> None:
        self._app, self._longest, self._most_cpu, self._cpu = app, 0.0, 0.0, 0.0

    def _tick(self, due: float) -> None:
        now, cpu = time.monotonic(), time.thread_time()
        self._longest, self._most_cpu = max(self._longest, now - due), max(self._most_cpu, cpu - self._cpu)
        self._cpu = cpu
        asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick, now + TICK_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._tick(time.monotonic())
        elif scope["path"] == "/longest_stall":
            longest = (self._longest, self._most_cpu)
            self._longest = self._most_cpu = 0.0
            return await JSONResponse(longest)(scope, receive, send)
        await self._app(scope, receive, send)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for setting in ("hf_checkpoint", "worker_urls", "max_cache_mb", "port"):
        parser.add_argument(f"--{setting.replace('_', '-')}", dest=f"slime_router_{setting}")
    parser.set_defaults(slime_router_middleware_paths=["__main__.Probe"])
    run_router(parser.parse_args())
