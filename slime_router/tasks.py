"""Small tools for work on the event loop."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Background:
    """Tasks that nobody awaits: kept alive, logged when they fail, and cancelled at shutdown."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("a background task failed", exc_info=error)

    async def close(self, grace: float = 0) -> None:
        if self._tasks and grace:
            await asyncio.wait(self._tasks, timeout=grace)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class Coalesced:
    """Serves many callers with few runs of `work`. Each gets a run that began after it asked."""

    def __init__(self, work: Callable[[], Awaitable[None]], background: Background) -> None:
        self._work, self._background = work, background
        self._running = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._next is not None or self._running.locked()

    def request(self) -> asyncio.Task[None]:
        if self._next is None:
            self._next = self._background.spawn(self._run())
        return self._next

    async def _run(self) -> None:
        async with self._running:
            self._next = None
            await self._work()


class Pacer:
    """Keeps each round of the event loop short, so that health checks and aborts get in however much work waits."""

    HEAVY_BYTES = 150_000
    STEPS_PER_ROUND = 8

    def __init__(self) -> None:
        self._heavy = asyncio.Lock()
        self._taken = 0
        self._waiting: deque[asyncio.Future[None]] = deque()  # Each belongs to a generation in flight.

    async def before(self, size: int) -> None:
        """Heavy steps go one to a round, in a line of their own."""
        if size > self.HEAVY_BYTES:
            async with self._heavy:
                await asyncio.sleep(0.001)

    async def step(self, size: int) -> None:
        """As `before`, and lighter steps go a few to a round."""
        if size > self.HEAVY_BYTES:
            await self.before(size)
        elif self._taken < self.STEPS_PER_ROUND:
            if not self._taken:
                asyncio.get_running_loop().call_soon(self._next_round)
            self._taken += 1
        else:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    def _next_round(self) -> None:
        self._taken = min(len(self._waiting), self.STEPS_PER_ROUND)
        for _ in range(self._taken):
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
        if self._taken:
            asyncio.get_running_loop().call_soon(self._next_round)
