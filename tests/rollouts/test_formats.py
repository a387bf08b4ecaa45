"""Stores that earlier releases wrote."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from radix.columns import along
from slime_router.cli import app
from slime_router.rollouts.store import migrations, schema
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.encoding import EncodedRecord, decode_record
from tests.generate.test_teaching import teach
from tests.harness import DATA, models

HELD, HELD_3 = (json.loads((DATA / f"store-v{version}/held.json").read_text()) for version in (2, 3))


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
    for row in rows if version < 3 else ():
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


def tables_of(path):
    """And indexes, each with its columns."""
    with closing(sqlite3.connect(path)) as database:
        parts = database.execute("SELECT type, name FROM sqlite_master").fetchall()
        listed = {name: database.execute(f"SELECT name FROM pragma_{kind}_info(?)", [name]) for kind, name in parts}
        return {name: columns.fetchall() for name, columns in listed.items()}


async def export(folder, *flags):
    out = folder.parent / "out"
    await asyncio.to_thread(app, ["export", "--data-dir", str(folder), "--out", str(out), *map(str, flags)])
    return [json.loads(line) for line in out.read_text().splitlines()]


async def serve(rig, folder, shards=1, **settings):
    worker = await rig.worker(models.letters(), version="2")
    routers = await rig.shards(worker, shards, data_dir=str(folder), **settings)
    return rig.http(routers[0].url), worker


@pytest.mark.parametrize("version", [1, 2, 3])
async def test_export_reads_it_whole_and_leaves_it_as_it_is(folder, version):
    before = contents(folder := folder(version))
    rows = await export(folder, "--routed-experts", "--include", "aborted", "trimmed", "abandoned")
    assert as_released(rows, version) == released_rows(version)
    assert contents(folder) == before


@pytest.mark.parametrize(("version", "shards"), [(1, 1), (2, 2), (2, 1), (2, 3), (3, 2), (3, 1), (3, 3)])
async def test_a_router_opens_it_whole(rig, folder, version, shards):
    router, _ = await serve(rig, folder := folder(version), shards)
    assert as_released(await router.rows(routed_experts=True), version) == released_rows(version)
    assert version_of(folder / "rollouts.db") == schema.FORMAT_VERSION
    Database(folder.parent / "rollouts.db", write=True).close()
    assert all(tables_of(path) == tables_of(folder.parent / "rollouts.db") for path in folder.glob("*.db"))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_its_migration_can_be_interrupted(folder, version, monkeypatch):
    def interrupt(file, version, *, write):
        upgrade(file, version, write=write)
        raise KeyboardInterrupt

    path, upgrade = folder(version) / "rollouts.db", migrations.upgrade
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(migrations, "upgrade", interrupt)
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


def brief(groups):
    rows = ([[row["session_id"], row["advantage"]] for row in group["trajectories"]] for group in groups)
    return [[group["group_id"], group["failed"], own] for group, own in zip(groups, rows, strict=True)]


@pytest.mark.parametrize("shards", [1, 2])
async def test_what_format_3_had_grouped_stays_and_its_cursors_keys_and_open_groups_go_on(rig, folder, shards):
    grouped, cursors = HELD_3["groups"], HELD_3["cursors"]
    (at := (folder := folder(3)).parent / "at").write_text(cursors["groups"])
    rows = await export(folder, "--group-size", 2, "--cursor-file", at)
    assert [row["session_id"] for row in rows] == [name for *_, own in grouped["groups"] for name, _ in own] + [
        "z0",
        "z1",
    ]

    router, worker = await serve(rig, folder, shards)
    page = await router.groups(size=2, cursor=cursors["groups"])
    assert (brief(page["groups"])[:-1], page["groups"][-1]["group_id"]) == (grouped["groups"], "z")
    assert page["skipped"] == grouped["skipped"] | {"evaluation": 1, "ungrouped": 3}
    assert (await router.groups(size=2, cursor=at.read_text().strip()))["groups"] == []
    rows = (await router.page(finished=True, cursor=cursors["rows"], confirm=False))["trajectories"]
    assert [row["session_id"] for row in rows] == [*HELD_3["rows"], "z0", "z1"]
    assert [(one["name"], one["lag"]) for one in (await router.get("/readers")).ok["readers"]] == [("trainer", 2)]

    await router.generate("Q:", headers={"Authorization": f"Bearer {HELD_3['key']}"})
    assert worker.last["sampling_params"]["temperature"] == 0.5
    for session in (HELD_3["session"], "n1"):
        await router.reward(0, session_id=session)
    page = await router.groups(size=2, cursor=page["next_cursor"])
    assert [(group["group_id"], len(group["trajectories"])) for group in page["groups"]] == [("open", 2), ("named", 2)]

    teacher = teach(await rig.worker(models.letters()))
    (await router.post("/workers", {"url": teacher.url, "frozen_model": "teacher"})).ok
    [row] = (await router.page(finished=True, session_id="taught", wait=20))["trajectories"]
    assert any(row["teacher_logp"])


async def test_a_new_store_refuses_an_older_formats_cursor(router):
    assert (await router.get(f"/groups?size=2&cursor={HELD_3['cursors']['groups']}")).status == 409


def test_the_masks_and_top_k_of_format_3_become_columns():
    data = (DATA / "store-v3/turn-with-masks.msgpack").read_bytes()
    turn = decode_record(EncodedRecord(2, 1, None, 0, data)).turn
    columns = {name: along([(turn, 2)], name, np.array([False, True, True])).nested() for name in turn.columns}
    assert columns == {
        "top_p_token_ids": [[], [7, 9], [8]],
        "top_ids": [[], [7, 9], [8]],
        "top_logp": [[], [-0.5, -2], [-1]],
    }
