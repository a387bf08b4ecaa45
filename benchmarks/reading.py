"""A step's rollouts on their way from the store to a trainer's tensors or files."""

import asyncio
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil

from slime_router import AsyncClient, Client, collate, micro_batches
from slime_router.cli import launch
from slime_router.core.children import python_command
from slime_router.training.shapes import Shaper
from slime_router.training.whole_rows import with_lists

from .bench import Bench, Row, cpu_seconds, get
from .orders import order

GROUP, PROMPT, TOOL_OUTPUT, REPLY = 8, 4700, 700, 300
EXPERTS_TOP_K = 8
ROLLOUTS_WITH_EXPERTS = 32  # Each is 12 MB in the store, and 65 MB from the worker.


async def _fill(url: str, rollouts: int, turns: int, has_experts: bool) -> None:
    async def play(client: AsyncClient, number: int) -> None:
        chance, session = random.Random(number), f"s{number}"
        ids = random.Random(-1 - number // GROUP).choices(range(1000, 40_000), k=PROMPT)
        await client.open_session(session, return_routed_experts=has_experts)
        for _ in range(turns):
            rid = order(chance.randrange(1, 20_000), REPLY).decode()
            reply = await client.generate(input_ids=ids, session_id=session, rid=rid)
            ids += reply["output_ids"] + chance.choices(range(1000, 40_000), k=TOOL_OUTPUT)
        await client.reward(chance.random(), session_id=session, group_id=number // GROUP)

    async with AsyncClient(url) as client:
        for first in range(0, rollouts, GROUP):
            await asyncio.gather(*(play(client, number) for number in range(first, first + GROUP)))


def _rows(url: str, groups: int, **query: Any) -> list[Any]:
    with Client(url) as client:
        page = client.groups(groups, cursor="start", size=GROUP, confirm=False, timeout=0, **query)
    assert len(page["groups"]) == groups
    return [row for group in page["groups"] for row in group["trajectories"]]


def _ways(url: str, groups: int, has_experts: bool, folder: str) -> dict[str, Callable[[], object]]:
    rows = partial(_rows, url, groups, routed_experts=has_experts)
    flex = {"attn_implementation": "flex_attention"}

    def samples() -> object:
        shaper = Shaper(experts_top_k=EXPERTS_TOP_K)
        return [shaper.slime(with_lists(row), 0) for row in rows(arrays=True, text=True, top_p=True)]

    def export(name: str) -> None:
        flags = ["--url", url, "--format", name, "--out", f"{folder}/export.pt", "--groups-by-id"]
        flags += ["--routed-experts", "--experts-top-k", str(EXPERTS_TOP_K)] * has_experts
        subprocess.run(python_command("slime_router", "export", *flags), check=True, stdout=subprocess.DEVNULL)

    ways: dict[str, Callable[[], object]] = {
        "groups and collate, JSON": lambda: collate(rows(), tensors="numpy"),
        "groups and collate, arrays": lambda: collate(rows(arrays=True), tensors="numpy"),
        "groups and micro_batches of trees, arrays": lambda: micro_batches(
            rows(arrays=True, layout="tree"), 65_536, ranks=8, tensors="numpy", config=flex
        ),
        "groups and the plug-in's samples": samples,
    }
    formats = ["jsonl", "parquet", "slime", "verl"] + ["trl"] * (not has_experts)
    return ways | {f"export, {name}": partial(export, name) for name in formats}


def _measured(router: launch.Process, way: Callable[[], object], tokens: int) -> Row:
    def cpu() -> tuple[float, float]:
        return cpu_seconds(router), sum(psutil.Process().cpu_times()[:4])  # With the children that have ended.

    get(router, "/longest_stall")
    before, began = cpu(), time.monotonic()
    way()
    seconds = time.monotonic() - began
    routers, readers = (after - earlier for after, earlier in zip(cpu(), before, strict=True))
    row = {"seconds": seconds, "router CPU": routers, "reader CPU": readers}
    stall, _ = get(router, "/longest_stall")
    return row | {
        "M tokens a CPU second": tokens / 1e6 / max(routers + readers, 0.01),
        "longest stall ms": 1000 * stall,
    }


def reading(bench: Bench) -> None:
    turns, table = bench.size(28, 1), list[Row]()
    for has_experts in bench.variants((False, True)):
        rollouts = bench.size(ROLLOUTS_WITH_EXPERTS if has_experts else 512, GROUP)
        tokens = rollouts * (PROMPT + turns * (REPLY + TOOL_OUTPUT) - TOOL_OUTPUT)
        with tempfile.TemporaryDirectory() as folder, bench.worker() as worker:
            flags = ["--hf-checkpoint", bench.corpus.model.name, "--worker-urls", worker.wait().url]
            with bench.module("probe", *flags) as router:
                asyncio.run(_fill(router.wait().url, rollouts, turns, has_experts))
                for name, way in _ways(router.url, rollouts // GROUP, has_experts, folder).items():
                    row: Row = {"rollouts": rollouts, "experts": "yes" if has_experts else "no", "way": name}
                    table.append(row | _measured(router, way, tokens))
    bench.tables["Reading a step"] = table
    for row in table:
        if row["way"].endswith("arrays") and row["experts"] == "no":
            bench.target(f"M tokens a CPU second, {row['way']}", row["M tokens a CPU second"], 10, at_least=True)
    bench.target("Longest stall while reading, ms", max(row["longest stall ms"] for row in table), 50)
