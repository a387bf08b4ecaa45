"""Rollouts without sessions, on shards."""

import random

import pytest

from tests.harness.oracle import trained

CHAT = "/v1/chat/completions"


def task(number, tail="<|im_start|>assistant\n"):
    return f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nTask {number}. Think.<|im_end|>\n{tail}"


GO_ON = "<|im_end|>\n<|im_start|>user\nGo on<|im_end|>\n<|im_start|>assistant\n"


def shares(shards):
    return [len(shard.cache.rollouts) for shard in shards]


async def test_a_thousand_tasks_spread_evenly(rig, worker):
    shards = await rig.shards(worker)
    for number in range(1000):
        await shards[number % 2].generate(worker.ids(task(number)))
    assert min(shares(shards)) >= 400


@pytest.mark.parametrize("kind", ["text", "ids", "mixed", "chat"])
async def test_every_turn_finds_its_rollout_and_so_does_its_reward(rig, worker, kind):
    shards, pick = await rig.shards(worker, 3), random.Random(0).choice
    for number in range(12):
        text, messages = task(number), [{"role": "system", "content": "Be brief."}]
        for turn in range(3):
            messages.append({"role": "user", "content": "Go on" if turn else f"Task {number}. Think."})
            if kind == "chat":
                messages.append((await pick(shards).post(CHAT, {"messages": messages})).ok["choices"][0]["message"])
            else:
                await pick(shards).generate(worker.ids(text) if kind == "ids" or (kind, turn) == ("mixed", 1) else text)
            text += " ok" + GO_ON * (turn < 2)
        assert len(trained(await pick(shards).retrieve(text))) == 6
        await pick(shards).reward(number, text=text)
    assert [(row["reward"], len(row["turns"])) for row in await shards[0].rows()] == [
        (number, 3) for number in range(12)
    ]
    assert 0 not in shares(shards)


@pytest.mark.parametrize("beginning", ["no handle", "batch", "one shard"])
async def test_what_began_on_shard_0_goes_on_there(rig, worker, tmp_path, beginning):
    count = 1 if beginning == "one shard" else 2
    shards = await rig.shards(worker, count, data_dir=str(tmp_path))
    prompts = [task(number, "") if beginning == "no handle" else task(number) for number in range(8)]
    if beginning == "batch":
        (await shards[1].post("/generate", {"text": prompts})).ok
    else:
        for prompt in prompts:
            await shards[-1].generate(prompt)
    if count == 1:
        await shards[0].stop()
        shards = await rig.shards(worker, 2, data_dir=str(tmp_path))
    for prompt in prompts:
        await shards[1].generate(prompt + " ok" + GO_ON)
    (await shards[1].post("/generate", {"text": [prompt + (" ok" + GO_ON) * 2 for prompt in prompts]})).ok
    assert ([len(row["turns"]) for row in await shards[1].rows()], shares(shards)) == ([3] * 8, [8, 0])


async def test_a_batch_whose_rollouts_are_on_different_shards_is_refused(rig, worker):
    shards = await rig.shards(worker)
    for number in range(8):
        await shards[0].generate(task(number))
    answer = await shards[0].post("/generate", {"text": [task(number) + " ok" + GO_ON for number in range(8)]})
    assert (answer.status, "separate requests" in answer.message) == (400, True)
