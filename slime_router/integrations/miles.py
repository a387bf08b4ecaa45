"""Hooks for miles. The last three are slime's own."""

import asyncio
from importlib import import_module
from typing import Any

from slime_router.integrations.branches import TrainerCall
from slime_router.integrations.episodes import play
from slime_router.integrations.from_runner import take_step
from slime_router.integrations.slime import group_baseline, report, report_evaluation

__all__ = ["generate", "generate_rollout", "group_baseline", "report", "report_evaluation"]


async def generate(input: Any) -> Any:
    """Play one episode of the agent that the settings name."""
    state = input.state  # A suspended episode must not hold on to the input, which holds the sample.
    samples = await play(TrainerCall(input.args, input.sampling_params, input.evaluation, lambda: state), input.sample)
    return import_module("miles.rollout.base_types").GenerateFnOutput(samples=samples)


def generate_rollout(args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> Any:
    """Take a step's groups from a running `slime-router run`."""
    return asyncio.run(take_step("miles", args, rollout_id, data_source))
