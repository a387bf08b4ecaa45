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
        experts=b"".join(experts.rows_between(path, 0, turn.end - 1)) if turn.experts else b"",
        experts_start=0,
    )


def spans_of(path: Path) -> Iterator[Span]:
    """The version spans of a path, over positions in its tokens."""
    for turn, kept in path:
        for span in turn.spans:
            end = min(span.end, kept)
            if span.start < end:
                yield replace(span, start=turn.start + span.start, end=turn.start + end)


class TopPSets(NamedTuple):
    """The tokens that top-p left to choose from at position `i` are `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]


def top_p_sets(path: Path, tokens: Tokens) -> TopPSets | None:
    """A position that does not train has an empty set. None if a worker did not report one that does."""
    trains = tokens.trains
    sizes = np.zeros(len(tokens.ids), np.int64)
    parts = [np.empty(0, np.uint32)]
    for turn, kept in path:
        wanted = trains[turn.start : turn.start + kept]
        if not wanted.any():
            continue
        if not turn.top_p_offsets:
            return None
        offsets = np.frombuffer(turn.top_p_offsets, "<u4")[: kept + 1].astype(np.int64)
        ids = np.frombuffer(turn.top_p_ids, "<u4")[: offsets[-1]]
        parts.append(ids[np.repeat(wanted, np.diff(offsets))])
        sizes[turn.start : turn.start + kept] = np.diff(offsets) * wanted
    return TopPSets(np.concatenate(parts), np.concatenate(([0], np.cumsum(sizes))))


def top_tokens(path: Path, tokens: Tokens) -> tuple[list[list[int]], list[list[float]]] | None:
    """The likeliest ids and their logprobs, at each position that trains. None if a worker did not report some."""
    trains = tokens.trains
    ids: list[list[int]] = [[]] * len(tokens.ids)
    logprobs: list[list[float]] = [[]] * len(tokens.ids)
    for turn, kept in path:
        wanted = np.flatnonzero(trains[turn.start : turn.start + kept])
        if not len(wanted):
            continue
        if not turn.top_ids:
            return None
        own_ids = np.frombuffer(turn.top_ids, "<u4").reshape(turn.length, -1)
        own_logprobs = np.frombuffer(turn.top_logprobs, "<f4").reshape(turn.length, -1)
        counts = (~np.isnan(own_logprobs)).sum(axis=1)
        for index in wanted.tolist():
            ids[turn.start + index] = own_ids[index, : counts[index]].tolist()
            logprobs[turn.start + index] = own_logprobs[index, : counts[index]].tolist()
    return ids, logprobs
