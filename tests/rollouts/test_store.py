"""What the store keeps through restarts and kills, and what it refuses."""

import asyncio
import random
import sqlite3
import threading
from contextlib import closing

import aiohttp
import pytest

from slime_router import RouterError
from slime_router.cli import launch
from slime_router.rollouts.store import disk
from slime_router.rollouts.store.database import Database
from tests.harness import models
from tests.harness.oracle import trained
from tests.harness.rig import pairs
from tests.harness.serving import until


@pytest.fixture
def stored(rig, worker, tmp_path):
    return lambda **settings: rig.router(worker, data_dir=str(tmp_path), **settings)


async def test_turns_rewards_and_deletions_survive_and_open_rollouts_go_on(stored, worker):
    router = await stored()
    for session in ("open", None, "rewarded", "deleted"):
        sampled = worker.say(" di", "agrams")
        await router.generate("Draw some", session)
    await router.reward(0.5, session_id="rewarded", group_id=3, metadata=[1])
    await router.request("DELETE", "/sessions/deleted")
    before = await router.rows()
    await router.stop()
    router = await stored()
    assert await router.rows() == before
    assert [row["session_id"] for row in before] == ["open", None, "rewarded"]
    for session in ("open", None):
        await router.generate("Draw some diagrams!", session)
        assert worker.last["input_ids"] == worker.ids("Draw some") + sampled + worker.ids("!")


async def test_a_client_is_not_answered_before_the_commit_and_the_loop_does_not_wait(stored, monkeypatch):
    router, reached, release, append = await stored(), threading.Event(), threading.Event(), Database.append
    monkeypatch.setattr(Database, "append", lambda *call: (reached.set(), release.wait(30), append(*call)))
    call = asyncio.ensure_future(router.generate("Q"))
    await until(reached.is_set)
    assert ((await router.get("/health")).status, call.done()) == (200, False)
    release.set()
    await call


async def test_what_was_evicted_is_exported_and_loads_back(stored, worker):
    router = await stored(max_cache_mb=0.01)
    sampled = worker.say(" di", "agrams")
    await router.generate("Draw some", "first")
    for number in range(20):
        await router.generate("Q", f"s{number}")
    assert "first" not in router.cache.sessions
    await router.reward(1, session_id="s0")
    await router.reward(2, trajectory_id=(await router.rows(session_id="s1"))[0]["id"])
    assert trained(await router.retrieve("Q ok", "s2"))
    await router.generate("Draw some diagrams!", "first")
    rows = await router.rows()
    assert (len(rows), trained(rows[0])[: len(sampled)], rows[1]["reward"], rows[2]["reward"]) == (21, sampled, 1, 2)


async def test_a_full_disk_is_an_error_and_acknowledges_nothing(stored, monkeypatch):
    router = await stored()
    await router.generate("Q", "kept")
    sql = router.rollouts.store.database.file.connection
    sql.execute("PRAGMA max_page_count = 1")
    for answer in (
        await router.send(list(range(5000)), "lost"),
        await router.post("/rewards", {"reward": 1, "session_id": "kept", "metadata": "x" * 20_000}),
    ):
        assert (answer.status, "disk" in answer.message) == (507, True)
    assert (await router.stats())["tokens_left_out"]["not_stored"] == 2
    sql.execute("PRAGMA max_page_count = 100000")
    monkeypatch.setattr(disk, "PROBE_SECONDS", 0)
    await router.generate("Q", "later")
    assert [(row["session_id"], row["reward"]) for row in await router.rows()] == [("kept", None), ("later", None)]


async def test_a_change_that_fails_takes_no_other_with_it(router):
    store = router.rollouts.store
    changes = [lambda database: database.put("a", 1), lambda database: 1 / 0, lambda database: database.put("b", 2)]
    results = await asyncio.gather(*map(store.write, changes), return_exceptions=True)
    assert [isinstance(result, ZeroDivisionError) for result in results] == [False, True, False]
    assert await store.read(lambda database: (database.get("a", int), database.get("b", int))) == (1, 2)


def change(sql):
    def damage(path):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(sql)

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b"not a database" * 999), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:30_000]), "damaged"),
        (change("UPDATE records SET data = zeroblob(9)"), "checksum"),
        (change("DELETE FROM records WHERE id = (SELECT min(id) FROM records)"), "lacks a turn"),
        (change("PRAGMA user_version = 99"), "upgrade"),
        (change("PRAGMA application_id = 1"), "not a slime-router store"),
    ],
)
async def test_a_damaged_file_is_refused_and_left_alone(stored, tmp_path, damage, cause):
    router = await stored()
    await router.generate("Q", "s")
    await router.generate("Q ok!", "s")
    await router.stop()
    damage(path := tmp_path / "rollouts.db")
    before = path.read_bytes()
    with pytest.raises(RouterError, match=cause):
        await stored()
    assert path.read_bytes() == before


async def test_a_second_router_or_another_model_is_refused(stored):
    router = await stored()
    with pytest.raises(RouterError, match="in use by another router"):
        await stored()
    await router.stop()
    with pytest.raises(RouterError, match="tokenizer"):
        await stored(hf_checkpoint=models.letters())


@pytest.mark.slow
async def test_twenty_kills_under_load_lose_no_acknowledged_turn(rig, tmp_path):
    worker, chance, acknowledged, rewarded = await rig.worker(models.letters()), random.Random(0), set(), set()
    worker.improvise = lambda generation: [" " + str(chance.random())]
    command = ("serve", "--hf-checkpoint", models.letters(), "--worker-urls", worker.url, "--data-dir", tmp_path)
    open_rollouts = [(f"s{number}", "Q:", 0) for number in range(8)]

    async def load(slot):
        while True:
            name, text, turns = open_rollouts[slot]
            if turns == 4:
                await router.reward(1, session_id=name)
                rewarded.add(name)
                open_rollouts[slot] = f"s{chance.random()}", "Q:", 0
            else:
                reply = await router.generate(text, name)
                acknowledged.add((name, tuple(pairs(reply))))
                open_rollouts[slot] = name, text + reply["text"] + "<end>Q:", turns + 1

    with launch.slime_router(*command) as process:
        router = rig.http(process.url)
        for _ in range(20):
            await asyncio.to_thread(process.wait)
            had = len(acknowledged)
            clients = asyncio.gather(*map(load, range(8)), return_exceptions=True)
            await until(lambda: len(acknowledged) > had)  # noqa: B023
            await asyncio.sleep(chance.random() * 0.15)
            process.kill()
            assert all(isinstance(error, aiohttp.ClientError) for error in await clients)
            process.start()
            await asyncio.to_thread(process.wait)
            rows = await router.rows(limit=1000)
            assert all(rig.check(row) for row in rows)
            found = {
                (row["session_id"], tuple(zip(row["tokens"][at], row["rollout_logp"][at], strict=True)))
                for row in rows
                for at in (slice(turn["start"], turn["end"]) for turn in row["turns"])
            }
            assert acknowledged <= found
            assert rewarded <= {row["session_id"] for row in rows if row["reward"]}
    assert len(rewarded) > 20
    assert {len(row["turns"]) for row in rows if row["reward"] and row["status"] == "completed"} == {4}
