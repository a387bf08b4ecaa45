"""A rollout's trajectories: where each ends, with what status, and how a row describes its turns."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from radix.clock import seconds
from radix.trajectory import spans_of
from radix.turn import Path, Span, Turn
from slime_router.core.rows import Status
from slime_router.rollouts.model import Rollout

TRAINABLE: tuple[Status, ...] = ("completed", "truncated")
# What a trainer may want to know of a turn. The manual explains each.
Flag = Literal[
    "malformed_call",
    "continuation_refused",
    "forked",
    "image_left_out",
    "instructions_changed",
    "client_left",
    "raw_logprobs",
    "attachment_left_out",
    "grammar",
    "greedy",
]


def leaves(rollout: Rollout) -> dict[int, Status]:
    """The status of every turn that ends a trajectory: one whose reply no later prompt took up whole."""
    turns = _without_aborted_ends(rollout)
    links: dict[int, set[str]] = defaultdict(set)  # How each turn's children took it up.
    for turn in turns.values():
        links[turn.parent].add(turn.link)
    continued = {turn.parent for turn in rollout.turns.values()}
    resent = _resent(rollout, continued)

    def status(turn: Turn) -> Status:
        was_wanted = turn.id in continued or turn.choice or turn.id in rollout.rewards
        if (turn.id in resent and not was_wanted) or (rollout.replaced and not rollout.finished):
            return "abandoned"
        if turn.finish == "abort":
            return "aborted"
        if "cut" in links.get(turn.id, ()):
            return "trimmed"
        if turn.finish == "length":
            return "truncated"
        return "completed"

    ends = (turn for turn in turns.values() if "whole" not in links.get(turn.id, ()))
    return {turn.id: status(turn) for turn in ends}


def _without_aborted_ends(rollout: Rollout) -> dict[int, Turn]:
    """An episode that stops in the middle of a reply has still had the whole turns before it, and they must train.

    So its aborted end is left out where it is all that follows a whole turn. While the rollout is open and the client
    has not left, the reply may yet be resumed, and stays.
    """
    turns = rollout.turns
    if not any(turn.finish == "abort" for turn in turns.values()):
        return turns
    goes_on: set[int] = set()  # Turns from which a whole link leads to one that stays.
    dead_ends: set[int] = set()
    for turn in reversed(turns.values()):
        is_over = bool(rollout.finished) or "client_left" in turn.flags
        if turn.finish == "abort" and is_over and turn.id not in goes_on:
            dead_ends.add(turn.id)
        elif turn.link == "whole":
            goes_on.add(turn.parent)
    parents = {turn.parent for turn in turns.values() if turn.id not in dead_ends}
    left_out: set[int] = set()
    for turn in turns.values():
        if turn.id not in dead_ends or turn.id in parents or not turn.parent or turn.link != "whole":
            continue
        if turn.parent in left_out or (turn.parent not in dead_ends and turn.parent not in goes_on):
            left_out.add(turn.id)
    return {key: turn for key, turn in turns.items() if key not in left_out}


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


def replies_digest(rollout: Rollout) -> int:
    """Equal for rollouts that sampled the very same tokens."""
    sampled = b"".join(turn.sampled for turn in rollout.turns.values())
    return int.from_bytes(hashlib.blake2b(sampled, digest_size=7).digest())


def trajectory_id(rollout_id: int, turn_id: int) -> str:
    return f"{rollout_id:x}-{turn_id:x}"


def describe_versions(path: Path) -> list[dict[str, Any]]:
    """A row's `weight_versions`. An exact span has no `through`, and one of the first epoch has no `epoch`."""
    joined: list[Span] = []
    for span in spans_of(path):
        span = replace(span, adapter_load=0)  # A row says that of its turns.
        if joined and span == replace(joined[-1], start=joined[-1].end, end=span.end):
            joined[-1] = replace(joined[-1], end=span.end)
        else:
            joined.append(span)
    described = []
    for span in joined:
        fields: dict[str, Any] = {"version": span.version, "start": span.start, "end": span.end}
        if span.through:
            fields["through"] = span.through
        if span.kv_version:
            fields["kv_version"] = span.kv_version
        if span.epoch:
            fields["epoch"] = span.epoch
        described.append(fields)
    return described


def flags_of(turn: Turn) -> tuple[str, ...]:
    if turn.fork:
        return (*turn.flags, "forked")
    return turn.flags


def has_raw_logprobs(path: Path) -> bool:
    return any("raw_logprobs" in turn.flags for turn, _ in path)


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
    if turn.adapter and turn.spans and turn.spans[0].adapter_load:
        described["adapter_load"] = turn.spans[0].adapter_load
    if turn.media:
        described["images"] = list(turn.media)
    return described
