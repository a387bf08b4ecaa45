"""From rows to batches: padded, or packed as trees in which each distinct prefix is computed once."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.training.batch import FlatBatch, TreeBatch
from slime_router.training.cutting import cut
from slime_router.training.masks import Attention
from slime_router.training.packing import depth_first, packed
from slime_router.training.padding import TEACHERS, Arrays, Rows, as_lines, padded
from slime_router.training.whole_rows import require_trainable, whole_rows

Tensors = Literal["torch", "numpy"]


def collate(
    rows: Rows,
    pad_token_id: int = 0,
    *,
    tensors: Tensors = "torch",
    layout: Literal["flat", "tree"] = "flat",
    config: Any = None,
) -> Any:
    """A dict of tensors, from rows of either layout. It has `rewards` (NaN for none), and any `advantages`, by row.

    `flat` gives right-padded `input_ids`, `attention_mask`, `loss_mask` and `rollout_logp`. Position `i` of the last
    two is about token `i`, which the logits at `i - 1` predict.

    `tree` gives a `TreeBatch`. For each trained token it has `sources`, `labels`, `rollout_logp` and `rows`. For each
    node, in depth-first order, it has `input_ids`, `position_ids`, `parents` and `subtree_ends`, and it has an
    `attention_mask` over the nodes. `config` is the model's. Where a tree would be wrong or slower for that model,
    there are no nodes: `input_ids` has a padded line for each row.

    `temperature` is laid out as `rollout_logp` is, and says what to divide the logits by. So are a teacher's fields,
    its top-k with one more dimension. A row without a teacher has NaN.
    """
    if layout not in ("flat", "tree"):
        raise RouterError(f"layout must be flat or tree, not {layout!r}")
    rows = _trainable(rows)
    if layout == "flat":
        return FlatBatch(_converted(padded(rows, pad_token_id) | _labels(rows), tensors))
    attention, branches = Attention.of(config, rows), depth_first(rows)
    arrays = packed(rows, branches) if attention.takes_tree(branches) else as_lines(rows, pad_token_id)
    return TreeBatch(_converted(arrays | _labels(rows), tensors), attention)


def micro_batches(
    rows: Rows,
    max_tokens: int,
    pad_token_id: int = 0,
    *,
    ranks: int = 1,
    tensors: Tensors = "torch",
    config: Any = None,
) -> list[TreeBatch]:
    """Batches as `collate(..., layout="tree")` gives them, of at most `max_tokens` each with their padding.

    Each row is in one of them, and a batch's `row_indexes` says which rows it has. Their count is a multiple of
    `ranks`, so `batches[rank::ranks]` is an even share. With too few rows for that, the last ones train no token.
    """
    if max_tokens < 1 or ranks < 1:
        raise RouterError(f"max_tokens and ranks must be at least 1, not {max_tokens} and {ranks}")
    rows = _trainable(rows)
    attention, labels, batches = Attention.of(config, rows), _labels(rows), []
    for part in cut(depth_first(rows), attention, max_tokens, ranks):
        indexes = np.array(sorted(branch.row for branch in part.branches), np.int64)
        own = [rows[index] for index in indexes] or [_row_that_trains_nothing(rows[0], pad_token_id)]
        arrays = packed(own, depth_first(own)) if part.is_tree else as_lines(own, pad_token_id)
        arrays |= {name: values[indexes] for name, values in labels.items()} | {"row_indexes": indexes}
        batches.append(TreeBatch(_converted(arrays, tensors), attention, max_tokens))
    return batches


def _row_that_trains_nothing(like: Mapping[str, Any], token: int) -> Mapping[str, Any]:
    teachers = {name: like[name] for name in TEACHERS if name in like}
    return teachers | {"tokens": [token], "loss_mask": [0], "rollout_logp": [0.0]}


def _trainable(rows: Rows) -> Rows:
    whole = list(whole_rows(rows))
    for row in whole:
        require_trainable(row)
    return whole


def _labels(rows: Rows) -> Arrays:
    def by_row(name: str) -> NDArray[np.float32]:
        return np.array([np.nan if row.get(name) is None else row[name] for row in rows], np.float32)

    has_advantages = any("advantage" in row for row in rows)
    return {"rewards": by_row("reward")} | ({"advantages": by_row("advantage")} if has_advantages else {})


def _converted(arrays: Arrays, tensors: Tensors) -> dict[str, Any]:
    if tensors == "numpy":
        return arrays
    require("torch", "torch", 'collate without tensors="numpy"')
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays.items()}
