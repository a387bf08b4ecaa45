"""From rows to a padded batch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from slime_router.extras import require


def collate(
    rows: Sequence[Mapping[str, Any]], pad_token_id: int = 0, *, tensors: Literal["torch", "numpy"] = "torch"
) -> dict[str, Any]:
    """Rows as right-padded `input_ids`, `attention_mask`, `loss_mask` and `rollout_logp`, and `rewards` (NaN for none).

    Position `i` of `loss_mask` and `rollout_logp` is about token `i`, which the logits at `i - 1` predict.
    """
    shape = len(rows), max((len(row["tokens"]) for row in rows), default=0)
    batch: dict[str, Any] = {
        "input_ids": np.full(shape, pad_token_id, np.int64),
        "attention_mask": np.zeros(shape, np.int64),
        "loss_mask": np.zeros(shape, np.int64),
        "rollout_logp": np.zeros(shape, np.float32),
        "rewards": np.full(len(rows), np.nan, np.float32),
    }
    for index, row in enumerate(rows):
        length = len(row["tokens"])
        batch["input_ids"][index, :length] = row["tokens"]
        batch["attention_mask"][index, :length] = 1
        batch["loss_mask"][index, :length] = row["loss_mask"]
        batch["rollout_logp"][index, :length] = row["rollout_logp"]
        if row.get("reward") is not None:
            batch["rewards"][index] = row["reward"]
    if tensors == "numpy":
        return batch
    require("torch", "torch", 'collate without tensors="numpy"')
    import torch

    return {name: torch.from_numpy(array) for name, array in batch.items()}
