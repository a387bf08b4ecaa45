"""The rollouts of one simulated training step."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from .gpu import KV_TOKENS

GROUP = 8
LONGEST_REPLY = 32_000  # Every request has this as its budget, so no proxy learns a reply's length from it.
FIRST_ID, LAST_ID = 1000, 40_000


class Figure(NamedTuple):
    """Log-normal, with `spread` as the deviation of its logarithm."""

    mean: float
    spread: float = 0
    most: float = math.inf

    @classmethod
    def fitted(cls, mean: float, median: float, most: float = math.inf) -> "Figure":
        return cls(mean, math.sqrt(2 * math.log(mean / median)), most)

    def draw(self, chance: random.Random) -> float:
        if not self.spread:
            return self.mean
        return min(self.mean * chance.lognormvariate(-(self.spread**2) / 2, self.spread), self.most)


class Shape(NamedTuple):
    """Tokens and seconds, before scaling."""

    rollouts: int = 256
    system: int = 0  # All groups share it.
    task: int = 4000
    turns: Figure = Figure(30, 0.3)
    sampled: Figure = Figure(300, 0.6)
    group_factor: Figure = Figure(1)  # All replies of one group are longer by this.
    task_factor: Figure = Figure(1)  # All rollouts of one task have more turns by this.
    is_second_pass: bool = False  # The router has seen other rollouts of the same tasks.
    tool_seconds: Figure = Figure(2, 0.6)
    tool_output: Figure = Figure(800, 0.6)
    longest_context: int = 128_000
    kv_tokens: int = KV_TOKENS


SHAPES = {
    "crowded": Shape(),
    "roomy": Shape(kv_tokens=10 * KV_TOKENS),
    "slow tools": Shape(tool_seconds=Figure(15, 0.6)),
    "heavy-tailed": Shape(
        turns=Figure(30, 0.55), sampled=Figure(300, 1.1), tool_seconds=Figure(2, 1.1), tool_output=Figure(800, 1.1)
    ),
    "second pass": Shape(turns=Figure(30, 0.2), task_factor=Figure(1, 0.5), is_second_pass=True),
    "single turns": Shape(rollouts=1024, turns=Figure(1), sampled=Figure(4000, 0.6)),
    "long replies": Shape(task=1000, turns=Figure(1), sampled=Figure(8000, 0.2), group_factor=Figure(1, 0.9)),
    # The means and medians of 710 of the Claude Code runs in github.com/callanjfox/kv-cache-tester (Apache-2.0). Each
    # counts up to its first compaction, without sub-agents. Gaps are cut at their median, since people pause in them.
    "coding trace": Shape(
        rollouts=64,
        system=14_300,
        task=10_100,
        turns=Figure.fitted(45, 34),
        sampled=Figure.fitted(439, 216),
        tool_seconds=Figure.fitted(134, 10, most=10),
        tool_output=Figure.fitted(1413, 274),
        longest_context=200_000,
    ),
}

# A crowded step for an 8B model on one GPU.
MEASURED = Shape(
    rollouts=96,
    task=2000,
    turns=Figure(12, 0.3),
    sampled=Figure(80, 0.6),
    tool_seconds=Figure(0.5, 0.6),
    tool_output=Figure(500, 0.6),
    kv_tokens=180_000,
)


class Turn(NamedTuple):
    context: list[int]
    reply: list[int]
    tool_seconds: float


def turns_of(shape: Shape, number: int, scale: float) -> Iterator[Turn]:
    """Those of one rollout, with `scale` times fewer tokens. Numbers past the last begin the same tasks again."""

    def tokens(chance: random.Random, count: float) -> list[int]:
        return chance.choices(range(FIRST_ID, LAST_ID), k=math.ceil(count / scale))

    of_group, own = random.Random(-1 - number % shape.rollouts // GROUP), random.Random(number)
    context = tokens(random.Random("system"), shape.system) + tokens(of_group, shape.task)
    factor, length = shape.group_factor.draw(of_group), 0
    for _ in range(math.ceil(shape.task_factor.draw(of_group) * shape.turns.draw(own))):
        reply = tokens(own, min(factor * shape.sampled.draw(own), LONGEST_REPLY))
        length += len(context) + len(reply)
        if length * scale > shape.longest_context:
            return
        yield Turn(context, reply, shape.tool_seconds.draw(own))
        context = tokens(own, shape.tool_output.draw(own))
