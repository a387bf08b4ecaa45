"""A route for each client protocol, and the list of models."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import Response

from slime_router.core.sampling import Json
from slime_router.protocols.base import Protocol
from slime_router.protocols.driver import drive
from slime_router.server.routes.base import Routes, documented
from slime_router.server.services import Services
from slime_router.web.exchange import ExchangeResponse, json_response


class GenerationRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "generation")
        for protocol in services.protocols.values():
            route = _route(protocol)
            summary = f"{protocol.api}: {protocol.path.removeprefix('/v1')}"
            self.router.post(
                protocol.path, summary=summary, description=protocol.__doc__, openapi_extra=documented(dict)
            )(route)
        self.router.get("/v1/models")(self.models)
        self.router.get("/chat_template")(self.chat_template)

    async def chat_template(self) -> Response:
        """The template that chats are rendered with."""
        model = await self.pipeline.served.chat_model(with_tools=False)
        return json_response({"chat_template": model.template.source})

    async def models(self) -> Response:
        """The policy, its adapters, and then the frozen models. Any other name means the policy too."""
        await self.fleet.refresh()
        model: Json = {"id": self.pipeline.served.names[0], "object": "model", "created": 0, "owned_by": "slime-router"}
        model["max_model_len"] = self.pipeline.served.most_tokens
        adapters = [model | {"id": name, "parent": model["id"]} for name in self.fleet.versions.adapters.loaded]
        frozen = [
            model | {"id": name, "max_model_len": one.served.most_tokens, "frozen": True}
            for name, one in self.pipeline.models.frozen.items()
        ]
        return json_response({"object": "list", "data": [model, *adapters, *frozen]})


def _route(protocol: Protocol) -> Callable[[], Awaitable[Response]]:
    async def generate() -> Response:
        return ExchangeResponse(protocol.config, partial(drive, protocol))

    return generate
