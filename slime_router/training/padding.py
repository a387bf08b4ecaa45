"""Rows as the padded lines of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Sampling

Rows = Sequence[Mapping[str, Any]]
Arrays = dict[str, NDArray[Any]]
TEACHERS = ("teacher_logp", "teacher_top_ids", "teacher_top_logp")


def padded(rows: Rows, pad_token_id: int) -> Arrays:
    shape = len(rows), max((len(row["tokens"]) for row in rows), default=0)
    batch: Arrays = {
        "input_ids": np.full(shape, pad_token_id, np.int64),
        "attention_mask": np.zeros(shape, np.int64),
        "loss_mask": np.zeros(shape, np.int64),
        "rollout_logp": np.zeros(shape, np.float32),
        "temperature": np.ones(shape, np.float32),
    }
    for index, row in enumerate(rows):
        length = len(row["tokens"])
        batch["input_ids"][index, :length] = row["tokens"]
        batch["attention_mask"][index, :length] = 1
        batch["loss_mask"][index, :length] = row["loss_mask"]
        batch["rollout_logp"][index, :length] = row["rollout_logp"]
        batch["temperature"][index, :length] = temperatures(row)
    for name, blank in teachers_blanks(rows).items():
        batch[name] = np.zeros((*shape, *blank.shape), blank.dtype)
        for index, row in enumerate(rows):
            trained = np.flatnonzero(row["loss_mask"])
            batch[name][index, trained] = teachers_values(row, name, trained, blank)
    return batch


def temperatures(row: Mapping[str, Any]) -> NDArray[np.float32]:
    by_token = np.ones(len(row["tokens"]), np.float32)
    for turn in row.get("turns") or ():
        sampling = Sampling(turn.get("sampling_params") or {})
        by_token[turn.get("start", 0) : turn.get("end", 0)] = sampling.temperature_in(turn.get("logprobs_mode"))
    return by_token


def teachers_blanks(rows: Rows) -> Arrays:
    """What a token gets in each of a teacher's fields that some rows have and its own lacks."""
    widths = {max(map(len, row["teacher_top_ids"])) for row in rows if row.get("teacher_top_ids") is not None} - {0}
    if len(widths) > 1:
        raise RouterError(f"the rows have different values of teacher_top_k: {sorted(widths)}")
    blanks: Arrays = {}
    if any(row.get("teacher_logp") is not None for row in rows):
        blanks["teacher_logp"] = np.array(np.nan, np.float32)
    for width in widths:
        blanks |= {"teacher_top_ids": np.zeros(width, np.int64), "teacher_top_logp": np.full(width, np.nan, np.float32)}
    return blanks


def teachers_values(row: Mapping[str, Any], name: str, trained: NDArray[Any], blank: NDArray[Any]) -> NDArray[Any]:
    column, shape = row.get(name), (len(trained), *blank.shape)
    if column is None:
        return np.broadcast_to(blank, shape)
    values = column[trained] if isinstance(column, np.ndarray) else [column[at] for at in trained.tolist()]
    return np.array(values, blank.dtype).reshape(shape)


def as_lines(rows: Rows, pad_token_id: int) -> Arrays:
    """A padded batch whose trained tokens are listed as a tree's are. `sources` counts along line after line."""
    batch = padded(rows, pad_token_id)
    lines, before = np.nonzero(batch["loss_mask"][:, 1:])
    by_token = {name: batch[name][lines, before + 1] for name in ("temperature", *TEACHERS) if name in batch}
    by_token["rollout_logp"] = batch["rollout_logp"][lines, before + 1]
    by_token["labels"] = batch["input_ids"][lines, before + 1]
    by_token["sources"] = lines * batch["input_ids"].shape[1] + before
    by_token["rows"] = np.ascontiguousarray(lines)
    return batch | by_token
