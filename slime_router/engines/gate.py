"""Holding back and aborting one worker's requests in the router, where the worker itself cannot."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Ticket:
    """One request's way through a `Gate`."""

    def __init__(self, gate: "Gate") -> None:
        self._gate = gate
        self._news = asyncio.Event()
        self._stop: Callable[[], object] | None = None
        self._last_version: str | None = None
        self.aborted = False

    @property
    def version(self) -> str | None:
        """The newest that can have sampled what has arrived for it."""
        if self.aborted:
            return self._last_version
        return self._gate.version

    async def may_run(self) -> bool:
        """Wait until the gate is open. False if the request was aborted first."""
        while self._gate.paused and not self.aborted:
            self._news.clear()
            await self._news.wait()
        return not self.aborted

    @contextmanager
    def stopped_by(self, stop: Callable[[], object]) -> Iterator[None]:
        """Within the block, an abort calls `stop`."""
        if self.aborted:
            raise ConnectionAbortedError
        self._stop = stop
        try:
            yield
        finally:
            self._stop = None

    def abort(self) -> None:
        self._last_version = self.version
        self.aborted = True
        self.wake()
        if self._stop:
            self._stop()

    def wake(self) -> None:
        self._news.set()


class Gate:
    def __init__(self) -> None:
        self.paused = False
        self.version: str | None = None  # Of a worker that cannot say, once the router has been told.
        self.tickets: dict[str, Ticket] = {}  # By rid.

    @contextmanager
    def ticket(self, rid: str) -> Iterator[Ticket]:
        self.tickets[rid] = Ticket(self)
        try:
            yield self.tickets[rid]
        finally:
            del self.tickets[rid]

    def abort(self, rid: str | None) -> None:
        """One request, or all."""
        if rid is None:
            for ticket in self.tickets.values():
                ticket.abort()
        elif rid in self.tickets:
            self.tickets[rid].abort()

    def resume(self) -> None:
        self.paused = False
        for ticket in self.tickets.values():
            ticket.wake()
