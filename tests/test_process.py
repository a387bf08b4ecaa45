"""The router as a process: starting, failing to start, and stopping."""

import asyncio
import gc
import os
import resource
import subprocess
import sys
import threading
import weakref
from itertools import count, pairwise, product
from types import SimpleNamespace

import aiohttp
import psutil
import pytest

from slime_router.cli import launch
from slime_router.core.pacing import Pacer
from slime_router.server import process as tuning
from tests.harness import models
from tests.harness.rig import finish
from tests.harness.serving import until
from tests.harness.worker import HOLD


@pytest.fixture
async def worker(rig):
    return await rig.worker(models.letters())


async def serve(rig, *flags, **options):
    process = rig.enter_context(launch.slime_router("serve", *flags, **options))
    await asyncio.to_thread(process.wait)
    return process, rig.http(process.url)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["serve", "--hf-checkpoint", "/no/such/model"], "/no/such/model"),
        (["serve", "--port", "BUSY"], "cannot listen"),
        (["serve", "--max-attempts", "0"], "--max-attempts"),
        (["serve", "--worker-urls", "ftp://127.0.0.1"], "not a worker URL"),
        (["serve", "--chat-template", "/no/such/file"], "--chat-template"),
        (["worker", "--engine", "echo", "--model", "/no/such/model"], "/no/such/model"),
        (["export", "--out", "x", "--data-dir", "/no/such/folder"], "no store"),
        (["verify", "/no/such/file", "--model", "x"], "no file"),
    ],
)
@pytest.mark.slow
async def test_a_failure_is_one_clear_line(worker, flags, cause):
    if flags[0] in ("serve", "worker") and "BUSY" not in flags:
        flags = [*flags, "--port", "0"]
    command = [sys.executable, "-m", "slime_router", *(flag.replace("BUSY", str(worker.served.port)) for flag in flags)]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)
    [line] = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (1, True)


@pytest.mark.slow
async def test_the_first_export_imports_nothing_on_the_event_loop(rig, worker):
    process, router = await serve(rig, "--worker-urls", worker.url, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    await router.generate("Q:")
    before = process.log().count("import time:")
    assert len(await router.rows()) == 1
    assert process.log().count("import time:") == before > 0


@pytest.mark.slow
async def test_flags_come_from_the_environment_and_no_extra_is_imported(rig, worker):
    other = await rig.worker(models.letters())
    settings = {"SLIME_ROUTER_WORKER_URLS": f"{worker.url} {other.url}", "SLIME_ROUTER_API_KEY": "key"}
    process, router = await serve(rig, env=os.environ | settings)
    assert (await router.send("Q")).status == 401
    for _ in range(2):
        await router.generate(f"Q{_}", headers={"x-api-key": "key"})
    assert len(worker.received()) == len(other.received()) == 1
    libraries = " ".join(part.path for part in psutil.Process(process.child.pid).memory_maps())
    assert not any(f"/{name}/" in libraries for name in ("torch", "ray", "pyarrow"))


@pytest.mark.slow
async def test_sigterm_drains_up_to_its_deadline_and_stores_what_there_is(rig, worker, tmp_path):
    process, router = await serve(rig, "--worker-urls", worker.url, "--data-dir", tmp_path, "--drain-timeout", 2)
    worker.improvise = lambda generation: ["a", HOLD, "b"]
    calls = asyncio.gather(router.generate("slow", "slow"), router.generate("quick", "quick"))
    await until(lambda: worker.running == 2)
    process.child.terminate()
    await until(
        lambda: not any(found.status == "LISTEN" for found in psutil.Process(process.child.pid).net_connections())
    )
    with pytest.raises(aiohttp.ClientError):
        await router.get("/health")
    [quick] = [generation for generation in worker.scheduler.running if len(generation.prompt) == len("quick")]
    worker.scheduler._state[quick][0].popleft()
    assert [(reply["text"], finish(reply)) for reply in await calls] == [("a", "abort"), ("ab", "stop")]
    assert await asyncio.to_thread(process.child.wait) == 0
    rows = await (await rig.router(worker, data_dir=str(tmp_path))).rows()
    assert {row["session_id"]: row["status"] for row in rows} == {"slow": "aborted", "quick": "completed"}


@pytest.mark.slow
async def test_our_own_server_sees_a_client_leave(rig, worker):
    _, router = await serve(rig, "--worker-urls", worker.url)
    await router.generate("The connection of this one is kept, and used again.")
    worker.improvise = lambda generation: [HOLD]
    for size, stream in product((1, 30_000), (False, True)):  # A long body makes the server pause its reading.
        call = asyncio.ensure_future(router.send([10] * size, stream=stream))
        await until(lambda: worker.running)
        call.cancel()
        await until(lambda: not worker.running)
    assert (len(worker.received("/abort_request")), (await router.stats())["disconnects"]) == (4, 4)


@pytest.fixture
def no_automatic_collection(small_heap):
    """As under steady load."""
    gc.disable()
    yield
    gc.enable()


def old_cycle():
    cycle = threading.Event()
    cycle.itself = cycle
    gc.collect()
    return weakref.ref(cycle)


async def test_the_server_frees_cycles_that_outlived_a_collection(no_automatic_collection):
    alive = old_cycle()
    assert alive() is not None
    collecting = asyncio.ensure_future(tuning.collect_garbage())
    await asyncio.sleep(0)
    collecting.cancel()
    assert alive() is None


@pytest.mark.parametrize(("cost", "wait"), [(0.01, 5), (0.4, 200)])
def test_a_costly_full_collection_puts_off_the_next(no_automatic_collection, monkeypatch, cost, wait):
    monkeypatch.setattr(tuning, "time", SimpleNamespace(thread_time=count(0, cost).__next__))
    collector = tuning.Collector()
    collector.tick(0)
    alive = old_cycle()
    collector.tick(wait - 1)
    assert alive() is not None
    collector.tick(wait + 1)
    assert alive() is None


def test_garbage_that_made_a_collection_costly_does_not_put_off_the_next(no_automatic_collection, monkeypatch):
    monkeypatch.setattr(tuning, "time", SimpleNamespace(thread_time=count(0, 0.4).__next__))
    collector = tuning.Collector()
    collector.tick(0)
    cycles = [[] for _ in range(4 * tuning.MAX_GARBAGE)]
    cycles[0].append(cycles)
    del cycles
    collector.tick(200)
    alive = old_cycle()
    collector.tick(240)
    assert alive() is not None
    collector.tick(251)
    assert alive() is None


def limit_files(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
async def test_a_low_file_limit_is_raised_for_4096_requests(rig):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= hard < 10_000:
        pytest.skip("needs a hard limit of 10,000 open files")
    limit_files(10_000, hard)()
    worker = await rig.worker(models.letters(), max_running=4096, delay=0.05)
    _, router = await serve(rig, "--worker-urls", worker.url, preexec_fn=limit_files(1024, hard))
    worker.improvise = lambda generation: [HOLD]
    calls = asyncio.gather(*(router.generate([1]) for _ in range(4096)))
    await until(lambda: worker.running == 4096, 100)
    assert (await router.get("/health")).status == 200
    (await router.post("/abort_request", {"abort_all": True})).ok
    assert set(map(finish, await calls)) == {"abort"}


@pytest.mark.parametrize(("flags", "soft_limit"), [([], 2048), (["--no-process-tuning"], 1024)])
@pytest.mark.slow
async def test_process_tuning_can_be_turned_off(rig, flags, soft_limit):
    process, _ = await serve(rig, *flags, preexec_fn=limit_files(1024, 2048))
    assert resource.prlimit(process.child.pid, resource.RLIMIT_NOFILE) == (soft_limit, 2048)


@pytest.mark.slow
async def test_a_file_limit_that_cannot_be_raised_is_warned_of(rig):
    process, _ = await serve(rig, preexec_fn=limit_files(1024, 1024))
    assert "ulimit -Hn" in process.log()


async def test_a_burst_of_work_is_spread_over_rounds_of_the_loop_in_order():
    pacer, done = Pacer(), []

    async def step(number):
        await pacer.step(10)
        done.append(number)

    steps, counts = asyncio.gather(*map(step, range(200))), [0]
    while not steps.done():
        await asyncio.sleep(0)
        counts.append(len(done))
    assert done == list(range(200))
    assert max(later - earlier for earlier, later in pairwise(counts)) == Pacer.STEPS_PER_ROUND


async def test_long_prompts_do_not_hold_up_a_small_one(rig, monkeypatch):
    router, release = await rig.router(await rig.worker()), threading.Event()
    encoder = router.pipeline.served.model.encoder
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda text: (len(text) < 99 or release.wait(30)) and encode(text))
    long = asyncio.gather(*(router.generate(str(number) + " word" * 128_000) for number in range(8)))
    await until(lambda: len(router.pipeline.in_flight) == 8)
    assert (await router.generate("Q"))["text"] == " ok"
    assert len(router.pipeline.in_flight) == 8
    release.set()
    assert [reply["meta_info"]["prompt_tokens"] for reply in await long] == [128_001] * 8


def test_a_port_that_nobody_listens_on_yet_is_not_given_out_again(monkeypatch):
    monkeypatch.setattr(launch, "PORTS", range(launch.PORTS.stop, launch.PORTS.stop + 200))
    ports = [launch.free_port() for _ in range(60)]
    assert len(set(ports)) == len(ports)
