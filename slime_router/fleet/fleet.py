"""The set of workers, and the weight version that they have between them."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence

from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.urls import base_url
from slime_router.core.versions import Epochs, Versions
from slime_router.engines import candidates, orders
from slime_router.engines.base import Control, Network
from slime_router.fleet.advice import Advice
from slime_router.fleet.events import Events
from slime_router.fleet.health import HealthCheck
from slime_router.fleet.worker import Registration, Worker

logger = logging.getLogger(__name__)

MAX_WORKERS = 4096
WATCH_SECONDS = 1.0
# How long a request or a joining worker waits for checks of other workers, one of which may hang.
CHECK_WAIT_SECONDS = 2.0
REFRESH_WAIT_SECONDS = 0.5
FRESH_LOAD_SECONDS = 2.0
# A connection may have been broken for this long when a busy router comes to see it.
NOTICE_SECONDS = 2.0


class Fleet:
    def __init__(
        self,
        config: Config,
        network: Network,
        versions: Versions,
        admit: Callable[[Worker], Awaitable[None]],
    ) -> None:
        """`admit` gets each worker that would join, and raises `OtherModel` to keep it out."""
        self.config = config
        self.network = network
        self.versions = versions
        self.workers: dict[str, Worker] = {}  # By address.
        self.advice = Advice()
        self.events = Events()
        self.on_left: Callable[[], object] = lambda: None
        self.admit = admit
        self._checks: dict[Worker, HealthCheck] = {}  # A removed worker's stays until its requests have ended.
        self._starting = False

    async def start(self, registrations: Sequence[Registration]) -> None:
        # Until all have answered, the first one's version says nothing about the fleet's.
        self._starting = True
        if registrations:
            adding = asyncio.ensure_future(self.add(registrations[0]))
            await asyncio.wait([adding], timeout=CHECK_WAIT_SECONDS)  # The first to join says which model it is.
            await asyncio.gather(adding, *map(self.add, registrations[1:]))
        self._starting = False
        self._settle_version()
        for worker in self.live():
            self._warn_if_stale(worker)
        self.network.background.spawn(self._watch())

    async def close(self) -> None:
        await self.network.close()
        for worker in self._checks:
            await worker.engine.close()

    async def add(self, registration: Registration) -> Worker:
        """Register a worker. One that does not answer yet is listed as down, and used once it does."""
        address = base_url(registration.url)
        kinds = candidates(address, registration.engine)
        if address not in self.workers:
            if len(self.workers) >= MAX_WORKERS:
                raise RouterError(f"the fleet is at its limit of {MAX_WORKERS} workers")
            new = Worker(address, registration, kinds[0](address, self.network))
            self.workers[address] = new
            self._checks[new] = HealthCheck(new, self.config, self.network, self)
        worker = self.workers[address]
        worker.registration = registration
        worker.engine.declared_bootstrap_port = registration.bootstrap_port
        if type(worker.engine) not in kinds:
            worker.alive = worker.identified = False
        worker.reported_version = None
        await self.check([worker], wait=None)
        return worker

    def find(self, name: str) -> Worker | None:
        """A worker by id or by URL."""
        for worker in self.workers.values():
            if worker.id == name:
                return worker
        return self.workers.get(base_url(name))

    def goes_with(self, worker: Worker, name: str) -> bool:
        """Whether a worker is the one with this name, or can make a pair with it."""
        named = self.find(name)
        if named is None:
            raise RouterError(f"X-Worker-Id names no worker: {name!r:.200}", 404)
        return worker is named or {worker.role, named.role} == {"prefill", "decode"}

    def remove(self, worker: Worker) -> None:
        """Its requests in flight run to their end."""
        del self.workers[worker.address]
        self.events.add("removed", f"Worker {worker.url} was removed.")
        self._settle_version()

    def live(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.alive]

    async def check(self, workers: Iterable[Worker], wait: float | None = CHECK_WAIT_SECONDS) -> None:
        """Ask these workers, now, whether they are alive or paused and which version they have."""
        checks = [self._checks[worker].request() for worker in workers if worker in self._checks]
        if checks:
            await asyncio.wait(checks, timeout=wait)

    @property
    def can_generate(self) -> bool:
        return any(worker.state == "healthy" for worker in self.workers.values())

    @property
    def paused_seconds(self) -> float:
        """The time for which no worker has generated because of a pause."""
        paused_at = [worker.paused_at for worker in self.workers.values() if worker.state == "paused"]
        return time.monotonic() - max(paused_at) if paused_at and not self.can_generate else 0.0

    async def refresh(self) -> None:
        """Learn of an update or a pause at the cost of one check: trainers send those to every worker."""
        worker = min(self.live(), key=lambda worker: (worker.failures, not worker.usable), default=None)
        if worker is None:
            return
        known = worker.version, worker.paused
        await self.check([worker], wait=REFRESH_WAIT_SECONDS)
        if (worker.version, worker.paused) != known:
            await self.check(self.live(), wait=REFRESH_WAIT_SECONDS)

    def renew_loads(self) -> None:
        for worker in self.live():
            self._checks[worker].renew_load(FRESH_LOAD_SECONDS)

    async def check_paused(self, workers: Collection[Worker]) -> bool:
        """As `check`. Returns whether any of them is paused or loading weights, which can take a second to tell."""
        await self.check(workers)
        if any(worker.paused and worker.reports_pause for worker in workers):
            return True
        checks = [self._checks[worker] for worker in workers if worker in self._checks]
        holding = await asyncio.gather(*(check.holds_requests() for check in checks))
        await self.check(workers)
        return any(holding) or any(worker.paused for worker in workers)

    def until_running(self, worker: Worker) -> asyncio.Task[None] | None:
        """None for a worker that is gone."""
        return self._checks[worker].until_running() if worker in self._checks else None

    async def suspect(self, worker: Worker) -> None:
        """A request failed on this worker. It may be dead, or have restarted with other weights."""
        worker.reported_version = None
        worker.suspicions += 1
        try:
            await self.check([worker])
        finally:
            worker.suspicions -= 1

    async def lost(self, worker: Worker) -> None:
        """A generation broke off. Had the worker restarted, the newest attempts could have reached its new process."""
        _resend_attempts(worker, since=time.monotonic() - NOTICE_SECONDS)
        await self.suspect(worker)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(min(self.config.health_check_interval, WATCH_SECONDS))
            for worker, check in list(self._checks.items()):
                was_removed = self.workers.get(worker.address) is not worker
                if was_removed and not worker.attempts:
                    del self._checks[worker]
                    await worker.engine.close()
                elif check.due:
                    check.request()

    async def joined(self, worker: Worker, version: str | None) -> None:
        """A worker that was down, or is new, has answered a check."""
        await self.check(self.live())
        kept_its_weights = version == worker.version
        if version and self.versions.rank(version) < self.versions.rank(worker.version):
            _resend_attempts(worker)
        worker.version = version or worker.version
        worker.version_at = time.monotonic()
        behind = [one for one in self.live() if self.versions.rank(one.version) < self.versions.rank(worker.version)]
        for other in behind:
            other.caught_up = False
        worker.alive = True
        worker.caught_up = False
        self.events.add("up", f"Worker {worker.url} is up, at version {worker.version}.")
        self._settle_version(rejoined=kept_its_weights)
        logger.info("worker %s is up, at weight version %s", worker.url, worker.version)
        for other in (worker, *behind):
            self._warn_if_stale(other)
        self.advice.on_join(worker, self.live())

    def missed(self, worker: Worker) -> None:
        """The worker is down, whether or not it has ever been up."""
        self.events.add("down", f"Worker {worker.url} is down: {worker.problem}")

    def left(self, worker: Worker) -> None:
        self.missed(worker)
        self.on_left()
        self._settle_version()

    def observe(self, worker: Worker, version: str, asked_at: float) -> None:
        """Note the version in a worker's answer to something asked at `asked_at`."""
        if version == worker.version:
            return
        went_back = self.versions.rank(worker.version) > self.versions.rank(version)
        if went_back and asked_at <= worker.version_at:
            return  # Only a slow reply from before the update.
        worker.version = version
        worker.version_at = time.monotonic()
        if went_back:
            worker.caught_up = False
            _resend_attempts(worker)
        self._settle_version()
        if worker in self._checks and version != worker.reported_version:
            # A check counts only if its answer changes, so it must see this version to see the worker go back from it.
            self._checks[worker].request()
        if went_back:
            self._warn_if_stale(worker)
            for other in self.live():  # They may all have restarted.
                other.reported_version = None
                self._checks[other].request()

    def observe_adapters(self, worker: Worker, listed: dict[str, str]) -> None:
        """Trainers load adapters behind our back too. Those that a worker has when it first answers are of one age."""
        adapters, before = self.versions.adapters, worker.adapters
        worker.adapters = listed
        for name, path in listed.items():
            if before is None or before.get(name) != path:
                adapters.see(name, path, counts=before is not None)
        for name in before or ():
            if not any(name in (other.adapters or ()) for other in self.workers.values()):
                adapters.unload(name)

    async def follow(self, control: Control, addresses: Collection[str], began: float, had: str) -> None:
        """Note what fleet control has done at these workers. It was sent at Unix time `began`, under version `had`."""
        version = orders.version_in(control)
        workers = [worker for address, worker in self.workers.items() if address in addresses]
        for worker in workers:
            if version and orders.is_late(control, worker.engine.proxied_state()):
                self.versions.note_told_late(had, version)
            worker.engine.follow(control)
            if orders.empties_cache(control):
                worker.salted_since.clear()
        await self.check(self.live())
        name, adapters = orders.adapter_in(control), self.versions.adapters
        if not (workers and name):
            return
        if control.path.endswith("/unload_lora_adapter"):
            adapters.unload(name)
        elif name not in adapters.loaded or adapters.loaded[name].time < began:  # Else a check has seen this load.
            adapters.load(name, next(((one.adapters or {}).get(name) for one in workers), None))

    def agree_on_epochs(self, others: Epochs) -> None:
        epoch = self.versions.epoch
        self.versions.agree_with(others)
        if self.versions.epoch != epoch:
            self.events.add("epoch", f"The fleet is in epoch {self.versions.epoch}, as another shard has seen.")

    def _settle_version(self, rejoined: bool = False) -> None:
        """The fleet's version is the newest among its live workers."""
        live, versions = self.live(), self.versions
        if self._starting or not live:
            return
        before, epoch = versions.current, versions.epoch
        newest = max((worker.version for worker in live), key=versions.rank)
        if versions.rank(newest) < versions.rank(before) and not any(worker.caught_up for worker in live):
            versions.begin_epoch(newest)
            logger.warning("every live worker has gone back from version %s: epoch %d begins", before, versions.epoch)
        elif versions.advance(newest, rejoined):
            logger.warning("version %s is back, so that was an outage: epoch %d goes on", newest, versions.epoch)
            for worker in live:
                worker.caught_up = False
        if versions.epoch != epoch:
            self.events.add(
                "epoch", f"The fleet went from version {before} to {newest}, and is in epoch {versions.epoch}."
            )
        elif newest != before:
            self.events.add("version", f"The fleet is at version {newest}.")
        for worker in live:
            if versions.rank(worker.version) == versions.rank(versions.current):
                worker.caught_up = True

    def _warn_if_stale(self, worker: Worker) -> None:
        if not worker.caught_up and not self._starting:
            why = f"has version {worker.version} and gets no requests until it has the fleet's, {self.versions.current}"
            logger.warning("worker %s %s", worker.url, why)
            self.events.add("stale", f"Worker {worker.url} {why}.")


def _resend_attempts(worker: Worker, since: float = -math.inf) -> None:
    """These attempts may have begun on older weights than we thought, which a reply without spans would hide."""
    if not worker.gives_spans:
        for attempt in list(worker.attempts.values()):
            if attempt.began > since:
                attempt.resend()
