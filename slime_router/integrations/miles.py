"""Hooks for miles. Only its generate function is called otherwise than slime's."""

from importlib import import_module
from typing import Any

from slime_router.integrations.episodes import TrainerCall, play
from slime_router.integrations.slime import group_baseline, report, report_evaluation

__all__ = ["generate", "group_baseline", "report", "report_evaluation"]


async def generate(input: Any) -> Any:
    """Run `agent(base_url, key, sample)` in a session of its own. It may return the reward."""
    state = input.state  # A suspended episode must not hold on to the input, which holds the sample.
    samples = await play(TrainerCall(input.args, input.sampling_params, input.evaluation, lambda: state), input.sample)
    return import_module("miles.rollout.base_types").GenerateFnOutput(samples=samples)
