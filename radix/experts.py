"""Routed experts along a path: a row of bytes for each position but the last. A turn holds those its parent lacked."""

from radix.turn import Path, Turn


def known_rows(turn: Turn, kept: int) -> int:
    """How many positions have recorded rows, on a path that keeps `kept` of this turn's tokens."""
    if not turn.experts:
        return 0
    return min(turn.start + kept, turn.end - 1)


def row_bytes(turn: Turn) -> int:
    return len(turn.experts) // (turn.end - 1 - turn.experts_start)


def rows_between(path: Path, start: int, end: int) -> list[memoryview]:
    """The rows of positions `start:end`, in pieces."""
    pieces = []
    for turn, _ in reversed(path):
        if end <= start:
            break
        if turn.experts_start < end:
            size = row_bytes(turn)
            first = max(start, turn.experts_start)
            own = memoryview(turn.experts)
            pieces.append(own[(first - turn.experts_start) * size : (end - turn.experts_start) * size])
            end = first
    return pieces[::-1]
