"""What the store drops for room, and what it does when there is none."""

import asyncio
import itertools
import re
import resource
import shutil
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from slime_router import RouterError
from slime_router.cli import launch
from slime_router.core.config import MB, Config
from slime_router.rollouts import retention
from slime_router.rollouts.store import disk, schema, writer
from tests.harness import models
from tests.harness.serving import until

_firsts = itertools.count(500)


@pytest.fixture
def stored(rig, worker, tmp_path):
    return lambda **settings: rig.router(worker, data_dir=str(tmp_path / "data"), **settings)


def long_prompt(tokens=10_000):
    return [next(_firsts), *range(tokens)]


async def finish(router, *sessions, **fields):
    for session in sessions:
        await router.generate("Q:", session)
        await router.reward(1, session_id=session, **fields)


async def take_all(router):
    page = await router.page(finished=True, limit=1000)
    rows = page["trajectories"]
    while (page := await router.page(finished=True, limit=1000, cursor=page["next_cursor"]))["trajectories"]:
        rows += page["trajectories"]
    return rows


async def test_a_small_cache_loses_no_rewarded_rollout(rig, worker):
    router = await rig.router(worker, max_cache_mb=1)

    async def play(name):
        await router.generate(long_prompt(2000), name)
        await router.reward(1, session_id=name)

    await asyncio.gather(*(play(f"s{number}") for number in range(200)))
    assert len(await take_all(router)) == 200 and (await router.stats())["evicted"]["rollouts"] > 100


async def test_sessions_that_are_opened_on_a_full_cache_work(rig, worker):
    router = await rig.router(worker, max_cache_mb=0.02)
    for version in range(7):
        worker.set_version(str(version))
        await finish(router, f"old{version}", f"older{version}")
    opened = [await router.open(f"s{number}") for number in range(32)]
    for one in opened:
        await router.generate("Q:", headers={"Authorization": f"Bearer {one['key']}"})


async def test_a_full_store_refuses_new_rollouts_and_keeps_every_one_that_it_acknowledged(stored, caplog):
    router, rewarded = await stored(max_disk_mb=2), []
    reply = await router.generate(begun := long_prompt(), "begun")
    while (answer := await router.send(long_prompt(), name := f"s{len(rewarded)}")).status == 200:
        await router.reward(1, session_id=name)
        rewarded.append(name)
    assert (answer.status, "--max-disk-mb" in answer.message, "--max-disk-mb" in caplog.text) == (507, True, True)
    assert (await router.request("PUT", "/sessions/new", {})).status == 507
    await router.generate([*begun, *reply["output_ids"], 198], "begun")
    assert [row["session_id"] for row in await take_all(router)] == rewarded and len(rewarded) > 20
    await router.generate(long_prompt(), "after")
    stats = await router.stats()
    assert (stats["refused_for_room"], stats["dropped_from_disk"]["undelivered"]) == (2, 0)
    assert stats["dropped_from_disk"]["delivered"] > 0


async def test_delivered_rollouts_go_first_and_then_those_long_idle(stored, monkeypatch):
    router = await stored(max_disk_mb=2)

    async def add(name):
        await router.open(name)
        return (await router.send(long_prompt(), name)).status

    await add("idle")
    for number in range(10):
        await add(f"delivered{number}")
        await router.reward(1, session_id=f"delivered{number}")
    await take_all(router)
    await add("awaited")
    await router.reward(1, session_id="awaited")
    names = (f"s{number}" for number in itertools.count())
    while (await router.request("PUT", f"/sessions/{(name := next(names))}", {})).status == 200:
        await router.generate(long_prompt(), name)
    assert (await router.stats())["dropped_from_disk"] == {
        "delivered": 10,
        "failed": 0,
        "evaluation": 0,
        "undelivered": 0,
    }
    monkeypatch.setattr(retention, "LONG_IDLE_SECONDS", 0)
    assert await add("last") == 200
    left = [row["session_id"] for row in await router.rows()]
    assert ("idle" in left, left[0], left[-1]) == (False, "awaited", "last")


@pytest.mark.parametrize("reports", [False, True])
async def test_a_trainer_that_has_its_tokens_from_the_replies_is_never_refused(stored, tmp_path, reports):
    router = await stored(max_disk_mb=2)
    await finish(router, "forgotten")
    store, log = tmp_path / "data/rollouts.db", tmp_path / "data/rollouts.db-wal"
    for _ in range(100):
        reply = await router.generate(prompt := long_prompt())
        if reports:
            await router.reward(1, tokens=prompt + reply["output_ids"], delivered=True)
        assert log.stat().st_size < MB  # Its share of the bound, and one commit, which may drop many rollouts.
    assert store.stat().st_size < 2.25 * MB + sum(map(len, router.cache.forest.vocabulary.pieces))
    assert (await router.rows())[0]["session_id"] == "forgotten"


async def test_on_a_full_disk_delivered_rollouts_make_room_and_deletes_work(stored, tmp_path, monkeypatch):
    def usage(path):
        return SimpleNamespace(total=2**24, free=max(room - router.rollouts.store.used_bytes, 0) if router else room)

    router, room = None, 2**24
    monkeypatch.setattr(shutil, "disk_usage", usage)
    router = await stored()
    room = router.rollouts.store.used_bytes + 300_000

    async def add(name):
        await router.open(name)
        return await router.send(long_prompt(20_000), name)

    number = 0
    while (answer := await add(f"s{number}")).status == 200:
        number += 1
    assert (answer.status, "disk" in answer.message, number > 1) == (507, True, True)
    assert not (tmp_path / "data/rollouts.reserve").exists()
    assert ((health := await router.get("/health")).status, "disk is full" in health.message) == (503, True)
    assert (await router.request("DELETE", "/sessions/s0")).ok["deleted"]
    await router.reward(1, session_id="s1")
    await take_all(router)
    for name in ("after", "another"):
        (await add(name)).ok
    assert (await router.stats())["dropped_from_disk"] == {
        "delivered": 1,
        "failed": 0,
        "evaluation": 0,
        "undelivered": 0,
    }
    room = 2**30
    (await add("with-room")).ok
    assert (await router.get("/health")).ok and (tmp_path / "data/rollouts.reserve").exists()


@pytest.mark.slow
async def test_a_limit_on_file_size_lowers_the_bound(rig, worker, tmp_path):
    flags = "--hf-checkpoint", models.smol(), "--worker-urls", worker.url
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (6 * MB, 6 * MB))
    process = rig.enter_context(launch.slime_router("serve", *flags, preexec_fn=limit))
    await asyncio.to_thread(process.wait)
    router = rig.http(process.url)
    for number in range(300):  # Twice the limit.
        await router.generate(long_prompt(), f"s{number}")
        await router.reward(1, session_id=f"s{number}", delivered=True)
    assert (await router.stats())["max_disk_bytes"] < 6 * MB


async def test_a_quota_lowers_the_bound_until_there_is_room_again(stored, monkeypatch):
    router = await stored()
    database = router.rollouts.store.database.file.connection
    database.execute(f"PRAGMA max_page_count = {5 * MB // schema.PAGE_BYTES}")
    monkeypatch.setattr(disk, "PROBE_SECONDS", 3600)
    for number in range(200):
        await router.generate(long_prompt(), f"s{number}")
        await router.reward(1, session_id=f"s{number}", delivered=True)
    assert (await router.stats())["max_disk_bytes"] < 5 * MB and (await router.get("/health")).ok
    database.execute("PRAGMA max_page_count = 1000000")
    monkeypatch.setattr(disk, "PROBE_SECONDS", 0)
    await router.generate("Q:")
    assert (await router.stats())["max_disk_bytes"] > 100 * MB


async def test_a_store_that_can_write_nothing_is_unhealthy_until_it_can(router):
    database = router.rollouts.store.database.file.connection
    database.execute("PRAGMA query_only = ON")
    assert ((await router.send("Q:")).status, (health := await router.get("/health")).status) == (507, 503)
    assert "readonly" in health.message
    database.execute("PRAGMA query_only = OFF")
    assert (await router.get("/health")).ok


async def test_health_and_metrics_tell_of_a_writer_that_is_stuck(router, monkeypatch):
    monkeypatch.setattr(writer, "STALLED_SECONDS", 0.1)
    await finish(router, "s")
    release, store = threading.Event(), router.rollouts.store
    stuck = store.write(lambda database: release.wait(60))
    await until(lambda: store.stalled_seconds > 0.1)
    health, metrics = await router.get("/health"), (await router.get("/metrics")).content.decode()
    release.set()
    assert (health.status, "stuck" in health.message, await stuck) == (503, True, True)
    assert float(re.search(r"\nslime_router_store_stalled_seconds (.+)", metrics)[1]) > 0.1


@pytest.mark.parametrize("given_with", ["opening", "reward"])
async def test_a_groups_long_metadata_is_stored_once(stored, given_with):
    router, metadata = await stored(max_disk_mb=20), {"task": "x" * 500_000}
    opened = await router.open_group("g", size=64, metadata=metadata if given_with == "opening" else None)
    await finish(router, *(one["session_id"] for one in opened), metadata=metadata if given_with == "reward" else None)
    assert (await router.stats())["disk_bytes"] < 2 * MB
    assert (await router.rows(session_id=opened[-1]["session_id"]))[0]["metadata"] == metadata


def test_a_bound_that_an_empty_store_would_fill_is_refused():
    with pytest.raises(RouterError, match="--max-disk-mb must be at least 2"):
        Config(max_disk_mb=1)


async def test_a_text_that_goes_on_rewards_nobody_once_open_rollouts_were_dropped_also_after_a_restart(stored):
    router = await stored(max_disk_mb=2)
    while not (await router.stats())["dropped_from_disk"]["undelivered"]:
        await router.generate(long_prompt())
    await router.stop()
    router = await stored()
    await router.generate("Q:")
    assert (await router.post("/rewards", {"reward": 1, "text": "Q: ok<|im_end|>And then?"})).status == 404


async def test_a_routers_trie_is_only_for_reading(router):
    await router.generate("Q:")
    assert router.router.radix_tree.retrieve_from_text("Q: ok")[2][-1] == 1
    with pytest.raises(TypeError, match="for reading"):
        router.router.radix_tree.insert("ab", [64, 65], [0, -1.5], [0, 1])
