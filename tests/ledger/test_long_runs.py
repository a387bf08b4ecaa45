"""Storage that follows the distinct tokens, and what may leave memory or disk."""

import asyncio
import shutil
import sqlite3
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import pytest

from radix import eviction
from slime_router.cli import app
from slime_router.ledger import finder, schema
from slime_router.ledger.database import Database
from slime_router.ledger.finishes import Finishes
from tests.harness import DATA, models
from tests.harness.agents import reasoning_chat
from tests.harness.oracle import trained
from tests.harness.worker import IMAGE_TOKEN

sessions = pytest.mark.parametrize("session", [None, "s"])


@pytest.fixture
def stored(rig, worker, tmp_path):
    return lambda **settings: rig.router(worker, data_dir=str(tmp_path), **settings)


async def sizes(router):
    stats = await router.stats()
    return stats["memory"]["bytes"], stats["disk_bytes"]


@sessions
async def test_a_reasoning_chat_takes_linear_room_and_goes_on_after_a_restart(rig, tmp_path, session):
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker, data_dir=str(tmp_path))
    _, empty = await sizes(router)
    messages = await reasoning_chat(router, worker, session, 12, words=300)
    memory, disk = await sizes(router)
    await reasoning_chat(router, worker, session, 48, words=300, messages=messages)
    more_memory, more_disk = await sizes(router)
    assert (more_memory < 6 * memory, more_disk - empty < 7 * (disk - empty)) == (True, True)
    rows = await router.rows()
    await router.stop()
    router = await rig.router(worker, data_dir=str(tmp_path))
    assert await router.rows() == rows
    assert trained(await router.retrieve(worker.text(rows[40]["tokens"]))) == trained(rows[40])
    await reasoning_chat(router, worker, session, 1, messages=messages)
    assert [row["rollout_id"] for row in await router.rows()] == [rows[0]["rollout_id"]] * 61


@sessions
@pytest.mark.parametrize("as_text", [False, True])
async def test_many_choices_hold_their_prompt_once(stored, worker, session, as_text):
    router, ids = await stored(), worker.ids(" word" * 20_000)
    _, empty = await sizes(router)
    await router.generate(worker.text(ids) if as_text else ids, session, params={"n": 64})
    memory, disk = await sizes(router)
    assert (memory < 600_000, disk - empty < 400_000) == (True, True)
    await router.stop()
    router = await stored()
    assert [row["tokens"][:-2] for row in await router.rows()] == [ids] * 64
    assert (await sizes(router))[0] < 600_000


async def test_a_shared_prompt_goes_with_its_last_rollout(stored):
    router, ids = await stored(), list(range(500, 40_500))
    _, empty = await sizes(router)
    for session in "ab":
        await router.generate(ids, session)
    await router.request("DELETE", "/sessions/a")
    assert [row["tokens"][:-2] for row in await router.rows()] == [ids]
    await router.request("DELETE", "/sessions/b")
    assert await sizes(router) == (0, empty)


async def test_branches_reuse_their_context_and_images_are_borrowed_rightly(stored, worker):
    router, context = await stored(), "<|im_end|>" + " word" * 100
    await router.generate("Q:", "s")
    for _ in range(3):
        await router.generate("Q: ok" + context, "s")
    assert (await router.stats())["reused_tokens"] == 3 * 4 + 2 * 100
    for ending in ("?", "!"):
        await router.generate(context + IMAGE_TOKEN + ending, "pictures", image_data="cat.png")
    await router.stop()
    router = await stored()
    await router.generate(f"{context}{IMAGE_TOKEN}! ok<|im_end|>More", "pictures", image_data="cat.png")
    assert worker.text(worker.last["input_ids"]) == f"{context}{IMAGE_TOKEN}! ok<|im_end|>More"
    assert [len(row["turns"]) for row in await router.rows(session_id="pictures")] == [1, 2]


async def take_all(router):
    page = await router.page(finished=True, limit=1000)
    await router.page(finished=True, cursor=page["next_cursor"])


async def fill(router, prefix, count, reward=None):
    for number in range(count):
        await router.generate(f"{prefix} {number}:", f"{prefix}{number}")
        if reward is not None:
            await router.reward(reward, session_id=f"{prefix}{number}")


async def test_delivered_rollouts_leave_memory_before_an_open_one(router):
    await fill(router, "open", 1)
    await fill(router, "done", 50, reward=1)
    await take_all(router)
    router.cache.max_bytes = router.cache.bytes_used
    await fill(router, "new", 40)
    assert {"open0", "new0", "done49"} <= router.cache.sessions.keys() and "done0" not in router.cache.sessions


async def test_forgotten_open_rollouts_never_push_out_a_rewarded_one(router):
    await fill(router, "rewarded", 10, reward=1)
    await fill(router, "forgotten", 10)
    router.cache.max_bytes = router.cache.bytes_used
    await fill(router, "later", 50)
    assert len(await router.rows(rewarded=True)) == 10
    await fill(router, "unread", 50, reward=1)
    assert "later49" in router.cache.sessions, "nor can rewarded ones take every place"
    for rollout in router.cache.rollouts.values():
        rollout.idle_since -= eviction.FORGOTTEN_SECONDS
    await fill(router, "last", 6, reward=1)
    assert "later49" not in router.cache.sessions


def delivered(folder):
    with closing(sqlite3.connect(folder / "rollouts.db")) as database:
        return {session for (session,) in database.execute("SELECT session FROM rollouts WHERE delivered")}


async def test_delivered_means_finished_and_shown_to_have_arrived(stored, tmp_path):
    router = await stored()
    await fill(router, "open", 1)
    await fill(router, "done", 3, reward=1)

    async def now_delivered():
        await router.generate("A commit", "other")
        return delivered(tmp_path)

    await router.rows()
    await router.retrieve("open 0: ok", "open0")
    cursor = (await router.page(finished=True, limit=2))["next_cursor"]
    await router.page(finished=True, cursor=cursor, group_id="another reader's")
    assert await now_delivered() == set()
    await router.page(finished=True, cursor=cursor)
    assert await now_delivered() == {"done0", "done1"}
    await router.retrieve("done 2: ok")
    assert await now_delivered() == {"done0", "done1", "done2"}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("kind", ["text", "ids", "trimmed"])
async def test_a_rollout_without_a_session_is_found_in_the_store(stored, worker, kind, restart):
    """Four of one task. They say the same at first, so only their later turns tell them apart."""
    router, opening = await stored(max_cache_mb=100 if restart else 1e-4), " Let me think about this for a long while."
    texts = ["Task:"] * 4
    for turn in range(3):
        for number, text in enumerate(texts):
            reply = opening + f" Number {number}." * bool(turn)
            worker.say(reply, " Junk" * (kind == "trimmed"))
            await router.generate(worker.ids(text) if kind == "ids" else text)
            texts[number] = text + reply + (" Go on:" if turn < 2 else " Junk" * (kind == "trimmed"))
        if restart:
            await router.stop()
            router = await stored(max_cache_mb=1e-4 if turn == 2 else 0.002)
    for number, text in enumerate(texts):
        assert (await router.retrieve(text))["matched_chars"] == len(text)
        await router.reward(number, text=text)
    rows = await router.rows(status="completed")
    assert sorted((row["reward"], len(row["turns"]), worker.text(row["tokens"][:-1])) for row in rows) == [
        (number, 3, text) for number, text in enumerate(texts)
    ]


async def test_a_stored_chat_without_a_session_is_found_and_so_is_a_session_by_text(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "STALE_FINGERPRINTS", 10)
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker, data_dir=str(tmp_path), max_cache_mb=1e-4)
    await reasoning_chat(router, worker, None, 5)
    assert len({row["rollout_id"] for row in await router.rows()}) == 1
    await router.generate(worker.ids("Named:"), "s")
    await router.reward(1, text="Named: ok")
    assert not router.cache.rollouts


async def test_equal_stored_answers_are_each_rewarded_once(stored):
    router = await stored(max_cache_mb=1e-4)
    for _ in range(20):
        await router.generate("Q:")
    await asyncio.gather(*(router.reward(reward, text="Q: ok") for reward in range(20)))
    assert sorted(row["reward"] for row in await router.rows()) == list(range(20))


async def test_retrieval_decodes_only_the_rollouts_that_it_could_need(router, worker):
    system = "You are a careful assistant, and answer briefly."
    for number in range(20):
        ids = worker.ids(f"{system} Task {number}:")
        for _ in range(3):
            ids += [*(await router.generate(ids))["output_ids"], 198]
    assert len(trained(await router.retrieve(worker.text(ids)))) == 6
    assert router.cache.by_text.undecoded == 19 * 2
    assert router.cache.by_text.undecoded_roots_like(system.encode(), with_sessions=True) == []


async def test_on_a_full_disk_delivered_rollouts_make_room_and_deletes_work(stored, tmp_path, monkeypatch):
    def usage(path):
        return SimpleNamespace(
            total=2**24, free=max(room - router.pipeline.ledger.store.used_bytes, 0) if router else room
        )

    router, room = None, 2**24
    monkeypatch.setattr(shutil, "disk_usage", usage)
    router = await stored()
    room = router.pipeline.ledger.store.used_bytes + 300_000

    async def add(name):
        return await router.send([500 + len(name), *range(500 + hash(name) % 999, 20_000)], name)

    number = 0
    while (answer := await add(f"s{number}")).status == 200:
        number += 1
    assert (answer.status, "disk" in answer.message, number > 1) == (507, True, True)
    assert not (tmp_path / "rollouts.reserve").exists()
    assert ((health := await router.get("/health")).status, "disk is full" in health.message) == (503, True)
    assert (await router.request("DELETE", "/sessions/s0")).ok["deleted"]
    await router.reward(1, session_id="s1")
    await take_all(router)
    for name in ("after", "another"):
        (await add(name)).ok
    assert (await router.stats())["dropped_from_disk"] == {"delivered": 1, "undelivered": 0}
    room = 2**30
    (await add("with room")).ok
    assert (await router.get("/health")).ok and (tmp_path / "rollouts.reserve").exists()


async def test_a_large_page_is_streamed(router):
    ids = list(range(500, 20_000))
    for _ in range(100):
        ids += [*(await router.generate(ids, "s"))["output_ids"], 198]
    await router.reward(1, session_id="s")
    size = 0
    tracemalloc.start()
    try:
        async with router.session.get(router.url + "/trajectories?finished=true&per_turn=true") as reply:
            async for piece in reply.content.iter_any():
                size += len(piece)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 4


def version_of(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


async def test_format_1_is_read_as_it_is_and_its_migration_can_be_interrupted(rig, tmp_path, monkeypatch):
    path = tmp_path / "rollouts.db"
    shutil.copy(DATA / "store-v1/rollouts.db", path)
    with closing(sqlite3.connect(path)) as database:
        finishes = database.execute("SELECT finished, id FROM rollouts WHERE finished ORDER BY 1").fetchall()
    old_cursor, later = f"F{finishes[0][0]:x}", {f"{rollout:x}" for _, rollout in finishes[1:]}
    (tmp_path / "at").write_text(old_cursor)
    command = [
        "export",
        "--data-dir",
        str(tmp_path),
        "--out",
        str(tmp_path / "out"),
        "--cursor-file",
        str(tmp_path / "at"),
    ]
    await asyncio.to_thread(app, [*command, "--include", "aborted", "trimmed", "abandoned"])
    assert later and all(rollout in (tmp_path / "out").read_text() for rollout in later)

    def interrupt(self, entries):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Finishes, "add", interrupt)
        Database(path, write=True)
    assert version_of(path) == 1
    worker = await rig.worker(models.letters(), version="2")
    router = rig.http((await rig.router(worker, data_dir=str(tmp_path), max_cache_mb=1e-4)).url)
    assert version_of(path) == schema.FORMAT_VERSION
    assert {row["rollout_id"] for row in (await router.page(finished=True, cursor=old_cursor))["trajectories"]} == later
    assert (await router.retrieve("Q: one two"))["matched_chars"] == 10
