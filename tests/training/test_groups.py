"""Groups, lists of rewards, failed episodes, and what a cursor skips."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest

from slime_router import AsyncClient, Client, RouterError
from slime_router.cli import app

NONE_SKIPPED = {"uninformative": 0, "stale": 0, "failed": 0, "lost": 0, "incomplete": 0, "late": 0}
SCORE = 0.7071  # The advantage of the better of two.


@pytest.fixture(params=["one", "shards"])
async def router(rig, worker, request):
    if request.param == "shards":
        return (await rig.shards(worker, 2))[1]
    return await rig.router(worker)


async def finish(router, session, reward, group, branches=1):
    if reward is None:
        return (await router.post("/rewards", {"session_id": session, "failed": True, "group_id": group})).ok
    await router.generate("Q:", session, params={"n": branches})
    await router.reward(reward, session_id=session, group_id=group)


def advantages(page):
    return [
        (group["group_id"], [round(row["advantage"], 4) for row in group["trajectories"]]) for group in page["groups"]
    ]


async def test_groups_come_whole_once_and_in_order_of_completing(router):
    await finish(router, "a0", 1, "a", branches=3)
    await finish(router, "b0", 3, 7)
    page = await router.groups(size=2)
    assert (page["groups"], page["more"], page["skipped"]) == ([], False, NONE_SKIPPED)
    await finish(router, "b1", 7, 7)
    await finish(router, "a1", 0, "a")
    page = await router.groups(size=2, cursor=page["next_cursor"], limit=1, normalize=False)
    assert (advantages(page), page["more"]) == ([(7, [-2, 2])], True)
    page = await router.groups(size=2, cursor=page["next_cursor"])
    assert advantages(page) == [("a", [SCORE, SCORE, SCORE, -SCORE])]
    assert (await router.groups(size=2, cursor=page["next_cursor"]))["groups"] == []
    assert (await router.get(f"/groups?size=3&cursor={page['next_cursor']}")).status == 400


async def test_what_is_skipped_is_counted_by_cause(router, worker):
    worker.set_version("1")
    await router.generate("Q:", "stale0")
    worker.set_version("3")
    await router.generate("Q:", "stale1")
    for reward in (0, 1):
        await router.reward(reward, session_id=f"stale{reward}", group_id="stale")
    for group, rewards in (
        ("same", (1, 1)),
        ("failed", (None, None)),
        ("lost", (0, 1)),
        ("half", (None, 1)),
        ("good", (0, 1)),
    ):
        for number, reward in enumerate(rewards):
            await finish(router, f"{group}{number}", reward, group)
    await router.request("DELETE", "/sessions/lost0")
    page = await router.groups(size=2, informative=True, max_staleness=1)
    assert advantages(page) == [("good", [-SCORE, SCORE])]
    assert page["skipped"] == NONE_SKIPPED | {"uninformative": 2, "stale": 1, "failed": 1, "lost": 1}
    page = await router.groups(size=2, max_staleness=1, mask_stale=True)
    assert [group["group_id"] for group in page["groups"]] == ["stale", "same", "half", "good"]
    assert ([sum(row["loss_mask"]) for row in page["groups"][0]["trajectories"]], page["groups"][0]["failed"]) == (
        [2],
        1,
    )
    page = await router.page(finished=True, max_staleness=1)
    assert (len(page["trajectories"]), page["skipped"]) == (7, {"uninformative": 0, "stale": 1, "failed": 3, "lost": 1})
    assert advantages(await router.groups(size=2, group_id="half")) == [("half", [0])]


async def test_a_later_reward_keeps_the_labels_that_it_does_not_give(router):
    await router.generate("Q:", "late")
    await router.reward(0, session_id="late")
    await finish(router, "s", 0, "g")
    await router.reward(2, session_id="s", metadata={"a": 1}, replace=True)
    await router.reward(1, session_id="s", replace=True)
    await router.reward(0, session_id="late", group_id="g", replace=True)
    [group] = (await router.groups(size=2))["groups"]
    assert [(row["reward"], row["metadata"]) for row in group["trajectories"]] == [(1, {"a": 1}), (0, None)]
    assert len((await router.page(finished=True))["trajectories"]) == 2


async def test_a_failure_never_takes_a_reward_away(router):
    await finish(router, "s", 1, "g")
    assert (await router.post("/rewards", {"session_id": "s", "failed": True})).status == 409
    await finish(router, "s", None, "next")  # Another episode under the id, which got no turn.
    await finish(router, "s", None, "next")
    assert [row["reward"] for row in await router.rows()] == [1]
    assert (await router.page(finished=True))["skipped"]["failed"] == 1


async def test_a_list_of_rewards_says_which_were_not_given(router):
    for session in "ab":
        await router.generate("Q:", session)
    listed = [{"session_id": "a", "reward": 1}, {"session_id": "nobody", "reward": 1}, {"text": "Q: ok", "reward": 2}]
    assert (await router.post("/rewards", [listed[0], {"reward": 1}])).status == 400
    assert await router.rows(rewarded=True) == []
    answer = await router.post("/rewards", listed)
    assert (answer.status, [one["status"] for one in answer.json["results"]]) == (404, ["success", "error", "success"])
    assert [row["reward"] for row in await router.rows()] == [1, 2]


async def test_values_as_a_trainer_holds_them(router):
    import torch

    for session in "ab":
        await router.generate("Q:", session)
    await router.reward(1, session_id="a", metadata={"kl": float("nan"), "most": [float("inf")]})
    metadata = {np.int64(1): np.float32(0.5), "kl": torch.tensor(float("nan")), "ids": np.arange(2), "at": Path("x")}
    async with AsyncClient(router.url) as client:
        await client.reward(torch.tensor(2.0), session_id="b", group_id=np.int64(3), metadata=metadata)
        await client.generate(input_ids=np.array([500]), sampling_params={"temperature": np.float32(1)})
        with pytest.raises(RouterError, match="finite"):
            await client.reward(float("nan"), session_id="b")
    assert [(row["group_id"], row["metadata"]) for row in await router.rows(rewarded=True)] == [
        (None, {"kl": None, "most": [None]}),
        (3, {"1": 0.5, "kl": None, "ids": [0, 1], "at": "x"}),
    ]


@pytest.mark.sockets
async def test_the_clients_wait_for_the_next_groups(router):
    async with AsyncClient(router.url) as client:
        waiting = asyncio.ensure_future(client.groups(2, size=1, timeout=60))
        for name in "abc":
            await finish(router, name, 1, name)
        page = await waiting
    assert [group["group_id"] for group in page["groups"]] == ["a", "b"]
    with Client(router.url) as client:
        page = await asyncio.to_thread(client.groups, 2, size=1, cursor=page["next_cursor"], timeout=0.3)
    assert ([group["group_id"] for group in page["groups"]], page["skipped"]) == (["c"], NONE_SKIPPED)


@pytest.mark.parametrize("source", ["--url", "--data-dir"])
@pytest.mark.sockets
async def test_export_takes_groups(rig, worker, tmp_path, capsys, source):
    router, _ = await rig.shards(worker, 2, data_dir=str(tmp_path))
    for group, rewards in (("good", (0, 4)), ("same", (1, 1)), ("short", (1,))):
        for number, reward in enumerate(rewards):
            await finish(router, f"{group}{number}", reward, group)

    async def export():
        command = ["export", source, router.url if source == "--url" else str(tmp_path), "--out", str(tmp_path / "out")]
        await asyncio.to_thread(
            app, [*command, "--group-size", "2", "--informative", "--cursor-file", str(tmp_path / "at")]
        )
        return [
            (row["group_id"], round(row["advantage"], 4))
            for row in map(json.loads, (tmp_path / "out").read_text().splitlines())
        ]

    assert (await export(), "1 uninformative" in capsys.readouterr().err) == ([("good", -SCORE), ("good", SCORE)], True)
    await finish(router, "short1", 0, "short")
    assert await export() == [("short", SCORE), ("short", -SCORE)]
