import asyncio
import gc
import sys
import tracemalloc

import pytest

from radix.clock import Clock
from radix.forest import NewTurn
from radix.pending import PendingTurn
from radix.turn import PromptText, Shown, Span, pack_ids, pack_logprobs
from slime_router.rollouts.cache import Cache, Pins
from slime_router.rollouts.records import TurnRecord
from tests.harness import models
from tests.harness.oracle import trained
from tests.harness.serving import until
from tests.harness.worker import HOLD

CLOCK = Clock()
sessions_or_none = pytest.mark.parametrize("session", [None, "s"])


async def test_nothing_leaves_before_the_cache_is_full(router, worker):
    for version in range(8):
        worker.set_version(str(version))
        await router.generate("Q", f"s{version}")
    assert len(router.cache.sessions) == 8


async def test_finished_rollouts_leave_first_and_then_the_least_recently_used(router):
    for name in "abcd":
        await router.generate(f"{name}:", name)
    await router.generate("a: ok!", "a")
    await router.reward(1, session_id="d")
    router.cache.max_bytes = router.cache.bytes_used + 200
    for name, left in (("e", "abce"), ("f", "acef")):
        await router.generate(f"{name}:", name)
        assert "".join(sorted(router.cache.sessions)) == left
    assert (await router.stats())["evicted"] == {"rollouts": 2, "turns": 2}
    assert trained(await router.retrieve("b: ok", "b"))
    found = await router.retrieve("z: ok", "z")
    assert (trained(found), found["matched_chars"]) == ([], 0)
    assert (await router.post("/retrieve_from_text", {"text": "z: ok", "strict": True})).status == 404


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
    forest = cache.forest
    for name in rollouts:
        with Pins(cache) as pins:
            rollout, parent = cache.begin(CLOCK.next(), f"session-{name}", pins), None
            for number in range(turns):
                ids = [1000 + (name * 7919 + number * 613 + at * at) % 40_000 for at in range(2 * size)]
                pending = PendingTurn(rollout, CLOCK.next(), parent, size if parent else 0)
                pending.context = pack_ids(ids[:size])
                turn = pending.turn(
                    id=CLOCK.next(),
                    sampled=pack_ids(ids[size:]),
                    logprobs=pack_logprobs([-0.5] * size),
                    spans=(Span(str(1234), 0, 0, size),),
                    shown=Shown(size),
                    finish="".join(["st", "op"]),
                    params=b'{"max_new_tokens":%d}' % size,
                    tag=b"%d-%d" % (name, number) if tagged else b"",
                )
                text = PromptText(True, forest.vocabulary.spell(ids[:size])) if as_text else None
                cache.apply(rollout, TurnRecord(turn, text), turn.id, NewTurn(turn, text))
                parent = rollout.indexed[turn.id]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="this Python's collector walks every dict")
def test_stored_turns_give_the_collector_nothing_to_walk():
    cache = Cache(2**40)
    cache.forest.use_vocabulary(models.load(models.smol()).encoder.vocabulary)
    gc.freeze()
    try:
        fill(cache, range(20), 100, 8, as_text=True, tagged=True)
        gc.collect(1)
        references = len(gc.get_referents(*gc.get_objects()))
    finally:
        gc.unfreeze()
    assert references < cache.forest.turns / 4


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(("turns", "size"), [(1, 8), (8, 8), (8, 256)])
@pytest.mark.slow
def test_the_counted_bytes_are_the_real_bytes_and_eviction_frees_them(small_heap, as_text, turns, size):
    cache = Cache(max_bytes=2**20)
    cache.forest.use_vocabulary(models.load(models.smol()).encoder.vocabulary)
    gc.collect()
    tracemalloc.start()
    try:
        while cache.evicted["turns"] <= 3 * cache.forest.turns:
            first = cache.evicted["rollouts"] + len(cache.rollouts)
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
