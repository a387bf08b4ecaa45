"""Images in chat, on all three protocols."""

import pytest
from starlette.responses import JSONResponse

from tests.harness import models
from tests.harness.agents import CALL, TOOLS
from tests.harness.worker import IMAGE_LENGTH, IMAGE_TOKEN

CAT, DOG = (f"data:image/png;base64,{data}" for data in ("Q0FU", "RE9H"))


def seeing(name):
    source = models.template(name).replace("<image>", IMAGE_TOKEN).replace("<|image_pad|>", IMAGE_TOKEN)
    return models.with_template(source, ("<end_of_utterance>", "<|im_end|>"), vision_config={"depth": 1})


async def chat(router):
    def image(url):
        return {"type": "image_url", "image_url": {"url": url}}

    messages = [{"role": "user", "content": [image(CAT), {"type": "text", "text": "What is it?"}]}]
    body = {"messages": messages, "tools": TOOLS}
    message = (await router.post("/v1/chat/completions", body)).ok["choices"][0]["message"]
    messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": [image(DOG)]}]
    (await router.post("/v1/chat/completions", body)).ok


async def responses(router):
    def image(url):
        return {"type": "input_image", "image_url": url}

    items = [{"role": "user", "content": [image(CAT), {"type": "input_text", "text": "What is it?"}]}]
    body = {"input": items, "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    items += (await router.post("/v1/responses", body)).ok["output"]
    items.append({"type": "function_call_output", "call_id": items[-1]["call_id"], "output": [image(DOG)]})
    (await router.post("/v1/responses", body)).ok


async def messages(router):
    def image(url):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url[-4:]}}

    turns = [{"role": "user", "content": [image(CAT), {"type": "text", "text": "What is it?"}]}]
    body = {"messages": turns, "tools": [{"name": "weather"}]}
    content = (await router.post("/v1/messages", body)).ok["content"]
    result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": [image(DOG)]}
    turns += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    (await router.post("/v1/messages", body)).ok


each_protocol = pytest.mark.parametrize("episode", [chat, responses, messages])


@each_protocol
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
@pytest.mark.recent_transformers
async def test_images_in_a_message_and_in_a_result_give_one_row(rig, episode, name):
    worker = await rig.worker(seeing(name))
    router = await rig.router(worker)
    sampled = worker.say(CALL, "<|im_end|>" if name == "qwen3_vl" else "<end_of_utterance>")
    await episode(router)
    [row] = await router.rows()
    assert worker.last["image_data"] == [CAT, DOG]
    assert row["tokens"].count(worker.ids(IMAGE_TOKEN)[0]) == 2 * IMAGE_LENGTH
    assert (sum(row["loss_mask"]), "What is it?" in worker.text(row["tokens"])) == (len(sampled) + 4, True)
    assert [len(turn["images"]) for turn in row["turns"]] == [1, 2]


@each_protocol
@pytest.mark.recent_transformers
async def test_a_model_that_reads_only_text_gets_a_note(rig, episode):
    worker = await rig.worker(models.family("qwen2_5"))
    router = await rig.router(worker)
    worker.say(CALL)
    await episode(router)
    [row] = await router.rows(flag="image_left_out")
    assert (worker.text(row["tokens"]).count("An image was left out"), "image_data" in worker.last) == (2, False)
    assert await router.rows(without_flag="image_left_out") == []


@pytest.mark.recent_transformers
async def test_a_processor_that_takes_only_text_gets_it(rig):
    worker = await rig.worker(seeing("smolvlm"))
    router = await rig.router(worker)
    worker.say(CALL)
    worker.faults += [worker.app, JSONResponse({}, 500)]
    await chat(router)
    assert ["text" in body for body in worker.received()] == [True, False, True]
    assert [len(row["turns"]) for row in await router.rows()] == [2]


async def test_the_budget_allows_for_what_an_image_expands_to(rig):
    worker = await rig.worker(seeing("smolvlm"))
    worker.context_length = 200
    router = await rig.router(worker)
    for count, status in ((1, 200), (4, 400)):
        content = [{"type": "image_url", "image_url": CAT}] * count
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 9999}
        answer = await router.post("/v1/chat/completions", body)
        assert answer.status == status
    assert answer.json["error"]["code"] == "context_length_exceeded"


async def test_a_path_is_not_an_image(router):
    content = [{"type": "image_url", "image_url": {"url": "cat.png"}}]
    answer = await router.post("/v1/chat/completions", {"messages": [{"role": "user", "content": content}]})
    assert (answer.status, "data:" in answer.message) == (400, True)
