"""A generation in flight, as the rest of the router sees it: something to find, to stop and to wake."""

import asyncio
from collections.abc import Collection, Iterator
from typing import Any

from slime_router.generate.attempt import Attempt
from slime_router.generation import GenerationRequest


class Job:
    def __init__(self, request: GenerationRequest) -> None:
        self.request = request  # Once it is prepared, the resolved one.
        self.rollout = 0  # Known once it is prepared.
        self.attempt: Attempt | None = None  # While one is running.
        self.stopped = False  # No further attempt may begin.
        self.client_left = False
        self._woken: asyncio.Future[None] | None = None

    async def wait(self, *events: asyncio.Future[Any]) -> None:
        """In the router, until one of the events, or until it is woken."""
        self._woken = asyncio.get_running_loop().create_future()
        await asyncio.wait([*events, self._woken], return_when=asyncio.FIRST_COMPLETED)
        self._woken = None

    def wake(self) -> None:
        if self._woken and not self._woken.done():
            self._woken.set_result(None)

    def stop(self) -> None:
        """Begin no further attempt."""
        self.stopped = True
        self.wake()

    def cut(self) -> None:
        """Stop now, with what has arrived."""
        self.stop()
        if self.attempt:
            self.attempt.end("it was cut off")

    def abandon(self) -> None:
        self.client_left = True
        self.cut()


class Jobs:
    """All that are in flight."""

    def __init__(self) -> None:
        self._all: set[Job] = set()
        self._by_rollout: dict[int, set[Job]] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._all)

    def add(self, job: Job) -> None:
        self._all.add(job)

    def assign(self, job: Job, rollout: int) -> None:
        job.rollout = rollout
        self._by_rollout.setdefault(rollout, set()).add(job)

    def remove(self, job: Job) -> None:
        self._all.remove(job)
        if job.rollout:
            self._by_rollout[job.rollout].remove(job)
            if not self._by_rollout[job.rollout]:
                del self._by_rollout[job.rollout]

    def of(self, rollout: int) -> Collection[Job]:
        return self._by_rollout.get(rollout, ())
