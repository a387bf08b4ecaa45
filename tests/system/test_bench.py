"""The benchmark runs. Its speeds are never asserted."""

import asyncio
import json

import pytest

from slime_router.cli import app
from tests.harness import models

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1800)
def test_every_suite_writes_its_results(tmp_path):
    app(["bench", "--quick", "--model", models.smol(), "--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert {path.name for path in tmp_path.glob("*.png")} == {"overhead.png", "memory.png", "hit-rate.png"}
    assert {row["proxy"] for row in results["Overhead"]} >= {"sglang-router", "smg", "slime-router"}
    counted = [row for row in results["Targets"] if "hit rate" in row["measure"] or "experts" in row["measure"]]
    assert [row["met"] for row in counted] == [True] * 4


async def test_an_export_can_be_replayed(router, tmp_path):
    for prompt in ("Q:", "Q: ok<|im_end|>A:", "Q: ok<|im_end|>B:"):
        await router.generate(prompt, "s")
    (path := tmp_path / "export.jsonl").write_text("".join(json.dumps(row) + "\n" for row in await router.rows()))
    await asyncio.to_thread(app, ["bench", "hit-rate", "--quick", "--replay", str(path), "--out", str(tmp_path)])
    [row] = json.loads((tmp_path / "results.json").read_text())["Hit rate, default cache"]
    assert row["tokens"] == row["ideal tokens"] == (await router.stats())["hit_rate"]["tokens"]
