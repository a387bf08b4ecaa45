"""Rewards, statuses, deletion, and handing rows out."""

import asyncio
from statistics import mean

import pytest

from tests.harness.oracle import trained
from tests.harness.serving import until
from tests.harness.worker import ABORT, HOLD


async def test_a_reply_discarded_by_resending_is_abandoned(router, worker):
    for reply in (" first", " second"):
        worker.say(reply)
        await router.generate("Q:", "s")
    assert [row["status"] for row in await router.rows()] == ["completed"] * 2
    await router.generate("Q: second!", "s")
    rows = await router.rows()
    assert [(worker.text(row["tokens"]), row["status"]) for row in rows] == [
        ("Q: first<|im_end|>", "abandoned"),
        ("Q: second! ok<|im_end|>", "completed"),
    ]
    await router.reward(1, trajectory_id=rows[0]["id"])
    assert [row["status"] for row in await router.rows()] == ["completed"] * 2


async def test_choices_of_one_call_are_never_abandoned(router, worker):
    for reply in (" one", " two", " three"):
        worker.say(reply)
    await router.generate("Q:", "s", params={"n": 2})
    await router.generate("Q:", "s")
    await router.generate("Q: three!", "s")
    assert [row["status"] for row in await router.rows()] == ["completed"] * 3


async def test_branches_share_a_reward_and_count_as_one_rollout(router, worker):
    shared = worker.say(" shared start")
    await router.generate("Q:", "forked")
    for branch in "abc":
        await router.generate(f"Q: shared start {branch}", "forked")
    await router.generate("Q:", "sibling")
    await router.reward(1, session_id="forked", group_id="g", metadata={"task": 7})
    await router.reward(0, session_id="sibling", group_id="g")
    rows = await router.rows(group_id="g")
    assert [(row["reward"], row["metadata"]) for row in rows] == [(1, {"task": 7})] * 3 + [(0, None)]
    assert mean({row["rollout_id"]: row["reward"] for row in rows}.values()) == 0.5
    assert [trained(row)[:2] == shared for row in rows] == [False, False, True, False]


async def test_shared_tokens_train_in_a_row_that_passes_the_filter(router, worker):
    shared = worker.say(" shared")
    await router.generate("Q:", "s")
    await router.generate("Q: shared a", "s")
    worker.say(" cut", ABORT)
    await router.generate("Q: shared b", "s", headers={"X-On-Abort": "return"})
    assert [trained(row)[:1] == shared for row in await router.rows()] == [True, False]
    assert [trained(row)[:1] for row in await router.rows(status="aborted")] == [shared]


async def test_eight_equal_answers_rewarded_by_text_are_eight_rows(router, worker):
    worker.improvise = lambda generation: [" 42"]
    await asyncio.gather(*(router.generate("Q:") for _ in range(8)))
    await asyncio.gather(*(router.reward(reward, text="Q: 42") for reward in range(8)))
    assert sorted(row["reward"] for row in await router.rows(rewarded=True)) == list(range(8))
    assert (await router.post("/rewards", {"reward": 1, "text": "Q: 42"})).status == 404


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"reward": 1, "session_id": "nobody"}, 404),
        ({"reward": 1, "trajectory_id": "12-34"}, 404),
        ({"reward": 1, "trajectory_id": "f" * 40}, 404),
        ({"reward": 1, "text": "never said"}, 404),
        ({"reward": 1}, 400),
        ({"session_id": "s"}, 400),
        ({"reward": "high", "session_id": "s"}, 400),
        (b'{"reward": NaN, "session_id": "s"}', 400),
    ],
)
async def test_a_reward_that_cannot_be_attached(router, body, status):
    await router.generate("Q:", "s")
    assert (await router.post("/rewards", body)).status == status
    assert await router.rows(rewarded=True) == []


@pytest.mark.slow
async def test_a_session_deleted_while_its_call_is_pending_10000_times(router, worker):
    worker.improvise, worker.scheduler.max_running = lambda generation: [HOLD], 500
    for wave in range(20):
        worker.released, names = False, [f"s{wave}-{number}" for number in range(500)]
        calls = asyncio.gather(*(router.generate("Q:", name) for name in names))
        await until(lambda: worker.running == 500)
        await asyncio.gather(*(router.request("DELETE", f"/sessions/{name}") for name in names))
        worker.released = True
        await calls
        assert (router.cache.bytes_used, router.cache.rollouts, router.cache.sessions) == (0, {}, {})
    assert await router.rows() == []
    stats = await router.stats()
    assert stats["tokens_left_out"]["session_deleted"] + stats["unrecorded"]["no_tokens"] == 10_000


async def test_a_deleted_sessions_name_starts_afresh(router, worker):
    await router.generate("Q:", "s")
    assert [(await router.request("DELETE", "/sessions/s")).ok["deleted"] for _ in range(2)] == [True, False]
    await router.generate("Q: ok!", "s")
    assert [len(row["turns"]) for row in await router.rows()] == [1]


async def test_pages_hold_100_rows_by_default_and_miss_none(router):
    await router.generate("Q:", "many", params={"n": 70})
    await router.generate("Q:", params={"n": 70})
    assert len((await router.page())["trajectories"]) == 100
    assert len({row["id"] for row in await router.rows(limit=9)}) == 140
    assert len(await router.rows(session_id="many", limit=9)) == 70
    for query in ("cursor=nonsense", "limit=0", "status=fine"):
        assert (await router.get(f"/trajectories?{query}")).status == 400


async def test_a_trainers_cursor_takes_each_finished_rollout_whole_and_once(router):
    cursor = None

    async def take():
        nonlocal cursor
        cursor = (page := await router.page(finished=True, limit=1, cursor=cursor))["next_cursor"]
        return [row["session_id"] for row in page["trajectories"]]

    for name in "abc":
        await router.generate("Q:", name, params={"n": 2})
    assert await take() == []
    for name in "ca":
        await router.reward(1, session_id=name)
    assert [await take() for _ in range(3)] == [["c", "c"], ["a", "a"], []]
    for name in "cb":
        await router.reward(0, session_id=name, replace=True)
    assert [await take() for _ in range(2)] == [["b", "b"], []]


ANSWER = " Let me think about this for a little while longer. It is"


async def refused(router, text, **target):
    status = (await router.post("/rewards", {"reward": 1, "text": text, **target})).status
    return status == 404 and await router.rows(rewarded=True) == []


@pytest.mark.parametrize("session", [None, "s"])
@pytest.mark.parametrize(("said", "text"), [(" 41.", " 42."), (" 4", " 42."), (" 41.", ""), (" 41.", " 41. Or 42.")])
async def test_a_text_that_was_never_sampled_rewards_nobody(router, worker, session, said, text):
    worker.say(ANSWER, said)
    await router.generate("Q:", session)
    assert await refused(router, f"Q:{ANSWER}{text}", session_id=session)


async def test_a_text_that_stops_short_of_a_rollouts_end_does_not_reward_it(router):
    await router.generate("Q:")
    await router.generate("Q: ok<|im_end|>A:")
    assert await refused(router, "Q: ok<|im_end|>")


@pytest.mark.parametrize("after", ["", "\n", "<|im_end|>\n", "<|im_end|>Observation: done", "\nObservation: done"])
async def test_a_last_observation_may_follow_the_rewarded_reply(router, after):
    await router.generate("Q:")
    await router.reward(1, text="Q: ok" + after)
    assert [row["reward"] for row in await router.rows()] == [1]


async def test_an_evicted_rollouts_reward_does_not_go_to_one_that_began_alike(rig, worker):
    router = await rig.router(worker, max_cache_mb=0.02)
    await router.generate("Q:")
    await router.generate("Q: ok<|im_end|>A:")
    for number in range(30):
        await router.generate(f"Other {number}")
    await router.generate("Q:")
    await router.reward(1, text="Q: ok<|im_end|>A: ok")
    assert [len(row["turns"]) for row in await router.rows(rewarded=True)] == [2]
