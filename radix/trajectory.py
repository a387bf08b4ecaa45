"""From a rollout's turns to the rows that a trainer reads."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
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
                yield Span(span.version, span.epoch, turn.start + span.start, turn.start + min(span.end, kept))


def flatten(path: Path, trained_elsewhere: Callable[[Turn], int] = lambda turn: 0, rest: bytes = b"") -> Tokens:
    """A path's tokens, and then the packed ids `rest` as context.

    `trained_elsewhere` says how many of a turn's first sampled tokens another row trains.
    """
    packed = [part for turn, kept in path for part in (turn.context, turn.sampled[: kept * ID_BYTES])]
    ids = np.frombuffer(b"".join((*packed, rest)), "<u4")
    found = Tokens(ids, np.full(len(ids), np.nan), [])
    for turn, kept in path:
        taken = trained_elsewhere(turn)
        found.logprobs[turn.start + taken : turn.start + kept] = turn.sampled_logprobs()[taken:kept]
    for span in spans_of(path):
        last = found.weight_versions[-1] if found.weight_versions else None
        if last and (last["version"], last["end"]) == (span.version, span.start):
            last["end"] = span.end
        else:
            found.weight_versions.append({"version": span.version, "start": span.start, "end": span.end})
    return found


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
