"""Rows as a tree in which each distinct prefix is one node."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slime_router.training.padding import Arrays, Rows, teachers_blanks, teachers_values, temperatures


class SortedRow(NamedTuple):
    """A row in depth-first order, where it shares the most with the row before it and adds the next subtree."""

    row: int
    tokens: NDArray[np.int32]
    shared: int


def depth_first(rows: Rows) -> list[SortedRow]:
    tokens = [np.asarray(row["tokens"], np.int32) for row in rows]
    settings = list(map(_setting, rows))
    branches: list[SortedRow] = []
    for index in sorted(range(len(rows)), key=lambda index: (settings[index], tokens[index].tobytes())):
        can_share = branches and settings[branches[-1].row] == settings[index]
        shared = _common_length(branches[-1].tokens, tokens[index]) if can_share else 0
        branches.append(SortedRow(index, tokens[index], shared))
    return branches


def _setting(row: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
    """The same tokens give other activations under another adapter, or with other images behind them."""
    last_turn = (row.get("turns") or [{}])[-1]
    return last_turn.get("adapter") or "", tuple(last_turn.get("images") or ())


def _common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def count_nodes(branches: Sequence[SortedRow]) -> int:
    """Of consecutive branches in a tree of their own."""
    return sum(len(branch.tokens) - (branch.shared if place else 0) for place, branch in enumerate(branches))


def packed(rows: Rows, branches: Sequence[SortedRow]) -> Arrays:
    # Nothing predicts a row's first token.
    trained = [np.flatnonzero(np.asarray(row["loss_mask"])[1:]) + 1 for row in rows]
    total = count_nodes(branches)
    ids, positions = np.empty(total, np.int64), np.empty(total, np.int64)
    parents, subtree_ends = np.arange(-1, total - 1), np.full(total, total)
    sources = list(trained)
    path = np.empty(max((len(branch.tokens) for branch in branches), default=0), np.int64)  # The nodes of a row.
    depth = count = 0
    for row, tokens, shared in branches:
        subtree_ends[path[shared:depth]] = count
        depth, end = len(tokens), count + len(tokens) - shared
        ids[count:end], positions[count:end] = tokens[shared:], np.arange(shared, depth)
        path[shared:depth] = np.arange(count, end)
        if end > count:
            parents[count] = path[shared - 1] if shared else -1
        sources[row], count = path[trained[row] - 1], end
    pairs = list(zip(rows, trained, strict=True))
    teachers = {
        name: np.concatenate([teachers_values(row, name, at, blank) for row, at in pairs])
        for name, blank in teachers_blanks(rows).items()
    }
    return teachers | {
        "input_ids": ids,
        "position_ids": positions,
        "parents": parents,
        "subtree_ends": subtree_ends,
        "sources": _joined(sources),
        "labels": _joined([np.asarray(row["tokens"])[at] for row, at in pairs]),
        "rollout_logp": _joined([np.asarray(row["rollout_logp"])[at] for row, at in pairs], np.float32),
        "temperature": _joined([temperatures(row)[at] for row, at in pairs], np.float32),
        "rows": np.repeat(np.arange(len(rows)), list(map(len, trained))),
    }


def _joined(pieces: Sequence[NDArray[Any]], kind: type = np.int64) -> NDArray[Any]:
    return np.concatenate([np.empty(0, kind), *pieces], dtype=kind, casting="unsafe")
