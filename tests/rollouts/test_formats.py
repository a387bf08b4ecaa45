"""Stores that earlier releases wrote."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from slime_router.cli import app
from slime_router.rollouts.store import schema
from slime_router.rollouts.store.database import Database
from tests.harness import DATA, models

HELD = json.loads((DATA / "store-v2/held.json").read_text())


@pytest.fixture
def folder(tmp_path):
    def copy(version):
        (tmp_path / "data").mkdir()
        for path in (DATA / f"store-v{version}").glob("*.db"):
            shutil.copy(path, tmp_path / "data")
        return tmp_path / "data"

    return copy


def released_rows(version):
    return [json.loads(line) for line in (DATA / f"store-v{version}/rows.jsonl").read_text().splitlines()]


def as_released(rows, version):
    """Without the fields that later releases added, once those are seen to have their defaults."""
    for row in rows:
        assert (row.pop("parts"), row.pop("outcome")) == (None, None if row["reward"] is None else "rewarded")
        for turn in row["turns"] if version == 1 else ():
            assert (turn.pop("logprobs_mode"), turn.pop("model"), turn.pop("agent")) == ("tempered", None, None)
            assert turn.pop("time") > 0 and set(turn.pop("flags")) <= {"forked"}
    return rows


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def version_of(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


async def export(folder, *flags):
    out = folder.parent / "out"
    await asyncio.to_thread(app, ["export", "--data-dir", str(folder), "--out", str(out), *map(str, flags)])
    return [json.loads(line) for line in out.read_text().splitlines()]


async def serve(rig, folder, shards=1, **settings):
    worker = await rig.worker(models.letters(), version="2")
    routers = await rig.shards(worker, shards, data_dir=str(folder), **settings)
    return rig.http(routers[0].url), worker


@pytest.mark.parametrize("version", [1, 2])
async def test_export_reads_it_whole_and_leaves_it_as_it_is(folder, version):
    before = contents(folder := folder(version))
    rows = await export(folder, "--routed-experts", "--include", "aborted", "trimmed", "abandoned")
    assert as_released(rows, version) == released_rows(version)
    assert contents(folder) == before


@pytest.mark.parametrize(("version", "shards"), [(1, 1), (2, 2), (2, 1), (2, 3)])
async def test_a_router_opens_it_whole(rig, folder, version, shards):
    router, _ = await serve(rig, folder := folder(version), shards)
    assert as_released(await router.rows(routed_experts=True), version) == released_rows(version)
    assert version_of(folder / "rollouts.db") == schema.FORMAT_VERSION


@pytest.mark.parametrize("version", [1, 2])
def test_its_migration_can_be_interrupted(folder, version, monkeypatch):
    def interrupt(file, version, *, write):
        upgrade(file, version, write=write)
        raise KeyboardInterrupt

    path, upgrade = folder(version) / "rollouts.db", schema.upgrade
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(schema, "upgrade", interrupt)
        Database(path, write=True)
    assert version_of(path) == version
    with closing(Database(path, write=True)) as database:
        assert database.count() > 0


async def test_format_1s_cursors_stay_valid_and_its_rollouts_go_on(rig, folder):
    folder = folder(1)
    with closing(sqlite3.connect(folder / "rollouts.db")) as database:
        finishes = database.execute("SELECT finished, id FROM rollouts WHERE finished ORDER BY 1").fetchall()
    cursor, later = f"F{finishes[0][0]:x}", {f"{rollout:x}" for _, rollout in finishes[1:]}
    (folder.parent / "at").write_text(cursor)
    rows = await export(folder, "--cursor-file", folder.parent / "at", "--include", "aborted", "trimmed", "abandoned")
    assert later and {row["rollout_id"] for row in rows} == later
    router, _ = await serve(rig, folder, max_cache_mb=1e-4)
    assert {row["rollout_id"] for row in (await router.page(finished=True, cursor=cursor))["trajectories"]} == later
    assert (await router.retrieve("Q: one two"))["matched_chars"] == 10
    await router.generate("Q: one two<end>And? ok<end>More?", "text")
    assert [len(row["turns"]) for row in await router.rows(session_id="text")] == [3]


@pytest.mark.parametrize("shards", [1, 2])
async def test_format_2s_cursors_keys_and_groups_go_on(rig, folder, shards):
    (at := (folder := folder(2)).parent / "at").write_text(HELD["cursors"]["groups"])
    rows = await export(folder, "--group-size", 2, "--cursor-file", at)
    assert [row["session_id"] for row in rows] == ["b0", "b1", "c1"]

    router, worker = await serve(rig, folder, shards)
    page = await router.page(finished=True, cursor=HELD["cursors"]["rows"])
    assert [row["session_id"] for row in page["trajectories"]] == ["b1", "a2", "c1", "again", "again"]
    assert (page["skipped"]["failed"], page["skipped"]["lost"]) == (1, 1)
    listed = (await router.get("/sessions")).ok["sessions"]
    assert [(one["session_id"], one["group_id"]) for one in listed] == [("open", "a"), ("choices", None)]

    await router.generate("Q: ok<end>", headers={"Authorization": f"Bearer {HELD['key']}"})
    assert worker.last["sampling_params"]["temperature"] == 0.5
    await router.reward(0, session_id="open")
    groups = (await router.groups(size=2, cursor=HELD["cursors"]["groups"]))["groups"]
    assert [
        (group["group_id"], group["failed"], [row["session_id"] for row in group["trajectories"]]) for group in groups
    ] == [
        (7, 0, ["b0", "b1"]),
        ("c", 1, ["c1"]),
        ("a", 0, ["a2", "open"]),
    ]
