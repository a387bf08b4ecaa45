"""Streams, batches and n>1."""

import asyncio
import json

import pytest
from starlette.responses import StreamingResponse

from tests.harness.oracle import trained
from tests.harness.rig import finish, joined
from tests.harness.serving import until
from tests.harness.worker import ABORT, HOLD

either = pytest.mark.parametrize("incremental", [False, True])


async def test_plain_cumulative_and_incremental_give_identical_records(rig):
    records = []
    for stream, incremental in ((False, False), (True, False), (True, True)):
        worker = await rig.worker(incremental=incremental)
        router = await rig.router(worker)
        worker.random.seed(0)
        worker.say(worker.ids(" naïve 🦩 café") * 20)
        assert (await router.send("Q", params={"max_new_tokens": 120}, stream=stream)).status == 200
        [row] = await router.rows()
        del row["turns"][0]["time"]
        records.append({key: value for key, value in row.items() if key not in ("id", "rollout_id")})
    assert records[0] == records[1] == records[2]
    assert sum(records[0]["loss_mask"]) == 120


async def test_a_stream_is_live(router, worker):
    worker.say(" a", HOLD, " b")
    async with router.session.post(router.url + "/generate", json={"text": "Q", "stream": True}) as reply:
        assert json.loads((await reply.content.readline())[6:])["text"] == " a"
        worker.released = True
        assert (await reply.read()).endswith(b"data: [DONE]\n\n")


@either
async def test_a_resume_is_invisible_inside_a_stream(rig, incremental):
    worker = await rig.worker(incremental=incremental, delay=0.002)
    router = await rig.router(worker, on_abort="resume")
    first, *rest = worker.ids("🦩")
    sampled = worker.say(" a b", [first], ABORT) + worker.say(rest, " c", ABORT) + worker.say(" d") + [worker.eos]
    events = (await router.send("Q", stream=True, rid="job")).events
    text, ids, logprobs = joined(events, incremental)
    [row] = await router.rows()
    assert (text, ids) == (" a b🦩 c d", sampled)
    assert logprobs == list(zip(row["tokens"], row["rollout_logp"], strict=True))[1:]
    assert [event["meta_info"]["finish_reason"] for event in events[:-1]] == [None] * (len(events) - 1)
    assert {(event["meta_info"]["id"], event["meta_info"]["prompt_tokens"]) for event in events} == {("job", 1)}
    assert finish(events[-1]) == "stop"


@either
async def test_a_stream_goes_on_when_its_worker_dies(rig, incremental):
    doomed, other = [await rig.worker(incremental=incremental) for _ in range(2)]
    router = await rig.router(doomed)
    doomed.say(" a b", HOLD)
    call = asyncio.ensure_future(router.send("Q", stream=True))
    await until(lambda: doomed.running)
    await router.post("/workers", {"url": other.url})
    await doomed.die()
    assert joined((await call).events, incremental)[0] == " a b ok"
    assert [other.text(trained(row)) for row in await router.rows()] == [" a b ok<|im_end|>"]


async def test_a_stream_that_ends_early_is_not_taken_for_whole(router, worker):
    worker.faults.append(StreamingResponse([b'data: {"text": " x", "output_'], media_type="text/event-stream"))
    assert (await router.send("Q", stream=True)).events[-1]["text"] == " ok"


async def test_an_error_event_reaches_the_client(router):
    [event] = (await router.send("Q", params={"top_p": 7}, stream=True)).events
    assert "top_p" in event["error"]["message"]


async def test_a_batch_with_n_is_flat_and_grouped_by_prompt(router, worker):
    worker.improvise = lambda generation: [generation.prompt]
    body = {"text": ["one", "two"], "sampling_params": {"n": 2}, "session_id": ["a", "b"]}
    assert [reply["text"] for reply in (await router.post("/generate", body)).ok] == ["one", "one", "two", "two"]
    assert [(row["session_id"], row["status"]) for row in await router.rows()] == [
        (session, "completed") for session in "aabb"
    ]


async def test_each_prompt_of_a_batch_has_its_own_parameters_and_resumes_alone(router, worker):
    worker.improvise = lambda generation: [" a", ABORT] if generation.prompt == [600] else [" b c d"]
    body = {"input_ids": [[500], [600]], "sampling_params": [{"max_new_tokens": 1}, {"max_new_tokens": 3}]}
    replies = (await router.post("/generate", body, {"X-On-Abort": "resume"})).ok
    assert [reply["text"] for reply in replies] == [" b", " a b c"]
    assert len(await router.rows()) == 2


async def test_streamed_choices_carry_their_index(router):
    events = (await router.send("Q", params={"n": 3}, stream=True)).events
    assert sorted(event["index"] for event in events if event["meta_info"]["finish_reason"]) == [0, 1, 2]
    assert len({row["rollout_id"] for row in await router.rows()}) == 3


async def test_a_failed_batch_stops_its_other_prompts_and_records_none(router, worker):
    worker.say(HOLD)
    body = {"text": ["a", "b"], "sampling_params": [{}, {"top_p": 7}]}
    assert (await router.post("/generate", body)).status == 400
    await until(lambda: not worker.running)
    assert await router.rows() == []


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
async def test_an_event_may_span_lines(rig, router, worker, newline):
    meta = {"finish_reason": {"type": "length"}, "weight_version": "default", "completion_tokens": 1}
    reply = {"text": " a", "output_ids": [253], "meta_info": meta | {"output_token_logprobs": [[-0.5, 253, None]]}}
    lines = [": a comment", *(f"data: {line}" for line in json.dumps(reply, indent=1).split("\n")), ""]
    worker.answer(newline.join([*lines, "data: [DONE]", "", ""]))
    rig.note([500], reply)
    assert (await router.send([500], stream=True)).events == [reply]
    assert [trained(row) for row in await router.rows()] == [[253]]


async def test_the_worker_is_asked_for_an_interval_unless_the_client_has_one(rig, worker):
    router = await rig.router(worker, stream_interval=7)
    for params, stream in (({}, True), ({"stream_interval": 1}, True), ({}, False)):
        await router.send("Q", params=params, stream=stream)
    assert [body["sampling_params"].get("stream_interval") for body in worker.received()] == [7, 1, None]
    assert (await router.rows())[0]["turns"][0]["sampling_params"] == {}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("versions", ["1111111111", "1111122222"])
async def test_events_that_arrive_together_are_passed_on_as_one(rig, incremental, versions):
    worker = await rig.worker(incremental=incremental, version="1")
    router, ids, events = rig.http((await rig.router(worker)).url), worker.ids(" a b c d e f g h i j"), []
    for end, version in enumerate(versions, 1):
        shown = ids[end - 1 if incremental else 0 : end]
        meta = {"finish_reason": {"type": "length"} if end == 10 else None, "weight_version": version}
        meta |= {"completion_tokens": end, "output_token_logprobs": [[-0.5, token, None] for token in shown]}
        event = {"text": worker.text(shown), "output_ids": shown, "meta_info": meta}
        events.append(f"data: {json.dumps(event, separators=(',', ':'))}\n\n")

    async def in_two_parts():
        yield "".join(events[:2])
        await asyncio.sleep(0.2)
        yield "".join(events[2:])

    worker.faults.append(StreamingResponse(in_two_parts()))
    received = (await router.send("Q", stream=True)).events
    assert (len(received), joined(received, incremental)[:2]) == (10 if "2" in versions else 4, (worker.text(ids), ids))
    [row] = await router.rows()
    assert (row["tokens"][1:], row["rollout_logp"][1:]) == (ids, [-0.5] * 10)
    assert [span["end"] for span in row["weight_versions"]] == ([6, 7, 11] if "2" in versions else [11])
