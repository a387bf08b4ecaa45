"""A finished rollout stays until every reader has passed it, and what a reader leaves out is counted."""

import asyncio
import errno
import itertools
import json
from collections import Counter

import pytest

from slime_router import AsyncClient, Client, RouterError
from slime_router.cli import app
from slime_router.core.config import MB
from slime_router.training import formats, sources
from tests.harness.serving import until
from tests.rollouts.test_room import finish, long_prompt


@pytest.fixture(params=[1, 2])
async def router(rig, worker, request):
    return (await rig.shards(worker, request.param))[-1]


async def delivered(router):
    rows = await router.rows() + await router.rows(train=False)
    sessions = {int(row["rollout_id"], 16): row["session_id"] for row in rows}
    return {sessions[rollout] for rollout in await router.rollouts.retention.readers.passed(list(sessions))}


async def lags(router):
    return {reader["name"]: reader["lag"] for reader in (await router.get("/readers")).ok["readers"]}


def counted(page):
    return +Counter(page["skipped"])


async def test_only_a_readers_confirmed_position_delivers(router):
    await finish(router, "a", "b", "c")
    await router.rows(limit=1)
    await router.retrieve("Q: ok", "c")
    cursor = (await router.page(finished=True, limit=2, confirm=False))["next_cursor"]
    await router.page(finished=True, cursor=cursor, confirm=False)
    await router.page(finished=True, cursor=cursor, session_id="c")
    assert (await lags(router), await delivered(router)) == ({}, set())
    await router.page(finished=True, limit=2)
    last = (await router.page(finished=True, cursor=cursor, ahead=True))["next_cursor"]
    assert (await lags(router), await delivered(router)) == ({"trainer": 3}, set())
    await router.page(finished=True, cursor=cursor, max_staleness=3)
    assert (await lags(router), await delivered(router)) == ({"trainer": 1}, {"a", "b"})
    assert [(await router.reward(2, session_id=one, replace=True))["delivered"] for one in "ac"] == [True, False]
    (await router.post("/readers/trainer", {"cursor": last})).ok
    assert await delivered(router) == {"a", "b", "c"}
    await router.page(finished=True, cursor=cursor)  # It goes back to a checkpoint.
    assert await delivered(router) == {"a", "b"}


async def test_a_rollout_is_delivered_when_every_reader_has_passed_it_or_is_forgotten(router):
    await router.groups(size=2, reader="b/../b")
    await finish(router, "a", "b", group_id="whole")
    await finish(router, "c", group_id="short")
    await finish(router, "alone")
    await router.groups(size=2, cursor=(await router.groups(size=2))["next_cursor"])
    assert (await lags(router), await delivered(router)) == ({"trainer": 1, "b/../b": 4}, set())
    assert 'slime_router_reader_lag{reader="b/../b"' in (await router.get("/metrics")).content.decode()
    assert (await router.request("DELETE", "/readers/b%2F..%2Fb")).ok["deleted"]
    assert await delivered(router) == {"a", "b", "alone"}


@pytest.mark.parametrize("other", [{"train": False}, {"finished": True}], ids=str)
async def test_another_kind_of_page_does_not_move_a_readers_place_among_the_groups(router, other):
    await router.groups(size=1)
    await finish(router, "a", group_id="a")
    await finish(router, "e", group_id="e", train=False)
    read = router.page if "finished" in other else lambda **query: router.groups(size=1, **query)
    await read(cursor=(await read(**other))["next_cursor"], **other)
    assert await delivered(router) == set()


async def test_all_that_a_reader_passes_over_is_counted(router):
    await finish(router, "taken", group_id="taken")
    await finish(router, "evaluated", group_id="evaluated", train=False)
    await finish(router, "alone")
    await router.generate("Q:", "low")
    await router.reward(0, session_id="low", group_id="low")
    await router.open("misnamed", group_id="misnamed", train_model="policy")
    await finish(router, "misnamed")
    page = await router.groups(size=1, min_reward=1)
    assert (len(page["groups"]), counted(page)) == (1, {"evaluation": 1, "ungrouped": 1, "filtered": 1, "failed": 1})
    page = await router.page(finished=True, min_reward=1)
    assert (len(page["trajectories"]), counted(page)) == (2, {"evaluation": 1, "filtered": 1, "failed": 1})
    for query in ({"group_id": "taken"}, {"metadata.task": "none"}, {"train": False}):
        page = await router.groups(size=1, **query)
        assert len(page["groups"]) + counted(page).total() == 5


async def test_a_reply_that_its_agent_never_saw_is_not_handed_out(router, worker):
    for said, tries in ((" lost", "0"), (" seen", "1")):
        worker.say(said)
        body = {"messages": [{"role": "user", "content": "Hi"}]}
        (await router.post("/sessions/s/v1/chat/completions", body, {"x-stainless-retry-count": tries})).ok
    await router.reward(1, session_id="s")
    assert [row["status"] for row in (await router.page(finished=True))["trajectories"]] == ["completed"]
    assert len((await router.page(finished=True, status="completed,abandoned"))["trajectories"]) == 2


async def test_ranks_that_read_one_page_ask_once(router):
    for name in "abcdef":
        await finish(router, name, group_id=name)
    pages = await asyncio.gather(*(router.groups(size=1, limit=4, max_staleness=1) for _ in range(8)))
    await router.groups(size=1, limit=50, confirm=False)
    await router.groups(size=1, limit=50, reader="other")
    assert all(page == pages[0] for page in pages)
    trainer = (await router.get("/demand")).ok["trainer"]
    assert (trainer["batch"], trainer["ready"], (await router.stats())["groups_read"]["taken"]) == (4, 2, 4)
    assert (await router.get("/demand?reader=other")).ok["trainer"]["taken"] == 6


@pytest.mark.parametrize("route", ["page", "groups"])
@pytest.mark.parametrize("shards", [1, 2])
async def test_readers_outlive_a_restart(rig, worker, tmp_path, route, shards):
    query = {"finished": True} if route == "page" else {"size": 4}
    router = await rig.router(worker, data_dir=str(tmp_path))
    await finish(router, *"abcd", group_id="g")
    cursor = (await getattr(router, route)(**query))["next_cursor"]
    await router.stop()
    router = (await rig.shards(worker, shards, data_dir=str(tmp_path)))[-1]
    assert await lags(router) == {"trainer": 4}
    await getattr(router, route)(cursor=cursor, **query)
    assert await delivered(router) == set("abcd")


@pytest.mark.parametrize("cursor", ["", "G1", "Gx.1", "F1_2", "L0.0", "F" + "f" * 16, "F-1", "F1_0_" + "a" * 99])
async def test_what_is_no_cursor_is_refused(rig, worker, cursor):
    router = await rig.router(worker)
    assert (await router.post("/readers/trainer", {"cursor": cursor})).status == 400
    assert await lags(router) == {}


@pytest.mark.sockets
async def test_an_export_is_a_reader_that_confirms_only_once_its_file_is_whole(router, tmp_path, monkeypatch):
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
    assert await delivered(router) == set()
    await asyncio.to_thread(app, command)
    exported = {json.loads(line)["session_id"] for line in (tmp_path / "out").read_text().splitlines()}
    assert exported == await delivered(router) == set("abcdefg")
    assert [name[:10] for name in await lags(router)] == ["export-at-"]


@pytest.mark.sockets
async def test_a_client_confirms_only_what_its_caller_has_and_its_last_page_when_done(router):
    await finish(router, "a", group_id="first")
    async with AsyncClient(router.url) as client:
        page = await client.groups(2, size=1, timeout=0.3)
        assert (len(page["groups"]), await delivered(router)) == (1, set())
        await finish(router, "b", group_id="second")
        await client.groups(1, size=1, cursor=page["next_cursor"])
        await client.page(finished=True, confirm=False, reader="onlooker")
        assert await delivered(router) == {"a"}
        await client.done()
    assert (await delivered(router), await lags(router)) == ({"a", "b"}, {"trainer": 0})
    with Client(router.url) as client:
        await asyncio.to_thread(lambda: (list(client.trajectories(finished=True, reader="rows")), client.done()))
    assert await lags(router) == {"trainer": 0, "rows": 0}


async def test_what_a_waiting_reader_passes_over_makes_room(rig, worker):
    router = await rig.router(worker)
    cursor = (await router.groups(size=1))["next_cursor"]
    waiting = asyncio.ensure_future(router.groups(size=1, cursor=cursor, min_reward=2, wait=60))
    await finish(router, "low", group_id="low")
    [reader] = router.router._services.groups.delivery.readers.values()
    await until(lambda: str(reader.cursor) != cursor)
    await router.generate("Q:", "high")
    await router.reward(2, session_id="high", group_id="high")
    assert (counted(await waiting), await delivered(router)) == ({"filtered": 1}, {"low"})


async def play_group(router, name, rewards, tokens, **labels):
    async def play(session, reward):
        await router.generate(long_prompt(tokens), session)
        await router.reward(reward, session_id=session)

    opened = await router.open_group(name, size=len(rewards), **labels)
    await asyncio.gather(*(play(one["session_id"], reward) for one, reward in zip(opened, rewards, strict=True)))


async def test_a_reader_that_is_away_keeps_its_groups_and_the_refusal_names_it(rig, worker):
    router, cursor = await rig.router(worker, max_disk_mb=2), None
    away = (await router.groups(reader="b", **{"metadata.set": "b"}))["next_cursor"]
    for played in itertools.count():
        if (answer := await router.request("PUT", "/sessions/probe", {})).status != 200:
            break
        await router.generate(long_prompt(), "probe")
        await router.reward(1, session_id="probe", group_id=played, metadata={"set": "ab"[played % 2]})
        (await router.post(f"/groups/{played}/close")).ok
        cursor = (await router.groups(cursor=cursor, **{"metadata.set": "a"}))["next_cursor"]
    assert (answer.status, "the reader 'b'" in answer.message) == (507, True)
    page = await router.groups(reader="b", cursor=away, **{"metadata.set": "b"})
    assert (len(page["groups"]), counted(page)) == (played // 2, {"filtered": played - played // 2})
    (await router.post("/readers/b", {"cursor": page["next_cursor"]})).ok
    await router.open("probe")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("shards", "times"), [(1, 100), (2, 10)])
async def test_a_trainer_that_filters_and_evaluates_on_eight_ranks_runs_for_many_times_the_bound(
    rig, worker, shards, times
):
    bound, tokens = 2 * MB, 16_000
    router = (await rig.shards(worker, shards, max_disk_mb=bound / MB))[0]
    steps = times * shards * bound // (9 * tokens * 4) + 1  # At four bytes a token.
    cursor, skipped = None, Counter()
    async with AsyncClient(router.url) as client:
        for step in range(steps):
            await play_group(router, "evaluation", [0, 1, 1, 0], tokens, train=False)
            await play_group(router, "unsolved", [0, 0, 0, 0], tokens)
            await play_group(router, "solved", [0, 1, 2, 0], tokens // 4, metadata=step)
            ranks = (client.groups(1, cursor=cursor, min_reward=1, max_staleness=1) for _ in range(8))
            page, *others = await asyncio.gather(*ranks)
            assert all(other["groups"] == page["groups"] for other in others)
            assert [row["metadata"] for row in page["groups"][0]["trajectories"]] == [step] * 2
            cursor = page["next_cursor"]
            skipped.update(page["skipped"])
    stats = await router.stats()
    assert (+skipped, stats["refused_for_room"]) == ({"evaluation": steps, "filtered": steps}, 0)
    assert stats["prompt_tokens"] * 4 > times * shards * bound and stats["disk_bytes"] < 1.2 * shards * bound


@pytest.mark.slow
@pytest.mark.parametrize("names", ["declared", "unique", "the same"])
async def test_groups_whose_rewards_say_delivered_never_fill_the_store(rig, worker, names):
    router = await rig.router(worker, max_disk_mb=2)

    async def play(number):
        sessions, name = [f"s{number}-{member}" for member in range(16)], "g" if names == "the same" else f"g{number}"
        if names == "declared":
            sessions = [one["session_id"] for one in await router.open_group(name, size=16)]
        await asyncio.gather(*(router.generate("Q:", session) for session in sessions))
        rewards = [{"session_id": session, "reward": 1, "group_id": name, "delivered": True} for session in sessions]
        (await router.post("/rewards", rewards)).ok

    for first in range(0, 500, 4):
        await asyncio.gather(*map(play, range(first, first + 4)))
    assert await router.rollouts.reader.run(lambda one: one.file.value("SELECT count(*) FROM members")) < 4000
