"""What is particular to vLLM, against a fake and against replies recorded from the real one."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse, Response

from radix.encoder import PROBE
from tests.harness import DATA
from tests.harness.fakes import fake
from tests.harness.oracle import trained
from tests.harness.rig import finish, pairs
from tests.harness.serving import until
from tests.harness.worker import HOLD


@pytest.fixture
async def vllm(rig):
    return await fake(rig, "vllm", version="1")


@pytest.fixture
async def router(rig, vllm):
    return await rig.router(vllm)


async def described(router):
    return (await router.get("/workers")).ok["workers"][0]


@pytest.mark.parametrize("path", sorted((DATA / "vllm").glob("*.json")), ids=lambda path: path.stem)
async def test_a_recorded_reply(rig, path):
    recording, vllm = json.loads(path.read_text()), await fake(rig, "vllm")
    events = recording["response"].get("events")
    if events:
        lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
        vllm.faults.append(Response("".join(f"data: {line}\n\n" for line in lines)))
        choices = [choice for event in events[:-1] for choice in event["choices"]]
    else:
        vllm.faults.append(JSONResponse(recording["response"]["body"]))
        choices = recording["response"]["body"]["choices"]
    router = rig.http((await rig.router(vllm)).url)
    answer = await router.send(recording["request"]["body"]["token_ids"], stream=bool(events))
    reply = answer.events[-1] if events else answer.ok
    expected = [(entry["token_id"], entry["logprob"]) for one in choices for entry in one["logprobs"]["content"]]
    assert (pairs(reply), finish(reply)) == (expected, choices[-1]["finish_reason"])
    if expected:
        assert reply["meta_info"]["weight_versions"] == choices[-1]["weight_versions"]
        assert list(map(trained, await router.rows())) == [reply["output_ids"]]


async def test_every_sampling_parameter_is_sent_in_its_words(router, vllm):
    await router.generate("Q")
    defaults = {"max_tokens": 128, "min_tokens": 0, "temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "logprobs": 0}
    assert vllm.last["sampling_params"].items() >= (defaults | {"repetition_penalty": 1}).items()
    same = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "presence_penalty": 1, "logit_bias": {"5": 2}}
    ours = {"max_new_tokens": None, "min_new_tokens": 1, "sampling_seed": 3, "json_schema": "{}", "stop": "x"}
    theirs = {"max_tokens": None, "min_tokens": 1, "seed": 3, "structured_outputs": {"json": "{}"}, "stop": ["x"]}
    await router.generate("Q", params=same | ours, lora_path="adapter", cache_salt="a")
    assert vllm.last["sampling_params"].items() >= (same | theirs).items()
    assert (vllm.last["model"], bool(vllm.last["cache_salt"])) == ("adapter", True)
    answer = await router.send("Q", params={"temperature": 0.001})
    assert (answer.status, "temperature" in answer.message) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_pause_behind_our_back_is_waited_out(rig, vllm, stream):
    router, direct = await rig.router(vllm, max_attempts=2), rig.http(vllm.url)
    vllm.worker.say(" one", HOLD)
    call = asyncio.ensure_future(router.send("Q", stream=stream))
    await until(lambda: vllm.worker.running and vllm.worker.scheduler.running[0].output)
    await direct.post("/pause")
    await asyncio.sleep(1)
    await direct.post("/update_weight_version", {"new_version": "2"})
    await direct.post("/resume")
    reply = (await call).events[-1] if stream else (await call).ok
    assert (reply["text"].split()[-1], (await router.stats())["worker_failures"]) == ("ok", 0)
    assert [span["version"] for span in (await router.rows())[0]["weight_versions"]] == ["1", "2"]
    assert [path for path, _ in vllm.calls].count("/inference/v1/generate") <= 5, "it is not asked again and again"


async def test_it_is_not_given_up_while_loading_weights_keeps_it_from_answering(rig, vllm):
    router = await rig.router(vllm, health_check_interval=0.1)
    router.pipeline.served.fleet.network.check_seconds = 0.3
    await router.post("/pause_generation", {})
    call = asyncio.ensure_future(router.generate("Q"))
    vllm.core_is_free.clear()
    await asyncio.sleep(2)
    assert await router.states() == ["paused"]
    vllm.core_is_free.set()
    await router.post("/continue_generation", {})
    assert ((await call)["text"], (await router.stats())["worker_failures"]) == (" ok", 0)


async def test_a_request_that_waits_for_a_paused_worker_moves_when_that_dies(rig, vllm):
    router = await rig.router(vllm)
    vllm.refuses = True
    call = asyncio.ensure_future(router.generate("Q"))
    await asyncio.sleep(0.2)
    await router.post("/workers", {"url": (await fake(rig, "vllm", version="1")).url})
    await vllm.die()
    assert (await call)["text"] == " ok"


async def test_a_stream_that_is_cut_before_its_spans_gets_a_range(router, vllm):
    vllm.worker.say(" one", lambda: vllm.worker.set_version("2"), " two", HOLD)
    async with router.session.post(router.url + "/generate", json={"text": "Q", "stream": True}) as reply:
        while b"two" not in await reply.content.readline():
            pass
    await until(lambda: not router.pipeline.in_flight)
    [row] = await router.rows()
    assert [(span["version"], span["through"]) for span in row["weight_versions"]] == [("1", "2")]


async def test_its_floor_is_no_logprob(rig, vllm):
    content = [{"token_id": 500, "logprob": -9999.0}, {"token_id": 501, "logprob": -1.0}]
    choice = {"token_ids": [500, 501], "logprobs": {"content": content}, "finish_reason": "length"}
    vllm.faults.append(JSONResponse({"choices": [choice]}))
    router = rig.http((await rig.router(vllm)).url)
    await router.generate("Q")
    assert (trained((await router.rows())[0]), (await router.stats())["tokens_masked"]["nonfinite_logprob"]) == (
        [501],
        1,
    )


@pytest.mark.parametrize("dev_mode", [True, False])
@pytest.mark.parametrize(("flag", "mode"), [("raw_logprobs", "raw"), ("processed_logprobs", "processed")])
async def test_its_logprobs_mode_is_found(rig, dev_mode, flag, mode):
    router = await rig.router(await fake(rig, "vllm", mode=flag, dev_mode=dev_mode))
    await router.generate("Q", params={"temperature": 0})
    await router.generate("Q", params={"temperature": 0.7})
    assert {row["turns"][0]["logprobs_mode"] for row in await router.rows()} == {mode}
    assert [row["turns"][0]["flags"] for row in await router.rows()] == [["greedy"], ["raw_logprobs"] * (mode == "raw")]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"scale_out": False}, "--enable-scale-out"),
        ({"mode": "raw_logits"}, "--logprobs-mode"),
        ({"mode": "raw_logits", "dev_mode": False}, "--logprobs-mode"),
    ],
)
async def test_a_server_that_cannot_serve_says_which_flag_it_needs(rig, options, advice):
    answer = await (await rig.router(await fake(rig, "vllm", **options))).send("Q")
    assert (answer.status, advice in answer.message) == (503, True)


async def test_without_development_mode_it_can_still_be_aborted(rig):
    vllm = await fake(rig, "vllm", dev_mode=False)
    router = await rig.router(vllm)
    vllm.worker.say(" one", HOLD)
    call = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: vllm.worker.running)
    (await router.post("/abort_request", {"abort_all": True})).ok
    assert finish(await call) == "abort"
    assert "VLLM_SERVER_DEV_MODE" in (await router.post("/flush_cache", {})).message


async def test_the_router_finds_stop_strings_for_a_tokens_only_server(rig):
    vllm = await fake(rig, "vllm", tokens_only=True)
    vllm.worker.say(" one two", HOLD)
    reply = await (await rig.router(vllm)).generate("Q", params={"stop": "tw"})
    assert (reply["text"], len(reply["output_ids"])) == (" one ", 2)
    await until(lambda: not vllm.worker.running)


@pytest.mark.parametrize("same_vocabulary", [True, False])
async def test_its_tokenizer_may_split_text_otherwise_but_must_have_our_vocabulary(rig, vllm, same_vocabulary):
    before, digits, after = PROBE.partition(" 1024")
    ids = [*vllm.worker.ids(before), *vllm.worker.ids(digits + after)]
    assert ids != vllm.worker.ids(PROBE)
    vllm.worker.routes["/tokenize"] = JSONResponse({"tokens": [token + (not same_vocabulary) for token in ids]})
    assert (await described(await rig.router(vllm)))["tokenizer_agrees"] is same_vocabulary


async def test_sglang_workers_with_one_seed_are_warned_of(rig, caplog):
    await rig.router(*[await rig.worker(info={"random_seed": seed}) for seed in (1, 2)])
    assert "same seed" not in caplog.text
    await rig.router(*[await rig.worker(info={"random_seed": 0}) for _ in range(2)])
    assert "same seed" in caplog.text


async def test_its_load_is_shown(router):
    await until(lambda: next(iter(router.pipeline.served.fleet.workers.values())).reported_load)
    assert (await described(router))["reported_load"] == {"running": 3, "waiting": 2, "kv_usage": 0.25}


RELOAD = {"method": "reload_weights", "kwargs": {"weights_path": "/w"}}


@pytest.mark.parametrize(
    ("path", "body", "calls"),
    [
        ("/pause_generation", {"mode": "in_place"}, [("/pause?mode=keep&clear_cache=false", None)]),
        ("/flush_cache", {}, [("/reset_prefix_cache", None)]),
        ("/release_memory_occupation", {}, [("/sleep?level=1", None)]),
        ("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]}, [("/wake_up?tags=kv_cache", None)]),
        ("/pause?mode=wait", None, [("/pause?mode=wait", {})]),
        (
            "/load_lora_adapter",
            {"lora_name": "a", "lora_path": "/a", "pinned": False},
            [("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "/a"})],
        ),
        (
            "/update_weight_version",
            {"new_version": 2, "abort_all_requests": False},
            [("/update_weight_version", {"new_version": "2"})],
        ),
        (
            "/update_weights_from_disk",
            {"model_path": "/w", "weight_version": "2"},
            [
                ("/pause?mode=wait&clear_cache=false", None),
                ("/collective_rpc", RELOAD),
                ("/update_weight_version", {"new_version": "2"}),
                ("/reset_prefix_cache?reset_running_requests=true", None),
                ("/resume", None),
            ],
        ),
    ],
)
async def test_control_is_translated(router, vllm, path, body, calls):
    await router.get("/health")
    vllm.calls.clear()
    (await router.post(path, body)).ok
    reads = ("/v1/models", "/health", "/is_paused", "/weight_info", "/metrics")
    assert [call for call in vllm.calls if call[0] not in reads] == calls


async def test_control_that_it_cannot_do_is_refused(router, vllm):
    for path, body, word in (
        ("/update_weights_from_distributed", {}, "vLLM"),
        ("/release_memory_occupation", {"tags": ["kv_cache"]}, "tags"),
        ("/pause_generation", {"mode": "sideways"}, "mode"),
    ):
        answer = await router.post(path, body)
        assert (answer.status, word in answer.message) == (400, True)
