"""The viewer is tested in headless Chromium. The tests share one, and so one event loop."""

import os
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.harness.rig import Rig

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=20_000)

in_shared_loop = pytest_asyncio.fixture(loop_scope="session")


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.fail("needs Chromium, on the PATH or in $CHROMIUM")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser
        await browser.close()


@in_shared_loop
async def page(browser):
    """In a context of its own, so it has no other test's cache or storage."""
    settings = {
        "http_credentials": {"username": "any", "password": "admin"},
        "viewport": {"width": 1024, "height": 768},
    }
    problems, requested = [], []
    async with await browser.new_page(**settings) as page:
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requested.append(request.url))
        yield page
        overflow = await page.evaluate("document.documentElement.scrollWidth - innerWidth")
    assert problems == [] and overflow <= 0
    assert all(url.startswith("http://127.0.0.1:") for url in requested)


@in_shared_loop
async def rig():
    async with Rig() as rig:
        yield rig


@in_shared_loop
async def worker(rig):
    return await rig.worker()


@in_shared_loop
async def router(rig, worker):
    return await rig.router(worker)
