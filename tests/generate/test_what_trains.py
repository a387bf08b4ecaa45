"""A token whose logprob no trainer can compute again does not train, and neither does another model's."""

import asyncio
import json

import anthropic
import openai
import pytest
from msgspec.structs import replace

from radix.turn import Shown, Turn
from slime_router import collate
from slime_router.core.adapters import Adapters
from slime_router.rollouts.model import Rollout, Setup
from slime_router.rollouts.training import side_calls
from tests.harness import models
from tests.harness.fakes import fake
from tests.harness.oracle import trained
from tests.harness.rig import finish, joined
from tests.harness.worker import ABORT, IMAGE_TOKEN

CHAT, HI = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"type": "function", "function": {"name": "weather"}}
TURN = Turn(id=1, asked=1, start=0, own_context=b"", sampled=b"", logprobs=b"", spans=(), shown=Shown(0), finish="stop")


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"temperature": 0}, "greedy"),
        ({"top_k": 1}, "greedy"),
        ({"tools": [TOOL], "tool_choice": "required"}, "grammar"),
        ({"response_format": {"type": "json_object"}}, "grammar"),
        ({"regex": " ok"}, "grammar"),
    ],
)
async def test_a_constrained_turn_is_masked_and_counted_unless_it_is_wanted(router, asked, cause):
    await router.open("wanted", train_constrained=True)
    await router.open("evaluation", train=False)
    for session in ("plain", "wanted", "evaluation", "evaluation-by-its-reward"):
        (await router.post(f"/sessions/{session}{CHAT}", HI | asked)).ok
        await router.reward(1, session_id=session, **({"train": False} if "by" in session else {}))
        [row] = await router.rows(session_id=session)
        assert (sum(row["loss_mask"]), cause in row["turns"][0]["flags"]) == (0 if session == "plain" else 2, True)
        if session == "plain":
            assert (await router.stats())["tokens_masked"][cause] == 2


async def test_only_the_constrained_turn_of_a_text_is_masked_when_it_is_retrieved(router):
    await router.generate("Q", params={"temperature": 0})
    await router.generate("Q ok<|im_end|>Q")
    assert (await router.retrieve("Q ok<|im_end|>Q ok"))["loss_mask"] == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("calls", "train_model", "masked"),
    [
        ("policy:1 judge:9", None, "judge"),
        ("gpt-4o:5 titler:2 gpt-4o:1 titler:3", None, "titler titler"),
        ("gpt-4o:5", None, ""),
        (":1 judge:9", None, "judge"),
        ("policy:1 judge:9", "*", ""),
        ("policy:1 judge:9", "judge", "policy"),
    ],
)
def test_which_name_trains(calls, train_model, masked):
    rollout = Rollout(1, "s", setup=Setup(train_model=train_model))
    for number, (name, tokens) in enumerate((call.split(":") for call in calls.split()), 1):
        own = {"model": name, "sampled": bytes(4 * int(tokens)), "names_another_model": name not in ("", "policy")}
        rollout.turns[number] = replace(TURN, id=number, **own)
    assert " ".join(rollout.turns[turn].model for turn in sorted(side_calls(rollout))) == masked


@pytest.mark.parametrize("own", ["policy", "served", "openai/served"])
async def test_a_call_to_a_judge_that_nobody_registered_does_not_train(router, worker, own):
    own = own.replace("served", (await router.get("/v1/models")).ok["data"][0]["id"])
    for model, reply in ((own, "Mine"), ("judge", "A much longer verdict")):
        worker.say(reply)
        (await router.post(f"/sessions/s{CHAT}", {"model": model, "messages": [{"role": "user", "content": model}]})).ok
    await router.reward(1, session_id="s")
    assert [worker.text(trained(row)) for row in await router.rows()] == ["Mine<|im_end|>"]
    assert (await router.stats())["tokens_masked"]["other_model"] == len(worker.ids("A much longer verdict")) + 1


@pytest.mark.parametrize("layout", ["flat", "tree"])
async def test_a_batch_has_each_trained_tokens_temperature(router, layout):
    await router.generate("Q", params={"temperature": 0.5})
    await router.generate("Q ok<|im_end|>Q")
    batch = collate(await router.rows(), tensors="numpy", layout=layout)
    temperatures = batch["temperature"] if layout == "tree" else batch["temperature"][batch["loss_mask"] == 1]
    assert temperatures.tolist() == [0.5, 0.5, 1, 1]


@pytest.mark.parametrize("shape", ["reply", "event", "error in a stream", "pair"])
async def test_an_abort_that_comes_as_an_error_restarts(router, worker, shape):
    message = "Aborted by AbortReq."
    reason = {"type": "abort", "status_code": 400, "message": message}
    event = {"text": "<|endoftext|>", "output_ids": [0], "meta_info": {"finish_reason": reason}}
    if shape in ("reply", "pair"):
        said = message if shape == "reply" else f"Decode transfer failed with KVTransferError: {message}"
        worker.answer({"error": {"message": said}}, 400 if shape == "reply" else 500)
    else:
        worker.answer(f"data: {json.dumps(event if shape == 'event' else {'error': reason})}\n\ndata: [DONE]\n\n")
    answer = await router.post(CHAT, HI | {"stream": shape not in ("reply", "pair")})
    assert (answer.status, b" ok" in answer.content, b"Abort" in answer.content) == (200, True, False)
    assert [trained(row) for row in await router.rows()] == [[*worker.ids(" ok"), worker.eos]]
    worker.answer({"error": {"message": message}}, 400)
    assert finish(await router.generate([500])) == "abort"


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses", "/v1/completions"])
async def test_a_chat_that_is_aborted_too_often_gets_an_error_that_sdks_try_again(rig, worker, path):
    router = await rig.router(worker, max_attempts=2)
    worker.improvise = lambda generation: [" a", ABORT]
    body = {"/v1/responses": {"input": "Hi"}, "/v1/completions": {"prompt": "Hi"}}.get(path, HI)
    answer = await router.post(path, body)
    assert (answer.status, "--max-attempts" in answer.message, await router.rows()) == (503, True, [])
    assert (await router.stats())["tokens_left_out"]["gave_up"] == 2


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
@pytest.mark.sockets
async def test_an_sdk_is_kept_waiting_through_a_suspension(rig, worker, monkeypatch, sdk, shards):
    monkeypatch.setattr("slime_router.protocols.driver.KEEP_ALIVE_SECONDS", 0.1)
    routers = await rig.shards(worker) if shards > 1 else [await rig.router(worker)]
    (await routers[0].post("/suspend", {"session_id": "s"})).ok
    calls = []
    for router in routers:
        options = {"api_key": "none", "timeout": 2, "max_retries": 0}
        if sdk == "openai":
            client = await rig.enter_async_context(
                openai.AsyncOpenAI(base_url=f"{router.url}/sessions/s/v1", **options)
            )
            calls.append(client.chat.completions.create(model="policy", **HI))
        else:
            client = await rig.enter_async_context(
                anthropic.AsyncAnthropic(base_url=f"{router.url}/sessions/s", **options)
            )
            calls.append(client.messages.create(model="policy", max_tokens=9, **HI))
    replies = asyncio.gather(*calls)
    await asyncio.sleep(3)
    (await routers[0].post("/suspend", {"session_id": "s", "suspended": False})).ok
    assert all(" ok" in str(reply) for reply in await replies)


@pytest.mark.parametrize("path", ["/tokenize", "/v1/tokenize"])
async def test_a_worker_is_not_asked_for_the_ids_of_a_chat(router, path):
    answer = await router.post(path, HI)
    assert (answer.status, "return_token_ids" in answer.message) == (400, True)
    assert (await router.post("/tokenize", {"prompt": "Hi"})).ok["tokens"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_ends_before_a_placeholder_that_the_policy_samples(rig, stream):
    [image] = (await rig.worker(models.with_template(""))).ids(IMAGE_TOKEN)
    worker = await rig.worker(models.with_template("", image_token_id=image), incremental=True, delay=0.002)
    router = await rig.router(worker, stream_interval=1)
    before = worker.say("abcd", [image], "e")[:-2]
    answer = await router.send("Q", stream=stream, params={"skip_special_tokens": False})
    events = answer.events if stream else [answer.ok]
    assert (joined(events, incremental=True)[:2], finish(events[-1])) == (("abcd", before), "length")
    [row] = await router.rows()
    assert (trained(row), image in row["tokens"], row["status"]) == (before, False, "truncated")
    assert (await router.stats())["tokens_left_out"]["placeholder"] >= 1


@pytest.mark.parametrize("field", ["path", "url"])
async def test_a_sessions_key_never_has_media_read_though_the_router_has_no_keys(router, worker, tmp_path, field):
    (secret := tmp_path / "secret.png").write_bytes(b"secret")
    key = {"x-api-key": (await router.open("s"))["key"]}
    answer = await router.send(IMAGE_TOKEN, headers=key, image_data=str(secret) if field == "path" else worker.url)
    assert (answer.status, worker.received(), worker.received("/")) == (403, [], [])


@pytest.mark.parametrize("how", ["model", "lora_path"])
async def test_an_adapter_that_was_unloaded_never_falls_back_to_the_base_model(rig, how):
    vllm = await fake(rig, "vllm")
    router, trainer, adapter = await rig.router(vllm), rig.http(vllm.url), {"lora_name": "step-1", "lora_path": "/a"}
    await trainer.post("/v1/load_lora_adapter", adapter)
    (await router.post(CHAT, HI | {how: "step-1"})).ok
    await trainer.post("/v1/unload_lora_adapter", adapter)
    answer = await router.post(CHAT, HI | {how: "step-1"})
    assert (answer.status, "unloaded" in answer.message, len(vllm.requests)) == (503, True, 1)
    await trainer.post("/v1/load_lora_adapter", adapter)
    (await router.post(CHAT, HI | {how: "step-1"})).ok
    assert [row["turns"][0]["adapter"] for row in await router.rows()] == ["step-1"] * 2


@pytest.mark.parametrize(
    ("loads", "rolled_back", "since_first"),
    [
        ("step-3 step-4 step-5 step-3", [2, 3], 0),
        ("step-3 step-4 step-5 step-3 step-4", [2, 3], 1),
        ("step-3 step-4 step-5 step-4 step-5 step-3", [2, 3, 4], 0),
        ("step-3 step-4 step-5 step-4 step-4", [3], 2),
        ("step-3 step-4 step-3=/other", [], 2),
        ("policy policy policy", [], 2),
        ("math code math", [], 2),
        ("math-1 code-2 math-1", [], 2),
    ],
)
def test_which_load_is_a_rollback(loads, rolled_back, since_first):
    adapters = Adapters()
    for load in loads.split():
        name, _, path = load.partition("=")
        adapters.load(name, path or f"/{name}")
    assert list(filter(adapters.was_rolled_back, range(1, adapters.loads + 1))) == rolled_back
    assert (adapters.loads_since(1), adapters.loads_since(adapters.load_of(name))) == (since_first, 0)


async def test_a_trainer_that_resumes_from_an_adapter_gets_its_groups_and_no_later_ones(rig, tmp_path):
    vllm = await fake(rig, "vllm")
    router = await rig.router(vllm, data_dir=str(tmp_path))
    for name in ("step-3", "step-4", "step-5"):
        await router.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": name})
        await router.generate("Q", name, lora_path=name)
        await router.reward(1, session_id=name, group_id=name)
    await router.post("/v1/load_lora_adapter", {"lora_name": "step-3", "lora_path": "step-3"})
    await router.stop()
    page = await (await rig.router(vllm, data_dir=str(tmp_path))).groups(size=1, max_staleness=0, cursor="start")
    assert ([group["group_id"] for group in page["groups"]], page["skipped"]["stale"]) == (["step-3"], 2)


@pytest.mark.parametrize("engine", ["sglang_grpc", "trtllm"])
async def test_a_version_that_is_told_without_a_pause_makes_the_one_before_a_range(rig, engine):
    front = await fake(rig, engine)
    router = await rig.router(front)

    async def update(version, *, pause):
        await (router.post("/pause_generation", {}) if pause else asyncio.sleep(0))
        front.worker.set_version(version)
        await (asyncio.sleep(0) if pause else router.generate("Between"))
        (await router.post("/update_weight_version", {"new_version": version})).ok
        (await router.post("/continue_generation", {})).ok
        await router.generate(f"After {version}")

    for version, pause in (("1", True), ("2", True), ("3", False)):
        await update(version, pause=pause)
    spans = [(span["version"], span.get("through")) for row in await router.rows() for span in row["weight_versions"]]
    assert spans == [("1", None), ("2", "3"), ("2", "3"), ("3", None)]
    assert (await router.retrieve("Between ok"))["weight_versions"][0]["through"] == "3"
