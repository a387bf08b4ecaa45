import asyncio
import json
import subprocess
import sys

import pytest

from slime_router import launch
from tests.harness import ROOT, policy

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


async def test_grpo_trains_while_it_rolls_out_and_goes_on_after_a_restart(rig, tmp_path):
    with launch.slime_router("worker") as worker:
        router = await rig.router(worker_urls=(worker.url,))  # As in the docs, nothing waits for the worker first.
        command = [sys.executable, EXAMPLES / "grpo.py", "--url", router.url, "--group-size", "2"]
        command += ["--checkpoint", tmp_path / "grpo.pt", "--steps"]
        outputs = [await asyncio.to_thread(subprocess.check_output, [*command, steps], text=True) for steps in "13"]
    (tmp_path / "grpo.pt").unlink()
    steps = [[json.loads(line) for line in output.splitlines()] for output in outputs]
    assert [[step["step"] for step in run] for run in steps] == [[1], [2, 3]]
    assert steps[0][0]["ratio_gap"] < 1e-3, "the tree batch gives the worker's own logprobs"
    rows = await rig.http(router.url).rows()
    assert {"default", "1"} <= {span["version"] for row in rows for span in row["weight_versions"]}


@pytest.mark.timeout(900)
async def test_distillation_brings_the_student_nearer_on_prompts_that_it_never_saw(rig, tmp_path):
    """The teacher is the same model, only surer of itself."""
    surer = policy.changed_weights(tmp_path / "teacher", "model.norm.weight", 2)
    with launch.slime_router("worker") as student, launch.slime_router("worker", "--model", surer) as teacher:
        router = await rig.router(worker_urls=(student.url, f"teacher={teacher.url}"))
        command = [sys.executable, EXAMPLES / "distil.py", "--url", router.url, "--steps", "4"]
        printed = await asyncio.to_thread(subprocess.check_output, command, text=True)
    print(printed)
    before, *_, after = map(json.loads, printed.splitlines())
    assert after["held_out_kl"] < 0.8 * before["held_out_kl"]
