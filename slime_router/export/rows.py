"""Which rows a rollout gives under a filter, and what they hold."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Raw, Struct

from radix import experts
from radix.spelling import Vocabulary, array_json
from radix.trajectory import (
    TRAINABLE,
    Status,
    Tokens,
    describe_turn,
    describe_versions,
    flatten,
    leaves,
    spans_of,
    top_p_sets,
    trajectory_id,
)
from radix.turn import Path, Reward, Rollout, Span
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

    @property
    def judges_age(self) -> bool:
        return self.min_version is not None or self.max_staleness is not None


class PlannedRow(NamedTuple):
    """A row before its tokens are put together: the path to the first `kept` tokens of a turn."""

    turn: int
    kept: int
    trained_elsewhere: dict[int, int] | None  # By turn, as for `flatten`. None if only the last turn trains.
    status: Status
    reward: Reward | None


def raw_columns(tokens: Tokens) -> dict[str, Raw]:
    return {name: Raw(array_json(column)) for name, column in tokens.columns().items()}


@dataclass(frozen=True)
class RowMaker:
    """Its `versions` must be its own copy, because asking about `min_version` counts as seeing it."""

    filter: Filter
    versions: Versions
    vocabulary: Vocabulary

    def plan(self, rollout: Rollout) -> list[PlannedRow]:
        """The rows, oldest first. A sampled token trains in only one: the latest trainable one that has it."""
        if self.filter.session_id not in (None, rollout.session):
            return []
        statuses = leaves(rollout)
        trained: dict[int, int] = {}  # How many of each turn's first tokens a row trains already.
        rows = {}
        for leaf in sorted(statuses, key=lambda leaf: (statuses[leaf] in TRAINABLE, leaf), reverse=True):
            path, status, reward = rollout.path_to(rollout.turns[leaf]), statuses[leaf], rollout.reward_of(leaf)
            if not self._passes(path, status, reward):
                continue
            taken = {turn.id: trained.get(turn.id, 0) for turn, _ in path}
            for turn, kept in path:
                trained[turn.id] = max(taken[turn.id], kept)
                if self.filter.per_turn and kept > taken[turn.id]:
                    rows[turn.id] = PlannedRow(turn.id, kept, None, status, reward)
            if not self.filter.per_turn:
                rows[leaf] = PlannedRow(leaf, rollout.turns[leaf].length, taken, status, reward)
        return [rows[turn] for turn in sorted(rows)]

    def _passes(self, path: Path, status: Status, reward: Reward | None) -> bool:
        wanted = self.filter
        if wanted.status and status not in wanted.status:
            return False
        if wanted.rewarded and reward is None:
            return False
        if wanted.group_id is not None and (reward is None or str(reward.group_id) != wanted.group_id):
            return False
        if not wanted.judges_age:
            return True
        too_old = map(self._too_old, spans_of(path))
        if wanted.mask_stale:
            return not all(too_old)
        return not any(too_old)

    def _too_old(self, span: Span) -> bool:
        least, most, versions = self.filter.min_version, self.filter.max_staleness, self.versions
        if least is not None and versions.rank(span.version, span.epoch) < versions.rank(least):
            return True
        return most is not None and versions.staleness(span.version, span.epoch) > most

    def row(self, rollout: Rollout, planned: PlannedRow) -> Row:
        *ancestors, (last, _) = rollout.path_to(rollout.turns[planned.turn])
        path = [*ancestors, (last, planned.kept)]
        tokens = flatten(path, planned.trained_elsewhere or {turn.id: kept for turn, kept in ancestors})
        if self.filter.mask_stale:
            for span in filter(self._too_old, spans_of(path)):
                tokens.mask(span.start, span.end)
        row: Row = {
            "id": trajectory_id(rollout.id, last.id),
            "rollout_id": f"{rollout.id:x}",
            "session_id": rollout.session or None,
            "group_id": None,
            **raw_columns(tokens),
            "weight_versions": describe_versions(path),
            "turns": [describe_turn(turn, kept) for turn, kept in path],
            "status": planned.status,
            "reward": None,
            "metadata": None,
        }
        reward = planned.reward
        if reward is not None:
            row |= {"group_id": reward.group_id, "reward": reward.value, "metadata": Raw(reward.metadata)}
        return row | self._optional_fields(path, tokens)

    def _optional_fields(self, path: Path, tokens: Tokens) -> Row:
        first, last = path[0][0], path[-1][0]
        fields: Row = {}
        if self.filter.routed_experts:
            fields["routed_experts"] = None
            if last.experts:
                fields["routed_experts"] = b"".join(experts.rows_between(path, 0, len(tokens.ids) - 1))
        if self.filter.top_p:
            fields |= {"top_p_token_ids": None, "top_p_token_offsets": None}
            sets = top_p_sets(path, tokens)
            if sets is not None:
                fields["top_p_token_ids"] = Raw(array_json(sets.ids))
                fields["top_p_token_offsets"] = Raw(array_json(sets.offsets))
        if self.filter.text:
            prompt_length = last.start if self.filter.per_turn else first.start
            fields["prompt"] = self.vocabulary.decode(tokens.ids[:prompt_length].tolist())
            fields["response"] = self.vocabulary.decode(tokens.ids[prompt_length:].tolist())
        return fields
