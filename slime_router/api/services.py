"""What the routes work with."""

from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request

from slime_router.api.http import Exchange
from slime_router.api.shards import Shards
from slime_router.config import Config
from slime_router.rollout.pipeline import Pipeline

T = TypeVar("T")


@dataclass(frozen=True)
class Services:
    config: Config
    pipeline: Pipeline
    shards: Shards

    def exchange(self, request: Request) -> Exchange:
        """For reading a request whose route returns a `Response`."""
        return Exchange(request.scope, request.receive, _no_send, self.config)

    async def read(self, request: Request, kind: type[T]) -> T:
        exchange = self.exchange(request)
        return exchange.parse(await exchange.body(), kind)


async def _no_send(message: Any) -> None:
    raise RuntimeError("this route answers by returning a Response")


def documented(body: type) -> dict[str, Any]:
    """OpenAPI for a body that msgspec reads."""
    [schema], components = msgspec.json.schema_components([body])
    return {"requestBody": {"content": {"application/json": {"schema": components.get(body.__name__, schema)}}}}
