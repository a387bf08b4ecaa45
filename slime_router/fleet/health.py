"""Checking one worker: whether it is alive, whether it is paused, and which weights it has."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from slime_router import engines
from slime_router.core.config import Config
from slime_router.core.errors import Exhausted, NotAWorker, Refused, Unfit, Unreachable
from slime_router.core.tasks import Coalesced
from slime_router.engines.base import Network
from slime_router.fleet.worker import Worker

logger = logging.getLogger(__name__)

# A worker that holds a probe for this long, while it answers its checks, is paused.
PAUSE_PROBE_SECONDS = 1.0


class HealthObserver(Protocol):
    admit: Callable[[Worker], Awaitable[None]]

    async def joined(self, worker: Worker, version: str | None) -> None: ...
    def missed(self, worker: Worker) -> None: ...
    def left(self, worker: Worker) -> None: ...
    def observe(self, worker: Worker, version: str, asked_at: float) -> None: ...
    def observe_adapters(self, worker: Worker, adapters: dict[str, str]) -> None: ...


class HealthCheck:
    def __init__(self, worker: Worker, config: Config, network: Network, fleet: HealthObserver) -> None:
        self._worker = worker
        self._config = config
        self._network = network
        self._fleet = fleet
        self._runs = Coalesced(self._check, network.background)
        self._checked_at = -math.inf
        self._load_asked_at = -math.inf
        self._waits = Coalesced(self._until_running, network.background)
        self._pause_probe: asyncio.Task[None] | None = None

    def request(self) -> asyncio.Task[None]:
        """A check that begins after this call."""
        return self._runs.request()

    @property
    def due(self) -> bool:
        """A worker that is down, stale or paused is always due, so that it is back in use at once."""
        worker = self._worker
        if self._runs.busy:
            return False
        if worker.state != "healthy" or worker.failures:
            return True
        if any(attempt.watches_version for attempt in worker.attempts.values()):
            return True
        return time.monotonic() - self._checked_at >= self._config.health_check_interval

    async def _check(self) -> None:
        worker = self._worker
        asked_at = self._checked_at = time.monotonic()
        was_probing = self._probing
        try:
            if not worker.alive:
                await self._identify()
            status = await worker.engine.status()
            if not worker.alive:
                await self._fleet.admit(worker)
        except Unreachable as error:
            self._failed(error)
            return
        except Exhausted as error:
            logger.warning("worker %s is not checked this time: %s", worker.url, error)
            return
        finally:
            worker.registration.proxied_state = None  # A worker that was out of sight may have restarted.
        if not worker.alive:
            await self._fleet.joined(worker, status.version)
        elif status.version is not None and (status.version != worker.reported_version or worker.failures):
            # Only a changed answer counts: after some updates a worker's status goes on naming the old version.
            self._fleet.observe(worker, status.version, asked_at)
        worker.reported_version = status.version
        worker.failures = 0
        worker.problem, worker.is_unfit = None, False
        if status.adapters is not None and status.adapters != worker.adapters:
            self._fleet.observe_adapters(worker, status.adapters)
        worker.reports_pause = status.paused is not None
        still_holds_probe = worker.paused and was_probing
        self._set_paused(still_holds_probe if status.paused is None else status.paused)
        self.renew_load(self._config.health_check_interval)

    def renew_load(self, older_than: float) -> None:
        """Ask in the background: requests wait for checks, but must not wait for this."""
        if time.monotonic() - self._load_asked_at >= older_than:
            self._load_asked_at = time.monotonic()
            self._network.background.spawn(self._ask_load())

    async def _ask_load(self) -> None:
        try:
            self._worker.reported_load = await self._worker.engine.load()
        except (Unreachable, Exhausted):
            self._worker.reported_load = None

    async def _identify(self) -> None:
        """What listens at its address may have changed while it was down."""
        worker, registration = self._worker, self._worker.registration
        engine = await engines.detect(worker.address, self._network, registration.engine)
        engine.declared_bootstrap_port = registration.bootstrap_port
        if registration.proxied_state:
            engine.take_over(registration.proxied_state)
        previous, worker.engine = worker.engine, engine
        engine.config = previous.config
        await previous.close()
        worker.identified = True
        engine.config = await engine.read_config()

    def _set_paused(self, paused: bool) -> None:
        if self._worker.paused and not paused:
            self._worker.resumed_at = time.monotonic()
        if paused and not self._worker.paused:
            self._worker.paused_at = time.monotonic()
        self._worker.paused = paused

    def _failed(self, error: Unreachable) -> None:
        worker = self._worker
        worker.failures += 1
        worker.problem, worker.is_unfit = str(error), isinstance(error, Unfit)
        given_up = worker.failures >= self._config.health_check_failure_threshold
        if worker.failures == 1 or (worker.alive and given_up):
            logger.warning("worker %s failed %d health check(s): %s", worker.url, worker.failures, error)
        if not worker.alive and worker.failures == 1:
            self._fleet.missed(worker)
        if worker.alive and (given_up or isinstance(error, Refused | NotAWorker)):
            worker.alive = False
            self._fleet.left(worker)
        if given_up:
            if self._pause_probe:
                self._pause_probe.cancel()
            for attempt in list(worker.attempts.values()):
                attempt.end("it stopped answering health checks")

    @property
    def _probing(self) -> bool:
        return self._pause_probe is not None and not self._pause_probe.done()

    def until_running(self) -> asyncio.Task[None]:
        """Done once no pause or update holds the worker's requests, and its version since then is known."""
        return self._waits.request()

    async def _until_running(self) -> None:
        if await self.holds_requests():
            await asyncio.wait([self._probe()])
        await asyncio.wait([self.request()])

    def _probe(self) -> asyncio.Task[None]:
        if self._pause_probe is None or self._pause_probe.done():
            self._pause_probe = self._network.background.spawn(self._send_probe())
        return self._pause_probe

    async def holds_requests(self) -> bool:
        """Whether it is paused or loading weights. One that cannot say so counts as paused until it answers."""
        probe = self._probe()
        # Twice, since a worker that is only busy answers the probe about when it answers a check.
        for _ in range(2):
            await asyncio.wait([probe], timeout=PAUSE_PROBE_SECONDS / 2)
            if probe.done():
                return False
            await asyncio.wait([self.request(), probe], return_when=asyncio.FIRST_COMPLETED)
        if not (probe.done() or self._worker.failures or self._worker.reports_pause):
            self._set_paused(True)
        return not probe.done()

    async def _send_probe(self) -> None:
        with suppress(Unreachable):  # Its checks will say so.
            await self._worker.engine.wait_until_running()
        if self._worker.paused:
            self.request()
