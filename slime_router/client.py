"""Python clients for a router."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Generic, Literal, NamedTuple, Self, TypedDict, TypeVar, Unpack
from urllib.parse import quote

import httpx
import msgspec

from slime_router.config import key_header
from slime_router.errors import RouterError, message_in
from slime_router.export.collate import collate as collate  # It was released under this module too.
from slime_router.sessions import shard_of
from slime_router.web.urls import base_url

Json = dict[str, Any]
R = TypeVar("R")  # A reply, or something to await for one.


POLL_SECONDS = 0.1
MAX_GROUPS_A_PAGE = 1000


class Setup(TypedDict, total=False):
    """The fields of `PUT /sessions/{id}`."""

    group_id: str | int | None
    metadata: Any
    sampling_params: Mapping[str, Any]
    history: Literal["template", "append"]
    train: bool


class _Call(NamedTuple):
    method: str
    path: str
    session: str | None
    body: Any = None
    query: Json | None = None


def _given(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _plain(value: Any) -> Any:
    """Values as a trainer holds them: arrays and tensors, numpy's numbers, paths."""
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not all(type(item) is int for item in value):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _encode(body: Any) -> bytes:
    """NaN and Infinity become null."""
    return msgspec.json.encode(_plain(body), enc_hook=str)


def _query(query: Json) -> Json:
    """`metadata={"task": 7}` is `metadata.task=7`."""
    metadata = {f"metadata.{key}": value for key, value in (query.pop("metadata", None) or {}).items()}
    return _given(**query, **metadata)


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
            "headers": key_header(api_key) | {"Content-Type": "application/json"},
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
        content = None if call.body is None else _encode(call.body)
        return {"method": call.method, "url": url + call.path, "content": content, "params": call.query}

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
        tokens: Sequence[int] | None = None,
        train: bool | None = None,
    ) -> R:
        """Reward a session, a trajectory, a text or its tokens, which finishes its rollout."""
        target = _given(session_id=session_id, trajectory_id=trajectory_id, text=text, tokens=tokens)
        body = target | _given(reward=float(reward), group_id=group_id, metadata=metadata, train=train)
        return self._send(_Call("POST", "/rewards", session_id, body))

    def rewards(self, rewards: Iterable[Mapping[str, Any]]) -> R:
        """Many at once, each a body of `POST /rewards`."""
        return self._send(_Call("POST", "/rewards", None, list(rewards)))

    def fail(self, session_id: str, *, group_id: str | int | None = None, metadata: Any = None) -> R:
        """Finish an episode that has no reward, so that its group does not wait for it."""
        body = _given(session_id=session_id, failed=True, group_id=group_id, metadata=metadata)
        return self._send(_Call("POST", "/rewards", session_id, body))

    def open_session(self, session_id: str, **setup: Unpack[Setup]) -> R:
        """Begin a rollout. The reply has a `base_url` and a `key` for its agent."""
        return self._send(_Call("PUT", f"/sessions/{quote(session_id, safe='')}", session_id, setup))

    def suspend(self, session_id: str, *, suspended: bool = True) -> R:
        """Keep a session's generations off the workers, or let them go on."""
        return self._send(_Call("POST", "/suspend", session_id, {"session_id": session_id, "suspended": suspended}))

    def delete_session(self, session_id: str) -> R:
        return self._send(_Call("DELETE", f"/sessions/{quote(session_id, safe='')}", session_id))

    def page(self, **query: Any) -> R:
        """One reply of `GET /trajectories`. With `finished=True`, keep its `next_cursor` to take each rollout once."""
        return self._send(_Call("GET", "/trajectories", query.get("session_id"), query=_query(query)))


class Session(Generic[R]):
    """A client's calls, for one rollout."""

    def __init__(self, client: _Api[R], session_id: str | None) -> None:
        self._client = client
        self.id = session_id or uuid.uuid4().hex
        self.url = f"{client.url}/sessions/{quote(self.id, safe='')}"  # A base URL for an SDK.
        self.key: str | None = None  # Its own, if it was opened.

    def generate(self, text: str | None = None, **options: Any) -> R:
        return self._client.generate(text, session_id=self.id, **options)

    def retrieve(self, text: str, *, strict: bool = False) -> R:
        return self._client.retrieve(text, session_id=self.id, strict=strict)

    def reward(self, reward: float, *, group_id: str | int | None = None, metadata: Any = None) -> R:
        return self._client.reward(reward, session_id=self.id, group_id=group_id, metadata=metadata)

    def fail(self, *, group_id: str | int | None = None, metadata: Any = None) -> R:
        return self._client.fail(self.id, group_id=group_id, metadata=metadata)


class _Gathering:
    """The pages of `GET /groups` that one call has had so far."""

    def __init__(self, count: int, cursor: str | None, timeout: float | None, query: Json) -> None:
        if count < 1:
            raise RouterError("count must be at least 1")
        self._count = count
        self._query = _query(query)
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.result: Json = {"groups": [], "next_cursor": cursor, "more": True, "skipped": {}}

    @property
    def call(self) -> _Call:
        limit = min(self._count - len(self.result["groups"]), MAX_GROUPS_A_PAGE)
        return _Call("GET", "/groups", None, query=self._query | _given(limit=limit, cursor=self.result["next_cursor"]))

    def add(self, page: Json) -> float | None:
        """How long to wait before the next call, or None if there is to be none."""
        result = self.result
        skipped = {cause: count + result["skipped"].get(cause, 0) for cause, count in page["skipped"].items()}
        result |= page | {"groups": result["groups"] + page["groups"], "skipped": skipped}
        if len(result["groups"]) == self._count:
            return None
        if page["more"]:
            return 0
        return self._wait()

    def after(self, error: RouterError | httpx.TransportError) -> float | None:
        """A router that is restarting is waited for. Groups that have come are never lost to its error."""
        if isinstance(error, RouterError) and error.status != 503:
            if not self.result["groups"]:
                raise error
            return None
        wait = self._wait()
        if wait is None and not self.result["groups"]:
            raise error
        return wait

    def _wait(self) -> float | None:
        left = self._deadline - time.monotonic()
        return min(POLL_SECONDS, left) if left > 0 else None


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

    def groups(self, count: int, *, cursor: str | None = None, timeout: float | None = None, **query: Any) -> Json:
        """Wait for the next `count` groups of `GET /groups`. After `timeout` seconds, the reply has those so far."""
        gathering = _Gathering(count, cursor, timeout, query)
        while True:
            try:
                wait = gathering.add(self._send(gathering.call))
            except (RouterError, httpx.TransportError) as error:
                wait = gathering.after(error)
            if wait is None:
                return gathering.result
            time.sleep(wait)

    @contextmanager
    def session(
        self, session_id: str | None = None, *, delete: bool = False, open: bool = False, **setup: Unpack[Setup]
    ) -> Iterator[Session[Json]]:
        """With `open` or any `setup` it is opened first, and has a `key`. With `delete` it is forgotten at the end."""
        session = Session(self, session_id)
        if open or setup:
            session.key = self.open_session(session.id, **setup)["key"]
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

    async def groups(
        self, count: int, *, cursor: str | None = None, timeout: float | None = None, **query: Any
    ) -> Json:
        gathering = _Gathering(count, cursor, timeout, query)
        while True:
            try:
                wait = gathering.add(await self._send(gathering.call))
            except (RouterError, httpx.TransportError) as error:
                wait = gathering.after(error)
            if wait is None:
                return gathering.result
            await asyncio.sleep(wait)

    @asynccontextmanager
    async def session(
        self, session_id: str | None = None, *, delete: bool = False, open: bool = False, **setup: Unpack[Setup]
    ) -> AsyncIterator[Session[Awaitable[Json]]]:
        session = Session(self, session_id)
        if open or setup:
            session.key = (await self.open_session(session.id, **setup))["key"]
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
