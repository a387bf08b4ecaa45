"""A row names all that shaped its logprobs: the KV under it, its adapter, its seed, and the set it was sampled from."""

import asyncio
import base64
import json

import pytest
import torch

from slime_router import RouterError, collate
from slime_router.cli import app
from tests.harness.fakes import fake
from tests.harness.oracle import trained
from tests.harness.serving import until
from tests.harness.worker import ABORT, EXPERT_LAYERS, EXPERT_TOP_K, HOLD, experts_for

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
CHATS = {CHAT: HI, "/v1/messages": HI, "/v1/responses": {"input": "Hi"}, "/v1/completions": {"prompt": "Hi"}}


def all_cached(reply, generation):
    reply["meta_info"]["cached_tokens"] = len(generation.prompt)


async def kv_versions(router):
    return [
        [(span["version"], span.get("kv_version")) for span in row["weight_versions"]] for row in await router.rows()
    ]


@pytest.mark.parametrize(
    ("engine", "field"), [("sglang", "extra_key"), ("vllm", "cache_salt"), ("dynamo", "extra_key")]
)
async def test_each_version_has_a_salt_of_its_own(rig, engine, field):
    front = await rig.worker() if engine == "sglang" else await fake(rig, engine)
    router, salts = await rig.router(front), []
    for version in "112":
        getattr(front, "worker", front).set_version(version)  # Behind the router's back.
        if engine == "dynamo":
            (await router.post("/update_weight_version", {"new_version": version})).ok
        await router.generate("Q")
        salts.append(front.last[field])
    assert salts[0] == salts[1] != salts[2]
    assert await kv_versions(router) == [[(version, None)] for version in "112"]


@pytest.mark.parametrize("old", [False, True])
async def test_what_waits_out_a_pause_is_salted_for_the_new_weights(rig, old):
    worker = await rig.worker(old=old, version="1")
    router, worker.edit = await rig.router(worker), all_cached
    worker.say(" a", HOLD)
    resumed = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: any(one.output for one in worker.scheduler.running))
    await worker.http.post("/pause_generation", {})
    new = asyncio.ensure_future(router.generate([500]))
    await until(lambda: worker.is_asked_to_go_on and len(router.pipeline.in_flight) == 2)
    worker.set_version("2")
    await worker.http.post("/continue_generation", {})
    await asyncio.gather(resumed, new)
    first, *later = (body["extra_key"] for body in worker.received())
    assert len(later) == 2 and first not in later
    assert sorted(await kv_versions(router)) == [[("1", None), ("2", None)], [("2", None)]]


async def test_old_kv_is_named_where_it_may_have_been_read(router, worker):
    worker.set_version("1")
    worker.say(" a", lambda: worker.set_version("2"), " b")
    await router.generate("In place", extra_key="mine")
    await router.generate("Nothing cached", extra_key="mine")
    worker.edit = all_cached
    await router.generate("Cached", extra_key="mine")
    assert worker.last["extra_key"] == "mine"
    assert (await router.post("/flush_cache")).status == 200
    await router.generate("Flushed", extra_key="mine")
    assert await kv_versions(router) == [[("1", None), ("2", "1")], [("2", None)], [("2", "1")], [("2", None)]]
    assert (await router.stats())["tokens_on_old_kv"] == 4


@pytest.mark.parametrize("path", CHATS)
async def test_an_adapter_that_was_loaded_at_the_worker_is_known_by_its_bare_name(rig, path):
    vllm = await fake(rig, "vllm")
    router = await rig.router(vllm)
    vllm.adapters["step-7"] = "/adapters/7"
    for model, adapter in (("step-7", "step-7"), ("policy", None), ("base:step-7", "step-7")):
        (await router.post(path, CHATS[path] | {"model": model})).ok
        assert vllm.last.get("model") == (await router.rows())[-1]["turns"][0].get("adapter") == adapter
    assert [card["id"] for card in (await router.get("/v1/models")).ok["data"]][1:] == ["step-7"]


@pytest.mark.parametrize("how", ["at the worker", "through the router", "in place"])
async def test_each_adapter_that_is_loaded_makes_what_was_sampled_staler(rig, tmp_path, how):
    vllm = await fake(rig, "vllm")
    router, salts = await rig.router(vllm, data_dir=str(tmp_path)), set()
    await router.generate("The base model", "base")
    for step in range(6):
        name = "policy" if how == "in place" else f"step-{step}"
        loader = rig.http(vllm.url) if how == "at the worker" else router
        assert (await loader.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": name})).status == 200
        await router.generate("Q", str(step), lora_path=name)
        salts.add(vllm.last["cache_salt"])
    await router.stop()
    router = await rig.router(vllm, data_dir=str(tmp_path))
    rows = await router.rows(max_staleness=1)
    assert [(row["session_id"], row["turns"][0]["adapter_load"]) for row in rows] == [("4", 5), ("5", 6)]
    assert len(salts) == 6


async def test_choices_and_members_get_seeds_of_their_own_and_the_same_ones_each_time(router, worker):
    async def seeds(call):
        worker.calls.clear()
        await call
        return sorted(body["sampling_params"]["sampling_seed"] for body in worker.received())

    first, again = [await seeds(router.post(CHAT, HI | {"n": 4, "seed": 7})) for _ in range(2)]
    assert (len(set(first)), first[0], again) == (4, 7, first)
    members = await router.open_group("g", size=4, sampling_params={"sampling_seed": 7})
    assert await seeds(asyncio.gather(*(router.generate("Q", one["session_id"]) for one in members))) == first


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
async def test_replicas_that_were_launched_alike_sample_differently(rig, engine):
    fronts = [await fake(rig, engine) for _ in range(2)]
    router = await rig.router(*fronts, policy="round_robin")
    for _ in range(4):
        await router.generate("Q")
    seeds = {body.get("sampling_params", body)["seed"] for front in fronts for body in front.requests}
    assert len(seeds - {None}) == 4


@pytest.mark.sockets
async def test_raw_logprobs_at_a_temperature_reach_no_trainer(rig, tmp_path):
    router, flag, warm = await rig.router(await fake(rig, "vllm")), "--logprobs-mode", {"temperature": 0.7}
    await router.generate("Q", "s", params=warm)
    await router.reward(1, session_id="s", group_id="g")
    refused = [
        await router.send("Q", params=warm, return_logprob=True),
        await router.post(CHAT, HI | warm | {"logprobs": True}),
        await router.get("/groups?size=1"),
        await router.get("/trajectories?finished=true"),
        await router.post("/retrieve_from_text", {"text": "Q ok"}),
    ]
    assert [(answer.status, flag in answer.message) for answer in refused] == [(400, True)] * 2 + [(409, True)] * 3
    for layout in ("flat", "tree"):
        with pytest.raises(RouterError, match=flag):
            collate(await router.rows(), layout=layout)
    for name in ("slime", "verl", "trl"):
        with pytest.raises(RouterError, match=flag):
            await asyncio.to_thread(
                app, ["export", "--url", router.url, "--format", name, "--out", str(tmp_path / "out")]
            )
    assert (await router.groups(size=1, without_flag="raw_logprobs"))["groups"] == []


async def test_a_trainer_may_want_raw_logprobs(rig):
    router = await rig.router(await fake(rig, "vllm"), accept_raw_logprobs=True)
    await router.generate("Q", "s", params={"temperature": 0.7}, return_logprob=True)
    await router.reward(1, session_id="s")
    assert collate((await router.page(finished=True))["trajectories"])["loss_mask"].sum() == 2


async def test_a_temperature_goes_to_the_workers_that_count_it(rig, worker):
    router = await rig.router(await fake(rig, "vllm"), worker, policy="round_robin")
    for temperature in (0.7, 0.7, 1, 1):
        await router.generate("Q", params={"temperature": temperature}, return_logprob=True)
    assert sorted(row["turns"][0]["logprobs_mode"] for row in await router.rows()) == ["raw", *["tempered"] * 3]


def with_masks(reply, generation):
    if generation.body.get("return_sampling_mask"):
        meta = reply["meta_info"]
        meta["output_token_sampling_mask"] = [[token, 0] for token in reply["output_ids"]]
        meta["output_token_sampling_logprobs"] = [entry[0] / 2 for entry in meta["output_token_logprobs"]]


async def replaying(rig, engine, **options):
    if engine == "vllm":
        front = await fake(rig, "vllm", mode="processed_logprobs", replays=True)
        return front, front.worker
    worker = await rig.worker(**options)
    worker.edit = with_masks
    return worker, worker


@pytest.mark.parametrize("path", CHATS)
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
async def test_masks_top_k_and_experts_are_recorded_in_any_protocol_through_a_resume(rig, tmp_path, engine, path):
    front, worker = await replaying(rig, engine)
    router = await rig.router(front, max_cache_mb=0.0001)
    await router.open("s", return_sampling_mask=True, return_routed_experts=True, top_logprobs_num=1)
    sampled = [*worker.say("a b", ABORT), *worker.say(" c"), worker.eos]
    assert (await router.post(f"/sessions/s{path}", CHATS[path] | {"stream": path == CHAT})).status == 200
    [row] = await rig.http(router.url).rows(top_p=True, top_logprobs=True, routed_experts=True)
    start = row["turns"][0]["start"]
    assert (trained(row), row["turns"][0]["logprobs_mode"]) == (sampled, "processed")
    assert row["top_p_token_ids"] == [kept for token in sampled for kept in (token, 0)]
    assert row["top_ids"] == [[]] * start + [[token] for token in sampled]
    share = 0.5 if engine == "sglang" else 1
    assert row["rollout_logp"][start:] == [share * logprob for [logprob] in row["top_logp"][start:]]
    assert base64.b64decode(row["routed_experts"]) == experts_for(row["tokens"])


@pytest.mark.parametrize(("engine", "incremental"), [("sglang", False), ("sglang", True), ("vllm", False)])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_resumed_reply_has_a_mask_for_each_token(rig, engine, incremental, stream):
    front, worker = await replaying(rig, engine, incremental=incremental)
    sampled = [*worker.say(" a b", ABORT), *worker.say(" c"), worker.eos]
    answer = await (await rig.router(front)).send("Q", return_sampling_mask=True, stream=stream)
    meta = (answer.events[-1] if stream else answer.ok)["meta_info"]
    assert meta["output_token_sampling_mask"] == [[token, 0] for token in sampled]
    assert len(meta["output_token_sampling_logprobs"]) == len(sampled)


@pytest.mark.sockets
async def test_masks_and_top_k_reach_each_trainers_format(rig, tmp_path):
    worker, _ = await replaying(rig, "sglang")
    router, first, end = await rig.router(worker), worker.ids(" ok")[0], worker.eos
    await router.open("s", group_id=0, return_sampling_mask=True, top_logprobs_num=1)
    for prompt in ("Q", "Q ok<|im_end|>A"):
        await router.generate(prompt, "s")
    await router.reward(1, session_id="s")
    for name in ("slime", "verl", "trl"):
        flags = ["--format", name, "--top-logprobs", "--out", str(tmp_path / name)]
        await asyncio.to_thread(app, ["export", "--url", router.url, *flags])
    [sample], offsets = torch.load(tmp_path / "slime")["samples"], [0, 2, 4, 4, 6, 8]
    assert sample["rollout_top_p_token_offsets"] == offsets
    assert sample["rollout_topk_token_ids"] == [[token] for token in sample["tokens"][1:]]
    verl = json.loads((tmp_path / "verl").read_text())["extra_fields"]
    trl = {name: values[0] for name, values in json.loads((tmp_path / "trl").read_text()).items()}
    for fields in (verl, trl):
        assert (fields["top_p_token_offsets"], fields["top_ids"]) == (offsets, [[first], [end], [], [first], [end]])


async def test_a_vllm_without_the_flag_for_masks_names_it(rig):
    answer = await (await rig.router(await fake(rig, "vllm"))).send("Q", return_sampling_mask=True)
    assert (answer.status, "--return-sampling-mask" in answer.message) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
async def test_a_pair_gives_the_prefill_workers_experts_and_then_the_decode_workers(rig, engine, stream):
    def without_the_prompts(reply, generation):
        if "routed_experts" in reply["meta_info"]:
            rows, zeros = base64.b64decode(reply["meta_info"]["routed_experts"]), 4 * EXPERT_LAYERS * EXPERT_TOP_K * 3
            reply["meta_info"]["routed_experts"] = base64.b64encode(bytes(zeros) + rows[zeros:]).decode()

    (prefill, first), (decode, second) = [await replaying(rig, engine) for _ in range(2)]
    router, second.edit = await rig.router(), without_the_prompts
    for front, role in ((prefill, "prefill"), (decode, "decode")):
        (await router.post("/workers", {"url": front.url, "worker_type": role})).ok
    first.say(" one")
    first.edit = lambda reply, generation: reply["meta_info"].update(
        routed_experts=base64.b64encode(experts_for([*generation.prompt, 0])).decode()
    )
    second.say(" one two")
    answer = await router.send([500, 501, 502], return_routed_experts=True, stream=stream)
    [row] = await router.rows(routed_experts=True)
    for holder in (row, (answer.events[-1] if stream else answer.ok)["meta_info"]):
        assert base64.b64decode(holder["routed_experts"]) == experts_for(row["tokens"])


@pytest.mark.parametrize("engine", ["sglang_grpc", "trtllm", "dynamo"])
async def test_a_version_that_the_router_was_told_outlives_its_restart(rig, tmp_path, engine):
    front = await fake(rig, engine)
    router = await rig.router(front, data_dir=str(tmp_path))
    (await router.post("/update_weight_version", {"new_version": "7"})).ok
    await router.stop()
    [worker] = (await (await rig.router(front, data_dir=str(tmp_path))).get("/workers")).ok["workers"]
    assert (worker["weight_version"], worker["state"]) == ("7", "healthy")
