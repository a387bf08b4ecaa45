"""Seeded mutations of requests, and of workers' replies and streams. None may give a 500 or hang."""

import asyncio
import copy
import json
import os
import random
from functools import partial

import pytest
from starlette.responses import StreamingResponse

from slime_router.embedded.server import WorkerServer
from tests.harness import models
from tests.harness.agents import CALL, SCHEMA, TOOLS

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))
ODD = [None, True, False, 0, -1, 1, 3, 2**31, 2**63, 10**30, 0.5, 1e308, "", "a", "\x00", "é" * 99, [], [[]],
       [None], [1], ["a"], [{}], {}, {"a": 1}, {"type": "x"}, "abort", "<|im_end|>"]  # fmt: skip
SAMPLING = {"max_new_tokens": 4, "min_new_tokens": 0, "n": 2, "stop": ["x"], "stop_token_ids": [9], "temperature": 1}
OPTIONS = {
    "rid": "r",
    "stream": False,
    "session_id": "s",
    "return_logprob": True,
    "lora_path": "l",
    "top_logprobs_num": 1,
}
FUNCTION = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
MESSAGES = [
    {"role": "system", "content": "s"},
    {"role": "user", "content": [{"type": "text", "text": "u"}]},
    {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [FUNCTION]},
    {"role": "tool", "tool_call_id": "c", "content": "t"},
]
BLOCKS = [
    {"role": "user", "content": "u"},
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "r"}, {"type": "tool_use", "name": "f", "input": {}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "t"}]},
]
REQUESTS = [
    ("/generate", {"text": "Q", "sampling_params": SAMPLING, "image_data": ["i"], **OPTIONS}),
    ("/generate", {"input_ids": [[5, 6], [7]], "sampling_params": [SAMPLING, SAMPLING], "stream": True}),
    ("/generate", {"input_ids": [5], "return_routed_experts": True, "routed_experts_start_len": 0, **OPTIONS}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": TOOLS, "tool_choice": "required", "n": 1, "stop": "x"}),
    (
        "/v1/chat/completions",
        {"messages": MESSAGES, "tools": TOOLS, "stream": True, "logprobs": True, "input_ids": None},
    ),
    (
        "/v1/chat/completions",
        {"messages": MESSAGES[:3], "continue_final_message": True, "chat_template_kwargs": {"a": 1}},
    ),
    ("/v1/completions", {"prompt": ["a", [5]], "logprobs": 1, "max_tokens": 2, "response_format": {"type": "text"}}),
    (
        "/v1/messages",
        {"messages": BLOCKS, "system": "s", "tools": [{"name": "f", "input_schema": SCHEMA}], "stream": True},
    ),
    (
        "/v1/messages/count_tokens",
        {"messages": BLOCKS, "thinking": {"type": "enabled"}, "tool_choice": {"type": "any"}},
    ),
    ("/retrieve_from_text", {"text": "Q ok", "session_id": "s", "strict": False}),
    (
        "/rewards",
        {"reward": 1, "session_id": "s", "text": None, "trajectory_id": None, "group_id": 1, "metadata": {"a": 1}},
    ),
    ("/abort_request", {"rid": "r", "abort_all": False}),
]


def places(value):
    keys = range(len(value)) if isinstance(value, list) else list(value) if isinstance(value, dict) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(value, chance):
    value = copy.deepcopy(value)
    for _ in range(chance.randint(1, 2)):
        holder, key = chance.choice(list(places(value)))
        if chance.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(chance.choice(ODD))
    data = json.dumps(value).encode()
    if chance.random() < 0.15:
        at = chance.randrange(len(data))
        data = data[:at] + chance.randbytes(chance.randrange(3)) + data[at + chance.choice([0, 1, 9999]) :]
    return data


async def assert_sound(router):
    assert not router.pipeline.in_flight
    assert not any(map(router.cache.is_pinned, router.cache.rollouts))
    for path in ("/trajectories?limit=10000&routed_experts=true&text=true", "/ui/data/rollouts", "/stats"):
        assert (await router.get(path)).status == 200


@pytest.mark.parametrize("seed", range(len(REQUESTS)))
async def test_requests(rig, tmp_path, seed):
    worker, chance, (path, body) = await rig.worker(models.family("qwen3")), random.Random(seed), REQUESTS[seed]
    worker.improvise = lambda generation: [chance.choice([" ok", CALL, CALL[:30], "<think>"])]
    worker.reply = lambda generation, incremental: generation.reply("default", incremental)  # No experts,
    worker.prompt_ids = partial(WorkerServer.prompt_ids, worker)  # and no images.
    router = await rig.router(worker, data_dir=str(tmp_path))
    await router.generate("Q", "s")
    statuses = set()
    for _ in range(ROUNDS):
        answer = await asyncio.wait_for(router.post(path, data := mutated(body, chance)), 30)
        assert answer.status in (200, 400, 404, 409), (data, answer.content)
        statuses.add(answer.status)
    assert statuses >= {200, 400}
    await assert_sound(router)


def event(count, finish):
    ids = [300 + at for at in range(count)]
    meta = {
        "finish_reason": finish,
        "prompt_tokens": 1,
        "completion_tokens": count,
        "weight_version": "default",
        "weight_versions": [{"version": "default", "start": 0, "end": count}],
        "output_token_logprobs": [[-0.5, token, None] for token in ids],
        "output_top_logprobs": [[[-0.5, token, None]] for token in ids],
        "routed_experts": "AAAAAAAA" * count,
        "spec_verify_ct": 1,
        "e2e_latency": 0.1,
    }
    return {"text": "abc"[:count], "output_ids": ids, "prompt_token_ids": [65], "meta_info": meta}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
async def test_replies(rig, worker, tmp_path, stream, chat, monkeypatch):
    monkeypatch.setattr("slime_router.generate.decisions.BACK_OFF_SECONDS", 0)
    router, chance = await rig.router(worker, data_dir=str(tmp_path)), random.Random(2 * stream + chat)
    path, body = "/generate", {"text": "Q", "return_routed_experts": True}
    if chat:
        path, body = "/v1/chat/completions", {"messages": MESSAGES[:2], "logprobs": True}
    for _ in range(2 * ROUNDS):
        worker.faults.clear()
        sent = []
        for finish in chance.choice([["length"], ["abort"], ["abort", "stop"]]):
            events = [event(1, None), event(2, None)] * stream + [event(3, {"type": finish, "matched": "c"})]
            parts = [mutated(one, chance) if chance.random() < 0.6 else json.dumps(one).encode() for one in events]
            sent.append(data := b"".join(b"data: %b\n\n" % part for part in parts) if stream else parts[0])
            at = chance.randrange(len(data) + 1)
            worker.faults.append(StreamingResponse([data[:at], data[at:]]))
        try:
            answer = await asyncio.wait_for(router.post(path, body | {"stream": stream}), 30)
        except Exception as error:
            raise AssertionError(sent) from error
        assert answer.status != 500, sent
        assert not stream or answer.status != 200 or answer.content.endswith(b"[DONE]\n\n"), sent
    await assert_sound(router)
