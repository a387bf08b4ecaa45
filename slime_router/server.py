"""Running an ASGI app on uvicorn, for thousands of connections and a clean end."""

import asyncio
import ctypes
import ipaddress
import logging
import os
import platform
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from slime_router import garbage
from slime_router.api.http import WHEN_CLOSED
from slime_router.errors import RouterError

logger = logging.getLogger(__name__)

# Each request in flight takes two descriptors: the client's connection and the worker's.
WANTED_FILES = 2**18
ENOUGH_FILES = 16_384
BACKLOG = 8192
# While a thread reads the store or draws a rollout, the loop waits this long for the GIL after every system call.
SWITCH_SECONDS = 0.0002
KEEPALIVE_SECONDS = 600
# After the drain deadline, the time that cut-off generations get to be stored and answered.
LAST_REPLIES_SECONDS = 10
MALLOC_OPTIONS = {
    -3: 280_000,  # M_MMAP_THRESHOLD: just above the buffer that asyncio takes for every read.
    -4: 16_384,  # M_MMAP_MAX: well below the kernel's limit on mappings. Past it, the heap is used.
    -1: 2**26,  # M_TRIM_THRESHOLD: glibc stops raising this by itself once any option is set.
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def url_of(host: str, port: int) -> str:
    return f"http://[{host.strip('[]')}]:{port}" if ":" in host else f"http://{host}:{port}"


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_FILES)
    try:
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    except (ValueError, OSError) as error:
        logger.warning("could not raise the limit on open files: %s", error)
    if 0 <= soft < ENOUGH_FILES:
        logger.warning(
            "only %d files may be open, enough for about %d requests in flight: raise the hard limit "
            "(`ulimit -Hn`, LimitNOFILE= under systemd, or --ulimit nofile= with Docker)",
            *(soft, soft // 2),
        )


def set_up_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    if (ours := logging.getLogger(__package__)).level == logging.NOTSET:
        ours.setLevel(logging.INFO)
    raise_file_limit()
    # We import transformers only for templates and parsers, so its advice to install torch does not apply.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def keep_long_prompts_off_the_heap() -> None:
    """Each turn's prompt is a little too long for the holes that the last one left, so glibc's heap would only grow."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def bind(host: str, port: int) -> socket.socket:
    """Claim a port before the slow part of starting. Connections are refused until the server listens."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        try:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except OSError:
            bound.close()
            raise
    except OSError as error:
        raise RouterError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return bound


class Protocol(HttpToolsProtocol):
    """Lets a request learn that its client has left without a task of its own, which would be 3% of its CPU."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._closed: asyncio.Future[None] = self.loop.create_future()
        self.app_state = self.app_state | {WHEN_CLOSED: self._when_closed}

    def _when_closed(self) -> asyncio.Future[None]:
        self.flow.resume_reading()  # A long body pauses it, and then the end of the connection goes unseen.
        return self._closed

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._closed.set_result(None)
        # Each of these leads back here, which would keep a closed connection until the next full collection.
        self.app_state, self.cycle, self.scope = {}, None, None  # type: ignore[assignment]


class Server(uvicorn.Server):
    """On SIGTERM it stops listening, lets requests run for `drain` seconds, and then calls `cut_off`."""

    def __init__(self, app: ASGIApp, host: str, port: int, drain: float, cut_off: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            host,
            port,
            loop="asyncio",  # Under saturation, uvloop is far slower to accept new connections.
            http=Protocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEPALIVE_SECONDS,
            timeout_graceful_shutdown=int(drain) + LAST_REPLIES_SECONDS,
        )
        super().__init__(config)
        self._drain, self._cut_off, self._collector = drain, cut_off, garbage.Collector()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        garbage.settle()
        sys.setswitchinterval(SWITCH_SECONDS)
        for bound in sockets or ():
            logger.info("listening on %s", url_of(*bound.getsockname()[:2]))

    async def on_tick(self, counter: int) -> bool:
        self._collector.tick(time.monotonic())
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.get_running_loop().call_later(self._drain, self._cut_off)
        await super().shutdown(sockets)
        deadline.cancel()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this does not raise the signal again: a clean end has exit status 0."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self.handle_exit) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
