"""The proxy's CPU, latency and memory, beside the gateways, the floor and a direct connection. Also shards."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from statistics import median, quantiles

from slime_router.cli import launch
from slime_router.core.config import MB
from slime_router.core.errors import RouterError
from slime_router.core.sharding import shard_of

from .bench import Bench, get, require_recorded, rss
from .gateways import GATEWAYS, gateway
from .load import Kind, Workload

OURS, FLOOR = "slime-router", "floor"
KINDS: tuple[Kind, ...] = ("ids", "text", "chat")
# With 64 clients, about 130 turns a second: latency means little once requests queue for the CPU.
UNHURRIED_SECONDS = 0.5


def _latency(bench: Bench, workload: Workload, url: str) -> tuple[float, float]:
    cuts = quantiles(
        bench.play(replace(workload, rollouts=1, delay=0.01 if bench.quick else UNHURRIED_SECONDS), url), n=100
    )
    return 1000 * cuts[49], 1000 * cuts[98]


def _ratio(ours: list[float], others: list[float]) -> float:
    """The median over rounds."""
    return median(one / other for one, other in zip(ours, others, strict=True))


def overhead(bench: Bench) -> None:
    """Every proxy takes its turn in each round, so that a slow spell of the machine falls on all alike."""
    bench = bench.in_several_scripts()
    rows, cpu, rounds = [], dict[tuple[str, str], list[float]](), bench.size(15, 1)
    for kind in KINDS:
        workload = Workload(kind, clients=bench.size(64, 16))
        with ExitStack() as stack:
            worker = stack.enter_context(bench.worker())
            proxies = {name: stack.enter_context(gateway(name, [worker])) for name in GATEWAYS if kind != "chat"}
            if kind != "chat":
                proxies[FLOOR] = stack.enter_context(bench.module("floor", bench.corpus.model.name, worker.wait().url))
            proxies[OURS] = stack.enter_context(bench.router([worker]))
            played = max(bench.warm_up(workload, proxy.wait().url) for proxy in proxies.values())
            costs = [{name: bench.cpu_ms(proxy, workload) for name, proxy in proxies.items()} for _ in range(rounds)]
            # The worker has no chat route, so chat is set against the same text sent directly.
            direct = _latency(bench, replace(workload, kind="text") if kind == "chat" else workload, worker.url)
            for name, proxy in proxies.items():
                if name == OURS:
                    stats = require_recorded(proxy, played + rounds * workload.total)
                    if stats["trajectories"] * workload.turns != stats["turns"]:
                        raise RouterError(f"{kind} rollouts forked, so their cost is not that of the workload: {stats}")
                spent, memory = cpu.setdefault((kind, name), [cost[name] for cost in costs]), rss(proxy)
                p50, p99 = _latency(bench, workload, proxy.url)
                rows.append(
                    {
                        "callers": kind,
                        "proxy": name,
                        "CPU ms a turn": median(spent),
                        "least": min(spent),
                        "most": max(spent),
                        "added p50 ms": p50 - direct[0],
                        "added p99 ms": p99 - direct[1],
                        "RSS MB": round(memory / MB),
                    }
                )
    bench.tables["Overhead"] = rows
    for kind in KINDS[:2]:
        bench.target(f"CPU a turn, {kind}, over the floor's", _ratio(cpu[kind, OURS], cpu[kind, FLOOR]), 1.5)
    bench.target("CPU a turn, ids, over smg's", _ratio(cpu["ids", OURS], cpu["ids", "smg"]), 0.75)
    bench.target("CPU a turn, chat, over text", _ratio(cpu["chat", OURS], cpu["text", OURS]), 1.5)


def shards(bench: Bench) -> None:
    """The CPU of two shards includes that of the process which starts them."""
    rows = []
    with bench.worker() as worker, bench.router([worker]) as one, bench.router([worker], "--shards", 2, ports=2) as two:
        urls = get(two.wait(), "/health")["shards"]
        while get(two, "/stats")["shards"]["up"] < len(urls):
            time.sleep(0.2)
        ways: dict[str, tuple[launch.Process, Callable[[str], str]]] = {
            "1 shard": (one.wait(), lambda name: f"{one.url}/sessions/{name}"),
            "2 shards, direct": (two, lambda name: f"{urls[shard_of(name, 2)]}/sessions/{name}"),
            "2 shards, forwarded": (two, lambda name: f"{urls[1 - shard_of(name, 2)]}/sessions/{name}"),
        }
        for kind in KINDS[:2]:
            workload = Workload(kind, clients=bench.size(64, 16))
            for _, url in ways.values():
                bench.warm_up(workload, url)
            costs = [
                {name: bench.cpu_ms(process, workload, url) for name, (process, url) in ways.items()}
                for _ in range(bench.size(11, 1))
            ]
            single, direct, _ = spent = [[cost[name] for cost in costs] for name in ways]
            rows.append({"callers": kind, **dict(zip(ways, map(median, spent), strict=True))})
            bench.target(f"CPU a turn, 2 shards direct, {kind}, over one process", _ratio(direct, single), 1.15)
    bench.tables["Shards, CPU ms a turn"] = rows
