"""The attention masks of a tree batch, as transformers takes them: 0 or minus infinity, to be added to the scores."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slime_router.core.layers import FULL, SLIDING, Layers

Indexes = NDArray[np.int64]


def _passes_window(layers: Layers, positions: Indexes) -> bool:
    return layers.window is not None and positions.max(initial=0) >= layers.window


def can_mask(layers: Layers, positions: Indexes) -> bool:
    """Whether tokens meet only through attention, and we know how far each layer sees."""
    known = {FULL, SLIDING} if _passes_window(layers, positions) else {FULL, SLIDING, "unknown_window"}
    return known.issuperset(layers.types)


def tree_mask(layers: Layers, subtree_ends: Indexes, positions: Indexes, convert: Callable[[NDArray[Any]], Any]) -> Any:
    """A node sees itself and its ancestors. A model with two types of layer gets a dict, with a mask for each."""

    def additive(sees: NDArray[np.bool_]) -> Any:
        return convert(np.where(sees, np.float32(0), np.float32(-np.inf))[None, None])

    nodes = np.arange(len(subtree_ends))
    ancestors = (nodes[None, :] <= nodes[:, None]) & (nodes[:, None] < subtree_ends[None, :])
    if layers.window is None or not _passes_window(layers, positions):
        return additive(ancestors)
    sliding = additive(ancestors & (positions[None, :] > positions[:, None] - layers.window))
    return {FULL: additive(ancestors), SLIDING: sliding} if FULL in layers.types else sliding
