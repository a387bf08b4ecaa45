"""The client whose calls block."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, Unpack

import httpx

from slime_router.client.calls import (
    CONTINUE,
    PAUSE,
    READY_POLL_SECONDS,
    WORKERS,
    Api,
    Call,
    Session,
    require_success,
    result_of,
    shards_in,
    unless_it_has_ended,
)
from slime_router.client.paging import RETRY_SECONDS, Gathering, next_cursor
from slime_router.client.types import GroupPage, Json, Row, RowPage, Setup
from slime_router.errors import RouterError


class Client(Api[Json]):
    """Safe to share between threads. `timeout` is in seconds; by default a call may take any time."""

    def __init__(
        self, url: str = "http://127.0.0.1:30000", *, api_key: str | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(url, api_key, timeout)
        self._http = httpx.Client(**self._options)

    def _send(self, call: Call) -> Any:
        if call.session and self._shards is None:
            self._shards = shards_in(self._http.get(self.url + "/health"))
        try:
            return result_of(self._http.request(**self._request(call)))
        except (httpx.ConnectError, httpx.ConnectTimeout):
            # The shard may have moved, or only the first address be open to us. Any shard forwards.
            self._shards = None
            return result_of(self._http.request(**self._request(call._replace(session=None))))

    def page(self, **query: Any) -> RowPage:
        """One reply of `GET /trajectories`. With `finished=True`, keep its `next_cursor` to take each rollout once."""
        page: RowPage = self._send(self._page_call(query))
        return page

    def publish(self, path: str | os.PathLike[str], version: str | int) -> None:
        """Have every worker load these weights. What was running goes on afterwards, even if that fails."""
        try:
            self._send(PAUSE)
            require_success(self._send(self._update_call(path, version)))
        finally:
            self._send(CONTINUE)

    def wait_until_ready(self, timeout: float = 900, *, frozen_model: str | None = None) -> None:
        """Until the router answers, and has a healthy worker: for the policy, and for any `frozen_model`."""
        deadline = time.monotonic() + timeout
        while True:
            workers = None
            with suppress(httpx.TransportError):
                workers = self._send(WORKERS)
            if self._has_worker(workers, frozen_model, deadline):
                return
            time.sleep(READY_POLL_SECONDS)

    def image(self, digest: str) -> bytes:
        """The file of one of the `images` of a row's turns."""
        return bytes(self._send(self._image_call(digest)))

    def trajectories(self, **query: Any) -> Iterator[Row]:
        """Every row that passes the filters of `GET /trajectories`."""
        while True:
            page = self.page(**query)
            yield from page["trajectories"]
            query["cursor"] = next_cursor(page)
            if query["cursor"] is None:
                return

    def groups(self, count: int, *, cursor: str | None = None, timeout: float | None = None, **query: Any) -> GroupPage:
        """Wait for the next `count` groups of `GET /groups`. After `timeout` seconds, the reply has those so far."""
        gathering = Gathering(count, cursor, timeout, self._timeout, query)
        while True:
            try:
                if not gathering.add(self._send(gathering.call)):
                    return gathering.result
            except (RouterError, httpx.TransportError) as error:
                if not gathering.retries(error):
                    return gathering.result
                time.sleep(RETRY_SECONDS)

    @contextmanager
    def session(
        self,
        session_id: str | None = None,
        *,
        delete: bool = False,
        open: bool = False,
        policy_reward: float | None = 0.0,
        **setup: Unpack[Setup],
    ) -> Iterator[Session[Json]]:
        """With `open` or any `setup` it is opened first, and has a `key`. With `delete` it is forgotten at the end.

        An exception that leaves the block ends the episode, as `fail` does.
        """
        session = Session(self, session_id, policy_reward)
        if open or setup:
            session.key = (self.open_session(session.id, **setup))["key"]
        try:
            yield session
        except BaseException as error:
            if not delete:
                with unless_it_has_ended(session.id):
                    session._end_after(error)
            raise
        finally:
            if delete:
                self.delete_session(session.id)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
