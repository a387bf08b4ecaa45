"""Chat history: our own replies go back in as they were sampled."""

import json

import openai
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from radix.turn import unpack_ids
from tests.harness import models
from tests.harness.agents import CALL, TOOLS, call_text, said, sdk
from tests.harness.oracle import trained

FAMILIES = ["qwen2_5", "qwen3", "glm4moe", "deepseekv3", "llama3_1", "smollm2"]
THINKS = {"qwen3": "<think>\n{}\n</think>\n\n", "glm4moe": "\n<think>{}</think>\n", "deepseekv3": "{}\n</think>"}
sessions = pytest.mark.parametrize("session", [None, "s"])


def canonical(family, step, calls, after_tool):
    """A reply exactly as the family's template would write it."""
    thinking = THINKS.get(family, "").format(f"Thought {step}.")
    if family == "deepseekv3" and after_tool:
        thinking = "<think>\n" + thinking  # After a user's message, the template opens it.
    if not calls:
        return f"{thinking}Answer {step}."
    city = f"City {step}"
    if family == "glm4moe":
        call = (
            f"<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{city}</arg_value>\n</tool_call><|observation|>"
        )
    elif family == "deepseekv3":
        call = f'function<｜tool▁sep｜>weather\n```json\n{{"city": "{city}"}}\n```'
        call = f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    elif family == "llama3_1":
        call = json.dumps({"name": "weather", "parameters": {"city": city}})
    else:
        call = call_text({"city": city})
    return thinking + call


def full_render(model, messages, tools):
    """What a server without memory would send, by transformers' own renderer."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message["content"] = message.get("content") or ""
        for call in message.get("tool_calls", ()) if "｜" not in model.chat_template else ():  # DeepSeek wants text.
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    [text], _ = render_jinja_template(
        [messages], tools=tools, chat_template=model.chat_template, add_generation_prompt=True, **model.special_tokens
    )
    return list(unpack_ids(model.encoder.encode_prompt(text)))


@pytest.mark.parametrize("history", ["append", "template"])
@pytest.mark.parametrize("family", FAMILIES)
@sessions
@pytest.mark.slow
async def test_five_turns_with_a_real_template(rig, family, history, session):
    worker = await rig.worker(models.family(family))
    router = await rig.router(worker, history=history)
    client, tools = sdk(rig, router, session), None if family == "smollm2" else TOOLS
    messages, sampled = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Question 0?"}], []
    for step, calls in enumerate([bool(tools), bool(tools), False, bool(tools), False]):
        worker.say(canonical(family, step, calls, messages[-1]["role"] == "tool"))
        reply = await client.chat.completions.create(model="m", messages=messages, tools=tools or openai.omit)
        if history == "template":
            shown = messages
            if family == "deepseekv3":  # Its template has no place for tools, so the router writes them in.
                system = worker.text(worker.last["input_ids"][1:]).partition("<｜User｜>")[0]
                assert system.startswith("Be brief.\n\nTools:") and "Look up the weather" in system
                shown = [{"role": "system", "content": system}, *messages[1:]]
            expected = full_render(worker.model, shown, tools)
            assert worker.text(worker.last["input_ids"]) == worker.text(expected)
            assert worker.last["input_ids"] == expected
        sampled.append(reply.usage.completion_tokens)
        messages.append(message := said(reply))
        assert message.get("reasoning_content") == (f"Thought {step}." if family in THINKS else None)
        if calls:
            [call] = message["tool_calls"]
            assert json.loads(call["function"]["arguments"]) == {"city": f"City {step}"}
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": f"Result {step}"})
        else:
            assert message["content"] == f"Answer {step}."
            messages.append({"role": "user", "content": f"Question {step}?"})
    rows, stats = await router.rows(), await router.stats()
    assert {row["status"] for row in rows} == {"completed"}
    assert sum(sum(row["loss_mask"]) for row in rows) == sum(sampled)
    assert all(text in worker.text(rows[-1]["tokens"]) for text in ["Question 0?", "Question 2?"])
    if history == "append" or family not in THINKS:
        assert [len(row["turns"]) for row in rows] == [5]
    else:
        assert stats["forks"]["reasoning_dropped"] == len(rows) - 1 > 0
    assert (stats["rollouts"], stats["trajectories_per_rollout"]) == (1, len(rows))
    if bos := worker.model.encoder.vocabulary.bos:
        assert [row["tokens"].count(bos) for row in rows] == [1] * len(rows)


@pytest.fixture
async def qwen(rig):
    return await rig.worker(models.family("qwen2_5"))


@pytest.mark.parametrize(
    ("arguments", "reused"),
    [
        ('{"days":2,"city":"Oslo"}', True),
        ('{ "city" : "Oslo", "days": 2.0 }', True),
        ('{"city":"Oslo","days":3}', False),
    ],
)
@sessions
@pytest.mark.recent_transformers
async def test_respelled_arguments_reuse_the_sampled_ids_and_a_changed_value_forks(
    rig, qwen, session, arguments, reused
):
    router = await rig.router(qwen)
    client, messages = sdk(rig, router, session), [{"role": "user", "content": "Weather?"}]
    sampled = qwen.say(
        'Let me see. \n<tool_call>{"arguments":{"city":  "Os', 'lo", "days":2},"name":"weather"}</tool_call>'
    )
    await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    first = qwen.last["input_ids"]
    call = {"id": "other", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages.append({"role": "assistant", "content": [{"type": "text", "text": "Let me see.\n"}], "tool_calls": [call]})
    messages.append({"role": "tool", "tool_call_id": "other", "content": "Rain"})
    await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    assert (qwen.last["input_ids"][: len(first + sampled)] == first + sampled) == reused
    assert [row["status"] for row in await router.rows()] == ["completed"] * (1 if reused else 2)
    if not reused:
        assert '"days": 3' in qwen.text(qwen.last["input_ids"])
        assert (await router.stats())["forks"]["message_changed"] == (1 if session else 0)


@pytest.mark.parametrize(("history", "trajectories"), [("template", 2), ("append", 1)])
@pytest.mark.recent_transformers
async def test_an_agent_that_drops_reasoning(rig, history, trajectories):
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker, history=history)
    client, messages = sdk(rig, router), [{"role": "user", "content": "Weather?"}]
    worker.say("<think>\nHmm.\n</think>\n\n", CALL)
    message = said(await client.chat.completions.create(model="m", messages=messages, tools=TOOLS))
    del message["reasoning_content"]
    messages += [message, {"role": "tool", "tool_call_id": "x", "content": "Rain"}]
    await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    seen = worker.text(worker.last["input_ids"])
    assert ("Hmm." in seen, "Weather?" in seen, "Rain" in seen) == (history == "append", True, True)
    assert [row["status"] for row in await router.rows()] == ["completed"] * trajectories
    assert (await router.stats())["forks"]["reasoning_dropped"] == trajectories - 1


async def test_a_sub_agent_in_the_same_session(rig, router, worker):
    client = sdk(rig, router, "s")
    talks = {name: [{"role": "system", "content": f"You are the {name}."}] for name in ("parent", "helper")}
    for step in range(3):
        for name, messages in talks.items():
            messages.append({"role": "user", "content": f"Step {step}"})
            worker.say(name)
            messages.append(said(await client.chat.completions.create(model="m", messages=messages)))
    rows = await router.rows()
    assert [worker.text(trained(row)) for row in rows] == [f"{name}<|im_end|>" * 3 for name in talks]
    assert len({row["rollout_id"] for row in rows}) == 1


async def test_a_changing_billing_line_is_still_one_trajectory(router, worker):
    messages = []
    for step in range(3):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={step};"},
            {"type": "text", "text": "Code."},
        ]
        messages.append({"role": "user", "content": f"Step {step}"})
        reply = (await router.post("/v1/messages", {"system": system, "messages": messages, "max_tokens": 9})).ok
        messages.append({"role": "assistant", "content": reply["content"]})
    [row] = await router.rows()
    assert worker.text(row["tokens"]).startswith("<|im_start|>system\nCode.<|im_end|>")


@pytest.mark.recent_transformers
async def test_history_is_recognised_after_a_restart(rig, qwen, tmp_path):
    router, messages = await rig.router(qwen, data_dir=str(tmp_path)), [{"role": "user", "content": "Weather?"}]
    qwen.say(CALL.replace(": ", ":"))
    messages.append(
        said(await sdk(rig, router, "s").chat.completions.create(model="m", messages=messages, tools=TOOLS))
    )
    await router.stop()
    router = await rig.router(qwen, data_dir=str(tmp_path))
    messages.append({"role": "tool", "tool_call_id": "x", "content": "Rain"})
    await sdk(rig, router, "s").chat.completions.create(model="m", messages=messages, tools=TOOLS)
    assert [len(row["turns"]) for row in await router.rows()] == [2]


@pytest.mark.recent_transformers
async def test_a_template_without_tools_gets_them_as_text(rig, router, worker):
    client, messages = sdk(rig, router), [{"role": "user", "content": "Weather?"}]
    worker.say(CALL)
    messages.append(said(await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)))
    messages.append({"role": "tool", "tool_call_id": "x", "content": "Rain"})
    await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    [row] = await router.rows()
    assert all(part in worker.text(row["tokens"]) for part in ("Look up the weather", "<tool_response>\nRain"))


async def test_another_template_and_its_arguments(rig, worker, tmp_path):
    (file := tmp_path / "own.jinja").write_text("{{ greeting }}{% for m in messages %}[{{ m.content }}]{% endfor %}")
    router = await rig.router(worker, chat_template=str(file))
    body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": {"greeting": "Yo"}}
    (await router.post("/v1/chat/completions", body)).ok
    assert worker.text(worker.last["input_ids"]) == "Yo[Hi]"
