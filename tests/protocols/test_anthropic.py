"""The Anthropic routes, through the real SDK."""

import anthropic
import pytest

from tests.harness import models
from tests.harness.agents import CALL, SCHEMA
from tests.harness.worker import ABORT

pytestmark = pytest.mark.sockets

TOOLS = [{"name": "weather", "description": "Look up the weather", "input_schema": SCHEMA}]
HI = [{"role": "user", "content": "Hi"}]
streams = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
async def worker(rig):
    return await rig.worker(models.family("qwen3"), delay=0.001)


@pytest.fixture
async def client(router):
    async with anthropic.AsyncAnthropic(base_url=f"{router.url}/sessions/s", api_key="none", max_retries=0) as client:
        yield client


async def create(client, stream, **options):
    options = {"model": "m", "max_tokens": 99, "messages": HI} | options
    if not stream:
        return await client.messages.create(**options)
    async with client.messages.stream(**options) as events:
        return await events.get_final_message()


@streams
@pytest.mark.recent_transformers
async def test_a_tool_loop_with_thinking_is_one_trajectory(client, router, worker, stream):
    options = {
        "tools": TOOLS,
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    }
    worker.say("<think>\nHmm.\n</think>\n\nLook", ABORT)
    worker.say("ing.\n", CALL.replace(": ", ":"))
    first = await create(client, stream, **options)
    thinking, text, use = first.content
    assert (thinking.thinking, text.text, use.name, use.input) == ("Hmm.", "Looking.", "weather", {"city": "Oslo"})
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "Rain"}]}
    messages = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    worker.say("It rains.")
    second = await create(client, stream, messages=messages, **options)
    [row] = await router.rows()
    assert (second.content[0].text, second.stop_reason, row["session_id"]) == ("It rains.", "end_turn", "s")
    assert second.usage.input_tokens + second.usage.output_tokens == len(row["tokens"])
    assert sum(row["loss_mask"]) == first.usage.output_tokens + second.usage.output_tokens


@streams
async def test_stop_reasons(client, worker, stream):
    worker.improvise = lambda generation: ["a b c"]
    stopped = await create(client, stream, stop_sequences=[" c"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a b", "stop_sequence", " c")
    assert (await create(client, stream, max_tokens=1)).stop_reason == "max_tokens"


async def test_a_last_assistant_message_is_continued(client, worker):
    await create(client, False, messages=[*HI, {"role": "assistant", "content": "Well,"}])
    assert worker.text(worker.last["input_ids"]).endswith("assistant\nWell,")


@pytest.mark.recent_transformers
async def test_counting_tokens_generates_nothing(client, worker):
    counted = await client.messages.count_tokens(model="m", messages=HI, tools=TOOLS)
    assert not worker.received()
    assert counted.input_tokens == (await create(client, False, tools=TOOLS)).usage.input_tokens


async def test_errors_come_in_anthropics_shape(client):
    with pytest.raises(anthropic.BadRequestError, match="messages") as raised:
        await create(client, False, messages=[])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
