"""vLLM's token dialect on the way in, and its weight transfer."""

import asyncio
import base64
import io

import numpy as np
import pytest

from tests.harness import images, models
from tests.harness.fakes import FAKES, fake
from tests.harness.oracle import trained
from tests.harness.serving import until
from tests.harness.worker import ABORT, EXPERT_LAYERS, EXPERT_TOP_K, HOLD, IMAGE_LENGTH, IMAGE_TOKEN, experts_for

TOKENS, CHAT, COMPLETIONS = "/inference/v1/generate", "/v1/chat/completions", "/v1/completions"
ASKING_FOR_IDS = {
    TOKENS: {"token_ids": [500, 501], "sampling_params": {"logprobs": 0, "top_k": 0}},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "return_tokens_as_token_ids": True},
    COMPLETIONS: {"prompt": "Hi", "logprobs": 0, "return_tokens_as_token_ids": True},
}


async def ask(router, path, **fields):
    """The reply, or its events."""
    answer = await router.post(path, ASKING_FOR_IDS[path] | {"return_token_ids": True} | fields)
    return answer.events if fields.get("stream") else [answer.ok]


def names_in(logprobs):
    return logprobs["tokens"] if "tokens" in logprobs else [entry["token"] for entry in logprobs["content"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ASKING_FOR_IDS)
async def test_the_ids_of_a_reply_are_those_of_its_row(rig, worker, path, stream):
    router = await rig.router(worker, stream_interval=1)
    worker.say(" di", "agrams")
    first, *_ = events = await ask(router, path, stream=stream)
    choices, [row] = [event["choices"][0] for event in events], await router.rows()
    ids = [token for choice in choices for token in choice["token_ids"]]
    assert ((first | choices[0])["prompt_token_ids"] + ids, ids) == (row["tokens"], trained(row))
    assert [name for one in choices for name in names_in(one["logprobs"])] == [f"token_id:{token}" for token in ids]


@pytest.mark.parametrize("engine", FAKES)
async def test_the_token_route_continues_a_rollout_in_front_of_any_engine(rig, engine):
    router, ids = await rig.router(await fake(rig, engine)), [500]
    for _ in range(2):
        ids += [501, *(await router.post(TOKENS, {"token_ids": [*ids, 501]})).ok["choices"][0]["token_ids"]]
    assert [(row["tokens"], len(row["turns"])) for row in await router.rows()] == [(ids, 2)]


@pytest.mark.parametrize("path", ASKING_FOR_IDS)
async def test_a_caller_that_asks_for_ids_gets_its_aborts(router, worker, path):
    partial = worker.say(" a", ABORT)
    [choice] = (await ask(router, path))[0]["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == (partial, "abort")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [10**9]}, "vocabulary"),
        ({"sampling_params": {"bad_words": ["a"]}}, "bad_words"),
        ({"sampling_params": {"prompt_logprobs": 0}, "stream": True}, "prompt_logprobs"),
        ({"sampling_params": {"structured_outputs": {"whitespace_pattern": " "}}}, "structured_outputs"),
        ({"kv_transfer_params": {"remote_host": "elsewhere"}}, "kv_transfer_params"),
        ({"features": {"mm_hashes": {}}}, "vLLM worker"),
    ],
)
async def test_what_cannot_be_honoured_is_named(router, fields, cause):
    answer = await router.post(TOKENS, {"token_ids": [500]} | fields)
    assert (answer.status, cause in answer.message) == (400, True), answer.content


async def test_structured_outputs_become_a_grammar(router, worker):
    await ask(router, COMPLETIONS, structured_outputs={"choice": ["1.5", "a b"]})
    assert worker.last["sampling_params"]["regex"] == r"1\.5|a b"


@pytest.mark.parametrize(("max_tokens", "turns"), [(1, 1), (4, 2)])
async def test_scoring_a_rollout_adds_no_turn_to_it(router, worker, max_tokens, turns):
    def score(reply, generation):
        tokens = generation.prompt
        reply["meta_info"]["input_token_logprobs"] = [[None, tokens[0], None], *([-2, one, None] for one in tokens[1:])]
        reply["meta_info"]["input_top_logprobs"] = [None] + [[[-1, 7, None]]] * (len(tokens) - 1)

    ids = [500, *(await router.generate([500]))["output_ids"]]
    worker.edit = score
    [reply] = await ask(router, COMPLETIONS, prompt=ids, prompt_logprobs=1, max_tokens=max_tokens)
    first, second, _ = reply["choices"][0]["prompt_logprobs"]
    assert first is None
    assert {token: (one["logprob"], one["rank"]) for token, one in second.items()} == {
        str(ids[1]): (-2, 2),
        "7": (-1, 1),
    }
    assert [len(row["turns"]) for row in await router.rows()] == [turns]


async def test_workers_that_were_started_for_replay_return_it_unasked(rig):
    router = await rig.router(await fake(rig, "vllm", replays=True))
    body = {"token_ids": [500, 501, 502], "sampling_params": {"top_k": 5, "routed_experts_prompt_start": 1}}
    [choice] = (await router.post(TOKENS, body)).ok["choices"]
    experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    assert experts.shape[1:] == (EXPERT_LAYERS, EXPERT_TOP_K)
    assert experts.astype("<i4").tobytes() == experts_for(body["token_ids"] + choice["token_ids"], 1)
    assert choice["sampling_mask"] == [[token, 0] for token in choice["token_ids"]]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.recent_transformers
async def test_turns_with_images_make_one_row(rig, engine):
    front = await (rig.worker(images.model()) if engine == "sglang" else fake(rig, "vllm", model=images.model()))
    router, worker = await rig.router(front), getattr(front, "worker", front)
    ids, parts = worker.ids("Look:"), []
    for colour in ("red", "blue"):
        ids += worker.ids(f"{IMAGE_TOKEN}?")
        parts.append({"type": "image_url", "url": images.url(colour)})
        [reply] = await ask(router, TOKENS, token_ids=ids, content_parts=parts, session_id="s")
        ids += reply["choices"][0]["token_ids"]
    await images.look_at(router, "chat", "red", "blue")
    row, chat = await router.rows()
    assert row["tokens"] == reply["prompt_token_ids"] + reply["choices"][0]["token_ids"]
    assert [place["length"] for place in reply["mm_placeholders"]["image"]] == [IMAGE_LENGTH] * 2
    assert [[len(turn["images"]) for turn in one["turns"]] for one in (row, chat)] == [[1, 2]] * 2


@pytest.mark.parametrize(
    ("kinds", "processed", "is_named", "places"),
    [
        pytest.param(["image", "image"], "a##b###", True, [(1, 2), (4, 3)], id="a run for each image"),
        pytest.param(["image"], "aaaa##", True, [(4, 2)], id="more tokens around the image than in it"),
        pytest.param(["image"], "a##b##c", True, None, id="an image in rows"),
        pytest.param(["image", "image"], "a####", True, None, id="two images with nothing between"),
        pytest.param(["video"], "a###", True, None, id="a video"),
        pytest.param(["image"], "a###", False, None, id="the model names no placeholder"),
    ],
)
async def test_images_are_placed_only_where_that_is_known(rig, kinds, processed, is_named, places):
    [image] = (await rig.worker(models.with_template(""))).ids(IMAGE_TOKEN)
    worker = await rig.worker(models.with_template("", image_token_id=image if is_named else None))
    worker.prompt_ids = lambda given, content: worker.ids(processed.replace("#", IMAGE_TOKEN))
    router = await rig.router(worker)
    parts = [{"type": f"{kind}_url", "url": images.url("red")} for kind in kinds]
    [reply] = await ask(router, TOKENS, token_ids=[image] * len(kinds), content_parts=parts)
    expected = places and {"image": [{"offset": offset, "length": length} for offset, length in places]}
    assert reply["mm_placeholders"] == expected


@pytest.mark.parametrize(("parallel", "ranks"), [({}, {"0", "1"}), ({"data_parallel_external_lb": True}, {None})])
async def test_a_rollout_stays_on_its_data_parallel_rank(rig, parallel, ranks):
    front = await fake(rig, "vllm", parallel={"data_parallel_size": 2} | parallel)
    router = await rig.router(front)
    front.worker.improvise = lambda generation: [" a", HOLD]
    calls = asyncio.gather(*(router.generate([500 + number], str(number)) for number in range(2)))
    await until(lambda: len(front.ranks) == 2)
    front.worker.released = True
    for number, reply in reversed(list(enumerate(await calls))):
        await router.generate([500 + number, *reply["output_ids"], 9], str(number))
    assert set(front.ranks) == ranks
    assert len({(body["token_ids"][0], rank) for body, rank in zip(front.requests, front.ranks, strict=True)}) == 2


async def test_a_fleet_takes_a_weight_transfer_as_one_server(rig):
    fronts = [await fake(rig, "vllm", world_size=size) for size in (2, 4)]
    router = await rig.router(*fronts)
    assert (await router.get("/get_world_size")).ok == {"world_size": 6}
    info = {"master_port": 51216, "rank_offset": 1, "world_size": 7}
    assert (await router.post("/init_weight_transfer_engine", {"init_info": info | {"world_size": 3}})).status == 409
    (await router.post("/init_weight_transfer_engine", {"init_info": info})).ok
    given = [dict(front.calls)["/init_weight_transfer_engine"]["init_info"] for front in fronts]
    assert given == [info, info | {"rank_offset": 3}]
    for finish, version in (({}, "1"), ({}, "2"), ({"weight_version": "9"}, "9")):
        (await router.post("/start_weight_update", {})).ok
        call = asyncio.ensure_future(router.generate([500]))
        assert await router.states() == ["paused"] * 2
        (await router.post("/update_weights", {"update_info": {"names": [version]}})).ok
        (await router.post("/finish_weight_update", finish)).ok
        assert (await call)["meta_info"]["weight_version"] == version
        assert [dict(front.calls)["/update_weights"]["update_info"]["names"] for front in fronts] == [[version]] * 2


async def test_a_transfer_leaves_the_trainers_own_pause_alone(rig):
    router = await rig.router(await fake(rig, "vllm"))
    for path in ("/pause", "/start_weight_update", "/finish_weight_update"):
        (await router.post(path, {})).ok
    assert await router.states() == ["paused"]
