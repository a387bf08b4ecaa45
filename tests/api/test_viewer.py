"""The viewer, in headless Chromium."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.harness.worker import ABORT

MARKUP = "<img src=x onerror='window.ran=1'><script>window.ran=1</script><b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
async def page():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium, on the PATH or in $CHROMIUM")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = await browser.new_page(http_credentials={"username": "any", "password": "admin"})
        problems, requested = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requested.append(request.url))
        yield page
        await browser.close()
    assert problems == []
    assert all(url.startswith("http://127.0.0.1:") for url in requested)


async def open_rollout(page, router, name):
    await page.goto(router.url + "/ui#/rollouts")
    await page.get_by_role("link", name=name).click()


def colour(locator):
    return locator.evaluate("element => getComputedStyle(element).backgroundColor")


async def test_the_overview_shows_workers_and_charts(rig, page, monkeypatch):
    monkeypatch.setattr("slime_router.api.monitor.SAMPLE_SECONDS", 1)
    current, stale = await rig.worker(version="7"), await rig.worker(version="6")
    router = await rig.router(current, stale, admin_key="admin")
    await router.generate("Q")
    await page.goto(router.url + "/ui")
    await expect(page.get_by_role("row").filter(has_text=current.url)).to_contain_text("healthy0 of 2567")
    await expect(page.get_by_role("row").filter(has_text=stale.url)).to_contain_text("stale")
    await expect(page.locator("figure").filter(has_text="Memory").locator("polyline")).to_have_count(1, timeout=20_000)


@pytest.mark.parametrize("stored", [False, True])
async def test_rollouts_can_be_searched_and_filtered(rig, worker, page, tmp_path, stored):
    router = await rig.router(worker, data_dir=str(tmp_path) if stored else None)
    for number in range(60):
        await router.generate(f"Question {number}?", f"s{number}", params={"max_new_tokens": 1 if number < 2 else 9})
    await router.reward(0.5, session_id="s1")
    await page.goto(router.url + "/ui#/rollouts")
    links = page.locator("tbody a")
    await expect(links).to_have_count(50)
    await page.get_by_role("button", name="older").click()
    await expect(links).to_have_count(60)
    for change, expected in (
        (page.get_by_role("searchbox").fill("question 17"), ["s17"]),
        (page.get_by_role("searchbox").fill(""), None),
        (page.get_by_label("Status").select_option("truncated"), ["s1", "s0"]),
        (page.get_by_label("rewarded").check(), ["s1"]),
    ):
        await change
        if expected:
            await page.get_by_role("button", name="Search").click()
            await expect(links).to_have_text(expected)
    assert not any(rollout.fetched for rollout in router.cache.rollouts.values())


async def test_a_rollout_shows_its_fork_and_its_colours(router, worker, page):
    worker.say(" kept", ABORT)
    worker.say(lambda: worker.set_version("1"), " also", " invented")
    await router.generate("Q:", "forked")
    await router.generate("Q: kept also\nreal", "forked")
    await open_rollout(page, router, "forked")
    await expect(page.locator(".tree")).to_contain_text("forks after 2 of 4 tokens: the client cut off the end")
    await expect(page.locator(".sampled .dropped")).to_have_text([" invented", "<|im_end|>"])
    first, second = (page.locator(".sampled .trained").nth(index) for index in range(2))
    assert await colour(first) == await colour(second)
    await page.get_by_label("version").check()
    assert await colour(first) != await colour(second)
    await page.get_by_label("logprob").check()
    await expect(page.locator(".legend")).to_contain_text("below -3")
    await page.get_by_role("button", name="Turn 1").click()
    await expect(page.locator(".sampled .trained")).to_have_text([" kept", " also", " invented", "<|im_end|>"])


async def test_model_output_is_text_and_never_markup(router, worker, page):
    worker.say(MARKUP)
    await router.generate(MARKUP, MARKUP)
    await open_rollout(page, router, "onerror")
    await expect(page.locator(".sampled")).to_have_text(MARKUP + "<|im_end|>")
    assert await page.locator("main img, main script, main b").count() == 0
    assert await page.evaluate("window.ran") is None


async def test_only_the_visible_part_of_100k_tokens_is_drawn(router, worker, page):
    worker.say(worker.ids(" one two three four five six seven eight nine\n") * 10_000, " finally")
    await router.generate("Q:", "long", params={"max_new_tokens": None})
    await open_rollout(page, router, "long")
    await expect(page.locator(".sampled .trained").first).to_have_text(" one")
    await page.locator(".sampled").last.scroll_into_view_if_needed()
    await expect(page.locator(".sampled .trained").last).to_have_text("<|im_end|>")
    assert await page.locator("*").count() < 10_000


async def test_a_missing_rollout_is_explained(router, page):
    await page.goto(router.url + "/ui#/rollouts/abc")
    await expect(page.get_by_role("alert")).to_contain_text("evicted or deleted")


async def test_a_range_of_versions_is_shown_as_one(rig, page):
    worker = await rig.worker(old=True, version="1")
    router = await rig.router(worker)
    worker.say(" a", lambda: worker.set_version("2"), " b")
    await router.generate("Q:", "ranged")
    await open_rollout(page, router, "ranged")
    await page.get_by_label("version").check()
    await expect(page.locator(".legend")).to_contain_text("1 to 2")


async def test_the_api_reference_needs_no_internet(router, page):
    await page.goto(router.url + "/docs")
    await expect(page.get_by_text("/retrieve_from_text").first).to_be_visible()
