"""The same command goes on with the same store, and a new experiment gets none of an old one's groups."""

import asyncio
import errno
import fcntl
import os
import shutil
import signal
import socket
import sqlite3
import time
from collections import Counter
from pathlib import Path

import pytest

from slime_router import RouterError, SlimeRouter
from slime_router.cli import launch
from slime_router.core.config import MB, Config
from slime_router.core.sqlite import StoreError
from slime_router.rollouts import default_folder
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.folder import MARKER, lock
from tests.harness import models
from tests.rollouts.test_room import finish, long_prompt, take_all


def names(page):
    return [sorted(row["session_id"] for row in group["trajectories"]) for group in page["groups"]]


async def folder_of(router):
    return Path((await router.stats())["data_dir"])


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_episodes_groups_and_judges_go_on_after_a_restart_by_the_same_command(rig, worker, how, shards):
    flags = "--hf-checkpoint", models.smol(), "--worker-urls", worker.url, "--shards", shards
    process = rig.enter_context(launch.slime_router("serve", *flags, port=launch.free_port(shards)))
    await asyncio.to_thread(process.wait)
    router, judge = rig.http(process.url), await rig.worker()
    (await router.post("/workers", {"url": judge.url, "frozen_model": "judge"})).ok
    cursor = (await router.groups(size=1))["next_cursor"]
    await finish(router, "unread", group_id="unread")
    graded = [one["session_id"] for one in await router.open_group("g", size=4)]
    for session in graded:
        await router.generate("Q:", session)
    process.child.send_signal(how)
    await asyncio.to_thread(process.child.wait)
    await asyncio.sleep(2 * (shards > 1))  # Until a killed parent's shards have given up their ports.
    process.start()
    await asyncio.to_thread(process.wait)
    body = {"model": "judge", "messages": [{"role": "user", "content": "Hi"}]}
    (await router.post(f"/sessions/{graded[0]}/v1/chat/completions", body)).ok
    assert len(judge.received()) == 1
    for session in graded:
        await router.reward(1, session_id=session)
    assert names(await router.groups(size=1, cursor=cursor)) == [["unread"], sorted(graded)]


async def test_a_clean_exit_drops_what_was_delivered_and_keeps_the_rest(rig, worker, state_folder, caplog):
    caplog.set_level("INFO", "slime_router")
    router = await rig.router(worker)
    folder = await folder_of(router)
    assert folder.parent == state_folder and str(folder) in caplog.text
    assert (await router.stats())["max_disk_bytes"] <= min(shutil.disk_usage(folder).free / 3, 10e9)
    await router.generate("Q:", "open")
    cursor = None
    for number in range(100):
        await router.generate(long_prompt(), f"s{number}")
        await router.reward(1, session_id=f"s{number}")
        cursor = (await router.page(finished=True, cursor=cursor))["next_cursor"]
    await router.stop()
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1.5 * MB
    router = await rig.router(worker)
    assert [row["session_id"] for row in await router.rows()] == ["open", "s99"]
    assert (await router.page(finished=True, cursor=cursor))["trajectories"] == []


async def test_a_reader_without_a_cursor_gets_nothing_of_an_earlier_experiment(rig, worker):
    router = await rig.router(worker)
    await finish(router, "old0", "old1", group_id="whole")
    await finish(router, "old2", group_id="short")
    for name, setup in (("declared", {}), ("timed", {"timeout": 1, "timeout_reward": 0}), ("graded", {})):
        first, last = (one["session_id"] for one in await router.open_group(name, size=2, **setup))
        await finish(router, first)
        await router.generate("Q:", last)
    await router.stop()
    router = await rig.router(worker)
    await router.reward(0, session_id=last)
    await finish(router, "new0", "new1", group_id="whole")
    await finish(router, "new2", "new3", group_id="short")
    await router.open_group("declared", size=2)
    while any(one["group_id"] == "timed" for one in (await router.get("/groups/open")).ok["groups"]):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    page = await router.groups(size=2)
    assert names(page) == [[first, last], ["new0", "new1"], ["new2", "new3"]]
    assert +Counter(page["skipped"]) == {"earlier": 3}
    assert (await router.page(finished=True, cursor="start"))["trajectories"][0]["session_id"] == "old0"


async def test_a_cursor_of_another_store_is_refused_and_told_where_its_own_is(rig, worker, tmp_path):
    first, second = await rig.router(worker), await rig.router(worker)
    await finish(second, "unread", group_id="g")
    cursor = (await first.groups(size=1))["next_cursor"]
    for answer in (
        await second.get(f"/groups?size=1&cursor={cursor}"),
        await second.post("/readers/trainer", {"cursor": cursor}),
    ):
        assert (answer.status, str(await folder_of(first)) in answer.message) == (409, True)

    folder = await folder_of(second)
    await second.stop()
    shutil.copytree(folder, tmp_path / "copy")
    second = await rig.router(worker, data_dir=str(folder))
    await finish(second, "later", group_id="later")
    copy = await rig.router(worker, data_dir=str(tmp_path / "copy"))
    assert (await copy.get(f"/groups?size=1&cursor={(await second.groups(size=1))['next_cursor']}")).status == 409


async def test_a_folder_that_was_given_as_data_dir_is_the_users(rig, worker):
    router = await rig.router(worker)
    folder = await folder_of(router)
    await finish(router, "s")
    await router.stop()
    router = await rig.router(worker, data_dir=str(folder))
    assert len(await take_all(router)) == 1
    await router.stop()
    assert await folder_of(await rig.router(worker)) != folder
    assert len(await (await rig.router(worker, data_dir=str(folder))).rows()) == 1


async def test_the_same_command_can_serve_another_model(rig, worker, state_folder):
    router = await rig.router(worker, hf_checkpoint=None)
    await finish(router, "old")
    await router.stop()
    await worker.die()
    other = await rig.worker(models.letters())
    other.served.port, other.served.url = worker.served.port, worker.served.url
    await other.served.stop()
    await other.served.start()
    router = await rig.router(worker, hf_checkpoint=None)
    await finish(router, "new")
    assert [row["session_id"] for row in await router.rows()] == ["new"]
    [aside] = state_folder.glob("*-until-*")
    router = await rig.router(hf_checkpoint=models.smol(), data_dir=str(aside))
    assert [row["session_id"] for row in await take_all(router)] == ["old"]


async def test_other_commands_folders_go_after_a_day_unless_a_reader_needs_them(rig, worker, state_folder):
    for name, days in (("open", 2), ("unread", 2), ("read", 2), ("recent", 0)):
        router = await rig.router(worker, data_dir=str(state_folder / name))
        await (finish(router, "s") if name.endswith("read") else router.generate("Q:", "s"))
        if name == "read":
            await take_all(router)
        await router.stop()
        default_folder.mark(state_folder / name)
        for file in (state_folder / name).iterdir():
            os.utime(file, (time.time() - days * 86_400,) * 2)
    own = await folder_of(await rig.router(worker))
    assert {path.name for path in state_folder.iterdir()} == {"unread", "recent", own.name}


def test_a_state_folder_that_cannot_be_made_is_explained(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(RouterError, match="--data-dir"):
        SlimeRouter(Config(hf_checkpoint=models.letters()))


def test_another_nodes_folder_is_never_removed(state_folder, skip_time):
    for name, host in (("ours", socket.gethostname()), ("theirs", "another-node")):
        (state_folder / name).mkdir(parents=True)
        (state_folder / name / MARKER).write_text(host)
    skip_time(2 * default_folder.KEPT_SECONDS)
    default_folder.choose(Config(), has_port=False)
    assert [(state_folder / name).exists() for name in ("ours", "theirs")] == [False, True]


def test_a_file_system_without_locks_is_refused_with_a_way_out(tmp_path, monkeypatch):
    def refuse(file, how):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(StoreError, match=r"No locks available.*--data-dir"):
        lock(tmp_path, 0)


def test_a_file_system_without_shared_memory_is_refused_with_a_way_out(tmp_path, monkeypatch):
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda name, **options: connect(f"{name}&vfs=unix-dotfile", **options))
    with pytest.raises(StoreError, match=r"no shared memory.*--data-dir"):
        Database(tmp_path / "rollouts.db", write=True)
