"""A teacher's scores, as the fields of a row."""

from typing import Any

import numpy as np

from radix.trajectory import Tokens
from radix.turn import Path
from slime_router.rollouts.model import Rollout, TurnScores

FLOAT_BYTES = 4


def mask_unscored(rollout: Rollout, path: Path, tokens: Tokens) -> None:
    """A turn that the teacher refused cannot train."""
    for turn, kept in path:
        if turn.id in rollout.scores or (rollout.finished and not rollout.awaits_teacher):
            scored = len(rollout.scores.get(turn.id, TurnScores()).logprobs) // FLOAT_BYTES
            tokens.mask(turn.start + scored, turn.start + kept)


def teacher_fields(rollout: Rollout, path: Path, tokens: Tokens) -> dict[str, Any]:
    """Aligned with the tokens. Where one does not train, its logprob is 0 and its lists are empty.

    All are empty while a token that trains is not scored yet.
    """
    trains, width = tokens.trains, rollout.setup.teacher_top_k
    names = ("teacher_logp", "teacher_top_ids", "teacher_top_logp")[: 3 if width else 1]
    logprobs = np.zeros(len(trains))
    top_ids: list[list[int]] = [[]] * len(trains)
    top_logprobs: list[list[float]] = [[]] * len(trains)
    for turn, kept in path:
        wanted = np.flatnonzero(trains[turn.start : turn.start + kept])
        if not len(wanted):
            continue
        if turn.id not in rollout.scores:
            return {name: [] for name in names}
        scores = rollout.scores[turn.id]
        logprobs[turn.start + wanted] = np.frombuffer(scores.logprobs, "<f4")[wanted]
        if width:
            ids = np.frombuffer(scores.top_ids, "<u4").reshape(-1, width)[wanted].tolist()
            values = np.frombuffer(scores.top_logprobs, "<f4").reshape(-1, width)[wanted].tolist()
            for at, own_ids, own_values in zip((turn.start + wanted).tolist(), ids, values, strict=True):
                top_ids[at], top_logprobs[at] = own_ids, own_values
    return dict(zip(names, (logprobs, top_ids, top_logprobs), strict=False))
