"""What happens with many requests, much traffic, long contexts and routed experts."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from statistics import median

from slime_router.cli import launch
from slime_router.core.children import python_command
from slime_router.core.config import MB
from slime_router.core.errors import RouterError

from .bench import Bench, Row, cpu_seconds, get, require_recorded, rss
from .load import Kind, Workload, connect, play, post

KINDS: tuple[Kind, ...] = ("ids", "text")


async def _meanwhile(main: Awaitable[object], *others: Callable[[], Awaitable[object]]) -> None:
    """Repeat each of `others` until `main` is done."""
    done = asyncio.ensure_future(main)

    async def repeat(other: Callable[[], Awaitable[object]]) -> None:
        while not done.done():
            await other()

    await asyncio.gather(done, *map(repeat, others))


async def _slowest_control(bench: Bench, workload: Workload, url: str) -> list[float]:
    waits: list[float] = []

    async def control() -> None:
        await asyncio.sleep(0.5)
        began = time.perf_counter()
        (await http.get(url + "/health", raise_for_status=True)).release()
        waits.append((middle := time.perf_counter()) - began)
        await post(http, url + "/abort_request", b'{"rid": "none"}')
        waits.append(time.perf_counter() - middle)

    async with connect() as http:
        await _meanwhile(play(bench.corpus, workload, url, next(bench.seeds)), control)
    return waits


def in_flight(bench: Bench) -> None:
    """The worker holds each request for seconds, so they are all in flight together."""
    rows, clients = [], bench.size(4096, 128)
    for kind in bench.variants(KINDS):
        few = Workload(kind, turns=bench.size(16, 4), rollouts=bench.size(4, 1))
        many = replace(few, clients=clients, rollouts=1, delay=clients / 800, first_delay=clients / 800)
        with bench.worker() as worker, bench.router([worker]) as router:
            played = bench.warm_up(few, router.wait().url) + few.total + many.total
            at_64, before = bench.cpu_ms(router, few), cpu_seconds(router)
            waits = asyncio.run(_slowest_control(bench, many, router.url))
            crowded = 1000 * (cpu_seconds(router) - before) / many.total
            require_recorded(router, played)
            rows.append(
                {
                    "callers": kind,
                    "most at the worker": get(worker, "/counts")["most_running"],
                    "CPU ms at 64": at_64,
                    f"CPU ms at {clients}": crowded,
                    "control p50 ms": 1000 * median(waits),
                    "control max ms": 1000 * max(waits),
                }
            )
        bench.target(f"CPU a turn with {clients} in flight, {kind}, over 64", crowded / at_64, 2)
    bench.tables["Requests in flight"] = rows


def memory(bench: Bench) -> None:
    rows, cache_mb = [], bench.size(64, 2)
    for kind in bench.variants(KINDS):
        workload = Workload(kind, clients=bench.size(64, 4))
        with bench.worker() as worker, bench.router([worker]) as router:
            empty = rss(router.wait())
            bench.play(plenty := replace(workload, rollouts=bench.size(32, 1)), router.url)
            tokens = require_recorded(router, plenty.total)["memory"]["tokens"]
            bench.target(f"RSS bytes for each stored token, {kind}", (rss(router) - empty) / tokens, 20)
        with bench.worker() as worker, bench.router([worker], "--max-cache-mb", cache_mb) as router:
            bench.warm_up(workload, router.wait().url)
            marks: list[Row] = []
            while not marks or marks[-1]["traffic, in cache sizes"] < 10:
                stats = get(router, "/stats")
                held = stats["memory"]
                traffic = stats["turns"] / held["turns"] * held["bytes"] / held["max_bytes"]
                marks.append({"callers": kind, "traffic, in cache sizes": traffic, "RSS MB": rss(router) / MB})
                bench.play(workload, router.url)
        half = next(mark for mark in marks if mark["traffic, in cache sizes"] >= 5)
        bench.target(f"RSS after 10 cache sizes of traffic, {kind}, over 5", marks[-1]["RSS MB"] / half["RSS MB"], 1.05)
        rows += marks
    bench.series[f"Memory with --max-cache-mb {cache_mb}"] = rows


async def _by_turn(
    bench: Bench, workload: Workload, url: str, measure: Callable[[], Row], turns: set[int]
) -> dict[int, Row]:
    """Stops all clients after each of `turns`, to measure."""
    marks, barrier = {}, asyncio.Barrier(workload.clients)

    async def after_turn(turn: int, size: int) -> None:
        if turn in turns:
            if await barrier.wait() == 0:
                marks[turn] = measure() | {"request": size}
            await barrier.wait()

    await play(bench.corpus, workload, url, next(bench.seeds), after_turn)
    return marks


def long_context(bench: Bench) -> None:
    rows = []
    for kind in bench.variants(KINDS):
        workload = Workload(kind, clients=bench.size(64, 8), turns=160)
        with bench.worker() as worker, bench.router([worker]) as router:
            bench.warm_up(replace(workload, turns=4), router.wait().url)

            def measure(router: launch.Process = router) -> Row:
                return {"cpu": cpu_seconds(router), "rss": rss(router)}

            marks = asyncio.run(_by_turn(bench, workload, router.url, measure, {8, 16, 80, 88, 152, 160}))
        sizes, memory = ([marks[turn][name] for turn in (16, 88, 160)] for name in ("request", "rss"))
        cpu = [1000 * (marks[turn]["cpu"] - marks[turn - 8]["cpu"]) / (8 * workload.clients) for turn in (16, 88, 160)]
        rows += [
            {
                "callers": kind,
                "context tokens": turn * 1024,
                "request KB": size / 1024,
                "CPU ms a turn": ms,
                "RSS MB": held / MB,
            }
            for turn, size, ms, held in zip((16, 88, 160), sizes, cpu, memory, strict=True)
        ]
        bench.target(
            f"Growth of CPU to 160k tokens, {kind}, over the request's", cpu[2] / cpu[0] / (sizes[2] / sizes[0]), 1
        )
        # Idle heap hides what the first turns take, so two equal stretches are compared: linear is 1, quadratic 2.4.
        bend = (memory[2] - memory[1]) / max(memory[1] - memory[0], 1)
        bench.target(f"RSS added from 90k to 160k tokens, {kind}, over 16k to 90k", bend, 1.15)
    bench.tables["Long contexts"] = rows


def experts(bench: Bench) -> None:
    workload = Workload(
        "ids", 1, 50, bench.size(512, 32), bench.size(512, 32), fields=b'"return_routed_experts": true, '
    )
    with bench.worker() as worker, bench.router([worker]) as router:

        def measure() -> Row:
            return {
                "fetched": get(worker, "/counts")["expert_bytes"],
                "stored": get(router, "/stats")["memory"]["bytes"],
            }

        half, whole = asyncio.run(_by_turn(bench, workload, router.wait().url, measure, {25, 50})).values()
    whole["fetched"] += half["fetched"]
    bench.tables["Routed experts"] = [
        {"turns": turns, "MB from the worker": mark["fetched"] / MB, "MB stored": mark["stored"] / MB}
        for turns, mark in ((25, half), (50, whole))
    ]
    for name in ("fetched", "stored"):
        bench.target(f"Bytes of experts {name}, 50 turns over 25", whole[name] / half[name], 2.01)


async def _disturbed(bench: Bench, workload: Workload, url: str, folder: str) -> None:
    async def long_prompts() -> None:
        await play(bench.corpus, replace(workload, clients=8, turns=1, new=128_000, rollouts=1), url, next(bench.seeds))
        await asyncio.sleep(2)

    async def export() -> None:
        # At low priority: the time for which it takes the router's core away is not the router's doing.
        command = ["nice", *python_command("slime_router", "export", "--url", url, "--out", f"{folder}/export.jsonl")]
        if await (await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)).wait():
            raise RouterError("the export failed")

    await _meanwhile(play(bench.corpus, workload, url, next(bench.seeds)), long_prompts, export)


def stalls(bench: Bench) -> None:
    """A full cache, steady rollouts, one export after another, and eight 128k-token prompts at once."""
    rows, cache_mb = [], bench.size(256, 4)
    for kind in bench.variants(KINDS):
        steady = Workload(
            kind, clients=bench.size(64, 8), rollouts=bench.size(4, 1), delay=0.01 if bench.quick else 0.5
        )
        with tempfile.TemporaryDirectory() as folder, bench.worker() as worker:
            flags = ["--hf-checkpoint", bench.corpus.model.name, "--worker-urls", worker.wait().url]
            flags += ["--max-cache-mb", str(cache_mb)]
            with bench.module("probe", *flags) as router:
                while not (evicted := get(router.wait(), "/stats")["evicted"]["rollouts"]):
                    bench.warm_up(steady, router.url)
                get(router, "/longest_stall")
                asyncio.run(_disturbed(bench, steady, router.url, folder))
                longest, cpu = get(router, "/longest_stall")
                evicted = get(router, "/stats")["evicted"]["rollouts"] - evicted
        row = {"callers": kind, "rollouts evicted": evicted}
        rows.append(row | {"longest stall ms": 1000 * longest, "most loop CPU between timers, ms": 1000 * cpu})
    bench.tables["Event-loop stalls"] = rows
    bench.target("Longest stall of the event loop, ms", max(row["longest stall ms"] for row in rows), 50)
