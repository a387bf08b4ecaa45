"""Accepting connections only while there are files for them. The others wait in the kernel's backlog.

asyncio's own server takes all that come, and then requests in flight could not reach their workers.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Collection

from slime_router.core import open_files
from slime_router.core.tasks import Background
from slime_router.server.http_protocol import BoundedHead

logger = logging.getLogger(__name__)

BACKLOG = 8192
FULL_SECONDS = 0.02
CLOSE_IDLE_SECONDS = 0.5


class Listener:
    def __init__(
        self, bound: socket.socket, protocol: Callable[[], asyncio.Protocol], connections: Collection[object]
    ) -> None:
        """`connections` is where the protocols list themselves."""
        self._bound = bound
        self._protocol = protocol
        self._connections = connections
        self._starting = 0
        self._background = Background()
        bound.setblocking(False)
        bound.listen(BACKLOG)
        self._accepting = self._background.spawn(self._accept())

    async def _accept(self) -> None:
        loop, closed_idle_at = asyncio.get_running_loop(), 0.0
        while True:
            if len(self._connections) + self._starting >= open_files.most_clients():
                if loop.time() - closed_idle_at > CLOSE_IDLE_SECONDS:
                    closed_idle_at = loop.time()
                    self._close_idle()
                await asyncio.sleep(FULL_SECONDS)
                continue
            try:
                connection, _ = await loop.sock_accept(self._bound)
            except OSError as error:
                logger.debug("a connection is not accepted yet: %s", error)
                await asyncio.sleep(FULL_SECONDS)
                continue
            self._starting += 1
            self._background.spawn(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, connection)
        except OSError:  # The client has left already.
            connection.close()
        finally:
            self._starting -= 1

    def _close_idle(self) -> None:
        for connection in list(self._connections):
            if isinstance(connection, BoundedHead):
                connection.close_if_idle()

    def close(self) -> None:
        if self._bound.fileno() >= 0:
            self._accepting.cancel()
            asyncio.get_running_loop().remove_reader(self._bound)
            self._bound.close()

    async def wait_closed(self) -> None:
        await self._background.close()
