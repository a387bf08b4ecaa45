"""Keys and limits."""

import asyncio
import logging

import pytest

from tests.harness.serving import until
from tests.harness.worker import HOLD

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
GUARDED = [
    ("POST", "/rewards"),
    ("GET", "/trajectories"),
    ("POST", "/retrieve_from_text"),
    ("GET", "/workers"),
    ("POST", "/add_worker"),
    ("DELETE", "/sessions/s"),
    ("GET", "/ui/data/overview"),
    ("GET", "/stats"),
    ("GET", "/metrics"),
    ("POST", "/abort_request"),
    ("POST", "/update_weights_from_disk"),
    ("POST", "/update_weights_from_tensor"),
    ("POST", "/_shard/_reward_here"),
    ("GET", "/generate"),
]
SPELLINGS = [
    "{}",
    "{}/",
    "/{}",
    "/sessions/s{}",
    "/generate/..{}",
    "/generate/%2e%2e{}",
    "/health/..{}",
    "/v1/models%2F..%2F..{}",
]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
async def locked(rig, worker):
    return await rig.router(worker, api_key="agent", admin_key="admin", worker_api_key="inner")


@pytest.mark.parametrize("path", ["/generate", "/sessions/s/generate", "/v1/chat/completions", "/v1/messages"])
async def test_generation_needs_a_key(locked, path):
    body = {"text": "Q"} if "generate" in path else CHAT
    for headers, status in (({}, 401), (bearer("no"), 401), (bearer("agent"), 200), ({"x-api-key": "admin"}, 200)):
        assert (await locked.post(path, body, headers)).status == status
    assert (await locked.get("/health")).status == 200


async def test_the_api_key_opens_nothing_else_however_it_is_spelled(locked, worker):
    calls = len(worker.calls)
    for method, path in GUARDED:
        for spelling in SPELLINGS:
            assert (await locked.request(method, spelling.format(path), {})).status == 401
            assert (await locked.request(method, spelling.format(path), {}, bearer("agent"))).status in (401, 403)
    assert len(worker.calls) == calls
    assert (await locked.get("/sessions/s//trajectories/", bearer("admin"))).status == 200


async def test_either_key_alone_guards_the_admin_routes(rig, worker):
    admin_only, api_only = await rig.router(worker, admin_key="admin"), await rig.router(worker, api_key="agent")
    assert [(await admin_only.send("Q")).status, (await admin_only.get("/trajectories")).status] == [200, 401]
    assert (await api_only.get("/trajectories", bearer("agent"))).status == 403


async def test_workers_get_their_own_key_and_never_a_clients(locked, worker):
    await locked.generate("Q", headers=bearer("agent"))
    await locked.post("/tokenize", {"prompt": "Q"}, bearer("admin") | {"x-api-key": "admin"})
    assert {headers[b"authorization"] for _, _, headers in worker.calls} == {b"Bearer inner"}
    assert not any(b"x-api-key" in headers for _, _, headers in worker.calls)


@pytest.mark.parametrize(("host", "warned"), [("127.0.0.1", False), ("0.0.0.0", True)])
async def test_an_open_bind_without_keys_is_warned_of(rig, caplog, host, warned):
    (await rig.router(host=host)).router._server()  # Made, but never run.
    assert ("anyone who can reach" in caplog.text) == warned


async def test_logs_name_the_request_and_the_session_but_hold_no_text_or_key(locked, worker, caplog):
    worker.answer(b"garbled")
    with caplog.at_level(logging.DEBUG, "slime_router"):
        await locked.generate("A secret prompt", "session-7", headers=bearer("agent"), rid="job-3")
    assert "rid=job-3 session='session-7'" in caplog.text
    assert not any(word in caplog.text for word in ("secret", "Bearer", "inner"))


def nested(depth):
    return b"[" * depth + b"]" * depth


@pytest.mark.parametrize(
    ("path", "body", "status", "flag"),
    [
        ("/generate", {"text": "x" * 2**20}, 413, "--max-body-mb"),
        ("/rewards", {"text": "x" * 2**20}, 413, "--max-body-mb"),
        ("/tokenize", {"prompt": "x" * 2**20}, 413, "--max-body-mb"),
        ("/generate", b'{"text": "a", "x": %b}' % nested(70), 400, "--max-nesting"),
        ("/generate", b'{"text": "a", "x": %b}' % nested(100_000), 400, "--max-nesting"),
        ("/v1/chat/completions", b'{"messages": %b}' % nested(70), 400, "--max-nesting"),
        ("/generate", {"text": ["a"] * 9}, 400, "--max-batch"),
        ("/generate", {"text": ["a"] * 3, "sampling_params": {"n": 3}}, 400, "--max-batch"),
        ("/v1/chat/completions", CHAT | {"n": 10**9}, 400, "--max-batch"),
        ("/generate", {"text": "a", "session_id": "s" * 513}, 400, "--max-session-id-length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_limit_is_named_with_its_flag(rig, worker, path, body, status, flag):
    answer = await (await rig.router(worker, max_body_mb=1, max_batch=8)).post(path, body)
    assert (answer.status, flag in answer.message, worker.received()) == (status, True, [])


async def test_a_body_without_a_length_is_bounded_too(rig, worker):
    async def chunks():
        for _ in range(20):
            yield b" " * 1000

    router = await rig.router(worker, max_body_mb=0.01)
    async with router.session.post(router.url + "/generate", data=chunks()) as reply:
        assert reply.status == 413


async def test_past_the_limit_in_flight_control_routes_still_answer(rig, worker):
    router = await rig.router(worker, max_in_flight=2)
    worker.improvise = lambda generation: [HOLD]
    calls = asyncio.gather(router.generate("a"), router.generate("b"))
    await until(lambda: worker.running == 2)
    answer = await router.send("c")
    assert (answer.status, "--max-in-flight" in answer.message, (await router.stats())["in_flight"]) == (429, True, 2)
    (await router.post("/abort_request", {"abort_all": True})).ok
    await calls


async def test_metric_labels_are_bounded(router):
    async def series():
        lines = (await router.get("/metrics")).content.decode().splitlines()
        return {line.rpartition(" ")[0] for line in lines if not line.startswith("#")}

    before = await series()
    for number in range(5):
        await router.generate("Q", f"session-{number}")
    assert await series() == before
    assert "slime_router_event_loop_lag_seconds_count" in before
