"""What a run has come to, over all its starts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import msgspec
from msgspec import Struct

from slime_router.runner.episode import PASSING_REWARD
from slime_router.runner.journal import Journal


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


class Report(Scores):
    failed_episodes: int
    failed_groups: int  # Those with no reward at all. The next start plays them again.
    passes: list[Pass]
    folder: str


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


def report_of(journal: Journal, group_size: int, folder: Path) -> Report:
    """This reads the journal, and blocks."""
    done = journal.rows("SELECT task, rewards FROM groups WHERE state = 'done' ORDER BY task")
    by_task = (
        [one for _, data in rows for one in msgspec.json.decode(data)] for _, rows in groupby(done, lambda row: row[0])
    )
    found = scores(by_task, group_size)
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
    )
