"""Telling the end of a step from any other abort, on default flags."""

import asyncio

import pytest

from slime_router.generate import execute, sentinels
from slime_router.generation import PROBE_PREFIX
from tests.harness.fakes import fake
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import ABORT, HOLD


async def running(router, worker, count=1, **options):
    worker.improvise = lambda generation: [" a", HOLD] if len(generation.prompt) == 1 else [" b"]
    calls = asyncio.gather(*(router.generate("Q", **options) for _ in range(count)))
    await until(lambda: sum(bool(one.output) for one in worker.scheduler.running) == count)
    await until(lambda: worker.scheduler.sentinels)
    return calls


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
async def test_abort_all_at_the_worker_is_returned_to_text_callers(rig, engine, count):
    front = await rig.worker() if engine == "sglang" else await fake(rig, engine)
    router, worker = await rig.router(front), getattr(front, "worker", front)
    calls = await running(router, worker, count)
    await rig.http(front.url).post("/abort_request" if engine == "sglang" else "/abort_requests", {"abort_all": True})
    assert [(reply["text"], finish(reply)) for reply in await calls] == [(" a", "abort")] * count
    assert len(worker.received()) == count


async def test_the_abort_of_the_only_request_is_resumed(router, worker):
    calls = await running(router, worker, rid="job")
    await worker.http.post("/abort_request", {"rid": "job"})
    assert [reply["text"] for reply in await calls] == [" a b"]


async def test_a_chat_is_resumed_even_after_abort_all(router, worker):
    worker.say("One", HOLD)
    call = asyncio.ensure_future(router.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}))
    await until(lambda: any(one.output for one in worker.scheduler.running))
    assert not worker.scheduler.sentinels
    await worker.http.post("/abort_request", {"abort_all": True})
    assert (await call).ok["choices"][0]["message"]["content"] == "One ok"


async def test_a_sentinel_that_falls_late_still_ends_what_was_resumed(router, worker, monkeypatch):
    monkeypatch.setattr(execute, "PATIENCE_SECONDS", 0)
    worker.say(" a", ABORT)
    worker.say(" b", HOLD)
    call = asyncio.ensure_future(router.generate("Q"))
    await until(lambda: len(worker.received()) == 2 and any(one.output for one in worker.scheduler.running))
    worker.scheduler.abort(PROBE_PREFIX)
    assert ((await call)["text"], finish(await call)) == (" a b", "abort")


async def test_an_update_that_aborts_and_then_loads_for_long_is_resumed(router, worker, monkeypatch):
    async def load_slowly(path):
        await asyncio.sleep(1.5)

    monkeypatch.setattr(worker.scheduler.engine, "load", load_slowly)
    calls = await running(router, worker)
    update = {"model_path": "new", "weight_version": "1", "abort_all_requests": True}
    (await worker.http.post("/update_weights_from_disk", update)).ok
    assert [reply["text"] for reply in await calls] == [" a b"]
    assert worker.last["extra_key"].endswith("-1")


async def test_a_reply_outlasts_any_number_of_updates(rig, worker):
    router = await rig.router(worker, max_attempts=2, on_abort="resume")
    for version in "123456":
        worker.say(" a", lambda version=version: worker.set_version(version), " b", ABORT)
    assert (await router.generate("Q"))["text"] == " a b" * 6 + " ok"


@pytest.mark.parametrize("ending", ["finish", "abort through the router"])
@pytest.mark.parametrize("stream", [False, True])
async def test_the_last_reply_finds_its_worker_without_a_sentinel(router, worker, monkeypatch, stream, ending):
    monkeypatch.setattr(sentinels, "LINGER_SECONDS", 0.2)
    worker.say(" a", HOLD)
    call = asyncio.ensure_future(router.send("Q", stream=stream, rid="job"))
    await until(lambda: worker.scheduler.sentinels and any(one.output for one in worker.scheduler.running))
    if ending == "finish":
        worker.released = True
    else:
        await router.post("/abort_request", {"rid": "job"})
    assert (await call).status == 200
    assert not worker.scheduler.sentinels


async def test_control_waits_for_the_sentinel_of_a_client_that_left(router, worker, monkeypatch):
    monkeypatch.setattr(sentinels, "LINGER_SECONDS", 0.5)
    (await running(router, worker)).cancel()
    await until(lambda: router.pipeline.served.sentinels._leaving)
    assert (await router.post("/flush_cache")).status == 200
    assert not worker.scheduler.sentinels


async def test_a_reply_does_not_wait_for_a_sentinel_that_others_need(router, worker, monkeypatch):
    monkeypatch.setattr(sentinels, "LINGER_SECONDS", 3600)
    monkeypatch.setattr(sentinels, "STAND_DOWN_SECONDS", 3600)
    calls = await running(router, worker)
    assert (await router.generate("Another question"))["text"] == " b"
    monkeypatch.undo()
    worker.released = True
    await calls


async def test_a_reply_does_not_wait_for_a_sentinel_that_another_job_left(router, worker, monkeypatch):
    monkeypatch.setattr(sentinels, "LINGER_SECONDS", 3600)
    (await running(router, worker)).cancel()
    await until(lambda: router.pipeline.served.sentinels._leaving)
    monkeypatch.setattr(sentinels, "STAND_DOWN_SECONDS", 3600)
    assert (await router.generate(worker.ids("Ids need no sentinel")))["text"] == " b"
    monkeypatch.setattr(sentinels, "STAND_DOWN_SECONDS", 0)


async def test_a_reply_does_not_wait_for_a_sentinel_that_a_pause_holds(router, worker, monkeypatch):
    calls = await running(router, worker, rid="job")
    monkeypatch.setattr(sentinels, "STAND_DOWN_SECONDS", 3600)
    (await router.post("/pause_generation", {"mode": "in_place"})).ok
    [(rid, aborted)] = worker.scheduler.sentinels.items()
    worker.scheduler.sentinels[rid] = asyncio.Event()  # An abort misses a request that a pause is holding.
    await router.post("/abort_request", {"rid": "job"})
    assert [finish(reply) for reply in await calls] == ["abort"]
    assert list(worker.scheduler.sentinels) == [rid]
    aborted.set()


async def test_a_sentinel_whose_abort_came_too_early_is_aborted_again_and_not_hung_up_on(router, worker):
    calls = await running(router, worker)
    [(rid, aborted)] = worker.scheduler.sentinels.items()
    missed = worker.scheduler.sentinels[rid] = asyncio.Event()
    worker.released = True
    await missed.wait()
    worker.scheduler.sentinels[rid] = aborted
    await calls
    await until(lambda: not worker.scheduler.sentinels)
    assert aborted.is_set()
