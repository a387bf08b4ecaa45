"""Scoring exported trajectories again, to compare with the logprobs that were recorded."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec import Struct

from slime_router.core.errors import RouterError
from slime_router.core.rows import RowSpan
from slime_router.core.sampling import GRAMMARS, Json, LogprobsMode, Sampling
from slime_router.training.noise import mean_fault, turn_fault

WORST = 5
CONTEXT_TOKENS = 12


class _ScoredTurn(Struct):
    """The fields of a turn that scoring needs. Exports of earlier releases lack some."""

    start: int
    end: int
    sampling_params: dict[str, Any]
    logprobs_mode: LogprobsMode = "tempered"
    adapter: str | None = None
    images: list[str] | None = None


def _label(span: RowSpan) -> str:
    versions = f"{span['version']} to {span['through']}" if span.get("through") else span["version"]
    return f"{versions} on the KV of {span['kv_version']}" if span.get("kv_version") else versions


class _Trajectory(Struct):
    id: str
    tokens: list[int]
    loss_mask: list[int]
    rollout_logp: list[float]
    weight_versions: list[RowSpan]
    turns: list[_ScoredTurn]
    top_p_token_ids: list[int] | None = None
    top_p_token_offsets: list[int] | None = None

    def mask_at(self, position: int) -> list[int]:
        """Empty where none was recorded."""
        if not self.top_p_token_ids or not self.top_p_token_offsets:
            return []
        return self.top_p_token_ids[self.top_p_token_offsets[position] : self.top_p_token_offsets[position + 1]]


class Distribution(NamedTuple):
    """What a position's logprob is taken over."""

    temperature: float = 1.0
    mask: Sequence[int] = ()  # Empty for the whole vocabulary.


class Scorer(Protocol):
    reshapes: bool  # It can apply temperatures and masks.
    adapter: str | None  # The name of the one that it scores with.

    def score(self, ids: Sequence[int], distributions: Sequence[Distribution]) -> list[float]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class Gap(NamedTuple):
    size: float
    trajectory: str
    position: int
    recorded: float
    scored: float
    ids: list[int]  # The token, after those before it.


@dataclass
class Gaps:
    tokens: int = 0
    total: float = 0.0
    largest: float = 0.0
    total_at_unit_temperature: float = 0.0


@dataclass
class Verification:
    by_version: dict[str, Gaps] = field(default_factory=lambda: defaultdict(Gaps))
    worst: list[Gap] = field(default_factory=list)
    turn_faults: list[str] = field(default_factory=list)  # The first few.
    unjudged: Counter[str] = field(default_factory=Counter)  # Turns, by reason.
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def largest(self) -> float:
        return max((gaps.largest for gaps in self.by_version.values()), default=0.0)

    def faults(self, tolerance: float | None = None) -> list[str]:
        """What is more than the rounding of 16-bit weights. With a `tolerance`, any gap above that is."""
        if tolerance is not None:
            return [f"a gap is above the tolerance of {tolerance:g}"] if self.largest > tolerance else []
        means = {name: mean_fault(one.total_at_unit_temperature, one.tokens) for name, one in self.by_version.items()}
        return [*self.turn_faults, *(f"version {name}: {fault}" for name, fault in means.items() if fault)]

    def add_turn(self, name: str, gaps: list[tuple[str, Gap]], temperature: float) -> None:
        """Each gap comes with its version. A low temperature magnifies the logits, and their rounding with them."""
        scale = min(temperature, 1)
        for version, gap in gaps:
            self._add(version, gap, scale)
        fault = turn_fault([gap.size * scale for _, gap in gaps])
        if fault and len(self.turn_faults) < WORST:
            self.turn_faults.append(f"{name}: {fault}")

    def _add(self, version: str, gap: Gap, scale: float) -> None:
        gaps = self.by_version[version]
        gaps.total_at_unit_temperature += gap.size * scale
        gaps.tokens += 1
        gaps.total += gap.size
        gaps.largest = max(gaps.largest, gap.size)
        self.worst = heapq.nlargest(WORST, [*self.worst, gap])

    def pass_over(self, reason: str, example: str) -> None:
        self.unjudged[reason] += 1
        if len(self.examples[reason]) < WORST:
            self.examples[reason].append(example)


def _temperature(turn: _ScoredTurn) -> float:
    return Sampling(turn.sampling_params).temperature_in(turn.logprobs_mode)


def _reshaping(turn: _ScoredTurn, has_masks: bool) -> str | None:
    """A parameter that has changed its logprobs in a way that plain scoring does not repeat."""
    sampling = Sampling(turn.sampling_params)
    grammar = next((name for name in GRAMMARS if sampling.values.get(name)), None)
    match turn.logprobs_mode:
        case "raw":
            return grammar
        case "tempered":
            return sampling.bias or grammar
        case "processed":
            return sampling.bias or grammar or (None if has_masks else sampling.truncation)


def _obstacle(turn: _ScoredTurn, has_masks: bool, scorer: Scorer) -> str | None:
    """Why a turn cannot be judged, if it cannot."""
    if turn.images:
        return "it had images"
    if turn.adapter != scorer.adapter:
        return f"it used the adapter {turn.adapter}; use --adapter"
    if _reshaping(turn, has_masks):
        return f"it used {_reshaping(turn, has_masks)}"
    if (_temperature(turn) != 1 or has_masks) and not scorer.reshapes:
        return "a worker scores only at temperature 1 and without masks; use --model"
    return None


def _checked(row: Json, number: int) -> _Trajectory:
    try:
        found = msgspec.convert(row, _Trajectory)
    except msgspec.ValidationError as error:
        raise RouterError(f"row {number} is not from a JSONL or Parquet export: {error}") from None
    size = len(found.tokens)
    if not size == len(found.loss_mask) == len(found.rollout_logp) or min(found.tokens, default=-1) < 0:
        raise RouterError(
            f"row {number} needs tokens, none negative, and a loss_mask and rollout_logp of the same length"
        )
    if found.top_p_token_ids and len(found.top_p_token_offsets or ()) != size + 1:
        raise RouterError(f"row {number} needs one more of top_p_token_offsets than it has tokens")
    turns = [(turn.start, turn.end) for turn in found.turns]
    for parts in (turns, [(span["start"], span["end"]) for span in found.weight_versions]):
        if sum(sum(found.loss_mask[max(start, 1) : end]) for start, end in parts) != sum(found.loss_mask):
            raise RouterError(f"row {number} has a token with mask 1 outside its turns or its version spans")
    return found


def verify(rows: Iterable[Json], scorer: Scorer, only_version: str | None = None) -> Verification:
    report = Verification()
    for number, row in enumerate(rows, 1):
        trajectory = _checked(row, number)
        spans = [span for span in trajectory.weight_versions if only_version in (None, _label(span))]
        versions = {at: _label(span) for span in spans for at in range(span["start"], span["end"])}
        judged = _judged_positions(trajectory, versions, scorer, report)
        if not judged:
            continue
        tokens = trajectory.tokens
        scored = scorer.score(tokens, [judged.get(at, Distribution()) for at in range(len(tokens))])
        for index, turn in enumerate(trajectory.turns, 1):
            positions = [at for at in range(turn.start, turn.end) if at in judged]
            if positions:
                gaps = [(versions[at], _gap_at(at, trajectory, scored[at - 1])) for at in positions]
                report.add_turn(f"{trajectory.id} turn {index}", gaps, _temperature(turn))
    return report


def _gap_at(position: int, trajectory: _Trajectory, scored: float) -> Gap:
    recorded = trajectory.rollout_logp[position]
    size = abs(scored - recorded)
    context = trajectory.tokens[max(position - CONTEXT_TOKENS, 0) : position + 1]
    return Gap(math.inf if math.isnan(size) else size, trajectory.id, position, recorded, scored, context)


def _judged_positions(
    trajectory: _Trajectory, chosen: Container[int], scorer: Scorer, report: Verification
) -> dict[int, Distribution]:
    """The trained positions among those `chosen` that can be judged. The other turns go into the report."""
    judged: dict[int, Distribution] = {}
    for index, turn in enumerate(trajectory.turns, 1):
        if scorer.adapter not in (None, turn.adapter):
            continue  # Naming an adapter chooses its turns.
        sampled = range(turn.start, min(turn.end, len(trajectory.tokens)))
        positions = [at for at in sampled if trajectory.loss_mask[at] and at in chosen]
        has_masks = turn.logprobs_mode == "processed" and all(map(trajectory.mask_at, positions))
        reason = _obstacle(turn, has_masks, scorer)
        if reason is None:
            temperature = _temperature(turn)
            judged |= {at: Distribution(temperature, trajectory.mask_at(at) if has_masks else ()) for at in positions}
        elif positions:
            report.pass_over(reason, f"{trajectory.id} turn {index}")
    return judged
