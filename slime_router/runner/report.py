"""What a set of tasks has come to, over all its starts."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from slime_router.runner.episode import PASSING_REWARD
from slime_router.runner.journal import Journal
from slime_router.runner.task_set import TaskSet


class Pass(Struct):
    """Rewards and lengths are means. Those of the skipped tasks are from the last time that each ran."""

    number: int
    groups: int
    informative: int
    reward: float | None
    tokens: float | None
    skipped: int
    skipped_reward: float | None
    skipped_tokens: float | None


class Scores(Struct):
    """Every task counts once. Episodes of one task are alike, so the standard error is over tasks."""

    tasks: int
    episodes: int
    mean_reward: float | None
    standard_error: float | None
    pass_at: dict[int, float]  # The chance that one of k episodes has a reward of 1 or more.


class CurvePoint(Struct):
    """An episode counts under the last version that sampled in it."""

    version: str
    episodes: int
    mean_reward: float


class TaskResult(Struct):
    task: int  # From 1.
    task_id: Any
    rewards: list[float]
    weight_versions: list[list[str]]  # Of each episode.
    failed: int


class Report(Scores):
    failed_episodes: int
    failed_groups: int  # Those with no reward at all. The next start plays them again.
    passes: list[Pass]
    folder: str
    run: str = ""  # As each row's metadata has it.
    weight_versions: list[str] = []  # All that have sampled.
    by_version: list[CurvePoint] = []
    results: list[TaskResult] = []  # Only in an evaluation.

    @property
    def summary(self) -> str:
        mean, error = ("-" if value is None else f"{value:.3f}" for value in (self.mean_reward, self.standard_error))
        versions = self.weight_versions
        named = f"weight version {versions[0]}" if len(versions) == 1 else f"{len(versions)} weight versions"
        return (
            f"mean reward {mean}, standard error {error}, over {self.episodes} episodes of {self.tasks} tasks, {named}"
        )


class RunReport(Struct):
    train: dict[str, Report] = {}
    evaluate: dict[str, list[Report]] = {}  # Every evaluation that the run's folder has, the oldest first.


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """Unbiased, for a k of at most as many as there are rewards."""
    misses = sum(reward < PASSING_REWARD for reward in rewards)
    return 1 - math.comb(misses, k) / math.comb(len(rewards), k)


def scores(by_task: Iterable[Sequence[float]], group_size: int) -> Scores:
    sizes = sorted({2**power for power in range(group_size.bit_length())} | {group_size})
    chances: dict[int, float] = defaultdict(float)
    counted: dict[int, int] = defaultdict(int)
    tasks = episodes = 0
    mean = squares = 0.0
    for rewards in by_task:
        tasks, episodes = tasks + 1, episodes + len(rewards)
        difference = sum(rewards) / len(rewards) - mean
        mean += difference / tasks
        squares += difference**2 * (tasks - 1) / tasks
        for k in sizes:
            if k <= len(rewards):
                chances[k] += pass_at(k, rewards)
                counted[k] += 1
    error = math.sqrt(squares / (tasks - 1) / tasks) if tasks > 1 else None
    return Scores(
        tasks, episodes, mean if tasks else None, error, {k: chances[k] / counted[k] for k in sorted(counted)}
    )


def _results(journal: Journal) -> Iterator[TaskResult]:
    columns = "number + 1, json_extract(CAST(tasks.task AS TEXT), '$.id'), rewards, versions, failed"
    played = "groups JOIN tasks ON number = groups.task WHERE state IN ('done', 'failed')"
    for number, task_id, rewards, versions, failed in journal.rows(
        f"SELECT {columns} FROM {played} ORDER BY number, id"
    ):
        yield TaskResult(number, task_id, json.loads(rewards or "[]"), json.loads(versions or "[]"), failed)


def _curve(journal: Journal) -> tuple[list[str], list[CurvePoint]]:
    """Every version, and the mean reward under each, in the order in which their episodes ended."""
    seen: dict[str, None] = {}
    totals: dict[str, tuple[int, float]] = {}
    for row in journal.rows(
        "SELECT rewards, versions FROM groups WHERE state = 'done' AND versions NOT NULL ORDER BY finished"
    ):
        for reward, versions in zip(*map(json.loads, row), strict=True):
            seen |= dict.fromkeys(versions)
            for last in versions[-1:]:
                count, total = totals.get(last, (0, 0.0))
                totals[last] = count + 1, total + reward
    return list(seen), [CurvePoint(version, count, total / count) for version, (count, total) in totals.items()]


def report_of(journal: Journal, task_set: TaskSet, folder: Path) -> Report:
    """This reads the journal, and blocks."""
    done = journal.rows("SELECT task, rewards FROM groups WHERE state = 'done' ORDER BY task")
    by_task = (
        [one for _, data in rows for one in msgspec.json.decode(data)] for _, rows in groupby(done, lambda row: row[0])
    )
    found = scores(by_task, task_set.group_size)
    versions, curve = _curve(journal)
    run = journal.run()
    means = "count(*) FILTER ({0}), {1} avg(reward) FILTER ({0}), avg(tokens) FILTER ({0})"
    played = means.format("WHERE state = 'done'", "count(*) FILTER (WHERE informative),")
    skipped = means.format("WHERE state = 'skipped'", "")
    passes = [Pass(*row) for row in journal.rows(f"SELECT pass + 1, {played}, {skipped} FROM groups GROUP BY pass")]
    [failures] = journal.rows("SELECT coalesce(sum(failed), 0), count(*) FILTER (WHERE state = 'failed') FROM groups")
    return Report(
        found.tasks,
        found.episodes,
        found.mean_reward,
        found.standard_error,
        found.pass_at,
        failed_episodes=failures[0],
        failed_groups=failures[1],
        passes=passes,
        folder=str(folder),
        run=run.name if run else "",
        weight_versions=versions,
        by_version=curve,
        results=list(_results(journal)) if task_set.evaluate else [],
    )


def write_report(path: Path, report: Struct) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(msgspec.json.format(msgspec.json.encode(report)))


def keep_evaluation(folder: Path, report: Report) -> None:
    """Under a name that sorts by time, so that no evaluation replaces another."""
    write_report(folder / "evaluations" / f"{datetime.now(UTC):%Y%m%d-%H%M%S.%f}-{report.run}.json", report)


def kept_evaluations(folder: Path) -> list[Report]:
    """Without the results of their tasks."""
    files = sorted(folder.glob("evaluations/*.json"))
    return [replace(msgspec.json.decode(file.read_bytes(), type=Report), results=[]) for file in files]
