"""The router's CPU for each engine, beside that for SGLang over HTTP."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from statistics import median

from slime_router.cli import launch
from slime_router.core.errors import RouterError

from .bench import Bench, Row, get, require_recorded
from .load import Kind, Workload

KINDS: tuple[Kind, ...] = ("ids", "text")
# These two stream every reply to the router, since an abort keeps only what has arrived.
STREAMING = ("trtllm", "dynamo")
INTERVALS = (1, 32)
TOKEN_SECONDS = 0.005
START_SECONDS = 120


@contextmanager
def _routed(bench: Bench, engine: str, interval: int, token_seconds: float = 0) -> Iterator[launch.Process]:
    if engine == "sglang":
        worker = bench.worker()
    else:
        worker = bench.module("engine_worker", bench.corpus.model.name, engine, interval, token_seconds)
    url = worker.url.replace("http:", "grpc:") if engine == "sglang_grpc" else worker.url
    flags = ("--hf-checkpoint", bench.corpus.model.name, "--worker-urls", url)
    with worker, launch.slime_router("serve", *flags) as router:
        deadline = time.monotonic() + START_SECONDS
        while (found := get(router.wait(), "/workers")["workers"][0])["state"] != "healthy":
            if time.monotonic() > deadline:
                raise RouterError(f"the {engine} worker did not start: {found['problem']}")
            time.sleep(0.2)
        if found["engine"] != engine:
            raise RouterError(f"the {engine} worker was taken for {found['engine']}")
        yield router


def engines(bench: Bench) -> None:
    ways = [("sglang", 0), ("vllm", 0)]
    ways += [(engine, interval) for engine in STREAMING for interval in bench.variants(INTERVALS)]
    if find_spec("smg_grpc_proto"):
        ways.insert(1, ("sglang_grpc", 0))
    rows: dict[tuple[str, int], Row] = {
        way: {"engine": way[0], "tokens an event": str(way[1] or "not streamed")} for way in ways
    }
    _saturated(bench, rows)
    bench.tables["Engines, CPU ms a turn"] = list(rows.values())
    bench.tables[f"Streaming engines at a token every {1000 * TOKEN_SECONDS:g} ms"] = [
        {"engine": engine, "tokens an event": interval, "CPU ms a turn": _paced(bench, engine, interval)}
        for engine, interval in bench.variants(ways)
        if interval
    ]


def _saturated(bench: Bench, rows: dict[tuple[str, int], Row]) -> None:
    """Replies come at once. Every engine takes its turn in each round, so that a slow spell falls on all alike."""
    rounds, played = bench.size(5, 1), 0
    with ExitStack() as stack:
        routers = {way: stack.enter_context(_routed(bench, *way)) for way in rows}
        for kind in KINDS:
            workload = Workload(kind, clients=bench.size(64, 4), order_in_stops=True)
            played += max(bench.warm_up(workload, router.url) for router in routers.values()) + rounds * workload.total
            costs = [{way: bench.cpu_ms(router, workload) for way, router in routers.items()} for _ in range(rounds)]
            for (engine, interval), router in routers.items():
                if require_recorded(router, played)["trajectories"] * workload.turns != played:
                    raise RouterError(f"rollouts on {engine} forked, so their cost is not that of the workload")
                ratio = median(cost[engine, interval] / max(cost["sglang", 0], 1e-9) for cost in costs)
                spent = median(cost[engine, interval] for cost in costs)
                rows[engine, interval] |= {kind: spent, f"{kind}, over SGLang's": ratio}
                if engine != "sglang":
                    events = f" with events of {interval}" if interval else ""
                    bench.target(f"CPU a turn, {kind}, {engine}{events}, over SGLang's", ratio, 2)


def _paced(bench: Bench, engine: str, interval: int) -> float:
    """As from a real worker, each event is read by itself."""
    workload = Workload("text", clients=bench.size(32, 2), turns=bench.size(4, 1), order_in_stops=True)
    with _routed(bench, engine, interval, TOKEN_SECONDS / bench.size(1, 10)) as router:
        spent = bench.cpu_ms(router, workload)
        require_recorded(router, workload.total)
    return spent
