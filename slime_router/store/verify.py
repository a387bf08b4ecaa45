"""Scoring exported trajectories again, to compare with the logprobs that were recorded."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import httpx
import msgspec
from msgspec import Struct

from slime_router.errors import RouterError
from slime_router.store.rows import Row
from slime_router.text.model import load_model

# These change the logprobs that a worker reports, in ways that plain scoring does not repeat.
RESHAPING = (
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "min_new_tokens",
    "json_schema",
    "regex",
    "ebnf",
    "structural_tag",
)
GREEDY_BELOW = 1e-6
WORST = 5
CONTEXT_TOKENS = 12


class _Turn(Struct):
    start: int
    end: int
    sampling_params: dict[str, Any]
    adapter: str | None = None
    images: list[str] | None = None


class _Span(Struct):
    version: str
    start: int
    end: int
    through: str | None = None

    @property
    def label(self) -> str:
        return f"{self.version} to {self.through}" if self.through else self.version


class _Trajectory(Struct):
    id: str
    tokens: list[int]
    loss_mask: list[int]
    rollout_logp: list[float]
    weight_versions: list[_Span]
    turns: list[_Turn]


class Scorer(Protocol):
    applies_temperature: bool

    def score(self, ids: Sequence[int], temperatures: Sequence[float]) -> list[float]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class ModelScorer:
    applies_temperature = True

    def __init__(self, name: str, device: str | None, trust_remote_code: bool) -> None:
        from slime_router.text import weights

        self._model = load_model(name, trust_remote_code)
        self._weights, self._score = weights.load_weights(name, device, trust_remote_code), weights.score

    def score(self, ids: Sequence[int], temperatures: Sequence[float]) -> list[float]:
        if max(ids) >= self._model.vocab_size:
            raise RouterError(f"token id {max(ids)} is outside the vocabulary of {self._model.name}")
        return self._score(self._weights, ids, temperatures)

    def decode(self, ids: Sequence[int]) -> str:
        return self._model.encoder.vocabulary.decode(ids)


class WorkerScorer:
    applies_temperature = False  # SGLang scores at temperature 1, whatever it is asked.

    def __init__(self, url: str, http: httpx.Client) -> None:
        self._url, self._http = url, http
        self._highest_known = -1

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        try:
            response = self._http.post(self._url + path, json=body)
            if response.is_error:
                raise RouterError(f"{self._url}{path} answered {response.status_code}: {response.text[:300]}")
            return response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise RouterError(f"cannot score with {self._url}: {error}") from None

    def score(self, ids: Sequence[int], temperatures: Sequence[float]) -> list[float]:
        # An id outside the vocabulary would kill the worker, and has no text.
        if (highest := max(ids)) > self._highest_known:
            if not self.decode([highest]):
                raise RouterError(
                    f"token id {highest} is unknown to the worker's tokenizer; check this file with --model"
                )
            self._highest_known = highest
        body = {
            "input_ids": ids,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        return [entry[0] for entry in self._post("/generate", body)["meta_info"]["input_token_logprobs"][1:]]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._post("/detokenize", {"tokens": ids, "skip_special_tokens": False})["text"])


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


@dataclass
class Report:
    by_version: dict[str, Gaps] = field(default_factory=lambda: defaultdict(Gaps))
    worst: list[Gap] = field(default_factory=list)
    unjudged: Counter[str] = field(default_factory=Counter)  # Turns, by reason.
    examples: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @property
    def largest(self) -> float:
        return max((gaps.largest for gaps in self.by_version.values()), default=0.0)


def _temperature(turn: _Turn) -> float:
    temperature = turn.sampling_params.get("temperature")
    return 1.0 if temperature is None or temperature < GREEDY_BELOW else float(temperature)


def _obstacle(turn: _Turn, scorer: Scorer) -> str | None:
    params = turn.sampling_params
    if turn.images or turn.adapter:
        return "it had images" if turn.images else "it used a LoRA adapter"
    if used := [name for name in RESHAPING if params.get(name)] + ["repetition_penalty"] * (
        params.get("repetition_penalty") not in (None, 1)
    ):
        return f"it used {used[0]}"
    if _temperature(turn) != 1 and not scorer.applies_temperature:
        return "a worker scores only at temperature 1; use --model"
    return None


def _checked(row: Row, number: int) -> _Trajectory:
    try:
        found = msgspec.convert(row, _Trajectory)
    except msgspec.ValidationError as error:
        raise RouterError(f"row {number} is not from a JSONL or Parquet export: {error}") from None
    size = len(found.tokens)
    if not size == len(found.loss_mask) == len(found.rollout_logp) or min(found.tokens, default=-1) < 0:
        raise RouterError(
            f"row {number} needs tokens, none negative, and a loss_mask and rollout_logp of the same length"
        )
    for parts in (found.turns, found.weight_versions):
        if sum(sum(found.loss_mask[max(part.start, 1) : part.end]) for part in parts) != sum(found.loss_mask):
            raise RouterError(f"row {number} has a token with mask 1 outside its turns or its version spans")
    return found


def verify(rows: Iterable[Row], scorer: Scorer, only_version: str | None = None) -> Report:
    report = Report()
    for number, row in enumerate(rows, 1):
        found = _checked(row, number)
        temperatures, judged = [1.0] * len(found.tokens), set[int]()
        for index, turn in enumerate(found.turns, 1):
            positions = [at for at in range(turn.start, min(turn.end, len(found.tokens))) if found.loss_mask[at]]
            if positions and (reason := _obstacle(turn, scorer)):
                report.unjudged[reason] += 1
                report.examples[reason] = [*report.examples[reason], f"{found.id} turn {index}"][:WORST]
                continue
            judged.update(positions)
            for position in positions:
                temperatures[position] = _temperature(turn)
        spans = [span for span in found.weight_versions if only_version in (None, span.label)]
        wanted = [(span.label, at) for span in spans for at in range(span.start, span.end) if at in judged]
        scored = scorer.score(found.tokens, temperatures) if wanted else []
        for version, at in wanted:
            size, gaps = abs(scored[at - 1] - found.rollout_logp[at]), report.by_version[version]
            size = math.inf if math.isnan(size) else size
            gaps.tokens, gaps.total, gaps.largest = gaps.tokens + 1, gaps.total + size, max(gaps.largest, size)
            gap = Gap(
                size,
                found.id,
                at,
                found.rollout_logp[at],
                scored[at - 1],
                found.tokens[max(at - CONTEXT_TOKENS, 0) : at + 1],
            )
            (heapq.heappush if len(report.worst) < WORST else heapq.heappushpop)(report.worst, gap)
    report.worst.sort(reverse=True)
    return report
