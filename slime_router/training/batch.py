"""The batches that `collate` and `micro_batches` give."""

from collections import UserDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from slime_router.training.masks import FLEX, Attention, numpy_mask


class FlatBatch(dict[str, Any]):
    def to(self, device: Any) -> "FlatBatch":
        return FlatBatch({name: tensor.to(device) for name, tensor in self.items()})


class TreeBatch(UserDict[str, Any]):
    """A tree, or padded lines where those suit the model better. A tree's mask is made when it is first read."""

    def __init__(self, tensors: Mapping[str, Any], attention: Attention, max_tokens: int | None = None) -> None:
        super().__init__(tensors)
        self._attention = attention
        self._max_tokens = max_tokens
        if self.is_tree:
            self.data["attention_mask"] = None

    @property
    def is_tree(self) -> bool:
        return "subtree_ends" in self.data

    def to(self, device: Any) -> "TreeBatch":
        names = [name for name in self.data if name != "attention_mask" or not self.is_tree]
        return TreeBatch({name: self.data[name].to(device) for name in names}, self._attention, self._max_tokens)

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The inputs for a model of transformers. `sources` indexes its logits, their first two dimensions as one."""
        if not self.is_tree:  # No token sees the padding after it, and a mask would only make attention slower.
            return {"input_ids": self["input_ids"]}
        inputs = {name: self[name] for name in ("input_ids", "position_ids")}
        if self._is_for_flex:
            from slime_router.training.torch_mask import padded_to

            inputs = {name: padded_to(self._flex_size(), values) for name, values in inputs.items()}
        return {name: values[None] for name, values in inputs.items()} | {"attention_mask": self["attention_mask"]}

    def logits(self, model: Any) -> Any:
        """Run a model of transformers, and give the logits that predict each trained token. It computes no others."""
        inputs = self.model_inputs
        width = inputs["input_ids"].shape[1]
        lines, places = self["sources"] // width, self["sources"] % width
        kept, among_kept = places.unique(return_inverse=True)
        logits = model(**inputs, logits_to_keep=kept, use_cache=False).logits
        return logits[lines, places if logits.shape[1] == width else among_kept]  # A few models always keep all.

    def logprobs(self, model: Any) -> Any:
        """The model's logprob of each trained token, at the temperature that `rollout_logp` has."""
        logits = self.logits(model).float() / self["temperature"][:, None]
        return logits.gather(1, self["labels"][:, None])[:, 0] - logits.logsumexp(dim=1)

    def __getitem__(self, name: str) -> Any:
        if name == "attention_mask" and self.data[name] is None:
            self.data[name] = self._masks()
        return self.data[name]

    @property
    def _is_for_flex(self) -> bool:
        return self._attention.kernel == FLEX and not isinstance(self["input_ids"], np.ndarray)

    def _flex_size(self) -> int:
        from slime_router.training.torch_mask import rounded_size

        size = rounded_size(len(self["input_ids"]))
        return min(size, self._max_tokens or size)

    def _masks(self) -> Any:
        ends, positions = self["subtree_ends"], self["position_ids"]
        longest = int(positions.max()) + 1 if len(positions) else 0
        if isinstance(ends, np.ndarray):
            return self._attention.masks(longest, partial(numpy_mask, ends, positions))
        from slime_router.training.torch_mask import block_mask, dense_mask

        if self._is_for_flex:
            return self._attention.masks(longest, partial(block_mask, self._flex_size(), ends, positions))
        return self._attention.masks(longest, partial(dense_mask, self._attention.dtype, ends, positions))
