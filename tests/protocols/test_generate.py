"""/generate: bad input, odd replies, and the connection to the worker."""

import asyncio
import gzip
import json
import shutil
import tracemalloc

import pytest
from starlette.responses import PlainTextResponse, StreamingResponse

import radix
import slime_router
from slime_router.core.pacing import Pacer
from tests.harness import models
from tests.harness.oracle import trained
from tests.harness.serving import until
from tests.harness.worker import ABORT

REPLY = (
    b'{"text": " a", "output_ids": [253], "new": 1, "meta_info": {"finish_reason": {"type": "length", "length": 1},'
    b' "weight_version": "default", "output_token_logprobs": [[-1.19e-7, 253, null]]}}'
)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"text": ', "not valid JSON"),
        (b"[]", "object"),
        (b'{"text": "\\ud800"}', "not valid JSON"),
        (b'{"text": "\xff"}', "not valid JSON"),
        ({}, "text or input_ids"),
        ({"text": ""}, "empty"),
        ({"text": "\x04"}, "empty"),
        ({"text": ["a", ""]}, "empty"),
        ({"text": []}, "empty"),
        ({"text": 5}, "text"),
        ({"input_ids": []}, "empty"),
        ({"input_ids": [[]]}, "empty"),
        ({"input_ids": "12"}, "input_ids"),
        ({"input_ids": [1.5]}, "input_ids"),
        ({"input_ids": [1, "2"]}, "input_ids"),
        ({"input_ids": [49152]}, "vocabulary"),
        ({"input_ids": [-1]}, "vocabulary"),
        ({"input_ids": [[1], [2**70]]}, "vocabulary"),
        ({"input_ids": [49152], "sampling_params": {"max_new_tokens": 0}}, "vocabulary"),
        ({"text": "a", "sampling_params": "hot"}, "sampling_params"),
        ({"text": "a", "sampling_params": {"max_new_tokens": "nine"}}, "max_new_tokens"),
        ({"text": "a", "stream": "yes"}, "stream"),
        ({"text": "a", "session_id": {}}, "session_id"),
        ({"text": ["a", "b"], "rid": ["x"]}, "rid"),
    ],
)
async def test_bad_input_gets_a_400_that_names_the_cause(router, worker, body, cause):
    answer = await router.post("/generate", body)
    assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")
    assert cause in answer.message
    assert not worker.received()
    assert router.cache.bytes_used == 0


async def test_a_bad_id_after_known_ones_is_caught(router, worker):
    reply = await router.generate([500])
    assert (await router.send([500, *reply["output_ids"], 49152])).status == 400
    assert len(worker.received()) == 1


@pytest.mark.parametrize("ending", ["5 6]", "5,]", ",5]", "05]", '"]"]', "[5]]", "5", "5]]", "5.5]", "null]"])
@pytest.mark.parametrize("comma", [",", ", "])
async def test_a_long_list_of_ids_is_checked_although_its_start_is_known(router, worker, comma, ending):
    ids = [500] * 2000
    ids += (await router.generate(ids))["output_ids"]
    start = comma.join(map(str, ids))
    for body in (f"[{start}{comma}{ending}", f"[{start},]", f"[5 0{start[2:]}]"):
        assert (await router.post("/generate", b'{"input_ids": %b}' % body.encode())).status == 400
    assert len(worker.received()) == 1


async def test_an_inner_key_is_not_taken_for_the_prompt(router, worker):
    body = {"sampling_params": {"custom_params": {"input_ids": [7] * 2000}}, "input_ids": [500]}
    (await router.post("/generate", body)).ok
    assert worker.last.items() >= body.items()


@pytest.mark.parametrize("bad", ["", "49152", "-1", "[5,6]", '"5,6"'])
async def test_ids_that_are_parsed_in_slices_are_all_checked(router, worker, monkeypatch, bad):
    monkeypatch.setattr(Pacer, "HEAVY_BYTES", 9)
    ids = [str(token) for token in range(500, 510)]
    for at in range(len(ids) + 1):
        body = b'{"input_ids": [%b]}' % ",".join([*ids[:at], bad, *ids[at:]]).encode()
        assert (await router.post("/generate", body)).status == 400
    assert (worker.received(), router.cache.bytes_used) == ([], 0)
    reply = (await router.post("/generate", b'{"input_ids": [-0,%b]}' % ",".join(ids).encode())).ok
    tokens = [0, *range(500, 510), *reply["output_ids"], 7]
    tokens += (await router.generate(tokens))["output_ids"]
    assert [row["tokens"] for row in await router.rows()] == [tokens]


@pytest.mark.parametrize("fields", [{}, {"lora_path": None, "rid": "r"}, {"priority": 3}])
async def test_a_long_text_is_read_like_a_short_one(router, worker, fields):
    text = 'Say "é"\n' * 1000
    await router.generate(text, "s", params={"top_k": 5}, **fields)
    assert (worker.last["sampling_params"]["top_k"], worker.last.get("priority")) == (5, fields.get("priority"))
    assert [(row["session_id"], row["prompt"]) for row in await router.rows(text="true")] == [("s", text)]
    assert len((await router.post("/generate", {"text": [text, text], **fields})).ok) == 2
    assert "not valid JSON" in (await router.post("/generate", json.dumps({"text": text}).encode()[:-1])).message


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.slow
async def test_a_request_in_flight_holds_no_copy_of_what_is_known(router, worker, as_text):
    prompt = " word" * 50_000 if as_text else [5000] * 50_000
    prompt += (await router.generate(prompt))["text" if as_text else "output_ids"]
    measured = asyncio.Event()

    async def refuse_later(scope, receive, send):
        await measured.wait()
        await PlainTextResponse("no", 400)(scope, receive, send)

    worker.faults += [refuse_later] * 8
    tracemalloc.start()
    try:
        calls = asyncio.gather(*(router.send(prompt) for _ in range(8)))
        await until(lambda: not worker.faults)
        ours = [tracemalloc.Filter(True, f"{package.__path__[0]}/*") for package in (radix, slime_router)]
        held = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)
    finally:
        tracemalloc.stop()
    measured.set()
    assert {answer.status for answer in await calls} == {400}
    assert held < 4 * 250_000  # Half of one copy for each request.


async def test_no_worker_is_a_503(rig):
    answer = await (await rig.router()).send("Hi")
    assert (answer.status, "no worker" in answer.message) == (503, True)


@pytest.mark.parametrize("status", [400, 422, 500])
async def test_a_workers_error_is_returned_as_it_came(router, worker, status):
    worker.answer(b'{"error":  "no"}', status)
    assert (await router.send("Hi"))[:2] == (status, b'{"error":  "no"}')
    assert len(worker.received()) == 1
    assert await router.rows() == []


@pytest.mark.parametrize("delivery", ["plain", "chunked", "gzip"])
async def test_a_single_attempt_gives_the_workers_bytes(rig, router, worker, delivery):
    rig.note([500], json.loads(REPLY))
    if delivery == "chunked":
        worker.faults.append(StreamingResponse(REPLY[at : at + 7] for at in range(0, len(REPLY), 7)))
    elif delivery == "gzip":
        worker.answer(gzip.compress(REPLY), headers={"Content-Encoding": "gzip"})
    else:
        worker.answer(REPLY)
    assert (await router.send([500])).content == REPLY
    assert (await router.rows())[0]["rollout_logp"] == [0.0, -1.19e-7]


def set_logprob(value):
    return lambda meta: meta["output_token_logprobs"][1].__setitem__(0, value)


@pytest.mark.parametrize(
    ("spoil", "cause", "mask"),
    [
        (set_logprob(None), "missing_logprob", [1, 0, 1]),
        (set_logprob(-3.4028234663852886e38), "nonfinite_logprob", [1, 0, 1]),
        (set_logprob(1e300), "impossible_logprob", [1, 0, 1]),
        (set_logprob(0.5), "impossible_logprob", [1, 0, 1]),
        (lambda meta: meta["output_token_logprobs"].pop(), "misaligned_logprobs", [0, 0, 0]),
        (lambda meta: meta["output_token_logprobs"].reverse(), "misaligned_logprobs", [0, 0, 0]),
        (lambda meta: meta.pop("output_token_logprobs"), "misaligned_logprobs", [0, 0, 0]),
        (lambda meta: meta.update(finish_reason={"type": "stop", "matched": "NaN happened"}), "nan_stop", [0, 0, 0]),
        (lambda meta: meta.update(prompt_tokens=99), "unknown_context", [0, 0, 0]),
        (lambda meta: meta["weight_versions"][0].update(end=1), "unknown_version", [0, 0, 0]),
    ],
)
async def test_what_cannot_be_proved_is_masked_and_counted(router, worker, spoil, cause, mask):
    worker.say(" a b")
    worker.edit = lambda reply, generation: spoil(reply["meta_info"])
    assert (await router.generate("Q"))["text"] == " a b"
    assert (await router.rows())[0]["loss_mask"] == [0, *mask]
    assert (await router.stats())["tokens_masked"][cause] == mask.count(0)
    assert (
        f'slime_router_tokens_masked_total{{cause="{cause}"}} {mask.count(0)}.0'.encode()
        in (await router.get("/metrics")).content
    )


async def test_unknown_keys_survive_a_retry(router, worker):
    worker.say(" a", ABORT)
    worker.edit = lambda reply, generation: (reply.update(novel=1), reply["meta_info"].update(strange={"x": 2}))
    reply = await router.generate("Q", params={"custom_params": {"k": [1]}}, future_field={"a": None})
    assert (reply["novel"], reply["meta_info"]["strange"]) == (1, {"x": 2})
    sent = [(body["future_field"], body["sampling_params"]["custom_params"]) for body in worker.received()]
    assert sent == [({"a": None}, {"k": [1]})] * 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"text": "Q", "session_params": {"id": "x"}}, "unknown_context"),
        ({"text": "Q", "input_embeds": [[0.5]]}, "unknown_context"),
        ({"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 0}}, "scoring"),
    ],
)
async def test_what_is_not_a_known_rollout_passes_through_and_is_counted(router, worker, fields, cause):
    (await router.post("/generate", fields)).ok
    assert worker.last == fields
    assert await router.rows() == []
    assert (await router.stats())["unrecorded"][cause] == 1


async def test_idle_sockets_that_the_worker_closes_cost_nothing(rig):
    router = await rig.router(await rig.worker(keep_alive=1))
    for pause in (0.99, 1.0, 1.01, 0):
        await asyncio.gather(*(router.generate("Q") for _ in range(16)))
        await asyncio.sleep(pause)
    assert len(await router.rows()) == 64


async def test_a_socket_closed_as_the_request_arrives_is_retried(router, worker):
    async def hang_up(scope, receive, send):
        worker.served.drop_connections()
        await PlainTextResponse("")(scope, receive, send)

    worker.faults.append(hang_up)
    await router.generate("Q")
    assert [trained(row) for row in await router.rows()] == [[*worker.ids(" ok"), worker.eos]]


async def test_proxy_variables_are_ignored(rig, worker, monkeypatch):
    bystander = await rig.worker()
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, bystander.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    await (await rig.router(worker)).generate("Q")
    assert (len(worker.received()), bystander.calls) == (1, [])


async def test_other_paths_are_proxied_with_their_query_and_streamed(router, worker):
    read_first = asyncio.Event()

    async def app(scope, receive, send):
        async def chunks():
            yield scope["query_string"]
            await read_first.wait()
            yield b" end"

        await StreamingResponse(chunks(), 207, {"X-Own": "1", "Server": "sglang"})(scope, receive, send)

    worker.routes["/some/path"] = app
    async with router.session.get(router.url + "/some/path?a=1&b=x%26y") as reply:
        assert await reply.content.readany() == b"a=1&b=x%26y"
        read_first.set()
        assert (reply.status, await reply.read(), reply.headers["X-Own"]) == (207, b" end", "1")
        assert "sglang" not in reply.headers.getall("Server", [])


async def test_stats_give_hit_rates_by_request_and_by_token(router, worker):
    reply = await router.generate([500, 501])
    await router.generate([500, 501, *reply["output_ids"], 502, 503])
    stats = await router.stats()
    assert stats["hit_rate"] == {"requests": 0.5, "tokens": 0.5}
    assert (stats["turns"], stats["sampled_tokens"], stats["memory"]["tokens"]) == (2, 4, 8)


async def test_the_routes_are_documented(router):
    paths = (await router.get("/openapi.json")).ok["paths"]
    assert {"/generate", "/retrieve_from_text", "/rewards", "/trajectories", "/v1/messages"} <= paths.keys()
    assert (await router.get("/docs")).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_an_id_that_no_model_has_is_masked_and_never_sent_back(router, worker, stream):
    sampled = worker.say(" a", [100_000_000], " b")
    assert (await router.send("Q", "s", stream=stream)).status == 200
    assert (await router.rows())[0]["loss_mask"] == [0, 1, 0, 0, 0]
    assert (await router.stats())["tokens_masked"]["impossible_token"] == 3
    await router.generate("Q a b!", "s")
    assert worker.last["input_ids"] == worker.ids("Q a b!")
    assert "vocabulary" in (await router.send(worker.ids("Q") + sampled, "s")).message
    worker.say(" a", [100_000_000], ABORT)
    assert (await router.generate("Another"))["text"] == " ok"


async def test_an_id_in_the_padding_of_the_embedding_table_trains(rig, tmp_path):
    folder = shutil.copytree(models.letters(), tmp_path / "model")
    (folder / "config.json").write_text('{"vocab_size": 320}')
    worker = await rig.worker(str(folder))
    router = await rig.router(worker)
    worker.say([319, 320])
    await router.generate("Q")
    assert trained((await router.rows())[0]) == [319]
