"""What agent harnesses really send, on every chat protocol."""

import asyncio
import json

import pytest

from tests.harness import models
from tests.harness.agents import CALL, TOOLS, call_text
from tests.harness.worker import HOLD

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
each = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
QUESTION = {"role": "user", "content": "Weather?"}


@pytest.fixture
async def worker(rig):
    return await rig.worker(models.family("qwen3"))


def body(path, text="Hi", budget=50):
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": budget}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": budget}


async def chat(router, messages, session="s", **fields):
    answer = await router.post(f"/sessions/{session}{CHAT}", {"messages": messages, "tools": TOOLS, **fields})
    return answer.ok["choices"][0]["message"]


def result(call, text):
    return {"role": "tool", "tool_call_id": call["id"], "content": text}


@each
async def test_a_budget_past_the_context_is_lowered_and_a_long_prompt_is_named_so(rig, worker, path):
    worker.context_length = 100
    router = await rig.router(worker)
    (await router.post(path, body(path, budget=128_000))).ok
    assert 90 < len(worker.last["input_ids"]) + worker.last["sampling_params"]["max_new_tokens"] <= 100
    answer = await router.post(path, body(path, " word" * 200) | {"stream": True})
    assert answer.status == (200 if path == RESPONSES else 400), "Codex knows an overflow only as an event"
    error = json.loads(answer.content.partition(b"data: ")[2])["response"] if path == RESPONSES else answer.json
    assert error["error"]["message"].startswith("prompt is too long: 208 tokens > ")
    assert path == MESSAGES or error["error"]["code"] == "context_length_exceeded"
    assert (await router.send("Q", params={"max_new_tokens": 128_000})).status == 400


@each
async def test_an_unknown_field_is_ignored_with_one_warning_and_a_harmful_one_is_refused(router, caplog, path):
    for _ in range(2):
        (await router.post(path, body(path) | {"added_next_year": {"a": 1}})).ok
    assert (caplog.text.count("added_next_year"), (await router.stats())["fields_ignored"]) == (1, 2)
    answer = await router.post(path, body(path) | {"guided_json": {"type": "object"}})
    assert (answer.status, "guided_json" in answer.message) == (400, True)


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, {"reasoning_effort": "none"}), (RESPONSES, {"reasoning": {"effort": "none"}})]
)
async def test_no_effort_turns_thinking_off(router, worker, path, fields):
    (await router.post(path, body(path) | fields)).ok
    assert worker.text(worker.last["input_ids"]).endswith("<think>\n\n</think>\n\n")


@each
async def test_half_an_emoji_becomes_a_replacement_character(router, worker, path):
    (await router.post(path, json.dumps(body(path, "a\ud83c b\udf27 🌧 \\ud83c")).encode())).ok
    assert "a\ufffd b\ufffd 🌧 \\ud83c" in worker.text(worker.last["input_ids"])


@each
async def test_a_silent_stream_is_kept_alive(router, worker, monkeypatch, path):
    monkeypatch.setattr("slime_router.protocols.driver.KEEP_ALIVE_SECONDS", 0.05)
    worker.say(HOLD, "Late")
    async with router.session.post(router.url + path, json=body(path) | {"stream": True}) as reply:
        async with asyncio.timeout(20):
            early = [await reply.content.readuntil(b"\n\n") for _ in range(3)]
        worker.released = True
        assert b"Late" in await reply.read()
    assert {CHAT: b": keep-alive", RESPONSES: b"response.in_progress", MESSAGES: b"ping"}[path] in early[-1]


@each
@pytest.mark.parametrize(("count", "statuses"), [("1", ["abandoned", "completed"]), ("0", ["completed"] * 2)])
async def test_a_reply_that_the_sdk_lost_is_abandoned(router, path, count, statuses):
    for retries in ("0", count):
        (await router.post(f"/sessions/s{path}", body(path), {"x-stainless-retry-count": retries})).ok
    await router.reward(1, session_id="s")
    assert [row["status"] for row in await router.rows()] == statuses


@pytest.mark.parametrize(
    "headers",
    [{"X-Claude-Code-Session-Id": "a"}, {"session-id": "a"}, {"x-session-id": "b", "x-parent-session-id": "a"}],
)
async def test_a_harness_names_its_own_session(router, headers):
    for prefix in ("", "/sessions/url"):
        (await router.post(prefix + CHAT, body(CHAT), headers)).ok
    assert [row["session_id"] for row in await router.rows()] == ["a", "url"]


@pytest.mark.recent_transformers
async def test_results_are_shown_in_the_order_of_their_calls(router, worker):
    worker.say(call_text({"city": "Oban"}), "\n", call_text({"city": "Wick"}))
    message = await chat(router, [QUESTION])
    oban, wick = message["tool_calls"]
    await chat(router, [QUESTION, message, result(wick, "Snow"), result(oban, "Sun")])
    prompt = worker.text(worker.last["input_ids"])
    assert prompt.index("Sun") < prompt.index("Snow")


@pytest.mark.recent_transformers
async def test_a_call_in_the_history_may_have_broken_arguments(router, worker):
    call = {"id": "x", "type": "function", "function": {"name": "weather", "arguments": '{"port": "Ob'}}
    await chat(router, [QUESTION, {"role": "assistant", "tool_calls": [call]}, result(call, "Bad JSON")])
    assert all(text in worker.text(worker.last["input_ids"]) for text in ("Ob", "Bad JSON"))


@pytest.mark.recent_transformers
async def test_a_call_with_a_broken_xml_parameter_is_content(rig, worker):
    parameters = "<parameter=days\n3\n</parameter>\n<parameter=city>\nOban\n</parameter>"
    worker.say(text := f"<tool_call>\n<function=weather>\n{parameters}\n</function>\n</tool_call>")
    message = await chat(router := await rig.router(worker, reply_format="qwen_xml"), [QUESTION])
    assert (message["content"], message.get("tool_calls")) == (text, None)
    assert (await router.rows())[0]["turns"][0]["flags"] == ["malformed_call"]


@pytest.mark.parametrize(
    ("history", "session", "earlier", "reused"),
    [("append", "s", 2, True), ("template", "s", 2, False), ("append", "other", 2, False), ("append", "s", 1, False)],
    ids=["append", "template", "another session", "compacted"],
)
@pytest.mark.recent_transformers
async def test_a_rewritten_call_is_known_by_its_id(rig, worker, history, session, earlier, reused):
    router, opening = await rig.router(worker, history=history), [{"role": "user", "content": "Hello"}, QUESTION]
    sampled = worker.say("<think>\nHmm.\n</think>\n\n", CALL)
    message = await chat(router, opening)
    [call] = message["tool_calls"]
    call["function"]["arguments"] = '{"city": "Oslo", "days": 1}'
    await chat(router, [*opening[-earlier:], message, result(call, "Rain")], session)
    rows = await router.rows()
    assert ('"days": 1' in worker.text(worker.last["input_ids"]), len(rows)) == ((False, 1) if reused else (True, 2))
    assert worker.text(sampled) in worker.text(rows[0]["tokens"])


async def test_a_workers_own_generating_route_is_counted(router):
    await router.post("/api/chat", {})
    assert (await router.stats())["unrecorded"]["passed_through"] == 1


@pytest.mark.parametrize("reply", [CALL, "It rains."], ids=["call", "text"])
@pytest.mark.parametrize("change", ["system", "tools", "thinking", "earlier message"])
@pytest.mark.recent_transformers
async def test_under_append_earlier_turns_stay_whatever_else_changes(rig, worker, reply, change):
    router = await rig.router(worker, history="append")
    opening = [{"role": "system", "content": "Be brief.\nIt is Monday."}, QUESTION, {"role": "user", "content": "Now!"}]
    worker.say("<think>\nHmm.\n</think>\n\n", reply)
    message = await chat(router, opening)
    fields, news = {}, None
    if change == "system":
        opening[0], news = {"role": "system", "content": "Be brief.\nIt is Tuesday."}, "It is Tuesday."
    elif change == "tools":
        fields, news = {"tools": [*TOOLS, {"type": "function", "function": {"name": "tide"}}]}, '"tide"'
    elif change == "thinking":
        fields = {"reasoning_effort": "none"}
    else:
        opening[2] = {"role": "user", "content": "[cleared]"}
    following = result(message["tool_calls"][0], "Rain") if reply == CALL else {"role": "user", "content": "Rain"}
    await chat(router, [*opening, message, following], **fields)
    [row] = await router.rows()
    before, _, after = worker.text(row["tokens"]).partition("Hmm.")
    assert ("Now!" in before, "Rain" in after, "Be brief." in after) == (True, True, False)
    shown = [text for text in ("It is Tuesday.", '"tide"', "[cleared]") if text in after]
    assert (shown, "<think>\n\n</think>" in after) == ([news] if news else [], change == "thinking")
    assert row["turns"][1]["flags"] == ["instructions_changed"] * bool(news)


@pytest.mark.recent_transformers
async def test_the_shapes_that_claude_code_sends(rig, worker):
    router, cached = await rig.router(worker, history="append"), {"cache_control": {"type": "ephemeral"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Context"}, {"type": "text", "text": "Go", **cached}]},
        {"role": "system", "content": "A reminder"},
    ]
    request = {
        "messages": messages,
        "system": [{"type": "text", "text": "x-anthropic-billing-header: a;"}, {"type": "text", "text": "Code."}],
        "tools": [{"name": "weather", "input_schema": {"type": "object"}, "defer_loading": True}],
        "max_tokens": 10**6,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": []},
        "output_config": {"effort": "high"},
    }
    headers = {"X-Claude-Code-Session-Id": "s"}
    worker.say("<think>\nHmm.\n</think>\n\n", CALL)
    *thinking, use = (await router.post(MESSAGES + "?beta=true", request, headers)).ok["content"]
    found = {"type": "tool_result", "tool_use_id": use["id"], "content": [{"type": "tool_reference", "tool_name": "x"}]}
    messages.append({"role": "assistant", "content": [*thinking, use | {"input": {"city": "Oslo", "all": False}}]})
    messages.append({"role": "user", "content": [found, {"type": "text", "text": "Go on"}]})
    (await router.post(MESSAGES, request, headers)).ok
    (await router.post(MESSAGES, body(MESSAGES), headers | {"x-claude-code-agent-id": "helper"})).ok
    assert [[turn["agent"] for turn in row["turns"]] for row in await router.rows()] == [[None, None], ["helper"]]


async def test_the_shapes_that_opencode_sends(router):
    streamed = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 32_000}
    for model, headers in (
        ("small", {"x-session-id": "s"}),
        ("policy", {"x-session-id": "s"}),
        ("policy", {"x-session-id": "child", "x-parent-session-id": "s"}),
    ):
        assert (await router.post(CHAT, body(CHAT, str(headers)) | streamed | {"model": model}, headers)).events
    rows = await router.rows(session_id="s", model="policy")
    assert [row["turns"][0]["agent"] for row in rows] == [None, "child"]


@pytest.mark.recent_transformers
async def test_the_shapes_that_codex_sends(rig, worker):
    router = await rig.router(worker, history="append")
    namespace = {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [namespace, {"type": "web_search"}]},
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go"}]},
    ]
    request = {"input": items, "instructions": "Code.", "store": False, "include": ["reasoning.encrypted_content"]}
    request |= {"reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}, "client_metadata": {"a": "b"}}
    worker.say(
        '<think>\nHmm.\n</think>\n\n<tool_call>\n{"name": "files__patch", "arguments": {"input": "+a"}}</tool_call>'
    )
    thought, made = (await router.post(RESPONSES, request, {"session-id": "s"})).ok["output"]
    assert (made["type"], made["namespace"], made["input"]) == ("custom_tool_call", "files", "+a")
    items += [
        thought | {"content": None},
        made,
        {"type": "custom_tool_call_output", "call_id": made["call_id"], "output": "Ok"},
    ]
    (await router.post(RESPONSES, request, {"session-id": "s"})).ok
    assert [(row["session_id"], len(row["turns"])) for row in await router.rows()] == [("s", 2)]
