"""Chats as messages, in rows and for fine-tuning."""

import asyncio
import json

import pytest

from slime_router.cli import app
from slime_router.core.errors import RouterError
from tests.harness import images, models
from tests.harness.agents import TOOLS

CALL = '<think>\nLook.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": %s}\n</tool_call>'


async def chat(router, worker, session, arguments='{"city": "Oslo"}', tools=TOOLS):
    """Returns the messages as the agent has them at the end."""
    messages = [{"role": "system", "content": " Be brief. "}, {"role": "user", "content": "Rain?"}]
    for reply in (CALL % arguments, "Yes."):
        worker.say(reply)
        body = {"messages": messages, "tools": tools, "session_id": session}
        messages.append(said := (await router.post("/v1/chat/completions", body)).ok["choices"][0]["message"])
        messages += [
            {"role": "tool", "tool_call_id": call["id"], "content": "Wet"} for call in said.get("tool_calls") or []
        ]
    return messages


@pytest.fixture
async def worker(rig):
    return await rig.worker(models.family("qwen3"))


@pytest.mark.parametrize("session", ["s", None])
@pytest.mark.recent_transformers
async def test_a_row_has_the_messages_that_were_sent_and_sampled(router, worker, session):
    sent = await chat(router, worker, session, '{"city": "Oslo", "id": 1000000000000000000000000}')
    await router.generate("Not a chat")
    row, plain = await router.rows(messages=True)
    call = {"id": sent[3]["tool_call_id"], "type": "function"}
    call["function"] = {"name": "weather", "arguments": {"city": "Oslo", "id": 10**24}}
    assert row["messages"] == [
        *sent[:2],
        {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [call]},
        sent[3],
        {"role": "assistant", "content": "Yes."},
    ]
    assert (row["tools"], "messages" in plain, "messages" in (await router.rows())[0]) == (TOOLS, False, False)


@pytest.mark.recent_transformers
async def test_a_chat_that_goes_on_from_a_finished_rollout_is_whole(router, worker):
    messages = await chat(router, worker, "s")
    await router.reward(1, session_id="s")
    body = {"messages": [*messages, {"role": "user", "content": "More"}], "session_id": "s"}
    (await router.post("/v1/chat/completions", body)).ok
    assert [len(row["messages"]) for row in await router.rows(messages=True)] == [5, 7]


@pytest.mark.recent_transformers
async def test_an_image_is_a_part_of_its_message(rig):
    router = await rig.router(await rig.worker(images.model()))
    (await router.post("/v1/chat/completions", {"messages": [images.question("red")]})).ok
    [row] = await router.rows(messages=True)
    assert {part["type"] for part in row["messages"][0]["content"]} == {"image", "text"}


@pytest.mark.slow
async def test_trl_fine_tunes_on_the_export_as_it_is(router, worker, tmp_path):
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config
    from trl import SFTConfig, SFTTrainer

    other_tool = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"days": {}}}}}
    await chat(router, worker, "good")
    await chat(router, worker, "other", '{"days": 3}', [other_tool])
    await router.generate("Not a chat", "bad")
    for session, reward in {"good": 1, "other": 1, "bad": 0}.items():
        await router.reward(reward, session_id=session)
    command = ["export", "--url", router.url, "--format", "messages", "--out", str(tmp_path / "chats.jsonl")]
    with pytest.raises(RouterError, match="has no messages"):
        await asyncio.to_thread(app, command)
    await asyncio.to_thread(app, [*command, "--min-reward", "1"])

    tokenizer = AutoTokenizer.from_pretrained(worker.model.name)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    model = AutoModelForCausalLM.from_config(Qwen3Config(vocab_size=len(tokenizer), **sizes))
    dataset = load_dataset("json", data_files=str(tmp_path / "chats.jsonl"), split="train", cache_dir=str(tmp_path))
    config = SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    trainer = SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)
    assert trainer.train().training_loss > 0
    for ids, arguments in zip(trainer.train_dataset["input_ids"], ({"city": "Oslo"}, {"days": 3}), strict=True):
        assert f'"arguments": {json.dumps(arguments)}}}' in tokenizer.decode(ids)
