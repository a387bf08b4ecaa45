"""Whole runs: several sets, evaluations at intervals, rollbacks, and the end."""

import asyncio
import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
import ray

from radix.clock import stamp_at
from slime_router import AsyncClient, Retry, RouterError, Runner
from slime_router.core.versions import DEFAULT
from slime_router.rollouts.groups.runs import RunNotice, last_ending
from slime_router.runner.on_ray import RayNodes
from slime_router.runner.run import Run, RunSettings, is_due
from slime_router.runner.run_file import read_run_file
from slime_router.runner.task_set import TaskSet
from tests.harness.ray import add_node, loopback_cluster
from tests.harness.serving import until
from tests.runner.test_runner import rewards, taken, tasks

RUN_FILE = """\ufeff
agent = "tests.runner.test_runs:agent"
group-size = 2
passes = 3
max_staleness = 1
session = { max_length = 100 }

[train.maths]
tasks = "maths.csv"
weight = 3
require = "answer"

[evaluate.held_out]
tasks = "sub/held.jsonl"
every = 2
group_size = 1
"""


async def agent(episode):
    async with AsyncClient(episode.url, api_key=episode.api_key) as client:
        await client.generate(episode.prompt)
    return episode.task["number"] % 2


def test_a_run_file(tmp_path):
    (tmp_path / "run.toml").write_text(RUN_FILE)
    (maths, held_out), settings = read_run_file(tmp_path / "run.toml", {"url": "far:1"}, only_evaluations=False)
    assert (maths.tasks, maths.group_size, maths.passes, maths.require) == (tmp_path / "maths.csv", 2, 3, ("answer",))
    assert (held_out.evaluate, held_out.group_size, held_out.passes, held_out.settings["max_length"]) == (
        True,
        1,
        1,
        100,
    )
    assert (settings.url, settings.max_staleness) == ("far:1", 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight = 3", "wieght = 3", r"\[train.maths\].*unknown key `wieght`"),
        ("weight = 3", "weight = 0", r"\[train.maths\].*weight must be above 0"),
        ("weight = 3", "every = 3", "for an evaluation"),
        ("weight = 3", "url = 'x'", r"\[train.maths\].*`url`"),
        ("weight = 3", "show = 'file'", "TASK_FILE has another use"),
        ('tasks = "maths.csv"', "", "`tasks`"),
        ("[train.maths]", "[train]", r"\[train.NAME\]"),
        ("[train.maths]", '[train."../x"]', "needs a name"),
        ("passes = 3", "passes = three", "line 4"),
    ],
)
def test_a_fault_in_a_run_file_is_named(tmp_path, old, new, message):
    (tmp_path / "run.toml").write_text(RUN_FILE.replace(old, new))
    with pytest.raises(RouterError, match=message):
        read_run_file(tmp_path / "run.toml", {}, only_evaluations=False)


@pytest.mark.parametrize(
    ("every", "last", "version", "changes", "due"),
    [
        (None, "", "3", 0, True),
        (None, "0.0/1", "9", 8, False),
        (2, f"0.0/{DEFAULT}", "2", 1, True),
        (5, "0.0/10", "14", 4, False),
        (2, "0.0/step-1", "step-3", 2, True),
        (5, "1.0/10", "3", 1, True),
    ],
)
def test_when_an_evaluation_is_due(every, last, version, changes, due):
    assert is_due(every, last, SimpleNamespace(lineage="0.0", weight_version=version), changes) is due


async def train(client, steps, cursor=None, batch=4, **query):
    """Returns each step's groups, by the metadata of one of their rows, and its cursor."""
    history = {}
    for step in steps:
        page = await client.groups(batch, cursor=cursor, timeout=60, **query)
        if not page["groups"]:
            assert page["ended"]
            break
        cursor = page["next_cursor"]
        history[step] = [group["trajectories"][0]["metadata"] for group in page["groups"]], cursor
        await client.request("POST", "/update_weight_version", {"new_version": str(step)})
    return history


async def test_sets_are_mixed_by_weight_and_evaluated_at_intervals(router, tmp_path):
    shared = {"agent": agent, "group_size": 2}
    sets = [
        TaskSet(name="much", tasks=tasks(12), weight=3, shuffle=True, **shared),
        TaskSet(name="little", tasks=tasks(6), **shared),
        TaskSet(name="held_out", tasks=tasks(2), evaluate=True, every=2, **shared),
    ]
    settings = RunSettings(url=router.url, max_staleness=0, folder=str(tmp_path))
    running = asyncio.create_task(Run(sets, settings, None).run())
    async with AsyncClient(router.url) as client:
        history = await train(client, range(1, 9), max_staleness=0)
    report, steps = await running, [labels for labels, _ in history.values()]
    mixes = [Counter(one["task_set"] for one in labels) for labels in steps]
    assert mixes == [{"much": 3, "little": 1}] * 4 + [{"little": 2}]
    order = [one["task"] for labels in steps for one in labels if one["task_set"] == "much"]
    assert (sorted(order), sorted(order[:6]) == [1, 2, 3, 4, 5, 6]) == (list(range(1, 13)), False)
    assert [point.version for point in report.train["much"].by_version] == [DEFAULT, "1", "2", "3"]
    assert [one.weight_versions[0] for one in report.evaluate["held_out"]] == [DEFAULT, "2", "4"]
    kept = [json.loads(file.read_text()) for file in tmp_path.glob("evaluate-held_out/evaluations/*")]
    assert [[result["rewards"] for result in one["results"]] for one in kept] == [[[0, 0], [1, 1]]] * 3
    [first, *_] = (await router.get("/ui/data/health")).ok["versions"]
    assert first["task_sets"].keys() == {"much", "little", "held_out, evaluation"}


async def test_an_evaluation_names_each_version_that_it_met(router, worker, caplog):
    async def updating(episode):
        worker.set_version(str(episode.task["number"] + 1))
        return await agent(episode)

    report = await Runner(tasks(2), updating, url=router.url, group_size=1, concurrency=1, evaluate=True).run()
    assert [(point.version, point.mean_reward) for point in report.by_version] == [("1", 0), ("2", 1)]
    assert (report.weight_versions, "versions 1, 2" in caplog.text) == (["1", "2"], True)


@pytest.mark.parametrize("query", [{}, {"max_staleness": 1}], ids=["any age", "bounded"])
@pytest.mark.parametrize("count", [12, 24], ids=["after its end", "under way"])
@pytest.mark.parametrize("restarts", [False, True])
async def test_after_a_rollback_every_task_reaches_the_model_once(rig, worker, tmp_path, query, count, restarts):
    router = await rig.router(worker)
    runner = Runner(tasks(count), agent, url=router.url, group_size=2, max_staleness=1, folder=tmp_path)
    running = asyncio.create_task(runner.run())
    async with AsyncClient(router.url) as client:
        before = await train(client, range(1, 4), **query)
        if count == 12:
            await running
        if restarts:  # That drops what was delivered.
            await router.stop()
            router = await rig.router(worker, port=router.served.port)
        await client.request("POST", "/update_weight_version", {"new_version": "1"})
        running = asyncio.create_task(runner.run()) if running.done() else running
        after = await train(client, range(2, 20), before[1][1], **query)
    await running
    trained = [one["task"] for labels, _ in (before[1], *after.values()) for one in labels]
    assert sorted(trained) == list(range(1, count + 1))


async def test_a_trainer_hears_of_the_end_only_of_its_own_experiment(rig, worker):
    router = await rig.router(worker)
    assert (await router.groups())["ended"] is False
    await Runner(tasks(3), agent, url=router.url, group_size=1).run()
    assert [(await router.groups(limit=limit))["ended"] for limit in (2, 4)] == [False, True]
    cursor = (await router.groups())["next_cursor"]
    await router.stop()
    router = await rig.router(worker, port=router.served.port)
    assert [(await router.groups(cursor=given))["ended"] for given in (cursor, None)] == [True, False]


async def held_run(router):
    """A run whose only episode has begun, and the event that lets it end."""
    began, may_end = asyncio.Event(), asyncio.Event()

    async def held(episode):
        began.set()
        await may_end.wait()
        return await agent(episode)

    running = asyncio.create_task(Runner(tasks(1), held, url=router.url, group_size=1).run())
    await began.wait()
    return running, may_end


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_run_that_was_given_up_does_not_hide_the_end_of_the_next(rig, worker, monkeypatch, restarts):
    monkeypatch.setattr("slime_router.rollouts.groups.runs.SILENT_SECONDS", 0.2)
    router = await rig.router(worker)
    given_up, _ = await held_run(router)
    given_up.cancel()
    await asyncio.wait([given_up])
    if restarts:
        await router.stop()
        router = await rig.router(worker, port=router.served.port)
    await Runner(tasks(1), agent, url=router.url, group_size=1).run()
    async with AsyncClient(router.url) as client:
        page = await client.groups(2, timeout=20)
    assert (len(page["groups"]), page["ended"]) == (1, True)


async def test_a_run_that_goes_on_keeps_the_trainer_after_another_has_ended(router, monkeypatch):
    monkeypatch.setattr("slime_router.rollouts.groups.runs.SILENT_SECONDS", 0)
    monkeypatch.setattr("slime_router.runner.run.RENEW_SECONDS", 0)
    running, may_end = await held_run(router)
    await Runner(tasks(1), agent, url=router.url, group_size=1).run()
    async with asyncio.timeout(20):
        while (await router.groups())["ended"]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    may_end.set()
    await running
    assert (await router.groups())["ended"]


@pytest.mark.parametrize(
    ("said", "started", "ending"),
    [
        ([], 0, None),
        ([("", 10)], 0, None),
        ([("0.0", 10)], 0, ("0.0", 10)),
        ([("0.0", 10), ("1.0", 20)], 990, ("1.0", 20)),
        ([("0.0", 10), ("", 20)], 0, None),  # The later run may be taken up again.
        ([("", 10), ("0.0", 20)], 0, ("0.0", 20)),
        ([("", 990), ("0.0", 995)], 0, None),
        ([("", 10), ("0.0", 20)], 990, None),  # The router was away, so it could not hear the first.
    ],
)
def test_which_ending_holds(said, started, ending):
    notices = [RunNotice(lineage, stamp_at(time)) for lineage, time in said]
    assert last_ending(notices, stamp_at(started), now=1000) == (ending and (ending[0], stamp_at(ending[1])))


@pytest.mark.parametrize("parts", [{f"part {number}": 1 for number in range(300)}, {"caf\udce9": 1}])
async def test_no_reward_is_lost_for_its_parts(router, parts):
    async def grader(attempted):
        return {"reward": 1, "parts": parts}

    await Runner(tasks(1), agent, grader, url=router.url, group_size=2).run()
    assert list(map(rewards, await taken(router))) == [[1, 1]]


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("hides_it", [False, True])
async def test_a_judge_that_is_away_for_a_moment_costs_no_episode(rig, worker, ask, status, hides_it):
    judge = await rig.worker()
    router = await rig.router(worker_urls=(worker.url, f"judge={judge.url}"), hf_checkpoint=worker.model.name)

    async def grader(attempted):
        try:
            return bool(await ask(attempted.judge, model="judge"))
        except AssertionError:
            if hides_it and status == 503:
                return 0
            raise

    judge.answer({"error": "busy"}, status)
    await Runner(tasks(1), agent, grader, url=router.url, group_size=1).run()
    assert list(map(rewards, await taken(router))) == [[1]]


async def test_a_step_that_never_works_fails_its_episode_and_is_torn_down(router):
    calls = Counter()

    async def setup(episode):
        calls["setup"] += 1
        if episode.task["number"]:
            raise Retry("no sandbox")

    async def teardown(episode):
        calls["teardown"] += 1

    report = await Runner(tasks(2), agent, url=router.url, group_size=1, setup=setup, teardown=teardown).run()
    assert (report.episodes, report.failed_episodes, calls) == (1, 1, {"setup": 4, "teardown": 4})


@pytest.mark.slow
async def test_on_ray_with_a_lost_node_and_a_rollback_every_task_reaches_the_model_once(router, tmp_path):
    ask = """curl -sf --noproxy '*' "$ANTHROPIC_BASE_URL/generate" -H "x-api-key: $OPENAI_API_KEY" -d '{"text": "Q"}'"""
    # The parent of the command's shell is the node's actor. In the second half, episodes wait for the node's death.
    command = (
        f'{ask}; echo $PPID >> "$RUN_DIR/actors"; while [ $TASK_ID -gt 12 -a ! -e "$RUN_DIR/lost" ]; do sleep .1; done'
    )
    with loopback_cluster(1) as cluster:
        _, doomed = [add_node(cluster, cpus=1) for _ in range(2)]
        options = {"group_size": 2, "max_staleness": 1, "concurrency": 16, "ray": True, "here": str(tmp_path)}
        running = asyncio.create_task(Runner(tasks(24), command, "echo 1", url=router.url, **options).run())
        async with AsyncClient(router.url) as client:
            before = await train(client, range(1, 4), max_staleness=1)
            await until(lambda: len((tmp_path / "actors").read_text().split()) >= 28, 60)
            await asyncio.to_thread(cluster.remove_node, doomed, allow_graceful=False)
            (tmp_path / "lost").touch()
            await client.request("POST", "/update_weight_version", {"new_version": "1"})
            after = await train(client, range(2, 20), before[1][1], max_staleness=1)
        report = await running
    trained = [one["task"] for labels, _ in (before[1], *after.values()) for one in labels]
    assert (sorted(trained), report.failed_episodes) == (list(range(1, 25)), 0)
    assert len(set((tmp_path / "actors").read_text().split())) == 2
    assert "its Ray node was lost" in "".join(file.read_text() for file in Path(report.folder).rglob("failure.txt"))


@pytest.mark.parametrize(
    "error",
    [
        ray.exceptions.ActorDiedError(),
        ray.exceptions.ActorUnschedulableError("its node is gone"),
        ray.exceptions.OutOfMemoryError("Ray has killed it to free memory"),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_however_ray_loses_an_actor_its_episodes_are_played_again(error, monkeypatch):
    actor = SimpleNamespace(**dict.fromkeys(("play", "read"), SimpleNamespace(remote=AsyncMock(side_effect=error))))
    node = {"Alive": True, "NodeID": ray.NodeID.from_random().hex(), "NodeManagerAddress": "", "Resources": {"CPU": 1}}
    monkeypatch.setattr("slime_router.runner.on_ray.WATCH_SECONDS", 0.01)
    monkeypatch.setattr(ray, "nodes", lambda: [node])
    monkeypatch.setattr(ray, "remote", lambda **options: lambda kind: SimpleNamespace(remote=lambda *given: actor))
    nodes = RayNodes(ray, SimpleNamespace(client=SimpleNamespace(url="http://127.0.0.1:1"), api_key=None))
    watching = asyncio.create_task(nodes.watch())
    tried = await nodes.player_for(TaskSet(tasks=[], agent=agent))(None)
    assert (tried.may_try_again, tried.result.failure) == (True, "its Ray node was lost")
    await until(lambda: actor.read.remote.call_count > 3 or watching.done())
    assert watching.cancel()


@pytest.mark.slow
async def test_a_node_that_joins_later_and_cannot_reach_the_router_stops_the_run(router, tmp_path, monkeypatch):
    with loopback_cluster(1) as cluster:
        add_node(cluster, cpus=1)
        options = {"url": router.url, "ray": True, "here": str(tmp_path)}
        running = asyncio.create_task(Runner(tasks(1), 'touch "$RUN_DIR/began"; sleep 60', "echo 1", **options).run())
        await until((tmp_path / "began").exists, 60)
        # It has no CPU, so nothing is sent to it.
        listed = [*ray.nodes(), {"Alive": True, "NodeID": "other", "NodeManagerAddress": "127.0.0.2", "Resources": {}}]
        monkeypatch.setattr(ray, "nodes", lambda: listed)
        with pytest.raises(RouterError, match="other nodes cannot reach the router"):
            await asyncio.wait_for(running, 30)
