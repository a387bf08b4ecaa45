"""From a rollout's turns to the rows that a trainer reads."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from radix.resident import Path
from radix.turn import ID_BYTES, Rollout, Span, Turn

Status = Literal["completed", "truncated", "aborted", "trimmed", "abandoned"]
TRAINABLE: tuple[Status, ...] = ("completed", "truncated")


class Tokens(NamedTuple):
    """Arrays, since a Python object for each token of a long trajectory would stall an event loop."""

    ids: NDArray[np.uint32]
    logprobs: NDArray[np.float64]  # NaN where a token does not train.
    weight_versions: list[dict[str, Any]]

    def mask(self, start: int, end: int) -> None:
        self.logprobs[start:end] = np.nan

    def columns(self) -> dict[str, NDArray[Any]]:
        trains = ~np.isnan(self.logprobs)
        logprobs = np.where(trains, self.logprobs, 0.0)
        return {"tokens": self.ids, "loss_mask": trains.view(np.uint8), "rollout_logp": logprobs}

    def lists(self) -> tuple[list[int], list[int], list[float]]:
        ids, mask, logprobs = (column.tolist() for column in self.columns().values())
        return ids, mask, logprobs


def spans_of(path: Path) -> Iterator[Span]:
    """The version spans of a path, over positions in its tokens."""
    for turn, kept in path:
        for span in turn.spans:
            if span.start < min(span.end, kept):
                yield replace(span, start=turn.start + span.start, end=turn.start + min(span.end, kept))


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


def flatten(path: Path, trained_elsewhere: Callable[[Turn], int] = lambda turn: 0, rest: bytes = b"") -> Tokens:
    """A path's tokens, and then the packed ids `rest` as context.

    `trained_elsewhere` says how many of a turn's first sampled tokens another row trains.
    """
    packed = [part for turn, kept in path for part in (turn.context, turn.sampled[: kept * ID_BYTES])]
    ids = np.frombuffer(b"".join((*packed, rest)), "<u4")
    found = Tokens(ids, np.full(len(ids), np.nan), describe_versions(path))
    for turn, kept in path:
        taken = trained_elsewhere(turn)
        found.logprobs[turn.start + taken : turn.start + kept] = turn.sampled_logprobs()[taken:kept]
    return found


def top_p_sets(path: Path, tokens: Tokens) -> tuple[NDArray[np.uint32], NDArray[np.int64]] | None:
    """The tokens that top-p kept at each position, joined, and their offsets. One that does not train has none.

    None if the worker did not report them for every token that trains.
    """
    trains = ~np.isnan(tokens.logprobs)
    sizes = np.zeros(len(tokens.ids), np.int64)
    kept_ids = [np.empty(0, np.uint32)]
    for turn, kept in path:
        wanted = trains[turn.start : turn.start + kept]
        if not wanted.any():
            continue
        if not turn.top_p_offsets:
            return None
        offsets = np.frombuffer(turn.top_p_offsets, "<u4")[: kept + 1].astype(np.int64)
        ids = np.frombuffer(turn.top_p_ids, "<u4")[: offsets[-1]]
        kept_ids.append(ids[np.repeat(wanted, np.diff(offsets))])
        sizes[turn.start : turn.start + kept] = np.diff(offsets) * wanted
    return np.concatenate(kept_ids), np.concatenate(([0], np.cumsum(sizes)))


def known_expert_rows(turn: Turn, kept: int) -> int:
    """For how many positions of a path that keeps `kept` of this turn's tokens the routed experts are recorded."""
    return min(turn.start + kept, turn.end - 1) if turn.experts else 0


def expert_row_bytes(turn: Turn) -> int:
    return len(turn.experts) // (turn.end - 1 - turn.experts_start)


def expert_rows(path: Path, start: int, end: int) -> list[memoryview]:
    """The routed experts of positions `start:end`, in pieces. Each turn holds only those that its parent lacked."""
    pieces = []
    for turn, _ in reversed(path):
        if end <= start:
            break
        if turn.experts_start < end:
            size, first = expert_row_bytes(turn), max(start, turn.experts_start)
            pieces.append(
                memoryview(turn.experts)[(first - turn.experts_start) * size : (end - turn.experts_start) * size]
            )
            end = first
    return pieces[::-1]


def path_to(rollout: Rollout, leaf: Turn) -> Path:
    path = [(leaf, leaf.length)]
    while (turn := path[-1][0]).parent:
        path.append((rollout.turns[turn.parent], turn.kept))
    return path[::-1]


def leaves(rollout: Rollout) -> dict[int, Status]:
    """The status of every turn that ends a trajectory: one whose reply no later prompt took up whole."""
    links: dict[int, set[str]] = defaultdict(set)
    for turn in rollout.turns.values():
        links[turn.parent].add(turn.link)

    def request(turn: Turn) -> tuple[object, ...]:
        return turn.parent, turn.kept, turn.context, turn.params, turn.adapter, turn.media

    last_continued: dict[tuple[object, ...], int] = {}
    if rollout.session:
        for turn in sorted(rollout.turns.values(), key=lambda turn: turn.asked):
            if turn.id in links:
                last_continued[request(turn)] = turn.asked

    def status(turn: Turn) -> Status:
        own = links.get(turn.id, ())
        resent = last_continued.get(request(turn), 0) > turn.asked
        if resent and not own and not turn.choice and turn.id not in rollout.rewards:
            return "abandoned"
        if turn.finish == "abort":
            return "aborted"
        if "cut" in own:
            return "trimmed"
        return "truncated" if turn.finish == "length" else "completed"

    return {turn.id: status(turn) for turn in rollout.turns.values() if "whole" not in links.get(turn.id, ())}


def trajectory_id(rollout_id: int, turn_id: int) -> str:
    return f"{rollout_id:x}-{turn_id:x}"


def describe_turn(turn: Turn, kept: int) -> dict[str, Any]:
    described = {
        "start": turn.start,
        "end": turn.start + kept,
        "finish_reason": turn.finish,
        "sampling_params": msgspec.json.decode(turn.params),
    }
    if turn.adapter:
        described["adapter"] = turn.adapter
    if turn.media:
        described["images"] = list(turn.media)
    return described
