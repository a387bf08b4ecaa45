"""Reading a templated prompt back into its messages."""

import pytest

from slime_router import RouterError
from slime_router.core.request import IMAGE, ChatPrompt
from slime_router.models.template import ChatTemplate
from slime_router.models.templated import read_back
from tests.harness import models
from tests.harness.agents import TOOLS


def said(*contents):
    """Each begins with its role."""
    return [{"role": content.split()[0], "content": content} for content in contents]


def template(name):
    return ChatTemplate(models.template(name), {"bos_token": "<s>", "eos_token": "</s>"})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gptoss", "gemma3"])
@pytest.mark.parametrize("tools", [[], TOOLS])
@pytest.mark.parametrize(
    "messages", [said("user one"), said("system one", "user two"), said("user one", "assistant two", "user three")]
)
def test_it_is_templated_once(name, tools, messages):
    chat_template, later = template(name), said("assistant later", "user last")
    text = chat_template.render(messages, tools, {})
    read = read_back(ChatPrompt([{"role": "user", "content": text}, *later], tools), chat_template).messages
    assert (chat_template.render(read[:-2], tools, {}), read[-2:]) == (text, later)
    assert read[-3]["content"].endswith(messages[-1]["content"])


def test_plain_text_stays_and_a_wrapped_prompt_is_refused():
    chat_template, chat = template("qwen3"), ChatPrompt(said("user one"))
    assert read_back(chat, chat_template) is chat
    with pytest.raises(RouterError, match="--apply-chat-template"):
        read_back(ChatPrompt(said("user " + chat_template.render(chat.messages, [], {}))), chat_template)


def test_images_go_back_to_their_places():
    chat_template, messages = template("qwen3_vl"), [{"role": "user", "content": f"A{IMAGE}B", "images": ["url"]}]
    sent = {"role": "user", "content": IMAGE + chat_template.render(messages, [], {}), "images": ["url"]}
    assert read_back(ChatPrompt([sent]), chat_template).messages == messages
