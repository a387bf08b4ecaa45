"""Groups, from a trainer's side. `test_grouper` has the rules for who belongs to one."""

import asyncio

import pytest

from slime_router import AsyncClient, Client, RouterError
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import HOLD


@pytest.fixture(params=[1, 2])
async def router(rig, worker, request):
    return (await rig.shards(worker, request.param))[-1]


async def play(router, session, reward, group=None, **fields):
    await router.generate("Q:", session)
    await router.reward(reward, session_id=session, group_id=group, **fields)


def members(page):
    return [(sorted(row["session_id"] for row in group["trajectories"]), group["failed"]) for group in page["groups"]]


def skipped(page):
    return {cause: count for cause, count in page["skipped"].items() if count}


async def waiting(router, query=""):
    return [(one["group_id"], one["waiting_for"]) for one in (await router.get(f"/groups/open{query}")).ok["groups"]]


async def test_a_declared_group_is_complete_at_its_size_and_its_spare_is_cancelled(router, worker):
    sessions = await router.open_group(
        "a%2F..%2Fb", size=2, spare=2, metadata={"task": 1}, sampling_params={"top_k": 3}
    )
    slow, dead, *others = names = [one["session_id"] for one in sessions]
    worker.say(HOLD)
    call = asyncio.ensure_future(router.generate("Q:", headers={"Authorization": f"Bearer {sessions[0]['key']}"}))
    await until(lambda: worker.running)
    assert sorted((await waiting(router))[0][1]) == sorted(names)
    await router.fail(dead)
    for reward, session in enumerate(others):
        await play(router, session, reward)
    assert (finish(await call), worker.last["sampling_params"]["top_k"]) == ("abort", 3)
    assert (await router.send("Q:", headers={"Authorization": f"Bearer {sessions[0]['key']}"})).status == 401
    assert (await router.post("/rewards", {"session_id": slow, "reward": 1})).status == 409
    page = await router.groups()
    assert (members(page), page["groups"][0]["group_id"], skipped(page)) == ([(others, 1)], "a/../b", {})
    assert await waiting(router) == []


@pytest.mark.parametrize("how", ["close", "another"])
async def test_a_closed_group_comes_out_with_those_that_have_finished(router, how):
    first, second, third = (one["session_id"] for one in await router.open_group("g", size=3))
    await play(router, first, 1)
    await play(router, second, 0)
    if how == "close":
        (await router.post("/groups/g/close")).ok
    else:
        await router.open_group("g", size=3)
    assert members(await router.groups()) == [([first, second], 1)]
    listed = [one["session_id"] for one in (await router.get("/sessions")).ok["sessions"]]
    assert (third in listed, len(listed)) == (False, 0 if how == "close" else 3)
    assert (await router.post("/groups/unknown/close")).status == 404


@pytest.mark.parametrize(
    "body",
    [{}, {"size": 0}, {"size": 2, "spare": -1}, {"size": 2, "group_id": "other"}, {"size": 2, "timeout_reward": 0}],
)
async def test_a_bad_group_is_refused(rig, worker, body):
    router = await rig.router(worker)
    assert (await router.request("PUT", "/groups/g", body)).status == 400
    assert await waiting(router) == []


async def test_a_named_group_that_waits_for_a_dead_agent_is_shown_and_can_be_closed(router):
    for member in range(4):
        await router.open(f"s{member}", group_id="g")
    for member in range(1, 4):
        await play(router, f"s{member}", member)
    page = await router.groups(size=4)
    assert (members(page), await waiting(router)) == ([], [("g", ["s0"])])
    (await router.post("/groups/g/close")).ok
    assert members(await router.groups(size=4, cursor=page["next_cursor"])) == [(["s1", "s2", "s3"], 1)]


@pytest.mark.parametrize("opens", [False, True])
async def test_a_name_that_is_used_again_stops_its_reader(router, opens):
    await play(router, "sound", 1, "sound")
    (await router.post("/groups/sound/close")).ok
    for step in "ab":
        for member in range(4) if opens else ():
            await router.open(f"{step}{member}", group_id="g")
        for member in range(step == "a", 4):  # One of the first step dies unseen.
            await play(router, f"{step}{member}", member, "g")
    page = await router.groups(size=4)
    assert (members(page), page["more"]) == ([(["sound"], 3)], True)
    async with AsyncClient(router.url) as client:
        with pytest.raises(RouterError, match=r"'g' has more than its 4 members.*PUT /groups/\{id\}") as raised:
            await client.groups(1, size=4, cursor=page["next_cursor"])
    assert raised.value.status == 409
    assert (await router.groups(size=4, cursor="now"))["groups"] == []


async def test_readers_of_other_sizes_need_no_groups_of_their_own(router):
    for name, size in (("pair", 2), ("trio", 3)):
        for member in range(size):
            await play(router, f"{name}{member}", member, name, metadata={"set": name})
    for name, size in (("pair", 2), ("trio", 3)):
        page = await router.groups(size=size, reader=name, **{"metadata.set": name})
        assert members(page) == [([f"{name}{member}" for member in range(size)], 0)]


@pytest.mark.parametrize(
    ("fields", "others", "reward"),
    [
        ({}, (-2, -3), -3),
        ({}, (1, 0.5), 0),
        ({"policy_reward": -1}, (-2, -3), -1),
        ({"policy_reward": None}, (-2, -3), None),
    ],
)
async def test_a_policys_failure_gets_its_groups_lowest_reward(router, worker, fields, others, reward):
    cut, *sessions = (one["session_id"] for one in await router.open_group("g", size=3))
    worker.say(" on and on")
    await router.generate("Q:", cut, params={"max_new_tokens": 2})
    assert (await router.fail(cut, **fields))["fault"] == "policy"
    for session, value in zip(sessions, others, strict=True):
        await play(router, session, value)
    [group] = (await router.groups())["groups"]
    for rows in (group["trajectories"], await router.rows(), (await router.page(finished=True))["trajectories"]):
        assert {row["session_id"]: row["reward"] for row in rows}.get(cut) == reward
    assert reward in (None, -1) or group["trajectories"][0]["advantage"] < 0


async def test_a_failed_member_of_a_declared_group_can_be_tried_again(router):
    sessions = [one["session_id"] for one in await router.open_group("g", size=2)]
    await router.fail(sessions[0])
    await router.open(sessions[0], group_id="g")
    for session in reversed(sessions):
        await play(router, session, 1)
    assert (members(await router.groups()), await waiting(router)) == ([(sessions, 0)], [])


async def test_a_rollout_can_leave_a_group_only_until_that_is_complete(router):
    for name in "abc":
        await play(router, name, 1, "g")
    await router.reward(1, session_id="a", group_id="other", replace=True)
    await play(router, "d", 1, "g")
    assert (await router.groups(size=4))["groups"] == []
    await play(router, "e", 1, "g")
    moved = await router.post("/rewards", {"session_id": "b", "reward": 0, "group_id": "next", "replace": True})
    assert (moved.status, "PUT /sessions" in moved.message) == (409, True)
    page = await router.groups(size=4)
    assert members(page) == [(list("bcde"), 0)] and {row["reward"] for row in page["groups"][0]["trajectories"]} == {1}


async def test_a_reward_for_an_agent_that_never_called_rewards_no_earlier_episode(router, worker):
    await play(router, "unopened", 1, "old")
    worker.set_version("1")
    await router.rows(max_staleness=0)
    assert (await router.post("/rewards", {"session_id": "unopened", "reward": 0, "group_id": "new"})).status == 409
    for name in "ab":
        await router.open(name, group_id="new")
    await router.reward(0, session_id="a")
    await play(router, "b", 1)
    assert members(await router.groups(size=2)) == [(["b"], 1)]


async def test_the_baseline_is_over_the_rows_that_are_handed_out(router):
    for member, score in enumerate((1, 1, 0, 0, None)):
        for agent in ("solver", "judge")[score is None :]:
            await router.generate(f"{agent}:", f"s{member}", headers={"X-Agent-Id": agent})
        rows = await router.rows(session_id=f"s{member}")
        rewards = [{"trajectory_id": row["id"], "reward": 1, "group_id": "g"} for row in rows]
        rewards[0]["reward"] = 1 if score is None else score
        (await router.post("/rewards", rewards)).ok
    for baseline, best in (("mean", 0.5), ("leave_one_out", 2 / 3)):
        [group] = (await router.groups(size=5, agent="solver", normalize=False, baseline=baseline))["groups"]
        assert [row["advantage"] for row in group["trajectories"]] == pytest.approx([best, best, -best, -best])
        assert group["failed"] == 1


async def test_rounding_noise_is_no_advantage(router):
    for name, reward in zip("abcd", (0.1 + 0.2, 0.3, 0.3, 0.3), strict=True):
        await play(router, name, reward, "g")
    assert [row["advantage"] for row in (await router.groups(size=4))["groups"][0]["trajectories"]] == [0] * 4
    assert skipped(await router.groups(size=4, informative=True)) == {"uninformative": 1}


async def test_groups_of_weights_that_were_rolled_back_are_stale(router, worker):
    for version in "345":
        worker.set_version(version)
        await play(router, f"at{version}", 1, version)
    worker.set_version("3")
    page = await router.groups(size=1)
    assert (members(page), skipped(page)) == ([(["at3"], 0)], {"stale": 2})
    worker.set_version("4")
    await play(router, "again", 1, "4 again")
    assert members(await router.groups(size=1, cursor=page["next_cursor"])) == [(["again"], 0)]
    assert len((await router.groups(size=1, rolled_back=True))["groups"]) == 4
    assert len((await router.page(finished=True))["trajectories"]) == 4


@pytest.mark.parametrize("route", ["groups", "trajectories"])
async def test_a_reader_can_start_now_and_wait(router, route):
    def sessions(page):
        return [row["session_id"] for part in page.get("groups", [page]) for row in part["trajectories"]]

    path = "/groups?size=1" if route == "groups" else "/trajectories?finished=true"
    for name in "abc":
        await play(router, name, 1, name)
    page = (await router.get(f"{path}&cursor=now&wait=0.1")).ok
    assert sessions(page) == []
    taking = asyncio.ensure_future(router.get(f"{path}&cursor={page['next_cursor']}&wait=60"))
    await router.fail("dead", group_id="dead")
    await play(router, "d", 1, "d")
    page = (await taking).ok
    assert (sessions(page), skipped(page)) == (["d"], {"failed": 1})
    assert (await router.get("/trajectories?cursor=now")).status == 400


async def test_a_reader_that_waits_does_not_hold_up_a_stop(rig, worker):
    router = await rig.router(worker)
    taking = asyncio.ensure_future(router.groups(wait=100))
    await asyncio.sleep(0.1)
    router.router._on_stopping()
    assert (await taking)["groups"] == []


@pytest.mark.sockets
async def test_both_clients_declare_list_close_and_take_groups(router):
    def in_thread():
        with Client(router.url) as client:
            first, second = client.open_group(7, 2, timeout=60)["sessions"]
            with client.session(first["session_id"]) as session:
                session.generate("Q:")
                session.reward(1, parts={"style": 0.5})
            assert client.open_groups()["groups"][0]["waiting_for"] == [second["session_id"]]

    await asyncio.to_thread(in_thread)
    async with AsyncClient(router.url) as client:
        assert len((await client.open_sessions())["sessions"]) == 1
        await client.close_group(7)
        [group] = (await client.groups(1, timeout=20))["groups"]
    assert (group["group_id"], group["failed"], group["trajectories"][0]["parts"]) == (7, 1, {"style": 0.5})
