"""The router, put together."""

import asyncio
import importlib
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError

from radix import StringRadixTrie
from slime_router import server
from slime_router.api import proxy
from slime_router.api.anthropic import AnthropicRoutes
from slime_router.api.chat import Chat
from slime_router.api.gate import Gate
from slime_router.api.generate import RadixTreeMiddleware
from slime_router.api.generate import generate as answer_generate
from slime_router.api.http import JSON, Exchange, Handover, error_body, json_response
from slime_router.api.monitor import MonitorRoutes
from slime_router.api.openai import OpenAIRoutes
from slime_router.api.services import Services, documented
from slime_router.api.shards import Shards
from slime_router.api.trajectories import TrajectoryRoutes
from slime_router.api.viewer import ViewerRoutes
from slime_router.api.workers import WorkerRoutes
from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.fleet.worker import base_url
from slime_router.rollout.pipeline import Pipeline
from slime_router.store import folder

logger = logging.getLogger(__name__)

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def _plug_ins(paths: Sequence[str] | str | None) -> list[Any]:
    classes = []
    for path in paths.split() if isinstance(paths, str) else paths or ():
        module, _, name = path.rpartition(".")
        if name == RadixTreeMiddleware.__name__ and module.partition(".")[0] in ("slime", "miles", "slime_router"):
            continue  # A trainer's own recording middleware, whose job is built in here.
        try:
            classes.append(getattr(importlib.import_module(module), name))
        except (ImportError, AttributeError, ValueError) as error:
            raise RouterError(f"cannot load the middleware {path!r}: {error}") from None
    return classes


class SlimeRouter:
    """A router as an ASGI application, `app`. `args` is a namespace such as slime's and miles's."""

    def __init__(self, args: Any, verbose: bool = False, *, _shard: int = 0, _shard_urls: Sequence[str] = ()) -> None:
        self.args, self.verbose = args, verbose
        config = Config.from_args(args)
        if config.shards > 1 and not _shard_urls:
            raise RouterError("a SlimeRouter is one process; for shards use slime_router.cluster.start_shards")
        if verbose or config.verbose:
            logging.getLogger(__package__).setLevel(logging.DEBUG)
        for url in config.worker_urls:
            base_url(url)
        plug_ins = _plug_ins(getattr(args, "slime_router_middleware_paths", None))
        if config.data_dir and not _shard_urls:
            folder.arrange(Path(config.data_dir), 1)
        self._services = Services(config, Pipeline(config, _shard), Shards(_shard, _shard_urls, config.admin_key))
        self._starting: asyncio.Task[None] | None = None
        self.app, self._plugged = self._build(plug_ins), bool(plug_ins)

    @property
    def radix_tree(self) -> StringRadixTrie:
        """The router's own cache. While it serves, use this only from its event loop."""
        pipeline = self._services.pipeline
        encoder = pipeline.loaded()[0].encoder if pipeline.has_model else None
        return StringRadixTrie._over(pipeline.ledger.cache, encoder, pipeline.ledger.record_inserted)

    def _build(self, plug_ins: list[Any]) -> FastAPI:
        services = self._services
        # Only looking for an OpenTelemetry provider costs each request about 2%.
        app = FastAPI(
            title="slime-router",
            version=version("slime-router"),
            lifespan=self._lifespan,
            redoc_url=None,
            telemetry={"tracing": False, "metrics": False, "logs": False},
        )
        chat, self._workers, self._monitor = Chat(services), WorkerRoutes(services), MonitorRoutes(services)
        for group in (
            OpenAIRoutes(services, chat),
            AnthropicRoutes(services, chat),
            self._monitor,
            TrajectoryRoutes(services),
            self._workers,
            ViewerRoutes(services, self._monitor),
        ):
            # `include_router` would build them again on the event loop, at their first request.
            app.routes.extend(group.routes.routes)

        @app.post("/generate", tags=["SGLang"], openapi_extra=documented(dict))
        async def generate() -> Response:
            """SGLang's own request and reply, recorded."""
            # The middleware answers first. The route is here for its OpenAPI entry.
            return Handover(services.config, partial(answer_generate, services))

        @app.post("/_shard/{operation}", include_in_schema=False)
        async def shard_operation(operation: str, request: Request) -> Response:
            return json_response(await services.shards.serve(operation, await services.exchange(request).body()))

        async def relay(exchange: Exchange) -> None:
            await proxy.other_route(services, exchange)

        @app.api_route("/{path:path}", methods=METHODS, include_in_schema=False)
        async def anything_else() -> Response:
            return Handover(services.config, relay)

        @app.exception_handler(RouterError)
        async def router_error(request: Request, error: RouterError) -> Response:
            return Response(error_body(request.scope["path"], error), error.status, media_type=JSON.decode())

        @app.exception_handler(RequestValidationError)
        async def bad_query(request: Request, error: RequestValidationError) -> Response:
            problems = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
            return await router_error(request, RouterError(problems))

        # The last to be added is the first to see a request.
        app.add_middleware(RadixTreeMiddleware, router=self)
        for plug_in in plug_ins:
            app.add_middleware(plug_in, router=self)
        app.add_middleware(Gate, config=services.config, start=self._start)
        return app

    async def _start(self) -> None:
        if self._starting is None:
            self._starting = asyncio.create_task(self._start_once())
        if not self._starting.done():
            await asyncio.shield(self._starting)

    async def _start_once(self) -> None:
        fleet, sharded = self._services.pipeline.fleet, self._services.shards.count > 1
        workers = await self._workers.workers_at_start()
        await fleet.start((worker.url, worker.role, worker.bootstrap_port, worker.remembered) for worker in workers)
        fleet.background.spawn(self._workers.remember())
        fleet.background.spawn(self._monitor.watch())
        if sharded:
            fleet.background.spawn(self._workers.share_load())

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        await self._start()
        try:
            yield
        finally:
            await self._services.pipeline.close()
            await self._services.shards.upstream.close()

    def _server(self) -> server.Server:
        config = self._services.config
        if not server.is_loopback(config.host) and not (config.admin_key and config.api_key):
            logger.warning(
                "listening on %s without both --api-key and --admin-key: anyone who can reach this port can %s",
                config.host,
                "generate"
                if config.admin_key or config.api_key
                else "generate, read and reward rollouts, and control the workers",
            )
        # With no plug-in to see them first, generations skip the framework's own layers, which are 2% of their CPU.
        app = self.app if self._plugged else RadixTreeMiddleware(self.app, router=self)
        return server.Server(app, config.host, config.port, config.drain_timeout, self._services.pipeline.stop_all)


def run_router(args: Any) -> None:
    """Serve until SIGTERM or SIGINT."""
    config = Config.from_args(args)
    server.set_up_process()
    server.keep_long_prompts_off_the_heap()
    with server.bind(config.host, config.port) as socket:
        SlimeRouter(args, bool(getattr(args, "verbose", False)))._server().run([socket])
