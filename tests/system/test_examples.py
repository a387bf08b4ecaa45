import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from slime_router.cli import launch
from tests.harness import ROOT, policy, real

EXAMPLES = ROOT / "examples"


async def example(name, router, *flags):
    command = [sys.executable, EXAMPLES / name, "--url", router.url, *map(str, flags)]
    return await asyncio.to_thread(subprocess.check_output, command, text=True)


@pytest.mark.sglang
@pytest.mark.timeout(1200)
async def test_an_agent_under_the_runner_trains_with_each_trainer(rig, tmp_path):
    """Too few steps to show learning: `scripts/learning-curve` does that."""
    with real.started("sglang") as worker:
        router = await rig.router(worker_urls=(worker.url,))  # As in the docs, nothing waits for the worker first.
        playing = asyncio.ensure_future(example("arithmetic.py", router, "--tasks", 4, "--max-staleness", 0))
        steps = []
        for last in (1, 2):
            printed = await example("grpo.py", router, "--batch", 2, "--steps", last, "--checkpoint", tmp_path / "g.pt")
            steps += map(json.loads, printed.splitlines())
        (tmp_path / "g.pt").unlink()
        await playing
        assert [(step["step"], step["skipped"]) for step in steps] == [(1, 0), (2, 0)]
        assert max(step["ratio_gap"] for step in steps) < 1e-2, "the worker has the trainer's weights"

        router = await rig.router(worker_urls=(worker.url,))
        playing = asyncio.ensure_future(example("arithmetic.py", router, "--tasks", 2, "--max-staleness", 0))
        printed = await example("trl_grpo.py", router, "--batch", 2, "--steps", 1)
        trained_on = float(re.search(r"'reward': '?([\d.e-]+)", printed)[1])
        assert trained_on == pytest.approx(float((await playing).split()[2].rstrip(",")), abs=1e-3)
        assert (await router.stats())["weight_version"] == "1"


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_distillation_brings_the_student_nearer_on_prompts_that_it_never_saw(rig, tmp_path):
    """The teacher is the same model, only surer of itself."""
    surer = policy.changed_weights(tmp_path / "teacher", "model.norm.weight", 2)
    with launch.slime_router("worker") as student, launch.slime_router("worker", "--model", surer) as teacher:
        router = await rig.router(worker_urls=(student.url, f"teacher={teacher.url}"))
        printed = await example("distil.py", router, "--steps", 4)
    print(printed)
    before, *_, after = map(json.loads, printed.splitlines())
    assert after["held_out_kl"] < 0.8 * before["held_out_kl"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_quickstart_evaluates_trains_and_leaves_a_model(tmp_path):
    """One step, and four tasks to evaluate on."""
    examples = shutil.copytree(EXAMPLES, tmp_path / "examples")
    held_out = examples / "quickstart/held_out.jsonl"
    held_out.write_text("".join(held_out.read_text().splitlines(keepends=True)[:4]))
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"STEPS": "1", "PORT": str(launch.free_port(2)), "PATH": path}
    printed = subprocess.check_output([examples / "quickstart/train.sh"], cwd=tmp_path, env=environment, text=True)
    assert re.findall(r"8 episodes of 4 tasks, weight version (\w+)", printed) == ["default", "default", "1"], printed
    assert {"model.safetensors", "tokenizer.json"} <= {file.name for file in tmp_path.glob("quickstart-out/model/*")}
