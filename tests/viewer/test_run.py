"""Whether the run is healthy, while it runs and afterwards."""

import asyncio
import os
import signal
import sys

import pytest
from playwright.async_api import expect

from tests.harness.serving import until
from tests.harness.worker import ABORT

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="session")]


def tile(page, name):
    return page.locator("dl > div", has=page.get_by_text(name, exact=True)).locator("dd")


async def test_the_overview_shows_workers_and_charts(rig, page, monkeypatch):
    monkeypatch.setattr("slime_router.server.metrics.monitor.SAMPLE_SECONDS", 1)
    current, stale = await rig.worker(version="7"), await rig.worker(version="6")
    router = await rig.router(current, stale, admin_key="admin")
    await router.generate("Q")
    await page.goto(router.url + "/ui")
    cells = page.locator(".workers tr", has_text=current.url).locator("td")
    await expect(cells).to_have_text([current.url, "sglang", "regular", "healthy", "0 of 256", "7", "0.0%", "0"])
    await expect(page.locator(".workers tr", has_text=stale.url)).to_contain_text("stale")
    await expect(page.locator("figure").filter(has_text="Memory").locator("polyline")).to_have_count(1)


async def test_totals_outlive_a_restart_and_a_stopped_router_is_shown(rig, worker, page, tmp_path):
    router = await rig.router(worker, data_dir=str(tmp_path))
    for session in "ab":
        await router.generate("Q", session)
    await router.reward(1, session_id="a")
    await page.goto(router.url + "/ui")
    await expect(tile(page, "Rollouts")).to_have_text("2")
    await expect(page.locator("#offline")).to_be_hidden()
    await router.stop()
    await expect(page.get_by_role("alert")).to_contain_text("these figures are old")
    router = await rig.router(worker, data_dir=str(tmp_path))
    await page.goto(router.url + "/ui")
    for name, total in {"Rollouts": "2", "Rewarded": "1", "Sampled tokens": "4"}.items():
        await expect(tile(page, name)).to_have_text(total)


async def test_health_by_version_and_events(rig, page):
    worker, spare = await rig.worker(version="1"), await rig.worker(version="1")
    router = await rig.router(worker, spare, health_check_interval=0.1, health_check_failure_threshold=1)
    await spare.die()
    await until(lambda: len(router.pipeline.served.fleet.live()) == 1)
    for session, budget in (("a", 1), ("b", 9)):
        await router.generate("Q:", session, params={"max_new_tokens": budget})
        await router.reward(0.25, session_id=session, group_id="alike")
    worker.say(" old", ABORT)
    worker.say(lambda: worker.set_version("2"), " new")
    for session, reward in (("c", 1), ("d", 0)):
        await router.generate("Q:", session)
        await router.reward(reward, session_id=session, group_id="unlike")
    await router.generate("Q:", "test")
    await router.reward(0.75, session_id="test", train=False)
    await page.goto(router.url + "/ui#/health")
    second, first = (page.locator(".health tbody tr").nth(place).locator("td") for place in range(2))
    await expect(first).to_have_text(["1", "2", "0.25", "–", "4", "50.0%", "100.0%", "0.0%", "0", "2 rewarded", "none"])
    await expect(second).to_contain_text(["2", "2", "0.5", "0.75", "5", "0.0%", "0.0%", "0.5", "2 evaluation"])
    await worker.die()
    await worker.restart("0")
    await router.generate("Q:")
    await page.reload()
    for text in (f"{spare.url} is down", "version 2", "epoch"):
        await expect(page.locator(".events")).to_contain_text(text)


async def test_a_rollout_shows_its_outcome_and_the_parts_of_its_reward(router, page):
    opened = await router.open("s", max_length=8)
    await router.generate("Q:", "s")
    assert (await router.send("Q: ok<|im_end|>" + " more" * 9, "s")).status == 400
    await router.reward(0.5, session_id="s", parts={"tests": 1, "length": -0.5})
    await page.goto(f"{router.url}/ui#/rollouts/{opened['rollout_id']}")
    for text in ("overflow", "tests 1", "length -0.5"):
        await expect(page.get_by_text(text, exact=True)).to_be_visible()


@pytest.mark.parametrize("is_read_only", [False, True])
async def test_view_opens_a_store_and_changes_nothing(rig, worker, page, tmp_path, is_read_only):
    routers = await rig.shards(worker, data_dir=str(tmp_path))
    for session in "abcd":
        worker.say(" Said by ", session)
        await routers[0].generate("Q:", session)
    for router in routers:
        await router.stop()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    command = [sys.executable, "-m", "slime_router", "view", "--data-dir", tmp_path, "--port", "0"]
    if is_read_only:
        for path in (*before, tmp_path):
            path.chmod(0o555)
        if os.geteuid() == 0:  # Root would write all the same.
            command = ["setpriv", "--bounding-set=-dac_override", *command]
    view = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        await page.goto((await view.stdout.readline()).decode().split()[-1])
        await expect(tile(page, "Rollouts")).to_have_text("4")
        await page.get_by_role("link", name="Rollouts").click()
        await page.get_by_role("link", name="c", exact=True).click()
        await expect(page.locator(".sampled")).to_have_text(" Said by c<|im_end|>")
    finally:
        view.send_signal(signal.SIGTERM)
        await view.wait()
        tmp_path.chmod(0o755)
    assert sum(path.suffix == ".db" for path in before) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_the_api_reference_needs_no_internet(router, page):
    await page.goto(router.url + "/docs")
    await expect(page.get_by_text("/retrieve_from_text").first).to_be_visible()
