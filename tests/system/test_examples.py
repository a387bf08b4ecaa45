import asyncio
import enum
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from examples import slime_generate
from slime_router import launch
from tests.harness import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


async def test_grpo_takes_two_on_policy_steps(rig):
    with launch.slime_router("worker") as worker:
        router = await rig.router(worker_urls=(worker.url,))  # As in the docs, nothing waits for the worker first.
        command = [sys.executable, EXAMPLES / "grpo.py", "--url", router.url, "--steps", "2", "--group-size", "4"]
        output = await asyncio.to_thread(subprocess.check_output, command, text=True)
    steps = [json.loads(line) for line in output.splitlines()]
    # The second is on-policy only if the worker really has the new weights.
    assert [(step["step"], step["ratio_gap"] < 1e-3) for step in steps] == [(1, True), (2, True)]
    rows = await rig.http(router.url).rows()
    assert [row["weight_versions"][0]["version"] for row in rows] == ["default"] * 16 + ["1"] * 16


@pytest.mark.parametrize("params", [{}, {"no_stop_trim": True, "skip_special_tokens": False}])
async def test_the_slime_function_fills_a_sample(rig, router, worker, params):
    status = enum.Enum("Status", {name.upper(): name for name in ("pending", "completed", "truncated", "aborted")})
    sampled = [*worker.say(" di", "agrams"), worker.eos, *worker.say("ANSWER"), worker.eos]
    args = SimpleNamespace(sglang_router_ip="127.0.0.1", sglang_router_port=router.served.port)
    sample = await slime_generate.generate(args, SimpleNamespace(prompt="Draw", status=status.PENDING), params)
    response = sample.tokens[-sample.response_length :]
    assert [token for token, bit in zip(response, sample.loss_mask, strict=True) if bit] == sampled
    assert (sample.status, len(sample.rollout_log_probs)) == (status.COMPLETED, sample.response_length)
    assert await router.rows() == []
