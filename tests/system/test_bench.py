"""The benchmark runs. Its speeds are never asserted."""

import asyncio
import json
from typing import get_args

import pytest

from slime_router.benchmarks.bench import Bench
from slime_router.benchmarks.corpus import Corpus
from slime_router.cli import app
from slime_router.cli.bench import Suite
from tests.harness import models

pytestmark = pytest.mark.slow


PLOTS = {"overhead": {"overhead.png"}, "memory": {"memory.png"}, "hit-rate": {"hit-rate.png"}}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("suite", [suite for suite in get_args(Suite) if suite not in ("with-sglang", "real-step")])
def test_every_suite_writes_its_results(tmp_path, suite):
    app(["bench", suite, "--quick", "--model", models.smol(), "--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert {path.name for path in tmp_path.glob("*.png")} == PLOTS.get(suite, set())
    if suite == "overhead":
        assert {row["proxy"] for row in results["Overhead"]} >= {"sglang-router", "smg", "floor", "slime-router"}
    if suite == "path":
        assert all(5 < row["frames deep"] <= 12 for row in results["The path of a turn"])
    if suite == "overload":
        [row] = results["Overload"]
        assert row["finished"] and row["refused with 429"] and results["Targets"][0]["met"]
    if suite in ("hit-rate", "experts"):  # These count, and do not time.
        assert [row["met"] for row in results["Targets"]] == [True] * 2


def test_the_measured_text_has_several_scripts_on_qwens_tokenizer():
    corpus = Bench(Corpus(models.smol())).in_several_scripts().corpus
    assert corpus.model.vocab_size > 150_000
    assert "如果列表是空的" in corpus.text.of(0, corpus.size).decode()


async def test_an_export_can_be_replayed(router, tmp_path):
    for prompt in ("Q:", "Q: ok<|im_end|>A:", "Q: ok<|im_end|>B:"):
        await router.generate(prompt, "s")
    (path := tmp_path / "export.jsonl").write_text("".join(json.dumps(row) + "\n" for row in await router.rows()))
    await asyncio.to_thread(app, ["bench", "hit-rate", "--quick", "--replay", str(path), "--out", str(tmp_path)])
    [row] = json.loads((tmp_path / "results.json").read_text())["Hit rate, default cache"]
    assert row["tokens"] == row["ideal tokens"] == (await router.stats())["hit_rate"]["tokens"]
