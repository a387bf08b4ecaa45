"""The docs' examples run, and their links lead somewhere."""

import asyncio
import re
import subprocess

import pytest

from slime_router.api.control import FOR_ALL
from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


async def test_every_route_has_an_example_that_works(router, worker):
    _, *examples = blocks("routes.md", "sh")
    addresses = "ROUTER={} WORKER={}".format(*(server.url.removeprefix("http://") for server in (router, worker)))
    curl = 'curl() { command curl --silent --show-error --fail-with-body --noproxy "*" "$@"; }'
    script = "\n".join(["set -e", addresses, curl, *examples])
    done = await asyncio.to_thread(subprocess.run, ["bash", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    paths = (await router.get("/openapi.json")).ok["paths"].keys() - FOR_ALL.keys()
    assert [path for path in paths if "$ROUTER" + path.partition("{")[0] not in script] == []


async def test_getting_started_gives_a_batch(router):
    [program] = blocks("getting-started.md", "python")
    names = {}
    await asyncio.to_thread(exec, program.replace("http://127.0.0.1:30000", router.url), names)
    assert (len(names["batch"]["rewards"]), int(names["batch"]["loss_mask"].sum())) == (4, 12)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
