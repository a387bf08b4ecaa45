"""The client whose calls are awaited."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, Unpack

import httpx

from slime_router.client.calls import (
    CONTINUE,
    PAUSE,
    READY_POLL_SECONDS,
    WORKERS,
    Api,
    HttpCall,
    Session,
    image_call,
    require_success,
    result_of,
    shards_in,
    unless_it_has_ended,
    unless_unknown,
)
from slime_router.client.paging import RETRY_SECONDS, Gathering, next_cursor
from slime_router.core.errors import RouterError
from slime_router.core.rows import GroupPage, Row, RowPage
from slime_router.core.sampling import Json
from slime_router.core.session_settings import PolicyReward, SessionSetup


class AsyncClient(Api[Awaitable[Json]]):
    """`Client`, to be awaited."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:30000",
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        owner_key: str | None = None,
    ) -> None:
        super().__init__(url, api_key, timeout, owner_key)
        self._http = httpx.AsyncClient(**self._options)

    async def send(self, call: HttpCall) -> Any:
        if call.session and self._shards is None:
            self._shards = shards_in(await self._http.get(self.url + "/health"))
        try:
            return result_of(await self._http.request(**self._request(call)), call.raw)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            self._shards = None
            return result_of(await self._http.request(**self._request(call._replace(session=None))), call.raw)

    async def page(self, **query: Any) -> RowPage:
        """One reply of `GET /trajectories`. With `finished=True`, keep its `next_cursor` to take each rollout once."""
        page: RowPage = await self.send(self._page_call(query))
        if "more" in page:
            self._note_page(query, page["next_cursor"])
        return page

    async def done(self) -> None:
        """Say that the trainer has used every page that this client has read, so that the store may drop them."""
        for call in self._confirmations():
            await self.send(call)

    async def publish(self, path: str | os.PathLike[str], version: str | int) -> None:
        """Have every worker load these weights. What was running goes on afterwards, even if that fails."""
        try:
            await self.send(PAUSE)
            require_success(await self.send(self._update_call(path, version)))
        finally:
            await self.send(CONTINUE)

    async def wait_until_ready(self, timeout: float = 900, *, frozen_model: str | None = None) -> None:
        """Until the router answers, and has a healthy worker: for the policy, and for any `frozen_model`."""
        deadline = time.monotonic() + timeout
        while True:
            workers = None
            with suppress(httpx.TransportError):
                workers = await self.send(WORKERS)
            if self._has_worker(workers, frozen_model, deadline):
                return
            await asyncio.sleep(READY_POLL_SECONDS)

    async def image(self, digest: str) -> bytes:
        """The file of one of the `images` of a row's turns."""
        return bytes(await self.send(image_call(digest)))

    async def trajectories(self, **query: Any) -> AsyncIterator[Row]:
        """Every row that passes the filters of `GET /trajectories`."""
        while True:
            page = await self.page(**query)
            for row in page["trajectories"]:
                yield row
            query["cursor"] = next_cursor(page)
            if query["cursor"] is None:
                return

    async def groups(
        self, count: int, *, cursor: str | None = None, timeout: float | None = None, **query: Any
    ) -> GroupPage:
        """Wait for the next `count` groups of `GET /groups`. It has fewer after `timeout` seconds, or if `ended`."""
        gathering = Gathering(count, cursor, timeout, self._timeout, query)
        while True:
            try:
                if not gathering.add(await self.send(gathering.call)):
                    break
            except (RouterError, httpx.TransportError) as error:
                if not gathering.retries(error):
                    break
                await asyncio.sleep(RETRY_SECONDS)
        self._note_page(query, gathering.result["next_cursor"])
        return gathering.result

    @asynccontextmanager
    async def session(
        self,
        session_id: str | None = None,
        *,
        delete: bool = False,
        open: bool | None = None,
        policy_reward: PolicyReward = "lowest",
        **setup: Unpack[SessionSetup],
    ) -> AsyncIterator[Session[Awaitable[Json]]]:
        """Open a session that only this client can reward. It has a `key` for its agent.

        Without any `setup`, an episode that is running under that id goes on instead. With `open=False` the session is
        only a name. With `delete` it is forgotten at the end.
        An exception that leaves the block ends the episode, as `fail` does.
        """
        session = Session(self._as_owner(setup.get("owner_key")), session_id, policy_reward)
        if open is None and not setup:
            open = session_id is None or not await self._is_running(session_id)
        if open or setup:
            session.key = (await session._open(setup))["key"]
        try:
            yield session
        except BaseException as error:
            if not delete:
                with unless_it_has_ended(session.id):
                    await session._end_after(error)
            raise
        finally:
            if delete:
                await session._delete()

    async def _is_running(self, session_id: str) -> bool:
        with unless_unknown():
            return not (await self.standing(session_id))["outcome"]
        return False

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
