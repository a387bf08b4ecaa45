"""Which of a rollout's turns train.

This is decided when a rollout is read, because its later calls and its reward have a say.
"""

from collections import Counter

from radix.turn import Turn
from slime_router.rollouts.model import Rollout

EVERY_MODEL = "*"
POLICY = "policy"  # A name that always means the policy.
CONSTRAINTS = ("grammar", "greedy")  # Among a turn's flags.


def side_calls(rollout: Rollout) -> set[int]:
    """The turns of a session that named another model than the one which trains, as a call for a title does."""
    turns, wanted = rollout.turns.values(), rollout.setup.train_model
    if wanted == EVERY_MODEL or not rollout.session:
        return set()
    if wanted is None:
        if not all(turn.names_another_model for turn in turns):
            return {turn.id for turn in turns if turn.names_another_model}
        sampled: Counter[str] = Counter()
        for turn in turns:
            sampled[turn.model] += turn.length
        wanted = max(sampled, key=sampled.__getitem__, default=None)
    return {turn.id for turn in turns if turn.model != wanted}


def masked_turns(rollout: Rollout) -> set[int]:
    return side_calls(rollout) | {turn.id for turn in rollout.turns.values() if constraint_on(turn, rollout)}


def constraint_on(turn: Turn, rollout: Rollout) -> str | None:
    """What keeps a turn from training, since no trainer could compute its logprobs again."""
    if rollout.setup.train_constrained or not rollout.labels.train:
        return None
    return next((flag for flag in turn.flags if flag in CONSTRAINTS), None)
