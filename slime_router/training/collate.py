"""From rows to a batch: padded, or packed as a tree in which each distinct prefix is computed once."""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.core.layers import Layers, layers_of
from slime_router.core.sampling import Sampling
from slime_router.rollouts.filters import Layout
from slime_router.training.masks import can_mask, tree_mask
from slime_router.training.whole_rows import require_trainable, whole_rows

Rows = Sequence[Mapping[str, Any]]
Arrays = dict[str, NDArray[Any]]
TEACHERS = ("teacher_logp", "teacher_top_ids", "teacher_top_logp")


def collate(
    rows: Rows,
    pad_token_id: int = 0,
    *,
    tensors: Literal["torch", "numpy"] = "torch",
    layout: Layout = "flat",
    config: Any = None,
) -> Any:
    """A dict of tensors, from rows of either layout. It has `rewards` (NaN for none), and any `advantages`, by row.

    `flat` gives right-padded `input_ids`, `attention_mask`, `loss_mask` and `rollout_logp`. Position `i` of the last
    two is about token `i`, which the logits at `i - 1` predict.

    `tree` gives a `TreeBatch`. For each trained token it has `sources`, `labels`,
    `rollout_logp` and `rows`. For each node, in depth-first order, it gives `input_ids`, `position_ids`, `parents` and
    `subtree_ends`, and an `attention_mask` over the nodes. `config` is the model's, and by default the rows say what is
    needed of it. Where no mask can make a tree exact, there are no nodes: `input_ids` has a padded line for each row.

    `temperature` is laid out as `rollout_logp` is, and says what to divide the logits by. So are a teacher's fields,
    its top-k with one more dimension. A row without a teacher has NaN.
    """
    if layout not in ("flat", "tree"):
        raise RouterError(f"layout must be flat or tree, not {layout!r}")
    convert: Callable[[NDArray[Any]], Any] = np.asarray
    convert_mask = convert
    if tensors != "numpy":
        require("torch", "torch", 'collate without tensors="numpy"')
        import torch

        from slime_router.training.torch_mask import torch_mask

        convert, convert_mask = torch.from_numpy, partial(torch_mask, dtype=getattr(config, "dtype", None))
    labels = {"rewards": _by_row(rows, "reward")}
    if any("advantage" in row for row in rows):
        labels["advantages"] = _by_row(rows, "advantage")

    def converted(arrays: Arrays) -> dict[str, Any]:
        return {name: convert(array) for name, array in (arrays | labels).items()}

    if layout == "flat":
        return converted(_padded(list(_trainable(rows)), pad_token_id))
    arrays, layers = _packed(rows), _layers(rows, config)
    if not can_mask(layers, arrays["position_ids"]):
        return TreeBatch(converted(_as_lines(list(_trainable(rows)), pad_token_id)))
    mask = partial(tree_mask, layers, arrays["subtree_ends"], arrays["position_ids"], convert_mask)
    return TreeBatch(converted(arrays) | {"attention_mask": mask})


class TreeBatch(UserDict[str, Any]):
    """Its `attention_mask` is quadratic in size, and so is made only when it is first read."""

    @property
    def model_inputs(self) -> dict[str, Any]:
        """The inputs for a model of transformers.

        `sources` indexes its logits once their first two dimensions are flattened.
        """
        if "position_ids" not in self.data:
            return {name: self[name] for name in ("input_ids", "attention_mask")}
        return {name: self[name][None] for name in ("input_ids", "position_ids")} | {
            "attention_mask": self["attention_mask"]
        }

    def __getitem__(self, name: str) -> Any:
        if callable(self.data[name]):
            self.data[name] = self.data[name]()
        return self.data[name]


def _trainable(rows: Rows) -> Iterator[Mapping[str, Any]]:
    for row in whole_rows(rows):
        require_trainable(row)
        yield row


def _layers(rows: Rows, config: Any) -> Layers:
    if config is not None:
        return layers_of(config if isinstance(config, Mapping) else config.to_dict())
    return msgspec.convert(next(filter(None, (row.get("model_layers") for row in rows)), {}), Layers)


def _as_lines(rows: Rows, pad_token_id: int) -> Arrays:
    """A padded batch whose trained tokens are listed as a tree's are. `sources` counts along line after line."""
    batch = _padded(rows, pad_token_id)
    lines, before = np.nonzero(batch["loss_mask"][:, 1:])
    by_token = {name: batch[name][lines, before + 1] for name in ("temperature", *TEACHERS) if name in batch}
    return (
        batch
        | by_token
        | {
            "sources": lines * batch["input_ids"].shape[1] + before,
            "labels": batch["input_ids"][lines, before + 1],
            "rollout_logp": batch["rollout_logp"][lines, before + 1],
            "rows": np.ascontiguousarray(lines),
        }
    )


def _by_row(rows: Rows, name: str) -> NDArray[np.float32]:
    return np.array([np.nan if row.get(name) is None else row[name] for row in rows], np.float32)


def _padded(rows: Rows, pad_token_id: int) -> Arrays:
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
        batch["temperature"][index, :length] = _temperatures(row)
    for name, blank in _teachers_blanks(rows).items():
        batch[name] = np.zeros((*shape, *blank.shape), blank.dtype)
        for index, row in enumerate(rows):
            trained = np.flatnonzero(row["loss_mask"])
            batch[name][index, trained] = _teachers_values(row, name, trained, blank)
    return batch


def _temperatures(row: Mapping[str, Any]) -> NDArray[np.float32]:
    temperatures = np.ones(len(row["tokens"]), np.float32)
    for turn in row.get("turns") or ():
        sampling = Sampling(turn.get("sampling_params") or {})
        temperatures[turn.get("start", 0) : turn.get("end", 0)] = sampling.temperature_in(turn.get("logprobs_mode"))
    return temperatures


def _teachers_blanks(rows: Rows) -> Arrays:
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


def _teachers_values(row: Mapping[str, Any], name: str, trained: NDArray[Any], blank: NDArray[Any]) -> NDArray[Any]:
    values = [blank if row.get(name) is None else row[name][at] for at in trained.tolist()]
    return np.array(values, blank.dtype).reshape(len(trained), *blank.shape)


class _PackedRow:
    """One row, on its way into the tree."""

    def __init__(self, index: int, row: Mapping[str, Any]) -> None:
        self.index = index
        self.tokens = np.asarray(row["tokens"], np.int32)
        self.trained = np.flatnonzero(np.asarray(row["loss_mask"])[1:]) + 1  # Nothing predicts the first token.
        self.logprobs = np.asarray(row["rollout_logp"], np.float32)[self.trained]
        self.temperatures = _temperatures(row)[self.trained]
        # The same tokens give other activations under another adapter, or with other images behind them.
        last_turn = (row.get("turns") or [{}])[-1]
        self.setting = last_turn.get("adapter") or "", tuple(last_turn.get("images") or ())
        self.sources = self.trained  # Until its nodes are known.

    def shared_with(self, other: "_PackedRow | None") -> int:
        if other is None or other.setting != self.setting:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        differing = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        return int(differing[0]) if len(differing) else length


def _packed(rows: Rows) -> Arrays:
    """In sorted order, each row shares the most with the one before it, and what it adds is the next subtree."""
    branches = [_PackedRow(index, row) for index, row in enumerate(_trainable(rows))]
    ids, positions, parents = [], [], []
    closings = []  # Nodes, with the count of all nodes at the time when their subtrees ended.
    path = np.empty(0, np.int64)  # The nodes of the row before.
    before, count = None, 0
    for branch in sorted(branches, key=lambda branch: (branch.setting, branch.tokens.tobytes())):
        shared = branch.shared_with(before)
        closings.append((path[shared:].copy(), count))
        added = len(branch.tokens) - shared
        path = np.concatenate((path[:shared], np.arange(count, count + added)))
        ids.append(branch.tokens[shared:])
        positions.append(np.arange(shared, len(path)))
        parents.append(np.concatenate(([-1], path))[shared:-1].copy())
        branch.sources = path[branch.trained - 1]
        before, count = branch, count + added
    subtree_ends = np.full(count, count, np.int64)
    for nodes, end in closings:
        subtree_ends[nodes] = end
    by_token = {
        name: np.concatenate([_teachers_values(rows[one.index], name, one.trained, blank) for one in branches])
        for name, blank in _teachers_blanks(rows).items()
    }
    return by_token | {
        "input_ids": _joined(ids),
        "position_ids": _joined(positions),
        "parents": _joined(parents),
        "subtree_ends": subtree_ends,
        "sources": _joined([branch.sources for branch in branches]),
        "labels": _joined([branch.tokens[branch.trained] for branch in branches]),
        "rollout_logp": _joined([branch.logprobs for branch in branches], np.float32),
        "temperature": _joined([branch.temperatures for branch in branches], np.float32),
        "rows": _joined([np.full(len(branch.trained), branch.index) for branch in branches]),
    }


def _joined(pieces: Sequence[NDArray[Any]], kind: type = np.int64) -> NDArray[Any]:
    return np.concatenate([np.empty(0, kind), *pieces]).astype(kind)
