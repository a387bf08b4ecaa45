"""What `run` shows: its progress while it lasts, and its report."""

import asyncio
import logging
from collections.abc import Callable
from statistics import fmean

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from slime_router.runner import Report
from slime_router.runner.tally import Tally

REFRESH_SECONDS = 0.25
LINE_SECONDS = 10
MOST_PASSES_SHOWN = 20


class ConsoleHandler(logging.Handler):
    """Prints above the live display. A message may quote a command's output, which must not steer the terminal."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(printable(self.format(record)))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


def summary(tally: Tally) -> str:
    counts = {"skipped": tally.skipped, "timed out": tally.timeouts, "crashed": tally.crashes}
    parts = [f"recent reward {fmean(tally.recent):.3f}"] if tally.recent else []
    parts += [f"{tally.running} running", f"{tally.failed} failed"]
    parts += [f"{count} {name}" for name, count in counts.items() if count]
    if tally.waiting_for:
        parts.append(f"waiting for {tally.waiting_for}")
    return ", ".join(parts)


async def show_progress(console: Console, current: Callable[[], Tally]) -> None:
    """Until it is cancelled."""
    while not console.is_terminal:
        await asyncio.sleep(LINE_SECONDS)
        tally = current()
        console.print(f"{tally.done}/{tally.total} groups, {summary(tally)}")
    columns = BarColumn(20), MofNCompleteColumn(), "groups", TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True) as progress:
        bar = progress.add_task("", total=None)
        while True:
            tally = current()
            progress.update(bar, total=tally.total or None, completed=tally.done, description=summary(tally))
            await asyncio.sleep(REFRESH_SECONDS)


def _number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def show_report(console: Console, report: Report, *, evaluates: bool) -> None:
    if not evaluates:
        console.print(_by_pass(report))
    counts = f"{report.episodes} episodes of {report.tasks} tasks"
    console.print(
        f"mean reward {_number(report.mean_reward)}, standard error {_number(report.standard_error)}, over {counts}"
    )
    if evaluates:
        console.print(", ".join(f"pass@{k} {chance:.3f}" for k, chance in report.pass_at.items()))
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
