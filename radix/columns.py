"""Fields that have a list of numbers for each sampled token, such as the tokens that top-p left to choose from."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radix.turn import PackedColumn, Path, pack_ids


def pack_column(lists: Sequence[Sequence[float]], kind: str) -> PackedColumn:
    """`kind` is a numpy type. A float beyond its range becomes its largest or its lowest."""
    values = np.array(list(chain.from_iterable(lists)), np.float64)
    if np.dtype(kind).kind == "f":
        values = values.clip(np.finfo(kind).min, np.finfo(kind).max)
    return PackedColumn(kind, values.astype(kind).tobytes(), pack_ids([0, *accumulate(map(len, lists))]))


class Lists(NamedTuple):
    """The list at position `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: NDArray[Any]
    offsets: NDArray[np.int64]

    def nested(self) -> list[list[Any]]:
        values, empty = self.values.tolist(), list[Any]()
        return [values[start:end] if start < end else empty for start, end in pairwise(self.offsets.tolist())]


def along(path: Path, name: str, trains: NDArray[np.bool_]) -> Lists | None:
    """A column over a path's tokens. One that does not train has an empty list. None if one that does has no entry."""
    sizes = np.zeros(len(trains), np.int64)
    parts = []
    for turn, kept in path:
        wanted = trains[turn.start : turn.start + kept]
        if not wanted.any():
            continue
        if not turn.columns or name not in turn.columns:
            return None
        column = turn.columns[name]
        offsets = np.frombuffer(column.offsets, "<u4")[: kept + 1].astype(np.int64)
        values = np.frombuffer(column.values, column.kind)[: offsets[-1]]
        parts.append(values[np.repeat(wanted, np.diff(offsets))])
        sizes[turn.start : turn.start + kept] = np.diff(offsets) * wanted
    return Lists(np.concatenate(parts or [np.empty(0, np.uint32)]), np.concatenate(([0], np.cumsum(sizes))))
