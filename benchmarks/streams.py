"""What a streamed turn costs, when the worker's events arrive one by one."""

from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from .bench import Bench
from .gateways import GATEWAYS, gateway
from .load import Kind, Workload

KINDS: tuple[Kind, ...] = ("text", "chat")
TOKEN_SECONDS = 0.002
OURS, EVERY_TOKEN = "slime-router", "--stream-interval 1"


def streams(bench: Bench) -> None:
    """Each proxy gets the same request. A gateway passes it on as it is, so its worker sends every token by itself."""
    bench, rows, growth = bench.in_several_scripts(), [], []
    for mode in bench.variants(("incremental", "cumulative")):
        with ExitStack() as stack:
            worker = stack.enter_context(bench.worker(0, "--events", mode))
            proxies = {name: stack.enter_context(gateway(name, [worker])) for name in GATEWAYS}
            proxies[OURS] = stack.enter_context(bench.router([worker]))
            proxies[EVERY_TOKEN] = stack.enter_context(bench.router([worker], *EVERY_TOKEN.split()))
            for kind in KINDS:
                size = bench.size(512, 16)
                workload = Workload(
                    kind, bench.size(8, 2), 2, 512, size, delay=size * TOKEN_SECONDS, fields=b'"stream": true, '
                )
                for proxy in proxies.values():
                    bench.warm_up(workload, proxy.wait().url)
                costs = {name: bench.cpu_ms(proxy, workload) for name, proxy in proxies.items()}
                rows.append({"worker": mode, "callers": kind, **costs})
                faster = max(min(costs[name] for name in GATEWAYS), 0.01)
                for name, limit in ((OURS, 0.75), (EVERY_TOKEN, 1.3)):
                    measure = f"CPU a streamed turn, {name}, {kind}, {mode}, over the faster gateway's"
                    bench.target(measure, costs[name] / faster, limit)

                short = replace(workload, clients=bench.size(16, 2), delay=workload.delay / 4)
                long = replace(short, turns=1, sampled=10 * size, delay=10 * short.delay)
                few, many = (
                    median(bench.cpu_ms(proxies[OURS], one) for _ in range(bench.size(3, 1))) for one in (short, long)
                )
                growth.append({"worker": mode, "callers": kind, f"{size} tokens": few, f"{10 * size} tokens": many})
                bench.target(f"CPU for ten times the streamed tokens, {kind}, {mode}", many / max(few, 0.01), 15)
    bench.tables["Streams, CPU ms a turn"] = rows
    bench.tables["Longer streams, CPU ms a turn"] = growth
