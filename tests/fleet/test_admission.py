"""Waiting for room in a KV cache, on default flags."""

import asyncio
from itertools import count

import pytest

from slime_router import Runner
from slime_router.core.sharding import shard_of
from slime_router.fleet import policy, scheduler
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import ABORT, HOLD

CAPACITY = 1000
_firsts = count(500)


@pytest.fixture(autouse=True)
def one_is_enough(request, monkeypatch):
    """So that a single request can fill a cache. The tests of aborts keep the default, which they depend on."""
    if "abort" not in request.node.originalname:
        monkeypatch.setattr(policy, "WITNESSES", 1)


def task(length):
    return [next(_firsts)] * length


async def crowded(rig, workers=1, shards=1, **options):
    """A router that has seen rollouts go on after a minute, on workers that hold every reply until it is released."""
    settings = options.pop("settings", {})
    info = {"max_total_num_tokens": CAPACITY} | options
    fleet = [await rig.worker(info=info) for _ in range(workers)]
    routers = await rig.shards(fleet[0], shards, **settings) if shards > 1 else [await rig.router(*fleet, **settings)]
    for worker in fleet:
        worker.improvise = lambda generation: [HOLD, " ok"]
    for router in routers:
        for _ in range(500):
            router.pipeline.served.scheduler.turn_stats.note_turn(60)
    return routers[0], *fleet, *routers[1:]


def waiting(router):
    return len(router.pipeline.served.scheduler.waiting)


async def start(router, *prompts, **options):
    """One after another, each until it runs or waits."""
    calls = []
    for prompt in prompts:
        before = len(router.pipeline.in_flight)
        calls.append(asyncio.ensure_future(router.generate(prompt, **options)))
        await until(lambda: sum(bool(job.attempt) for job in router.pipeline.in_flight) + waiting(router) > before)  # noqa: B023
    return calls


async def release(workers, calls):
    for worker in workers:
        worker.released = True
    replies = await asyncio.gather(*calls)
    for worker in workers:
        worker.released = False
    return replies


async def test_a_rollout_waits_for_room_and_a_resident_does_not(rig):
    router, worker = await crowded(rig)
    resident = task(400)
    [reply] = await release([worker], await start(router, resident))
    calls = await start(router, task(300), task(300))
    assert (waiting(router), (await router.stats())["waiting"]) == (1, 1)
    calls += await start(router, [*resident, *reply["output_ids"], 198])
    await until(lambda: worker.running == 2)
    assert waiting(router) == 1
    assert [finish(reply) for reply in await release([worker], calls)] == ["stop"] * 3, "no worker idles"
    assert (await router.stats())["admission_waits"] == 1
    assert b"slime_router_admission_wait_ms_total" in (await router.get("/metrics")).content


@pytest.mark.parametrize("how", ["reward", "delete", "idle"])
async def test_a_rollout_that_has_ended_makes_room(rig, how):
    router, worker = await crowded(rig)
    await release([worker], await start(router, task(400), session="s"))
    calls = await start(router, task(300), task(300))
    assert waiting(router) == 1
    if how == "reward":
        await router.reward(1, session_id="s")
    elif how == "delete":
        await router.request("DELETE", "/sessions/s")
    else:
        router.pipeline.served.scheduler.turn_stats.longest_gap = 0.01
    await until(lambda: worker.running == 2)
    await release([worker], calls)


async def test_a_shared_prefix_counts_once_and_each_rank_and_worker_has_its_own_room(rig):
    router, worker = await crowded(rig)
    system = task(600)
    calls = await start(router, *(system + task(5) for _ in range(3)), system, system)
    assert waiting(router) == 0
    await release([worker], calls)

    router, *workers = await crowded(rig, workers=2, dp_size=2)
    calls = await start(router, *(task(500) for _ in range(5)))
    assert waiting(router) == 1
    await until(lambda: [worker.running for worker in workers] == [2, 2])
    assert [sorted(body["routed_dp_rank"] for body in worker.received()) for worker in workers] == [[0, 1]] * 2
    await release(workers, calls)


async def test_shards_share_a_cache(rig):
    first, worker, second = await crowded(rig, shards=2)
    names = [[name for name in map(str, range(20)) if shard_of(name, 2) == shard] for shard in range(2)]
    calls = await start(first, task(600), session=names[0][0])
    await until(lambda: any(cache.elsewhere for cache in second.pipeline.served.scheduler.residency.caches.values()))
    for name in names[1][:2]:
        calls += await start(second, task(300), session=name)
    assert waiting(second) == 1
    await release([worker], calls)


@pytest.mark.parametrize("through_router", [False, True])
@pytest.mark.parametrize("mode", ["return", "update"])
async def test_abort_all_drains_what_waits_in_the_router(rig, mode, through_router):
    router, *workers = await crowded(rig, workers=2, settings={"on_abort": mode})
    calls = await start(router, *(task(300) for _ in range(10)))
    await until(lambda: sum(worker.running for worker in workers) == 4)
    for target in [router] if through_router else [worker.http for worker in workers]:
        (await target.post("/abort_request", {"abort_all": True})).ok
    assert [finish(reply) for reply in await asyncio.gather(*calls)] == ["abort"] * 10
    await until(lambda: not any(worker.running for worker in workers))


async def test_an_abort_of_one_request_or_for_an_update_drains_nothing(rig):
    router, worker = await crowded(rig, settings={"on_abort": "update"})
    [first] = await start(router, task(250), rid="first")
    calls = await start(router, task(250), task(250), task(700))
    await until(lambda: worker.running == 3)
    await worker.http.post("/abort_request", {"rid": "first"})
    assert (finish(await first), waiting(router)) == ("abort", 1)
    await worker.scheduler.pause("abort")
    await until(lambda: worker.is_asked_to_go_on)
    worker.scheduler.carry_on()
    assert [finish(reply) for reply in await release([worker], calls)] == ["stop"] * 3


async def test_a_client_that_leaves_leaves_the_queue_and_nobody_waits_for_ever(rig, monkeypatch):
    router, worker = await crowded(rig)
    running, leaving, staying = await start(router, task(700), task(300), task(300))
    leaving.cancel()
    await until(lambda: waiting(router) == 1)
    monkeypatch.setattr(scheduler, "LONGEST_WAIT_SECONDS", 0.05)
    await until(lambda: worker.running == 2)
    await release([worker], [running, staying])
    assert len(worker.received()) == 2


async def test_when_its_worker_dies_a_waiting_request_is_told(rig):
    router, worker = await crowded(rig)
    calls = [asyncio.ensure_future(router.send(task(700))) for _ in range(3)]
    await until(lambda: waiting(router) == 2)
    await worker.die()
    assert [answer.status for answer in await asyncio.gather(*calls)] == [503] * 3


async def test_single_turns_never_wait(rig):
    worker = await rig.worker(info={"max_total_num_tokens": CAPACITY})
    router = await rig.router(worker)
    worker.improvise = lambda generation: [HOLD]
    calls = await start(router, *(task(700) for _ in range(5)))
    assert waiting(router) == 0
    await release([worker], calls)


async def test_with_room_to_spare_it_places_as_cache_aware_does(rig):
    workers, placed = [await rig.worker() for _ in range(3)], []
    for name in ("cache_aware", "rollout_aware"):
        router, prompts = await rig.router(*workers, policy=name), [[500 + number // 2] * 9 for number in range(8)]
        for _ in range(3):
            for prompt in prompts:
                prompt += [*(await router.generate(prompt))["output_ids"], 198]
        placed.append([[turn.worker for turn in rollout.turns.values()] for rollout in router.cache.rollouts.values()])
    assert placed[0] == placed[1]


@pytest.mark.parametrize("updates_first", [False, True])
@pytest.mark.parametrize("as_text", [False, True])
async def test_abort_all_reaches_hundreds_that_wait_for_a_cache_that_holds_one(rig, updates_first, as_text):
    router, worker = await crowded(rig, settings={"on_abort": "auto" if as_text else "update"})
    prompts = [f"{number}" + " a" * 700 if as_text else task(700) for number in range(200)]
    calls = asyncio.gather(*map(router.generate, prompts))
    await until(lambda: (waiting(router), worker.running) == (198, 2))
    if updates_first:
        (await worker.http.post("/update_weight_version", {"new_version": "1"})).ok
        await until(lambda: (len(worker.received()), waiting(router), worker.running) == (4, 198, 2))
    (await worker.http.post("/abort_request", {"abort_all": True})).ok
    assert (list(map(finish, await calls)), len(worker.received())) == (["abort"] * 200, 2 + 2 * updates_first)


async def test_one_aborted_request_ends_no_other_though_the_cache_holds_only_one(rig):
    router, worker = await crowded(rig)
    [first] = await start(router, task(700), rid="first")
    calls = await start(router, *(task(700) for _ in range(20)))
    await worker.http.post("/abort_request", {"rid": "first"})
    assert finish(await first) == "abort"
    assert [finish(reply) for reply in await release([worker], calls)] == ["stop"] * 20


async def test_a_stream_that_nobody_reads_loses_its_place(rig, monkeypatch):
    monkeypatch.setattr(scheduler, "UNREAD_SECONDS", 0.05)
    router, worker = await crowded(rig, settings={"stream_interval": 1})
    worker.say([500] * 3000)  # Each event repeats all before it, so the buffers soon fill.
    body = {"input_ids": task(700), "stream": True, "return_logprob": True, "sampling_params": {"max_new_tokens": 3000}}
    async with rig.session.post(f"{router.url}/generate", json=body):
        calls = await start(router, task(700))
        await until(lambda: len(worker.received()) == 2, 60)
        await release([worker], calls)


async def test_short_prompts_overtake_a_long_one_but_not_for_ever(rig):
    router, worker = await crowded(rig)
    calls = await start(router, task(300), task(520))
    assert waiting(router) == 1
    for length, runs in ((200, True), (200, True), (10, True), (111, False)):
        before = waiting(router)
        worker.say(" done")
        call = asyncio.ensure_future(router.generate(task(length), session=f"s{len(calls)}"))
        if runs:
            await call
            await router.reward(1, session_id=f"s{len(calls)}")
        else:
            await until(lambda: waiting(router) > before)  # noqa: B023
        calls.append(call)
    await release([worker], calls)


@pytest.mark.parametrize(("earlier_try", "first_to_go"), [("long", 0), ("none", 1), ("cut short", 1)])
async def test_a_task_that_ran_long_before_goes_first_unless_steps_are_cut_short(rig, earlier_try, first_to_go):
    router, worker = await crowded(rig)
    prompts = [task(100), task(110)]
    if earlier_try != "none":
        worker.say([500] * 400)
        await router.generate(prompts[0], session="earlier", sampling_params={"max_new_tokens": 500})
        await router.reward(1, session_id="earlier")
    if earlier_try == "cut short":
        worker.say([500, ABORT])
        assert finish(await router.generate(task(5))) == "abort"
    replies = await release([worker], await start(router, *prompts))

    hog = task(20)
    [reply] = await release([worker], await start(router, hog))
    calls = await start(router, hog + reply["output_ids"] + [198] * 950)  # It grows, and sets the others aside.
    calls += await start(
        router, *(one + reply["output_ids"] + [198] for one, reply in zip(prompts, replies, strict=True))
    )
    line = sorted(router.pipeline.served.scheduler.waiting, key=lambda lease: lease.order)
    assert [lease.length < 110 for lease in line] == [first_to_go == 0, first_to_go == 1]
    await release([worker], calls)


async def test_a_pause_explains_an_abort_though_other_requests_go_on(rig):
    router, worker = await crowded(rig, settings={"on_abort": "update"})
    calls = [*await start(router, task(700), rid="first"), *await start(router, task(700), task(700))]
    await until(lambda: worker.running == 2)
    await worker.scheduler.pause("retract")
    await worker.http.post("/abort_request", {"rid": "first"})
    await until(lambda: router.pipeline.stats.value("resumes"))
    worker.scheduler.carry_on()
    assert [finish(reply) for reply in await release([worker], calls)] == ["stop"] * 3


@pytest.mark.parametrize("timer", ["router", "runner"])
async def test_waiting_for_room_does_not_count_toward_a_timeout(rig, timer):
    async def agent(episode):
        await router.generate(task(600), episode.session_id)
        return 1

    router, worker = await crowded(rig)
    first = await start(router, task(600), session="first")
    if timer == "router":
        await router.open("s", timeout=1, timeout_reward=0)
        waits = asyncio.ensure_future(router.generate(task(600), "s"))
    else:
        waits = asyncio.ensure_future(Runner([{"prompt": "Q"}], agent, url=router.url, group_size=1, timeout=1).run())
    await until(lambda: waiting(router))
    await asyncio.sleep(2)
    worker.released = True
    await asyncio.gather(*first)
    await router.reward(1, session_id="first", delivered=True, train=False)
    await waits
    if timer == "router":
        await router.reward(1, session_id="s")
    assert [(row["reward"], row["outcome"]) for row in await router.rows()] == [(1, "rewarded")]


async def test_a_prompt_that_only_repeats_a_finished_rollout_is_admitted_and_evicted(rig):
    router, worker = await crowded(rig)
    worker.released = True
    reply = await router.generate(prompt := task(100), "s")
    await router.reward(1, session_id="s")
    await router.generate(prompt + reply["output_ids"], "s")
    assert (await router.request("DELETE", "/sessions/s")).ok["deleted"]


@pytest.mark.parametrize(("weights_change", "shrinks"), [(None, True), ("between turns", False), ("in a turn", False)])
async def test_an_eviction_lowers_the_capacity_unless_new_weights_explain_it(rig, weights_change, shrinks):
    router, worker = await crowded(rig)
    worker.edit = lambda reply, generation: reply["meta_info"].update(cached_tokens=1)
    prompt = task(50)
    for turn in range(3):
        calls = await start(router, prompt, session="s")
        await until(lambda: worker.running)
        if (turn, weights_change) == (1, "in a turn"):
            worker.set_version("1")
        [reply] = await release([worker], calls)
        if (turn, weights_change) == (1, "between turns"):
            worker.set_version("1")
        prompt = prompt + reply["output_ids"] + [198] * 50
    served = router.pipeline.served
    [joined] = served.fleet.workers.values()
    assert (served.scheduler.capacity(joined, None) < CAPACITY) == shrinks
