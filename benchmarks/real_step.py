"""A crowded step on real SGLang workers: straight to them, with fixed caps, and through the router."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import partial

import aiohttp
import orjson

from slime_router import Client
from slime_router.client.calls import HttpCall
from slime_router.core.errors import RouterError

from .bench import Bench, Row, get
from .load import post
from .step import Scale, play
from .step_workloads import GROUP, MEASURED, Figure, Shape, Turn


async def _sample(
    urls: Sequence[str], counts: Counter[str], http: aiohttp.ClientSession, number: int, ids: list[int], turn: Turn
) -> list[int]:
    """A group stays on one worker. Replies have forced lengths, so any weights will do."""
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": len(turn.reply), "ignore_eos": True}}
    url = urls[number // GROUP % len(urls)]
    reply = orjson.loads(await post(http, f"{url}/generate", orjson.dumps(body | {"return_logprob": True})))
    counts.update({name: reply["meta_info"][name] for name in ("prompt_tokens", "cached_tokens")})
    return list(reply["output_ids"])


def _timed(workers: Client, urls: Sequence[str], shape: Shape, cap: int | None = None) -> Row:
    workers.send(HttpCall("POST", "/flush_cache", None, raw=True))
    counts: Counter[str] = Counter()
    seconds = asyncio.run(play(partial(_sample, urls, counts), shape, Scale(1, 1), cap=cap))
    return {"seconds": seconds, "cached share": counts["cached_tokens"] / counts["prompt_tokens"]}


def real_step(bench: Bench) -> None:
    """The rollouts are as many, for the workers' KV caches, as `MEASURED` has for its own."""
    if not bench.workers:
        raise RouterError("the real-step suite needs --workers")
    with bench.router([], *bench.workers) as router, Client(router.wait().url) as client:
        client.wait_until_ready(60)
        workers = get(router, "/workers")["workers"]
        if unfit := [one["url"] for one in workers if one["engine"] != "sglang" or not one["is_healthy"]]:
            raise RouterError(f"{unfit[0]} is no healthy SGLang worker")
        kv_tokens = sum(
            one["kv_tokens"] * max(one["config"]["dp_size"], one["config"]["attn_dp_size"]) for one in workers
        )
        shape = MEASURED._replace(
            rollouts=GROUP * max(round(MEASURED.rollouts / GROUP * kv_tokens / MEASURED.kv_tokens), 1)
        )
        if bench.quick:
            shape = Shape(
                GROUP, task=20, turns=Figure(2), sampled=Figure(2), tool_seconds=Figure(0), tool_output=Figure(5)
            )
        rows = [{"way": "direct"} | _timed(client, bench.workers, shape)]
        for cap in (shape.rollouts // 4, shape.rollouts // 3):
            rows.append({"way": f"direct, {cap} rollouts at a time"} | _timed(client, bench.workers, shape, cap))
        rows.append({"way": "slime-router"} | _timed(client, [router.url], shape))
    bench.tables[f"A step of {shape.rollouts} rollouts on real workers"] = rows
