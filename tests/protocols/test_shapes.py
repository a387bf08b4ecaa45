"""What harnesses and data tools really send is mapped, and not refused."""

import base64
import json
import math

import pytest

from slime_router.models.messages import NO_ATTACHMENT
from tests.harness.agents import CALL, TOOLS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
NOTES = "data:text/plain;base64," + base64.b64encode(b"The notes").decode()
PDF = "data:application/pdf;base64,JVBERg=="
FUNCTION = TOOLS[0]["function"]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def result(*blocks):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
    return [HI, use, *user({"type": "tool_result", "tool_use_id": "a", "content": list(blocks)})]


def text(words="The notes"):
    return {"type": "text", "text": words}


SHELL = [
    {"type": "shell_call", "call_id": "a", "action": {"commands": ["cat notes"]}},
    {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "The notes"}]},
]
READABLE = [
    (CHAT, user({"type": "file", "file": {"file_data": NOTES, "filename": "a.txt"}})),
    (CHAT, [HI, {"role": "assistant", "content": [{"type": "refusal", "refusal": "The notes"}]}, HI]),
    (RESPONSES, user({"type": "input_file", "file_data": NOTES})),
    (RESPONSES, [HI, *SHELL]),
    (
        MESSAGES,
        result({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "The notes"}}),
    ),
    (MESSAGES, user({"type": "document", "source": {"type": "content", "content": [text()]}})),
    (MESSAGES, result({"type": "search_result", "source": "wiki", "title": "Notes", "content": [text()]})),
]
UNREADABLE = [
    (CHAT, user({"type": "file", "file": {"file_data": PDF}})),
    (CHAT, user({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}})),
    (RESPONSES, user({"type": "input_file", "file_id": "file-1"})),
    (RESPONSES, user({"type": "input_image", "file_id": "file-1"})),
    (RESPONSES, [HI, {"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}}, HI]),
    (RESPONSES, [{"type": "compaction", "encrypted_content": "x"}, HI]),
    (
        MESSAGES,
        user({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JQ=="}}),
    ),
    (MESSAGES, [HI, {"role": "assistant", "content": [{"type": "server_tool_use", "name": "web_search"}]}, HI]),
]


async def test_an_attachment_gives_its_text_or_a_note_and_a_flag(router, worker):
    for number, (path, messages) in enumerate(READABLE + UNREADABLE):
        (await router.post(f"/sessions/{number}{path}", {"input" if path == RESPONSES else "messages": messages})).ok
        prompt, [row] = worker.text(worker.last["input_ids"]), await router.rows(session_id=number)
        expected = ("The notes", []) if number < len(READABLE) else (NO_ATTACHMENT, ["attachment_left_out"])
        assert (expected[0] in prompt, row["turns"][0]["flags"]) == (True, expected[1]), messages


def history(call=None, output="Snow", role="tool"):
    call = call or {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    return [HI, {"role": "assistant", "tool_calls": [call]}, {"role": role, "tool_call_id": "1", "content": output}]


def with_parameters(parameters):
    return [{"type": "function", "function": FUNCTION | {"parameters": parameters}}]


HOLES = {"name": None, "tool_calls": math.nan, "tool_call_id": None}
PLAIN = {"messages": history(), "tools": TOOLS, "max_tokens": 9, "temperature": 0.5}
PARAMETERS = FUNCTION["parameters"]
AS_TABLES_HOLD_IT = [
    {"messages": [HOLES | message for message in history()], "seed": math.nan, "n": None, "stop": ""},
    {"messages": [*user(text("Hi") | {"image_url": None}), *history()[1:]]},
    {"messages": [{"role": "Human", "content": ["Hi"]}, *history(role="function")[1:]]},
    {"messages": [{"role": "user", "content": {"text": "Hi"}, "tool_calls": []}, *history()[1:]]},
    {"messages": history({"id": 1.0, "name": "weather", "arguments": {"city": "Oslo"}})},
    {"messages": json.dumps(history()), "tools": json.dumps(TOOLS)},
    {"tools": [FUNCTION]},
    {"tools": [*TOOLS, {"type": "web_search"}]},
    {"tools": with_parameters(json.dumps(PARAMETERS))},
    {"tools": with_parameters(PARAMETERS | {"properties": PARAMETERS["properties"] | {"of_another_row": None}})},
    {"max_tokens": "9", "temperature": "0.5", "stream": 0, "logprobs": "false", "n": 1.0},
]


@pytest.mark.recent_transformers
async def test_a_chat_from_a_table_is_the_same_chat(router, worker):
    async def sent(fields):
        (await router.post(CHAT, PLAIN | fields)).ok
        return worker.text(worker.last["input_ids"]), worker.last["sampling_params"]

    expected = await sent({})
    for fields in AS_TABLES_HOLD_IT:
        assert await sent(fields) == expected, fields
    assert await sent({"messages": history(output={"cm": 3})}) == await sent({"messages": history(output='{"cm": 3}')})


async def test_a_generate_request_from_a_table_is_the_same_request(router, worker):
    params = '{"max_new_tokens": 9.0, "stop_token_ids": [7.0]}'
    body = {
        "input_ids": [500.0, 501.0],
        "sampling_params": params,
        "stream": 0,
        "lora_path": math.nan,
        "session_id": 7.0,
    }
    (await router.post("/generate", body)).ok
    assert (worker.last["input_ids"], worker.last["sampling_params"]) == (
        [500, 501],
        {"max_new_tokens": 9, "stop_token_ids": [7]},
    )
    assert [row["session_id"] for row in await router.rows()] == ["7"]


@pytest.mark.recent_transformers
async def test_a_custom_tool_in_a_chat_gets_its_text(router, worker):
    worker.say('<tool_call>{"name": "patch", "arguments": {"input": "+ a line"}}</tool_call>')
    body = {"messages": [HI], "tools": [{"type": "custom", "custom": {"name": "patch"}}]}
    message = (await router.post(CHAT, body)).ok["choices"][0]["message"]
    [call] = message["tool_calls"]
    assert call["custom"] == {"name": "patch", "input": "+ a line"}
    body["messages"] += [message, {"role": "tool", "tool_call_id": call["id"], "content": "Done"}]
    (await router.post(CHAT, body | {"tool_choice": "none"})).ok
    assert [len(row["turns"]) for row in await router.rows()] == [2]


@pytest.mark.recent_transformers
async def test_anthropics_own_tools_are_described_if_the_client_runs_them(router, worker):
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "web_search_20250305", "name": "web_search"}]
    (await router.post(MESSAGES, {"messages": [HI], "tools": tools})).ok
    prompt = worker.text(worker.last["input_ids"])
    assert ("command" in prompt, "web_search" in prompt) == (True, False)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("session", ["", "a", "d"])
@pytest.mark.recent_transformers
async def test_references_to_stored_items_give_one_row(rig, worker, shards, session):
    router, items = rig.http((await rig.shards(worker, shards))[-1].url), [HI]
    body = {"input": items, "tools": [{"type": "function", **FUNCTION}], "session_id": session}
    for _ in range(3):
        worker.say("Wait.", CALL)
        said, call = (await router.post(RESPONSES, body)).ok["output"]
        items += [{"type": "item_reference", "id": said["id"]}, {"id": call["id"]}]
        items.append({"type": "function_call_output", "call_id": call["call_id"], "output": "Snow"})
    assert [len(row["turns"]) for row in await router.rows()] == [3]
    assert (await router.post(RESPONSES, body | {"session_id": "another"})).status == 400


@pytest.mark.parametrize("mode", ["append", "template"])
async def test_a_reply_that_the_harness_drops_is_a_counted_fork(router, worker, mode):
    await router.open("s", history=mode)
    messages = [HI]
    for number, is_kept in enumerate([False, True, False, False, True, True]):
        worker.say(f"Reply {number}")
        reply = (await router.post(f"/sessions/s{CHAT}", {"messages": messages})).ok["choices"][0]["message"]
        messages += [reply, HI] if is_kept else [{"role": "user", "content": "Wrong format"}]
    forks = {cause: count for cause, count in (await router.stats())["forks"].items() if count}
    assert (forks, len(await router.rows())) == ({"reply_dropped": 3}, 4)
