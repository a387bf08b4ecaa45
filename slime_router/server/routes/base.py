"""What the groups of routes have in common."""

from functools import cache
from typing import Any

import msgspec
from fastapi import APIRouter, Request

from slime_router.server.services import Services
from slime_router.shards.operations import Sharded
from slime_router.web.exchange import Exchange


class Routes(Sharded):
    """A group of routes, which `SlimeRouter` includes in its app. It holds no state: `Services` does."""

    def __init__(self, services: Services, tag: str) -> None:
        super().__init__(services.shards)
        self.router = APIRouter(tags=[tag])
        self.config = services.config
        self.pipeline = services.pipeline
        self.services = services
        self.fleet = services.served.fleet
        self.rollouts = services.rollouts

    def exchange(self, request: Request) -> Exchange:
        """Use this to read a request whose route returns a `Response`."""
        return Exchange(request.scope, request.receive, _no_send, self.config)


async def _no_send(message: Any) -> None:
    raise RuntimeError("this route answers by returning a Response")


@cache
def documented(body: type) -> dict[str, Any]:
    """OpenAPI for a body that msgspec reads."""
    [schema], components = msgspec.json.schema_components([body])
    return {"requestBody": {"content": {"application/json": {"schema": components.get(body.__name__, schema)}}}}
