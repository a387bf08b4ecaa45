"""How episodes end, and whose fault it is when they end badly."""

import asyncio
import base64

import pytest

from slime_router import AsyncClient, Client, RouterError
from slime_router.rollouts.deadlines import Deadlines
from slime_router.server import timeouts
from tests.harness import models
from tests.harness.agents import CALL, TOOLS
from tests.harness.oracle import trained
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import ABORT, HOLD, experts_for

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}


def bearer(opened):
    return {"Authorization": f"Bearer {opened['key']}"}


async def held(router, worker, prompt="Q:", session="s", **options):
    """A generation that runs until it is aborted."""
    worker.say(" so far", HOLD)
    call = asyncio.ensure_future(router.generate(prompt, session, **options))
    await until(lambda: any(generation.output for generation in worker.scheduler.running))
    return call


async def open_sessions(router):
    return [one["session_id"] for one in (await router.get("/sessions")).ok["sessions"]]


@pytest.mark.parametrize("how", ["failed", "deleted", "timeout"])
async def test_ending_an_episode_aborts_its_generation_and_ends_its_key(router, worker, how):
    opened = await router.open("s", timeout=1 if how == "timeout" else 100)
    call = await held(router, worker, headers=bearer(opened))
    if how == "failed":
        await router.fail("s")
    elif how == "deleted":
        await router.request("DELETE", "/sessions/s")
    assert finish(await call) == "abort"
    await until(lambda: not worker.running)
    assert (await router.send("Q:", headers=bearer(opened))).status == 401
    assert await open_sessions(router) == []
    await router.generate("Another episode", "s")
    assert (await router.send("Q:", headers=bearer(opened))).status == 401


@pytest.mark.parametrize("reward", [None, -1])
async def test_a_timeout_gives_its_reward_to_the_whole_turns(router, worker, reward):
    await router.open("s", timeout=1, timeout_reward=reward, group_id="g")
    await router.generate("Q:", "s")
    await router.reward(5, session_id="s", finish=False)
    await (await held(router, worker, "Q: ok<|im_end|>More:"))
    page = await router.groups(size=1)
    rows = [row for group in page["groups"] for row in group["trajectories"]]
    assert [(row["reward"], row["outcome"], len(row["turns"])) for row in rows] == [(-1, "timeout", 1)] * bool(reward)
    assert page["skipped"]["failed"] == (reward is None)
    late = await router.post("/rewards", {"session_id": "s", "reward": 1})
    assert (late.status, "timed out" in late.message) == (409, True)
    assert (await router.fail("s"))["outcome"] == "timeout"
    assert (await router.send("Q: ok<|im_end|>Again:", "s")).status == 409
    assert (await router.stats())["episodes_ended"] == {"timeout": 1, "cancelled": 0}


@pytest.mark.parametrize("interruption", ["suspension", "pause", "restart", "early kill"])
async def test_time_in_which_an_episode_cannot_go_on_does_not_count(
    rig, worker, tmp_path, monkeypatch, skip_time, interruption
):
    settings = {"data_dir": str(tmp_path), "max_cache_mb": 1e-4}
    goes_down = interruption in ("restart", "early kill")
    if interruption == "early kill":
        monkeypatch.setattr(Deadlines, "save", lambda self: None)
    router = await rig.router(worker, **settings)
    await router.open("s", timeout=60)
    if goes_down:
        await router.stop()
    else:
        await router.post(
            *{"suspension": ("/suspend", {"session_id": "s"}), "pause": ("/pause_generation", {})}[interruption]
        )
    skip_time(100)
    await asyncio.sleep(2 * timeouts.TICK_SECONDS)
    if goes_down:
        router = await rig.router(worker, **settings)
    await router.post("/suspend", {"session_id": "s", "suspended": False})
    await router.post("/continue_generation", {})
    await asyncio.sleep(0.2)
    assert await open_sessions(router) == ["s"]
    assert (await router.page(finished=True, wait=0))["skipped"]["failed"] == 0
    skip_time(60)
    await until(lambda: router.pipeline.stats.value("episodes_ended", "timeout"))


async def test_a_suspension_outlives_a_restart_and_ends_with_its_episode(rig, worker, tmp_path):
    router = await rig.router(worker, data_dir=str(tmp_path))
    await router.post("/suspend", {"session_id": "s"})
    await router.stop()
    router = await rig.router(worker, data_dir=str(tmp_path))
    call = asyncio.ensure_future(router.generate("Q:", "s"))
    await until(lambda: router.pipeline.in_flight.of(router.cache.sessions["s"].id))
    [listed] = (await router.get("/sessions")).ok["sessions"]
    assert (listed["suspended"], listed["in_flight"], worker.received()) == (True, 1, [])
    await router.fail("s")
    assert finish(await call) == "abort"
    assert finish(await router.generate("Q:", "s")) == "stop"


async def test_max_length_lowers_the_budget_and_refuses_what_is_past_it(router, worker):
    await router.open("s", max_length=6)
    worker.say(" one two three four five six")
    reply = await router.generate("Q:", "s", params={"max_new_tokens": 100})
    assert (len(reply["output_ids"]), finish(reply)) == (4, "length")
    answer = await router.post(f"/sessions/s{CHAT}", HI)
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    assert [row["outcome"] for row in await router.rows()] == [None]
    await router.reward(0, session_id="s")
    assert [row["outcome"] for row in await router.rows()] == ["overflow"]


async def test_an_episode_that_goes_on_after_an_overflow_is_just_rewarded(router):
    await router.open("s", max_length=50)
    assert (await router.send(" word" * 60, "s")).status == 400
    await router.generate("A summary:", "s")
    await router.reward(1, session_id="s")
    assert [row["outcome"] for row in await router.rows()] == ["rewarded"]


@pytest.mark.parametrize(
    ("last", "fault"),
    [
        ("whole", "unknown"),
        ("cut off", "policy"),
        ("malformed", "policy"),
        ("too long", "policy"),
        ("too long for the worker", "policy"),
        ("dead worker", "infrastructure"),
        ("aborted", "infrastructure"),
    ],
)
@pytest.mark.recent_transformers
async def test_an_agent_that_raises_trains_only_if_the_policy_is_at_fault(rig, last, fault):
    worker = await rig.worker(models.with_template(models.template("qwen2_5"), ("<|im_end|>",)))
    worker.context_length = 2000
    router = await rig.router(worker)

    async def agent():
        chat = {"session_id": "s", "tools": TOOLS, **HI}
        worker.say(CALL[:-20] if last == "malformed" else CALL)
        await router.post(CHAT, chat | {"max_tokens": 3 if last in ("cut off", "dead worker") else None})
        if last == "too long":
            await router.post(CHAT, chat | {"messages": [{"role": "user", "content": "x" * 3000}]})
        elif last == "too long for the worker":
            await router.send("x" * 3000, "s")
        elif last == "dead worker":
            await worker.die()
            await router.post(CHAT, chat)
        elif last == "aborted":
            worker.say("a", ABORT)
            await router.generate("Q:", "s", headers={"X-On-Abort": "return"})
        raise ValueError("the agent's own error")

    async with AsyncClient(router.url) as client:
        with pytest.raises(ValueError, match="own error"):
            async with client.session("s", group_id="g", policy_reward=-2):
                await agent()
        assert (await client.fail("s"))["fault"] == fault
    page = await router.groups(size=1)
    rewards = [row["reward"] for group in page["groups"] for row in group["trajectories"]]
    assert (rewards, page["skipped"]["failed"]) == (([-2], 0) if fault == "policy" else ([], 1))


@pytest.mark.sockets
async def test_an_exception_never_takes_a_reward_away_and_an_interruption_never_gives_one(router):
    def in_thread(name, error):
        with Client(router.url) as client, pytest.raises(error), client.session(name, group_id="g") as session:
            session.generate("Q:", sampling_params={"max_new_tokens": 1})
            if name == "rewarded":
                session.reward(1)
            raise error

    await asyncio.to_thread(in_thread, "rewarded", ValueError)
    await asyncio.to_thread(in_thread, "interrupted", KeyboardInterrupt)
    [group] = (await router.groups(size=2))["groups"]
    assert ([row["reward"] for row in group["trajectories"]], group["failed"]) == ([1], 1)


@pytest.mark.parametrize("how", ["killed while it streams", "aborted"])
async def test_the_whole_turns_before_an_unfinished_one_train(router, worker, how):
    text = "Q:"
    for _ in range(2):
        text += (await router.generate(text, "s"))["text"] + "<|im_end|>"
    if how == "aborted":
        for _ in range(2):
            worker.say(" half", ABORT)
            text += (await router.generate(text, "s", headers={"X-On-Abort": "return"}))["text"]
    else:
        worker.say(" half", HOLD)
        body = {"text": text, "session_id": "s", "stream": True, "sampling_params": {"stream_interval": 1}}
        async with router.session.post(router.url + "/generate", json=body) as reply:
            await reply.content.readline()
            reply.close()
        await until(lambda: router.pipeline.stats.value("turns") == 3)
    await router.reward(0, session_id="s", group_id="g")
    await router.generate("Q:", "other")
    await router.reward(1, session_id="other", group_id="g")
    [group] = (await router.groups(size=2, normalize=False))["groups"]
    assert [(len(trained(row)), row["advantage"]) for row in group["trajectories"]] == [(4, -0.5), (2, 0.5)]


async def test_a_reward_after_every_turn_finishes_nothing(router):
    text = "Q:"
    for step in range(3):
        text += (await router.generate(text, "s"))["text"] + "<|im_end|>"
        assert (await router.page(finished=True))["trajectories"] == []
        await router.reward(step, session_id="s", finish=step == 2, parts={"step": step, "kl": float("nan")})
    [row] = (await router.page(finished=True))["trajectories"]
    assert (row["reward"], row["parts"], len(row["turns"])) == (2, {"step": 2}, 3)


async def test_each_turn_can_have_a_reward_of_its_own(router):
    await router.generate("Q:", "s")
    await router.generate("Q: ok!", "s")
    rows = await router.rows(per_turn=True)
    taking = asyncio.ensure_future(router.page(finished=True, per_turn=True, wait=20))
    rewards = [{"trajectory_id": row["id"], "reward": reward} for row, reward in zip(rows, (0.25, 0.75), strict=True)]
    (await router.post("/rewards", rewards)).ok
    assert [row["reward"] for row in (await taking)["trajectories"]] == [0.25, 0.75]


@pytest.mark.parametrize(
    "body",
    [
        {"failed": True, "finish": False},
        {"reward": 1, "finish": False, "delivered": True},
        {"reward": 1, "policy_reward": 0},
        {"reward": 1, "parts": {"style": "good"}},
    ],
)
async def test_a_reward_that_contradicts_itself_is_refused(router, body):
    await router.generate("Q:", "s")
    assert (await router.post("/rewards", body | {"session_id": "s"})).status == 400


async def test_open_sessions_are_listed_over_shards_and_pages(rig, worker):
    router, _ = await rig.shards(worker, max_cache_mb=1e-4)
    for name in "abcde":
        await router.open(name, group_id=7)
    await router.generate("Q:", "unopened")
    await router.fail("c")
    first = (await router.get("/sessions?limit=3")).ok
    rest = (await router.get(f"/sessions?cursor={first['next_cursor']}")).ok
    listed = first["sessions"] + rest["sessions"]
    assert [(one["session_id"], one["group_id"]) for one in listed] == [
        *((name, 7) for name in "abde"),
        ("unopened", None),
    ]
    assert rest["next_cursor"] is None and all(0 < one["idle"] <= one["age"] < 60 for one in listed)


async def test_a_session_forces_its_adapter_its_template_arguments_and_routed_experts(rig):
    worker = await rig.worker(models.with_template("{{ mood }}{% for m in messages %}{{ m.content }}<end>{% endfor %}"))
    router = await rig.router(worker)
    await router.open("s", adapter="step-7", chat_template_kwargs={"mood": "calm"}, return_routed_experts=True)
    body = {"model": "base:other", "chat_template_kwargs": {"mood": "wild"}, **HI}
    (await router.post(f"/sessions/s{CHAT}", body)).ok
    assert (worker.last["lora_path"], worker.text(worker.last["input_ids"])) == ("step-7", "calmHi<end>")
    for text in ("Q:", "Q: ok<end>More:"):
        assert "routed_experts" not in (await router.generate(text, "s"))["meta_info"]
    rows = await router.rows(routed_experts=True)
    assert [base64.b64decode(row["routed_experts"]) for row in rows] == [experts_for(row["tokens"]) for row in rows]


async def test_only_the_turns_of_a_sessions_train_model_train(router):
    await router.open("s", train_model="policy")
    for model in ("titler", "policy"):
        (await router.post(f"/sessions/s{CHAT}", {"model": model, "messages": [{"role": "user", "content": model}]})).ok
    assert [row["turns"][0]["model"] for row in await router.rows()] == ["policy"]


@pytest.mark.parametrize(("keys", "shared"), [({"api_key": "user"}, "user"), ({}, None)])
async def test_an_opened_session_takes_only_its_own_key_or_the_admins(rig, worker, keys, shared):
    router = await rig.router(worker, admin_key="admin", **keys)
    async with AsyncClient(router.url, api_key="admin") as admin, AsyncClient(router.url, api_key=shared) as agent:
        await admin.open_session("s")
        await admin.generate("Q:", session_id="s")
        await agent.generate("Q:", session_id="unopened")
        with pytest.raises(RouterError, match="its own key") as refusal:
            await agent.generate("Q:", session_id="s")
    assert refusal.value.status == 403
