"""Making the rows of `layout=tree` whole again, and checking that a row can train."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from slime_router.core.errors import RawLogprobs, RouterError
from slime_router.core.rows import TREE_LISTS


def whole_rows(rows: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Flat rows stay as they are. The others become flat, with their three columns as arrays."""
    earlier: dict[str, Mapping[str, Any]] = {}
    for row in rows:
        if "mask_start" not in row:
            yield row
            continue
        whole = {name: _whole_list(row, name, earlier) for name in TREE_LISTS}
        own = earlier[row["id"]] = {name: row[name] for name in ("shared", *TREE_LISTS)}
        own["tokens"] = np.asarray(row["tokens"], np.int32)
        whole["tokens"] = _whole_list(own, "tokens", earlier)
        for name, kind in (("loss_mask", np.uint8), ("rollout_logp", np.float64)):
            whole[name] = np.concatenate((np.zeros(row["mask_start"], kind), np.asarray(row[name], kind)))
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


def with_lists(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row whose arrays are lists, apart from its routed experts."""
    return {
        name: value.tolist() if isinstance(value, np.ndarray) and name != "routed_experts" else value
        for name, value in row.items()
    }


def require_trainable(row: Mapping[str, Any]) -> None:
    """Check a row that is about to lose its `turns`, which are all that says what its logprobs mean."""
    if row.get("teacher_logp") is not None and not len(row["teacher_logp"]):
        raise RouterError(f"trajectory {row['id']} is still open, and its teacher has not scored all of it")
    for turn in row.get("turns") or ():
        if "raw_logprobs" in (turn.get("flags") or ()) and np.any(row["loss_mask"][turn["start"] : turn["end"]]):
            raise RawLogprobs(f"trajectory {row['id']} cannot train, since its")
