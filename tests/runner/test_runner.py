import asyncio
from collections import Counter
from pathlib import Path

import pytest
from starlette.responses import JSONResponse

from slime_router import AsyncClient, RouterError, Runner
from tests.harness.serving import until
from tests.harness.worker import HOLD


def tasks(count):
    return [{"prompt": f"Q{number}", "number": number} for number in range(count)]


async def taken(router):
    return (await router.groups(limit=1000))["groups"]


def rewards(group):
    return sorted(row["reward"] for row in group["trajectories"])


def played(found):
    return Counter(group["trajectories"][0]["metadata"]["task"] for group in found)


async def test_each_task_gets_a_group_in_each_pass(rig, worker, ask):
    async def agent(episode):
        await ask(episode, episode.prompt)
        return {"reward": episode.task["number"], "parts": {"style": 1}}

    [router, _] = await rig.shards(worker, admin_key="admin")
    settings = {"sampling_params": {"temperature": 0.5}, "metadata": {"split": "a"}}
    report = await Runner(
        tasks(3), agent, url=router.url, api_key="admin", group_size=2, passes=2, session=settings
    ).run()
    async with AsyncClient(router.url, api_key="admin") as client:
        await client.wait_until_ready()
        found = (await client.groups(6))["groups"]
    assert (sorted(map(rewards, found)), played(found)) == (sorted([[0, 0], [1, 1], [2, 2]] * 2), {1: 2, 2: 2, 3: 2})
    row = found[0]["trajectories"][0]
    assert (row["parts"], row["metadata"]["split"], worker.last["sampling_params"]["temperature"]) == (
        {"style": 1},
        "a",
        0.5,
    )
    assert (report.episodes, report.mean_reward, [one.groups for one in report.passes]) == (12, 1, [3, 3])


async def test_a_bad_task_or_key_is_an_error_before_anything_runs(rig, worker, ask):
    router = await rig.router(worker, admin_key="admin")
    with pytest.raises(RouterError, match="task 4 has no 'prompt'"):
        await Runner([*tasks(3), {"question": "Q"}], ask, url=router.url, api_key="admin").run()
    with pytest.raises(RouterError, match="--admin-key"):
        await Runner(tasks(3), ask, url=router.url).run()
    assert worker.received() == []


@pytest.mark.parametrize("has_grader", [True, False])
async def test_what_follows_a_crash_or_a_timeout(router, ask, has_grader):
    async def agent(episode):
        kind = episode.prompt
        await ask(episode, params={"max_new_tokens": 1 if kind == "rambles" else 9})
        if kind == "hangs":
            await asyncio.Event().wait()
        if kind != "works":
            raise KeyError(kind)
        return 1

    async def grader(attempted):
        return {"0": attempted.output, "1": -2, "timeout": -3}[attempted.status]

    kinds = [{"prompt": kind} for kind in ("works", "rambles", "crashes", "hangs")]
    runner = Runner(
        kinds, agent, grader if has_grader else None, url=router.url, group_size=1, timeout=2, policy_reward=-1
    )
    report = await runner.run()
    rows = sorted((group["trajectories"][0] for group in await taken(router)), key=lambda row: row["metadata"]["task"])
    assert [row["reward"] for row in rows] == ([1, -2, -2, -3] if has_grader else [1, -1, -1])
    assert (rows[-1]["outcome"], report.failed_episodes) == ("timeout", 0 if has_grader else 1)
    assert ["KeyError: 'crashes'" in file.read_text() for file in Path(report.folder).glob("failed/*/*/*")] == [
        True
    ] * report.failed_episodes


async def test_an_episode_that_a_worker_lets_down_is_tried_again_and_never_graded(rig, worker, ask):
    router, graded = await rig.router(worker, max_attempts=1), []

    async def grader(attempted):
        graded.append(attempted.status)
        return 1

    worker.answer({"error": "CUDA error"}, 500)
    await Runner(tasks(1), ask, grader, url=router.url, group_size=2).run()
    [group] = await taken(router)
    assert (graded, rewards(group), group["failed"]) == (["0", "0"], [1, 1], 0)


async def test_a_pause_times_nobody_out_and_publishing_always_continues(router, worker, ask):
    async def grader(attempted):
        return attempted.status == "0"

    worker.say(" so", HOLD)
    running = asyncio.create_task(Runner(tasks(1), ask, grader, url=router.url, group_size=1, timeout=2).run())
    await until(lambda: worker.running)
    (await router.post("/pause_generation", {"mode": "abort"})).ok
    await asyncio.sleep(2.5)
    async with AsyncClient(router.url) as client:
        worker.routes["/update_weights_from_disk"] = JSONResponse({"success": False, "message": "no such folder"}, 400)
        with pytest.raises(RouterError, match="no such folder"):
            await client.publish("missing", 1)
    assert (await running).mean_reward == 1


async def test_a_broken_grader_stops_the_run_and_loses_no_task(router, worker, ask, tmp_path):
    is_broken = True

    async def grader(attempted):
        return attempted.task["answer"] if is_broken else 1

    runner = Runner(tasks(30), ask, grader, url=router.url, group_size=4, concurrency=8, folder=tmp_path)
    with pytest.raises(RouterError, match=r"nearly all episodes fail.*KeyError: 'answer'"):
        await runner.run()
    assert len(worker.received()) < 100  # Of 120. It takes 36 in a row, and one slow group can split them.
    is_broken = False
    await runner.run()
    assert played(await taken(router)) == dict.fromkeys(range(1, 31), 1)


@pytest.mark.parametrize("stopped", ["runner", "router", "both", "store"])
async def test_after_a_stop_no_task_is_lost_or_done_twice(rig, worker, ask, tmp_path, stopped):
    """Task 2 is caught with one episode graded, and the other between two turns."""
    router, graded, go_on = await rig.router(worker, data_dir=str(tmp_path / "store")), Counter(), asyncio.Event()
    begun, is_caught = Counter(), asyncio.Event()

    async def agent(episode):
        number = episode.task["number"]
        await ask(episode)
        begun[number] += 1
        if (number, begun[number]) == (1, 2):
            is_caught.set()
            await go_on.wait()
            return "gave up, since the router was away"
        return "done"

    async def grader(attempted):
        graded[attempted.task["number"]] += 1
        return attempted.output == "done"

    def start():
        runner = Runner(tasks(4), agent, grader, url=router.url, group_size=2, concurrency=1, folder=tmp_path / "run")
        return asyncio.create_task(runner.run())

    running = start()
    await is_caught.wait()
    with pytest.raises(RouterError, match="going on in another process"):
        await start()
    before = await taken(router) if stopped == "store" else []
    if stopped in ("runner", "both"):
        running.cancel()
        await asyncio.wait([running])
    if stopped != "runner":
        await router.stop()
        go_on.set()
        folder = tmp_path / ("another" if stopped == "store" else "store")
        router = await rig.router(worker, data_dir=str(folder), port=router.served.port)
    await (start() if running.done() else running)
    found = before + await taken(router)
    assert (played(found), list(map(rewards, found))) == ({1: 1, 2: 1, 3: 1, 4: 1}, [[1, 1]] * 4)
    assert graded == {0: 2, 1: 3 if stopped == "store" else 2, 2: 2, 3: 2}
    assert (await start()).episodes == 8 and graded.total() <= 9


async def test_an_evaluation_trains_nothing_and_a_judge_is_kept_apart(rig, worker, ask, tmp_path):
    judge = await rig.worker()
    router = await rig.router(worker_urls=(worker.url, f"judge={judge.url}"), hf_checkpoint=worker.model.name)

    async def grader(attempted):
        await ask(attempted.judge, model="judge")
        await ask(attempted.judge, "The wrong model")
        return attempted.task["number"]

    runner = Runner(tasks(2), ask, grader, url=router.url, group_size=2, evaluate=True, folder=tmp_path)
    for _ in range(2):
        report = await runner.run()
        assert (report.mean_reward, report.standard_error, report.pass_at) == (0.5, 0.5, {1: 0.5, 2: 0.5})
    assert (await router.rows(), await taken(router), len(judge.received())) == ([], [], 8)
    assert [len(row["turns"]) for row in await router.rows(train="false")] == [1] * 8


async def test_uninformative_tasks_are_skipped_and_reported(router, ask):
    calls = Counter()

    async def agent(episode):
        await ask(episode)
        calls[episode.prompt] += 1
        return calls[episode.prompt] % 2 if episode.prompt == "Q0" else 0.5

    report = await Runner(tasks(2), agent, url=router.url, group_size=2, passes=5, favour_informative=True).run()
    assert calls == {"Q0": 10, "Q1": 4}
    assert [(one.groups, one.informative, one.skipped, one.skipped_reward) for one in report.passes[:2]] == [
        (2, 1, 0, None),
        (1, 1, 1, 0.5),
    ]


@pytest.mark.parametrize("staleness", [0, 1])
async def test_a_slow_trainer_gets_no_stale_group_though_some_take_long(router, ask, staleness):
    async def agent(episode):
        await ask(episode)
        await asyncio.sleep(1.5 if episode.task["number"] == 3 else 0)
        return 1

    running = asyncio.create_task(Runner(tasks(12), agent, url=router.url, group_size=2, max_staleness=staleness).run())
    async with AsyncClient(router.url) as client:
        cursor = None
        for step in range(1, 5):
            page = await client.groups(3, cursor=cursor, max_staleness=staleness, timeout=30)
            assert (len(page["groups"]), page["skipped"]["stale"]) == (3, 0)
            cursor = page["next_cursor"]
            await asyncio.sleep(0.3)
            await client.request("POST", "/update_weight_version", {"new_version": str(step)})
    await running


async def test_more_run_at_once_while_the_workers_have_room(router, ask, monkeypatch):
    monkeypatch.setattr("psutil.cpu_percent", lambda: 0)
    all_there = asyncio.Barrier(64)

    async def agent(episode):
        await ask(episode)
        return await all_there.wait() >= 0

    assert (await Runner(tasks(8), agent, url=router.url, timeout=60).run()).mean_reward == 1


async def test_an_agent_cannot_reward_itself(router, ask):
    async def agent(episode):
        await ask(episode)
        statuses.append((await router.post(f"/sessions/{episode.session_id}/rewards", {"reward": 100})).status)
        return 0

    statuses = []
    await Runner(tasks(1), agent, url=router.url, group_size=2).run()
    assert (statuses, list(map(rewards, await taken(router)))) == ([403, 403], [[0, 0]])


async def test_a_restart_by_the_same_command_costs_the_trainer_no_group(rig, worker, ask):
    async def agent(episode):
        await ask(episode)
        if episode.task["number"] == 20:
            half_way.set()
            await restarted.wait()
        return episode.task["number"]

    half_way, restarted, router = asyncio.Event(), asyncio.Event(), await rig.router(worker)
    cursor = (await router.groups())["next_cursor"]
    running = asyncio.ensure_future(Runner(tasks(40), agent, url=router.url, group_size=2, concurrency=4).run())
    await half_way.wait()
    await router.stop()
    router = await rig.router(worker, port=router.served.port)
    restarted.set()
    await running
    assert played((await router.groups(cursor=cursor))["groups"]) == dict.fromkeys(range(1, 41), 1)


async def test_an_agent_that_never_names_the_train_model_stops_the_run(router):
    async def agent(episode):
        body = {"model": "gpt-4o", "messages": episode.messages}
        (await router.post(f"/sessions/{episode.session_id}/v1/chat/completions", body)).ok
        return 1

    with pytest.raises(RouterError, match=r"train_model.*'gpt-4o'"):
        await Runner(tasks(2), agent, url=router.url, group_size=2, session={"train_model": "policy"}).run()
    assert (await router.groups())["skipped"]["failed"] == 2


async def test_a_policys_failure_gets_the_lowest_reward_of_its_group(router, ask):
    async def agent(episode):
        reward = next(given)
        await ask(episode, params={"max_new_tokens": 1})
        return -float(reward)

    given = iter([None, 2, 3])
    report = await Runner(tasks(1), agent, url=router.url, group_size=3).run()
    assert (list(map(rewards, await taken(router))), report.mean_reward) == ([[-3, -3, -2]], pytest.approx(-8 / 3))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (1, 1, 0)),
        ({"temperature": 0.7}, (0.7, 1, 0)),
        ({"session": {"sampling_params": {"top_p": 0.9}}}, (1, 0.9, 0)),
        ({"evaluate": True}, (0, 0.5, 1)),
        ({"evaluate": True, "temperature": 0.7}, (0.7, 0.5, 1)),
    ],
)
async def test_an_agent_does_not_choose_how_a_training_run_samples(router, worker, ask, options, expected):
    async def agent(episode):
        await ask(episode, params={"temperature": 0, "top_p": 0.5, "presence_penalty": 1})
        return 1

    await Runner(tasks(1), agent, url=router.url, group_size=1, **options).run()
    assert tuple(map(worker.last["sampling_params"].get, ("temperature", "top_p", "presence_penalty"))) == expected


@pytest.mark.parametrize(
    ("temperature", "cause"), [(0, "no token would train"), (-1, "negative"), (float("nan"), "number")]
)
def test_a_temperature_that_cannot_train_is_refused(temperature, cause):
    with pytest.raises(RouterError, match=cause):
        Runner(tasks(1), None, temperature=temperature)
