"""One request to one worker, or to a prefill and decode pair."""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from slime_router.errors import RouterError, WorkerError
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.policy import Route
from slime_router.fleet.upstream import Read, Unreachable, read_body, refuse_redirect
from slime_router.fleet.worker import Worker
from slime_router.rollout.reply import worker_error
from slime_router.rollout.request import Request

ABORT_SECONDS = 10


def _encode(body: dict[str, Any], ids: list[bytes]) -> list[bytes]:
    """A JSON body in pieces, so that a long prompt is copied only once on its way out."""
    fields, ids = msgspec.json.encode(body), list(filter(None, ids))
    return [fields[:-1], b',"input_ids":[', *ids[:-1], ids[-1][:-1], b"]}"] if ids else [fields]


class Attempt:
    def __init__(self, fleet: Fleet, route: Route, request: Request, used_before: Collection[Worker]) -> None:
        self._fleet, self.route, self._request = fleet, route, request
        # A worker aborts only an exact rid, so the client's own is sent wherever that is safe. It is not on a worker
        # that has had it from us for this generation, has it now, or may have kept state under it.
        rid = request.rid
        taken = any(w in used_before or rid in w.rids_in_use or rid in w.spoiled_rids for w in self.workers)
        self.suffix = f"-{os.urandom(8).hex()}" if taken else ""
        self.rid = rid + self.suffix
        self.began = time.monotonic()
        self.version = route.worker.version
        self.began_paused = route.worker.paused
        self.blamed = route.worker
        self.finished = False  # The worker has ended it, so there is nothing to abort.
        self._deadline: asyncio.Timeout | None = None
        self._ended: Exception | None = None

    @property
    def workers(self) -> list[Worker]:
        return [self.route.worker, self.route.prefill] if self.route.prefill else [self.route.worker]

    def end(self, why: str | Exception) -> None:
        """Stop waiting for the worker: `send` raises, and the worker is told to abort."""
        if self._deadline and not self._deadline.expired() and self._ended is None:
            self._ended = Unreachable(why) if isinstance(why, str) else why
            self._deadline.reschedule(0)

    async def abort(self) -> None:
        for worker in self.workers:
            with suppress(Unreachable):  # Then it has no generation left to abort, or health checks will notice.
                await self._fleet.upstream.call(
                    "POST",
                    f"{worker.base}/abort_request",
                    {"rid": self.rid},
                    ABORT_SECONDS,
                    self._fleet.upstream.admin_headers,
                )

    @asynccontextmanager
    async def send(self, body: dict[str, Any], ids: list[bytes]) -> AsyncIterator[Read]:
        """Yields the body of a 200. Raises `WorkerError` for any other, and `Unreachable` for none or a broken one."""
        route, endpoint, prefilling, connection = self.route, self.route.worker.generate, None, None
        body["rid"] = self.rid
        if route.prefill:
            body |= route.prefill.bootstrap | {"bootstrap_room": random.getrandbits(62)}
            twin = _encode(body | self._rank("routed_dp_rank") | {"stream": False}, ids)
            prefilling = self._fleet.background.spawn(self._prefill(route.prefill, twin))
        body |= self._rank("disagg_prefill_dp_rank" if route.prefill else "routed_dp_rank")
        for worker in self.workers:
            worker.attempts.add(self.end)
            worker.rids_in_use.add(self.rid)
            worker.watchers += self._request.mode == "update"
        route.holder.by_rank[route.rank] += 1
        try:
            async with asyncio.timeout(self._fleet.config.timeout) as self._deadline:
                connection = await endpoint.connect()
                connection.send(endpoint.request(*_encode(body, ids), routing_key=self._request.routing_key))
                await connection.head()
                refuse_redirect(connection.status, connection.headers.get(b"location", b"").decode("latin-1"))
                if connection.status != 200:
                    self.finished = not route.prefill
                    kind = connection.headers.get(b"content-type", b"text/plain").decode("ascii", "ignore")
                    raise worker_error(connection.status, await read_body(connection.read), kind)
                yield connection.read
        except OSError as error:
            if self._ended:
                raise self._ended from None
            if self._deadline and self._deadline.expired():
                raise RouterError(f"worker {route.worker.url} took longer than --timeout", 504) from None
            raise Unreachable(error) from None
        finally:
            if connection:
                connection.release()
            self._deadline = self._ended = None
            route.holder.by_rank[route.rank] -= 1
            for worker in self.workers:
                worker.attempts.discard(self.end)
                worker.rids_in_use.discard(self.rid)
                worker.watchers -= self._request.mode == "update"
                if not self.finished:
                    worker.spoil_rid(self.rid)
            if not self.finished:
                self._fleet.background.spawn(self.abort())
                if prefilling:
                    prefilling.cancel()

    def _rank(self, field: str) -> dict[str, int]:
        return {} if self.route.rank is None else {field: self.route.rank}

    async def _prefill(self, worker: Worker, body: list[bytes]) -> None:
        """If this fails, the decode server would wait for a KV cache that never comes."""
        failure: Unreachable | WorkerError
        try:
            upstream, key = self._fleet.upstream, self._request.routing_key.decode(errors="replace")
            headers = upstream.headers | ({"X-SMG-Routing-Key": key} if key else {})
            status, reply = await upstream.call("POST", worker.base + "/generate", b"".join(body), None, headers)
            if status == 200:
                return
            failure = worker_error(status, reply)
        except Unreachable as error:
            failure = error
        self.blamed = worker
        self.end(failure)
