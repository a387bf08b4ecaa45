"""`layout=tree`: rows that leave out what an earlier row has.

Such a row has `shared`, which names that row and says how many first entries of each list to take from it. Its
`loss_mask` and `rollout_logp` begin at position `mask_start`, before which nothing trains:

    {"id": "a", "tokens": [1, 2, 3, 4], "mask_start": 2, "loss_mask": [1, 1], "shared": null, ...}
    {"id": "b", "tokens": [5], "mask_start": 3, "loss_mask": [1], "shared": {"row": "a", "tokens": 3, ...}, ...}
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from radix.trie import Trie
from radix.turn import ID_BYTES
from slime_router.core.rows import TREE_LISTS
from slime_router.core.sampling import Json


class _EarlierRow(NamedTuple):
    id: str
    lists: Callable[[], Json]  # Made again when needed, since keeping every row's would take quadratic memory.


class TreeWriter:
    """Shortens the rows of one page or one group."""

    def __init__(self) -> None:
        self._trie = Trie()

    def __enter__(self) -> "TreeWriter":
        return self

    def __exit__(self, *error: object) -> None:
        self._trie.clear()

    def shorten(self, row: Json, lists: Callable[[], Json]) -> None:
        """`row` has its columns as arrays."""
        key = row["tokens"].tobytes()
        path, reach = self._trie.walk(key)
        row["shared"] = None
        if reach >= ID_BYTES:
            node = path[-1]
            while node.prompts is None:
                node = node.children[-1]
            earlier = node.prompts.lists()
            counts = {name: _common(earlier[name], row[name]) for name in TREE_LISTS} | {"tokens": reach // ID_BYTES}
            row |= {name: row[name][count:] for name, count in counts.items()}
            row["shared"] = {"row": node.prompts.id, **counts}
        self._trie.insert(self._trie.root, key).prompts = _EarlierRow(row["id"], lists)
        trained = np.flatnonzero(row["loss_mask"])
        start = row["mask_start"] = int(trained[0]) if len(trained) else len(row["loss_mask"])
        row |= {name: row[name][start:] for name in ("loss_mask", "rollout_logp")}


def _common(first: list[Any], second: list[Any]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
