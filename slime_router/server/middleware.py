"""The middleware that intercepts `/generate`, and the other routes that generate."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from starlette.types import ASGIApp, Receive, Scope, Send

from slime_router.protocols import base
from slime_router.protocols.driver import drive
from slime_router.protocols.sglang.generate import Generate
from slime_router.server.access import AccessControl, GuardedRouter
from slime_router.server.services import Services
from slime_router.web.exchange import Disconnected


class ServingRouter(GuardedRouter, Protocol):
    _services: Services


class RadixTreeMiddleware:
    """Answers `/generate` through `router`, and hands every other request to `app`.

    A `SlimeRouter`'s own app already has it, and there it answers all `protocols`, which spares them FastAPI's routing.
    """

    def __init__(
        self, app: ASGIApp, *, router: ServingRouter, protocols: Sequence[type[base.Protocol]] = (Generate,)
    ) -> None:
        self.app = app
        self._protocols = {kind.path: router._services.protocols[kind.path] for kind in protocols}
        self._paths = tuple(self._protocols)
        self._methods = {method for kind in protocols for method in kind.methods}
        self._access = AccessControl(app, router._services.config, router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] not in self._methods or not scope["path"].endswith(self._paths):
            await self.app(scope, receive, send)
            return
        exchange = await self._access.let_in(scope, receive, send)  # Unless something in front of us has done that.
        if exchange is None:
            return
        protocol = self._protocols.get(exchange.scope["path"])
        with suppress(Disconnected):
            if protocol and scope["method"] in protocol.methods:
                await drive(protocol, exchange)
            else:
                await self.app(exchange.scope, receive, send)
