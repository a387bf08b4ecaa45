"""Admission where a worker's stated capacity misleads, against fixed caps that the client applies."""

import asyncio
from functools import partial
from typing import NamedTuple

from slime_router.cli import launch
from slime_router.core.children import python_command

from .bench import Bench, Row, get
from .step import OURS, SIMULATED, Scale, play, simulated
from .step_workloads import MEASURED, Figure, Shape


class Setup(NamedTuple):
    caps: tuple[int, ...]
    shape: Shape = Shape(rollouts=128)
    flags: tuple[str, ...] = ()
    stated: tuple[float, ...] = (1,)  # Each a multiple of the true capacity.
    decoders: int = 0
    scale: Scale = SIMULATED


SETUPS = {
    "one worker": Setup((24, 32, 40, 48), stated=(4, 1, 0.25, 0)),
    "no prefix cache": Setup((32, 64), Shape(rollouts=128, turns=Figure(15, 0.3)), ("--no-prefix-cache",)),
    "a prefill worker and four decoders": Setup((32, 40, 48, 64), decoders=4),
    "as measured on an H200": Setup((24, 32), MEASURED, ("--costs", "measured"), scale=Scale(5, 5)),
}


def timed(bench: Bench, setup: Setup, policy: str, stated: float = 1, cap: int | None = None) -> Row:
    sizes = ("--kv-tokens", setup.shape.kv_tokens, "--scale", setup.scale.tokens, "--stated", stated)
    flags = (bench.corpus.model.name, 0, *sizes, "--decoders", setup.decoders, *setup.flags)
    port = launch.free_port(1 + setup.decoders)
    with launch.Process(python_command(f"{__package__}.worker", *flags), port) as worker:
        urls = [worker.wait().url, *(f"127.0.0.1:{port + 1 + number}" for number in range(setup.decoders))]
        with bench.router([], *urls, "--policy", policy) as router:
            sample = partial(simulated, router.wait().url, OURS, setup.scale)
            seconds = asyncio.run(play(sample, setup.shape, setup.scale, cap=cap))
        counts = get(worker, "/counts")
    return {"seconds": seconds * setup.scale.seconds, "cached share": counts["cached_tokens"] / counts["prompt_tokens"]}


def capacity(bench: Bench) -> None:
    setups, rows = SETUPS, []
    if bench.quick:
        setups = {"small": Setup((8,), Shape(rollouts=16, turns=Figure(3)), decoders=1)}
    for name, setup in setups.items():
        uncapped = timed(bench, setup, "cache_aware")
        capped = {cap: timed(bench, setup, "cache_aware", cap=cap) for cap in setup.caps}
        best = min(one["seconds"] for one in (uncapped, *capped.values()))
        rows.append({"set-up": name, "admission": "none"} | uncapped)
        rows += [{"set-up": name, "admission": f"a cap of {cap}"} | one for cap, one in capped.items()]
        for stated in setup.stated:
            ours, told = timed(bench, setup, "rollout_aware", stated), f"told {stated} times the capacity"
            rows.append({"set-up": name, "admission": f"the router, {told}"} | ours)
            bench.target(f"Step over the best cap's, {name}, {told}", ours["seconds"] / best, 1.1)
            bench.target(f"Step over cache_aware's, {name}, {told}", ours["seconds"] / uncapped["seconds"], 1.02)
    bench.tables["Admission against fixed caps, in seconds before scaling"] = rows
