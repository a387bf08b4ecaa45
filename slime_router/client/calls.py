"""The calls that both clients have, apart from how they are sent."""

import copy
import logging
import os
import secrets
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, Self, TypeVar, Unpack
from urllib.parse import quote

import httpx
import msgspec

from slime_router.core import array_pages
from slime_router.core.errors import RouterError, message_in
from slime_router.core.keys import key_header
from slime_router.core.sampling import Json
from slime_router.core.session_settings import PolicyReward, SessionSettings, SessionSetup
from slime_router.core.sharding import shard_of
from slime_router.core.urls import base_url

logger = logging.getLogger(__name__)
R = TypeVar("R")  # A reply, or something to await for one.


class HttpCall(NamedTuple):
    method: str
    path: str
    session: str | None
    body: Any = None
    query: Json | None = None
    raw: bool = False  # The reply is wanted as bytes, and not decoded.
    headers: dict[str, str] | None = None


PAUSE = HttpCall("POST", "/pause_generation", None, {"mode": "abort"})
CONTINUE = HttpCall("POST", "/continue_generation", None, {})
WORKERS = HttpCall("GET", "/workers", None)
READY_POLL_SECONDS = 0.25


def confirmation(reader: str, cursor: str) -> HttpCall:
    return HttpCall("POST", f"/readers/{quote(reader, safe='')}", None, {"cursor": cursor})


def image_call(digest: str) -> HttpCall:
    return HttpCall("GET", f"/images/{quote(digest, safe='')}", None, raw=True)


def given(**values: Any) -> Json:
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


def query_of(query: Json) -> Json:
    """`metadata={"task": 7}` is `metadata.task=7`."""
    metadata = {f"metadata.{key}": value for key, value in (query.pop("metadata", None) or {}).items()}
    return given(**query, **metadata)


def result_of(response: httpx.Response, raw: bool = False) -> Any:
    if response.is_error:
        raise RouterError(message_in(response.content), response.status_code)
    if response.headers.get("content-type") == array_pages.CONTENT_TYPE and not raw:
        return array_pages.read_page(response.content)
    return response.content if raw else msgspec.json.decode(response.content or b"{}")


def require_success(reply: Json) -> None:
    if reply.get("success") is False:
        raise RouterError(f"the update failed: {reply.get('message')}", 502)


def shards_in(health: httpx.Response) -> list[str] | None:
    """None while some shard is still starting."""
    if health.status_code == 503:
        return None
    return list(result_of(health).get("shards", []))


class Api(Generic[R]):
    """An error reply raises `RouterError`."""

    def __init__(self, url: str, api_key: str | None, timeout: float | None, owner_key: str | None) -> None:
        self.url = base_url(url)
        self.owner_key = owner_key or secrets.token_urlsafe()
        self._owns_all: Json = given(owner_key=owner_key)  # With a key that it was given, it owns whatever it opens.
        self._last_cursors: dict[tuple[str, str], str] = {}  # By reader, and by the kind of cursor.
        self._timeout = timeout
        self._shards: list[str] | None = None
        self._options: Json = {
            "headers": key_header(api_key) | {"Content-Type": "application/json"},
            "timeout": httpx.Timeout(timeout, connect=30),
            "limits": httpx.Limits(max_connections=None),
            "trust_env": False,
        }

    def send(self, call: HttpCall) -> R:
        raise NotImplementedError

    def _request(self, call: HttpCall) -> Json:
        url, shards = self.url, self._shards
        if shards and call.session:
            url = shards[shard_of(call.session, len(shards))]
        content = None if call.body is None else _encode(call.body)
        target = {"method": call.method, "url": url + call.path, "params": call.query}
        return target | {"content": content, "headers": call.headers}

    def _as_owner(self, owner_key: str | None) -> Self:
        """The same connections, under another owner's key."""
        if owner_key is None:
            return self
        other = copy.copy(self)
        other.owner_key = owner_key
        return other

    def _owners_call(self, method: str, path: str, session: str | None, body: Json) -> R:
        return self.send(HttpCall(method, path, session, {"owner_key": self.owner_key} | body))

    def _note_page(self, query: Json, cursor: str | None) -> None:
        """Remember the cursor for `done`. Only looking at pages makes nobody a reader."""
        is_readers = str(query.get("confirm", True)).lower() != "false" and not query.get("session_id")
        if cursor and is_readers:
            self._last_cursors[query.get("reader") or "trainer", cursor[0]] = cursor

    def _confirmations(self) -> list[HttpCall]:
        return [confirmation(reader, cursor) for (reader, _), cursor in self._last_cursors.items()]

    @staticmethod
    def _page_call(query: Json) -> HttpCall:
        return HttpCall("GET", "/trajectories", query.get("session_id"), query=query_of(query))

    @staticmethod
    def _update_call(path: str | os.PathLike[str], version: str | int) -> HttpCall:
        folder = os.path.abspath(path) if os.path.isdir(path) else os.fspath(path)  # Workers run in other folders.
        return HttpCall(
            "POST", "/update_weights_from_disk", None, {"model_path": folder, "weight_version": str(version)}
        )

    def _has_worker(self, workers: Json | None, frozen_model: str | None, deadline: float) -> bool:
        """`workers` is what the router lists, or None if it did not answer. Raises at the deadline."""
        listed = workers["workers"] + workers["frozen_workers"] if workers else []
        if {None, frozen_model} <= {worker.get("frozen_model") for worker in listed if worker["is_healthy"]}:
            return True
        if time.monotonic() < deadline:
            return False
        states = "; ".join(f"{one['url']} is {one['state']}: {one['problem']}" for one in listed[:8])
        why = states or ("it has no worker" if workers else "it does not answer")
        raise RouterError(f"the router at {self.url} is not ready: {why}", 503)

    def request(self, method: str, path: str, body: Any = None) -> R:
        """Any other route that answers JSON."""
        return self.send(HttpCall(method, path, None, body))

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
        body = given(text=text, input_ids=input_ids, sampling_params=sampling_params, session_id=session_id) | fields
        return self.send(HttpCall("POST", "/generate", session_id, body))

    def retrieve(self, text: str, *, session_id: str | None = None, strict: bool = False) -> R:
        """The tokens, logprobs and loss mask behind a text."""
        return self.send(
            HttpCall("POST", "/retrieve_from_text", session_id, given(text=text, session_id=session_id, strict=strict))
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
        parts: Mapping[str, float] | None = None,
        finish: bool = True,
        replace: bool = False,
    ) -> R:
        """Reward a session, a trajectory, a text or its tokens. Unless `finish` is false, that ends its rollout.

        A rollout that has ended takes another reward only with `replace`.
        """
        target = given(session_id=session_id, trajectory_id=trajectory_id, text=text, tokens=tokens)
        labels = given(group_id=group_id, metadata=metadata, train=train)
        body = target | labels | given(reward=float(reward), parts=parts, finish=finish, replace=replace)
        return self._owners_call("POST", "/rewards", session_id, body)

    def rewards(self, rewards: Iterable[Mapping[str, Any]]) -> R:
        """Many at once, each a body of `POST /rewards`."""
        return self.send(HttpCall("POST", "/rewards", None, [{"owner_key": self.owner_key, **one} for one in rewards]))

    def fail(
        self,
        session_id: str,
        *,
        group_id: str | int | None = None,
        metadata: Any = None,
        policy_reward: PolicyReward = "lowest",
    ) -> R:
        """End an episode that went wrong, so that its group does not wait. The reply's `fault` says whose it was.

        After a reply that was cut off, malformed or too long it is the policy's: the episode gets `policy_reward`, and
        trains. Otherwise, or if that is None, it gives no row.
        """
        body = given(session_id=session_id, failed=True, group_id=group_id, metadata=metadata)
        if policy_reward != "lowest":
            body["policy_reward"] = policy_reward
        return self._owners_call("POST", "/rewards", session_id, body)

    def open_session(self, session_id: str, **setup: Unpack[SessionSetup]) -> R:
        """Begin a rollout. The reply has a `base_url` and a `key` for its agent."""
        return self.send(HttpCall("PUT", f"/sessions/{quote(session_id, safe='')}", session_id, self._owns_all | setup))

    def standing(self, session_id: str, *, messages: bool = False) -> R:
        """How a session's latest episode stands, such as its `outcome` and `turns`. `messages` adds a `transcript`."""
        query = {"messages": True} if messages else None
        return self.send(HttpCall("GET", f"/sessions/{quote(session_id, safe='')}", session_id, query=query))

    def suspend(self, session_id: str, *, suspended: bool = True) -> R:
        """Keep a session's generations off the workers, or let them go on."""
        return self._owners_call("POST", "/suspend", session_id, {"session_id": session_id, "suspended": suspended})

    def delete_session(self, session_id: str) -> R:
        return self._owners_call("DELETE", f"/sessions/{quote(session_id, safe='')}", session_id, {})

    def open_group(self, group_id: str | int, size: int, *, spare: int = 0, **setup: Unpack[SessionSettings]) -> R:
        """Begin a group. The reply's `sessions` has a `session_id`, a `base_url` and a `key` for each agent."""
        body = {"group_id": group_id, "size": size, "spare": spare, **self._owns_all, **setup}
        return self.send(HttpCall("PUT", f"/groups/{quote(str(group_id), safe='')}", None, body))

    def close_group(self, group_id: str | int) -> R:
        """Complete a group now, with the rollouts that have finished."""
        return self._owners_call("POST", f"/groups/{quote(str(group_id), safe='')}/close", None, {})

    def open_groups(self, **query: Any) -> R:
        """The groups that are not complete, and whom each waits for."""
        return self.send(HttpCall("GET", "/groups/open", None, query=query_of(query)))

    def open_sessions(self, **query: Any) -> R:
        """The sessions whose episode has not ended."""
        return self.send(HttpCall("GET", "/sessions", None, query=query_of(query)))


class Session(Generic[R]):
    """A client's calls, for one rollout."""

    def __init__(self, client: Api[R], session_id: str | None, policy_reward: PolicyReward = "lowest") -> None:
        self._client = client
        self._policy_reward = policy_reward
        self.id = session_id or uuid.uuid4().hex
        self.url = f"{client.url}/sessions/{quote(self.id, safe='')}"  # A base URL for an SDK.
        self.key: str | None = None  # Its own, if it was opened.

    def generate(self, text: str | None = None, **options: Any) -> R:
        return self._client.generate(text, session_id=self.id, **options)

    def retrieve(self, text: str, *, strict: bool = False) -> R:
        return self._client.retrieve(text, session_id=self.id, strict=strict)

    def reward(
        self,
        reward: float,
        *,
        group_id: str | int | None = None,
        metadata: Any = None,
        parts: Mapping[str, float] | None = None,
        finish: bool = True,
        replace: bool = False,
    ) -> R:
        return self._client.reward(
            reward,
            session_id=self.id,
            group_id=group_id,
            metadata=metadata,
            parts=parts,
            finish=finish,
            replace=replace,
        )

    def _open(self, setup: SessionSetup) -> R:
        return self._client.open_session(self.id, **(setup | SessionSetup(owner_key=self._client.owner_key)))

    def _delete(self) -> R:
        return self._client.delete_session(self.id)

    def fail(self, *, group_id: str | int | None = None, metadata: Any = None) -> R:
        return self._client.fail(self.id, group_id=group_id, metadata=metadata, policy_reward=self._policy_reward)

    def _end_after(self, error: BaseException) -> R:
        """An interruption, such as Ctrl-C or a cancelled task, is never the policy's fault."""
        if isinstance(error, Exception):
            return self.fail()
        return self._client.fail(self.id, policy_reward=None)


@contextmanager
def unless_unknown() -> Iterator[None]:
    """Leaves the block if the router answers 404."""
    try:
        yield
    except RouterError as error:
        if error.status != 404:
            raise


@contextmanager
def unless_it_has_ended(session: str) -> Iterator[None]:
    """Use this to end an episode while another exception is on its way, which this must not hide."""
    try:
        yield
    except (RouterError, httpx.TransportError) as error:
        if getattr(error, "status", None) != 409:
            logger.warning("the episode of session %s could not be ended, so its group may wait: %r", session, error)
