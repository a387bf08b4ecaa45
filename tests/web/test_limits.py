"""Requests that are small to send, and once were dear to read."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Sampling
from slime_router.models.reply_text import ReplyText
from slime_router.web import json_size
from tests.harness import models
from tests.harness.agents import TOOLS

pytestmark = pytest.mark.sockets

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("size", [2**22, 40 * 2**20])
async def test_a_text_that_cannot_fit_is_refused_before_it_is_tokenized(router, worker, monkeypatch, size):
    lengths, encode = [], worker.model.encoder.encode
    monkeypatch.setattr(worker.model.encoder, "encode", lambda text: lengths.append(len(text)) or encode(text))
    answer = await router.post(CHAT, {"messages": [{"role": "user", "content": "1" * size}]})
    assert (answer.status, answer.json["error"]["code"]) == (400, "context_length_exceeded")
    assert (await router.send("1" * size)).status == 400
    assert (sum(lengths) < 2**20, worker.received()) == (True, [])


@pytest.mark.parametrize("path", ["/retrieve_from_text", "/v1/messages/count_tokens"])
async def test_no_route_tokenizes_more_than_the_limit(rig, worker, path):
    router, text = await rig.router(worker, max_prompt_mb=0.1), "a" * 200_000
    answer = await router.post(path, {"text": text, "messages": [{"role": "user", "content": text}]})
    assert (answer.status, "--max-prompt-mb" in answer.message) == (413, True)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, b'{"messages":[%b[]]}' % (b"[]," * 10**6)),
        (CHAT, b'{"messages":[%b0]}' % (b"0," * 5 * 10**6)),
        ("/generate", b'{"text":[%b""]}' % (b'"",' * 10**6)),
        ("/generate", b'{"text":"a","sampling_params":{"a":[%b0]}}' % (b"0," * 5 * 10**6)),
        ("/rewards", b"[%b{}]" % (b"{}," * 10**6)),
    ],
    ids=range(5),
)
async def test_json_with_too_many_values_is_refused(router, path, body):
    answer = await router.post(path, body)
    assert (answer.status, "--max-json-values" in answer.message) == (413, True)


async def test_too_many_messages_are_refused(router):
    answer = await router.post(CHAT, {"messages": [{"role": "user", "content": ""}] * 10_001})
    assert (answer.status, "10000" in answer.message) == (400, True)


@given(st.lists(st.text('"\\[{a', max_size=9), max_size=9), st.integers(2, 9))
def test_brackets_in_strings_are_not_counted(texts, piece):
    data = json.dumps([[text] for text in texts]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "PIECE_BYTES", piece)
        json_size.check_structure(data, 2 * len(texts) + 1)
        with pytest.raises(RouterError):
            json_size.check_structure(data, 2 * len(texts))


async def test_a_huge_header_is_refused_and_a_large_body_is_not(router):
    reader, writer = await asyncio.open_connection("127.0.0.1", router.served.port)
    writer.write(b"GET /health HTTP/1.1\r\nx-big: " + b"a" * 2**20)
    assert (await reader.readline()).split()[1] == b"431"
    writer.close()
    (await router.send([500] * 100_000, headers={"x-long": "a" * 8000})).ok


@pytest.mark.parametrize("depth", [60, 600, 5000])
@pytest.mark.recent_transformers
async def test_deeply_nested_arguments_cost_no_turn(rig, depth):
    worker = await rig.worker(models.family("qwen2_5"))
    router, arguments = await rig.router(worker), '{"a":' + "[" * depth + "]" * depth + "}"
    worker.say(text := f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>')
    call = {"id": "x", "function": {"name": "weather", "arguments": arguments}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "No"},
    ]
    assert (await router.post(CHAT, {"messages": messages, "tools": TOOLS})).ok["choices"][0]["message"][
        "content"
    ] == text
    assert [row["turns"][0]["flags"] for row in await router.rows()] == [["malformed_call"]]


@given(st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=4), st.text("ab", max_size=12))
def test_stop_strings_are_followed_a_character_at_a_time(stops, text):
    model, ids = models.load(models.letters()), []
    reply = ReplyText(ids, Sampling({"stop": stops}), model.encoder.vocabulary)
    for end in range(1, len(text) + 1):
        ids += memoryview(model.encoder.encode(text[end - 1])).cast("I")
        if any(stop in text[:end] for stop in stops):
            assert reply.first_stop().tokens == end
            return
        held = next(at for at in range(end + 1) if any(stop.startswith(text[at:end]) for stop in stops))
        assert (reply.first_stop(), reply.settled()) == (None, text[:held])
