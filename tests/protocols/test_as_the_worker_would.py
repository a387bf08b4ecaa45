"""Where a worker's own chat route would follow its flags or its model's files, so does the router."""

import json
import shutil
from pathlib import Path

import pytest
from starlette.responses import JSONResponse

from radix.turn import unpack_ids
from slime_router.models.model import load_model
from tests.harness import models
from tests.harness.agents import TOOLS

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}


async def test_the_workers_chat_template_is_used_or_else_asked_for(rig, tmp_path):
    (file := tmp_path / "own.jinja").write_text("Own: {{ messages[0].content }}")
    worker = await rig.worker(info={"chat_template": str(file)})
    (await (await rig.router(worker)).post(CHAT, HI)).ok
    assert worker.text(worker.last["input_ids"]).startswith("Own: Hi")
    refused = await (await rig.router(await rig.worker(info={"chat_template": "chatml"}))).post(CHAT, HI)
    assert (refused.status, "'chatml'" in refused.message, "--chat-template" in refused.message) == (400, True, True)


@pytest.mark.recent_transformers
async def test_a_named_template_for_tools(rig):
    named = [{"name": "default", "template": "Plain {{ messages[0].content }}"}]
    worker = await rig.worker(
        models.with_template([*named, {"name": "tool_use", "template": models.template("qwen3")}])
    )
    router = await rig.router(worker)
    for tools, start in ((None, "Plain Hi"), (TOOLS, "<|im_start|>system\n# Tools")):
        (await router.post(CHAT, HI | {"tools": tools})).ok
        assert worker.text(worker.last["input_ids"]).startswith(start)


async def test_preferred_sampling_parameters_are_recorded(rig):
    worker = await rig.worker(info={"preferred_sampling_params": {"temperature": 0.5, "max_new_tokens": 7, "top_k": 3}})
    router = await rig.router(worker)
    (await router.post(CHAT, HI | {"top_k": 5})).ok
    [row] = await router.rows()
    assert row["turns"][0]["sampling_params"] == {"temperature": 0.5, "max_new_tokens": 7, "top_k": 5}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("sampled", "reasoning"), [('Hmm.\n</think>\n{"a": 1}', "Hmm."), ('{"a": 1}', None)])
@pytest.mark.recent_transformers
async def test_json_after_a_template_that_opens_the_reasoning(rig, stream, sampled, reasoning):
    worker = await rig.worker(models.with_template(models.template("qwen3_thinking_2507")))
    worker.say(sampled)
    body = HI | {"response_format": {"type": "json_object"}, "stream": stream}
    answer = await (await rig.router(worker)).post(CHAT, body)
    message = answer.events[-1]["choices"][0]["delta"] if stream else answer.ok["choices"][0]["message"]
    assert (message["content"], message.get("reasoning_content")) == ('{"a": 1}', reasoning)
    assert worker.last["require_reasoning"] is True


async def test_an_unknown_format_is_parsed_by_the_worker(rig):
    model = models.with_template(models.template("inkling"))
    answer = await (await rig.router(await rig.worker(model))).post(CHAT, HI | {"tools": TOOLS})
    assert (answer.status, "--tool-call-parser" in answer.message) == (400, True)

    worker = await rig.worker(model, info={"tool_call_parser": "inkling"})
    router, calls = await rig.router(worker), [{"name": "weather", "parameters": '{"days": 2}'}]
    worker.routes["/parse_function_call"] = JSONResponse({"normal_text": "Wait.", "calls": calls})
    message = (await router.post(CHAT, HI | {"tools": TOOLS})).ok["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == ("Wait.", '{"days": 2}')
    worker.routes["/parse_function_call"] = JSONResponse({}, 500)
    assert (await router.post(CHAT, HI | {"tools": TOOLS})).ok["choices"][0]["message"]["content"] == " ok"
    assert [row["turns"][0]["flags"] for row in await router.rows()] == [[], ["malformed_call"]]


TOKENIZER = """
import tiktoken
from tiktoken.load import load_tiktoken_bpe
from transformers import PreTrainedTokenizer


class Own(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, **options):
        ranks = load_tiktoken_bpe(vocab_file)
        specials = {"[EOS]": len(ranks) + 1}
        self.model = tiktoken.Encoding("own", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=specials)
        super().__init__(**options)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return dict(self.model._special_tokens)
"""


@pytest.mark.slow
def test_a_tokenizer_that_is_python_code_around_tiktoken(tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    shutil.copy(models.packaged("dashscope", "resources/qwen.tiktoken"), tmp_path / "tiktoken.model")
    pattern = r"[\p{Han}]+|[\p{L}&&[^\p{Han}]]+|\p{N}{1,3}|\s+|[^\s\p{L}\p{N}]+"
    Path(tmp_path / "own.py").write_text(f"PATTERN = {pattern!r}\n{TOKENIZER}")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    model = load_model(str(tmp_path), trust_remote_code=True)
    ids = unpack_ids(model.encoder.encode_prompt("Hello你好[EOS]"))
    assert (ids, model.stop_ids) == ((9707, 108386, 151644), {151644})
