"""More requests than the router has files for."""

import asyncio
import errno
import resource

import pytest

from slime_router.cli import launch
from slime_router.core import open_files
from slime_router.core.children import python_command
from slime_router.server import http_protocol
from slime_router.web import connection
from tests.harness.serving import until
from tests.harness.worker import HOLD

pytestmark = pytest.mark.sockets


@pytest.mark.slow
async def test_those_that_run_finish_and_the_others_get_429(rig, worker):
    worker.improvise = lambda generation: [HOLD]
    command = [
        "sh",
        "-c",
        'ulimit -n 1000; exec "$@"',
        "sh",
        *python_command("slime_router", "serve", "--worker-urls", worker.url),
    ]
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2000, "the test's own clients need them"
    with launch.Process(command) as process:
        router = rig.http((await asyncio.to_thread(process.wait)).url)
        running = [asyncio.ensure_future(router.send([500 + number])) for number in range(250)]
        await until(lambda: len(worker.received()) == 250, 60)
        more = [asyncio.ensure_future(router.send([900 + number])) for number in range(700)]
        await until(lambda: sum(call.done() for call in more) + len(worker.received()) == 950, 60)
        assert (await router.get("/health")).ok
        worker.released = True
        assert {answer.status for answer in await asyncio.gather(*running)} == {200}
        refused = [answer for answer in await asyncio.gather(*more) if answer.status != 200]
        assert (len(refused), {answer.status for answer in refused}, "open files" in refused[0].message) == (
            558,
            {429},
            True,
        )
        assert (await router.states(), (await router.stats())["worker_failures"]) == (["healthy"], 0)
        assert len(process.log()) < 5000


async def test_room_is_made_from_idle_connections_and_not_from_one_that_has_yet_to_ask(router, monkeypatch):
    async def ask(reader, writer):
        writer.write(b"GET /health HTTP/1.1\r\nhost: h\r\n\r\n")
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200")

    port = int(router.url.rpartition(":")[2])
    slow, idle = [await asyncio.open_connection("127.0.0.1", port) for _ in range(2)]
    await ask(*idle)
    monkeypatch.setattr(http_protocol, "IDLE_SECONDS", 0)
    monkeypatch.setattr(open_files, "most_clients", lambda: 3)
    last = await asyncio.open_connection("127.0.0.1", port)
    assert await idle[0].read() == b""
    await ask(*slow)
    for _, writer in (slow, idle, last):
        writer.close()


@pytest.mark.parametrize("lasts", [False, True])
async def test_running_out_is_not_the_workers_fault(router, worker, monkeypatch, lasts):
    monkeypatch.setattr(open_files, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(connection, "KEEPALIVE_SECONDS", 0)  # Else a health check's idle connection would serve.
    loop, refusals = asyncio.get_running_loop(), iter(range(10**6 if lasts else 2))
    connect = loop.create_connection

    async def short_of_files(*arguments, **options):
        if worker.served.port in arguments and next(refusals, None) is not None:
            raise OSError(errno.EMFILE, "Too many open files")
        return await connect(*arguments, **options)

    monkeypatch.setattr(loop, "create_connection", short_of_files)
    answer = await router.send([500])
    assert (answer.status, b"open files" in answer.content) == ((503, True) if lasts else (200, False))
    assert (await router.states(), (await router.stats())["worker_failures"]) == (["healthy"], 0)


async def test_an_agent_that_is_refused_for_load_is_not_at_fault(rig, worker):
    router = await rig.router(worker, max_in_flight=1)
    await router.generate("Q", "s", params={"max_new_tokens": 1})
    assert (await router.send("Q", "s", params={"n": 2})).status == 429
    assert (await router.fail("s", policy_reward=0))["fault"] == "infrastructure"
