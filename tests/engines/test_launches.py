"""Workers as trainers launch them: each works, or is refused when it joins."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse

from slime_router.core.errors import Unfit
from slime_router.engines.sglang_info import runtime_config
from tests.engines.test_contract import spans
from tests.harness.fakes import fake
from tests.harness.oracle import trained
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import HOLD

EAGLE = {"speculative_algorithm": "EAGLE", "device": "cuda", "speculative_accept_threshold_acc": 1.0}
STORAGE = {"hicache_storage_backend": "mooncake"}


@pytest.mark.parametrize(
    ("info", "advice"),
    [
        ({"tokenizer_worker_num": 1}, None),
        ({"tokenizer_worker_num": 2}, "--tokenizer-worker-num"),
        (STORAGE | {"version": "0.5.15.post1"}, "0.5.15.post1"),
        (STORAGE | {"version": "0.5.16"}, "--hicache-storage-backend"),
        (STORAGE | {"version": "0.5.23"}, None),
        (STORAGE | {"version": "1.0.1"}, None),
        (EAGLE, None),
        (EAGLE | {"device": "cpu"}, "--speculative-algorithm"),
        (EAGLE | {"device": "xpu"}, "--speculative-algorithm"),
        (EAGLE | {"attention_backend": "aiter"}, "--speculative-algorithm"),
        (EAGLE | {"attention_backend": "aiter", "speculative_use_rejection_sampling": True}, None),
        (EAGLE | {"speculative_accept_threshold_acc": 0.9}, "--speculative-accept-threshold-acc"),
        (EAGLE | {"speculative_accept_threshold_single": 0}, "--speculative-accept-threshold-single"),
    ],
)
def test_which_launches_are_refused(info, advice):
    if advice is None:
        assert runtime_config(info | {"model_path": "m"}).model_path == "m"
        return
    with pytest.raises(Unfit, match=advice):
        runtime_config(info)


@pytest.mark.parametrize(("flag", "ranks", "limit"), [(None, [2048], 2048), (64, [64, 64], 128), (64, [], 64)])
def test_the_limit_on_requests_is_that_of_all_ranks(flag, ranks, limit):
    states = [{"effective_max_running_requests_per_dp": one} for one in ranks]
    assert runtime_config({"max_running_requests": flag, "internal_states": states}).capacity == limit


async def test_a_worker_that_is_refused_hears_why_and_is_not_kept(rig, router):
    unfit = await rig.worker(info={"tokenizer_worker_num": 2})
    answer = await router.post("/workers", {"url": unfit.url})
    assert (answer.status, "--tokenizer-worker-num" in answer.message, await router.states()) == (
        409,
        True,
        ["healthy"],
    )


async def test_a_room_belongs_to_the_prefill_rank_that_gets_it(rig):
    prefill, decode = await rig.worker(info={"dp_size": 4}), await rig.worker()
    router = await rig.router()
    for worker, role in ((prefill, "prefill"), (decode, "decode")):
        (await router.post("/workers", {"url": worker.url, "worker_type": role})).ok
    await asyncio.gather(*(router.generate(f"Q{number}") for number in range(16)))
    await router.generate("Mine", data_parallel_rank=3)
    await until(lambda: len(prefill.received()) == 17)
    assert all(body["bootstrap_room"] % 4 == body["routed_dp_rank"] for body in prefill.received())
    assert (len({body["routed_dp_rank"] for body in prefill.received()}), prefill.last["routed_dp_rank"]) == (4, 3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("incremental", [False, True])
async def test_the_router_finds_stop_strings_for_a_worker_without_a_tokenizer(rig, stream, incremental):
    worker = await rig.worker(info={"skip_tokenizer_init": True}, incremental=incremental)
    worker.edit = lambda reply, generation: reply.pop("text")
    router, sampled = await rig.router(worker, stream_interval=1), worker.say(" one two", HOLD)
    answer = await router.send("Q", params={"stop": "tw"}, stream=stream)
    replies = answer.events if stream else [answer.ok]
    text = "".join(reply["text"] for reply in replies) if incremental else replies[-1]["text"]
    assert (text, finish(replies[-1]), worker.last["sampling_params"]["stop"]) == (" one ", "stop", None)
    assert [trained(row) for row in await router.rows()] == [sampled]
    await until(lambda: not worker.running)


@pytest.mark.parametrize("params", [{"regex": "a+"}, {"json_schema": "{}"}, {"min_new_tokens": 1}, {"stop_regex": "a"}])
async def test_what_needs_a_tokenizer_goes_to_a_worker_that_has_one(rig, params):
    without = await rig.worker(info={"skip_tokenizer_init": True})
    router = await rig.router(without)
    answer = await router.send("Q", params=params)
    assert (answer.status, "--skip-tokenizer-init" in answer.message) == (400, True)
    (await router.post("/workers", {"url": (await rig.worker()).url})).ok
    await asyncio.gather(*(router.generate(f"Q{number}", params=params) for number in range(4)))
    assert not without.received()


async def test_sampling_masks_are_refused_under_speculation(rig):
    answer = await (await rig.router(await rig.worker(info=EAGLE))).send("Q", return_sampling_mask=True)
    assert (answer.status, "--speculative-algorithm" in answer.message) == (400, True)


async def test_a_deterministic_worker_gets_a_seed_for_each_request(rig):
    worker = await rig.worker(info={"enable_deterministic_inference": True})
    router = await rig.router(worker)
    await router.generate("Q", params={"n": 4})
    await router.generate("Q", params={"sampling_seed": 7})
    seeds = [body["sampling_params"]["sampling_seed"] for body in worker.received()]
    assert (len(set(seeds)), seeds[-1]) == (5, 7)


@pytest.mark.parametrize(("spread", "mode"), [(0.0, "tempered"), (2.0, "raw")])
async def test_raw_logprobs_are_found_before_the_first_request_that_they_would_spoil(rig, spread, mode):
    def two_likeliest(reply, generation):
        if "output_top_logprobs" in reply["meta_info"]:
            reply["meta_info"]["output_top_logprobs"] = [[[-9, 1, None], [-9 - spread, 2, None]]]

    worker = await rig.worker(info={"version": "0.5.23"})
    worker.edit, router = two_likeliest, await rig.router(worker)
    await router.generate("Q")
    assert len(worker.received()) == 1
    answers = [await router.send("Q", params={"temperature": 0.7}, return_logprob=True) for _ in range(2)]
    assert (await router.get("/workers")).ok["workers"][0]["config"]["logprobs_mode"] == mode
    if mode == "raw":
        assert all("SGLANG_RETURN_ORIGINAL_LOGPROB" in answer.message for answer in answers)
    assert len(worker.received()) == (2 if mode == "raw" else 4)


async def test_a_rid_that_was_aborted_is_not_sent_again(router, worker):
    (await router.post("/abort_request", {"rid": "job"})).ok
    assert (await router.generate("Q", rid="job"))["meta_info"]["id"] == "job"
    assert worker.last["rid"] != "job"


@pytest.mark.parametrize("old", [False, True])
async def test_nothing_runs_on_a_worker_while_its_memory_is_released(rig, old):
    worker, running_at = await rig.worker(old=old), []

    async def note(scope, receive, send):
        running_at.append(worker.running)
        await JSONResponse({})(scope, receive, send)

    worker.routes |= {"/release_memory_occupation": note, "/resume_memory_occupation": note}
    router = await rig.router(worker)
    worker.say(" one", HOLD)
    call = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: any(one.output for one in worker.scheduler.running))
    for path, body in (
        ("/release_memory_occupation", {}),
        ("/resume_memory_occupation", {"tags": ["weights"]}),
        ("/pause_generation", {}),
        ("/continue_generation", {}),
    ):
        (await router.post(path, body)).ok
        assert worker.scheduler.paused and not call.done()
    (await router.post("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})).ok
    assert ((await call)["text"], running_at) == (" one ok", [0, 0, 0])


async def test_memory_is_not_released_under_frozen_generations(router, worker):
    (await router.post("/pause_generation", {"mode": "in_place"})).ok
    assert (await router.post("/release_memory_occupation", {})).status == 409
    assert not worker.received("/release_memory_occupation")


async def test_a_version_that_is_told_late_makes_the_one_before_a_range(router, worker):
    for version, late in (("1", False), ("2", True), ("3", False)):
        (await router.post("/update_weight_version", {"new_version": version, "late": late})).ok
        await router.generate(f"Q{version}")
    assert list(map(spans, await router.rows())) == [[("1", "2")], [("2", None)], [("3", None)]]


@pytest.mark.parametrize(
    "options",
    [{"old": True}, {"old": True, "dev_mode": False}, {"parallel": {"data_parallel_size": 2}}],
    ids=json.dumps,
)
async def test_vllm_is_aborted_by_hanging_up_where_no_route_reaches_every_request(rig, options):
    vllm = await fake(rig, "vllm", **options)
    router, sampled = await rig.router(vllm), vllm.worker.say(" one", HOLD)
    call = asyncio.ensure_future(router.generate("Q", rid="job", params={"stream_interval": 1}))
    await until(lambda: any(one.output.ids for one in router.pipeline.in_flight if one.attempt))
    (await router.post("/abort_request", {"rid": "job"})).ok
    assert (finish(await call), (await call)["output_ids"]) == ("abort", sampled)
    await until(lambda: not vllm.worker.running)
    assert not [path for path, _ in vllm.calls if "abort" in path]


async def test_an_older_vllm_is_told_its_version_and_its_own_aborts_are_seen(rig):
    vllm = await fake(rig, "vllm", old=True, dev_mode=False, version="3")
    router = await rig.router(vllm)
    (await router.post("/update_weight_version", {"new_version": "3", "late": False})).ok
    vllm.worker.say(" one", HOLD)
    call = asyncio.ensure_future(router.generate([5, 6]))
    await until(lambda: any(one.output for one in vllm.worker.scheduler.running))
    vllm.worker.scheduler.abort()
    assert (finish(await call), (await call)["meta_info"]["weight_version"]) == ("abort", "3")
    assert "0.33" in (await router.send("Q", image_data="data:image/png;base64,AAAA")).message


async def test_trls_weight_sync_reaches_every_worker_also_on_an_older_vllm(rig):
    fleet = [await fake(rig, "vllm", old=True), await fake(rig, "vllm")]
    router = await rig.router(*fleet)
    for path in ("start_weight_update", "update_weights", "finish_weight_update", "reset_encoder_cache"):
        (await router.post(f"/{path}", {})).ok
        assert all((f"/{path}") in dict(vllm.calls) for vllm in fleet)
    workers = (await router.get("/workers")).ok["workers"]
    assert [(worker["state"], worker["weight_version"]) for worker in workers] == [("healthy", "1")] * 2
