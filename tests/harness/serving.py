"""An ASGI app in the running event loop, on the network in memory or on a loopback port."""

import asyncio
import time
from functools import partial

import uvicorn

from slime_router.core.urls import url_of
from slime_router.server.serving import bind
from tests.harness import network


async def until(condition, seconds=20):
    """Wait for something that is on its way."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        await asyncio.sleep(0.005)
    return result


class Served:
    """A plain uvicorn, as workers run on."""

    def __init__(self, app, host="127.0.0.1", keep_alive=5, port=None):
        self.app, self.host, self.port, self._keep_alive = app, host, port or network.free_port(), keep_alive
        self.url = url_of(host, self.port)
        self._server = None

    def _new_server(self):
        settings = {"interface": "asgi3", "ws": "none", "lifespan": "on", "log_config": None, "access_log": False}
        return uvicorn.Server(uvicorn.Config(self.app, timeout_keep_alive=self._keep_alive, **settings))

    async def start(self):
        self._server = self._new_server()
        config = self._server.config
        config.load()
        self._server.lifespan = config.lifespan_class(config)
        await self._server.startup([] if network.is_in_memory else [bind(self.host, self.port)])
        if network.is_in_memory:
            protocol = partial(
                config.http_protocol_class, config, self._server.server_state, self._server.lifespan.state
            )
            self._server.servers = [network.Listener(self.port, protocol)]
        return self

    def drop_connections(self):
        for connection in list(self._server.server_state.connections if self._server else ()):
            connection.transport.abort()

    async def stop(self):
        """As abruptly as a process dies."""
        if self._server is None:
            return
        for listener in self._server.servers:
            listener.close()
        self.drop_connections()
        server, self._server = self._server, None
        for _ in range(5):  # A connection that was just accepted is listed only some rounds later.
            await asyncio.sleep(0)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
        if tasks := set(server.server_state.tasks):
            for task in (await asyncio.wait(tasks, timeout=0.5))[1]:
                task.cancel()
        await server.lifespan.shutdown()


class ServedRouter(Served):
    """The very server that `slime-router serve` runs, except that it leaves the tests' process untuned."""

    def __init__(self, router, port=None):
        super().__init__(router.app, port=port)
        self._router = router

    def _new_server(self):
        server = self._router._server()
        server._tune_process = False
        return server
