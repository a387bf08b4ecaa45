"""A rollout as one line of the viewer's list, with what the health page adds up."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import msgspec
import numpy as np

from radix.clock import seconds
from radix.spelling import Vocabulary
from radix.turn import Span, Turn
from slime_router.core.fields import value_at
from slime_router.core.versions import DEFAULT, MAX_KNOWN, Versions, number_of
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.pages.rows import PlannedRow, RowMaker
from slime_router.rollouts.training import masked_turns
from slime_router.rollouts.trajectories import TRAINABLE, flags_of, replies_digest

PREVIEW_TOKENS = 16
# Why a sampled token is in no row of a default export, or has mask 0 there.
UNTRAINED = ("masked", "left_out", "trimmed", "abandoned", "aborted", "failed", "evaluation")
SEPARATOR = "\x1f"


class Summary(NamedTuple):
    """Its fields are the catalog's columns. A set of names is one text, with `SEPARATOR` around each."""

    id: int
    session: str
    group_id: str | None
    train: bool
    reward: float | None
    least_reward: float | None
    most_reward: float | None
    statuses: str
    flags: str
    models: str
    versions: str  # With their epochs.
    version: str  # The newest. Without a turn it is the one that it was opened under, if any.
    epoch: int
    version_order: float
    staleness: float
    turns: int
    trajectories: int
    length: int
    sampled: int
    truncated: bool
    time: float
    metadata: str
    task_set: str  # As a run file names it.
    preview: str
    outcome: str | None
    parts: str | None  # JSON: the mean of each over the rows that train.
    trains: bool  # It has a reward, and a row that a trainer gets.
    replies: int
    masked: int
    left_out: int
    trimmed: int
    abandoned: int
    aborted: int
    failed: int
    evaluation: int


def version_label(span: Span) -> str:
    return _label(f"{span.version} to {span.through}" if span.through else span.version, span.epoch)


def _label(version: str, epoch: int) -> str:
    return f"{version} (epoch {epoch})" if epoch else version


def all_rows(rollout: Rollout, vocabulary: Vocabulary) -> tuple[RowMaker, list[PlannedRow]]:
    """As `/trajectories` gives them, even for a rollout that it leaves out."""
    maker = RowMaker(Filter(train=rollout.labels.train), vocabulary)
    if rollout.failed:
        maker = RowMaker(Filter(session_id=rollout.session), vocabulary)
    return maker, maker.plan(rollout).rows


def why_not_exported(rollout: Rollout, row: PlannedRow) -> str | None:
    if rollout.failed:
        return "failed"
    if not rollout.labels.train:
        return "evaluation"
    return None if row.status in TRAINABLE else row.status


def trained_rewards(rollout: Rollout, rows: list[PlannedRow]) -> list[float]:
    """The rewards of the rows that a trainer gets. If it gets none, those that the rollout was given."""
    rewards = [row.reward.value for row in rows if row.reward and row.status in TRAINABLE]
    return rewards or [reward.value for reward in rollout.rewards.values()]


def mean_or_none(rewards: list[float]) -> float | None:
    return fmean(rewards) if rewards else None


def _untrained(rollout: Rollout, rows: list[PlannedRow]) -> Counter[str]:
    causes = Counter({"left_out": sum(turn.length for turn in rollout.turns.values())})
    masked = masked_turns(rollout)
    for row in rows:
        cause = why_not_exported(rollout, row)
        for turn, kept in row.path(rollout):
            own = turn.sampled_logprobs()[(row.trained_elsewhere or {}).get(turn.id, 0) : kept]
            causes["left_out"] -= len(own)
            causes[cause or "masked"] += len(own) if cause or turn.id in masked else int(np.isnan(own).sum())
    return causes


def joined(names: Iterable[str]) -> str:
    return SEPARATOR + "".join(name + SEPARATOR for name in dict.fromkeys(names) if name)


def _staleness(spans: list[Span]) -> float:
    """The updates between its oldest token and its newest."""
    names = {name for span in spans for name in (span.version, span.newest)}
    numbers = [0 if name == DEFAULT else number_of(name) for name in names]
    known = [number for number in numbers if number is not None]
    if len(known) < len(numbers):
        return len(names) - 1
    return max(known, default=0) - min(known, default=0)


def _order_of(span: Span, versions: Versions) -> float:
    """Within its epoch. A name comes just after the numbers that were seen before it."""
    _, number, sighting = versions.rank(span.newest, span.epoch)
    return max(number, -1) + sighting / (10 * MAX_KNOWN)


def _mean_parts(rows: list[PlannedRow]) -> str | None:
    given = [row.reward.parts or {} for row in rows if row.reward and row.status in TRAINABLE]
    means = {name: fmean(parts[name] for parts in given if name in parts) for name in set().union(*given)}
    return msgspec.json.encode(means).decode() if means else None


def summarise(rollout: Rollout, versions: Versions, vocabulary: Vocabulary) -> Summary:
    turns, (_, rows), labels = list(rollout.turns.values()), all_rows(rollout, vocabulary), rollout.labels
    rewards = [row.reward.value for row in rows if row.reward] or trained_rewards(rollout, rows)
    exported = [row.reward.value for row in rows if row.reward and row.status in TRAINABLE]
    spans = [span for turn in turns for span in turn.spans]
    newest = spans[-1] if spans else Span(*(rollout.opened_under or ("", 0)), 0, 0)
    untrained = _untrained(rollout, rows)
    return Summary(
        id=rollout.id,
        session=rollout.session,
        group_id=None if labels.group_id is None else str(labels.group_id),
        train=labels.train,
        reward=mean_or_none(trained_rewards(rollout, rows)),
        least_reward=min(exported or rewards, default=None),
        most_reward=max(exported or rewards, default=None),
        statuses=joined(["failed"] if rollout.failed else sorted(row.status for row in rows)),
        flags=joined(flag for turn in turns for flag in flags_of(turn)),
        models=joined(turn.model for turn in turns),
        versions=joined(_label(name, span.epoch) for span in spans for name in (span.version, span.newest)),
        version=_label(newest.newest, newest.epoch),
        epoch=newest.epoch,
        version_order=_order_of(newest, versions) if newest.version else -2,
        staleness=_staleness(spans),
        turns=len(turns),
        trajectories=len(rows),
        length=max((turn.end for turn in turns), default=0),
        sampled=sum(turn.length for turn in turns),
        truncated=any(row.status == "truncated" for row in rows),
        time=seconds(turns[-1].id if turns else rollout.id),
        metadata=labels.metadata.decode(),
        task_set=str(value_at(msgspec.json.decode(labels.metadata), "task_set") or ""),
        preview=_ending(turns[-1], vocabulary) if turns else "",
        outcome=rollout.outcome,
        parts=_mean_parts(rows),
        trains=bool(rollout.finished and exported),
        replies=replies_digest(rollout),
        **{cause: untrained[cause] for cause in UNTRAINED},
    )


def _ending(turn: Turn, vocabulary: Vocabulary) -> str:
    """That is where the answer is."""
    ids = turn.sampled_ids(max(turn.length - PREVIEW_TOKENS, 0))
    return vocabulary.decode(ids, True).rpartition("</think>")[2].strip()
