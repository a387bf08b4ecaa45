"""The connection that carries generations, against servers that write raw bytes."""

import asyncio
import gc
import ssl
import weakref
from contextlib import asynccontextmanager, suppress

import pytest

from slime_router.web.connection import BUFFER_BYTES, ConnectionPool
from slime_router.web.reading import read_body
from tests.harness.serving import until

pytestmark = pytest.mark.sockets

OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Content-Length: 2\r\n\r\nhi"


@asynccontextmanager
async def serving(reply, then_close=True):
    writers = []

    async def handle(reader, writer):
        writers.append(writer)
        while await reader.read(9999):
            writer.write(reply)
            if then_close:
                break
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1") as server:
        endpoint = ConnectionPool(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/generate", {})
        yield endpoint, writers
        endpoint.close()


async def fetch(endpoint):
    with await endpoint.connect() as connection:
        connection.send(endpoint.request(b"{}"))
        await connection.head()
        return await read_body(connection.read)


@pytest.mark.parametrize(
    "reply",
    [WHOLE, OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\n\r\n", b"HTTP/1.0 200 OK\r\n\r\nhi"],
)
async def test_each_way_of_ending_a_body(reply):
    async with serving(reply) as (endpoint, _):
        assert await fetch(endpoint) == b"hi"


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"not http",
        OK + b"Content-Le",
        WHOLE[:-1],
        OK + b"Transfer-Encoding: chunked\r\n\r\n1\r\nh\r\n",
        OK + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\nhi",
    ],
)
async def test_a_broken_reply_is_never_taken_for_whole(reply):
    async with serving(reply) as (endpoint, _):
        with pytest.raises(ConnectionError):
            await fetch(endpoint)


async def test_a_broken_connection_does_not_hold_on_to_its_request():
    async def fail_with(request):
        with suppress(ConnectionError):
            await fetch(endpoint)
        return weakref.ref(request)

    gc.disable()
    try:
        async with serving(WHOLE[:-1]) as (endpoint, _):
            alive = await fail_with(asyncio.Event())
            assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("reply", "idle_seconds", "connections"),
    [(WHOLE, 4, 1), (WHOLE, 0, 3), (WHOLE + WHOLE, 4, 3), (WHOLE.replace(OK, OK + b"Connection: close\r\n"), 4, 3)],
)
async def test_only_a_clean_and_recent_connection_is_used_again(reply, idle_seconds, connections, monkeypatch):
    monkeypatch.setattr("slime_router.web.connection.KEEPALIVE_SECONDS", idle_seconds)
    async with serving(reply, then_close=False) as (endpoint, writers):
        assert [await fetch(endpoint) for _ in range(3)] == [b"hi"] * 3
        assert len(writers) == connections


async def test_a_reader_that_lags_makes_the_worker_wait():
    size = 40 * BUFFER_BYTES
    reply = OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size)
    async with serving(reply, then_close=False) as (endpoint, _):
        with await endpoint.connect() as connection:
            connection.send(endpoint.request(b"{}"))
            await connection.head()
            await until(lambda: not connection._transport.is_reading())
            assert len(first := await connection.read()) < 2 * BUFFER_BYTES
            assert len(first + await read_body(connection.read)) == size


@pytest.mark.parametrize("interim", [b"100 Continue\r\n", b"103 Early Hints\r\nLink: </a>\r\n"])
async def test_an_interim_reply_is_skipped(interim):
    async with serving(b"HTTP/1.1 " + interim + b"\r\n" + WHOLE) as (endpoint, _):
        assert await fetch(endpoint) == b"hi"


async def test_one_tls_context_serves_every_connection(monkeypatch):
    made, make = [], ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", lambda: made.append(1) or make())
    async with serving(b"not TLS") as (plain, _):
        endpoint = ConnectionPool(plain._url.geturl().replace("http:", "https:"), {})
        for _ in range(3):
            with pytest.raises(OSError):
                await fetch(endpoint)
    assert len(made) <= 1
