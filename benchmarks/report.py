"""Results as Markdown tables, JSON and plots."""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.table import Column, Table

from .bench import Bench, Row


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def markdown(title: str, rows: list[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([_cell(value) for value in row.values()] for row in rows)]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def for_terminal(title: str, rows: list[Row]) -> Table:
    """Where it is too wide, the columns of numbers give way, so that no name is cut."""
    columns = (Column(name, overflow="fold", no_wrap=isinstance(value, str)) for name, value in rows[0].items())
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(_cell, row.values()))
    return table


def target_rows(bench: Bench) -> list[Row]:
    return [
        {
            "measure": t.measure,
            "measured": t.measured,
            "target": f"{'≥' if t.at_least else '≤'} {t.limit:g}",
            "met": t.met,
        }
        for t in bench.targets
    ]


@contextmanager
def _plot(path: Path, title: str, x_label: str, y_label: str) -> Iterator[Any]:
    figure = Figure((7, 3.6), 110, layout="constrained")
    axes = figure.subplots()
    yield axes
    axes.set(title=title, xlabel=x_label, ylabel=y_label, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def _groups(rows: list[Row], key: str) -> dict[str, list[Row]]:
    return {name: [row for row in rows if row[key] == name] for name in dict.fromkeys(row[key] for row in rows)}


def _plots(bench: Bench, folder: Path) -> None:
    if rows := bench.tables.get("Overhead"):
        with _plot(folder / "overhead.png", "Proxy CPU, 16 turns of 512 + 512 tokens", "callers", "ms a turn") as axes:
            kinds = list(_groups(rows, "callers"))
            for index, (proxy, own) in enumerate(_groups(rows, "proxy").items()):
                places = [kinds.index(row["callers"]) + 0.22 * (index - 1) for row in own]
                axes.bar_label(axes.bar(places, [row["CPU ms a turn"] for row in own], 0.2, label=proxy), fmt="%.2f")
            axes.set_xticks(range(len(kinds)), kinds)
            axes.margins(y=0.4)
    for title, rows in bench.series.items():
        if title.startswith("Memory"):
            with _plot(folder / "memory.png", title, "traffic, in cache sizes", "RSS, MB") as axes:
                for kind, own in _groups(rows, "callers").items():
                    axes.plot(
                        [row["traffic, in cache sizes"] for row in own], [row["RSS MB"] for row in own], label=kind
                    )
        else:
            with _plot(
                folder / "hit-rate.png", f"{title}; dotted is the ideal", "--max-cache-mb", "prompt tokens reused"
            ) as axes:
                for name, own in _groups(rows, "workload").items():
                    sizes = [f"{row['cache MB']:g}" for row in own]
                    [line] = axes.plot(sizes, [row["tokens"] for row in own], "o-", label=name)
                    axes.plot(sizes, [row["ideal tokens"] for row in own], ":", color=line.get_color())


def write(bench: Bench, folder: Path, host: list[Row]) -> None:
    tables = bench.tables | {"Host": host} | ({"Targets": target_rows(bench)} if bench.targets else {})
    machine = {"platform": platform.machine(), "cores": os.cpu_count(), "python": platform.python_version()}
    content = {"machine": machine, "model": bench.corpus.model.name, "quick": bench.quick} | tables | bench.series
    (folder / "results.json").write_text(json.dumps(content, indent=1))
    (folder / "results.md").write_text("\n".join(markdown(*table) for table in tables.items()), encoding="utf-8")
    _plots(bench, folder)
