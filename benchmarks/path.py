"""How much of the router's code one turn runs through, and how deep it waits. A profiler counts both."""

import asyncio
import inspect
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import radix
import slime_router
from slime_router.core.config import Config
from slime_router.server import serving
from slime_router.server.app import SlimeRouter

from .bench import Bench, Row
from .load import Kind, Workload, play

KINDS: tuple[Kind, ...] = ("ids", "text", "chat")
SOURCE = tuple(str(Path(package.__file__ or "").parent) for package in (slime_router, radix))
MOST_FILES, MOST_FRAMES = 35, 12


class Profile:
    """Of the event loop's thread. The store commits many turns at once, in a thread of its own."""

    def __init__(self) -> None:
        self.calls: Counter[CodeType] = Counter()
        self.deepest = 0

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            self.calls[frame.f_code] += 1
        is_coroutine = frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        if event == "return" and is_coroutine and asyncio.isfuture(argument):  # It has begun to wait.
            self.deepest = max(self.deepest, _depth_in_request(frame))


def _depth_in_request(frame: FrameType | None) -> int:
    """Counted from uvicorn's own coroutine. 0 for a task that is no request."""
    depth = 0
    while frame is not None:
        depth += 1
        if frame.f_code.co_name == "run_asgi":
            return depth
        frame = frame.f_back
    return 0


async def _profile(bench: Bench, worker_url: str, workload: Workload) -> Profile:
    """Of a rollout's last turn, while another request keeps the worker busy."""
    config = Config(hf_checkpoint=bench.corpus.model.name, worker_urls=(worker_url,), no_process_tuning=True)
    profile, server = Profile(), SlimeRouter(config)._server()

    async def after_turn(turn: int, size: int) -> None:
        sys.setprofile(profile if turn == workload.turns - 1 else None)

    with serving.bind("127.0.0.1", 0) as socket:
        url = f"http://127.0.0.1:{socket.getsockname()[1]}"
        served = asyncio.create_task(server.serve([socket]))
        while not server.started and not served.done():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        await play(bench.corpus, workload, url, next(bench.seeds))
        busy = asyncio.create_task(
            play(bench.corpus, replace(workload, turns=1, first_delay=2), url, next(bench.seeds))
        )
        await asyncio.sleep(0.2)
        await play(bench.corpus, workload, url, next(bench.seeds), after_turn)
        await busy
        server.should_exit = True
        await served
    return profile


def path(bench: Bench) -> None:
    rows: list[Row] = []
    with bench.worker() as worker:
        for kind in KINDS:
            profile = asyncio.run(_profile(bench, worker.wait().url, Workload(kind, clients=1, turns=3)))
            files = {code.co_filename for code in profile.calls}
            counts = {"functions": len(profile.calls), "calls and resumptions": profile.calls.total()}
            rows.append({"callers": kind, "source files": len(files), **counts, "frames deep": profile.deepest})
            bench.target(f"Source files that a turn runs through, {kind}", len(files), MOST_FILES)
            bench.target(f"Frames deep that a turn waits, {kind}", profile.deepest, MOST_FRAMES)
    bench.tables["The path of a turn"] = rows
