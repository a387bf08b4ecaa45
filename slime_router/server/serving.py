"""Running an ASGI app on uvicorn, for thousands of connections and a clean end."""

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from slime_router.core.errors import RouterError
from slime_router.core.tasks import Background
from slime_router.core.urls import url_of
from slime_router.server import process
from slime_router.server.http_protocol import BoundedHead
from slime_router.server.listener import Listener

logger = logging.getLogger(__name__)

KEEPALIVE_SECONDS = 600
# After the drain deadline, the time that cut-off generations get to be stored and answered.
LAST_REPLIES_SECONDS = 10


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


class Server(uvicorn.Server):
    """On SIGTERM it stops listening, lets requests run for `drain` seconds, and then calls `cut_off`."""

    def __init__(
        self,
        app: ASGIApp,
        drain: float,
        cut_off: Callable[[], None],
        *,
        tune_process: bool,
        on_stopping: Callable[[], None] = lambda: None,
    ) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            loop="uvloop",
            http=BoundedHead,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEPALIVE_SECONDS,
            timeout_graceful_shutdown=int(drain) + LAST_REPLIES_SECONDS,
        )
        super().__init__(config)
        self._drain = drain
        self._cut_off = cut_off
        self._on_stopping = on_stopping
        self._tune_process = tune_process
        self._background = Background()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._tune_process:
            process.tune()
        await super().startup([])
        protocol = partial(BoundedHead, self.config, self.server_state, self.lifespan.state)
        self.servers = [cast(Any, Listener(bound, protocol, self.server_state.connections)) for bound in sockets or ()]
        if self._tune_process:
            process.freeze_start_up()
            self._background.spawn(process.collect_garbage())
        for bound in sockets or ():
            logger.info("listening on %s", url_of(*bound.getsockname()[:2]))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_stopping()
        deadline = asyncio.get_running_loop().call_later(self._drain, self._cut_off)
        await super().shutdown(sockets)
        deadline.cancel()
        await self._background.close()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this does not raise the signal again: a clean end has exit status 0."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
