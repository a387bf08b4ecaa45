"""Which rows a rollout gives under a filter, and what they hold."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw

from radix import experts
from radix.columns import along
from radix.spelling import Vocabulary, array_json
from radix.trajectory import Tokens, flatten, spans_of
from radix.turn import Path, Span
from slime_router.core.rows import Status
from slime_router.core.sampling import Json
from slime_router.core.versions import Weights
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.model import Reward, Rollout
from slime_router.rollouts.pages.teacher import mask_unscored, teacher_fields
from slime_router.rollouts.pages.trees import TreeWriter
from slime_router.rollouts.training import constraint_on
from slime_router.rollouts.trajectories import TRAINABLE, describe_turn, describe_versions, leaves, trajectory_id
from slime_router.rollouts.transcripts import for_readers, transcript_of


class PlannedRow(NamedTuple):
    """A row before its tokens are put together: the path to the first `kept` tokens of a turn."""

    turn: int
    kept: int
    trained_elsewhere: dict[int, int] | None  # By turn, as for `flatten`. None if only the last turn trains.
    status: Status
    reward: Reward | None
    is_stale: bool = False
    advantage: float | None = None

    def path(self, rollout: Rollout) -> Path:
        *ancestors, (last, _) = rollout.path_to(rollout.turns[self.turn])
        return [*ancestors, (last, self.kept)]


class Plan(NamedTuple):
    rows: list[PlannedRow]
    has_stale: bool = False  # A trajectory that is otherwise wanted is too old.


def raw_columns(tokens: Tokens) -> dict[str, Raw]:
    return {name: Raw(array_json(column)) for name, column in tokens.columns().items()}


@dataclass(frozen=True)
class RowMaker:
    filter: Filter
    vocabulary: Vocabulary
    too_old: frozenset[Weights] = frozenset()

    def plan(self, rollout: Rollout, *, keep_stale: bool = False) -> Plan:
        """The rows, oldest first. A sampled token trains in only one: the latest trainable one that has it."""
        if not self.filter.wants_rollout(rollout):
            return Plan([])
        statuses, unwanted = leaves(rollout), self.filter.unwanted_turns(rollout)
        trained: dict[int, int] = {}  # How many of each turn's first tokens a row trains already.
        rows = {}
        has_stale = False
        for leaf in sorted(statuses, key=lambda leaf: (statuses[leaf] in TRAINABLE, leaf), reverse=True):
            path, status, reward = rollout.path_to(rollout.turns[leaf]), statuses[leaf], rollout.reward_of(leaf)
            if all(turn.id in unwanted for turn, _ in path) or not self._passes(path, status, reward, rollout):
                continue
            is_stale = self._is_stale(path)
            has_stale |= is_stale
            if is_stale and not keep_stale:
                continue
            taken = {turn.id: trained[turn.id] for turn, _ in path if turn.id in trained}
            for turn, kept in path:
                if self.filter.per_turn and kept > trained.get(turn.id, 0) and turn.id not in unwanted:
                    own = rollout.reward_of(turn.id) if turn.id in rollout.rewards else reward
                    rows[turn.id] = PlannedRow(turn.id, kept, None, status, own, is_stale)
                trained[turn.id] = max(trained.get(turn.id, 0), kept)
            if not self.filter.per_turn:
                rows[leaf] = PlannedRow(leaf, rollout.turns[leaf].length, taken, status, reward, is_stale)
        return Plan([rows[turn] for turn in sorted(rows)], has_stale)

    def _passes(self, path: Path, status: Status, reward: Reward | None, rollout: Rollout) -> bool:
        wanted = self.filter
        if wanted.status and status not in wanted.status:
            return False
        if not wanted.wants_reward(reward) or not wanted.wants_labels(reward or rollout.labels):
            return False
        return wanted.wants_path(path)

    def _is_stale(self, path: Path) -> bool:
        if not self.too_old:
            return False
        too_old = map(self._too_old, spans_of(path))
        if self.filter.mask_stale:
            return all(too_old)
        return any(too_old)

    def _too_old(self, span: Span) -> bool:
        return Weights.of(span) in self.too_old

    def tokens(self, rollout: Rollout, path: Path, planned: PlannedRow) -> Tokens:
        elsewhere = planned.trained_elsewhere
        if elsewhere is None:
            elsewhere = {turn.id: kept for turn, kept in path[:-1]}
        unwanted = self.filter.unwanted_turns(rollout)
        masked = {turn.id: kept for turn, kept in path if turn.id in unwanted or constraint_on(turn, rollout)}
        tokens = flatten(path, elsewhere | masked)
        if self.filter.mask_stale:
            for span in filter(self._too_old, spans_of(path)):
                tokens.mask(span.start, span.end)
        if rollout.setup.teacher:
            mask_unscored(rollout, path, tokens)
        return tokens

    def trains(self, rollout: Rollout, rows: list[PlannedRow]) -> bool:
        """Whether any token of these rows has mask 1."""
        return any(self.tokens(rollout, row.path(rollout), row).trains.any() for row in rows)

    def row(self, rollout: Rollout, planned: PlannedRow, tree: TreeWriter) -> Json:
        """Its columns are arrays. `tree` has the rows before it."""
        path = planned.path(rollout)
        tokens, labels = self.tokens(rollout, path, planned), planned.reward or rollout.labels
        row: Json = {
            "id": trajectory_id(rollout.id, planned.turn),
            "rollout_id": f"{rollout.id:x}",
            "session_id": rollout.session or None,
            "group_id": rollout.labels.group_id,
            **tokens.columns(),
            **_lists(path),
            "status": planned.status,
            "outcome": rollout.outcome,
            "reward": planned.reward.value if planned.reward else None,
            "parts": planned.reward.parts if planned.reward else None,
            "metadata": Raw(labels.metadata),
            **self._optional_fields(path, tokens),
        }
        if self.filter.messages and (transcript := transcript_of(rollout, path[-1][0])):
            row |= msgspec.structs.asdict(for_readers(transcript))
        if rollout.setup.teacher:
            row |= teacher_fields(rollout, path, tokens)
        if path[-1][0].layers:
            row["model_layers"] = Raw(path[-1][0].layers)
        if planned.advantage is not None:
            row["advantage"] = planned.advantage
        if self.filter.layout == "tree":
            tree.shorten(row, lambda: _lists(planned.path(rollout)))
        return row

    def _optional_fields(self, path: Path, tokens: Tokens) -> Json:
        first, last = path[0][0], path[-1][0]
        fields: Json = {}
        if self.filter.routed_experts:
            fields["routed_experts"] = None
            if last.experts and len(tokens.ids) > 1:
                fields["routed_experts"] = np.concatenate(experts.rows_between(path, 0, len(tokens.ids) - 1))
        if self.filter.top_p:
            sets = along(path, "top_p_token_ids", tokens.trains)
            if sets is not None:
                fields["top_p_token_ids"] = sets.values
                fields["top_p_token_offsets"] = sets.offsets
        if self.filter.top_logprobs:
            for name in ("top_ids", "top_logp"):
                lists = along(path, name, tokens.trains)
                fields[name] = None if lists is None else lists.nested()
        if self.filter.text:
            prompt_length = last.start if self.filter.per_turn else first.start
            fields["prompt"] = self.vocabulary.decode(tokens.ids[:prompt_length].tolist())
            fields["response"] = self.vocabulary.decode(tokens.ids[prompt_length:].tolist())
        return fields


def _lists(path: Path) -> Json:
    return {"weight_versions": describe_versions(path), "turns": [describe_turn(turn, kept) for turn, kept in path]}
