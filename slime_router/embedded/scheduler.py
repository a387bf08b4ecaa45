"""Running generations step by step, through aborts, pauses and weight updates, as SGLang does."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Protocol

from slime_router.core.versions import DEFAULT
from slime_router.embedded.generation import RunningRequest, Sample, SamplingParams

logger = logging.getLogger(__name__)


class Sampler(Protocol):
    def check(self, sampling: SamplingParams) -> None: ...
    async def step(self, generations: Sequence[RunningRequest], version: str) -> list[Sample]: ...
    async def score(self, ids: Sequence[int], version: str) -> list[float]: ...
    async def load(self, path: str) -> None: ...


class Batcher:
    def __init__(
        self, engine: Sampler, max_running: int = 256, max_queued: int = 65_536, version: str = DEFAULT
    ) -> None:
        self.engine, self.max_running, self.max_queued, self.version = engine, max_running, max_queued, version
        self.running: list[RunningRequest] = []
        self.waiting: list[RunningRequest] = []
        self.held: list[RunningRequest] = []  # They came during a pause or an update, and aborts miss them.
        self.paused = False
        self._updating = asyncio.Lock()
        self._engine_in_use = asyncio.Lock()
        self._wake = asyncio.Event()

    def submit(self, generation: RunningRequest) -> None:
        if len(self.waiting) + len(self.held) + len(self.running) >= self.max_running + self.max_queued:
            generation.end({"type": "abort", "status_code": 503, "message": "The request queue is full."})
            return
        if self.paused or self._updating.locked():
            self.held.append(generation)
        else:
            self.waiting.append(generation)
        self._wake.set()

    def abort(self, prefix: str = "") -> None:
        for generation in self.running:
            generation.abort |= generation.rid.startswith(prefix)
        for generation in self.waiting + (self.running if self.paused else []):
            if generation.rid.startswith(prefix):
                generation.end({"type": "abort", "message": "Abort in waiting queue"})
        self._sweep()

    def _sweep(self) -> None:
        self.running, self.waiting, self.held = (
            [g for g in part if not g.finish] for part in (self.running, self.waiting, self.held)
        )

    async def pause(self, mode: str) -> None:
        if mode == "abort":
            self.abort()
        self.paused = True
        while any(generation.abort for generation in self.running):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        async with self._engine_in_use:
            pass

    def carry_on(self) -> None:
        self.paused = False
        self._wake.set()

    async def load(self, path: str, version: str | None) -> None:
        try:
            async with self._updating:
                while (self.running or self.waiting) and not self.paused:  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
                async with self._engine_in_use:
                    await self.engine.load(path)
                    self.version = version or self.version
        finally:
            self._wake.set()

    async def run(self) -> None:
        while True:
            self._sweep()
            if not self.paused:
                if not self._updating.locked():
                    self.waiting, self.held = self.waiting + self.held, []
                room = self.max_running - len(self.running)
                self.running, self.waiting = self.running + self.waiting[:room], self.waiting[room:]
            batch = [generation for generation in self.running if generation.abort or not self.paused]
            if batch:
                async with self._engine_in_use:
                    try:
                        await self._step(batch)
                    except Exception as error:  # Its requests get the error, and the worker lives on.
                        logger.exception("the engine failed")
                        for generation in batch:
                            generation.end(
                                {"type": "abort", "status_code": 500, "message": f"the engine failed: {error}"}
                            )
            else:
                await self._wake.wait()
                self._wake.clear()

    async def _admit(self, generation: RunningRequest) -> None:
        if not generation.queued:
            return
        generation.queued = False
        start = generation.body.get("logprob_start_len")
        if generation.body.get("return_logprob") and start is not None and start >= 0:
            logprobs = [None, *(await self.engine.score(generation.prompt, self.version))[start:]]
            generation.input_logprobs = [
                [p, token, None] for p, token in zip(logprobs, generation.prompt[start:], strict=False)
            ]
        if not generation.budget:
            generation.end({"type": "length", "length": 0})

    async def _step(self, batch: list[RunningRequest]) -> None:
        version = self.version
        for generation in batch:
            await self._admit(generation)
        batch = [generation for generation in batch if not generation.finish]
        if batch:
            for generation, sample in zip(batch, await self.engine.step(batch, version), strict=True):
                if not generation.finish:
                    generation.add(sample, version)
