"""Storage that follows the distinct tokens, and rollouts that have left memory."""

import asyncio
import base64
import tracemalloc

import pytest

from slime_router.rollouts import finder
from tests.harness import models
from tests.harness.agents import reasoning_chat
from tests.harness.oracle import trained
from tests.harness.worker import IMAGE_TOKEN

sessions = pytest.mark.parametrize("session", [None, "s"])


@pytest.fixture
def stored(rig, worker, tmp_path):
    return lambda **settings: rig.router(worker, data_dir=str(tmp_path), **settings)


async def sizes(router):
    stats = await router.stats()
    return stats["memory"]["bytes"], stats["disk_bytes"]


@sessions
@pytest.mark.slow
async def test_a_reasoning_chat_takes_linear_room_and_goes_on_after_a_restart(rig, tmp_path, session):
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker, data_dir=str(tmp_path))
    _, empty = await sizes(router)
    messages = await reasoning_chat(router, worker, session, 12, words=300)
    memory, disk = await sizes(router)
    await reasoning_chat(router, worker, session, 48, words=300, messages=messages)
    more_memory, more_disk = await sizes(router)
    assert (more_memory < 6 * memory, more_disk - empty < 7 * (disk - empty)) == (True, True)
    rows = await router.rows()
    await router.stop()
    router = await rig.router(worker, data_dir=str(tmp_path))
    assert await router.rows() == rows
    assert trained(await router.retrieve(worker.text(rows[40]["tokens"]))) == trained(rows[40])
    await reasoning_chat(router, worker, session, 1, messages=messages)
    assert [row["rollout_id"] for row in await router.rows()] == [rows[0]["rollout_id"]] * 61


@sessions
@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.slow
async def test_many_choices_hold_their_prompt_once(stored, worker, session, as_text):
    router, ids = await stored(), worker.ids(" word" * 20_000)
    _, empty = await sizes(router)
    await router.generate(worker.text(ids) if as_text else ids, session, params={"n": 64})
    memory, disk = await sizes(router)
    assert (memory < 600_000, disk - empty < 400_000) == (True, True)
    await router.stop()
    router = await stored()
    assert [row["tokens"][:-2] for row in await router.rows()] == [ids] * 64
    assert (await sizes(router))[0] < 600_000


async def test_a_shared_prompt_goes_with_its_last_rollout(stored):
    router, ids = await stored(), list(range(500, 40_500))
    _, empty = await sizes(router)
    for session in "ab":
        await router.generate(ids, session)
    await router.request("DELETE", "/sessions/a")
    assert [row["tokens"][:-2] for row in await router.rows()] == [ids]
    await router.request("DELETE", "/sessions/b")
    assert await sizes(router) == (0, empty)


async def test_branches_reuse_their_context_and_images_are_borrowed_rightly(stored, worker):
    router, context = await stored(), "<|im_end|>" + " word" * 100
    await router.generate("Q:", "s")
    for _ in range(3):
        await router.generate("Q: ok" + context, "s")
    assert (await router.stats())["reused_tokens"] == 3 * 4 + 2 * 100
    cat = "data:image/png;base64,Y2F0"
    for ending in ("?", "!"):
        await router.generate(context + IMAGE_TOKEN + ending, "pictures", image_data=cat)
    await router.stop()
    router = await stored()
    await router.generate(f"{context}{IMAGE_TOKEN}! ok<|im_end|>More", "pictures", image_data=cat)
    assert worker.text(worker.last["input_ids"]) == f"{context}{IMAGE_TOKEN}! ok<|im_end|>More"
    assert [len(row["turns"]) for row in await router.rows(session_id="pictures")] == [1, 2]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("kind", ["text", "ids", "trimmed"])
async def test_a_rollout_without_a_session_is_found_in_the_store(stored, worker, kind, restart):
    """Four of one task. They say the same at first, so only their later turns tell them apart."""
    router, opening = await stored(max_cache_mb=100 if restart else 1e-4), " Let me think about this for a long while."
    texts = ["Task:"] * 4
    for turn in range(3):
        for number, text in enumerate(texts):
            reply = opening + f" Number {number}." * bool(turn)
            worker.say(reply, " Junk" * (kind == "trimmed"))
            await router.generate(worker.ids(text) if kind == "ids" else text)
            texts[number] = text + reply + (" Go on:" if turn < 2 else " Junk" * (kind == "trimmed"))
        if restart:
            await router.stop()
            router = await stored(max_cache_mb=1e-4 if turn == 2 else 0.002)
    for number, text in enumerate(texts):
        assert (await router.retrieve(text))["matched_chars"] == len(text)
        await router.reward(number, text=text)
    rows = await router.rows(status="completed")
    assert sorted((row["reward"], len(row["turns"]), worker.text(row["tokens"][:-1])) for row in rows) == [
        (number, 3, text) for number, text in enumerate(texts)
    ]


async def test_a_stored_chat_without_a_session_is_found_and_so_is_a_session_by_text(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(finder, "STALE_FINGERPRINTS", 10)
    worker = await rig.worker(models.family("qwen3"))
    router = await rig.router(worker, data_dir=str(tmp_path), max_cache_mb=1e-4)
    await reasoning_chat(router, worker, None, 5)
    assert len({row["rollout_id"] for row in await router.rows()}) == 1
    await router.generate(worker.ids("Named:"), "s")
    await router.reward(1, text="Named: ok")
    assert not router.cache.rollouts


async def test_equal_stored_answers_are_each_rewarded_once(stored):
    router = await stored(max_cache_mb=1e-4)
    for _ in range(20):
        await router.generate("Q:")
    await asyncio.gather(*(router.reward(reward, text="Q: ok") for reward in range(20)))
    assert sorted(row["reward"] for row in await router.rows()) == list(range(20))


async def test_retrieval_decodes_only_the_rollouts_that_it_could_need(router, worker):
    system = "You are a careful assistant, and answer briefly."
    for number in range(20):
        ids = worker.ids(f"{system} Task {number}:")
        for _ in range(3):
            ids += [*(await router.generate(ids))["output_ids"], 198]
    assert len(trained(await router.retrieve(worker.text(ids)))) == 6
    assert router.cache.forest.by_text.undecoded == 19 * 2
    assert router.cache.forest.by_text.undecoded_roots_like(system.encode(), with_sessions=True) == []


async def test_a_large_page_is_streamed(router):
    ids = list(range(500, 20_000))
    for _ in range(100):
        ids += [*(await router.generate(ids, "s"))["output_ids"], 198]
    await router.reward(1, session_id="s")
    size = 0
    tracemalloc.start()
    try:
        async with router.session.get(router.url + "/trajectories?finished=true&per_turn=true") as reply:
            async for piece in reply.content.iter_any():
                size += len(piece)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 4


async def test_a_page_takes_no_memory_for_routed_experts_that_it_does_not_hold(router, worker):
    def many_experts(reply, generation):
        rows = len(generation.prompt) + len(generation.output) - 1 - generation.body["routed_experts_start_len"]
        reply["meta_info"]["routed_experts"] = base64.b64encode(bytes(16_000 * rows)).decode()

    worker.edit = many_experts
    for member in range(4):
        ids = [500 + member]
        for _ in range(8):
            ids += [*(await router.generate(ids, f"s{member}", return_routed_experts=True))["output_ids"], *[198] * 99]
        await router.reward(member, session_id=f"s{member}", group_id="g")
    stored = (await router.stats())["disk_bytes"]
    tracemalloc.start()
    try:
        [group] = (await router.groups(size=4))["groups"]
        rows = await router.rows()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(group["trajectories"]), len(rows), stored > 10**7, peak < stored / 4) == (4, 4, True, True)
