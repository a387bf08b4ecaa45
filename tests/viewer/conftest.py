"""The viewer is tested in headless Chromium."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.fail("needs Chromium, on the PATH or in $CHROMIUM; to go without, pass --ignore tests/viewer")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = await browser.new_page(
            http_credentials={"username": "any", "password": "admin"}, viewport={"width": 1024, "height": 768}
        )
        problems, requested = [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: requested.append(request.url))
        yield page
        overflow = await page.evaluate("document.documentElement.scrollWidth - innerWidth")
        await browser.close()
    assert problems == [] and overflow <= 0
    assert all(url.startswith("http://127.0.0.1:") for url in requested)
