"""From a path of turns to the tokens, masks and logprobs that a trainer reads."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from radix import experts
from radix.turn import ID_BYTES, Path, Span, Turn


class Tokens(NamedTuple):
    """Arrays, since a Python object for each token of a long trajectory would stall an event loop."""

    ids: NDArray[np.uint32]
    logprobs: NDArray[np.float64]  # NaN where a token does not train.

    def mask(self, start: int, end: int) -> None:
        self.logprobs[start:end] = np.nan

    @property
    def trains(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.logprobs)

    def columns(self) -> dict[str, NDArray[Any]]:
        trains = self.trains
        logprobs = np.where(trains, self.logprobs, 0.0)
        return {"tokens": self.ids, "loss_mask": trains.view(np.uint8), "rollout_logp": logprobs}

    def lists(self) -> tuple[list[int], list[int], list[float]]:
        ids, mask, logprobs = (column.tolist() for column in self.columns().values())
        return ids, mask, logprobs


def flatten(path: Path, trained_elsewhere: Mapping[int, int] | None = None, rest: bytes = b"") -> Tokens:
    """A path's tokens, and then the packed ids `rest` as context.

    `trained_elsewhere` says, by turn id, how many of a turn's first sampled tokens another row trains.
    """
    packed = [part for turn, kept in path for part in (turn.context, turn.sampled[: kept * ID_BYTES])]
    ids = np.frombuffer(b"".join((*packed, rest)), "<u4")
    tokens = Tokens(ids, np.full(len(ids), np.nan))
    for turn, kept in path:
        first = (trained_elsewhere or {}).get(turn.id, 0)
        tokens.logprobs[turn.start + first : turn.start + kept] = turn.sampled_logprobs()[first:kept]
    return tokens


def unexpanded_ids(path: Path) -> bytes:
    """A path's ids with each media placeholder written once, since the worker expands it on every request."""
    return b"".join((turn.unexpanded or turn.context) + turn.sampled[: kept * ID_BYTES] for turn, kept in path)


def as_root(turn: Turn, ancestors: Path) -> Turn:
    """The same turn for another tree, with all that its ancestors held as its own context."""
    path = [*ancestors, (turn, 0)]
    context, unexpanded = flatten(path).ids.tobytes(), unexpanded_ids(path)
    return replace(
        turn,
        parent=0,
        kept=0,
        link="whole",
        fork="",
        own_context=context,
        own_unexpanded=b"" if unexpanded == context else unexpanded,
        experts_start=0,
        **(experts.packed(np.concatenate(experts.rows_between(path, 0, turn.end - 1))) if turn.experts else {}),
    )


def spans_of(path: Path) -> Iterator[Span]:
    """The version spans of a path, over positions in its tokens."""
    for turn, kept in path:
        for span in turn.spans:
            end = min(span.end, kept)
            if span.start < end:
                yield replace(span, start=turn.start + span.start, end=turn.start + end)
