"""What `run` shows: its progress while it lasts, and its report."""

import asyncio
import logging
from statistics import fmean

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from slime_router.runner import Report
from slime_router.runner.report import RunReport
from slime_router.runner.run import Run

REFRESH_SECONDS = 0.25
LINE_SECONDS = 10
MOST_PASSES_SHOWN = 20
COUNTS = {"failed": "failed", "skipped": "skipped", "timed out": "timeouts", "crashed": "crashes"}


class ConsoleHandler(logging.Handler):
    """Prints above the live display. A message may quote a command's output, which must not steer the terminal."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(printable(self.format(record)))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


def summary(run: Run) -> str:
    tallies = {play.context.task_set.name: play.context.tally for play in run.plays if play.is_active}
    parts = [f"{name or 'recent'} reward {fmean(tally.recent):.3f}" for name, tally in tallies.items() if tally.recent]
    parts.append(f"{run.limiter.running if run.limiter else 0} running")
    for words, count in COUNTS.items():
        if total := sum(getattr(tally, count) for tally in tallies.values()):
            parts.append(f"{total} {words}")
    if run.waiting_for:
        parts.append(f"waiting for {run.waiting_for}")
    return ", ".join(parts)


def _groups(run: Run) -> tuple[int, int]:
    """Those that are done, and all."""
    tallies = [play.context.tally for play in run.plays if play.is_active]
    return sum(tally.done for tally in tallies), sum(tally.total for tally in tallies)


async def show_progress(console: Console, run: Run) -> None:
    """Until it is cancelled."""
    while not console.is_terminal:
        await asyncio.sleep(LINE_SECONDS)
        done, total = _groups(run)
        console.print(f"{done}/{total} groups, {summary(run)}")
    columns = BarColumn(20), MofNCompleteColumn(), "groups", TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("", total=None)
        while True:
            done, total = _groups(run)
            progress.update(bar, total=total or None, completed=done, description=summary(run))
            await asyncio.sleep(REFRESH_SECONDS)


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def show_report(console: Console, report: RunReport) -> None:
    for name, trained in report.train.items():
        console.print(*filter(None, [name and f"training on {name}", _by_pass(trained)]))
        _show_one(console, trained)
    for name, evaluations in report.evaluate.items():
        if name:
            console.print(f"evaluations on {name}")
        for one in evaluations[-MOST_PASSES_SHOWN:]:
            _show_one(console, one)
            console.print(", ".join(f"pass@{k} {chance:.3f}" for k, chance in one.pass_at.items()))


def _show_one(console: Console, report: Report) -> None:
    console.print(printable(report.summary))
    for point in report.by_version[-MOST_PASSES_SHOWN:] if len(report.weight_versions) > 1 else ():
        console.print(printable(f"  version {point.version}: {point.mean_reward:.3f} over {point.episodes} episodes"))
    if report.failed_episodes:
        console.print(f"{report.failed_episodes} episodes failed and are not counted; see {report.folder}/failed")
    if report.failed_groups:
        console.print(f"{report.failed_groups} groups failed whole; the same command plays them again")


def _by_pass(report: Report) -> Table:
    has_skipped = any(one.skipped for one in report.passes)
    table = Table("pass", "groups", "informative", "reward", "tokens", box=box.SIMPLE_HEAD, show_edge=False)
    for name in ("skipped", "their reward", "their tokens") if has_skipped else ():
        table.add_column(name)
    for one in report.passes[-MOST_PASSES_SHOWN:]:
        cells = [str(one.number), str(one.groups), str(one.informative), _number(one.reward), _number(one.tokens, 0)]
        if has_skipped:
            cells += [str(one.skipped), _number(one.skipped_reward), _number(one.skipped_tokens, 0)]
        table.add_row(*cells)
    return table
