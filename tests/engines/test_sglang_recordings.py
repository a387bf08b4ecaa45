"""Replies recorded from real SGLang: through the router, and beside the embedded worker's."""

import json

import pytest
from starlette.responses import JSONResponse

from tests.harness import DATA
from tests.harness.oracle import trained
from tests.harness.rig import pairs
from tests.harness.worker import ABORT

WIRE = {path.stem: json.loads(path.read_bytes()) for path in (DATA / "wire").glob("*.json")}


def named(*starts):
    return pytest.mark.parametrize("name", sorted(name for name in WIRE if f"{name}.".startswith(starts)))


def replay(worker, name):
    response = WIRE[name]["response"]
    worker.answer(
        "\n\n".join([*response["events"], ""]) if "events" in response else response["body"], response["status"]
    )


def events_of(response):
    return [json.loads(event[6:]) for event in response["events"][:-1]]


def whole(name):
    """A recorded reply, with a stream's events put together."""
    if "body" in (response := WIRE[name]["response"]):
        return response["body"]
    events = events_of(response)
    if "--incremental" not in WIRE[name]["server"] or not events[-1]["meta_info"]["completion_tokens"]:
        return events[-1]
    if name == "abort-retracted-stream-incremental":  # Its last event repeats everything but the ids.
        return events[-1] | {"output_ids": [token for token, _ in pairs(events[-1])]}
    logprobs = [entry for event in events for entry in event["meta_info"]["output_token_logprobs"]]
    return {
        "text": "".join(event["text"] for event in events),
        "output_ids": [token for event in events for token in event["output_ids"]],
        "meta_info": events[-1]["meta_info"] | {"output_token_logprobs": logprobs},
    }


def prompt_of(worker, body):
    return body.get("input_ids") or worker.ids(body["text"])


@named("abort-", "input-ids", "input-prompt", "special-", "stop-", "stream-", "utf8-", "logprob-top")
async def test_a_real_reply_is_recorded_exactly_and_can_be_continued(rig, name):
    worker = await rig.worker(incremental="--incremental" in WIRE[name]["server"])
    router = await rig.router(worker, on_abort="return")
    body, reply = WIRE[name]["request"]["body"], whole(name)
    rig.note(prompt := prompt_of(worker, body), reply)
    replay(worker, name)
    await router.open("s", train_constrained=True)  # Most were sampled greedily.
    answer = await router.post("/sessions/s/generate", body)
    if not body.get("stream"):
        assert answer.ok == reply
    elif worker.incremental:
        assert "".join(event["text"] for event in answer.events) == reply["text"]
    else:
        assert answer.events == events_of(WIRE[name]["response"])
    assert [trained(row) for row in await router.rows()] == [reply["output_ids"]] * bool(reply["output_ids"])
    assert (await router.stats())["text_mismatches"] == 0
    if "text" in body and reply["text"]:
        assert (await router.retrieve(body["text"] + reply["text"]))["tokens"] == prompt + reply["output_ids"]
        await router.generate(text := body["text"] + reply["text"] + "\nNext", "s")
        vocabulary, sent = worker.model.encoder.vocabulary, worker.last["input_ids"]
        assert text in (vocabulary.decode(sent), worker.text(prompt) + vocabulary.decode(sent[len(prompt) :], True))


@named("abort-")
async def test_a_real_abort_is_resumed(rig, name):
    worker = await rig.worker(incremental="--incremental" in WIRE[name]["server"])
    worker.set_version((reply := whole(name))["meta_info"]["weight_version"])
    router, body = await rig.router(worker, on_abort="resume"), WIRE[name]["request"]["body"]
    rig.note(prompt := prompt_of(worker, body), reply)
    replay(worker, name)
    await router.open("s", train_constrained=True)
    assert (await router.post("/sessions/s/generate", body)).status == 200
    [row] = await router.rows()
    assert row["status"] != "aborted"
    assert trained(row)[: len(reply["output_ids"])] == reply["output_ids"]
    assert worker.last["input_ids"] == prompt + ([] if name == "abort-on-eos-step" else reply["output_ids"])


@named("weight-version-span")
async def test_real_version_spans(rig, worker, name):
    router = await rig.router(worker)
    replay(worker, name)
    await router.post("/generate", WIRE[name]["request"]["body"])
    meta, [row] = whole(name)["meta_info"], await rig.http(router.url).rows()
    shift = meta["prompt_tokens"]
    assert len(meta["weight_versions"]) > 1
    assert [(span["version"], span["end"] - shift) for span in row["weight_versions"]] == [
        (span["version"], span["end"]) for span in meta["weight_versions"]
    ]


@named("error-")
async def test_a_real_error_comes_back_and_is_not_recorded(router, worker, name):
    replay(worker, name)
    answer, response = await router.post("/generate", WIRE[name]["request"]["body"]), WIRE[name]["response"]
    assert answer.status == response["status"]
    assert answer.events == events_of(response) if "events" in response else answer.json == response["body"]
    assert (await router.rows(), len(worker.received())) == ([], 1)


def shape(value):
    """Keys and types. A list has the shape of its first entry, unless it is a short tuple."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items() if key != "cached_tokens_details"}
    if isinstance(value, list):
        return [shape(item) for item in value[: 1 if value and isinstance(value[0], int | list | dict) else 3]]
    return type(value).__name__


@named(
    "abort-running.",
    "input-",
    "logprob-start",
    "logprob-top",
    "special-",
    "stop-eos",
    "stop-string",
    "stop-token",
    "utf8-cut.",
    "utf8-resume",
)
async def test_the_embedded_worker_answers_as_sglang_did(worker, name):
    body, real = WIRE[name]["request"]["body"], whole(name)
    worker.say(real["output_ids"], *[ABORT] * name.startswith("abort"))
    ours = (await worker.http.post("/generate", body)).ok
    assert shape(ours) == shape(real)
    assert (ours["text"], ours["output_ids"]) == (real["text"], real["output_ids"])
    assert ours["meta_info"]["finish_reason"] == real["meta_info"]["finish_reason"]


@named(
    "stream-cumulative", "stream-incremental", "n-2", "batch-", "error-bad", "tokenize", "detok", "update-", "get-ready"
)
async def test_the_embedded_workers_other_replies_have_sglangs_shape(rig, name):
    worker = await rig.worker(incremental="--incremental" in WIRE[name]["server"], delay=0.005)
    request, real = WIRE[name]["request"], WIRE[name]["response"]
    worker.improvise = lambda generation: [whole(name)["output_ids"] if name.startswith("stream") else [300] * 99]
    answer = await worker.http.request(request["method"], request["path"], request["body"])
    assert answer.status == real["status"]
    if "events" in real:
        ours, theirs = shape(answer.events[-1]), shape(events_of(real)[-1])
        ours.get("meta_info", {}).pop("response_sent_to_client_ts", None)  # SGLang puts it in the first event.
        assert ours == theirs
    else:
        assert shape(answer.json if answer.content else "") == shape(real["body"])


async def test_real_info_replies_are_understood(rig, worker):
    for name in ("model", "server"):
        worker.routes[f"/{name}_info"] = JSONResponse(WIRE[f"get-{name}-info"]["response"]["body"])
    [found] = (await (await rig.router(worker)).get("/workers")).ok["workers"]
    assert (found["worker_type"], found["weight_version"]) == ("regular", "default")
    assert found["config"].items() >= {"max_total_num_tokens": 8192, "max_running_requests": 32}.items()
