"""The docs' examples run, and their links lead somewhere."""

import asyncio
import re
import subprocess

import openai
import pytest
from rich.console import Console
from tokenizers import Tokenizer

from slime_router.cli import app, launch
from slime_router.models.model import model_folder
from slime_router.runner.run_file import read_run_file
from tests.harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.sockets
async def test_every_route_has_an_example_that_works(router, worker):
    _, *examples = blocks("routes.md", "sh")
    addresses = "ROUTER={} WORKER={}".format(*(server.url.removeprefix("http://") for server in (router, worker)))
    curl = 'curl() { command curl --silent --show-error --fail-with-body --noproxy "*" "$@"; }'
    script = "\n".join(["set -e", addresses, curl, *examples])
    done = await asyncio.to_thread(subprocess.run, ["bash", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    paths = (await router.get("/openapi.json")).ok["paths"]
    assert [path for path in paths if "$ROUTER" + path.partition("{")[0] not in script] == []


async def run(router, page, **names):
    program = blocks(page, "python")[0].replace("http://127.0.0.1:30000", router.url)
    await asyncio.to_thread(exec, program, names)
    return names


@pytest.mark.sockets
async def test_getting_started_gives_a_batch_and_a_group_gives_a_tree(router):
    batch = (await run(router, "getting-started.md"))["batch"]
    assert (len(batch["rewards"]), int(batch["loss_mask"].sum())) == (4, 12)
    tree = (await run(router, "groups.md"))["batch"]
    assert (len(tree["advantages"]), len(tree["labels"])) == (4, 8)


@pytest.mark.sockets
async def test_an_agent_needs_only_the_key_of_its_session(router):
    def run_agent(base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            return bool(client.responses.create(model="policy", input="Hi").output_text)

    await run(router, "sessions.md", run_agent=run_agent)
    assert [(row["group_id"], row["reward"]) for row in await router.rows()] == [("task-7", 1)]


@pytest.mark.sockets
async def test_the_runner_plays_a_function(router):
    assert (await run(router, "runner.md"))["report"].episodes == 4
    assert [len(group["trajectories"]) for group in (await router.groups())["groups"]] == [4]


@pytest.mark.sockets
async def test_the_first_requests_give_the_fields_that_are_shown(router):
    [console] = blocks("getting-started.md", "console")
    for call in console.replace("\\\n", "").split("$ curl ")[1:]:
        command, shown = call.replace("127.0.0.1:30000", router.url).split("\n", 1)
        reply = await asyncio.to_thread(subprocess.check_output, ["bash", "-c", f"curl -fsS --noproxy '*' {command}"])
        assert set(re.findall(rb'"\w+":', shown.encode())) <= set(re.findall(rb'"\w+":', reply))


@pytest.mark.sockets
def test_the_trie_is_a_library():
    program = blocks("matching.md", "python")[0].replace("Tokenizer.from_pretrained(", "from_cache(")
    names = {"from_cache": lambda name: Tokenizer.from_file(str(model_folder(name) / "tokenizer.json"))}
    exec(program, names)
    assert (names["token_ids"][:2], names["logp"][:2], names["loss_mask"]) == ([26843, 665], [0, -1.5], [0, 1, 0, 0])


@pytest.mark.slow
async def test_shards_start_from_a_trainers_namespace(worker, capsys):
    program, port = blocks("shards.md", "python")[0], launch.free_port(2)
    await asyncio.to_thread(exec, program.replace("30000", str(port)).replace("127.0.0.1:31000", worker.url), {})
    assert f"http://127.0.0.1:{port + 1}" in capsys.readouterr().out


def test_every_flag_of_ours_that_is_shown_exists(capsys):
    for command in ("serve", "run", "export", "verify", "check", "view", "worker", "bench"):
        app([command, "--help"], console=Console(width=400))
    known = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    for page in set(PAGES) - {ROOT / "CHANGELOG.md"}:
        for line in re.findall(
            r"slime-router (?:serve|run|export|verify|check|view|worker|bench)\b[^`\n]*", page.read_text()
        ):
            assert set(re.findall(r"--[a-z-]+", line)) <= known | {"--help"}, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_shows_the_quickstarts_own_files():
    shown = [*blocks("../README.md", "json"), *blocks("../README.md", "python")]
    for block, name in zip(shown, ("tasks.jsonl", "agent.py", "grade.py"), strict=True):
        assert block in (ROOT / "examples/quickstart" / name).read_text()


def test_the_manuals_run_file_is_valid(tmp_path):
    (path := tmp_path / "run.toml").write_text(blocks("runner.md", "toml")[0])
    sets, _ = read_run_file(path, {}, only_evaluations=False)
    assert [(one.name, one.weight, one.every) for one in sets] == [
        ("math", 3, None),
        ("code", 1, None),
        ("held_out", 1, 10),
    ]
