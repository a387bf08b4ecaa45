"""A network in memory, on which routers, workers and async clients in one event loop need no socket."""

import asyncio
import errno
import itertools
import socket

import aiohttp
import anyio.abc
import pytest

from slime_router.cli import launch

WINDOW_BYTES = 2**18  # A writer is paused while the other end has this much unread.

is_in_memory = False
_ports = itertools.cycle(range(2000, 10_000, 8))
_listeners = {}


def free_port(run=1):
    return next(_ports) if is_in_memory else launch.free_port(run)


class Listener:
    def __init__(self, port, protocol_factory):
        self.port, self.protocol_factory, self.loop = port, protocol_factory, asyncio.get_running_loop()
        _listeners[port] = self

    def close(self):
        _listeners.pop(self.port, None)


class Transport(asyncio.Transport):
    """One end of a connection."""

    def __init__(self, protocol, own_port, other_port):
        super().__init__({"sockname": ("127.0.0.1", own_port), "peername": ("127.0.0.1", other_port)})
        self.other = None
        self._protocol, self._loop = protocol, asyncio.get_running_loop()
        self._unread = bytearray()
        self._closing = self._reading_paused = self._writing_paused = False

    def write(self, data):
        if self._closing or self.other._closing:
            return
        self.other._unread += data
        self._loop.call_soon(self.other._deliver)
        if len(self.other._unread) > WINDOW_BYTES and not self._writing_paused:
            self._writing_paused = True
            self._protocol.pause_writing()

    def _deliver(self):
        if self._closing or self._reading_paused:
            return
        if self._unread:
            data = bytes(self._unread[:WINDOW_BYTES])
            del self._unread[:WINDOW_BYTES]
            self._loop.call_soon(self._deliver)
            self._protocol.data_received(data)
        elif self.other._closing:
            self._protocol.eof_received()
            self.close()
        elif self.other._writing_paused:
            self.other._writing_paused = False
            self.other._protocol.resume_writing()

    def pause_reading(self):
        self._reading_paused = True

    def resume_reading(self):
        self._reading_paused = False
        self._loop.call_soon(self._deliver)

    def close(self):
        if not self._closing and not self._loop.is_closed():
            self._closing = True
            self._loop.call_soon(self._protocol.connection_lost, None)
            self._loop.call_soon(self.other._deliver)

    abort = write_eof = close

    def is_closing(self):
        return self._closing

    def get_write_buffer_size(self):
        return max(len(self.other._unread) - WINDOW_BYTES, 0)

    def set_write_buffer_limits(self, high=None, low=None):
        """The window is fixed."""


async def _connect(loop, protocol_factory, host, port, **options):
    await asyncio.sleep(0)
    listener = _listeners.get(port)
    if listener is None:
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
    assert listener.loop is loop, "a test that connects from another thread needs the mark `sockets`"
    client, server = protocol_factory(), listener.protocol_factory()
    near, far = Transport(client, 1, port), Transport(server, port, 1)
    near.other, far.other = far, near
    server.connection_made(far)
    client.connection_made(near)
    return near, client


async def _connect_aiohttp(connector, request, traces, timeout):
    try:
        return (await _connect(asyncio.get_running_loop(), connector._factory, request.host, request.port))[1]
    except OSError as error:
        raise aiohttp.ClientConnectorError(request.connection_key, error) from None


def _refuse(*arguments):
    pytest.fail("a test that opens a real connection needs the mark `sockets`")


def put_in_memory(monkeypatch):
    monkeypatch.setattr(f"{__name__}.is_in_memory", True)
    monkeypatch.setattr(asyncio.BaseEventLoop, "create_connection", _connect)
    monkeypatch.setattr(aiohttp.TCPConnector, "_create_connection", _connect_aiohttp)
    monkeypatch.setattr(anyio.abc.SocketStream, "extra_attributes", {})  # httpx asks for these, which are a socket's.
    monkeypatch.setattr(socket.socket, "connect", _refuse)
