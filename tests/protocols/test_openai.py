"""The OpenAI routes, through the real SDK."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from starlette.responses import JSONResponse

from tests.harness import models
from tests.harness.agents import CALL, TOOLS, call_text, sdk
from tests.harness.oracle import trained
from tests.harness.worker import ABORT, HOLD

HI = [{"role": "user", "content": "Hi"}]
streams = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
async def worker(rig):
    return await rig.worker(models.family("qwen3"), delay=0.001)


@pytest.fixture
def client(rig, router):
    return sdk(rig, router)


async def complete(client, stream, **options):
    """The same completion, whether it came whole or the SDK put it together."""
    options = {"model": "m", "messages": HI} | options
    if not stream:
        return await client.chat.completions.create(**options)
    state = ChatCompletionStreamState()
    async for chunk in await client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **options
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@streams
@pytest.mark.recent_transformers
async def test_reasoning_content_calls_logprobs_and_usage_survive_an_abort(client, router, worker, stream):
    worker.say("<think>\nHm", ABORT)
    worker.say("m.\n</think>\n\nLooking 🦩.\n", CALL, "\n", call_text({"city": "Rome"}))
    completion = await complete(client, stream, tools=TOOLS, logprobs=True, top_logprobs=1)
    [choice], [row] = completion.choices, await router.rows()
    assert (choice.message.reasoning_content, choice.message.content) == ("Hmm.", "Looking 🦩.")
    assert [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls] == ["Oslo", "Rome"]
    assert choice.finish_reason == "tool_calls"
    assert [entry.top_logprobs[0].logprob for entry in choice.logprobs.content] == [p for p in row["rollout_logp"] if p]
    assert (completion.usage.completion_tokens, completion.usage.total_tokens) == (
        len(trained(row)),
        len(row["tokens"]),
    )


async def test_a_stream_is_live(client, worker):
    worker.say("Hello there", HOLD, " again")
    text = ""
    async for chunk in await client.chat.completions.create(model="m", messages=HI, stream=True):
        text += chunk.choices[0].delta.content or ""
        worker.released |= text.startswith("Hello")
    assert text == "Hello there again"


@streams
@pytest.mark.parametrize(
    "text",
    [
        "So <tool_call>\n{not json}\n</tool_call>",
        '<tool_call>\n{"name": "weather", "argu',
        "<tool_call>[1]</tool_call>",
    ],
)
@pytest.mark.recent_transformers
async def test_a_malformed_call_is_content_and_is_recorded(client, router, worker, stream, text):
    sampled = worker.say(text)
    [choice] = (await complete(client, stream, tools=TOOLS)).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
    assert trained((await router.rows())[0])[:-1] == sampled


@streams
async def test_several_choices(client, router, worker, stream):
    for word in ("one", "two", "three"):
        worker.say(word)
    choices = (await complete(client, stream, n=3)).choices
    assert sorted(choice.message.content for choice in choices) == ["one", "three", "two"]
    assert len(await router.rows()) == 3


@streams
@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({"stop": " c"}, "a b", "stop"),
        ({"max_tokens": 1}, "a", "length"),
        ({"max_completion_tokens": 2}, "a b", "length"),
    ],
)
async def test_stops_and_budgets(client, worker, stream, options, content, reason):
    worker.say("a b c d")
    [choice] = (await complete(client, stream, **options)).choices
    assert (choice.message.content, choice.finish_reason) == (content, reason)


@pytest.mark.recent_transformers
async def test_sampling_fields_reach_the_worker(client, worker):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array"}}}
    extra = {"top_k": 5, "min_tokens": 1, "chat_template_kwargs": {"enable_thinking": False}}
    await complete(client, False, temperature=0.5, seed=7, response_format=schema, extra_body=extra)
    expected = {
        "temperature": 0.5,
        "sampling_seed": 7,
        "top_k": 5,
        "min_new_tokens": 1,
        "json_schema": '{"type":"array"}',
    }
    assert worker.last["sampling_params"] == expected | {"max_new_tokens": None, "skip_special_tokens": False}
    assert worker.text(worker.last["input_ids"]).endswith("</think>\n\n")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
async def test_a_forced_call_uses_a_grammar(client, worker, choice):
    worker.say('[{"name": "weather", "arguments": {"city": "Oslo"}}]')
    [call] = (await complete(client, False, tools=TOOLS, tool_choice=choice)).choices[0].message.tool_calls
    assert (call.function.name, "weather" in worker.last["sampling_params"]["json_schema"]) == ("weather", True)


async def test_tool_choice_none_keeps_the_tools_in_the_prompt_and_gives_no_call(client, worker):
    worker.say(CALL)
    message = (await complete(client, False, tools=TOOLS, tool_choice="none")).choices[0].message
    assert ("weather" in worker.text(worker.last["input_ids"]), message.tool_calls, message.content) == (
        True,
        None,
        CALL,
    )


@pytest.mark.parametrize(
    "extra",
    [
        {"audio": {"voice": "x"}},
        {"response_format": {"type": "yaml"}},
        {"tool_choice": "required"},
        {"tools": [{"type": "function"}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
        {"messages": []},
    ],
)
async def test_what_cannot_be_honoured_is_named(client, extra):
    with pytest.raises(openai.BadRequestError) as raised:
        await complete(client, False, extra_body=extra)
    assert [raised.value.param] == list(extra)


@streams
async def test_a_workers_error_comes_in_openais_shape(client, stream):
    with pytest.raises(openai.BadRequestError, match="top_p"):
        await complete(client, stream, top_p=7)


async def test_a_chat_with_its_own_ids_passes_through(router, worker):
    reply, body = {"choices": [{"meta_info": {"kept": 1}}]}, {"messages": HI, "input_ids": [5, 6]}
    worker.routes["/v1/chat/completions"] = JSONResponse(reply)
    assert (await router.post("/v1/chat/completions", body)).ok == reply
    assert worker.received("/v1/chat/completions") == [body]


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_completions_continue_by_text(client, router, worker):
    sampled = worker.say(" di", "agrams")
    [choice] = (await client.completions.create(model="m", prompt="Draw", logprobs=1)).choices
    assert (choice.text, choice.logprobs.tokens[:2]) == (" diagrams", [" di", "agrams"])
    chunks = await client.completions.create(model="m", prompt="Draw diagrams!", stream=True)
    assert "".join([chunk.choices[0].text async for chunk in chunks]) == " ok"
    assert [trained(row)[:2] for row in await router.rows()] == [sampled]
    assert len((await client.completions.create(model="m", prompt=[[5], [6]], n=2)).choices) == 4


async def test_models(client, worker):
    assert [model.id async for model in client.models.list()] == [worker.model.name]


ADAPTER_CALLS = [
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Q"}]}),
    ("/v1/completions", {"prompt": "Q"}),
    ("/v1/messages", {"messages": [{"role": "user", "content": "Q"}]}),
]


@pytest.mark.parametrize(("path", "body"), ADAPTER_CALLS)
async def test_a_model_name_can_name_an_adapter(rig, path, body):
    worker = await rig.worker()
    worker.routes["/model_info"] = JSONResponse({"served_model_name": "s3://models/base", "weight_version": "default"})
    router = await rig.router(worker)
    names = {"base:tuned": "tuned", "s3://models/base:tuned": "tuned", "s3://models/base": None, "any": None}
    for name, adapter in names.items():
        (await router.post(path, body | {"model": name})).ok
        assert worker.last.get("lora_path") == adapter
    assert [row["turns"][0].get("adapter") for row in await router.rows()] == list(names.values())
