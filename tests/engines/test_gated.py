"""Engines whose pause and version the router keeps: TensorRT-LLM, gRPC SGLang and Dynamo."""

import asyncio
import math
from dataclasses import replace

import grpc
import pytest
from starlette.responses import JSONResponse, Response

from slime_router import SlimeRouter
from slime_router.core.config import Config
from slime_router.core.sharding import shard_of
from slime_router.rollouts.arrange import prepare_folder
from tests.harness import models
from tests.harness.fakes import fake
from tests.harness.fakes.front import pairs_in
from tests.harness.fakes.trtllm import signature
from tests.harness.oracle import trained
from tests.harness.rig import finish
from tests.harness.serving import Served, until
from tests.harness.worker import ABORT, HOLD

each = pytest.mark.parametrize("engine", ["trtllm", "sglang_grpc", "dynamo"])


def spans(row):
    return [(span["version"], span.get("through")) for span in row["weight_versions"]]


async def tell(router, front, version, **options):
    front.worker.set_version(version)
    (await router.post("/update_weight_version", {"new_version": version, **options})).ok


@each
async def test_a_version_that_changes_under_a_request_is_a_range(rig, engine):
    front = await fake(rig, engine)
    router = await rig.router(front)
    await tell(router, front, "1")
    front.worker.say(HOLD, " one")
    call = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: front.worker.running)
    await tell(router, front, "2", abort_all_requests=False)
    front.worker.released = True
    await call
    assert spans((await router.rows())[0])[0] == ("1", "2")


@each
async def test_a_worker_that_comes_back_has_not_got_the_version_that_it_was_told(rig, engine):
    front, other = await fake(rig, engine), await rig.worker()
    router = await rig.router(front, other, health_check_interval=0.1)
    await tell(router, front, "5")
    states = router.pipeline.served.fleet.workers[front.url]
    await front.die()
    await until(lambda: states.state == "down")
    await front.start()
    await until(lambda: states.state == "stale")
    await tell(router, front, "5")
    assert await router.states() == ["healthy"] * 2


@each
async def test_what_it_cannot_do_is_refused_and_changes_nothing(rig, engine):
    router = await rig.router(await fake(rig, engine))
    for path, body, word in (
        ("/pause_generation", {"mode": "in_place"}, "mode"),
        ("/update_weight_version", {}, "new_version"),
        ("/update_weights_from_disk", {"model_path": "/w"}, "/update_weights_from_disk"),
    ):
        answer = await router.post(path, body)
        assert (answer.status, word in answer.message) == (400, True)
    assert (await router.generate("Q"))["text"] == " ok"


@each
async def test_a_client_that_leaves_ends_the_generation(rig, engine):
    front = await fake(rig, engine)
    router = await rig.router(front)
    front.worker.say(" one", HOLD)
    call = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: front.worker.running)
    call.cancel()
    await until(lambda: not front.worker.running)


@pytest.mark.parametrize("engine", ["trtllm", "sglang_grpc", "dynamo", "vllm"])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_routers_text_is_sglangs_even_where_a_character_is_cut(rig, worker, engine, stream):
    texts = []
    for front in (worker, await fake(rig, engine)):
        router, ids = await rig.router(front), worker.ids(" naïve 🦩<|im_start|> 🦩")
        for budget in range(1, len(ids) + 1):
            getattr(front, "worker", front).say(ids)
            answer = await router.send("Q", params={"max_new_tokens": budget}, stream=stream)
            texts.append((answer.events[-1] if stream else answer.ok)["text"])
    assert texts[: len(ids)] == texts[len(ids) :]


async def test_every_shard_knows_the_pause_and_the_version_even_one_that_starts_later(rig):
    front, served = await fake(rig, "trtllm"), [Served(None), Served(None)]
    config = Config(hf_checkpoint=models.smol(), worker_urls=(front.url,), shards=2)
    config = replace(config, data_dir=str(prepare_folder(config)))
    for index, one in enumerate(served):
        one.app = SlimeRouter(config, _shard=index, _shard_urls=[each.url for each in served]).app
    first, second = rig.http((await rig.serve(served[0])).url), rig.http(served[1].url)
    await first.post("/pause_generation", {})
    await tell(first, front, "3")
    await rig.serve(served[1])
    call = asyncio.ensure_future(second.generate("Q", next(name for name in "abcdef" if shard_of(name, 2) == 1)))
    await asyncio.sleep(0.3)
    assert (await second.states(), front.requests) == (["paused"], [])
    await first.post("/continue_generation", {})
    assert (await call)["meta_info"]["weight_version"] == "3"


async def test_tensorrt_gets_every_sampling_parameter_in_its_words(rig):
    front = await fake(rig, "trtllm")
    router = await rig.router(front)
    await router.generate("Q")
    assert front.last.items() >= {"max_tokens": 128, "temperature": 1, "top_p": 1, "top_k": 0, "logprobs": 1}.items()
    params = {"repetition_penalty": 1.5, "sampling_seed": 4, "json_schema": '{"type": "object"}'}
    await router.generate([5, 6, 7], params=params)
    assert (front.last["prompt_ignore_length"], front.last["seed"]) == (3, 4)
    assert front.last["response_format"] == {"type": "json", "schema": {"type": "object"}}


async def test_tensorrt_takes_an_adapter_once_the_router_knows_its_files(rig):
    front = await fake(rig, "trtllm")
    router, numbers = await rig.router(front), set()
    assert "lora_path" in (await router.send("Q", lora_path="a")).message
    for _ in range(2):
        (await router.post("/load_lora_adapter", {"lora_name": "a", "lora_path": "/files"})).ok
        await router.generate("Q", lora_path="a")
        numbers.add(front.last["lora_request"]["lora_int_id"])
    assert (front.last["lora_request"]["lora_path"], len(numbers)) == ("/files", 2)
    (await router.post("/unload_lora_adapter", {"lora_name": "a"})).ok
    assert (await router.send("Q", lora_path="a")).status == 400


@pytest.mark.parametrize("path", ["/update_weights", "/release_memory", "/resume_memory_occupation"])
async def test_a_signed_body_passes_unchanged(rig, path):
    router, body = await rig.router(await fake(rig, "trtllm", key="k")), b'{ "tags" :["model"],\n"x": 1.0}'
    assert (await router.post(path, body, {"x-trtllm-rl-control-auth": signature("k", body)})).status == 200
    assert (await router.post(path, body)).status == 401


async def test_tensorrts_own_cancellation_is_an_abort_and_short_logprobs_do_not_train(rig):
    front = await fake(rig, "trtllm")
    router = await rig.router(front)
    front.worker.say(" one", ABORT)
    assert ((await router.generate("Q"))["text"], (await router.stats())["resumes"]) == (" one ok", 1)
    event = '{"choices":[{"token_ids":[5,6],"logprobs":{"token_logprobs":[-1.0]},"finish_reason":"length"}]}'
    front.faults.append(Response(f"data: {event}\n\ndata: [DONE]\n\n"))
    await router.generate("Q", "short")
    assert list(map(trained, await router.rows(session_id="short"))) == [[]]


async def test_grpc_never_gets_a_zero_that_means_something_else(rig):
    front = await fake(rig, "sglang_grpc")
    router = await rig.router(front)
    await router.generate("Q")
    params = front.last.sampling_params
    assert (params.temperature, params.max_new_tokens, params.n, front.last.logprob_start_len) == (1, 128, 1, -1)
    await router.generate("Q", params={"max_new_tokens": None, "ebnf": "root", "logit_bias": {"7": 1}})
    params = front.last.sampling_params
    assert (params.HasField("max_new_tokens"), params.ebnf_grammar, params.logit_bias["7"]) == (False, "root", 1)
    assert "sampling_seed" in (await router.send("Q", params={"sampling_seed": 1})).message
    assert "lora_path" in (await router.send("Q", lora_path="a")).message
    assert (await router.post("/flush_cache")).status == 200
    assert (await router.get("/get_model_info")).status == 400


async def test_a_nan_which_only_grpc_can_carry_is_masked_and_counted(rig, monkeypatch):
    def with_nan(event):
        return [(token, logprob if place else math.nan) for place, (token, logprob) in enumerate(pairs_in(event))]

    monkeypatch.setattr("tests.harness.fakes.sglang_grpc.pairs_in", with_nan)
    front = await fake(rig, "sglang_grpc")
    router = rig.http((await rig.router(front)).url)
    await router.generate("Q")
    masked = (await router.rows())[0]["loss_mask"][1:].count(0)
    assert (await router.stats())["tokens_masked"]["nonfinite_logprob"] == masked > 0


async def test_a_grpc_abort_takes_no_other_request_with_it(rig):
    front = await fake(rig, "sglang_grpc")
    router = await rig.router(front)
    front.worker.improvise = lambda generation: [HOLD, " one"]
    leaving, staying = (asyncio.ensure_future(router.generate("Q", rid=rid)) for rid in ("job-1", "job-10"))
    await until(lambda: front.worker.running == 2)
    leaving.cancel()
    await until(lambda: front.worker.running == 1)
    front.worker.released = True
    assert ((await staying)["text"], (await router.stats())["aborts"]) == (" one", 0)


async def test_a_grpc_call_that_ignores_its_abort_is_cancelled(rig, monkeypatch):
    monkeypatch.setattr("slime_router.engines.sglang_grpc.ABORT_GRACE_SECONDS", 0.1)
    front = await fake(rig, "sglang_grpc")
    router = await rig.router(front)
    front.worker.scheduler.abort = lambda prefix="": None
    front.worker.say(HOLD)
    call = asyncio.ensure_future(router.generate([5], rid="job"))
    await until(lambda: front.worker.running)
    await router.post("/abort_request", {"rid": "job"})
    assert finish(await call) == "abort"


async def test_a_grpc_servers_fault_is_tried_again(rig):
    front = await fake(rig, "sglang_grpc")
    router = await rig.router(front)
    front.faults.append((grpc.StatusCode.INTERNAL, "the scheduler failed"))
    assert ((await router.generate("Q"))["text"], (await router.stats())["worker_failures"]) == (" ok", 1)


async def test_dynamos_own_versions_are_believed_and_may_go_back_during_an_update(rig):
    front = await fake(rig, "dynamo", versions=True)
    router = await rig.router(front)
    for version in "6767":
        front.worker.set_version(version)
        await router.generate("Q")
    assert [row["weight_versions"][0] for row in await router.rows()] == [
        {"version": version, "start": 1, "end": 3} for version in "6767"
    ]
    assert ((await router.stats())["weight_version"], await router.states()) == ("7", ["healthy"])


async def test_dynamo_without_a_worker_is_down_and_its_errors_keep_their_status(rig):
    front = await fake(rig, "dynamo")
    router = await rig.router(front, health_check_interval=0.1)
    front.faults.append(Response('data: {"error": {"message": "ValueError: too long", "code": 500}}\n\n'))
    answer = await router.send("Q")
    assert (answer.status, answer.message) == (400, "ValueError: too long")
    front.faults.append(JSONResponse({"message": "overloaded"}, 529))
    assert (await router.send("Q")).status == 503
    front.models.clear()
    await until(lambda: not router.pipeline.served.fleet.live())
