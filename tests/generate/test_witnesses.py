"""Telling the end of a step from any other abort, on default flags."""

import asyncio

import pytest

from slime_router.generate import witnesses
from tests.harness.fakes import fake
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import ABORT, HOLD

CHAT, HI = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
ALL = {"abort_all": True}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(witnesses, "TOGETHER_SECONDS", 0.5)


def sampling(*workers):
    return sum(bool(one.output) for worker in workers for one in worker.scheduler.running)


async def running(router, *workers, count=1):
    """Each has the rid `job-N.`, and goes on with ` b` if it is resumed."""
    for worker in workers:
        worker.improvise = lambda generation: [" a", HOLD] if len(generation.prompt) == 1 else [" b"]
    calls = [asyncio.ensure_future(router.generate("Q", rid=f"job-{number}.")) for number in range(count)]
    await until(lambda: sampling(*workers) == count)
    return calls


async def results(calls):
    return [(reply["text"], finish(reply)) for reply in await asyncio.gather(*calls)]


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
async def test_abort_all_at_the_worker_is_returned_to_text_callers(rig, engine, count):
    front = await rig.worker() if engine == "sglang" else await fake(rig, engine)
    router, worker = await rig.router(front), getattr(front, "worker", front)
    calls = await running(router, worker, count=count)
    await rig.http(front.url).post("/abort_request" if engine == "sglang" else "/abort_requests", ALL)
    assert await results(calls) == [(" a", "abort")] * count
    assert len(worker.received()) == count


async def test_two_workers_with_one_request_each_are_witnesses_for_each_other(rig):
    workers = [await rig.worker(), await rig.worker()]
    calls = await running(await rig.router(*workers, policy="round_robin"), *workers, count=2)
    for worker in workers:
        await worker.http.post("/abort_request", ALL)
        await asyncio.sleep(0.05)
    assert await results(calls) == [(" a", "abort")] * 2


@pytest.mark.parametrize("order", [{"rid": "job-0."}, ALL])
async def test_the_only_request_is_resumed_once(router, worker, order):
    calls = await running(router, worker)
    await worker.http.post("/abort_request", order)
    assert await results(calls) == [(" a b", "stop")]


async def test_the_only_request_is_returned_at_its_second_abort(router, worker):
    worker.say(" a", ABORT)
    worker.say(" b", ABORT)
    assert await results([router.generate("Q")]) == [(" a b", "abort")]


async def test_requests_that_are_aborted_one_after_another_are_each_resumed(router, worker):
    for _ in range(3):
        worker.say(" a", ABORT)
        assert await results([router.generate("Q")]) == [(" a ok", "stop")]


@pytest.mark.parametrize(("count", "aborted", "age"), [(2, 1, 0), (8, 3, 0), (3, 2, 0.6)])
async def test_aborts_by_rid_end_no_step_while_others_go_on(router, worker, count, aborted, age):
    calls = await running(router, worker, count=count)
    await asyncio.sleep(age)
    for number in range(aborted):
        await worker.http.post("/abort_request", {"rid": f"job-{number}."})
    assert await results(calls[:aborted]) == [(" a b", "stop")] * aborted
    worker.released = True
    assert await results(calls[aborted:]) == [(" a", "stop")] * (count - aborted)


async def test_a_request_that_arrives_just_after_abort_all_does_not_hide_it(router, worker):
    calls = await running(router, worker, count=3)
    worker.awake.clear()
    worker.scheduler.abort()
    late = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: len(worker.received()) == 4)
    worker.awake.set()
    assert await results(calls) == [(" a", "abort")] * 3
    worker.released = True
    await late


async def test_a_chat_is_resumed_after_abort_all_and_is_a_witness(router, worker):
    calls = await running(router, worker)
    worker.say("One", HOLD)
    chat = asyncio.ensure_future(router.post(CHAT, HI))
    await until(lambda: sampling(worker) == 2)
    await worker.http.post("/abort_request", ALL)
    assert (await chat).ok["choices"][0]["message"]["content"] == "One b"
    assert await results(calls) == [(" a", "abort")]


@pytest.mark.parametrize("count", [1, 4])
async def test_an_update_that_aborts_and_then_loads_for_long_is_resumed(router, worker, monkeypatch, count):
    async def load_slowly(path):
        await asyncio.sleep(1.5)

    monkeypatch.setattr(worker.scheduler.engine, "load", load_slowly)
    calls = await running(router, worker, count=count)
    update = {"model_path": "new", "weight_version": "1", "abort_all_requests": True}
    (await worker.http.post("/update_weights_from_disk", update)).ok
    assert await results(calls) == [(" a b", "stop")] * count
    assert worker.last["extra_key"].endswith("-1")


async def test_a_reply_outlasts_any_number_of_updates(rig, worker):
    router = await rig.router(worker, max_attempts=2, on_abort="resume")
    for version in "123456":
        worker.say(" a", lambda version=version: worker.set_version(version), " b", ABORT)
    assert (await router.generate("Q"))["text"] == " a b" * 6 + " ok"
