"""Prefill and decode on vLLM, TensorRT-LLM and gRPC SGLang."""

import asyncio

import grpc
import pytest
from starlette.responses import JSONResponse

from tests.harness.fakes import fake
from tests.harness.oracle import trained
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import HOLD

in_sequence = pytest.mark.parametrize("engine", ["vllm", "trtllm"])


async def paired(rig, engine, settings=None, **options):
    prefill, decode = await fake(rig, engine, **options), await fake(rig, engine, **options)
    router = await rig.router(**(settings or {}))
    for front, role in ((prefill, "prefill"), (decode, "decode")):
        (await router.post("/workers", {"url": front.url, "worker_type": role, "engine": engine})).ok
    return router, prefill, decode


def script(engine, prefill, decode):
    """vLLM's decode worker samples the first token again. TensorRT-LLM's is handed it."""
    prefill.worker.say(" one")
    decode.worker.say(" one two" if engine == "vllm" else " two")


@in_sequence
@pytest.mark.parametrize("stream", [False, True])
async def test_the_first_token_is_recorded_once(rig, engine, stream):
    router, prefill, decode = await paired(rig, engine)
    script(engine, prefill, decode)
    answer = await router.send("Q", stream=stream)
    assert (answer.events[-1] if stream else answer.ok)["text"] == " one two"
    assert list(map(trained, await router.rows())) == [[*prefill.worker.ids(" one two"), prefill.worker.eos]]


async def test_vllm_gets_the_whole_handoff_and_makes_one_draw_for_the_first_token(rig):
    router, prefill, decode = await paired(rig, "vllm")
    await router.generate("Q")
    assert (prefill.last["sampling_params"]["max_tokens"], decode.last["sampling_params"]["max_tokens"]) == (1, 128)
    assert decode.last["kv_transfer_params"]["remote_id"] == 2**60 + 1
    assert prefill.last["sampling_params"]["seed"] == decode.last["sampling_params"]["seed"] is not None


@pytest.mark.parametrize(("key", "status"), [("secret", 200), ("wrong", 400)])
async def test_tensorrt_gets_the_whole_handoff_signed(rig, key, status):
    router, _, _ = await paired(rig, "trtllm", {"worker_admin_key": key}, key="secret")
    assert (await router.send("Q")).status == status


@in_sequence
@pytest.mark.parametrize(("steps", "params", "reason"), [([], {}, "stop"), ([" one"], {"max_new_tokens": 1}, "length")])
async def test_a_first_token_that_ends_the_reply_skips_the_second_step(rig, engine, steps, params, reason):
    router, prefill, decode = await paired(rig, engine)
    prefill.worker.say(*steps)
    reply = await router.generate("Q", params=params)
    assert (finish(reply), len(reply["output_ids"]), decode.requests) == (reason, 1, [])
    assert list(map(trained, await router.rows())) == [reply["output_ids"]]


@in_sequence
async def test_a_failed_second_step_is_tried_again_from_the_first(rig, engine):
    router, prefill, decode = await paired(rig, engine)
    prefill.worker.say(" lost")
    decode.faults.append(JSONResponse({"error": {"message": "the transfer failed"}}, 500))
    script(engine, prefill, decode)
    assert (await router.generate("Q"))["text"] == " one two"
    assert (len(prefill.requests), len(decode.requests), len(await router.rows())) == (2, 2, 1)


@in_sequence
async def test_a_dead_prefill_worker_is_the_one_that_is_blamed(rig, engine):
    router, prefill, _ = await paired(rig, engine)
    await prefill.die()
    assert ((await router.send("Q")).status, await router.states()) == (503, ["down", "healthy"])


@in_sequence
async def test_an_abort_during_the_first_step(rig, engine):
    router, prefill, decode = await paired(rig, engine)
    prefill.worker.say(HOLD)
    call = asyncio.ensure_future(router.generate("Q", rid="job"))
    await until(lambda: prefill.worker.running)
    (await router.post("/abort_request", {"rid": "job"})).ok
    assert (finish(await call), decode.requests) == ("abort", [])


async def test_a_prefill_worker_pairs_only_with_its_own_engine(rig):
    router, _, decode = await paired(rig, "vllm")
    stranger = await fake(rig, "trtllm")
    await router.post("/workers", {"url": stranger.url, "worker_type": "decode"})
    for number in range(4):
        await router.generate(f"Q{number}")
    assert (len(decode.requests), stranger.requests) == (4, [])


async def test_a_grpc_pair_gets_one_room_at_once_and_fails_together(rig):
    router, prefill, decode = await paired(rig, "sglang_grpc")
    assert (await router.generate("Q"))["text"] == " ok"
    await until(lambda: prefill.requests)
    assert prefill.last.disaggregated_params == decode.last.disaggregated_params
    assert decode.last.disaggregated_params.bootstrap_port == 8998
    prefill.faults.append((grpc.StatusCode.INVALID_ARGUMENT, "too long"))
    decode.worker.say(HOLD)
    answer = await router.send("Q")
    assert (answer.status, answer.message) == (400, "too long")
    await until(lambda: not decode.worker.running)
