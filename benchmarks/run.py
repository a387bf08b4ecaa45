"""Running the chosen benchmarks."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown

from slime_router.server import raise_file_limit

from . import hits, lookup, overhead, report, scale
from .bench import Bench
from .corpus import Corpus

SUITES = {
    suite.__name__.replace("_", "-"): suite
    for suite in (
        *(hits.hit_rate, hits.routing, overhead.overhead, overhead.shards, lookup.lookup),
        *(scale.in_flight, scale.memory, scale.long_context, scale.experts, scale.stalls),
    )
}


def run(names: Sequence[str], model: str, out: Path, quick: bool, replay: Path | None) -> None:
    raise_file_limit()
    bench, console = Bench(Corpus(model), quick, replay), Console()
    for name in names:
        shown = len(bench.tables)
        with console.status(name):
            SUITES[name](bench)
        for table in list(bench.tables.items())[shown:]:
            console.print(Markdown(report.markdown(*table)))
        report.write(bench, out)
    if bench.targets:
        console.print(Markdown(report.markdown("Targets", report.target_rows(bench))))
    console.print(f"Tables, JSON and plots are in {out}.", markup=False)
