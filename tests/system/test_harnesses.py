"""Unmodified harnesses, each in a process of its own, set up as the manual says."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import ROOT, models
from tests.harness.agents import CALL, call_text
from tests.harness.oracle import trained

pytestmark = pytest.mark.slow

THOUGHT = "<think>\nHmm.\n</think>\n\n"
PYDANTIC_AI = """
from pydantic_ai import Agent

agent = Agent("openai:policy")


@agent.tool_plain
def weather(city: str) -> str:
    return f"Rain in {city}"


print(agent.run_sync("Weather?").output)
"""


COMPACTING = PYDANTIC_AI.replace(
    'agent = Agent("openai:policy")',
    """from pydantic_ai.capabilities import ProcessHistory

agent = Agent("openai:policy", capabilities=[ProcessHistory(lambda said: said[:1] + said[1:][-2:])])""",
)


def bash(command):
    return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"


async def play(rig, folder, replies, *command, **environment):
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker, history="append")
    opened = await router.open("s")
    sampled = [token for reply in replies for token in (*worker.say(THOUGHT, reply), worker.eos)]
    environment |= {"OPENAI_BASE_URL": opened["base_url"] + "/v1", "OPENAI_API_KEY": opened["key"]}
    environment |= {"HOME": str(folder), "PATH": os.environ["PATH"]}
    options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = await asyncio.to_thread(subprocess.run, command, timeout=200, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    [row] = await router.rows()
    assert trained(row) == sampled
    return done.stdout, worker.text(row["tokens"])


async def test_pydantic_ai(rig, tmp_path):
    output, text = await play(rig, tmp_path, [CALL, "It rains."], sys.executable, "-c", PYDANTIC_AI)
    assert (output, "Rain in Oslo" in text) == ("It rains.\n", True)


async def test_the_viewer_shows_where_an_agent_compacted_its_history(rig, tmp_path):
    worker = await rig.worker(models.family("qwen2_5"))
    router = await rig.router(worker)
    opened = await router.open("s")
    for reply in (*(call_text({"city": city}) for city in ("Oslo", "Rome", "Lima")), "It rains everywhere."):
        worker.say(reply)
    keys = {"OPENAI_BASE_URL": opened["base_url"] + "/v1", "OPENAI_API_KEY": opened["key"]}
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", COMPACTING], env=keys, check=True, timeout=200)
    shown = (await router.get(f"/ui/data/rollouts/{opened['rollout_id']}")).ok
    assert [turn["fork"] for turn in shown["outline"]] == [False, False, True, True]
    messages = [message for turn in shown["branch"]["turns"] for message in turn["messages"]]
    assert [message["text"] for message in messages if message["role"] == "tool"] == ["Rain in Lima"]
    fork = shown["branch"]["turns"][-1]["fork"]
    assert (fork["before"], "Rome" in str(fork["changes"][0]["recorded"])) == (shown["outline"][2]["id"], True)


async def test_mini_swe_agent(rig, tmp_path):
    replies = [bash("echo $((6 * 7)) | tee answer"), bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    command = (
        Path(sys.executable).with_name("mini"),
        "-m",
        "openai/policy",
        "-y",
        "--exit-immediately",
        "-t",
        "Multiply",
    )
    settings = {"MSWEA_CONFIGURED": "1", "MSWEA_COST_TRACKING": "ignore_errors", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    _, text = await play(rig, tmp_path, replies, *command, **settings)
    assert ((tmp_path / "answer").read_text(), "42" in text.partition("<tool_response>")[2]) == ("42\n", True)


async def test_the_example_that_hands_an_agent_its_key(rig):
    worker = await rig.worker(models.family("qwen2_5"))
    router = await rig.router(worker)
    for reply in ('[{"name": "weather", "arguments": {"city": "Oslo"}}]', "Snow.") * 2:
        worker.say(reply)
    command = [sys.executable, ROOT / "examples/trainer_session.py", router.url]
    await asyncio.to_thread(subprocess.run, command, check=True, timeout=200)
    assert {(row["reward"], row["group_id"]) for row in await router.rows()} == {(1, None)}
