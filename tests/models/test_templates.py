"""Every chat template that TRL keeps, with tools: the model sees them and their results, and its calls parse back."""

import json
import re
from dataclasses import replace

import pytest

from slime_router.models import formats
from slime_router.models.parser import Expected, ReplyParser, ReplyParsers, WorkersParsers
from slime_router.models.template import EFFORTS, ChatTemplate
from slime_router.protocols.chat import effort_arguments
from tests.harness import models
from tests.harness.agents import TOOLS
from tests.harness.oracle import trained

NAMES = sorted(path.stem for path in models.packaged("trl", "chat_templates").glob("*.jinja"))
# The exceptions. Real SGLang parses their calls back in `engines/test_real_sglang.py`.
LEFT_TO_THE_WORKER = ("muse_", "inkling")
ARGUMENTS = {"city": "Oban <3", "days": 2}
QUESTION = {"role": "user", "content": "What is the weather?"}
# What a worker stops at. It is not in the reply's text.
END_TOKENS = (
    *("<end>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|observation|>", "<|tool_response>", "</assistant>"),
    *("<｜end▁of▁sentence｜>", "<turn|>", "<|eot|>", "<|content_model_end_sampling|>"),
)


def test_the_templates_were_found():
    assert len(NAMES) > 200


def call(identifier, arguments=ARGUMENTS):
    return {"id": identifier, "type": "function", "function": {"name": "weather", "arguments": arguments}}


def exchange(*identifiers):
    reply = {"role": "assistant", "content": "", "tool_calls": [call(one) for one in identifiers]}
    return [reply, *({"role": "tool", "tool_call_id": one, "content": f"Result of {one}"} for one in identifiers)]


def own_call(template):
    """A call as this template writes it, which is what its model was trained to sample. With its end token."""
    if not template.shows_calls:
        opened = template.render([QUESTION], TOOLS, {}).rstrip().endswith("<think>")
        return "</think>" * opened + formats.hermes_call(call("a")["function"]), "<end>"
    text = template.render([QUESTION, *exchange("call_1")], TOOLS, {}).rpartition(QUESTION["content"])[2]
    prompt = template.render([QUESTION], TOOLS, {}).rpartition(QUESTION["content"])[2]
    marker = template.reply_marker.removesuffix("<").removesuffix("</")
    reply = text.removeprefix(prompt) if text.startswith(prompt) else text.partition(marker)[2].lstrip()
    if prompt.rstrip().endswith("<think>") and "</think>" not in reply:
        reply = "</think>" + reply
    end = re.search("|".join(map(re.escape, END_TOKENS)), reply)
    return reply[: end.start()], end[0]


def template_of(name):
    return ChatTemplate(models.template(name), {"bos_token": "<begin>", "eos_token": "<end>"})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.recent_transformers
def test_tools_and_results_are_shown_and_calls_parse_back(name):
    template = template_of(name)
    late = [{"role": "system", "content": "A reminder"}, {"role": "user", "content": "And then?"}]
    bare = {"type": "function", "function": {"name": "undescribed"}}
    messages = [{"role": "system", "content": "Be brief."}, QUESTION, *exchange("call_1", "call_2"), *late]
    text = template.render(messages, [*TOOLS, bare], {})
    wanted = ["Look up the weather", "undescribed", "Be brief.", QUESTION["content"], "A reminder", "And then?"]
    assert [part for part in (*wanted, "Result of call_1", "Result of call_2") if part not in text] == []
    assert text.count("an <3") == 2

    parsers = ReplyParsers(models.load(models.letters()), template, "auto", WorkersParsers())
    assert parsers.parses_calls != name.startswith(LEFT_TO_THE_WORKER)
    if parsers.parses_calls:
        parser = ReplyParser(parsers, template.render([QUESTION], TOOLS, {}), Expected(TOOLS))
        parsed = parser.parse(own_call(template)[0], "stop")
        assert (parsed.calls, parsed.content, parsed.malformed) == ([call("a")["function"]], "", False)
    for effort in EFFORTS:
        assert QUESTION["content"] in template.render([QUESTION], TOOLS, effort_arguments(effort))


@pytest.mark.parametrize(
    ("name", "asked", "shown"),
    [
        ("mistral_medium_3_5", "medium", '"high"'),
        ("mistral_medium_3_5", "none", '"none"'),
        ("mistral_large_4", "minimal", '"low"'),
        ("gptoss", "max", "Reasoning: high"),
        ("glm5_3", "minimal", "Effort: Low"),
        ("glm5_3", "xhigh", "Effort: Max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(name, asked, shown):
    assert shown in template_of(name).render([QUESTION], [], effort_arguments(asked))


@pytest.mark.parametrize(
    ("call_source", "form"),
    [
        ("<tool_call>{{ c.function | tojson }}</tool_call>", "hermes"),
        ("<tool_call>{{ c.function.name }} with {{ c.function.arguments | tojson }}</tool_call>", None),
        ("<function={{ c.function.name }}>{{ c.function.arguments | tojson }}</function>", None),
        ("<arg_key></arg_key><tool_call>{{ c.function | tojson }}</tool_call>", "hermes"),
    ],
)
@pytest.mark.recent_transformers
def test_a_format_is_taken_only_if_it_reads_the_templates_own_call(call_source, form):
    source = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    template = ChatTemplate(source + call_source + "{% endfor %}<end>{% endfor %}", {})
    parsers = ReplyParsers(models.load(models.letters()), template, "auto", WorkersParsers())
    assert parsers.calls is formats.CALLS.get(form)


@pytest.mark.parametrize("history", ["append", "template"])
@pytest.mark.parametrize(
    "name",
    [
        *("gptoss", "gemma4", "gemma4_v10", "mistral_large_4", "mistral", "deepseekv3_v5", "deepseekv4_1_flash"),
        *("glm5", "nemotron_3_nano", "olmo3_instruct", "olmo3_think", "qwen3_6", "qwen3_coder", "lfm2_2_5", "gemma3"),
    ],
)
@pytest.mark.recent_transformers
async def test_an_episode_trains_every_token(rig, name, history):
    text, end = own_call(template_of(name))
    worker = await rig.worker(models.with_template(models.template(name), tuple(dict.fromkeys(["<end>", end]))))
    router, messages, sampled = await rig.router(worker, history=history), [QUESTION], []
    for step in range(3):
        sampled += worker.say(text, end)
        answer = await router.post("/sessions/s/v1/chat/completions", {"messages": messages, "tools": TOOLS})
        message = answer.ok["choices"][0]["message"]
        [made] = message["tool_calls"]
        assert json.loads(made["function"]["arguments"]) == ARGUMENTS
        messages += [message, {"role": "tool", "tool_call_id": made["id"], "content": f"Result {step}"}]
    rows = await router.rows()
    assert all(f"Result {step}" in worker.text(rows[-1]["tokens"]) for step in range(2))
    shown = [token for row in rows for token in trained(row) if token != worker.ids(end)[0]]
    assert len(shown) == len(sampled) - 3
    if history == "append":
        assert len(rows) == 1
        assert not template_of(name).shows_calls or trained(rows[0]) == sampled


def parse(form, text, source="", prompt="", finish="stop"):
    template = ChatTemplate(f"{{# {source} #}}{{{{ messages[0].content }}}}", {})
    parsers = ReplyParsers(models.load(models.letters()), template, form, WorkersParsers())
    return ReplyParser(parsers, prompt, Expected(TOOLS)).parse(text, finish)


@pytest.mark.parametrize(
    ("form", "source", "text"),
    [
        (
            "gpt_oss",
            "<|channel|>analysis",
            "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"days": 2}',
        ),
        (
            "kimi",
            "</think>",
            "<think>Hmm.</think>Wait.<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
            '<|tool_call_argument_begin|>{"days": 2}<|tool_call_end|><|tool_calls_section_end|>',
        ),
        ("mistral", "[THINK]", '[THINK]Hmm.[/THINK]Wait.[TOOL_CALLS]weather[ARGS]{"days": 2}'),
        (
            "mistral_list",
            "[THINK]",
            '[THINK]Hmm.[/THINK]Wait.[TOOL_CALLS] [{"name": "weather", "arguments": {"days": 2}}]',
        ),
        (
            "gemma4",
            "<|channel>thought",
            "<|channel>thought\nHmm.<channel|>Wait.<|tool_call>call:weather{days:2}<tool_call|>",
        ),
    ],
)
@pytest.mark.recent_transformers
def test_replies_as_models_sample_them(form, source, text):
    parsed = parse(form, text, source)
    assert (parsed.reasoning, parsed.content, parsed.calls) == ("Hmm.", "Wait.", [call("a", {"days": 2})["function"]])
    assert not parsed.malformed


MARKERS = "a </tool_call> <tool_call> [TOOL_CALLS] </function_calls> b"


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", formats.hermes_call(call("a", {"city": MARKERS})["function"])),
        ("mistral", f'[TOOL_CALLS]weather[ARGS]{{"city": "{MARKERS}"}}'),
        ("qwen_xml", f"<tool_call><function=weather><parameter=city>{MARKERS}</parameter></function></tool_call>"),
        ("glm", f"<tool_call>weather<arg_key>city</arg_key><arg_value>{MARKERS}</arg_value></tool_call>"),
    ],
)
@pytest.mark.recent_transformers
def test_a_marker_inside_an_argument_does_not_end_its_call(form, text):
    assert parse(form, text * 2).calls == [call("a", {"city": MARKERS})["function"]] * 2


@pytest.mark.parametrize("broken", ['<tool_call>{"name": </tool_call>', '<tool_call>{"name": "weather", "argu'])
@pytest.mark.recent_transformers
def test_a_malformed_call_does_not_cost_a_sound_one(broken):
    parsed = parse("hermes", "<think>Hmm.</think>" + formats.hermes_call(call("a")["function"]) + broken, "</think>")
    assert (parsed.reasoning, parsed.content, parsed.calls) == ("Hmm.", broken, [call("a")["function"]])
    assert parsed.malformed


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"name": "weather", "args": {"days": 2}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "days": 2}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather(days=2)"}</tool_call>'),
        ("llama3", '{"name": "weather", "params": {"days": 2}}'),
        ("mistral_list", '[TOOL_CALLS] [{"name": "weather", "arguments": {}, "days": 2}]'),
        ("qwen_xml", '<tool_call><function=weather>{"days": 2}<parameter=city>Oban</parameter></function></tool_call>'),
        ("qwen_xml", "<tool_call><function=weather><parameter=city>Oban<parameter=days>2</parameter></tool_call>"),
        ("qwen_xml", "<tool_call><function=weather><parameter=a>1</parameter><parameter=a>2</parameter></tool_call>"),
        ("qwen_xml", "<tool_call><function=weather days=2></function></tool_call>"),
        ("glm", "<tool_call>get weather<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"),
        ("glm", "<tool_call>weather<arg_key>city</arg_key><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>"),
        ("gpt_oss", '<|channel|>commentary to=functions.get weather<|message|>{"days": 2}'),
        ("gpt_oss", '<|channel|>commentary to=functions.maps/weather<|message|>{"days": 2}'),
        ("deepseek_v4", '<｜DSML｜invoke name="weather"><｜DSML｜parameter name="days">2</｜DSML｜invoke>'),
    ],
)
@pytest.mark.recent_transformers
def test_a_call_that_parses_only_in_part_is_content(form, text):
    parsed = parse(form, text)
    assert (parsed.calls, parsed.content, parsed.malformed) == ([], text, True)


@pytest.mark.recent_transformers
def test_a_models_own_response_template_comes_first():
    calls = {"open": "<<", "close": ">>", "content": "json", "repeats": True, "transform": {"function": "{content}"}}
    own = {"start_anchor": "Bot:", "fields": {"content": {"close": "<end>"}, "tool_calls": calls}}
    model = replace(models.load(models.letters()), response_template=own)
    parser = ReplyParser(ReplyParsers(model, template_of("qwen3"), "auto", WorkersParsers()), "Bot:", Expected(TOOLS))
    assert parser.parse(f"Wait.<<{json.dumps(call('a')['function'])}>>", "stop").calls == [call("a")["function"]]


def test_ids_are_written_as_a_template_needs_them():
    ids_only = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}[{{ c.id }}]"
    ids_only += "{{ c.function.arguments }}{% endfor %}{{ m.tool_call_id }}{% endfor %}{{ tools }}"
    assert ChatTemplate(ids_only, {}).render([QUESTION, *exchange("x")], [], {}).count("functions.weather:0") == 2
    nine = ids_only.replace("[{{ c.id }}]", "{{ c.function.name }}{{ raise_exception('') if c.id|length != 9 }}")
    assert "Result of x" in ChatTemplate(nine, {}).render([QUESTION, *exchange("x")], [], {})
