"""What every engine must do, whether it is a fake or the real one. The fakes are scripted to say what SmolLM2 says."""

import asyncio
import re
from functools import cache
from itertools import count

import pytest

from slime_router.cli import app
from slime_router.core.config import SMALL_MODEL
from slime_router.training.scorers import ModelScorer
from slime_router.training.verify import verify
from tests.harness import models, real
from tests.harness.fakes import fake
from tests.harness.oracle import trained
from tests.harness.rig import finish, joined, pairs

MODES = {"sglang": "tempered", "sglang_grpc": "tempered", "dynamo": "tempered", "vllm": "raw", "trtllm": "raw"}
MARKERS = {"sglang": "sglang", "sglang_grpc": "grpc", "vllm": "vllm", "dynamo": "dynamo"}
PATIENT = pytest.mark.timeout(1200)
DEPLOYMENTS = [
    *(pytest.param((real.Launch(engine), False), id=f"fake-{engine}") for engine in MODES),
    *(
        pytest.param((real.Launch(engine), True), id=f"real-{engine}", marks=[getattr(pytest.mark, name), PATIENT])
        for engine, name in MARKERS.items()
    ),
    *(pytest.param((one, True), id=name, marks=[pytest.mark.releases, PATIENT]) for name, one in real.RELEASES.items()),
]
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
PROMPT = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
GREEDY = {"temperature": 0, "max_new_tokens": 30}
LONG = {"max_new_tokens": 48, "ignore_eos": True}
versions = map(str, count(1))  # A real server keeps its version from one test to the next.


@cache
def scorer():
    return ModelScorer(SMALL_MODEL, "cpu", False)


@pytest.fixture(scope="module", params=DEPLOYMENTS)
def server(request):
    """How the engine was launched, and its process if it is real."""
    launch, is_real = request.param
    if not is_real:
        yield launch, None
        return
    with real.started(launch.engine, *launch.flags.split(), **dict(launch.environment)) as process:
        yield launch, real.ready(process)


class Deployment:
    def __init__(self, rig, launch, url, worker):
        self.rig, self.engine, self.flags, self.url, self._worker = rig, launch.engine, launch.flags, url, worker
        self.mode = "processed" if "processed_logprobs" in launch.flags else MODES[launch.engine]

    async def router(self, *urls, **settings):
        settings |= {"worker_admin_key": "secret"} if "--admin-api-key" in self.flags else {}
        router = self.rig.http((await self.rig.router(worker_urls=urls or (self.url,), **settings)).url)
        for session in ("s", "chat", "late"):  # Only a greedy reply is known in advance.
            await router.open(session, train_constrained=True)
        return router

    async def set_version(self, router, **options):
        version = next(versions)
        if self._worker:
            self._worker.set_version(version)
        (await router.post("/update_weight_version", {"new_version": version, **options})).ok
        return version

    async def exact_rows(self, router, session):
        """Every sampled token in them trains, and was sampled as it is recorded."""
        rows = await router.rows(session_id=session)
        sampled = sum(turn["end"] - turn["start"] for row in rows for turn in row["turns"])
        if self._worker:
            assert sum(map(self.rig.check, rows)) == sampled
        else:
            report = await asyncio.to_thread(verify, rows, scorer())
            print(f"{self.engine}: {sampled} tokens scored again; the largest gap is {report.largest:.1e}")
            assert (sum(gaps.tokens for gaps in report.by_version.values()), report.largest < 1e-3) == (sampled, True)
        return rows


@pytest.fixture
async def deployment(rig, server):
    launch, process = server
    if process:
        return Deployment(rig, launch, process.url, None)
    front = await rig.worker() if launch.engine == "sglang" else await fake(rig, launch.engine)
    worker = getattr(front, "worker", front)
    worker.delay, worker.improvise = 0.01, lambda generation: [ANSWER]
    return Deployment(rig, launch, front.url, worker)


async def under_way(router, call):
    """Returns once the call has sampled a few tokens, since it shares its steps with these requests."""
    call = asyncio.ensure_future(call)
    for _ in range(2):
        await router.generate("Once", params={"max_new_tokens": 3, "ignore_eos": True})
    assert not call.done()
    return call


def spans(row):
    return [(span["version"], span.get("through")) for span in row["weight_versions"]]


async def test_it_is_detected_and_described(deployment):
    router = await deployment.router()
    [worker] = (await router.get("/workers")).ok["workers"]
    assert (worker["engine"], worker["state"]) == (deployment.engine, "healthy")
    assert worker["config"]["logprobs_mode"] == deployment.mode
    tokenizes = deployment.engine in ("sglang", "vllm") and "--skip-tokenizer-init" not in deployment.flags
    assert worker["tokenizer_agrees"] is (tokenizes or None)
    if deployment.engine == "sglang":
        assert worker["config"]["max_running_requests"] > 0
    if "--disable-log-stats" in deployment.flags:
        assert worker["config"]["max_total_num_tokens"] is None
    elif deployment.engine in ("vllm", "sglang_grpc", "dynamo"):
        assert (worker["config"]["max_total_num_tokens"], worker["config"]["context_length"]) == (8192, 2048)
    if deployment.engine == "trtllm":
        assert worker["config"]["max_total_num_tokens"] is worker["config"]["context_length"] is None


@pytest.mark.parametrize("stream", [False, True])
async def test_exact_ids_over_several_turns(deployment, stream):
    router, text, sampled = await deployment.router(), PROMPT, []
    params = {"temperature": 0.7, "max_new_tokens": 10}
    for _ in range(3):
        answer = await router.send(text, "s", params=params, stream=stream)
        reply = answer.events[-1] if stream else answer.ok
        text += reply["text"] + "<|im_end|>\n<|im_start|>user\nAnd of Italy?<|im_end|>\n<|im_start|>assistant\n"
        sampled += pairs(reply)
    [row] = await deployment.exact_rows(router, "s")
    assert [pair for *pair, bit in zip(row["tokens"], row["rollout_logp"], row["loss_mask"], strict=True) if bit] == [
        list(pair) for pair in sampled
    ]
    assert [turn["logprobs_mode"] for turn in row["turns"]] == [deployment.mode] * 3


async def test_chat_and_ids_callers(deployment):
    router = await deployment.router()
    body = {"model": "m", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
    [choice] = (await router.post("/sessions/chat/v1/chat/completions", body)).ok["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWER, "stop")
    [row] = await deployment.exact_rows(router, "chat")
    prompt = row["tokens"][: row["turns"][0]["start"]]
    reply = await router.generate(prompt, "ids", params=GREEDY, return_logprob=True, logprob_start_len=-1)
    text = None if "--skip-tokenizer-init" in deployment.flags else ANSWER  # A reply to ids is the worker's own.
    assert (reply.get("text"), reply["output_ids"]) == (text, trained(row))
    assert (reply["meta_info"]["prompt_tokens"], reply["meta_info"]["completion_tokens"]) == (len(prompt), 8)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("params", "text", "tokens", "reason"),
    [
        ({}, ANSWER, 8, {"type": "stop", "matched": 2}),
        ({"stop": "ita"}, "The cap", 2, {"type": "stop", "matched": "ita"}),
        ({"stop": ["l of Fr"], "no_stop_trim": True}, "The capital of Fr", 4, {"type": "stop", "matched": "l of Fr"}),
        ({"stop_token_ids": [282]}, "The capital", 3, {"type": "stop", "matched": 282}),
        ({"max_new_tokens": 2}, "The capital", 2, {"type": "length", "length": 2}),
    ],
)
async def test_stops(deployment, stream, params, text, tokens, reason):
    router = await deployment.router()
    answer = await router.send(PROMPT, "s", params=GREEDY | params, stream=stream)
    replies = answer.events if stream else [answer.ok]
    said, ids, _ = joined(replies, incremental=False)
    finish_reason = replies[-1]["meta_info"]["finish_reason"]
    assert finish_reason.pop("ignored_stop", None) is None  # SGLang 1.0 adds it.
    assert (said, len(ids), finish_reason) == (text, tokens, reason)
    assert [trained(row) for row in await deployment.exact_rows(router, "s")] == [ids]


async def test_top_logprobs(deployment):
    answer = await (await deployment.router()).send(PROMPT, params=GREEDY, return_logprob=True, top_logprobs_num=1)
    if deployment.engine == "trtllm":
        assert (answer.status, "top_logprobs_num" in answer.message) == (400, True)
    else:
        assert [top[0][1] for top in answer.ok["meta_info"]["output_top_logprobs"]] == answer.ok["output_ids"]


@pytest.mark.parametrize("order", [{"rid": "job"}, {"abort_all": True}])
async def test_an_abort_gives_what_was_sampled(deployment, order):
    router = await deployment.router()
    call = await under_way(router, router.generate(PROMPT, "s", params=LONG | {"max_new_tokens": 1500}, rid="job"))
    (await router.post("/abort_request", order)).ok
    reply = await call
    assert (finish(reply), reply["meta_info"]["id"], len(reply["output_ids"]) > 1) == ("abort", "job", True)
    [row] = await deployment.exact_rows(router, "s")
    assert (row["status"], trained(row)) == ("aborted", reply["output_ids"])


@pytest.mark.parametrize(("stream", "mode"), [(False, "auto"), (True, "auto"), (False, "update")])
async def test_resume_through_a_weight_update(deployment, stream, mode):
    router = await deployment.router(on_abort=mode)
    old = await deployment.set_version(router)
    call = await under_way(router, router.send(PROMPT, "s", params=LONG, stream=stream))
    (await router.post("/pause_generation", {})).ok
    latecomer = asyncio.ensure_future(router.generate(PROMPT, "late", params=GREEDY))
    await asyncio.sleep(0.5)
    assert (await router.states(), call.done(), latecomer.done()) == (["paused"], False, False)
    new = await deployment.set_version(router)
    (await router.post("/continue_generation", {})).ok
    reply = (await call).events[-1] if stream else (await call).ok
    assert (finish(reply), len(reply["output_ids"]), (await latecomer)["text"]) == ("length", 48, ANSWER)
    assert list(map(spans, await deployment.exact_rows(router, "s"))) == [[(old, None), (new, None)]]
    assert list(map(spans, await deployment.exact_rows(router, "late"))) == [[(new, None)]]
    stats = await router.stats()
    assert (stats["resumes"], stats["worker_failures"], stats["weight_version"]) == (1, 0, new)


async def test_the_end_of_a_step_reaches_requests_that_wait_out_a_pause(deployment):
    router = await deployment.router()
    (await router.post("/pause_generation", {})).ok
    try:
        calls = asyncio.gather(*(router.generate(PROMPT, params=LONG) for _ in range(4)))
        await asyncio.sleep(0.5)
        (await router.post("/abort_request", {"abort_all": True})).ok
        assert [(finish(reply), reply["output_ids"]) for reply in await calls] == [("abort", [])] * 4
    finally:
        (await router.post("/continue_generation", {})).ok
    assert (await router.generate(PROMPT, params=GREEDY))["text"] == ANSWER


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.sockets
async def test_a_killed_worker_costs_no_rollout(deployment, stream, monkeypatch):
    # The two workers are one server, and SGLang refuses an id that it is still running.
    monkeypatch.setattr("slime_router.fleet.rids.Rids.allow", lambda rids, rid: False)
    async with real.Relay(deployment.url) as doomed:
        router = await deployment.router(doomed.url)
        call = await under_way(router, router.send(PROMPT, "s", params=LONG, stream=stream))
        (await router.post("/workers", {"url": deployment.url})).ok
        doomed.die()
        reply = (await call).events[-1] if stream else (await call).ok
    assert (finish(reply), len(reply["output_ids"])) == ("length", 48)
    assert [trained(row) for row in await deployment.exact_rows(router, "s")] == [reply["output_ids"]]
    # Its first check may meet a broken connection. Only a refused one proves at once that it is down.
    async with asyncio.timeout(20):
        while "down" not in await router.states():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    assert (await router.states(), (await router.stats())["worker_failures"]) == (["down", "healthy"], 1)


async def test_bad_input_is_refused_by_name_and_harms_nobody(deployment):
    router, beyond = await deployment.router(), models.load(models.smol()).vocab_size
    assert [(await router.send(prompt)).status for prompt in ("", [], [beyond])] == [400] * 3
    if deployment.engine != "sglang":  # Which judges these by itself.
        wrong = {"temperature": -1, "top_p": 0, "max_tokens": 5, "stop_regex": "a+", "logit_bias": {str(beyond): 1}}
        for name, value in (wrong | {"stop_token_ids": [beyond], "min_new_tokens": 999, "max_new_tokens": 0}).items():
            answer = await router.send(PROMPT, params={name: value})
            assert (answer.status, name in answer.message) == (400, True)
        fields = {"image_data": "cat.png", "return_routed_experts": True, "logprob_start_len": 0, "input_embeds": [[1]]}
        if deployment.engine == "vllm":  # It judges images by its model, and can be launched to give experts.
            del fields["image_data"], fields["return_routed_experts"]
        for name, value in fields.items():
            answer = await router.send(PROMPT, return_logprob=True, **{name: value})
            assert (answer.status, name in answer.message) == (400, True)
    if not deployment._worker:
        assert (await router.send([500] * 3000)).status == 400
    assert (await router.generate(PROMPT, params=GREEDY))["text"] == ANSWER
    assert (await router.stats())["worker_failures"] == 0


@pytest.mark.sockets
async def test_check_finds_only_what_is_wrong(deployment, capsys):
    status = await asyncio.to_thread(app, ["check", "--url", (await deployment.router()).url])
    report = capsys.readouterr().out
    failed = set(re.findall(r"  FAIL (\w+)", report))
    if deployment._worker:  # A fake always says the same, and makes up its logprobs.
        assert (status, "randomness" in failed, failed & {"worker", "abort"}) == (1, True, set()), report
    else:
        assert (status, failed) == ((1, {"temperature"}) if deployment.mode == "raw" else (0, set())), report
