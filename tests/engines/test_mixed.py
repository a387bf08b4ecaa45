"""Several engines in one fleet."""

import asyncio

import pytest

from slime_router import RouterError, SlimeRouter
from slime_router.core.config import Config
from slime_router.training.verify import verify
from tests.harness.fakes import FAKES, fake
from tests.harness.serving import until
from tests.harness.worker import HOLD


async def test_one_rollout_can_cross_every_engine(rig, worker, caplog):
    fronts = [worker, *[await fake(rig, engine) for engine in FAKES]]
    router, text = await rig.router(*fronts, policy="round_robin"), "Q:"
    for _ in fronts:
        text += (await router.generate(text, "s"))["text"] + "<|im_end|>"
    [row] = await router.rows()
    assert (rig.check(row), {turn["logprobs_mode"] for turn in row["turns"]}) == (10, {"raw", "tempered"})
    assert [one["engine"] for one in (await router.get("/workers")).ok["workers"]] == ["sglang", *FAKES]
    assert caplog.text.count("mixes logprobs modes") == 1


async def test_a_request_goes_to_an_engine_that_can_honour_it(rig, worker):
    router = await rig.router(await fake(rig, "vllm"), await fake(rig, "sglang_grpc"), worker, policy="round_robin")
    for _ in range(3):
        await router.generate("Q", return_routed_experts=True)
        await router.generate("Q", params={"max_new_tokens": 0})
        assert (await router.get("/get_model_info")).status == 200
    assert (len(worker.received()), (await router.stats())["worker_failures"]) == (6, 0)


@pytest.mark.parametrize(("temperature", "text"), [(1, " one ok"), (0.7, " ok")])
async def test_a_turn_never_mixes_logprobs_that_mean_different_things(rig, worker, temperature, text):
    front = await fake(rig, "trtllm")
    router = await rig.router(front)
    front.worker.say(" one", HOLD)
    call = asyncio.ensure_future(router.generate("Q", params={"temperature": temperature}))
    await until(lambda: front.worker.running)
    await router.post("/workers", {"url": worker.url})
    await asyncio.sleep(0.1)
    await front.die()
    assert (await call)["text"] == text
    assert (await router.rows())[0]["turns"][0]["logprobs_mode"] == ("raw" if temperature == 1 else "tempered")


async def test_an_engine_can_be_named(rig):
    router, front = await rig.router(), await fake(rig, "vllm")
    for engine, url, word in (("tgi", front.url, "vllm, trtllm"), ("sglang_grpc", front.url, "grpc://")):
        answer = await router.post("/workers", {"url": url, "engine": engine})
        assert (answer.status, word in answer.message) == (400, True)
    for engine, state in (("trtllm", "down"), ("vllm", "healthy"), ("sglang", "down")):
        (await router.post("/workers", {"url": front.url, "engine": engine})).ok
        assert [(one["engine"], one["state"]) for one in (await router.get("/workers")).ok["workers"]] == [
            (engine, state)
        ]


def test_a_grpc_worker_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr("slime_router.core.extras.find_spec", lambda name: None)
    with pytest.raises(RouterError, match=r"\[grpc\]"):
        SlimeRouter(Config(worker_urls=("grpc://127.0.0.1:1",)))


class Tempering:
    """It scores each token as minus its temperature."""

    reshapes, adapter = True, None

    def score(self, ids, distributions):
        return [-one.temperature for one in distributions[1:]]


@pytest.mark.parametrize(
    ("mode", "params", "logprob"),
    [
        ("raw", {"presence_penalty": 1, "top_k": 5}, -1.0),
        ("raw", {"regex": "a"}, None),
        ("tempered", {"top_k": 5}, -0.5),
        ("tempered", {"presence_penalty": 1}, None),
        ("processed", {"top_k": -1, "top_p": 1}, -0.5),
        ("processed", {"top_p": 0.9}, None),
    ],
)
def test_verify_honours_the_logprobs_mode(mode, params, logprob):
    turn = {"start": 1, "end": 2, "sampling_params": params | {"temperature": 0.5}, "logprobs_mode": mode}
    row = {"id": "r", "tokens": [5, 6], "loss_mask": [0, 1], "rollout_logp": [0, logprob or 0], "turns": [turn]}
    report = verify([row | {"weight_versions": [{"version": "1", "start": 1, "end": 2}]}], Tempering())
    assert (report.largest, report.unjudged.total()) == (0, logprob is None)
