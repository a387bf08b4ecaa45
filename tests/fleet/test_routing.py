"""Routing policies, data-parallel ranks, and prefill and decode pairs."""

import asyncio

import pytest
from starlette.responses import JSONResponse

from tests.harness.serving import until
from tests.harness.worker import HOLD

CHAT = "/v1/chat/completions"
SYSTEM = "<|im_start|>system\n" + "Be helpful. " * 100 + "<|im_end|>\n"


async def fleet(rig, count=4, **settings):
    workers = [await rig.worker() for _ in range(count)]
    return await rig.router(*workers, **settings), workers


async def rollout(router, name, turns, session=False, **fields):
    text = f"{SYSTEM}Task {name}:"
    for _ in range(turns):
        text += (await router.generate(text, name if session else None, rid=f"{name}.", **fields))["text"] + " more"


def places(workers, name):
    return {
        (worker.url, body.get("routed_dp_rank"))
        for worker in workers
        for body in worker.received()
        if body["rid"].startswith(f"{name}.")
    }


@pytest.mark.parametrize(("policy", "session"), [("cache_aware", False), ("consistent_hashing", True)])
async def test_a_rollout_stays_with_its_worker_and_rank_and_a_system_prompt_pulls_nothing(
    rig, policy, session, monkeypatch
):
    monkeypatch.setattr("slime_router.fleet.policy.SLOW_RATIO", 1e9)  # A busy test machine is not a slow worker.
    workers = [await rig.worker(info={"dp_size": 2}) for _ in range(2)]
    router, names = await rig.router(*workers, policy=policy), [f"r{number}" for number in range(48)]
    for first in range(0, 48, 8):
        await asyncio.gather(*(rollout(router, name, 4, session) for name in names[first : first + 8]))
    assert {len(places(workers, name)) for name in names} == {1}
    assert len(set().union(*(places(workers, name) for name in names))) == 4


@pytest.mark.parametrize(
    ("policy", "budget", "recent_replies", "shares"),
    [
        ("rollout_aware", 100, None, [0, 4]),
        ("rollout_aware", 2000, None, [2, 2]),
        ("rollout_aware", 2000, 50, [0, 4]),
        ("rollout_aware", 2000, 500, [2, 2]),
        ("rollout_aware", 100, 500, [0, 4]),
        ("cache_aware", 2000, 500, [0, 4]),
    ],
)
async def test_a_group_is_spread_if_its_replies_are_likely_long(rig, policy, budget, recent_replies, shares):
    router, workers = await fleet(rig, 2, policy=policy)
    for _ in range(100 if recent_replies else 0):
        router.pipeline.served.scheduler.turn_stats.note_reply(recent_replies)
    workers[0].improvise = workers[1].improvise = lambda generation: [HOLD]
    calls = asyncio.gather(*(router.generate([500] * 100, params={"max_new_tokens": budget}) for _ in range(4)))
    await until(lambda: sum(worker.running for worker in workers) == 4)
    assert sorted(worker.running for worker in workers) == shares
    workers[0].released = workers[1].released = True
    await calls


async def test_round_robin_takes_turns(rig):
    router, workers = await fleet(rig, policy="round_robin")
    await rollout(router, "r", 8)
    assert [len(worker.received()) for worker in workers] == [2] * 4


@pytest.mark.parametrize("policy", ["least_loaded", "cache_aware"])
async def test_load_follows_capacity(rig, policy):
    workers = [await rig.worker(max_running=size) for size in (100, 300)]
    router = await rig.router(*workers, policy=policy)
    workers[0].improvise = workers[1].improvise = lambda generation: [HOLD]
    calls = asyncio.gather(*(router.generate(f"Q{number}") for number in range(80)))
    await until(lambda: sum(worker.running for worker in workers) == 80)
    assert [worker.running for worker in workers] == [20, 60]
    workers[0].released = workers[1].released = True
    await calls


async def test_one_prompt_many_times_overflows_its_worker(rig):
    router, workers = await fleet(rig)
    for worker in workers:
        worker.improvise = lambda generation: [HOLD]
    calls = asyncio.gather(*(router.generate(SYSTEM) for _ in range(200)))
    await until(lambda: sum(worker.running for worker in workers) == 200)
    assert max(worker.running for worker in workers) < 80
    await router.post("/abort_request", {"abort_all": True})
    await calls


async def test_a_slow_worker_loses_new_and_pinned_rollouts(rig):
    router, workers = await fleet(rig)
    for worker in workers:
        worker.delay, worker.improvise = 0.01, lambda generation: [" a b c d e f g h"]
    workers[0].delay = 0.1
    await asyncio.gather(*(rollout(router, f"old{number}", 6) for number in range(8)))
    pinned = [body["rid"].partition(".")[0] for body in workers[0].received()]
    assert pinned
    assert all(len(places(workers, name)) > 1 for name in pinned)
    await asyncio.gather(*(rollout(router, f"new{number}", 1) for number in range(8)))
    assert len(workers[0].received()) == len(pinned)


@pytest.fixture
async def pair(rig):
    router, prefill, decode = await rig.router(), await rig.worker(), await rig.worker()
    (await router.post("/workers", {"url": prefill.url, "worker_type": "prefill", "bootstrap_port": 9123})).ok
    assert (await router.send("Q")).status == 503
    (await router.post("/workers", {"url": decode.url, "worker_type": "decode"})).ok
    return router, prefill, decode


async def test_a_pair_shares_a_room_and_the_decode_side_is_recorded(pair):
    router, prefill, decode = pair
    for _ in range(2):
        decode.say(" decoded")
        assert (await router.generate("Q"))["text"] == " decoded"
    await until(lambda: len(prefill.received()) == 2)
    rooms = [
        [(body["bootstrap_host"], body["bootstrap_port"], body["bootstrap_room"]) for body in worker.received()]
        for worker in (prefill, decode)
    ]
    assert rooms[0] == rooms[1]
    assert (rooms[0][0][:2], len(set(rooms[0]))) == (("127.0.0.1", 9123), 2)
    assert [decode.text(row["tokens"]) for row in await router.rows()] == ["Q decoded<|im_end|>"] * 2


@pytest.mark.parametrize("failing", [1, 2])
async def test_when_one_of_a_pair_fails_the_other_is_aborted(pair, failing):
    router, other = pair[0], pair[3 - failing]
    other.say(HOLD)
    pair[failing].answer({"error": "no memory"}, 500)
    assert (await router.send("Q")).json == {"error": "no memory"}
    await until(lambda: other.received("/abort_request") and not other.running)


async def test_what_passes_through_reaches_both_of_a_pair(pair):
    router, prefill, decode = pair
    decode.edit = lambda reply, generation: reply["meta_info"].update(input_token_logprobs=[])
    reply = await router.generate([5, 6, 7], params={"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0)
    assert [token for _, token, _ in reply["meta_info"]["input_token_logprobs"]] == [5, 6, 7]
    prefill.routes[CHAT] = decode.routes[CHAT] = JSONResponse({"choices": []})
    assert (await router.post(CHAT, {"input_ids": [5], "messages": []})).ok == {"choices": []}
    await until(lambda: prefill.received(CHAT))
    for path in ("/generate", CHAT):
        assert prefill.received(path)[0]["bootstrap_room"] == decode.received(path)[0]["bootstrap_room"]
    decode.say(HOLD)
    prefill.answer({"error": "no memory"}, 500)
    assert (await router.send("Q", session_params={"id": "x"})).status == 500


async def test_attention_data_parallel_ranks_are_used(rig):
    worker = await rig.worker(info={"dp_size": 1, "attn_dp_size": 2})
    router = await rig.router(worker, policy="consistent_hashing")
    await asyncio.gather(*(router.generate("Q", f"s{number}") for number in range(16)))
    assert {body["routed_dp_rank"] for body in worker.received()} == {0, 1}


@pytest.mark.parametrize(("path", "body"), [("/generate", {"text": "Q"}), ("/v1/completions", {"prompt": "Q"})])
async def test_the_routing_key_reaches_both_workers(pair, path, body):
    router, *workers = pair
    (await router.post(path, body, {"X-SMG-Routing-Key": "key-1"})).ok
    await until(lambda: all(worker.received() for worker in workers))
    sent = [headers for worker in workers for called, _, headers in worker.calls if called == "/generate"]
    assert [headers.get(b"x-smg-routing-key") for headers in sent] == [b"key-1"] * 2
