"""Shards, on a real Ray cluster of two nodes."""

import asyncio
import ipaddress
import random
import re
import tempfile
from contextlib import asynccontextmanager
from dataclasses import replace

import psutil
import pytest
from starlette.responses import JSONResponse

from slime_router import AsyncClient, RouterError, SlimeRouter
from slime_router.cli import app, launch
from slime_router.cluster import on_ray
from slime_router.cluster.start import start_shards
from slime_router.core.config import Config
from slime_router.core.sharding import shard_of
from slime_router.rollouts.arrange import prepare_folder
from tests import chaos
from tests.harness import models
from tests.harness.ray import add_node, loopback_cluster
from tests.harness.serving import Served, until
from tests.harness.worker import HOLD

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with loopback_cluster(2) as cluster:
        yield cluster


@asynccontextmanager
async def sharded(rig, workers, count=2, **settings):
    urls = tuple(worker.url for worker in workers)
    config = Config(hf_checkpoint=models.smol(), worker_urls=urls, port=launch.free_port(count), **settings)
    shards = await asyncio.to_thread(start_shards, config, count)
    try:
        yield [rig.http(url) for url in shards.urls]
    finally:
        await asyncio.to_thread(shards.stop)


def listening(process):
    try:
        return [found.laddr for found in process.net_connections() if found.status == "LISTEN"]
    except psutil.NoSuchProcess:
        return []


def process_of(shard):
    """Among our own descendants."""
    port = int(shard.url.rpartition(":")[2])
    children = psutil.Process().children(recursive=True)
    return next((child for child in children if any(address.port == port for address in listening(child))), None)


def session_of(shard):
    return next(name for name in map(str, range(99)) if shard_of(name, 2) == shard)


async def test_to_callers_it_is_one_router(cluster, rig, worker, tmp_path):
    async with sharded(rig, [], data_dir=str(tmp_path)) as shards:
        assert process_of(shards[0]).ppid() != process_of(shards[1]).ppid(), "each node has a shard"
        assert process_of(shards[0]).nice() == psutil.Process().nice()
        (await shards[1].post("/workers", {"url": worker.url})).ok
        names, pick = [session_of(0), session_of(1), None], random.Random(0).choice
        for name in names:
            text = f"Task {name}:"
            for turn in range(4):
                worker.say(" di", "agrams")
                answer = await shards[turn % 2].send(text, name, stream=turn > 1)
                text += (answer.events[-1] if turn > 1 else answer.ok)["text"] + "<|im_end|>"
            for shard in shards:
                assert rig.check(await shard.retrieve(text)) == 12
            await pick(shards).reward(1, text=text)
        for shard in shards:
            rows = await shard.rows(limit=1)
            assert [(row["session_id"], rig.check(row), row["reward"]) for row in rows] == [(n, 12, 1) for n in names]
            assert ((stats := await shard.stats())["turns"], stats["shards"]) == (12, {"up": 2, "total": 2})
            found = (await shard.get("/ui/data/rollouts")).ok["rollouts"]
            shown = [(await shard.get(f"/ui/data/rollouts/{one['id']}")).ok for one in found]
            assert [len(one["branch"]["turns"]) for one in shown] == [4] * 3
            metrics = (await shard.get("/metrics")).content.decode()
            assert re.findall(r'slime_router_turns_total\{shard="(\d)"\} (\d+)', metrics) == [("0", "8"), ("1", "4")]
            await shard.reward(1, trajectory_id=rows[1]["id"])

        taken, cursor = [], None
        for _ in range(5):
            cursor = (page := await pick(shards).page(finished=True, limit=1, cursor=cursor))["next_cursor"]
            taken += [row["session_id"] for row in page["trajectories"]]
        assert taken == names

        worker.improvise = lambda generation: [HOLD]
        held = asyncio.ensure_future(shards[1].generate("Q", names[1], rid="job"))
        await until(lambda: worker.running)
        await asyncio.sleep(1)
        assert (await shards[0].get("/workers")).ok["workers"][0]["load"] == 1, "shards share their load"
        (await shards[0].post("/abort_request", {"rid": "job"})).ok
        assert (await held)["meta_info"]["finish_reason"]["type"] == "abort"
        (await shards[0].post("/update_weight_version", {"new_version": "5"})).ok
        assert (len(worker.received("/update_weight_version")), (await shards[1].stats())["weight_version"]) == (1, "5")
        assert (await shards[0].request("DELETE", f"/sessions/{names[1]}")).ok["deleted"]
        (await shards[0].post("/remove_worker", {"url": worker.url})).ok
        assert (await shards[1].get("/list_workers")).ok["urls"] == []


async def test_the_others_serve_while_a_killed_shard_recovers(cluster, rig, worker, tmp_path):
    async with sharded(rig, [], data_dir=str(tmp_path)) as shards, AsyncClient(shards[0].url) as client:
        await shards[0].post("/workers", {"url": worker.url})
        await client.generate("Q:", session_id=session_of(1))
        process_of(shards[1]).kill()
        await shards[0].generate("Q:", session_of(0))
        assert "shard 1" in (await shards[0].send("Q:", session_of(1))).message
        await until(lambda: process_of(shards[1]), 90)
        process_of(shards[0]).kill()
        await client.generate("Q: ok!", session_id=session_of(1))  # Straight to its shard, then.
        assert [len(row["turns"]) for row in await shards[1].rows(session_id=session_of(1))] == [2]
        await until(lambda: process_of(shards[0]), 90)


async def test_a_shard_whose_node_is_lost_moves_with_its_store(cluster, rig, worker, tmp_path, monkeypatch):
    doomed, nodes = add_node(cluster), on_ray._nodes

    def with_own_addresses(host):
        """The driver's node, and the doomed one as another host."""
        here, *others = nodes(host)
        return [here, *(on_ray.RayNode(one.id, "127.0.0.2", "127.0.0.2") for one in others if one.id == doomed.node_id)]

    monkeypatch.setattr(on_ray, "_nodes", with_own_addresses)
    async with sharded(rig, [worker], data_dir=str(tmp_path)) as shards, AsyncClient(shards[0].url) as client:
        assert "127.0.0.2" in shards[1].url
        await client.generate("Q:", session_id=session_of(1))
        await asyncio.to_thread(cluster.remove_node, doomed)
        moved = rig.http(shards[1].url.replace("127.0.0.2", "127.0.0.1"))
        for _ in range(600):
            if (await shards[0].get(f"/sessions/{session_of(1)}")).status == 200:
                break
            await asyncio.sleep(0.2)
        assert (await shards[0].get("/health")).ok["shards"] == [shards[0].url, moved.url]
        for text in ("Q: ok<|im_end|>", "Q: ok<|im_end|> ok<|im_end|>"):
            await client.generate(text, session_id=session_of(1))
        assert client._shards == [shards[0].url, moved.url]
        assert [len(row["turns"]) for row in await moved.rows()] == [3]


async def test_chaos_on_random_shards(cluster, rig, tmp_path):
    workers = [await rig.worker(version="0") for _ in range(chaos.WORKERS)]
    async with sharded(rig, workers, data_dir=str(tmp_path), **chaos.FLAGS) as shards:
        victims = list(shards)

        async def kill():
            (old := process_of(victim := victims.pop())).kill()
            await asyncio.sleep(1)
            await until(lambda: process_of(victim) not in (None, old), 90)

        def rss():
            return sum(chaos.own_memory(process_of(shard)) for shard in shards)

        result = await chaos.Chaos(rig, workers, [shard.url for shard in shards], kill, rss, 2).run(3000, kills=2)
    assert result.passed, str(result)
    assert (result.faults["router killed"], result.checked_tokens > 4 * result.turns) == (2, True)


async def test_another_shard_count_loses_nothing(cluster, rig, worker, tmp_path):
    folder, cursor, text = str(tmp_path / "data"), None, "Q:"
    turns = dict.fromkeys([None, *map(str, range(12))], 0)
    playing = list(turns)
    for count in (2, 3, 1):
        async with sharded(rig, [worker], count, data_dir=folder) as shards:
            for name in playing:
                await shards[-1].generate(text, name)
                turns[name] += 1
            text += " ok<|im_end|>"
            trained = {row["session_id"]: rig.check(row) for row in await shards[0].rows()}
            assert trained == {name: 2 * played for name, played in turns.items()}
            finished, playing = playing[1:5], playing[:1] + playing[5:]
            for name in finished:
                await shards[0].reward(1, session_id=name)
            cursor = (page := await shards[0].page(finished=True, cursor=cursor))["next_cursor"]
            assert [row["session_id"] for row in page["trajectories"]] == finished
        app(["export", "--data-dir", folder, "--out", str(tmp_path / "out")])
        assert len((tmp_path / "out").read_text().splitlines()) == len(turns)


async def test_a_shard_that_cannot_start_says_why(cluster, worker):
    with pytest.raises(RouterError, match="shard 0 did not start: cannot listen"):
        await asyncio.to_thread(start_shards, Config(port=worker.served.port), 1)


@pytest.mark.parametrize("as_children", [False, True])
async def test_serve_with_shards_stays_on_loopback_and_ends_cleanly(cluster, rig, worker, as_children):
    flags = ["--shards", 2, "--worker-urls", worker.url, "--data-dir", rig.enter_context(tempfile.TemporaryDirectory())]
    flags += [] if as_children else ["--ray-address", cluster.address]
    with launch.slime_router("serve", *flags, port=launch.free_port(2)) as process:
        await asyncio.to_thread(process.wait)
        async with AsyncClient(process.url) as client:
            assert [(await client.generate("Q", session_id=session_of(n)))["text"] for n in (0, 1)] == [" ok"] * 2
        children = psutil.Process(process.child.pid).children(recursive=True)
        addresses = [ipaddress.ip_address(found.ip.removeprefix("::ffff:")) for c in children for found in listening(c)]
        assert len(addresses) == 2 if as_children else len(addresses) <= 3
        assert all(address.is_loopback for address in addresses)
        assert not any("dashboard.py" in part for child in children for part in child.cmdline())
    assert process.child.returncode == 0, process.log()
    assert not psutil.wait_procs(children, 20)[1]


async def test_a_child_shard_is_started_again_and_never_outlives_its_parent(rig, worker, tmp_path):
    flags = ["--shards", 2, "--worker-urls", worker.url, "--data-dir", tmp_path]
    with launch.slime_router("serve", *flags, port=(port := launch.free_port(2))) as process:
        await asyncio.to_thread(process.wait)
        second = rig.http(f"http://127.0.0.1:{port + 1}")
        await second.generate("Q:", session_of(1))
        (old := process_of(second)).kill()
        await until(lambda: process_of(second) not in (None, old), 90)
        assert [rig.check(row) for row in await second.rows(session_id=session_of(1))] == [2]
        children = psutil.Process(process.child.pid).children()
        process.child.kill()
        await until(lambda: not any(map(listening, children)), 60)


async def test_a_killed_shard_repeats_no_rollout_of_a_group(rig, worker):
    with launch.slime_router("serve", "--shards", 2, "--worker-urls", worker.url, port=launch.free_port(2)) as process:
        await asyncio.to_thread(process.wait)
        shards, cursor = [rig.http(f"http://127.0.0.1:{process.port + shard}") for shard in (0, 1)], None
        for use, victim in enumerate([shards[1], shards[0], None]):
            names = [f"{use}-{member}" for member in range(8)]
            for name in names:
                await shards[0].generate("Q:", name)
                await shards[0].reward(use, session_id=name, group_id=use)
            cursor = (page := await shards[0].groups(cursor=cursor, wait=20))["next_cursor"]
            assert [[row["session_id"] for row in group["trajectories"]] for group in page["groups"]] == [names]
            if victim:
                (old := process_of(victim)).kill()
                await until(lambda: process_of(victim) not in (None, old), 90)  # noqa: B023


async def two_routers(rig, worker):
    """Two shards in this process, of which only the first is serving."""
    served = [Served(None), Served(None)]
    config = Config(hf_checkpoint=models.smol(), worker_urls=(worker.url,), shards=2)
    config = replace(config, data_dir=str(prepare_folder(config)))
    for index, one in enumerate(served):
        one.app = SlimeRouter(config, _shard=index, _shard_urls=[each.url for each in served]).app
    await rig.serve(served[0])
    return rig.http(served[0].url), served[1]


async def test_health_waits_for_every_shard_to_start(rig, worker):
    first, second = await two_routers(rig, worker)
    assert (await first.get("/health")).status == 503
    await rig.serve(second)
    assert (await first.get("/health")).status == 200
    await first.generate("Q", session_of(1))
    await second.stop()
    assert (await first.get("/health")).status == 200


async def test_a_shard_that_was_down_for_a_relaunch_is_in_the_others_epoch(rig):
    worker = await rig.worker(version="6")
    first, second = await two_routers(rig, worker)
    for version in ("0", "8"):
        worker.set_version(version)
        await first.generate("Q", session_of(0))
    await rig.serve(second)
    await first.generate("Q", session_of(1))
    [row] = await first.rows(session_id=session_of(1))
    assert [(span["version"], span["epoch"]) for span in row["weight_versions"]] == [("8", 1)]


async def test_shards_go_on_sharing_loads_after_an_error(rig, worker):
    first, second = await two_routers(rig, worker)
    app, errors = second.app, [JSONResponse({"error": {"message": "busy"}}, 500), JSONResponse("garbled")]

    async def failing(scope, receive, send):
        await (errors.pop() if errors and "loads" in scope.get("path", "") else app)(scope, receive, send)

    second.app = failing
    await rig.serve(second)
    await until(lambda: not errors)
    worker.say(HOLD)
    call = asyncio.ensure_future(rig.http(second.url).generate("Q", session_of(1)))
    async with asyncio.timeout(20):
        while not (await first.get("/workers")).ok["workers"][0]["load"]:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
    worker.released = True
    await call
