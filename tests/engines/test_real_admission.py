"""Admission on real SGLang, with a KV cache that holds about a third of the rollouts."""

import asyncio
import json
import random
import time

import pytest

from slime_router.cli import app
from tests.harness import real
from tests.harness.rig import finish
from tests.harness.serving import until

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(1200)]
ROLLOUTS, TURNS = 12, 6


@pytest.fixture(scope="module")
def server():
    """What it caches does not depend on the model's depth, and a CPU reads these prompts for minutes at full depth."""
    shallow = "--json-model-override-args", '{"num_hidden_layers": 4}'
    with real.started("sglang", "--max-total-tokens", "2400", *shallow) as process:
        yield real.ready(process)


async def rollout(router, number):
    chance = random.Random(number)
    ids = chance.choices(range(1000, 40_000), k=400)
    for _ in range(TURNS):
        reply = await router.generate(ids, params={"max_new_tokens": 3, "ignore_eos": True})
        if finish(reply) == "abort":
            return
        ids += reply["output_ids"] + chance.choices(range(1000, 40_000), k=20)
        await asyncio.sleep(chance.uniform(0.05, 0.2))


async def test_more_is_cached_than_under_cache_aware(rig, server):
    shares = {}
    for policy in ("cache_aware", "rollout_aware"):
        await rig.http(server.url).post("/flush_cache")
        router = rig.http((await rig.router(worker_urls=(server.url,), policy=policy)).url)
        began = time.monotonic()
        await asyncio.gather(*(rollout(router, number) for number in range(ROLLOUTS)))
        shares[policy] = (await router.stats())["worker_cached_share"]
        print(f"{policy}: {time.monotonic() - began:.1f} s, {shares[policy]:.0%} of prompt tokens cached")
    assert shares["rollout_aware"] > shares["cache_aware"] + 0.2


async def test_abort_all_at_the_worker_drains_the_router(rig, server):
    router = await rig.router(worker_urls=(server.url,), policy="rollout_aware")
    for _ in range(100):
        router.pipeline.served.scheduler.turn_stats.note_turn(60)
    params = {"max_new_tokens": 200, "ignore_eos": True}
    calls = [asyncio.ensure_future(router.generate([1000 + number] * 500, params=params)) for number in range(8)]
    await until(lambda: len(router.pipeline.served.scheduler.waiting) == 5)
    await asyncio.sleep(2)
    await rig.http(server.url).post("/abort_request", {"abort_all": True})
    assert [finish(reply) for reply in await asyncio.gather(*calls)] == ["abort"] * 8


def test_the_benchmark_of_a_step_runs_on_it(server, tmp_path):
    app(["bench", "--quick", "--workers", server.url, "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "results.json").read_text())["A step of 8 rollouts on real workers"]
    assert len(rows) == 4 and all(0 < row["cached share"] < 1 for row in rows)
