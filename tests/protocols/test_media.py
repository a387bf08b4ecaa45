"""Images and routed experts."""

import base64

import pytest

from tests.harness.oracle import trained
from tests.harness.rig import finish
from tests.harness.worker import ABORT, IMAGE_LENGTH, IMAGE_TOKEN, experts_for

CAT, DOG = (f"data:image/png;base64,{data}" for data in ("Q0FU", "RE9H"))


async def test_a_placeholder_is_expanded_once_over_three_turns(router, worker):
    text, [image] = f"Look: {IMAGE_TOKEN} What?", worker.ids(IMAGE_TOKEN)
    for _ in range(3):
        text += (await router.generate(text, image_data=[CAT]))["text"] + "<|im_end|>And?"
    [row] = await router.rows()
    assert (row["tokens"].count(image), len(row["turns"]), sum(row["loss_mask"])) == (IMAGE_LENGTH, 3, 6)
    assert len(row["turns"][0]["images"]) == 1
    assert (await router.retrieve(text.removesuffix("And?")))["tokens"] == row["tokens"]


@pytest.mark.parametrize("data", ["Q", "Q0FUé"])
async def test_a_turn_is_kept_whose_image_only_the_worker_can_read(router, data):
    await router.generate(IMAGE_TOKEN, image_data=f"data:image/png;base64,{data}")
    assert len(await router.rows()) == 1


async def test_another_image_never_matches(router):
    await router.generate(IMAGE_TOKEN, image_data=CAT)
    await router.generate(IMAGE_TOKEN + " ok!", image_data=DOG)
    assert [len(row["turns"]) for row in await router.rows()] == [1, 1]


async def test_when_the_processor_retokenizes_a_reply_its_ids_are_believed(router, worker):
    sampled = worker.say(" di", "agrams")
    await router.generate(IMAGE_TOKEN, image_data=CAT)
    await router.generate(IMAGE_TOKEN + " diagrams!", image_data=CAT)
    assert [trained(row)[:-1] for row in await router.rows()] == [sampled, worker.ids(" ok")]
    assert (await router.stats())["forks"]["retokenized"] == 1


async def test_an_abort_with_images_is_returned_and_missing_prompt_ids_are_counted(router, worker):
    worker.say(" a", ABORT)
    worker.edit = lambda reply, generation: reply.pop("prompt_token_ids")
    assert finish(await router.generate(IMAGE_TOKEN, image_data=CAT)) == "abort"
    assert (await router.rows(), (await router.stats())["unrecorded"]["no_prompt_ids"]) == ([], 1)


@pytest.mark.parametrize("stream", [False, True])
async def test_routed_experts_are_fetched_and_stored_once(rig, worker, tmp_path, stream):
    router = await rig.router(worker, data_dir=str(tmp_path), on_abort="resume")
    ids = [500]
    for turn in range(20):
        if turn % 3 == 0:
            worker.say(" a b", ABORT)
        answer = await router.send(ids, return_routed_experts=True, stream=stream)
        reply = answer.events[-1] if stream else answer.ok
        ids = ids + reply["output_ids"]
        assert base64.b64decode(reply["meta_info"]["routed_experts"]) == experts_for(ids)
        ids += [600 + turn] * 5
    [row] = await router.rows(routed_experts=True)
    assert base64.b64decode(row["routed_experts"]) == experts_for(row["tokens"])
    stored = sum(len(turn.experts) for turn in next(iter(router.cache.rollouts.values())).turns.values())
    assert worker.expert_bytes == 2 * stored == len(experts_for(row["tokens"]))
    assert "routed_experts" not in (await router.rows())[0]


@pytest.mark.parametrize("start", [0, 2, 4, 5])
async def test_the_client_gets_the_rows_that_it_asked_for(router, start):
    ids = [500, 501, 502]
    ids += (await router.generate(ids, return_routed_experts=True))["output_ids"] + [503]
    reply = await router.generate(ids, return_routed_experts=True, routed_experts_start_len=start)
    assert base64.b64decode(reply["meta_info"]["routed_experts"]) == experts_for(ids + reply["output_ids"], start)


@pytest.mark.parametrize("first", [[], [CAT]])
async def test_a_rollout_that_adds_an_image_on_each_turn_is_one_trajectory(router, worker, first):
    text, images, [image] = f"Look: {IMAGE_TOKEN * len(first)} What?", list(first), worker.ids(IMAGE_TOKEN)
    for number in range(1, 4):
        text += (await router.generate(text, image_data=images or None))["text"] + f"<|im_end|>And {IMAGE_TOKEN}?"
        images = [*images, f"data:,{number}"]
    [row] = await router.rows()
    assert (row["tokens"].count(image), sum(row["loss_mask"])) == ((len(first) + 2) * IMAGE_LENGTH, 6)


async def test_an_image_added_beside_a_video_matches_and_a_reordered_one_does_not(router):
    await router.generate(IMAGE_TOKEN, image_data=["a"], video_data=["v"])
    await router.generate(f"{IMAGE_TOKEN} ok {IMAGE_TOKEN}", image_data=["b", "a"], video_data=["v"])
    await router.generate(f"{IMAGE_TOKEN} ok {IMAGE_TOKEN}", image_data=["a", "b"], video_data=["v"])
    assert [len(row["turns"]) for row in await router.rows()] == [2, 1]


async def test_an_image_added_after_a_retokenized_reply_is_expanded_once(router, worker):
    text, [image] = f"{IMAGE_TOKEN} What?", worker.ids(IMAGE_TOKEN)
    worker.say(" one two three four five six seven eight nine", " di", "agrams")
    for count in (1, 2, 3):
        text += (await router.generate(text, image_data=["a"] * count))["text"] + f"<|im_end|>{IMAGE_TOKEN}"
    assert (await router.rows())[-1]["tokens"].count(image) == 3 * IMAGE_LENGTH
