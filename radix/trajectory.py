"""From a rollout's turns to the tokens, masks and logprobs that a trainer reads."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from radix.clock import seconds
from radix.turn import ID_BYTES, Path, Rollout, Span, Turn

Status = Literal["completed", "truncated", "aborted", "trimmed", "abandoned"]
TRAINABLE: tuple[Status, ...] = ("completed", "truncated")


class Tokens(NamedTuple):
    """Arrays, since a Python object for each token of a long trajectory would stall an event loop."""

    ids: NDArray[np.uint32]
    logprobs: NDArray[np.float64]  # NaN where a token does not train.

    def mask(self, start: int, end: int) -> None:
        self.logprobs[start:end] = np.nan

    @property
    def trains(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.logprobs)

    def columns(self) -> dict[str, NDArray[Any]]:
        trains = self.trains
        logprobs = np.where(trains, self.logprobs, 0.0)
        return {"tokens": self.ids, "loss_mask": trains.view(np.uint8), "rollout_logp": logprobs}

    def lists(self) -> tuple[list[int], list[int], list[float]]:
        ids, mask, logprobs = (column.tolist() for column in self.columns().values())
        return ids, mask, logprobs


def flatten(path: Path, trained_elsewhere: Mapping[int, int] | None = None, rest: bytes = b"") -> Tokens:
    """A path's tokens, and then the packed ids `rest` as context.

    `trained_elsewhere` says, by turn id, how many of a turn's first sampled tokens another row trains.
    """
    packed = [part for turn, kept in path for part in (turn.context, turn.sampled[: kept * ID_BYTES])]
    ids = np.frombuffer(b"".join((*packed, rest)), "<u4")
    tokens = Tokens(ids, np.full(len(ids), np.nan))
    for turn, kept in path:
        first = (trained_elsewhere or {}).get(turn.id, 0)
        tokens.logprobs[turn.start + first : turn.start + kept] = turn.sampled_logprobs()[first:kept]
    return tokens


def spans_of(path: Path) -> Iterator[Span]:
    """The version spans of a path, over positions in its tokens."""
    for turn, kept in path:
        for span in turn.spans:
            end = min(span.end, kept)
            if span.start < end:
                yield replace(span, start=turn.start + span.start, end=turn.start + end)


def describe_versions(path: Path) -> list[dict[str, Any]]:
    """A row's `weight_versions`. An exact span has no `through`, and one of the first epoch has no `epoch`."""
    joined: list[Span] = []
    for span in spans_of(path):
        if joined and span == replace(joined[-1], start=joined[-1].end, end=span.end):
            joined[-1] = replace(joined[-1], end=span.end)
        else:
            joined.append(span)
    described = []
    for span in joined:
        fields: dict[str, Any] = {"version": span.version, "start": span.start, "end": span.end}
        if span.through:
            fields["through"] = span.through
        if span.epoch:
            fields["epoch"] = span.epoch
        described.append(fields)
    return described


def flags_of(turn: Turn) -> tuple[str, ...]:
    if turn.fork:
        return (*turn.flags, "forked")
    return turn.flags


def describe_turn(turn: Turn, kept: int) -> dict[str, Any]:
    described = {
        "start": turn.start,
        "end": turn.start + kept,
        "finish_reason": turn.finish,
        "sampling_params": msgspec.json.decode(turn.params),
        "logprobs_mode": turn.logprobs_mode,
        "model": turn.model or None,
        "agent": turn.agent or None,
        "time": seconds(turn.id),
        "flags": flags_of(turn),
    }
    if turn.adapter:
        described["adapter"] = turn.adapter
    if turn.media:
        described["images"] = list(turn.media)
    return described


class TopPSets(NamedTuple):
    """The tokens that top-p left to choose from at position `i` are `ids[offsets[i]:offsets[i + 1]]`."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]


def top_p_sets(path: Path, tokens: Tokens) -> TopPSets | None:
    """A position that does not train has an empty set. None if a worker did not report one that does."""
    trains = tokens.trains
    sizes = np.zeros(len(tokens.ids), np.int64)
    parts = [np.empty(0, np.uint32)]
    for turn, kept in path:
        wanted = trains[turn.start : turn.start + kept]
        if not wanted.any():
            continue
        if not turn.top_p_offsets:
            return None
        offsets = np.frombuffer(turn.top_p_offsets, "<u4")[: kept + 1].astype(np.int64)
        ids = np.frombuffer(turn.top_p_ids, "<u4")[: offsets[-1]]
        parts.append(ids[np.repeat(wanted, np.diff(offsets))])
        sizes[turn.start : turn.start + kept] = np.diff(offsets) * wanted
    return TopPSets(np.concatenate(parts), np.concatenate(([0], np.cumsum(sizes))))


def leaves(rollout: Rollout) -> dict[int, Status]:
    """The status of every turn that ends a trajectory: one whose reply no later prompt took up whole."""
    links: dict[int, set[str]] = defaultdict(set)  # How each turn's children took it up.
    for turn in rollout.turns.values():
        links[turn.parent].add(turn.link)

    resent = _resent(rollout, links)

    def status(turn: Turn) -> Status:
        was_wanted = turn.id in links or turn.choice or turn.id in rollout.rewards
        if (turn.id in resent and not was_wanted) or (rollout.replaced and not rollout.rewards):
            return "abandoned"
        if turn.finish == "abort":
            return "aborted"
        if "cut" in links.get(turn.id, ()):
            return "trimmed"
        if turn.finish == "length":
            return "truncated"
        return "completed"

    return {turn.id: status(turn) for turn in rollout.turns.values() if "whole" not in links.get(turn.id, ())}


def _resent(rollout: Rollout, continued: Container[int]) -> set[int]:
    """The turns whose request was sent again, and then got a reply that replaces theirs."""
    if not rollout.session:
        return set()
    places = Counter((turn.parent, turn.start) for turn in rollout.turns.values())
    alike = [turn for turn in rollout.turns.values() if places[turn.parent, turn.start] > 1]
    last_replaced = {}
    for turn in sorted(alike, key=lambda turn: turn.asked):
        if turn.id in continued or turn.retry:
            last_replaced[_request_of(turn)] = turn.asked
    if not last_replaced:
        return set()
    return {turn.id for turn in alike if last_replaced.get(_request_of(turn), 0) > turn.asked}


def _request_of(turn: Turn) -> tuple[object, ...]:
    return turn.parent, turn.kept, turn.context, turn.params, turn.adapter, turn.media


def trajectory_id(rollout_id: int, turn_id: int) -> str:
    return f"{rollout_id:x}-{turn_id:x}"
