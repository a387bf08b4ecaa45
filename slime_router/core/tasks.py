"""Small tools for work on the event loop."""

import asyncio
import logging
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
        if not task.cancelled() and task.exception():
            logger.error("a background task failed", exc_info=task.exception())

    async def close(self) -> None:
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
