"""A finished rollout stays until a trainer has shown that it has it."""

import asyncio
import errno
import itertools
import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from slime_router import AsyncClient, RouterError, SlimeRouter
from slime_router.cli import app
from slime_router.config import MB, Config
from slime_router.export import formats, sources
from slime_router.rollouts import retention
from slime_router.rollouts.store import default_folder
from tests.harness import models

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


def delivered(router):
    with closing(sqlite3.connect(router.rollouts.store.database.path)) as database:
        return {session for (session,) in database.execute("SELECT session FROM rollouts WHERE state = 'delivered'")}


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


async def test_only_a_cursor_that_comes_back_or_a_retrieval_delivers(router):
    await router.generate("Open:", "open")
    await finish(router, "a", "b", "c")
    await router.rows(limit=1)
    await router.retrieve("Open: ok", "open")
    cursor = (await router.page(finished=True, limit=2, min_version="default"))["next_cursor"]
    await router.page(finished=True, cursor=cursor, group_id="another reader's")
    await router.page(finished=True, cursor=cursor, confirm=False)
    assert delivered(router) == set()
    await router.page(finished=True, cursor=cursor, max_staleness=3)
    assert delivered(router) == {"a", "b"}
    await router.retrieve("Q: ok", "c")
    assert delivered(router) == {"a", "b", "c"}
    assert [(await router.reward(2, session_id=one))["delivered"] for one in ("a", "open")] == [True, False]
    assert delivered(router) == {"a", "b", "c"}


@pytest.mark.parametrize("route", ["page", "groups"])
@pytest.mark.parametrize("shards", [1, 2])
async def test_a_receipt_outlives_a_restart(rig, worker, stored, tmp_path, route, shards):
    query = {"finished": True} if route == "page" else {"size": 4}
    router = await stored()
    await finish(router, *"abcd", group_id="g")
    cursor = (await getattr(router, route)(**query))["next_cursor"]
    await router.stop()
    routers = await rig.shards(worker, shards, data_dir=str(tmp_path / "data"))
    await getattr(routers[0], route)(cursor=cursor, **query)
    assert set().union(*map(delivered, routers)) == set("abcd")


async def test_an_export_delivers_only_once_its_file_is_whole(router, tmp_path, monkeypatch):
    def run_out_of_disk(rows, file):
        write_lines(itertools.islice(rows, 5), file)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sources, "PAGE_ROWS", 2)
    await finish(router, *"abcdefg")
    command = ["export", "--url", router.url, "--out", str(tmp_path / "out"), "--cursor-file", str(tmp_path / "at")]
    write_lines = formats.write_lines
    with monkeypatch.context() as patch, pytest.raises(RouterError, match="No space"):
        patch.setattr(formats, "write_lines", run_out_of_disk)
        await asyncio.to_thread(app, command)
    assert delivered(router) == set()
    await asyncio.to_thread(app, command)
    exported = {json.loads(line)["session_id"] for line in (tmp_path / "out").read_text().splitlines()}
    assert exported == delivered(router) == set("abcdefg")


async def test_groups_that_the_client_is_still_gathering_are_not_delivered(router):
    await finish(router, "a", group_id="first")
    async with AsyncClient(router.url) as client:
        page = await client.groups(2, size=1, timeout=0.3)
        assert (len(page["groups"]), delivered(router)) == (1, set())
        await client.groups(1, size=1, timeout=0, cursor=page["next_cursor"])
    assert delivered(router) == {"a"}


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
    assert (await router.stats())["dropped_from_disk"] == {"delivered": 10, "failed": 0, "undelivered": 0}
    monkeypatch.setattr(retention, "LONG_IDLE_SECONDS", 0)
    assert await add("last") == 200
    left = [row["session_id"] for row in await router.rows()]
    assert ("idle" in left, left[0], left[-1]) == (False, "awaited", "last")


@pytest.mark.parametrize("reports", [False, True])
async def test_a_trainer_that_has_its_tokens_from_the_replies_is_never_refused(stored, tmp_path, reports):
    router = await stored(max_disk_mb=2)
    await finish(router, "forgotten")
    for _ in range(100):
        reply = await router.generate(prompt := long_prompt())
        if reports:
            await router.reward(1, tokens=prompt + reply["output_ids"], delivered=True)
    assert sum(file.stat().st_size for file in (tmp_path / "data").iterdir()) < 2.75 * MB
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
    assert (await router.stats())["dropped_from_disk"] == {"delivered": 1, "failed": 0, "undelivered": 0}
    room = 2**30
    (await add("with-room")).ok
    assert (await router.get("/health")).ok and (tmp_path / "data/rollouts.reserve").exists()


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/slime-router"


@pytest.mark.parametrize(("reward", "take", "kept"), [(False, False, False), (True, False, True), (True, True, False)])
async def test_the_default_folder_is_kept_only_for_what_a_trainer_has_not_taken(
    rig, worker, state, caplog, reward, take, kept
):
    caplog.set_level("INFO", "slime_router")
    router = await rig.router(worker)
    stats = await router.stats()
    folder = Path(stats["data_dir"])
    assert folder.parent == state and str(folder) in caplog.text
    assert stats["max_disk_bytes"] < shutil.disk_usage(folder).free / 3
    await router.generate("Q:", "s")
    if reward:
        await router.reward(1, session_id="s")
    if take:
        await take_all(router)
    await router.stop()
    assert folder.exists() == kept
    if kept:
        router = await rig.router(worker, data_dir=str(folder))
        assert len(await take_all(router)) == 1
        await router.stop()
        default_folder.release(folder)
        assert folder.exists(), "a folder that was named is the user's"


async def test_folders_that_killed_routers_left_go_after_a_day_unless_they_are_needed(rig, worker, state):
    for name, reward, days in (("old", False, 2), ("needed", True, 2), ("recent", False, 0)):
        router = await rig.router(worker, data_dir=str(state / name))
        await (finish(router, "s") if reward else router.generate("Q:", "s"))
        await router.stop()
        default_folder.mark(state / name)
        for file in (state / name).iterdir():
            os.utime(file, (time.time() - days * 86_400,) * 2)
    await (await rig.router(worker)).stop()
    assert sorted(path.name for path in state.iterdir()) == ["needed", "recent"]


def test_a_state_folder_that_cannot_be_made_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(RouterError, match="--data-dir"):
        SlimeRouter(Config(hf_checkpoint=models.letters()))


async def test_what_is_inserted_into_a_routers_trie_is_stored_even_before_it_serves(rig, tmp_path):
    settings = {"hf_checkpoint": models.letters(), "data_dir": str(tmp_path)}
    router = SlimeRouter(Config(**settings))
    await asyncio.to_thread(router.radix_tree.insert, "ab", [64, 65], [0, -1.5], [0, 1])
    async with router.app.router.lifespan_context(router.app):
        router.radix_tree.insert("abc", [64, 65, 66], [0, -1.5, -2.5], [0, 1, 1])
    again = (await rig.router(**settings)).router
    assert again.radix_tree.retrieve_from_text("abc") == ([64, 65, 66], [0, -1.5, -2.5], [0, 1, 1])
