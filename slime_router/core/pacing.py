"""Keeps each round of the event loop short, so that health checks and aborts get in however much work waits."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable


class Pacer:
    """Await `step` before any piece of work whose cost grows with its input."""

    HEAVY_BYTES = 150_000
    STEPS_PER_ROUND = 8
    SLICE_SECONDS = 0.004

    def __init__(self) -> None:
        self._heavy = asyncio.Lock()
        self._taken = 0
        self._waiting: deque[asyncio.Future[None]] = deque()  # Each belongs to a request in flight.

    async def step(self, size: int) -> None:
        """Light steps go a few to a round. Heavy ones go one to a round, in a line of their own."""
        if size > self.HEAVY_BYTES:
            async with self._heavy:
                await asyncio.sleep(0.001)  # After a sleep of 0, the step would run before what has arrived.
        elif self._taken < self.STEPS_PER_ROUND:
            if not self._taken:
                asyncio.get_running_loop().call_soon(self._next_round)
            self._taken += 1
        else:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append(turn)
            await turn

    async def go_on(self, size: int) -> None:
        """Before more work for a request that has just had a step. It waits again only if that work is heavy."""
        if size > self.HEAVY_BYTES:
            await self.step(size)

    async def run(self, steps: Iterable[object]) -> None:
        """Go through many small steps, each few milliseconds of which count as a heavy one."""
        began = time.monotonic()
        for _ in steps:
            if time.monotonic() - began > self.SLICE_SECONDS:
                await self.step(self.HEAVY_BYTES + 1)
                began = time.monotonic()

    def _next_round(self) -> None:
        self._taken = min(len(self._waiting), self.STEPS_PER_ROUND)
        for _ in range(self._taken):
            turn = self._waiting.popleft()
            if not turn.cancelled():
                turn.set_result(None)
        if self._taken:
            asyncio.get_running_loop().call_soon(self._next_round)
