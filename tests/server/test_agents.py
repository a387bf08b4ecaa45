"""One agent cannot abort, write into or reward another's rollout, or make a worker fetch anything."""

import asyncio
import base64

import pytest
from starlette.responses import RedirectResponse, Response

from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.sharding import shard_of
from slime_router.fleet.rids import Rids
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import HOLD, IMAGE_TOKEN
from tests.protocols.test_chat_images import seeing

CHAT = "/v1/chat/completions"


async def key_of(router, session="s"):
    return {"x-api-key": (await router.open(session))["key"]}


@pytest.mark.parametrize(
    ("in_flight", "rid", "is_allowed"),
    [
        (["x_10", "y"], "x_2", True),
        (["x_10", "y"], "x_1", False),
        (["x_1", "y"], "x_10", False),
        (["x_1"], "x_1", False),
        ([], "~", False),
        ([], "slime", False),
        ([], "slime-router-1", False),
    ],
)
def test_no_rid_at_a_worker_begins_another(in_flight, rid, is_allowed):
    rids = Rids()
    for other in in_flight:
        rids.add(other)
    assert rids.allow(rid) is is_allowed


@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("how", ["leaves", "is aborted"])
async def test_one_request_ends_no_other_whatever_its_rid(router, worker, comes_first, how):
    async def start(rid):
        call, count = asyncio.ensure_future(router.generate([500], rid=rid)), worker.running
        await until(lambda: worker.running > count)
        return call

    worker.improvise = lambda generation: [HOLD]
    rids = ["c", "c1", "c_x", None] if comes_first else ["c1", "c_x", None, "c"]
    calls = {rid: await start(rid) for rid in rids}
    short = calls.pop("c")
    if how == "leaves":
        short.cancel()
    else:
        (await router.post("/abort_request", {"rid": "c"})).ok
    await until(lambda: len(router.pipeline.in_flight) < 4 and worker.running < 4)
    worker.released = True
    replies = {rid: await call for rid, call in calls.items()}
    assert ({finish(reply) for reply in replies.values()}, replies["c1"]["meta_info"]["id"]) == ({"stop"}, "c1")


async def test_an_agent_does_not_choose_its_rid_at_the_worker(router, worker):
    reply = await router.generate("Q", rid="c", headers=await key_of(router))
    assert (reply["meta_info"]["id"], worker.last["rid"].startswith("c")) == ("c", False)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"input_ids": [500], "messages": []}),
        ("/generate", {"text": "Q", "sampling_params": {"max_new_tokens": 0}}),
        ("/generate", {"text": "Q", "session_params": {"id": "x"}}),
        ("/generate", {"text": "Q", "custom_logit_processor": "code"}),
        ("/generate", {"text": "Q", "bootstrap_host": "127.0.0.1"}),
        ("/generate", {"text": "Q", "image_data": "/tmp/cat.png"}),
        ("/generate", {"text": "Q", "video_data": [{"url": "http://127.0.0.1:9/cat.mp4"}]}),
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "custom_logit_processor": "code"}),
    ],
)
async def test_an_agent_gets_nothing_past_the_recording(router, worker, path, body):
    assert (await router.post(path, body, await key_of(router))).status == 403
    assert worker.received(path) == []


def look_at(url, *earlier):
    first = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return {"messages": [first, *earlier]}


async def test_an_agents_image_comes_only_from_a_host_that_the_operator_names(rig):
    worker, host = await rig.worker(seeing("smolvlm")), await rig.worker()
    host.routes = {"/cat.png": Response(b"CAT"), "/away.png": RedirectResponse("/cat.png")}
    router = await rig.router(worker)
    answer = await router.post(CHAT, look_at(f"{host.url}/cat.png"), await key_of(router))
    assert (answer.status, "--image-hosts" in answer.message, host.calls) == (403, True, [])
    router = await rig.router(worker, image_hosts=(host.url.removeprefix("http://"),))
    key = await key_of(router)
    (await router.post(CHAT, look_at(f"{host.url}/cat.png"), key)).ok
    assert worker.last["image_data"] == ["data:image/png;base64,Q0FU"]
    for url, status in ((f"{host.url}/away.png", 400), (f"{worker.url}/cat.png", 403)):
        assert (await router.post(CHAT, look_at(url), key)).status == status


@pytest.mark.parametrize("by", ["path", "url", "a path that only the worker has"])
async def test_an_image_that_changes_behind_its_name_is_another(router, worker, tmp_path, by):
    name, text = f"{worker.url}/cat.png" if by == "url" else str(tmp_path / "cat.png"), IMAGE_TOKEN
    for content in (b"one", b"one", b"two"):
        worker.routes["/cat.png"] = Response(content)
        if by == "path":
            (tmp_path / "cat.png").write_bytes(content)
        text += (await router.generate(text, image_data=name))["text"] + "<|im_end|>And?"
    turns = [len(row["turns"]) for row in await router.rows()]
    if by in ("path", "url"):
        assert (turns, base64.b64decode(worker.last["image_data"].partition(",")[2])) == ([2, 1], b"two")
    else:
        assert (turns, worker.last["image_data"]) == ([1, 1, 1], name)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(("network", "is_trusted"), [("127.0.0.0/8", True), ("192.0.2.0/24", False)])
async def test_a_trainer_without_a_key_is_known_by_its_address(rig, worker, shards, network, is_trusted):
    [router, *_] = await rig.shards(worker, shards, admin_key="admin", api_key="shared", trusted_networks=(network,))
    session = next(name for name in map(str, range(9)) if shard_of(name, 2) == 1)
    reward = {"session_id": session, "reward": 1}
    assert (await router.send("Q", session)).status == (200 if is_trusted else 401)
    assert (await router.post("/rewards", reward, {"x-api-key": "shared"})).status == 403
    assert (await router.post("/rewards", reward, {"x-slime-router-forwarded": "1"})).status == 401
    assert (await router.post("/rewards", reward)).status == (200 if is_trusted else 401)


@pytest.mark.parametrize(
    "settings", [{"trusted_networks": ("10.0.0.1",)}, {"trusted_networks": ("head",), "admin_key": "a"}]
)
def test_trusted_networks_need_an_admin_key_and_addresses(settings):
    with pytest.raises(RouterError, match="--trusted-networks"):
        Config(**settings)
