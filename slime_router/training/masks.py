"""Which nodes of a tree see which, and whether a model is better given a tree or padded lines."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from slime_router.core.layers import FULL, SLIDING, Layers, layers_of
from slime_router.training.packing import SortedRow, count_nodes
from slime_router.training.padding import Rows

FLEX = "flex_attention"
TAKE_A_MASK = ("eager", "sdpa", FLEX)  # FlashAttention does not.
# For each unit of a model's hidden size, how many pairs of tokens cost as much as one token does outside attention.
# They are fitted to a training step of Qwen3-1.7B on an H200. Only the time depends on them, and no result.
MASKED_PAIRS, CAUSAL_PAIRS = 2, 18


class Attention(NamedTuple):
    """What a batch needs to know of its model."""

    layers: Layers
    kernel: str = "sdpa"
    hidden_size: int | None = None
    dtype: Any = None

    @classmethod
    def of(cls, config: Any, rows: Rows) -> Self:
        if config is None:
            return cls(msgspec.convert(next(filter(None, (row.get("model_layers") for row in rows)), {}), Layers))
        values = config if isinstance(config, Mapping) else config.to_dict()
        kernel = getattr(config, "_attn_implementation", None) or values.get("attn_implementation") or "sdpa"
        hidden_size = (values.get("text_config") or values).get("hidden_size")
        return cls(layers_of(values), kernel, hidden_size, getattr(config, "dtype", None))

    def window_within(self, longest: int) -> int | None:
        """The sliding window, if a row of that length is longer."""
        window = self.layers.window
        return window if window is not None and longest > window else None

    def can_mask(self, longest: int) -> bool:
        """Whether tokens meet only through attention that takes a mask, and we know how far each layer sees."""
        known = {FULL, SLIDING} if self.window_within(longest) else {FULL, SLIDING, "unknown_window"}
        return self.kernel in TAKE_A_MASK and known.issuperset(self.layers.types)

    def takes_tree(self, branches: Sequence[SortedRow]) -> bool:
        """Whether a tree is exact, and no slower than padded lines. A dense mask pays for every pair of nodes."""
        longest = max((len(branch.tokens) for branch in branches), default=0)
        if not self.can_mask(longest):
            return False
        if self.kernel == FLEX or not self.hidden_size:
            return True
        nodes = count_nodes(branches)
        as_tree = nodes + nodes**2 / (MASKED_PAIRS * self.hidden_size)
        return as_tree <= len(branches) * (longest + longest**2 / (CAUSAL_PAIRS * self.hidden_size))

    def masks(self, longest: int, mask_for: Callable[[int | None], Any]) -> Any:
        """`mask_for` takes a window. A model with two types of layer gets a dict, with a mask for each."""
        window = self.window_within(longest)
        if window is not None and FULL in self.layers.types:
            return {FULL: mask_for(None), SLIDING: mask_for(window)}
        return mask_for(window)


def sees(subtree_ends: Any, positions: Any, window: int | None, query: Any, key: Any) -> Any:
    """A node sees itself and its ancestors. These are arrays of numpy or of torch."""
    is_ancestor = (key <= query) & (query < subtree_ends[key])
    return is_ancestor if window is None else is_ancestor & (positions[key] > positions[query] - window)


def numpy_mask(subtree_ends: Any, positions: Any, window: int | None) -> Any:
    """0 or minus infinity, to be added to the scores."""
    nodes = np.arange(len(subtree_ends))
    seen = sees(subtree_ends, positions, window, nodes[:, None], nodes[None, :])
    return np.where(seen, np.float32(0), np.float32(-np.inf))[None, None]
