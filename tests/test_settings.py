"""Settings and files as people really type and save them."""

import asyncio
import os
import shutil
from argparse import Namespace

import pytest

from slime_router import AsyncClient, RouterError, cli
from slime_router.cli import app, launch
from tests.harness import models

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TEMPLATE = "{% for message in messages %}\n{{ message.content }}\n{% endfor %}"


async def test_a_template_with_a_byte_order_mark_and_windows_line_ends(rig, worker, tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    router = await rig.router(worker, chat_template=str(tmp_path / "t.jinja"))
    (await router.post("/v1/chat/completions", CHAT)).ok
    assert worker.text(worker.last["input_ids"]) == "Hi\n"


@pytest.mark.parametrize(
    ("content", "cause"), [(b"a\n{% for x %}", "line 2"), (b"", "empty"), (TEMPLATE.encode("utf-16"), "utf-8")]
)
async def test_a_template_that_cannot_work_is_refused_at_start(rig, worker, tmp_path, content, cause):
    (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(RouterError, match=f"--chat-template.*{cause}"):
        await rig.router(worker, chat_template=str(tmp_path / "t.jinja"))


@pytest.mark.slow
async def test_a_tilde_is_the_home_folder_in_every_path(rig, tmp_path, monkeypatch):
    worker = await rig.worker(models.letters())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(shutil.copytree(models.letters(), tmp_path / "model"))
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    router = await rig.router(worker, hf_checkpoint="~/model", chat_template="~/t.jinja", data_dir="~/rollouts")
    (await router.post("/v1/chat/completions", CHAT)).ok
    await asyncio.to_thread(app, ["export", "--data-dir=~/rollouts", "--out=~/rows", "--cursor-file=~/cursor"])
    assert {path.name for path in tmp_path.iterdir()} == {"model", "t.jinja", "rollouts", "rows", "cursor"}
    with pytest.raises(RouterError, match="no token could be judged"):
        await asyncio.to_thread(app, ["verify", "~/rows", "--worker-url", worker.url])


@pytest.mark.parametrize("command_line", [False, True])
@pytest.mark.slow
async def test_variables_with_newlines_commas_or_nothing_in_them(rig, monkeypatch, command_line):
    workers = [await rig.worker(models.letters()) for _ in range(2)]
    variables = {"API_KEY": "agent\n", "ADMIN_KEY": " admin\r\n", "WORKER_API_KEY": "inner\n", "TIMEOUT": ""}
    variables |= {"DATA_DIR": "", "POLICY": " ", "WORKER_URLS": f"{workers[0].url}/v1, {workers[1].url}/v1/,"}
    for name, value in variables.items():
        monkeypatch.setitem(os.environ, f"SLIME_ROUTER_{name}", value)
    if command_line:
        router = await asyncio.to_thread(rig.enter_context(launch.slime_router("serve")).wait)
    else:
        router = await rig.router(args=Namespace())
    async with AsyncClient(router.url, api_key="agent\n") as client:
        await asyncio.gather(client.generate("a"), client.generate("b"))
    assert [len(worker.received()) for worker in workers] == [1, 1]
    assert workers[0].calls[-1][2][b"authorization"] == b"Bearer inner"
    assert (await rig.http(router.url).get("/stats", {"x-api-key": "admin"})).status == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", lambda limit: CHAT | {"max_tokens": limit, "n": 1.0, "top_k": 5.0}),
        ("/v1/completions", lambda limit: {"prompt": "Q", "max_tokens": limit, "top_k": 5.0}),
        ("/v1/messages", lambda limit: CHAT | {"max_tokens": limit, "top_k": 5.0}),
        ("/generate", lambda limit: {"text": "Q", "sampling_params": {"max_new_tokens": limit, "top_k": 5.0}}),
    ],
)
async def test_a_whole_number_written_as_a_float(router, worker, path, body):
    (await router.post(path, body(64.0))).ok
    assert [repr(worker.last["sampling_params"][name]) for name in ("max_new_tokens", "top_k")] == ["64", "5"]
    assert (await router.post(path, body(64.5))).status == 400


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_flag_has_a_line_of_help(name):
    command = cli.app[name]
    assert command.default_command.__doc__.startswith(cli.COMMANDS[name])
    arguments = command.assemble_argument_collection(parse_docstring=True)
    assert [argument.name for argument in arguments if argument.show and not argument.parameter.help] == []
