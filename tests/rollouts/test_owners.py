"""Only its owner can change an episode, and nobody can change one that has finished by accident."""

import asyncio

import pytest

from slime_router import AsyncClient, RouterError
from slime_router.rollouts.keys import Authority
from slime_router.rollouts.model import WHOLE_ROLLOUT, Rollout
from slime_router.rollouts.records import apply
from slime_router.rollouts.rewards import RewardUpdate, changes, record_for
from tests.harness.oracle import trained
from tests.harness.serving import until
from tests.harness.worker import HOLD

CHAT = "/v1/chat/completions"


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else None


@pytest.fixture(params=[1, 2])
async def router(rig, worker, request):
    return (await rig.shards(worker, request.param))[-1]


def orders(session, trajectory):
    return [
        ("POST", "/rewards", {"session_id": session, "reward": 100}),
        ("POST", f"/sessions/{session}/rewards", {"reward": 100, "finish": False}),
        ("POST", "/rewards", {"trajectory_id": trajectory, "reward": 100}),
        ("POST", "/rewards", {"text": "Q: ok", "reward": 100, "group_id": "elsewhere"}),
        ("POST", "/rewards", {"session_id": session, "failed": True}),
        ("POST", "/suspend", {"session_id": session}),
        ("PUT", f"/sessions/{session}", {"group_id": "g"}),
        ("PUT", f"/sessions/{session}", {}),
        ("DELETE", f"/sessions/{session}", {}),
        ("POST", "/groups/g/close", {}),
        ("PUT", "/groups/g", {"size": 1}),
    ]


async def test_without_the_owners_key_an_episode_cannot_be_changed(router):
    [opened] = await router.open_group("g", size=1, owner_key="mine")
    await router.generate("Q:", session := opened["session_id"])
    [row] = await router.rows()
    for method, path, body in orders(session, row["id"]):
        for key, fields in ((None, {}), ("guess", {}), (opened["key"], {}), (None, {"owner_key": "theirs"})):
            assert (await router.request(method, path, body | fields, bearer(key))).status == 403, (path, body)
    await router.reward(0, session_id=session, owner_key="mine")
    assert (await router.post("/rewards", {"session_id": session, "reward": 100, "replace": True})).status == 403
    assert (await router.send("Another:", session, bearer(opened["key"]))).status == 409
    await router.open(session)  # The id is free again, but not the episode that had it.
    (await router.request("DELETE", f"/sessions/{session}")).ok
    assert [row["reward"] for row in (await router.groups())["groups"][0]["trajectories"]] == [0]


@pytest.mark.parametrize("key", ["in the body", "mine", "admin"])
@pytest.mark.parametrize("order", range(len(orders("", "")) - 1))
async def test_the_owner_and_the_admin_can(rig, worker, key, order):
    router = await rig.router(worker, admin_key=None if key == "in the body" else "admin")
    group = (await router.request("PUT", "/groups/g", {"size": 1, "owner_key": "mine"}, bearer("admin"))).ok
    await router.generate("Q:", session := group["sessions"][0]["session_id"], headers=bearer("admin"))
    [row] = (await router.get("/trajectories", bearer("admin"))).ok["trajectories"]
    method, path, body = orders(session, row["id"])[order]
    fields, headers = ({"owner_key": "mine\n"}, None) if key == "in the body" else ({}, bearer(key))
    (await router.request(method, path, body | fields, headers)).ok


async def test_on_a_router_with_keys_an_owners_key_opens_nothing_else(rig, worker):
    router = await rig.router(worker, admin_key="admin", api_key="shared")
    for session, setup in (("mine", {"owner_key": "mine"}), ("theirs", {"owner_key": "theirs"}), ("nobodys", {})):
        (await router.request("PUT", f"/sessions/{session}", setup, bearer("admin"))).ok
    for session in ("theirs", "nobodys", "new"):
        assert (await router.post("/rewards", {"session_id": session, "failed": True}, bearer("mine"))).status == 403
        assert (await router.request("PUT", f"/sessions/{session}", {}, bearer("mine"))).status == 403
    for method, path in (("GET", "/groups"), ("POST", "/generate"), ("POST", "/pause_generation")):
        assert (await router.request(method, path, {}, bearer("mine"))).status == 401


async def test_only_a_shard_can_ask_another_to_act(rig, worker):
    first, _ = await rig.shards(worker)
    assert (await first.post("/_shard/Sessions.delete", ["s", {"is_admin": True}])).status == 403


@pytest.mark.parametrize("arguments", [{}, {"session_id": "s"}, {"group_id": "g"}, {"owner_key": "given"}], ids=str)
async def test_a_clients_session_has_an_owner(router, arguments):
    async with AsyncClient(router.url) as client, AsyncClient(router.url) as agent:
        for reward in (0, 1):  # The second time, the id is used again.
            async with client.session(**arguments) as session:
                await session.generate("Q:")
                with pytest.raises(RouterError, match="has an owner"):
                    await agent.reward(100, session_id=session.id)
                await session.reward(reward)
    assert [row["reward"] for row in await router.rows()] == [0, 1]


def update(value=None, **fields):
    return RewardUpdate(authority=Authority(), value=value, **fields)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (update(1, finishes=False), update(0), True),
        (update(1), update(1), False),
        (update(1, group_id=7, metadata=b"1"), update(1, group_id="7", delivered=True), False),
        (update(1), update(0), 409),
        (update(1), update(0, finishes=False), 409),
        (update(1), update(0, delivered=True), 409),
        (update(1), update(1, parts={"style": 1}), 409),
        (update(1), update(1, metadata=b"2"), 409),
        (update(1), update(1, group_id="g"), 409),
        (update(1), update(1, train=False), 409),
        (update(1), update(), 409),
        (update(1), update(0, replaces=True), True),
        (update(), update(), False),
        (update(), update(group_id="g"), 409),
        (update(), update(1), 409),
        (update(), update(1, replaces=True), True),
        (update(1, timed_out=True), update(1, timed_out=True), False),
        (update(1, timed_out=True), update(0, replaces=True), 409),
    ],
)
def test_a_finished_rollout_takes_only_the_same_reward_or_one_that_says_replace(first, second, result):
    rollout = Rollout(1, "s")
    apply(rollout, record_for(first, rollout, WHOLE_ROLLOUT), 2)
    try:
        found = changes(second, rollout, WHOLE_ROLLOUT)
    except RouterError as error:
        found = error.status
    assert found == result


@pytest.mark.parametrize("kind", ["text", "ids", "chat"])
@pytest.mark.parametrize("session", ["opened", "named", None])
async def test_an_agent_that_goes_on_after_its_reward_changes_no_row(router, worker, kind, session):
    async def turn():
        sampled = worker.say(" di", "agrams")
        if kind == "chat":
            messages.append({"role": "user", "content": "Draw some"})
            answer = await router.post(CHAT, {"messages": messages, "session_id": session})
            messages.append({"role": "assistant", "content": " diagrams"})
            return answer
        prompt = worker.text(ids) if kind == "text" else list(ids)
        ids.extend([*sampled, worker.eos, 198])
        return await router.send(prompt, session, return_routed_experts=True)

    ids, messages = worker.ids("Draw some"), []
    if session == "opened":
        await router.open(session)
    (await turn()).ok
    await router.reward(1, trajectory_id=(await router.rows())[0]["id"])
    [before] = await router.rows(routed_experts=True)
    answers = [(await turn()).status for _ in range(2)]
    first, *others = await router.rows(routed_experts=True)
    assert (first, answers) == (before, [409, 409] if session == "opened" else [200, 200])
    if session != "opened":
        [row] = others
        assert (row["reward"], len(row["turns"]), len(trained(row))) == (None, 2, 6)
        assert row["tokens"][: len(before["tokens"])] == before["tokens"]
        assert kind == "chat" or row["routed_experts"][:40] == before["routed_experts"][:40]


@pytest.mark.parametrize("session", ["opened", "named", None])
async def test_a_turn_that_was_in_flight_does_not_train_under_the_reward(router, worker, session):
    if session == "opened":
        await router.open(session)
    await router.generate("Q:", session)
    worker.say(HOLD, " late")
    late = asyncio.ensure_future(router.generate("Q: ok<|im_end|>And?", session))
    await until(lambda: worker.running)
    await router.reward(1, trajectory_id=(await router.rows())[0]["id"])
    [before] = await router.rows()
    worker.released = True
    await late
    first, *others = await router.rows()
    assert (first, [(row["session_id"], row["reward"]) for row in others]) == (
        before,
        [(None, None)] * (session != "opened"),
    )
    assert (await router.stats())["tokens_left_out"]["episode_ended"] == (2 if session == "opened" else 0)
