"""What the contract leaves out, on real vLLM and real Dynamo."""

import asyncio
import json
import os
import subprocess
import sys

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from slime_router.cli import app
from slime_router.core.config import SMALL_MODEL
from slime_router.training.scorers import ModelScorer
from slime_router.training.verify import verify
from tests.engines.test_contract import LONG, PROMPT, scorer, spans, under_way
from tests.harness import ROOT, policy, real, trainers
from tests.harness.oracle import trained
from tests.harness.rig import finish
from tests.harness.serving import until

pytestmark = pytest.mark.timeout(1200)
AGAIN = "<|im_end|>\n<|im_start|>user\nAnd of Italy?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def pair():
    """vLLM gives processed logprobs here, and raw ones in the contract."""
    with (
        real.started("vllm", "--logprobs-mode", "processed_logprobs", "--enable-lora") as vllm,
        real.started("sglang") as sglang,
    ):
        yield real.ready(vllm), real.ready(sglang)


async def routed(rig, *servers, **settings):
    return rig.http((await rig.router(worker_urls=tuple(server.url for server in servers), **settings)).url)


async def rollout(router, session, turns=3):
    text, sampled = PROMPT, []
    for _ in range(turns):
        reply = await router.generate(text, session, params={"temperature": 0.7, "max_new_tokens": 12})
        assert finish(reply) != "abort"
        text, sampled = text + reply["text"] + AGAIN, sampled + reply["output_ids"]
    return sampled


async def rescored(rows, with_scorer, version=None):
    report = await asyncio.to_thread(verify, rows, with_scorer, version)
    print({name: f"{gaps.tokens} tokens, gap {gaps.largest:.1e}" for name, gaps in report.by_version.items()})
    assert report.by_version and not report.unjudged
    return report.largest


@pytest.mark.vllm
async def test_one_sglang_and_one_vllm_serve_a_single_run(rig, pair):
    router = await routed(rig, *pair, policy="round_robin")
    calls = asyncio.gather(*(rollout(router, f"s{number}") for number in range(6)))
    await under_way(router, calls)
    for path, body in (("/pause_generation", {}), ("/update_weight_version", {"new_version": "1"})):
        (await router.post(path, body)).ok
    assert await router.states() == ["paused"] * 2
    (await router.post("/continue_generation", {})).ok
    sampled, rows = await calls, [(await router.rows(session_id=f"s{number}"))[0] for number in range(6)]
    assert list(map(trained, rows)) == sampled
    assert {turn["logprobs_mode"] for row in rows for turn in row["turns"]} == {"tempered", "processed"}
    assert await rescored(rows, scorer()) < 1e-3
    assert all(worker["reported_load"] for worker in (await router.get("/workers")).ok["workers"])


@pytest.mark.vllm
async def test_trl_and_verifiers_get_the_ids_of_our_rows(rig, pair):
    routers = [await routed(rig, server) for server in pair]
    command = [sys.executable, "-m", "tests.engines.token_clients", trainers.folder(), *(one.url for one in routers)]
    quiet = os.environ | {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    printed = await asyncio.to_thread(subprocess.check_output, command, env=quiet, cwd=ROOT)
    for router, got in zip(routers, json.loads(printed.splitlines()[-1]), strict=True):
        rows, turns = await router.rows(), got["turns"]
        recorded = [(row["tokens"], row["rollout_logp"][row["turns"][0]["start"] :]) for row in rows]
        assert sorted(recorded) == sorted((prompt + ids, logprobs) for prompt, ids, logprobs in turns)
        assert await rescored(rows, scorer()) < 1e-3
        [scored], [likeliest] = got["scores"]["actual_logprobs"], got["scores"]["logprobs"]
        assert [value for [value] in scored] == pytest.approx(turns[0][2], abs=1e-3)
        assert all(best >= second and best >= own for (best, second), [own] in zip(likeliest, scored, strict=True))
    assert (await routers[0].get("/get_world_size")).ok == {"world_size": 1}


@pytest.mark.vllm
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_teachers_logprobs_are_those_of_its_own_weights(rig, pair, tmp_path, engine):
    teacher, student = pair if engine == "vllm" else pair[::-1]
    weights = policy.changed_weights(tmp_path / "teacher", "model.norm.weight", 1.25)
    direct = await routed(rig, teacher)
    (await direct.post("/update_weights_from_disk", {"model_path": str(weights)})).ok
    try:
        assert await policy.check_teacher(rig, student, teacher, weights) <= 1
    finally:
        (await direct.post("/update_weights_from_disk", {"model_path": str(policy.original_weights())})).ok


@pytest.mark.vllm
async def test_vllm_takes_a_grammar_and_scores_an_export(rig, pair, tmp_path):
    router, path = await routed(rig, pair[0]), str(tmp_path / "rows.jsonl")
    assert (await router.generate(PROMPT, params={"regex": "Rome|Oslo"}))["text"] in ("Rome", "Oslo")
    await router.generate(PROMPT, params={"max_new_tokens": 8})
    await asyncio.to_thread(app, ["export", "--url", router.url, "--out", path])
    assert await asyncio.to_thread(app, ["verify", path, "--worker-url", pair[0].url]) == 0


@pytest.mark.vllm
async def test_vllms_weights_really_change_in_mid_generation(rig, pair, tmp_path):
    original, changed = (
        policy.original_weights(),
        policy.changed_weights(tmp_path / "changed", "model.norm.weight", 1.25),
    )
    router = await routed(rig, pair[0])

    async def load(folder, version):
        body = {"model_path": str(folder), "weight_version": version, "abort_all_requests": True}
        (await router.post("/update_weights_from_disk", body)).ok

    await load(original, "2")
    call = await under_way(router, router.generate(PROMPT, "s", params=LONG))
    try:
        await load(changed, "3")
        await call
    finally:
        await load(original, "1")
    rows = await router.rows(session_id="s")
    assert list(map(spans, rows)) == [[("2", None), ("3", None)]]
    assert await rescored(rows, scorer(), "2") < 1e-3 < await rescored(rows, scorer(), "3")
    assert await rescored(rows, ModelScorer(str(changed), "cpu", False), "3") < 1e-3


@pytest.mark.vllm
async def test_vllms_new_weights_read_no_old_kv(rig, pair, tmp_path):
    router = await routed(rig, pair[0])
    await policy.check_that_new_weights_read_no_old_kv(router, router, tmp_path)


@pytest.mark.vllm
async def test_a_real_adapter_is_sampled_by_its_bare_name_and_passes_verify(rig, pair, tmp_path):
    from peft import LoraConfig, get_peft_model

    from slime_router.models.weights import load_weights

    settings = LoraConfig(r=8, lora_alpha=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(load_weights(SMALL_MODEL, "cpu"), settings).save_pretrained(folder := tmp_path / "step-7")
    router, order = await routed(rig, pair[0]), {"lora_name": "step-7", "lora_path": str(folder)}
    assert (await rig.http(pair[0].url).post("/v1/load_lora_adapter", order)).status == 200
    (await router.post("/v1/completions", {"model": "step-7", "prompt": PROMPT, "max_tokens": 12})).ok
    assert await policy.verified(router, tmp_path, "--model", SMALL_MODEL, "--adapter", folder) == 0
    assert await policy.verified(router, tmp_path, "--worker-url", pair[0].url, "--adapter", "step-7") == 0
    [row] = await router.rows()
    assert row["turns"][0].pop("adapter") == "step-7"
    assert await rescored([row], scorer()) > 0.01, "the base model would not have sampled it so"


@pytest.mark.vllm
async def test_abort_all_at_vllm_is_returned_to_a_text_caller(rig, pair):
    router = await routed(rig, pair[0])
    calls = asyncio.gather(*(router.generate(PROMPT, params=LONG | {"max_new_tokens": 1500}) for _ in range(2)))
    await under_way(router, calls)
    await rig.http(pair[0].url).post("/abort_requests", {})
    assert list(map(finish, await calls)) == ["abort"] * 2


@pytest.mark.vllm
async def test_no_rollout_fails_when_vllm_is_killed(rig, pair):
    """The last on this pair, since the server stays dead."""
    router = await routed(rig, *pair, policy="round_robin")
    (await router.post("/update_weight_version", {"new_version": "14"})).ok
    calls = asyncio.gather(*(rollout(router, f"s{number}") for number in range(4)))
    await under_way(router, calls)
    doomed = psutil.Process(pair[0].child.pid)
    for process in (doomed, *doomed.children(recursive=True)):
        process.kill()
    sampled, rows = await calls, [(await router.rows(session_id=f"s{number}"))[0] for number in range(4)]
    assert (list(map(trained, rows)), await router.states()) == (sampled, ["down", "healthy"])
    assert await rescored(rows, scorer()) < 1e-3


@pytest.fixture
def mocker():
    with real.started("dynamo_mocker") as process:
        yield real.ready(process)


@pytest.mark.dynamo
async def test_dynamos_mocker_serves_recorded_rollouts(mocker, rig):
    router, ids, sampled = await routed(rig, mocker), [33, 28, 216], []
    for _ in range(3):
        reply = await router.generate(ids, "s", params={"max_new_tokens": 5})
        ids, sampled = [*ids, *reply["output_ids"], 198], sampled + reply["output_ids"]
    assert (list(map(trained, await router.rows())), len(sampled)) == ([sampled], 15)


@pytest.mark.dynamo
async def test_dynamo_tells_its_capacity(mocker, rig):
    router = await rig.router(worker_urls=(mocker.url,))
    [worker] = router.pipeline.served.fleet.workers.values()
    await until(lambda: worker.engine.kv_tokens)
    page = (await rig.http(mocker.url).get("/metrics")).content.decode()
    gauges = {one.name: one.samples[0].value for one in text_string_to_metric_families(page) if one.samples}
    blocks, size = (gauges[f"dynamo_frontend_model_{name}"] for name in ("total_kv_blocks", "kv_cache_block_size"))
    assert worker.engine.kv_tokens == blocks * size
