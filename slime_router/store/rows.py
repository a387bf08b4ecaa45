"""Which rows a rollout gives under a filter, and what they hold."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from radix.resident import Path
from radix.spelling import Vocabulary, array_json
from radix.trajectory import (
    TRAINABLE,
    Status,
    Tokens,
    describe_turn,
    expert_rows,
    flatten,
    leaves,
    path_to,
    spans_of,
    top_p_sets,
    trajectory_id,
)
from radix.turn import Reward, Rollout, Span
from radix.versions import Versions

Row = dict[str, Any]


class Filter(Struct, frozen=True, kw_only=True, omit_defaults=True):
    session_id: str | None = None
    group_id: str | None = None
    status: tuple[Status, ...] = ()  # Empty for all.
    rewarded: bool = False
    min_version: str | None = None
    max_staleness: int | None = None
    mask_stale: bool = False  # Mask the tokens that are too old, instead of dropping their trajectory.
    per_turn: bool = False
    routed_experts: bool = False
    text: bool = False
    top_p: bool = False


def raw_columns(found: Tokens) -> dict[str, msgspec.Raw]:
    return {name: msgspec.Raw(array_json(column)) for name, column in found.columns().items()}


@dataclass(frozen=True)
class RowMaker:
    """Its `versions` must be its own copy, because asking about `min_version` counts as seeing it."""

    filter: Filter
    versions: Versions
    vocabulary: Vocabulary

    def _too_old(self, span: Span) -> bool:
        least, most, versions = self.filter.min_version, self.filter.max_staleness, self.versions
        if least is not None and versions.rank(span.version, span.epoch) < versions.rank(least):
            return True
        return most is not None and versions.staleness(span.version, span.epoch) > most

    def _passes(self, path: Path, status: Status, reward: Reward | None) -> bool:
        wanted = self.filter
        if (wanted.status and status not in wanted.status) or (wanted.rewarded and reward is None):
            return False
        if wanted.group_id is not None and (reward is None or str(reward.group_id) != wanted.group_id):
            return False
        if wanted.min_version is None and wanted.max_staleness is None:
            return True
        return not (all if wanted.mask_stale else any)(map(self._too_old, spans_of(path)))

    def plan(self, rollout: Rollout) -> list[Callable[[], Row]]:
        """A way to make each row, oldest first. A sampled token has mask 1 in only one of them."""
        if self.filter.session_id not in (None, rollout.session):
            return []
        ranked = sorted(leaves(rollout).items(), key=lambda leaf: (leaf[1] in TRAINABLE, leaf[0]), reverse=True)
        trained: dict[int, int] = {}  # How many of each turn's first tokens a row trains already.
        rows = {}
        for leaf, status in ranked:
            path, reward = path_to(rollout, rollout.turns[leaf]), rollout.reward_of(leaf)
            if not self._passes(path, status, reward):
                continue
            taken = {turn.id: trained.get(turn.id, 0) for turn, _ in path}
            for turn, kept in path:
                trained[turn.id] = max(taken[turn.id], kept)
                if self.filter.per_turn and kept > taken[turn.id]:
                    rows[turn.id] = partial(self._turn_row, rollout, turn.id, kept, status, reward)
            if not self.filter.per_turn:
                rows[leaf] = partial(self._row, rollout, path, taken, status, reward)
        return [rows[key] for key in sorted(rows)]

    def _turn_row(self, rollout: Rollout, turn_id: int, kept: int, status: Status, reward: Reward | None) -> Row:
        *before, (last, _) = path_to(rollout, rollout.turns[turn_id])
        taken = {turn.id: count for turn, count in before} | {last.id: 0}
        return self._row(rollout, [*before, (last, kept)], taken, status, reward)

    def _row(self, rollout: Rollout, path: Path, taken: dict[int, int], status: Status, reward: Reward | None) -> Row:
        found = flatten(path, lambda turn: taken[turn.id])
        if self.filter.mask_stale:
            for span in filter(self._too_old, spans_of(path)):
                found.mask(span.start, span.end)
        row: dict[str, Any] = {
            "id": trajectory_id(rollout.id, path[-1][0].id),
            "rollout_id": f"{rollout.id:x}",
            "session_id": rollout.session or None,
            "group_id": reward.group_id if reward else None,
            **raw_columns(found),
            "weight_versions": found.weight_versions,
            "turns": [describe_turn(turn, kept) for turn, kept in path],
            "status": status,
            "reward": reward.value if reward else None,
            "metadata": msgspec.Raw(reward.metadata) if reward else None,
        }
        if self.filter.routed_experts:
            recorded = path[-1][0].experts
            row["routed_experts"] = b"".join(expert_rows(path, 0, len(found.ids) - 1)) if recorded else None
        if self.filter.top_p:
            sets = top_p_sets(path, found)
            for name, array in zip(("top_p_token_ids", "top_p_token_offsets"), sets or (None, None), strict=True):
                row[name] = None if array is None else msgspec.Raw(array_json(array))
        if self.filter.text:
            first = path[-1 if self.filter.per_turn else 0][0].start
            row["prompt"] = self.vocabulary.decode(found.ids[:first].tolist())
            row["response"] = self.vocabulary.decode(found.ids[first:].tolist())
        return row
