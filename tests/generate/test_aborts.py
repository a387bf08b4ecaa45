"""What becomes of an aborted generation."""

import asyncio
import base64
import json

import pytest

from radix.turn import pack_ids, unpack_ids
from tests.harness.oracle import trained
from tests.harness.rig import finish, pairs
from tests.harness.serving import until
from tests.harness.worker import ABORT, HOLD

ALWAYS = {"X-On-Abort": "resume"}  # By default, a lone request is returned at its second abort.
streams = pytest.mark.parametrize("stream", [False, True])


async def final(router, prompt, stream, **options):
    answer = await router.send(prompt, stream=stream, **options)
    return answer.events[-1] if stream else answer.ok


async def running(router, worker, prompt="Q", **options):
    worker.say(" a", HOLD)
    call = asyncio.ensure_future(router.generate(prompt, **options))
    await until(lambda: any(generation.output for generation in worker.scheduler.running))
    return call


@streams
async def test_the_budget_shrinks_and_each_attempt_has_a_fresh_rid(router, worker, stream):
    sampled = worker.say([300] * 40, ABORT) + worker.say([301] * 35, ABORT) + worker.say([302] * 99)[:25]
    reply = await final(
        router, "Q", stream, params={"max_new_tokens": 100, "min_new_tokens": 50}, rid="job", headers=ALWAYS
    )
    bodies = worker.received()
    assert [body["sampling_params"] for body in bodies] == [
        {"max_new_tokens": most, "min_new_tokens": least} | ({"stream_interval": 64} if stream else {})
        for most, least in ((100, 50), (60, 10), (25, 0))
    ]
    assert len({body["rid"] for body in bodies if body["rid"].startswith("job")}) == 3
    assert bodies[2]["input_ids"] == worker.ids("Q") + sampled[:75]
    meta = reply["meta_info"]
    assert (reply["output_ids"], reply["text"]) == (sampled, worker.text(sampled))
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("job", 1, 100)
    assert meta["finish_reason"] == {"type": "length", "length": 100}
    [row] = await router.rows()
    assert list(zip(row["tokens"], row["rollout_logp"], strict=True))[1:] == pairs(reply)
    stats = await router.stats()
    assert (stats["aborts"], stats["resumes"], row["status"]) == (2, 2, "truncated")


async def test_the_default_budget_shrinks_too(router, worker):
    worker.say([300] * 28, ABORT)
    await router.generate("Q")
    assert worker.last["sampling_params"]["max_new_tokens"] == 100


@streams
async def test_a_character_across_the_cut_is_whole(router, worker, stream):
    first, *rest = worker.ids("🦩")
    worker.say(" a", [first], ABORT)
    worker.say(rest, " b")
    assert (await final(router, "Q", stream))["text"] == " a🦩 b"
    assert (await router.retrieve("Q a🦩 b"))["loss_mask"] == [0] + [1] * (len(rest) + 4)


@streams
@pytest.mark.parametrize(("no_stop_trim", "text"), [(False, " a"), (True, " a</s>")])
async def test_a_stop_string_across_the_cut_is_honoured(router, worker, stream, no_stop_trim, text):
    sampled = worker.say(" a", "</", ABORT) + worker.say("s", ">", " beyond the stop")[:2]
    reply = await final(router, "Q", stream, params={"stop": "</s>", "no_stop_trim": no_stop_trim})
    assert (reply["text"], reply["output_ids"]) == (text, sampled)
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": "</s>"}
    assert trained((await router.rows())[0]) == sampled


@pytest.mark.parametrize(
    ("steps", "params", "reason", "text"),
    [
        ((" a", "<|im_end|>"), {}, "stop", " a"),
        ((" a", [300]), {"stop_token_ids": [300]}, "stop", " a"),
        ((" a", " b"), {"stop": [" b"]}, "stop", " a"),
        ((" a", " b"), {"max_new_tokens": 2}, "length", " a b"),
    ],
)
async def test_an_abort_on_the_last_token_is_a_finish(router, worker, steps, params, reason, text):
    worker.say(*steps, ABORT)
    reply = await router.generate("Q", params=params)
    assert (finish(reply), reply["text"], len(worker.received())) == (reason, text, 1)


@streams
async def test_a_resume_across_an_update_has_two_spans(router, worker, stream):
    worker.set_version("9")
    worker.say([300] * 30, ABORT)
    worker.say(lambda: worker.set_version("10"), [301] * 19)
    meta = (await final(router, "Q", stream))["meta_info"]
    assert meta["weight_version"] == "9", "trainers judge staleness by this one field"
    assert meta["weight_versions"] == [
        {"version": "9", "start": 0, "end": 30},
        {"version": "10", "start": 30, "end": 50},
    ]
    [row] = await router.rows()
    assert row["weight_versions"] == [
        {"version": "9", "start": 1, "end": 31},
        {"version": "10", "start": 31, "end": 51},
    ]
    assert await router.rows(min_version="10") == []
    assert trained((await router.rows(min_version="10", mask_stale=True))[0]) == [301] * 19 + [worker.eos]


async def test_one_attempt_can_span_versions(router, worker):
    worker.say(" a", lambda: worker.set_version("1"), " b")
    assert (await router.generate("Q"))["meta_info"]["weight_version"] == "default"
    assert [span["version"] for span in (await router.rows())[0]["weight_versions"]] == ["default", "1"]


@pytest.mark.parametrize(
    ("mode", "prompt", "text", "status"),
    [
        ("auto", "Q", " a ok", "completed"),
        ("auto", [500], " a", "aborted"),
        ("resume", [500], " a ok", "completed"),
        ("restart", "Q", " ok", "completed"),
        ("return", "Q", " a", "aborted"),
        ("update", "Q", " a", "aborted"),
    ],
)
@pytest.mark.parametrize("by_header", [False, True])
async def test_each_mode_on_a_plain_abort(rig, worker, mode, prompt, text, status, by_header):
    router = await rig.router(worker, on_abort="return" if by_header else mode)
    worker.say(" a", ABORT)
    assert (await router.generate(prompt, headers={"X-On-Abort": mode} if by_header else {}))["text"] == text
    assert [row["status"] for row in await router.rows()] == [status]


async def test_an_unknown_mode_is_refused(router):
    assert "X-On-Abort" in (await router.send("Q", headers={"X-On-Abort": "maybe"})).message


@pytest.mark.parametrize("through_router", [False, True])
@pytest.mark.parametrize("pause", [False, True])
@pytest.mark.parametrize("mode", ["auto", "update"])
async def test_a_weight_update_is_resumed(rig, worker, through_router, pause, mode):
    router = await rig.router(worker, on_abort=mode)
    call, control = await running(router, worker), router if through_router else worker.http
    if pause:
        (await control.post("/pause_generation", {})).ok
        await until(lambda: worker.is_asked_to_go_on)
    (await control.post("/update_weight_version", {"new_version": "1"})).ok
    (await control.post("/continue_generation", {})).ok
    assert (await call)["text"] == " a ok"
    assert [span["version"] for span in (await router.rows())[0]["weight_versions"]] == ["default", "1"]


@pytest.mark.parametrize("mode", ["auto", "update"])
async def test_an_earlier_update_does_not_explain_an_abort(rig, worker, mode):
    router = await rig.router(worker, on_abort=mode)
    worker.set_version("5")
    worker.improvise = lambda generation: [" a", HOLD]
    calls = asyncio.gather(router.generate("Q"), router.generate("Q"))
    await until(lambda: worker.running == 2)
    await worker.http.post("/abort_request", {"abort_all": True})
    assert list(map(finish, await calls)) == ["abort"] * 2


async def test_after_the_last_attempt_everything_so_far_is_returned(rig, worker):
    router = await rig.router(worker, max_attempts=3, on_abort="resume")
    worker.improvise = lambda generation: [" a", ABORT]
    reply = await router.generate("Q")
    assert (reply["text"], finish(reply), len(worker.received())) == (" a a a", "abort", 3)
    worker.improvise = lambda generation: [" b"]
    await router.generate("Q a a a")
    [row] = await router.rows()
    assert (worker.text(trained(row)), row["status"]) == (" a a a b<|im_end|>", "completed")


async def test_an_attempt_without_progress_is_tried_again(router, worker):
    worker.say(" a", ABORT)
    worker.say(ABORT)
    assert (await router.generate("Q", headers=ALWAYS))["text"] == " a ok"


@pytest.mark.parametrize("order", [{"rid": "job"}, {"abort_all": True}])
async def test_an_abort_through_the_router_is_never_retried(router, worker, order):
    call = await running(router, worker, rid="job")
    (await router.post("/abort_request", order)).ok
    reply = await call
    assert (reply["text"], finish(reply), reply["meta_info"]["id"]) == (" a", "abort", "job")
    assert len(worker.received()) == 1


async def test_an_abort_through_the_router_frees_a_request_that_a_pause_holds(router, worker):
    call = await running(router, worker)
    await worker.http.post("/pause_generation", {})
    await until(lambda: worker.is_asked_to_go_on)
    (await router.post("/abort_request", {"abort_all": True})).ok
    reply = await call
    assert (reply["text"], finish(reply)) == (" a", "abort")


@streams
async def test_an_error_dressed_as_an_abort_is_neither_retried_nor_recorded(router, worker, stream):
    reason = {"type": "abort", "status_code": 400, "message": "too long"}
    body = json.dumps({"text": "", "output_ids": [0], "meta_info": {"finish_reason": reason}})
    worker.answer(f"data: {body}\n\ndata: [DONE]\n\n" if stream else body)
    assert (await final(router, "Q", stream))["meta_info"]["finish_reason"] == reason
    assert (len(worker.received()), await router.rows()) == (1, [])


@streams
@pytest.mark.parametrize("params", [{"regex": "a+"}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.1}])
async def test_grammars_and_penalties_restart_and_a_stream_waits(router, worker, stream, params):
    worker.say(" lost", ABORT)
    answer = await router.send("Q", params=params, stream=stream)
    assert b"lost" not in answer.content
    assert worker.last["input_ids"] == worker.ids("Q")
    assert (await router.stats())["tokens_left_out"]["restarted"] == 1


async def test_per_token_fields_and_counters_are_merged(router, worker):
    def patched(reply, generation):
        count = len(generation.output)
        reply["meta_info"] |= {
            "cached_tokens": len(generation.prompt) - 1,
            "spec_verify_ct": count,
            "top_p_token_ids": base64.b64encode(pack_ids([t for t in generation.output for _ in "12"])).decode(),
            "top_p_token_offsets": base64.b64encode(pack_ids(range(0, 2 * count + 1, 2))).decode(),
        }

    worker.edit = patched
    sampled = worker.say(" a b", ABORT) + worker.say(" c") + [worker.eos]
    meta = (await router.generate("Q", return_logprob=True, top_logprobs_num=1))["meta_info"]
    assert [top[0][1] for top in meta["output_top_logprobs"]] == sampled
    assert list(unpack_ids(base64.b64decode(meta["top_p_token_ids"]))) == [t for t in sampled for _ in "12"]
    assert unpack_ids(base64.b64decode(meta["top_p_token_offsets"])) == (0, 2, 4, 6, 8)
    assert (meta["spec_verify_ct"], meta["cached_tokens"], meta["output_token_logprobs_length"]) == (4, 0, 4)


async def test_a_per_token_field_that_cannot_be_merged_restarts(router, worker):
    worker.edit = lambda reply, generation: reply["meta_info"].update(output_entropy_blob="opaque")
    worker.say(" lost", ABORT)
    assert (await router.generate("Q"))["text"] == " ok"


@pytest.mark.parametrize(("prompt", "mode"), [([500], "auto"), ("Q", "auto"), ("Q", "update")])
async def test_the_end_of_step_abort_drains_300_requests_at_once(rig, prompt, mode):
    workers = [await rig.worker(), await rig.worker()]
    router = await rig.router(*workers, on_abort=mode)
    for worker in workers:
        worker.improvise = lambda generation: [" a", HOLD]
    calls = asyncio.gather(*(router.generate(prompt) for _ in range(300)))
    await until(lambda: sum(bool(g.output) for worker in workers for g in worker.scheduler.running) == 300)
    for url in (await router.get("/list_workers")).ok["urls"]:
        await rig.http(url).post("/abort_request", {"abort_all": True})
    assert [(reply["text"], finish(reply)) for reply in await calls] == [(" a", "abort")] * 300
    assert sum(len(worker.received()) for worker in workers) == 300
    assert len(await router.rows(status="aborted")) == 300


@streams
async def test_a_client_that_leaves_has_its_generation_aborted(router, worker, stream):
    call = await running(router, worker, stream=stream)
    await asyncio.sleep(0.05)
    call.cancel()
    await until(lambda: worker.received("/abort_request") and not router.pipeline.in_flight)
    assert worker.received("/abort_request") == [{"rid": worker.last["rid"]}]
    assert (len(worker.received()), worker.running, (await router.stats())["disconnects"]) == (1, 0, 1)
    # A streaming trainer goes on from what it has received, so that much is recorded.
    assert [trained(row) for row in await router.rows()] == [worker.ids(" a")] * stream


async def test_a_timeout_aborts_the_generation(rig, worker):
    router = await rig.router(worker, timeout=0.1)
    worker.say(HOLD)
    answer = await router.send("Q")
    assert (answer.status, "--timeout" in answer.message) == (504, True)
    await until(lambda: worker.received("/abort_request"))


@streams
@pytest.mark.parametrize("asked", [{"return_sampling_mask": True}, {}])
async def test_a_per_token_field_that_an_abort_leaves_out_is_never_misaligned(router, worker, stream, asked):
    def with_mask(reply, generation):
        if not generation.abort and generation.finish:  # SGLang's reply for a retracted request lacks it.
            reply["meta_info"]["output_token_sampling_mask"] = [[token] for token in generation.output]

    worker.edit = with_mask
    worker.say(" a b c", ABORT)
    reply = await final(router, "Q", stream, **asked)
    if stream and not asked:
        assert "output_token_sampling_mask" not in reply["meta_info"]
    else:
        assert reply["meta_info"]["output_token_sampling_mask"] == [[token] for token in reply["output_ids"]]


async def test_an_abort_by_rid_sent_straight_to_the_worker_ends_the_request(router, worker):
    call = await running(router, worker, [500], rid="job")
    assert worker.last["rid"] == "job"
    await worker.http.post("/abort_request", {"rid": "job"})
    assert finish(await call) == "abort"
    await router.generate([500], rid="job")
    assert worker.last["rid"] == "job"


async def test_two_requests_may_share_a_rid_and_the_router_aborts_both(router, worker):
    worker.improvise = lambda generation: [HOLD]
    calls = asyncio.gather(*(router.generate([500], rid="job") for _ in range(2)))
    await until(lambda: worker.running == 2)
    (await router.post("/abort_request", {"rid": "job"})).ok
    assert [(finish(reply), reply["meta_info"]["id"]) for reply in await calls] == [("abort", "job")] * 2


async def test_an_attempt_on_another_worker_has_the_clients_rid_again(rig):
    workers = [await rig.worker(), await rig.worker()]
    router = await rig.router(*workers, policy="round_robin")
    workers[0].answer(b"garbled")
    await router.generate("Q", rid="job")
    assert [worker.last["rid"] for worker in workers] == ["job", "job"]
