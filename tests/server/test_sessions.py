"""Sessions that a trainer opens, ids that are used again, and who asked for each turn."""

import asyncio
import time

import pytest

from slime_router import AsyncClient, Client
from tests.harness import models
from tests.harness.agents import CALL, TOOLS
from tests.harness.serving import until
from tests.harness.worker import HOLD

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(params=["one", "evicting", "shards"])
async def router(rig, worker, request):
    if request.param == "shards":
        return (await rig.shards(worker, 3))[0]
    return await rig.router(worker, max_cache_mb=1e-4 if request.param == "evicting" else 100)


async def test_the_key_names_the_session_and_its_sampling_is_forced(router, worker):
    opened = await router.open("a%2Fb", group_id=7, metadata={"task": 1}, sampling_params={"temperature": 0.5})
    assert (opened["session_id"], opened["base_url"]) == ("a/b", f"{router.url}/sessions/a%2Fb")
    headers = bearer(opened["key"]) | {"x-session-id": "the harness's own"}
    (await router.post(CHAT, HI | {"temperature": 0, "top_k": 4, "n": 2}, headers)).ok
    (await router.post("/sessions/a%2Fb/v1/messages", HI, {"x-api-key": opened["key"]})).ok
    assert [body["sampling_params"]["temperature"] for body in worker.received()] == [0.5] * 3
    await router.reward(1, session_id="a/b")
    rows = await router.rows()
    assert [(row["session_id"], row["group_id"], row["metadata"]) for row in rows] == [("a/b", 7, {"task": 1})] * 3
    assert rows[0]["turns"][0]["sampling_params"] == {"temperature": 0.5, "top_k": 4, "max_new_tokens": None}


async def test_the_key_opens_nothing_else_and_ends_with_its_rollout(router):
    key = (await router.open("s"))["key"]
    for path, body in (("/sessions/other" + CHAT, HI), ("/rewards", {"session_id": "s", "reward": 1})):
        assert (await router.post(path, body, bearer(key))).status == 403
    assert (await router.post(CHAT, HI, bearer(key[:-32] + "0" * 32))).status == 401
    await router.open("s")
    assert (await router.post(CHAT, HI, bearer(key))).status == 401
    assert await router.rows() == []


async def test_with_the_routers_keys_and_after_a_restart(rig, worker, tmp_path):
    settings = {"api_key": "user", "admin_key": "admin", "data_dir": str(tmp_path)}
    router = await rig.router(worker, **settings)
    assert (await router.request("PUT", "/sessions/s", {}, bearer("user"))).status == 403
    setup = {"sampling_params": {"top_k": 3}, "train": False}
    key = (await router.request("PUT", "/sessions/s", setup, bearer("admin"))).ok["key"]
    await router.stop()
    router = await rig.router(worker, **settings)
    (await router.post(CHAT, HI, bearer(key))).ok
    assert worker.last["sampling_params"]["top_k"] == 3
    assert key.encode() not in b"".join(file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize(
    "setup", [{"temperature": 1}, {"history": "all"}, {"sampling_params": {"n": 2}}, {"sampling_params": {"stop": 3}}]
)
async def test_a_bad_setup_is_refused(rig, worker, setup):
    assert (await (await rig.router(worker)).request("PUT", "/sessions/s", setup)).status == 400


async def test_a_session_has_its_own_history_mode(rig):
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker)
    for history, rows in (("append", 1), ("template", 2)):
        await router.open(history, history=history)
        messages = []
        for _ in range(2):
            worker.say("<think>\nHmm.\n</think>\n\nYes.")
            messages.append({"role": "user", "content": "Well?"})
            answer = await router.post(f"/sessions/{history}{CHAT}", {"messages": messages})
            messages.append(answer.ok["choices"][0]["message"])
        assert len(await router.rows(session_id=history)) == rows


async def test_an_id_that_is_used_again_is_a_new_rollout(router):
    await router.generate("Q:", "s")
    await router.reward(0, session_id="s", group_id="old")
    cursor = (await router.page(finished=True))["next_cursor"]
    await router.generate("Q:", "s")
    await router.generate("Q: ok!", "s")
    await router.reward(1, session_id="s", group_id="new")
    [row] = (await router.page(finished=True, cursor=cursor))["trajectories"]
    assert (row["group_id"], row["reward"], len(row["turns"])) == ("new", 1, 2)
    for _ in range(2):
        await router.open("s")
        await router.generate("Q: ok!", "s")
    rows = await router.rows(session_id="s")
    assert [(row["reward"], row["status"], len(row["turns"])) for row in rows] == [
        *((0, "completed", 1), (1, "completed", 2), (None, "abandoned", 1), (None, "completed", 1))
    ]
    assert len({row["rollout_id"] for row in rows}) == 4
    await router.reward(5, trajectory_id=rows[0]["id"], replace=True)
    assert [row["reward"] for row in await router.rows()] == [5, 1, None, None]
    assert (await router.request("DELETE", "/sessions/s")).ok["deleted"]
    assert await router.rows() == []


async def test_a_refused_prompt_does_not_replace_a_rewarded_rollout(router):
    await router.generate("Q:", "s")
    await router.reward(0, session_id="s")
    assert (await router.send([10**9], "s")).status == 400
    await router.reward(1, session_id="s", replace=True)
    assert [row["reward"] for row in await router.rows()] == [1]


async def test_a_turn_in_flight_stays_in_the_rollout_that_it_began_in(router, worker):
    worker.say(HOLD, " late")
    late = asyncio.ensure_future(router.generate("Q:", "s"))
    await until(lambda: worker.running)
    await router.open("s")
    await router.generate("Q:", "s")
    worker.released = True
    await late
    await router.reward(1, session_id="s")
    rows = await router.rows()
    assert [(row["reward"], "late" in worker.text(row["tokens"])) for row in rows] == [(None, True), (1, False)]


async def test_evaluation_is_left_out_unless_it_is_asked_for(router):
    await router.open("eval", train=False, group_id="g")
    for session in ("eval", "train", "eval"):  # The second time, nobody has opened it.
        await router.generate("Q:", session)
        await router.reward(1, session_id=session, group_id="g")

    async def sessions(**query):
        return [row["session_id"] for row in (await router.page(**query))["trajectories"]]

    assert await sessions() == await sessions(finished=True) == await sessions(group_id="g") == ["train"]
    assert await sessions(train=False) == await sessions(session_id="eval") == ["eval"] * 2
    assert [len((await router.groups(size=2, train=train))["groups"]) for train in (None, False)] == [0, 1]


async def test_turns_say_who_asked_and_rows_are_filtered_by_it(router):
    await router.open("s", metadata={"task": {"id": 7, "hard": True}, "set": "a b"}, train_model="*")
    began = time.time()
    for model, headers in (("policy", {}), ("titler", {}), ("policy", {"X-Agent-Id": "helper"})):
        body = {"model": model, "messages": [{"role": "user", "content": f"{model} {headers}"}]}
        (await router.post(f"/sessions/s{CHAT}", body, headers)).ok

    async def callers(**query):
        return [(turn["model"], turn["agent"]) for row in await router.rows(**query) for turn in row["turns"]]

    assert await callers(model="policy") == [("policy", None), ("policy", "helper")]
    assert await callers(model="policy", agent="") == [("policy", None)]
    assert await callers(agent="helper") == [("policy", "helper")]
    assert all(began <= row["turns"][0]["time"] <= time.time() for row in await router.rows())
    for key, value, count in (("task.id", 7, 3), ("task.hard", True, 3), ("set", "a b", 3), ("task.id", 8, 0)):
        assert len(await router.rows(**{f"metadata.{key}": value})) == count
    for query in ("trajectories?modell=policy", "trajectories?flag=odd", "groups?finished=true"):
        assert (await router.get(f"/{query}")).status == 400


async def test_another_models_turn_within_a_row_is_masked(router):
    messages = []
    for model in ("policy", "simulator", "policy"):
        messages.append({"role": "user", "content": "Go"})
        messages.append((await router.post(CHAT, {"model": model, "messages": messages})).ok["choices"][0]["message"])
    [row] = await router.rows(model="policy")
    assert [sum(row["loss_mask"][turn["start"] : turn["end"]]) for turn in row["turns"]] == [2, 0, 2]
    assert len(await router.rows(model="policy", per_turn=True)) == 2


@pytest.mark.recent_transformers
async def test_malformed_calls_and_refused_continuations_are_flagged(rig, tmp_path):
    worker = await rig.worker(models.family("qwen2_5"))
    worker.context_length = 400
    router, messages = await rig.router(worker, data_dir=str(tmp_path)), []
    for text in (CALL, CALL[:-20]):
        worker.say(text)
        messages.append({"role": "user", "content": "Go"})
        messages.append((await router.post(CHAT, {"messages": messages, "tools": TOOLS})).ok["choices"][0]["message"])
    messages.append({"role": "user", "content": " word" * 400})
    assert (await router.post(CHAT, {"messages": messages, "tools": TOOLS})).status == 400
    await router.stop()
    [row] = await (await rig.router(worker, data_dir=str(tmp_path))).rows()
    assert [turn["flags"] for turn in row["turns"]] == [[], ["malformed_call", "continuation_refused"]]


@pytest.mark.sockets
async def test_both_clients_open_sessions(router):
    def in_thread():
        with Client(router.url) as client, client.session(group_id="g") as session:
            Client(router.url, api_key=session.key).generate("Q:")
            session.reward(1)

    await asyncio.to_thread(in_thread)
    async with AsyncClient(router.url) as client, client.session(group_id="g") as session:
        async with AsyncClient(router.url, api_key=session.key) as agent:
            await agent.generate("Q:")
        await session.reward(0)
    assert [row["reward"] for row in await router.rows(group_id="g")] == [1, 0]
