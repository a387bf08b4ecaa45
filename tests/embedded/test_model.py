"""With the real 135M model: the embedded worker, the demo, and `verify`."""

import asyncio
import json
import re

import pytest
import torch

from slime_router import RouterError
from slime_router.cli import app, launch
from slime_router.core.config import SMALL_MODEL
from slime_router.models.weights import load_weights, score
from tests.harness.rig import finish, pairs

pytestmark = pytest.mark.slow


def verify(path, *flags):
    return app(["verify", str(path), *flags])


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def engine():
    with launch.slime_router("worker") as process:
        yield process.wait()


def test_the_demo_passes_verify_until_a_token_is_changed(engine, tmp_path, capsys):
    app(["demo", "--worker-urls", engine.url, "--out", str(out := tmp_path / "demo.jsonl")])
    assert re.search(
        r"12 rollouts, 36 turns.*[1-9]\d* resumed.*hit rate.*corrupted \d+ of 12", capsys.readouterr().out, re.S
    )
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert {span["version"] for row in rows for span in row["weight_versions"]} == {"default", "1"}
    assert verify(out, "--model", SMALL_MODEL) == 0
    rows[0]["tokens"][rows[0]["turns"][1]["start"]] += 1
    for scorer in (["--model", SMALL_MODEL], ["--worker-url", engine.url]):
        assert verify(write(out, rows[:1]), *scorer) == 1
        assert f"of {rows[0]['id']}" in capsys.readouterr().out


async def test_verify_accounts_for_temperature_and_says_what_it_cannot_judge(rig, engine, tmp_path, capsys):
    router = rig.http((await rig.router(worker_urls=(engine.url,))).url)
    await router.open("s", train_constrained=True)
    text = "Once upon a time"
    for params in ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0}, {"min_new_tokens": 6}):
        text += (await router.generate(text, "s", params=params | {"max_new_tokens": 6, "ignore_eos": True}))[
            "text"
        ] + " and"
    out = write(tmp_path / "rows.jsonl", await router.rows())
    assert verify(out, "--model", SMALL_MODEL) == 1
    said = capsys.readouterr().out
    assert re.findall("cannot judge 1 turn.*?: (.*) \\(", said) == ["it used min_new_tokens"]
    assert ("INCOMPLETE" in said, "PASS" in said) == (True, False)
    assert await asyncio.to_thread(verify, out, "--worker-url", engine.url) == 1
    assert "only at temperature 1" in capsys.readouterr().out
    with pytest.raises(RouterError, match="no token could be judged"):
        await asyncio.to_thread(verify, out, "--worker-url", engine.url, "--weight-version", "99")


@pytest.mark.parametrize("content", ["not json\n", '{"id": "x"}\n', ""])
def test_verify_refuses_what_is_not_an_export(engine, tmp_path, content):
    (path := tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(RouterError, match=r"export|no token"):
        verify(path, "--worker-url", engine.url)


async def test_the_worker_loads_new_weights_and_keeps_them_if_a_load_fails(rig, engine, tmp_path):
    worker, model = rig.http(engine.url), load_weights(SMALL_MODEL)
    with torch.no_grad():
        model.model.norm.weight *= 0.8
    model.save_pretrained(tmp_path)
    (await worker.post("/update_weights_from_disk", {"model_path": str(tmp_path), "weight_version": "9"})).ok
    assert (await worker.post("/update_weights_from_disk", {"model_path": "/no/such/folder"})).status == 400
    reply = await worker.generate([504, 3575], params={"max_new_tokens": 3, "ignore_eos": True}, return_logprob=True)
    expected = score(model, [504, 3575, *reply["output_ids"]], [1.0] * 5)[1:]
    assert [logprob for _, logprob in pairs(reply)] == pytest.approx(expected, abs=1e-3)
    assert (reply["meta_info"]["weight_version"], finish(reply)) == ("9", "length")


async def test_the_echo_engine_repeats_the_prompt(rig):
    with launch.slime_router("worker", "--engine", "echo", "--delay", 0.001) as process:
        reply = await rig.http(process.wait().url).generate([5, 6, 7], params={"max_new_tokens": 5})
    assert reply["output_ids"] == [5, 6, 7, 5, 6]
