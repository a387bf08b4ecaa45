"""A sick run never looks well."""

import asyncio
import re
import sys

import pytest
from playwright.async_api import expect

from slime_router.core.sharding import shard_of
from slime_router.fleet import events
from tests.harness.serving import until
from tests.rollouts.test_room import take_all
from tests.viewer.test_run import tile

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="session")]


async def test_a_page_goes_on_updating_under_a_selection(rig, worker, page):
    router = await rig.router(worker, health_check_interval=0.1)
    await page.goto(router.url + "/ui")
    await page.locator(".workers").get_by_text("regular").dblclick()
    await worker.die()
    await expect(page.locator(".workers .badge")).to_have_text("down")
    await expect(page.locator("#notices")).to_contain_text("No worker can serve")
    assert (await page.evaluate("getSelection().toString()")).strip() == "regular"


async def test_a_full_disk_and_a_lost_shard_are_told_on_every_page(rig, worker, page, monkeypatch):
    first, second = await rig.shards(worker)
    for session in "abcd":
        await first.generate("Q", session)

    monkeypatch.setattr(second.rollouts.store.disk, "measure", lambda used, freed: None)
    second.rollouts.store.disk.room = 0
    assert (await second.send("Q", next(name for name in "abcd" if shard_of(name, 2)))).status == 507
    await page.goto(first.url + "/ui#/rollouts")
    await expect(page.locator("#notices")).to_contain_text("disk is full")
    assert b'slime_router_disk_full{shard="1"} 1.0' in (await first.get("/metrics")).content
    await second.stop()
    for path in ("health", "rollouts", ""):
        await page.goto(f"{first.url}/ui#/{path}")
        await expect(page.locator("#notices")).to_contain_text("Shard 1 does not answer")
        await expect(page.locator("#pending")).to_contain_text("lacks the rollouts of 1")


async def test_an_episode_that_fails_before_its_first_turn_is_counted_and_listed(router, page):
    await router.open("stillborn", group_id="g")
    await router.fail("stillborn")
    await page.goto(router.url + "/ui")
    await expect(tile(page, "Failed")).to_have_text("1")
    await page.get_by_role("link", name="Health").click()
    await page.get_by_role("link", name="1 failed").click()
    await page.get_by_role("link", name="stillborn").click()
    await expect(page.get_by_text("failed before its first turn")).to_be_visible()


async def test_every_kind_of_event_and_how_many_are_forgotten(rig, page, monkeypatch):
    current, stale, dead = [await rig.worker(version=version) for version in "211"]
    await dead.die()
    monkeypatch.setattr(events, "MAX_EVENTS", 8)
    router = await rig.router(current, stale, dead)
    (await router.request("DELETE", f"/workers/{dead.url}")).ok
    await page.goto(router.url + "/ui#/health")
    for text in (f"{dead.url} is down", f"{dead.url} was removed", f"{stale.url} has version 1"):
        await expect(page.locator(".events")).to_contain_text(text)
    for version in range(3, 13):
        (await router.post("/update_weight_version", {"new_version": str(version)})).ok
    await expect(page.get_by_text("The 8 before these are no longer kept")).to_be_visible()


async def test_no_version_is_dropped_and_named_ones_are_in_their_order(router, worker, page):
    versions = ["5", "warm-up", "7", "best", *map(str, range(8, 520))]
    for version in versions:
        worker.set_version(version)
        await router.generate([500], version)
    await page.goto(router.url + "/ui#/health")
    await page.get_by_role("link", name="Show all 516 versions").click()
    await expect(page.locator(".health tbody td:first-child")).to_have_text(versions[::-1])


async def test_the_overview_says_what_a_trainer_waits_for(router, worker, page):
    done, straggler = await router.open_group("task", size=2)
    await router.generate("Q", done["session_id"])
    await router.reward(1, session_id=done["session_id"])
    await router.groups(limit=3)
    (await router.post("/pause_generation", {"mode": "abort"})).ok
    await page.goto(router.url + "/ui")
    for name, value in {"Groups that it wants": "3", "Open groups": "1", "Undelivered rollouts": "1"}.items():
        await expect(tile(page, name)).to_have_text(value)
    await expect(tile(page, "Fleet paused for")).to_contain_text(" s")
    await expect(page.get_by_text("It waits for 3 groups: the fleet is paused.")).to_be_in_viewport()
    await expect(page.locator(".open-groups td")).to_contain_text(["task", "1 of 2", straggler["session_id"]])
    await expect(page.locator(".episodes td")).to_contain_text([straggler["session_id"], "task", "idle"])


async def test_view_follows_a_router_that_meets_its_model_and_its_trainer_later(rig, worker, page, tmp_path):
    router = await rig.router(hf_checkpoint=None, data_dir=str(tmp_path))
    command = [sys.executable, "-m", "slime_router", "view", "--data-dir", tmp_path, "--port", "0"]
    view = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        url = (await view.stdout.readline()).decode().split()[-1]
        await page.goto(url + "#/health")
        await expect(page.get_by_text("No rollout so far")).to_be_visible()
        (await router.post("/workers", {"url": worker.url})).ok
        for session in "ab":
            await router.generate("Q", session)
            await router.reward(int(session == "a"), session_id=session, group_id="g")
        await router.groups(size=2)
        await until(lambda: router.pipeline.stats.value("groups_read", "taken"))
        await page.get_by_role("link", name="Rollouts").click()
        await page.get_by_role("link", name="a", exact=True).click()
        await expect(page.locator(".sampled")).to_have_text(" ok<|im_end|>")
        await page.get_by_role("link", name="Group g").click()
        await expect(page.get_by_text("A trainer has taken it")).to_be_visible()
    finally:
        view.terminate()
        await view.wait()


@pytest.mark.parametrize("how", ["killed", "stopped"])
async def test_the_overview_shows_what_is_left_without_a_shard(rig, worker, page, monkeypatch, how):
    first, second = await rig.shards(worker)
    await first.open_group("task", size=8)
    await page.goto(first.url + "/ui")
    await expect(tile(page, "Shards up")).to_have_text("2 of 2")

    async def never(*arguments):
        await asyncio.Event().wait()

    if how == "killed":
        await second.stop()
    else:
        shards = first.rollouts.retention.readers.shards
        call = shards.http.call
        monkeypatch.setattr(shards.http, "call", lambda method, url, *rest: call(method, silent_url, *rest))
        silent = await asyncio.start_server(never, "127.0.0.1")
        silent_url = f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}/"
    await expect(tile(page, "Shards up")).to_have_text("1 of 2")
    await expect(page.locator("#pending")).to_contain_text("lacks the rollouts of 1")
    await expect(page.locator(".open-groups")).to_contain_text("task")
    monkeypatch.undo()


async def test_a_dead_worker_clones_and_skipped_groups_are_named(rig, worker, page):
    dead = await rig.worker()
    router = await rig.router(worker, dead, health_check_interval=0.1)
    await dead.die()
    for number in range(8):
        await router.generate("Q", f"s{number}")
        await router.reward(1, session_id=f"s{number}", group_id=number // 2)
    await router.groups(size=2, informative=True)
    await page.goto(router.url + "/ui")
    for text in (
        f"Worker {dead.url} is down",
        "trainer has skipped its last 4 groups: 4 uninformative",
        f"Worker {worker.url} gave every member the same reply in 4 of the last 4 groups",
    ):
        await expect(page.locator("#notices")).to_contain_text(text)


async def test_a_full_stores_notice_goes_and_its_figures_stay_when_the_trainer_has_read_it(rig, page):
    router, count = await rig.router(await rig.worker(version="7"), max_disk_mb=2), 0
    while (await router.send([500 + count, *range(10_000)], f"s{count}")).status == 200:
        await router.reward(-(count % 2), session_id=f"s{count}")
        count += 1
    await page.goto(router.url + "/ui")
    await expect(page.locator("#notices")).to_contain_text("--max-disk-mb")
    await take_all(router)
    await expect(page.locator("#notices")).to_be_hidden()
    await page.get_by_role("link", name="Health").click()
    await expect(page.locator(".health td").nth(1)).to_have_text(re.compile(rf"{count}\d+ no longer stored"))
    assert float(await page.locator(".health td").nth(2).inner_text()) == pytest.approx(
        -(count // 2) / count, abs=0.001
    )


async def test_episodes_that_fail_before_their_first_turn_are_bad_endings_of_their_version(rig, page):
    router = await rig.router(await rig.worker(version="7"))
    await router.generate("Q", "good")
    await router.reward(1, session_id="good")
    await router.open("bad")
    await router.fail("bad")
    await page.goto(router.url + "/ui#/health")
    await expect(page.locator("figure", has_text="Bad endings").locator("title")).to_contain_text("failed 50.0%")
