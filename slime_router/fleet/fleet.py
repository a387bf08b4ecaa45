"""The set of workers, their health, and the fleet's weight version."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from radix.versions import Versions
from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.fleet.connection import Endpoint
from slime_router.fleet.upstream import Unreachable, Upstream
from slime_router.fleet.worker import EXTRAS, Role, RuntimeConfig, Worker, base_url
from slime_router.tasks import Background, Coalesced

logger = logging.getLogger(__name__)

MAX_WORKERS = 4096
# A worker that is down, stale or paused is checked this often, so that it is back in use at once.
RECHECK_SECONDS = 1.0
# How long a request or a joining worker waits for checks of other workers, one of which may hang.
CHECK_WAIT_SECONDS = 2.0
# Only an inference worker describes itself with one of these.
PROOF = ("model_path", "tokenizer_path", "served_model_name", "weight_version")
# SGLang looks at a request only once a pause is over. This one it then refuses, so it never samples.
PAUSE_PROBE = {"input_ids": [0], "sampling_params": {"max_new_tokens": 0, "temperature": -1}}
PAUSE_PROBE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 3600


class NotAWorker(Unreachable):
    """A server answers, but not as a worker that we may use."""


class Fleet:
    def __init__(self, config: Config, versions: Versions, on_join: Callable[[Worker], Awaitable[None]]) -> None:
        self.config, self.versions, self._on_join = config, versions, on_join
        self.upstream = Upstream(config.worker_api_key, config.worker_admin_key)
        self.background = Background()
        self.workers: dict[str, Worker] = {}
        self._checks: dict[Worker, Coalesced] = {}
        self._check_timeout = min(max(config.health_check_interval, 2), 20)
        self._starting = False

    async def start(self, workers: Iterable[tuple[str, Role | None, int | None, bool]]) -> None:
        # Until all have answered, the first one's version says nothing about the fleet's.
        self._starting = True
        await asyncio.gather(*(self.add(*worker) for worker in workers))
        self._starting = False
        self._settle()
        self.background.spawn(self._watch())

    async def close(self) -> None:
        await self.background.close()
        await self.upstream.close()
        for worker in self.workers.values():
            worker.generate.close()

    async def add(self, url: str, role: Role | None, bootstrap_port: int | None, remembered: bool) -> Worker:
        """Register a worker. One that does not answer yet is listed as down, and used once it does."""
        base = base_url(url)
        if (worker := self.workers.get(base)) is None:
            if len(self.workers) >= MAX_WORKERS:
                raise RouterError(f"the fleet is at its limit of {MAX_WORKERS} workers")
            worker = self.workers[base] = Worker(url, base, Endpoint(f"{base}/generate", self.upstream.headers))
            self._checks[worker] = Coalesced(partial(self._check, worker), self.background)
        worker.url, worker.declared_role, worker.declared_bootstrap_port = url, role, bootstrap_port
        worker.reported_version, worker.remembered = None, remembered
        await self.check([worker], wait=None)
        return worker

    def find(self, name: str) -> Worker | None:
        """A worker by id or by URL."""
        return next((w for w in self.workers.values() if name == w.id), None) or self.workers.get(base_url(name))

    def remove(self, worker: Worker) -> None:
        """Its requests in flight run to their end, and it is checked until they have."""
        del self.workers[worker.base]
        worker.generate.close()
        self._settle()

    def live(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.alive]

    async def check(self, workers: Iterable[Worker], wait: float | None = CHECK_WAIT_SECONDS) -> None:
        """Ask these workers, now, whether they are alive or paused and which version they have."""
        if checks := [self._checks[worker].request() for worker in workers if worker in self._checks]:
            await asyncio.wait(checks, timeout=wait)

    async def _watch(self) -> None:
        interval = self.config.health_check_interval
        while True:
            await asyncio.sleep(min(interval, RECHECK_SECONDS))
            for worker, check in list(self._checks.items()):
                if self.workers.get(worker.base) is not worker and not worker.attempts:
                    del self._checks[worker]
                    worker.generate.close()
                elif self._check_is_due(worker) and not check.busy:
                    check.request()

    def _check_is_due(self, worker: Worker) -> bool:
        if worker.state != "healthy" or worker.failures or worker.watchers:
            return True
        return time.monotonic() - worker.checked_at >= self.config.health_check_interval

    async def _info(self, worker: Worker, name: str) -> dict[str, Any]:
        for path in (f"/{name}", f"/get_{name}"):
            status, body = await self.upstream.call("GET", worker.base + path, timeout=self._check_timeout)
            if status >= 500:
                raise Unreachable(f"{path} answered {status}")
            if status in (401, 403):
                raise NotAWorker(f"{path} answered {status}: check --worker-api-key")
            if status == 200:
                try:
                    return msgspec.json.decode(body, type=dict[str, Any])
                except ValueError as error:
                    raise NotAWorker(f"{path} is not a JSON object: {error}") from None
        return {}

    async def _check(self, worker: Worker) -> None:
        # Never `/health`: on a paused worker it hangs for 20 s, and then leaves `/ready` failing.
        asked_at = worker.checked_at = time.monotonic()
        try:
            # In this order, so that a version which was set during a pause is known by the time the pause has ended.
            ready, _ = await self.upstream.call("GET", worker.base + "/ready", timeout=self._check_timeout)
            probing = worker.pause_probe is not None and not worker.pause_probe.done()
            info = await self._info(worker, "model_info")
            if not any(info.get(key) for key in PROOF):
                raise NotAWorker("/model_info does not name a model, so this is not an SGLang server")
            if not worker.alive:
                worker.config = _runtime_config(await self._info(worker, "server_info") | info)
        except Unreachable as error:
            self._failed(worker, error)
            return
        version = None if info.get("weight_version") is None else str(info["weight_version"])
        if not worker.alive:
            await self._join(worker, version)
        elif version is not None and (version != worker.reported_version or worker.failures):
            # Only a changed answer counts: after some updates `/model_info` goes on naming the old version.
            self.observe(worker, version, asked_at)
        worker.reported_version, worker.failures, worker.problem = version, 0, None
        worker.reports_pause = ready != 404
        paused = ready == 503 if worker.reports_pause else worker.paused and probing
        if worker.paused and not paused:
            worker.resumed_at = time.monotonic()
        worker.paused = paused

    async def check_paused(self, workers: Collection[Worker]) -> None:
        """As `check`, and find out even whether a worker without `/ready` is paused. That can take a second."""
        await asyncio.gather(*(self._probe_pause(worker) for worker in workers if not worker.reports_pause))
        await self.check(workers)

    async def _probe_pause(self, worker: Worker) -> None:
        """A worker that answers its checks but holds the probe is paused, until it answers the probe too."""
        if worker.pause_probe is None or worker.pause_probe.done():
            worker.pause_probe = self.background.spawn(self._send_probe(worker))
        probe = worker.pause_probe
        # Twice, since a worker that is only busy answers the probe about when it answers a check.
        for _ in range(2):
            await asyncio.wait([probe], timeout=PAUSE_PROBE_SECONDS / 2)
            if probe.done():
                return
            await self.check([worker], wait=None)
        if not probe.done() and not worker.failures:
            worker.paused = True

    async def _send_probe(self, worker: Worker) -> None:
        with suppress(Unreachable):  # Its checks will say so.
            await self.upstream.call("POST", worker.base + "/generate", PAUSE_PROBE, LONGEST_PAUSE_SECONDS)
        if worker.paused:
            self.background.spawn(self.check([worker]))

    async def _join(self, worker: Worker, version: str | None) -> None:
        await self._on_join(worker)
        await self.check(self.live())
        kept_its_weights = version == worker.version
        worker.version, worker.version_at = version or worker.version, time.monotonic()
        for other in self.live():
            other.caught_up &= self.versions.rank(other.version) >= self.versions.rank(worker.version)
        worker.alive, worker.caught_up = True, False
        self._settle(kept_its_weights)
        logger.info("worker %s is up, at weight version %s", worker.url, worker.version)
        self._warn_if_stale(worker)

    def _failed(self, worker: Worker, error: Unreachable) -> None:
        worker.failures += 1
        worker.problem = str(error)
        given_up = worker.failures >= self.config.health_check_failure_threshold
        if worker.failures == 1 or (worker.alive and given_up):
            logger.warning("worker %s failed %d health check(s): %s", worker.url, worker.failures, error)
        if worker.alive and (given_up or error.refused or isinstance(error, NotAWorker)):
            worker.alive = False
            self._settle()
        if given_up:
            for end in list(worker.attempts):
                end("it stopped answering health checks")

    async def suspect(self, worker: Worker) -> None:
        """A request failed on this worker. It may be dead, or have restarted with other weights."""
        worker.reported_version = None
        await self.check([worker])

    def observe(self, worker: Worker, version: str, asked_at: float) -> None:
        """Note the version in an answer to something asked at `asked_at`."""
        if version == worker.version:
            return
        went_back = self.versions.rank(worker.version) > self.versions.rank(version)
        if went_back and asked_at <= worker.version_at:
            return  # Only a slow reply from before the update.
        worker.version, worker.version_at = version, time.monotonic()
        worker.caught_up &= not went_back
        self._settle()
        if went_back:
            self._warn_if_stale(worker)
            for other in self.live():
                other.reported_version = None
                self._checks[other].request()

    def _settle(self, rejoined: bool = False) -> None:
        live, versions = self.live(), self.versions
        if self._starting or not live:
            return
        had, newest = versions.current, max((worker.version for worker in live), key=versions.rank)
        if versions.rank(newest) < versions.rank(had) and not any(worker.caught_up for worker in live):
            versions.begin_epoch(newest)
            logger.warning("every live worker has gone back from version %s: epoch %d begins", had, versions.epoch)
        elif versions.advance(newest, rejoined):
            logger.warning("version %s is back, so that was an outage: epoch %d goes on", newest, versions.epoch)
            for worker in live:
                worker.caught_up = False
        for worker in live:
            worker.caught_up |= versions.rank(worker.version) == versions.rank(versions.current)

    def _warn_if_stale(self, worker: Worker) -> None:
        if not worker.caught_up and not self._starting:
            logger.warning(
                "worker %s has version %s and gets no requests until it has the fleet's, %s",
                *(worker.url, worker.version, self.versions.current),
            )

    def epoch_of(self, version: str, began_in: int) -> int:
        """The epoch of tokens from a request that began in epoch `began_in`, which a relaunch may have ended since."""
        return self.versions.epoch if self.versions.reached(version) else began_in


def _runtime_config(info: dict[str, Any]) -> RuntimeConfig:
    config = RuntimeConfig(extras={key: info[key] for key in EXTRAS if key in info})
    for field in msgspec.structs.fields(config):
        if info.get(field.name) is not None and field.name != "extras":
            try:
                setattr(config, field.name, msgspec.convert(info[field.name], field.type))
            except msgspec.ValidationError:
                logger.warning("ignoring a worker's %s of %r", field.name, info[field.name])
    return config
