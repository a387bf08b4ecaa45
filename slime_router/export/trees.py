"""`layout=tree`: rows that leave out what an earlier row has.

Such a row has `shared`, which names that row and says how many first entries of each list to take from it. Its
`loss_mask` and `rollout_logp` begin at position `mask_start`, before which nothing trains:

    {"id": "a", "tokens": [1, 2, 3, 4], "mask_start": 2, "loss_mask": [1, 1], "shared": null, ...}
    {"id": "b", "tokens": [5], "mask_start": 3, "loss_mask": [1], "shared": {"row": "a", "tokens": 3, ...}, ...}
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from radix.trie import Trie
from radix.turn import ID_BYTES
from slime_router.errors import RouterError

Row = dict[str, Any]
LISTS = ("turns", "weight_versions")


class _Sent(NamedTuple):
    id: str
    lists: Callable[[], Row]  # Made again when needed, since keeping every row's would take quadratic memory.


class TreeWriter:
    """For the rows of one page or one group."""

    def __init__(self) -> None:
        self._trie = Trie()

    def __enter__(self) -> "TreeWriter":
        return self

    def __exit__(self, *error: object) -> None:
        self._trie.clear()

    def shorten(self, row: Row, lists: Callable[[], Row]) -> None:
        """`row` has its columns as arrays."""
        key = row["tokens"].tobytes()
        path, reach = self._trie.walk(key)
        row["shared"] = None
        if reach >= ID_BYTES:
            node = path[-1]
            while node.prompts is None:
                node = node.children[-1]
            earlier = node.prompts.lists()
            counts = {name: _common(earlier[name], row[name]) for name in LISTS} | {"tokens": reach // ID_BYTES}
            row |= {name: row[name][count:] for name, count in counts.items()}
            row["shared"] = {"row": node.prompts.id, **counts}
        self._trie.insert(self._trie.root, key).prompts = _Sent(row["id"], lists)
        trained = np.flatnonzero(row["loss_mask"])
        start = row["mask_start"] = int(trained[0]) if len(trained) else len(row["loss_mask"])
        row |= {name: row[name][start:] for name in ("loss_mask", "rollout_logp")}


def _common(first: list[Any], second: list[Any]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def whole_rows(rows: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Flat rows stay as they are. The others become flat, with their three columns as arrays."""
    earlier: dict[str, Mapping[str, Any]] = {}
    for row in rows:
        if "mask_start" not in row:
            yield row
            continue
        whole = {name: _whole_list(row, name, earlier) for name in LISTS}
        whole["tokens"] = np.asarray(_whole_list(row, "tokens", earlier), np.int64)
        for name, kind in (("loss_mask", np.int64), ("rollout_logp", np.float64)):
            whole[name] = np.concatenate((np.zeros(row["mask_start"]), row[name])).astype(kind)
        earlier[row["id"]] = {name: row[name] for name in ("shared", *LISTS)} | {"tokens": np.asarray(row["tokens"])}
        yield {name: value for name, value in row.items() if name not in ("shared", "mask_start")} | whole


def _whole_list(row: Mapping[str, Any], name: str, earlier: Mapping[str, Mapping[str, Any]]) -> Any:
    pieces = [row[name]]
    wanted = row["shared"][name] if row["shared"] else 0
    while wanted:
        if row["shared"]["row"] not in earlier:
            advice = "keep the rows of a page or a group together, and in their order"
            raise RouterError(f"a tree row continues row {row['shared']['row']}, which is not before it: {advice}")
        row = earlier[row["shared"]["row"]]
        skipped = min(row["shared"][name] if row["shared"] else 0, wanted)
        pieces.append(row[name][: wanted - skipped])
        wanted = skipped
    if name == "tokens":
        return np.concatenate(pieces[::-1])
    return [entry for piece in reversed(pieces) for entry in piece]
