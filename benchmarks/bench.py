"""What every benchmark works with: processes to measure, and a place for results."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil

from slime_router.cli import launch
from slime_router.core.children import python_command
from slime_router.core.errors import RouterError

from .corpus import Corpus
from .load import Workload, play
from .qwen import qwen_folder

Row = dict[str, Any]
T = TypeVar("T")


@dataclass
class Target:
    measure: str
    measured: float
    limit: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.measured >= self.limit if self.at_least else self.measured <= self.limit


def cpu_seconds(process: launch.Process) -> float:
    """Of all its threads and descendants."""
    parent = psutil.Process(process.child.pid)
    return sum(sum(member.cpu_times()[:2]) for member in (parent, *parent.children(recursive=True)))


def rss(process: launch.Process) -> int:
    return int(psutil.Process(process.child.pid).memory_info().rss)


def get(process: launch.Process, path: str) -> Any:
    return httpx.get(process.url + path, trust_env=False, timeout=600).raise_for_status().json()


def require_recorded(router: launch.Process, turns: int) -> Row:
    """A router that recorded less than everything would look cheaper than it is."""
    stats: Row = get(router, "/stats")
    if stats["turns"] != turns or any(stats["tokens_masked"].values()) or stats["text_mismatches"]:
        raise RouterError(f"the router did not record all {turns} turns as trainable: {stats}")
    return stats


@dataclass
class Bench:
    corpus: Corpus
    quick: bool = False
    replay: Path | None = None
    mockers: Sequence[str] = ()
    sglang: str = ""  # A command that starts it.
    workers: Sequence[str] = ()  # Real ones.
    tables: dict[str, list[Row]] = field(default_factory=dict)
    series: dict[str, list[Row]] = field(default_factory=dict)  # Too long to print; they are plotted.
    targets: list[Target] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.seeds = itertools.count()

    def in_several_scripts(self) -> "Bench":
        """With the same place for results, on a Qwen tokenizer and text that is not all ASCII."""
        model = self.corpus.model.name if self.quick else qwen_folder().name
        return replace(self, corpus=Corpus(model, has_scripts=True))

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def variants(self, full: Sequence[T]) -> Sequence[T]:
        """Each starts processes of its own, which is most of a quick run's time. So that takes only the last."""
        return full[-1:] if self.quick else full

    def target(self, measure: str, measured: float, limit: float, at_least: bool = False) -> None:
        self.targets.append(Target(measure, measured, limit, at_least))

    def module(self, name: str, *arguments: object) -> launch.Process:
        return launch.Process(python_command(f"{__package__}.{name}", *arguments))

    def worker(self, cache_tokens: int = 0, *flags: object) -> launch.Process:
        scripts = ["--scripts"] * self.corpus.has_scripts
        return self.module("worker", self.corpus.model.name, cache_tokens, *scripts, *flags)

    def router(
        self, workers: Sequence[launch.Process], *flags: object, ports: int = 1, **options: Any
    ) -> launch.Process:
        """`options` are for `Popen`."""
        urls = [worker.wait().url for worker in workers]
        model = ("--hf-checkpoint", self.corpus.model.name)
        return launch.slime_router(
            "serve", *model, "--worker-urls", *urls, *flags, port=launch.free_port(ports), **options
        )

    def play(self, workload: Workload, url: str | Callable[[str], str]) -> list[float]:
        return asyncio.run(play(self.corpus, workload, url, next(self.seeds)))

    def warm_up(self, workload: Workload, url: str | Callable[[str], str]) -> int:
        self.play(
            short := replace(workload, clients=min(workload.clients, 64), rollouts=1, delay=0, first_delay=0), url
        )
        return short.total

    def cpu_ms(self, process: launch.Process, workload: Workload, url: Callable[[str], str] | None = None) -> float:
        """For each turn."""
        before = cpu_seconds(process)
        self.play(workload, url or process.url)
        return 1000 * (cpu_seconds(process) - before) / workload.total
