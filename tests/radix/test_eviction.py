import asyncio
import gc
import sys
import tracemalloc

import pytest

from radix.cache import TurnCache
from radix.index import Search
from radix.turn import PromptText, Shown, Span, pack_ids, pack_logprobs
from tests.harness import models
from tests.harness.oracle import trained
from tests.harness.serving import until
from tests.harness.worker import HOLD

sessions_or_none = pytest.mark.parametrize("session", [None, "s"])


async def sessions(router):
    return [row["session_id"] for row in await router.rows()]


def leave_no_room(router):
    router.cache.max_bytes = router.cache.bytes_used + 200


async def test_nothing_is_evicted_before_the_cache_is_full(rig, worker):
    router = await rig.router(worker, keep_versions=1)
    for version in range(8):
        worker.set_version(str(version))
        await router.generate("Q", f"s{version}")
    assert len(await router.rows()) == 8


async def test_the_least_recently_used_goes_and_unfetched_work_is_reported(router, caplog):
    for name in "abc":
        await router.generate(f"{name}:", name)
    await router.generate("a: ok!", "a")
    leave_no_room(router)
    await router.generate("d:", "d")
    assert await sessions(router) == ["a", "c", "d"]
    assert "nobody has fetched" in caplog.text
    await router.generate("e:", "e")
    assert (await router.stats())["evicted"] == {"rollouts": 2, "turns": 2, "unfetched_rollouts": 1}
    found = await router.retrieve("b: ok", "b")
    assert (trained(found), found["matched_chars"]) == ([], 0)
    assert (await router.post("/retrieve_from_text", {"text": "b: ok", "strict": True})).status == 404


async def test_old_versions_go_first_and_a_rollout_is_as_fresh_as_its_newest_turn(rig, worker):
    router = await rig.router(worker, keep_versions=2)
    worker.set_version("1")
    for name in ("renewed", "stale"):
        await router.generate("Q", name)
    for version in "23":
        worker.set_version(version)
        await router.generate("Q", f"v{version}")
    await router.generate("Q ok!", "renewed")
    await router.reward(1, session_id="stale")  # Which makes it the most recently used.
    leave_no_room(router)
    await router.generate("Q", "new")
    assert await sessions(router) == ["renewed", "v2", "v3", "new"]


async def test_what_a_request_in_flight_uses_is_not_evicted(rig, worker):
    router = await rig.router(worker, max_cache_mb=0.02)
    first = worker.say(" di", "agrams")
    await router.generate("Draw some")
    worker.say(HOLD)
    held = asyncio.ensure_future(router.generate("Draw some diagrams!"))
    await until(lambda: worker.running)
    for number in range(50):
        await router.generate(f"Other {number}")
    worker.released = True
    await held
    assert trained(await router.retrieve("Draw some diagrams!"))[: len(first)] == first
    assert (await router.stats())["evicted"]["rollouts"] > 40
    assert router.cache.bytes_used <= 0.02 * 2**20


def fill(cache, rollouts, turns, size, as_text, tagged=False):
    for rollout in rollouts:
        key = b""
        for number in range(turns):
            ids = [1000 + (rollout * 7919 + number * 613 + at * at) % 40_000 for at in range(2 * size)]
            session, text = f"session-{rollout}", cache.vocabulary.spell(ids[:size])
            index = cache.by_text if as_text else cache.by_ids
            with cache.begin_turn(session, next(iter(index.find(key, Search(session))), None)) as pending:
                pending.context = pack_ids(ids[:size])
                turn = pending.turn(
                    id=cache.clock.next(),
                    sampled=pack_ids(ids[size:]),
                    logprobs=pack_logprobs([-0.5] * size),
                    spans=(Span(str(1234), 0, 0, size),),
                    shown=Shown(size),
                    finish="".join(["st", "op"]),
                    params=b'{"max_new_tokens":%d}' % size,
                    tag=b"%d-%d" % (rollout, number) if tagged else b"",
                )
                cached = cache.add(pending.rollout, turn, PromptText(True, text) if as_text else None)
                key = (cached.in_text if as_text else cached.in_ids).reply_end.key()


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="this Python's collector walks every dict")
def test_stored_turns_give_the_collector_nothing_to_walk():
    cache = TurnCache()
    cache.use_vocabulary(models.load(models.smol()).encoder.vocabulary)
    gc.collect()
    gc.freeze()
    try:
        fill(cache, range(20), 100, 8, as_text=True, tagged=True)
        gc.collect(1)
        references = len(gc.get_referents(*gc.get_objects()))
    finally:
        gc.unfreeze()
    assert references < cache.turns / 4


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(("turns", "size"), [(1, 8), (8, 8), (8, 256)])
def test_the_counted_bytes_are_the_real_bytes_and_eviction_frees_them(as_text, turns, size):
    cache = TurnCache(max_bytes=2**20)
    cache.use_vocabulary(models.load(models.smol()).encoder.vocabulary)
    gc.collect()
    tracemalloc.start()
    try:
        while cache.counts["turns"] <= 3 * cache.turns:
            first = cache.counts["rollouts"] + len(cache.rollouts)
            fill(cache, range(first, first + 40), turns, size, as_text)
        real = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert real == pytest.approx(cache.bytes_used, rel=0.2)


@sessions_or_none
@pytest.mark.parametrize("size", range(200, 2200, 500))
async def test_decoding_a_rollout_for_retrieval_does_not_evict_it(rig, worker, session, size):
    prompt = worker.ids(" word" * size)
    probe = await rig.router(worker)
    await probe.generate(prompt, session)
    router = await rig.router(worker, max_cache_mb=((await probe.stats())["memory"]["bytes"] + 100) / 2**20)
    reply = await router.generate(prompt, session)
    assert trained(await router.retrieve(worker.text(prompt) + " ok", session)) == reply["output_ids"]


@pytest.mark.slow
async def test_a_session_is_never_read_while_it_is_half_loaded(rig, worker, tmp_path):
    router, text = await rig.router(worker, data_dir=str(tmp_path), max_cache_mb=0.5), "Q:"
    for _ in range(700):
        text += (await router.generate(text, "long"))["text"] + "<|im_end|>"
        worker.calls.clear()
    await router.generate("Other", "other")
    assert (await router.stats())["evicted"]["rollouts"] > 0

    async def retrieve(delay):
        await asyncio.sleep(delay)
        return (await rig.http(router.url).retrieve(text, "long"))["matched_chars"]

    assert await asyncio.gather(*(retrieve(step * 0.002) for step in range(30))) == [len(text)] * 30
