"""Python clients for a router."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Generic, NamedTuple, Self, TypeVar
from urllib.parse import quote

import httpx

from slime_router.config import key_header
from slime_router.errors import RouterError, message_in
from slime_router.export.collate import collate as collate  # It was released under this module too.
from slime_router.sessions import shard_of
from slime_router.web.urls import base_url

Json = dict[str, Any]
R = TypeVar("R")  # A reply, or something to await for one.


class _Call(NamedTuple):
    method: str
    path: str
    session: str | None
    body: Json | None = None
    query: Json | None = None


def _given(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _result(response: httpx.Response) -> Any:
    if response.is_error:
        raise RouterError(message_in(response.content), response.status_code)
    return response.json()


def _shards(health: httpx.Response) -> list[str] | None:
    """None while some shard is still starting."""
    if health.status_code == 503:
        return None
    return list(_result(health).get("shards", []))


class _Api(Generic[R]):
    """The calls that both clients have. An error reply raises `RouterError`."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        self.url = base_url(url)
        self._shards: list[str] | None = None
        self._options: Json = {
            "headers": key_header(api_key),
            "timeout": httpx.Timeout(timeout, connect=30),
            "limits": httpx.Limits(max_connections=None),
            "trust_env": False,
        }

    def _send(self, call: _Call) -> R:
        raise NotImplementedError

    def _request(self, call: _Call) -> Json:
        url = self.url
        if self._shards and call.session:
            url = self._shards[shard_of(call.session, len(self._shards))]
        return {"method": call.method, "url": url + call.path, "json": call.body, "params": call.query}

    def generate(
        self,
        text: str | None = None,
        *,
        input_ids: Sequence[int] | None = None,
        sampling_params: Mapping[str, Any] | None = None,
        session_id: str | None = None,
        **fields: Any,
    ) -> R:
        """SGLang's `/generate`, not streamed. `fields` go into its body."""
        body = _given(text=text, input_ids=input_ids, sampling_params=sampling_params, session_id=session_id) | fields
        return self._send(_Call("POST", "/generate", session_id, body))

    def retrieve(self, text: str, *, session_id: str | None = None, strict: bool = False) -> R:
        """The tokens, logprobs and loss mask behind a text."""
        return self._send(
            _Call("POST", "/retrieve_from_text", session_id, _given(text=text, session_id=session_id, strict=strict))
        )

    def reward(
        self,
        reward: float,
        *,
        session_id: str | None = None,
        trajectory_id: str | None = None,
        text: str | None = None,
        group_id: str | int | None = None,
        metadata: Any = None,
    ) -> R:
        """Reward a session, a trajectory or a text, which finishes its rollout."""
        target = _given(session_id=session_id, trajectory_id=trajectory_id, text=text)
        body = target | _given(reward=float(reward), group_id=group_id, metadata=metadata)
        return self._send(_Call("POST", "/rewards", session_id, body))

    def delete_session(self, session_id: str) -> R:
        return self._send(_Call("DELETE", f"/sessions/{quote(session_id, safe='')}", session_id))

    def page(self, **query: Any) -> R:
        """One reply of `GET /trajectories`. With `finished=True`, keep its `next_cursor` to take each rollout once."""
        return self._send(_Call("GET", "/trajectories", query.get("session_id"), query=_given(**query)))


class Session(Generic[R]):
    """A client's calls, for one rollout."""

    def __init__(self, client: _Api[R], session_id: str | None) -> None:
        self._client = client
        self.id = session_id or uuid.uuid4().hex
        self.url = f"{client.url}/sessions/{quote(self.id, safe='')}"  # A base URL for an SDK.

    def generate(self, text: str | None = None, **options: Any) -> R:
        return self._client.generate(text, session_id=self.id, **options)

    def retrieve(self, text: str, *, strict: bool = False) -> R:
        return self._client.retrieve(text, session_id=self.id, strict=strict)

    def reward(self, reward: float, *, group_id: str | int | None = None, metadata: Any = None) -> R:
        return self._client.reward(reward, session_id=self.id, group_id=group_id, metadata=metadata)


def _next_cursor(page: Json) -> str | None:
    if not page.get("more", True):
        return None
    cursor: str | None = page["next_cursor"]
    return cursor


class Client(_Api[Json]):
    """Safe to share between threads. `timeout` is in seconds; by default a call may take any time."""

    def __init__(
        self, url: str = "http://127.0.0.1:30000", *, api_key: str | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(url, api_key, timeout)
        self._http = httpx.Client(**self._options)

    def _send(self, call: _Call) -> Any:
        if call.session and self._shards is None:
            self._shards = _shards(self._http.get(self.url + "/health"))
        try:
            return _result(self._http.request(**self._request(call)))
        except httpx.ConnectError:
            # Only the first address may be open to us; any shard forwards.
            return _result(self._http.request(**self._request(call._replace(session=None))))

    def trajectories(self, **query: Any) -> Iterator[Json]:
        """Every row that passes the filters of `GET /trajectories`."""
        while True:
            page = self.page(**query)
            yield from page["trajectories"]
            query["cursor"] = _next_cursor(page)
            if query["cursor"] is None:
                return

    @contextmanager
    def session(self, session_id: str | None = None, *, delete: bool = False) -> Iterator[Session[Json]]:
        """With `delete`, the router forgets the session when the block ends."""
        session = Session(self, session_id)
        try:
            yield session
        finally:
            if delete:
                self.delete_session(session.id)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient(_Api[Awaitable[Json]]):
    """`Client`, to be awaited."""

    def __init__(
        self, url: str = "http://127.0.0.1:30000", *, api_key: str | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(url, api_key, timeout)
        self._http = httpx.AsyncClient(**self._options)

    async def _send(self, call: _Call) -> Any:
        if call.session and self._shards is None:
            self._shards = _shards(await self._http.get(self.url + "/health"))
        try:
            return _result(await self._http.request(**self._request(call)))
        except httpx.ConnectError:
            return _result(await self._http.request(**self._request(call._replace(session=None))))

    async def trajectories(self, **query: Any) -> AsyncIterator[Json]:
        while True:
            page = await self.page(**query)
            for row in page["trajectories"]:
                yield row
            query["cursor"] = _next_cursor(page)
            if query["cursor"] is None:
                return

    @asynccontextmanager
    async def session(
        self, session_id: str | None = None, *, delete: bool = False
    ) -> AsyncIterator[Session[Awaitable[Json]]]:
        session = Session(self, session_id)
        try:
            yield session
        finally:
            if delete:
                await self.delete_session(session.id)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
