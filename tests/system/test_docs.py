"""The docs' examples run, and their links lead somewhere."""

import asyncio
import re
import subprocess
from types import SimpleNamespace

import openai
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


async def run(router, page, **names):
    program = blocks(page, "python")[0].replace("http://127.0.0.1:30000", router.url)
    await asyncio.to_thread(exec, program, names)
    return names


async def test_getting_started_gives_a_batch_and_its_group_a_tree(router):
    batch = (await run(router, "getting-started.md"))["batch"]
    assert (len(batch["rewards"]), int(batch["loss_mask"].sum())) == (4, 12)
    tree = (await run(router, "groups.md"))["batch"]
    assert (len(tree["advantages"]), len(tree["labels"])) == (4, 12)


async def test_an_agent_needs_only_the_key_of_its_session(router):
    def run_agent(base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            return bool(client.responses.create(model="policy", input="Hi").output_text)

    await run(router, "sessions.md", run_agent=run_agent)
    assert [(row["group_id"], row["reward"]) for row in await router.rows()] == [("task-7", 1)]


async def test_the_agent_for_slime_gives_a_reward(router):
    agent, opened = (await run(router, "slime.md"))["agent"], await router.open("s")
    assert await agent(opened["base_url"], opened["key"], SimpleNamespace(prompt="Hi", label="ok")) == 1


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
