"""What the runner's episodes and groups wait at: a limit on episodes, and the trainer's room for groups."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from msgspec.structs import replace

from slime_router.core.demand import Demand, RouterStatus
from slime_router.runner import pace
from slime_router.runner.machine import MachineReader
from slime_router.runner.retrying_client import RetryingClient

LOOK_SECONDS = 0.2
ADJUST_SECONDS = 1


class Limiter:
    def __init__(
        self,
        router: RetryingClient,
        status: RouterStatus,
        machine: MachineReader,
        concurrency: int | None,
        max_staleness: int | None,
    ) -> None:
        self.status = status
        self.running = 0  # Episodes.
        self._router = router
        self._machine = None if concurrency else machine
        self._limit = concurrency or pace.LEAST_AT_ONCE
        self._max_staleness = max_staleness
        self._line: deque[asyncio.Future[None]] = deque()
        self._promised = 0  # Episodes of groups that are still being opened.
        self._deadlines: dict[str, int] = {}  # Of the unfinished groups that train, by name.
        self._completed = 0  # Groups, ever,
        self._completed_before_status = 0  # and how many of them the router's status is sure to know of.
        self._sending = 0  # Those of them whose last reward is still on its way.
        self._requests_before = status.requests
        self._looks = 0  # That were answered.
        self._news = asyncio.Event()

    async def watch(self) -> None:
        adjusted_at = time.monotonic()
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            completed = self._completed - self._sending
            status = await self._router.look()
            if status:
                self.status, self._completed_before_status = status, completed
                self._looks += 1
            if self._machine and not self._router.trouble and time.monotonic() - adjusted_at >= ADJUST_SECONDS:
                adjusted_at = time.monotonic()
                self._limit = pace.next_limit(self._limit, self._conditions(self._machine))
            self.wake()

    async def status_now(self) -> RouterStatus:
        """From a look that began after this call."""
        looks = self._looks
        await self._until(lambda: self._looks > looks + 1)
        return self.status

    def _conditions(self, machine: MachineReader) -> pace.Conditions:
        status = self.status
        self._requests_before = min(self._requests_before, status.requests)  # The router may have restarted.
        are_calling = 2 * (status.requests - self._requests_before) >= self.running
        load = status.in_flight, status.queued, status.capacity
        return pace.Conditions(self.running, *load, are_calling, *machine.read(self.running), machine.most)

    def wake(self) -> None:
        while self._line and self.running < self._limit and not self._router.trouble:
            waiter = self._line.popleft()
            if not waiter.done():
                self.running += 1
                waiter.set_result(None)
        self._news.set()
        self._news = asyncio.Event()

    async def news(self) -> None:
        await self._news.wait()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.news()

    @property
    def _trainer(self) -> Demand:
        trainer = self.status.trainer
        return replace(trainer, ready=trainer.ready + self._completed - self._completed_before_status)

    @property
    def has_room(self) -> bool:
        """For the episodes of another group."""
        return not self._router.trouble and self.running + len(self._line) + self._promised < self._limit

    @property
    def is_ahead(self) -> bool:
        """Whether another group would be too old by the time that the trainer gets to it."""
        staleness = self._max_staleness
        return staleness is not None and pace.room_for_groups(self._trainer, staleness, len(self._deadlines)) < 1

    def begin_group(self, group: str, size: int, *, trains: bool, is_resumed: bool) -> None:
        """A group from an earlier start of the run may be of any age."""
        self._promised += size
        if trains:
            deadline = pace.last_usable_update(self.status.trainer, self._max_staleness or 0)
            self._deadlines[group] = self.status.trainer.updates if is_resumed else deadline

    def group_is_open(self, size: int) -> None:
        self._promised -= size

    @asynccontextmanager
    async def completing(self, group: str) -> AsyncIterator[None]:
        """Hold this while sending the reward that makes a group complete."""
        if group not in self._deadlines:
            yield
            return
        if self._max_staleness is not None:
            await self._until(
                lambda: pace.may_complete(self._trainer, self._deadlines[group], self._deadlines.values())
            )
        deadline = self._deadlines.pop(group)
        self._completed += 1
        self._sending += 1
        try:
            yield
        except Exception:
            self._deadlines[group] = deadline
            raise
        finally:
            self._sending -= 1

    @asynccontextmanager
    async def episode(self) -> AsyncIterator[None]:
        waiter = asyncio.get_running_loop().create_future()
        self._line.append(waiter)
        self.wake()
        try:
            await waiter
            yield
        finally:
            if not waiter.cancelled():
                self.running -= 1
            self.wake()
