"""One request to one worker, or to a prefill and decode pair."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Collection
from contextlib import ExitStack, asynccontextmanager, suppress

from slime_router.errors import PrefillFailed, RouterError, Unreachable, WorkerError
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.routes import Route
from slime_router.fleet.worker import InFlight, Worker
from slime_router.generation import GenerationRequest, new_rid
from slime_router.versions import DEFAULT


class Attempt:
    def __init__(self, fleet: Fleet, route: Route, request: GenerationRequest, used: Collection[Worker]) -> None:
        """`used` are the workers that this generation's earlier attempts went to."""
        self.route = route
        self.rid = _choose_rid(request, route, used)
        self.began = time.monotonic()
        self.version = route.worker.version
        self.adapter_load = fleet.versions.adapters.load_of(request.adapter)
        self.salt = ""
        if route.worker.engine.takes_salt and not request.own_salt:
            self.salt = _salt(self.version, fleet.versions.epoch, self.adapter_load if request.adapter else 0)
        # The oldest weights whose KV it can find.
        reader = route.prefill or route.worker
        self.kv_version = reader.salted_since.setdefault(request.own_salt or self.salt, self.version)
        self.began_paused = route.worker.paused
        self.blamed = route.worker  # If it fails.
        self.finished = False  # The worker has ended it, so there is nothing to abort.
        self.may_be_recalled = True
        self.recalled = False
        self._fleet = fleet
        may_end_unlabelled = request.stream and not route.worker.engine.streams_versions
        self._watches_version = request.on_abort in ("auto", "update") or may_end_unlabelled
        self._deadline: asyncio.Timeout | None = None
        self._why_ended = ""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Counts as load on the workers, and has them abort if the block ends before they have finished.

        Any failure comes out as `Unreachable` or a `RouterError`.
        """
        route, in_flight = self.route, InFlight(self.end, self.recall, self.began, self._watches_version)
        deadline = asyncio.timeout(self._fleet.config.timeout)
        try:
            with ExitStack() as load:
                for worker in route.workers:
                    load.enter_context(worker.running(self.rid, in_flight, route.rank))
                async with deadline:
                    self._deadline = deadline
                    yield
        except PrefillFailed as failure:
            self.blamed = route.prefill or route.worker
            raise failure.cause from None
        except WorkerError:
            self.finished = route.prefill is None
            raise
        except RouterError:
            self.finished = True  # Its engine refused it, and sent nothing.
            raise
        except OSError as error:
            if self._why_ended:
                raise Unreachable(self._why_ended) from None
            if deadline.expired():
                raise RouterError(f"worker {route.worker.url} took longer than --timeout", 504) from None
            raise Unreachable(str(error) or type(error).__name__) from None
        finally:
            self._deadline = None
            if not self.finished:
                for worker in route.workers:
                    worker.rids.spoil(self.rid)
                self.abort_soon()

    def end(self, why: str) -> None:
        """Stop waiting for the worker: the `running` block raises."""
        if self._deadline and not self._deadline.expired() and not self._why_ended:
            self._why_ended = why
            self._deadline.reschedule(0)

    def recall(self) -> None:
        if self.may_be_recalled:
            self.recalled = True
            self.end("the worker may have restarted")

    def abort_soon(self) -> None:
        self._fleet.network.background.spawn(self._abort())

    async def _abort(self) -> None:
        for worker in self.route.workers:
            with suppress(Unreachable):  # Then it has no generation left to abort, or health checks will notice.
                await worker.engine.abort(self.rid)


def _salt(version: str, epoch: int, adapter_load: int) -> str:
    """The load counts, since vLLM reuses the KV of an adapter that is loaded again under its name."""
    if (version, epoch, adapter_load) == (DEFAULT, 0, 0):
        return ""
    return f"{epoch}-{adapter_load}-{version}"


def _choose_rid(request: GenerationRequest, route: Route, used: Collection[Worker]) -> str:
    """A trainer may abort at the worker by its own rid, so that is sent wherever it can harm no other request."""
    is_new = all(worker not in used for worker in route.workers)
    rid = request.rid if is_new else f"{request.rid}-{os.urandom(8).hex()}"
    if not request.caller.is_agent and all(worker.rids.allow(rid) for worker in route.workers):
        return rid
    return f"{new_rid()}-{request.rid:.64}"  # Its end is for whoever searches the worker's log.
