"""Running the chosen benchmarks."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
from rich.console import Console

from slime_router.core.open_files import raise_file_limit

from . import (
    capacity,
    engines,
    hits,
    lone,
    lookup,
    overhead,
    overload,
    path,
    reading,
    real_step,
    report,
    runner,
    scale,
    sessions,
    step,
    streams,
    trees,
    viewer,
    with_sglang,
)
from .bench import Bench, Row
from .corpus import Corpus

SUITES = {
    suite.__name__.replace("_", "-"): suite
    for suite in (
        *(hits.hit_rate, hits.routing, overhead.overhead, overhead.shards, engines.engines, lookup.lookup),
        *(scale.in_flight, overload.overload, scale.memory, scale.long_context, scale.experts, scale.stalls),
        *(runner.runner, sessions.sessions, step.step, streams.streams, trees.storage, trees.trees, viewer.viewer),
        *(lone.lone_turn, path.path, with_sglang.with_sglang, reading.reading, capacity.capacity, real_step.real_step),
    )
}


def _stolen_percent(before: Any, after: Any) -> float:
    """On a virtual machine, a busy host slows everything and makes two processes dearer than one. Linux reports it."""
    stolen = getattr(after, "steal", 0) - getattr(before, "steal", 0)
    return round(float(100 * stolen / max(sum(after) - sum(before), 0.01)), 1)


@contextmanager
def _stores_in(folder: Path) -> Iterator[None]:
    """A router's default store outlives it, and the benchmarks' stores are of no use afterwards."""
    with tempfile.TemporaryDirectory(dir=folder) as state, mock.patch.dict(os.environ, XDG_STATE_HOME=state):
        yield


def run(names: Sequence[str], model: str, out: Path, **options: Any) -> None:
    """`options` are those of `Bench`."""
    raise_file_limit()
    bench, console = Bench(Corpus(model), **options), Console()
    host: list[Row] = []
    for name in names:
        shown, before = len(bench.tables), psutil.cpu_times()
        with console.status(name), _stores_in(out.absolute()):
            SUITES[name](bench)
        for table in list(bench.tables.items())[shown:]:
            console.print(report.for_terminal(*table))
        host.append({"suite": name, "CPU time taken by the host, %": _stolen_percent(before, psutil.cpu_times())})
        report.write(bench, out, host)
    if bench.targets:
        console.print(report.for_terminal("Targets", report.target_rows(bench)))
    console.print(f"Tables, JSON and plots are in {out}.", markup=False)
