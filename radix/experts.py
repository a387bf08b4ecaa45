"""Routed experts along a path: a row for each position but the last. A turn holds those that its parent lacked."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from radix.turn import Path, Turn

WIRE = np.dtype("<i4")  # As SGLang sends them.
KINDS = ("u1", "i1", "<u2", "<i2", "<i4")


def packed(values: NDArray[Any]) -> dict[str, Any]:
    """The fields of a turn that hold these experts, in the smallest type that can."""
    least, most = values.min(initial=0), values.max(initial=0)
    kind = next(kind for kind in KINDS if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max)
    return {"experts": values.astype(kind).tobytes(), "experts_kind": kind}


def known_rows(turn: Turn, kept: int) -> int:
    """How many positions have recorded rows, on a path that keeps `kept` of this turn's tokens."""
    if not turn.experts:
        return 0
    return min(turn.start + kept, turn.end - 1)


def own_rows(turn: Turn) -> NDArray[Any]:
    return np.frombuffer(turn.experts, turn.experts_kind).reshape(turn.end - 1 - turn.experts_start, -1)


def rows_between(path: Path, start: int, end: int) -> list[NDArray[Any]]:
    """The rows of positions `start:end`, in pieces."""
    pieces = []
    for turn, _ in reversed(path):
        if end <= start:
            break
        if turn.experts_start < end:
            first = max(start, turn.experts_start)
            pieces.append(own_rows(turn)[first - turn.experts_start : end - turn.experts_start])
            end = first
    return pieces[::-1]
