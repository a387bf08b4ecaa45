"""The Responses API, through OpenAI's own SDK and an unmodified agent."""

import json

import agents
import openai
import pytest
from openai.types.responses import Response

from tests.harness import models
from tests.harness.agents import CALL, SCHEMA, sdk
from tests.harness.oracle import trained

WEATHER = {"type": "function", "name": "weather", "description": "Look up the weather", "parameters": SCHEMA}
THOUGHT = "<think>\nHmm.\n</think>\n\n"
streams = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
async def worker(rig):
    return await rig.worker(models.family("qwen3"))


async def respond(client, stream, **fields):
    if not stream:
        return await client.responses.create(model="m", **fields)
    async with client.responses.stream(model="m", **fields) as events:
        seen = [event async for event in events]
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    deltas = [event.delta for event in seen if event.type == "response.output_text.delta"]
    assert "".join(deltas) == seen[-1].response.output_text
    return seen[-1].response


def echoed(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


@streams
@pytest.mark.parametrize("dropped", ["content", "encrypted_content"])
@pytest.mark.recent_transformers
async def test_an_episode_is_one_row_whichever_form_of_reasoning_comes_back(rig, router, worker, stream, dropped):
    client, items = sdk(rig, router, "s"), [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}]
    sampled = [*worker.say(THOUGHT, "Let me look.\n", CALL), worker.eos]
    first = await respond(client, stream, input=items, tools=[WEATHER], instructions="Be brief.")
    reasoning, message, call = echoed(first)
    assert (reasoning["content"][0]["text"], first.output_text, call["name"]) == ("Hmm.", "Let me look.", "weather")
    assert (json.loads(call["arguments"]), first.usage.output_tokens) == ({"city": "Oslo"}, len(sampled))
    del reasoning[dropped]
    items += [reasoning, message, call, {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"}]
    sampled += [*worker.say(THOUGHT, "It rains."), worker.eos]
    second = await respond(client, stream, input=items, tools=[WEATHER], instructions="Be brief.")
    [row] = await router.rows()
    assert (second.output_text, second.status, trained(row)) == ("It rains.", "completed", sampled)
    assert all(text in worker.text(row["tokens"]) for text in ("Be brief.", "Look up the weather", "Rain"))


@pytest.mark.recent_transformers
async def test_a_reply_has_the_shape_that_the_sdk_declares(router, worker):
    worker.say(THOUGHT, "Text.\n", CALL)
    reply = (await router.post("/v1/responses", {"input": "Hi", "tools": [WEATHER | {"strict": False}]})).ok
    assert [item.type for item in Response.model_validate(reply).output] == ["reasoning", "message", "function_call"]


@streams
@pytest.mark.recent_transformers
async def test_custom_and_namespaced_tools_and_a_providers_own(rig, worker, caplog, stream):
    router = await rig.router(worker, history="append")
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: B"}}
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}, {"type": "web_search"}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [patch]},
        {"type": "message", "role": "developer", "content": "Rules."},
        {"role": "user", "content": "Go."},
    ]
    worker.say(
        CALL.replace("weather", "sky__weather"),
        '\n<tool_call>{"name":"patch","arguments":{"input":"+a\\nb"}}</tool_call>',
    )
    client = sdk(rig, router)
    function, custom = echoed(await respond(client, stream, input=items, tools=tools))
    assert (function["namespace"], function["name"]) == ("sky", "weather")
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", "+a\nb")
    items += [function, custom, {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Patched"}]
    parts = [{"type": "input_text", "text": "Rain"}]
    items.append({"type": "function_call_output", "call_id": function["call_id"], "output": parts})
    await respond(client, stream, input=items, tools=tools)
    [row] = await router.rows()
    text = worker.text(row["tokens"])
    assert ("a: B" in text, "web_search" in text, text.index("Rain") < text.index("Patched")) == (True, False, True)
    assert (caplog.text.count("web_search"), (await router.stats())["fields_ignored"]) == (1, 2)


async def test_a_previous_response_is_continued_only_in_its_session(rig, worker):
    router = await rig.router(worker, history="append")
    client = sdk(rig, router, "s")
    first = await respond(client, True, input="One")
    second = await respond(client, False, input="Two", previous_response_id=first.id)
    unstored = await respond(client, False, input="Three", previous_response_id=second.id, store=False)
    assert [len(row["turns"]) for row in await router.rows()] == [3]
    for asker, known in ((sdk(rig, router, "other"), second.id), (client, unstored.id)):
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            await respond(asker, False, input="More", previous_response_id=known)
    await router.request("DELETE", "/sessions/s")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        await respond(client, False, input="More", previous_response_id=first.id)


@pytest.mark.parametrize("session", [None, "s"])
async def test_a_previous_response_works_while_its_rollout_is_stored(rig, worker, tmp_path, session):
    settings = {"history": "append", "data_dir": str(tmp_path), "max_cache_mb": 1e-4}
    body = {"session_id": session, "input": "Go on"}
    for shards in (1, 2, 1):
        routers = await rig.shards(worker, shards, **settings)
        body["previous_response_id"] = (await routers[-1].post("/v1/responses", body)).ok["id"]
        rows = await routers[0].rows()
        for router in routers:
            await router.stop()
    assert [len(row["turns"]) for row in rows] == [3]


async def test_a_conversation_that_is_sent_whole_each_time_is_stored_once(router):
    items, empty = [], (await router.stats())["disk_bytes"]
    for number in range(30):
        items.append({"role": "user", "content": f"{number} {' word' * 400}"})
        items += (await router.post("/sessions/s/v1/responses", {"input": items})).ok["output"]
    assert (await router.stats())["disk_bytes"] - empty < 10 * 30 * 2000


@streams
async def test_a_reply_that_runs_out_is_incomplete(rig, router, worker, stream):
    worker.say("One two three")
    reply = await respond(sdk(rig, router), stream, input="Count", max_output_tokens=2)
    assert (reply.output_text, reply.status, reply.incomplete_details.reason) == (
        "One two",
        "incomplete",
        "max_output_tokens",
    )


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"input": [{"role": "narrator", "content": "Once"}]}, "narrator"),
        ({"input": [{"type": "reasoning", "encrypted_content": "slime-router:a"}]}, "encrypted_content"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"text": {"format": {"type": "xml"}}}, "text.format"),
    ],
)
async def test_bad_input_is_named(router, fields, word):
    answer = await router.post("/v1/responses", {"input": "Hi"} | fields)
    assert (answer.status, word in answer.message) == (400, True)


@streams
@pytest.mark.recent_transformers
async def test_openai_agents_on_its_defaults_gives_one_row(rig, worker, stream):
    @agents.function_tool
    def weather(city: str) -> str:
        """Look up the weather."""
        return f"Rain in {city}"

    router = await rig.router(worker, history="append")
    sampled = [*worker.say(THOUGHT, CALL), worker.eos, *worker.say(THOUGHT, "It rains."), worker.eos]
    config = agents.RunConfig(
        model_provider=agents.OpenAIProvider(openai_client=sdk(rig, router, "s")), tracing_disabled=True
    )
    agent = agents.Agent(name="forecaster", tools=[weather])
    if stream:
        result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(agent, "Weather?", run_config=config)
    [row] = await router.rows()
    assert (result.final_output, trained(row), "Rain in Oslo" in worker.text(row["tokens"])) == (
        "It rains.",
        sampled,
        True,
    )
