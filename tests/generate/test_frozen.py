"""Frozen models: which fleet a worker may join, and calls that never train."""

import asyncio

import pytest
from starlette.responses import JSONResponse

from slime_router.models.identity import Identity, is_same_model
from tests.harness import models
from tests.harness.fakes import FAKES, fake
from tests.harness.oracle import trained
from tests.harness.serving import until
from tests.harness.worker import HOLD

HI = [{"role": "user", "content": "Hi"}]
CALLS = {
    "/generate": {"text": "Hi"},
    "/inference/v1/generate": {"token_ids": [5]},
    "/v1/completions": {"prompt": "Hi", "n": 2},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 50},
}
TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}<end>{% endfor %}[assistant]"


@pytest.fixture
async def judge(rig):
    """With a tokenizer and a template of its own."""
    return await rig.worker(models.with_template(TEMPLATE))


async def add(router, worker, name="judge", **fields):
    return await router.post("/workers", {"url": worker.url, "frozen_model": name, **fields})


@pytest.mark.parametrize(
    ("names", "shape", "circumstance", "is_same"),
    [
        (["/nvme/Qwen3-8B/"], {}, None, True),
        (["/cache/models--Qwen--Qwen3-8B/snapshots/12fd"], {}, None, True),
        (["/run/step-7", "Qwen/Qwen3-8B"], {"hidden_size": 4}, None, True),
        (["/run/step-7"], {"hidden_size": 4}, None, False),
        (["/run/step-7"], {}, "was_admitted", True),
        (["/run/step-7"], {}, "is_first", True),
        (["Qwen3-8B"], {"hidden_size": 8}, "is_first", False),
    ],
)
def test_which_worker_serves_the_policy(names, shape, circumstance, is_same):
    worker, policy = Identity.of(names)._replace(shape=shape), Identity(frozenset({"qwen3-8b"}), {"hidden_size": 4})
    circumstances = {name: name == circumstance for name in ("was_admitted", "is_first")}
    assert is_same_model(worker, policy, **circumstances) is is_same


async def test_a_worker_of_another_model_is_refused_with_both_names(router, worker, judge):
    answer = await router.post("/workers", {"url": judge.url})
    assert answer.status == 409
    assert all(part in answer.message for part in (worker.model.name, judge.model.name, "frozen_model"))
    assert await router.states() == ["healthy"]


async def test_one_that_the_flag_names_stays_out_even_when_the_policy_is_down(rig, worker, judge):
    router = await rig.router(worker, judge, health_check_interval=0.05)
    await worker.die()
    assert (await router.send("Hi")).status == 503
    await asyncio.sleep(0.2)
    assert (await router.states(), judge.received()) == (["down", "down"], [])
    assert "frozen_model" in (await router.get("/workers")).ok["workers"][1]["problem"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", CALLS)
async def test_every_protocol_reaches_it_by_model_and_nothing_trains(rig, worker, judge, path, stream):
    router = await rig.router(worker, worker_urls=(worker.url, f"judge={judge.url}"), admin_key="admin")
    admin, setup = {"x-api-key": "admin"}, {"sampling_params": {"temperature": 0.5}}
    key = (await router.request("PUT", "/sessions/s", setup, admin)).ok["key"]
    answer = await router.post(path, CALLS[path] | {"model": "judge", "stream": stream}, {"x-api-key": key})
    assert (answer.status, b'"error":{' in answer.content, worker.received()) == (200, False, [])
    assert "temperature" not in judge.last["sampling_params"]
    assert (await router.get("/trajectories", admin)).ok["trajectories"] == []


@pytest.mark.parametrize("engine", FAKES)
async def test_it_can_run_on_any_engine(rig, router, engine):
    front = await fake(rig, engine)
    (await add(router, front, hf_checkpoint=models.smol())).ok
    assert (await router.generate("Hi", model="judge"))["text"] == " ok"
    assert (len(front.requests), await router.rows()) == (1, [])


async def test_an_episode_with_a_simulated_user_and_a_judge_trains_only_the_policy(rig, router, worker, judge):
    user = await rig.worker()
    for name, one in (("judge", judge), ("user", user)):
        (await add(router, one, name)).ok
    headers, messages = {"x-api-key": (await router.open("s"))["key"]}, []

    async def chat(model, messages):
        reply = await router.post("/v1/chat/completions", {"model": model, "messages": messages}, headers)
        return reply.ok["choices"][0]["message"]["content"]

    sampled = [*worker.say("Where to?"), worker.eos, *worker.say("Booked."), worker.eos]
    for said in ("A ticket, please.", "Oslo."):
        user.say(said)
        messages.append({"role": "user", "content": await chat("user", HI)})
        messages.append({"role": "assistant", "content": await chat("policy", messages)})
    judge.say("1")
    await router.reward(float(await chat("judge", HI)), session_id="s")
    [row] = await router.rows()
    assert (trained(row), row["reward"], "Oslo." in worker.text(row["tokens"])) == (sampled, 1, True)
    assert judge.text(judge.last["input_ids"]).endswith("[user]Hi<end>[assistant]")


async def test_fleet_control_leaves_it_alone_and_the_end_of_its_episode_does_not(router, worker, judge):
    await add(router, judge)
    await router.open("s")
    judge.say("a", HOLD)
    call = asyncio.ensure_future(router.generate("Hi", "s", model="judge"))
    await until(lambda: judge.running)
    controls = {
        "/abort_request": {"abort_all": True},
        "/pause_generation": {},
        "/update_weight_version": {"new_version": "1"},
    }
    for path, body in controls.items():
        (await router.post(path, body)).ok
    assert not controls.keys() & {path for path, _, _ in judge.calls}
    assert (await router.get("/list_workers")).ok["urls"] == [worker.url]
    await router.fail("s")
    assert (await call)["meta_info"]["finish_reason"]["type"] == "abort"


async def test_it_is_shown(router, judge):
    await add(router, judge)
    await router.generate("Hi", model="judge")
    [listed] = (await router.get("/workers")).ok["frozen_workers"]
    assert (listed["frozen_model"], listed["state"]) == ("judge", "healthy")
    assert (await router.get("/v1/models")).ok["data"][-1]["id"] == "judge"
    assert b'slime_router_frozen_requests_total{model="judge"} 1.0' in (await router.get("/metrics")).content
    assert (await router.get("/ui/data/overview")).ok["workers"][-1]["frozen_model"] == "judge"


async def test_its_name_outlives_a_restart_and_its_workers_on_every_shard(rig, worker, judge, tmp_path):
    shards = await rig.shards(worker, data_dir=str(tmp_path))
    (await add(shards[1], judge)).ok
    for status in (200, 503):
        for shard in shards:
            await shard.stop()
        shards = await rig.shards(worker, data_dir=str(tmp_path))
        calls = [shard.send("Hi", session, model="judge") for shard in shards for session in (None, "a", "b", "c")]
        assert {answer.status for answer in await asyncio.gather(*calls)} == {status}
        (await shards[0].post("/remove_worker", {"url": judge.url})).ok
    assert not worker.received()


async def test_it_cannot_have_the_policys_name(router, worker, judge):
    assert "another name" in (await add(router, judge, worker.model.name)).message


async def test_a_call_that_works_at_its_second_try_clears_the_fault(rig, worker):
    user = await rig.worker()
    router = await rig.router(worker, worker_urls=(worker.url, f"user={user.url}"))
    await router.generate("Q:", "s")
    faults, call = [], {"model": "user", "messages": HI}
    for is_there in (False, True):
        await (
            router.post("/workers", {"url": user.url, "frozen_model": "user"})
            if is_there
            else router.post(f"/remove_worker?url={user.url}")
        )
        status = (await router.post("/sessions/s/v1/chat/completions", call)).status
        faults.append((status, (await router.get("/sessions/s")).ok["fault"]))
    assert faults == [(503, "infrastructure"), (200, "unknown")]


async def test_a_weight_version_does_not_make_another_model_the_policy(rig):
    def serves(worker, name):
        info = {"model_path": name, "tokenizer_path": name, "served_model_name": name, "weight_version": "3"}
        worker.routes["/model_info"] = JSONResponse(info)
        return {"url": worker.url}

    policy, judge, later = [await rig.worker(version="3") for _ in range(3)]
    router = await rig.router(policy)
    assert (await router.post("/workers", serves(judge, "big/judge"))).status == 409
    serves(policy, "/run/step-3")  # As after an update from that folder.
    assert (await router.post("/workers", serves(later, "/run/step-3"))).status == 200
