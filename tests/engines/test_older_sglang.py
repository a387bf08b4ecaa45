"""A worker like SGLang 0.5.16, which has no version spans and no `/ready`."""

import asyncio
import json

import pytest
import torch

from slime_router.cli import app
from tests.harness.oracle import trained
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import HOLD


@pytest.fixture
async def worker(rig):
    return await rig.worker(old=True, version="1")


def spans(row):
    return [(span["version"], span.get("through"), span["end"] - span["start"]) for span in row["weight_versions"]]


async def running(router, worker, *steps, **options):
    worker.say([300] * 20, HOLD, *steps)
    call = asyncio.ensure_future(router.send("Q", "s", **options))
    await until(lambda: any(len(generation.output) == 20 for generation in worker.scheduler.running))
    await asyncio.sleep(0.05)  # For a stream's events to arrive.
    return call


async def update_in_place(worker):
    await worker.http.post("/pause_generation", {"mode": "in_place"})
    await worker.http.post("/update_weight_version", {"new_version": "2", "abort_all_requests": False})
    await worker.http.post("/continue_generation", {})
    worker.released = True


@pytest.mark.sockets
async def test_a_reply_that_spans_an_update_trains_under_a_range(router, worker, tmp_path):
    call = await running(router, worker, [301] * 29)
    await update_in_place(worker)
    reply = (await call).ok
    [row] = await router.rows()
    assert (spans(row), trained(row)) == ([("1", "2", 50)], reply["output_ids"])
    assert spans(await router.retrieve("Q" + reply["text"])) == spans(row)
    assert await router.rows(max_staleness=0) == await router.rows(min_version="2") == []
    assert await router.rows(max_staleness=1) == [row]
    assert (await router.stats())["tokens_in_version_ranges"] == 50

    await router.reward(1, session_id="s", group_id=0)
    for name in ("slime", "verl"):
        await asyncio.to_thread(app, ["export", "--url", router.url, "--format", name, "--out", str(tmp_path / name)])
    assert torch.load(tmp_path / "slime")["samples"][0]["weight_versions"] == ["1", "2"]
    steps = json.loads((tmp_path / "verl").read_text())["extra_fields"]
    assert (steps["min_global_steps"], steps["max_global_steps"]) == (1, 2)


async def test_in_a_stream_only_the_event_after_the_update_is_a_range(router, worker):
    worker.delay = 0.003
    call = await running(router, worker, [301] * 29, stream=True)
    await update_in_place(worker)
    await call
    before, across, after = spans((await router.rows())[0])
    assert (before, across[:2], after[:2]) == (("1", None, 20), ("1", "2"), ("2", None))


@pytest.mark.parametrize("stream", [False, True])
async def test_an_abort_that_names_the_new_version_does_not_relabel_old_tokens(router, worker, stream):
    call = await running(router, worker, stream=stream)
    await worker.http.post("/update_weight_version", {"new_version": "2"})
    await call
    [row] = await router.rows()  # Which the oracle checks.
    assert (spans(row)[0][0], spans(row)[-1]) == ("1", ("2", None, 2))


async def test_between_synchronous_steps_versions_are_exact(router, worker):
    for version in "123":
        await worker.http.post("/update_weight_version", {"new_version": version})
        await asyncio.gather(*(router.generate("Q") for _ in range(8)))
    assert [spans(row) for row in await router.rows()] == [[(version, None, 2)] for version in "123" for _ in range(8)]


@pytest.mark.parametrize("mode", ["auto", "update"])
async def test_a_pause_whose_version_comes_later_is_resumed(rig, worker, mode):
    router = await rig.router(worker, on_abort=mode)
    call = await running(router, worker)
    await worker.http.post("/pause_generation", {})
    await until(lambda: next(iter(router.pipeline.served.fleet.workers.values())).paused or call.done())
    assert await router.states() == ["paused"]
    await worker.http.post("/update_weight_version", {"new_version": "2"})
    await worker.http.post("/continue_generation", {})
    assert finish((await call).ok) == "stop"
    assert spans((await router.rows())[0])[0] == ("1", None, 20)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("after_an_update", [False, True])
@pytest.mark.parametrize("mode", ["auto", "update"])
async def test_the_end_of_step_abort_is_returned(rig, old, after_an_update, mode):
    worker = await rig.worker(old=old, version="1")
    router = await rig.router(worker, on_abort=mode)
    worker.improvise = lambda generation: [" a", HOLD]
    calls = asyncio.gather(router.generate("Q"), router.generate("Q"))
    await until(lambda: sum(bool(one.output) for one in worker.scheduler.running) == 2)
    if after_an_update:
        await worker.http.post("/pause_generation", {})
        await until(lambda: worker.is_asked_to_go_on or calls.done())
        await worker.http.post("/update_weight_version", {"new_version": "2"})
        await worker.http.post("/continue_generation", {})
        await until(lambda: worker.running == 2 or calls.done())
    await worker.http.post("/abort_request", {"abort_all": True})
    assert (list(map(finish, await calls)), len(worker.received())) == (["abort"] * 2, 2 + 2 * after_an_update)


async def test_an_abort_through_the_router_frees_a_request_that_a_pause_holds(router, worker):
    call = await running(router, worker)
    await worker.http.post("/pause_generation", {})
    await until(lambda: worker.is_asked_to_go_on)
    (await router.post("/abort_request", {"abort_all": True})).ok
    assert finish((await asyncio.wait_for(call, 20)).ok) == "abort"


async def test_a_request_that_may_have_reached_a_restarted_worker_is_sent_again(router, worker):
    """The worker has caught up by the time that it is asked, so only a neighbour's failure gives it away."""
    worker.say(lambda: worker.set_version("default"), " stale", lambda: worker.set_version("1"), HOLD)
    call = asyncio.ensure_future(router.generate("Q", "s"))
    await until(lambda: any(generation.output for generation in worker.scheduler.running))
    worker.answer(b"")
    await router.generate("A neighbour")
    worker.released = True
    assert ((await call)["text"], (await router.stats())["worker_failures"]) == (" ok", 1)
    assert [spans(row) for row in await router.rows(session_id="s")] == [[("1", None, 2)]]
