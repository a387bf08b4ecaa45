"""Advantages within one group, as the trainers compute them. The router, the plug-in and the viewer all use this."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

Baseline = Literal["mean", "leave_one_out"]

EPSILON = 1e-6  # As in slime and verl.
# Rewards this close differ only by rounding, even if some have been through float32.
SAME_RELATIVE, SAME_ABSOLUTE = 2e-7, 1e-9


def are_all_equal(rewards: Sequence[float]) -> bool:
    return math.isclose(min(rewards), max(rewards), rel_tol=SAME_RELATIVE, abs_tol=SAME_ABSOLUTE)


def advantages(
    rewards: Sequence[Sequence[float]], *, normalize: bool = True, baseline: Baseline = "mean"
) -> list[list[float]]:
    """`rewards` has a list for each rollout, with the reward of each of its rows. A rollout counts once.

    With `normalize`, advantages are divided by the sample standard deviation plus `EPSILON`.

        advantages([[1, 1], [0]], normalize=False) == [[0.5, 0.5], [-0.5]]
    """
    if not rewards or are_all_equal([reward for rows in rewards for reward in rows]):
        return [[0.0] * len(rows) for rows in rewards]
    means = [fmean(rows) for rows in rewards]
    mean, others = fmean(means), len(means) - 1
    scale = 1.0
    if normalize:
        # Over rows, and not over `means`: rollouts with equal means can still have rows that differ.
        squares = sum(fmean((reward - mean) ** 2 for reward in rows) for rows in rewards)
        scale = math.sqrt(squares / max(others, 1)) + EPSILON
    baselines = [mean] * len(means)
    if baseline == "leave_one_out" and others:
        baselines = [mean - (own - mean) / others for own in means]
    return [[(reward - base) / scale for reward in rows] for rows, base in zip(rewards, baselines, strict=True)]
