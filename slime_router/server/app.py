"""The router, put together."""

import asyncio
import importlib
import logging
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from radix import StringRadixTrie
from slime_router import engines
from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.urls import base_url, is_loopback
from slime_router.fleet.worker import registration_of
from slime_router.generate.served_model import ModelFiles
from slime_router.protocols import PROTOCOLS, error_body
from slime_router.rollouts import default_folder
from slime_router.rollouts.arrange import prepare_folder
from slime_router.rollouts.keys import SessionKey
from slime_router.rollouts.rollouts import Rollouts
from slime_router.server import process, serving
from slime_router.server.access import AccessControl
from slime_router.server.middleware import RadixTreeMiddleware
from slime_router.server.routes.control import FOR_ALL, ControlRoutes
from slime_router.server.routes.generation import GenerationRoutes
from slime_router.server.routes.groups import GroupRoutes
from slime_router.server.routes.monitor import MonitorRoutes
from slime_router.server.routes.readers import ReaderRoutes
from slime_router.server.routes.retrieval import RetrievalRoutes
from slime_router.server.routes.rewards import RewardRoutes
from slime_router.server.routes.sessions import SessionRoutes
from slime_router.server.routes.trajectories import TrajectoryRoutes
from slime_router.server.routes.viewer import LiveViewer
from slime_router.server.routes.workers import WorkerRoutes
from slime_router.server.services import Services
from slime_router.shards.operations import serve_operation
from slime_router.shards.peers import FINAL_SHARD, Shards
from slime_router.viewer.explorer import Explorer
from slime_router.web.exchange import JSON, json_response

logger = logging.getLogger(__name__)


class SlimeRouter:
    """A router as an ASGI application, `app`. `args` is a namespace such as slime's and miles's."""

    def __init__(
        self,
        args: Any,
        verbose: bool = False,
        *,
        _has_port: bool = False,
        _shard: int = 0,
        _shard_urls: Sequence[str] = (),
        _secret: str = "",
    ) -> None:
        self.args = args
        self.verbose = verbose
        config = Config.from_args(args)
        if config.shards > 1 and not _shard_urls:
            raise RouterError("a SlimeRouter is one process; for shards use slime_router.cluster.start_shards")
        if verbose or config.verbose:
            logging.getLogger("slime_router").setLevel(logging.DEBUG)
        for url in config.worker_urls:
            engines.candidates(base_url(registration_of(url).url))
        plug_ins = _plug_ins(getattr(args, "slime_router_middleware_paths", None) or ())
        files = ModelFiles.read(config)
        self._release_folder: Callable[[], object] = lambda: None
        if _shard_urls:
            assert config.data_dir is not None
            folder = Path(config.data_dir)
        else:
            folder = prepare_folder(config, has_port=_has_port)
        shards = Shards(_shard, _shard_urls, config.admin_key, _secret)
        services = self._services = Services(config, files, folder, shards)
        if not config.data_dir:
            # Also for a server that runs no lifespan, and for a router that never serves.
            self._release_folder = weakref.finalize(self, _release, services.rollouts, folder)
        self._explorer = services.rollouts.retention.figures = Explorer(
            services.queries, services.groups.feed, write=True
        )
        self._starting: asyncio.Task[None] | None = None
        self._has_plug_ins = bool(plug_ins)
        self.app = self._build(plug_ins)

    @property
    def radix_tree(self) -> StringRadixTrie:
        """The router's own turns, for reading. While it serves, use this only from its event loop."""
        served = self._services.served
        encoder = served.model.encoder if served.is_loaded else None
        return StringRadixTrie._over(self._services.rollouts.forest, encoder)

    def _build(self, plug_ins: list[Any]) -> FastAPI:
        services = self._services
        sessions = SessionRoutes(services)
        app: FastAPI = FastAPIOffline(
            title="slime-router",
            version=version("slime-router"),
            lifespan=self._lifespan,
            openapi_tags=[{"name": "fleet control", "description": f"For every live worker: {', '.join(FOR_ALL)}"}],
            redoc_url=None,
            static_url="/docs/static",
            swagger_ui_parameters={"validatorUrl": None},  # Else the page shows a badge from the internet.
            telemetry={"tracing": False, "metrics": False, "logs": False},
            exception_handlers={RouterError: _error_response, RequestValidationError: _bad_query_response},
        )

        @app.post("/_shard/{operation}", include_in_schema=False)
        async def shard_operation(operation: str, request: Request) -> Response:
            exchange = sessions.exchange(request)
            return json_response(
                await serve_operation(services.shards, operation, exchange.header(FINAL_SHARD), await exchange.body())
            )

        for routes in (
            GenerationRoutes(services),
            MonitorRoutes(services),
            sessions,
            RetrievalRoutes(services),
            RewardRoutes(services),
            TrajectoryRoutes(services),
            GroupRoutes(services),
            ReaderRoutes(services),
            WorkerRoutes(services),
            LiveViewer(services, self._explorer),
            ControlRoutes(services),
        ):
            # Not `include_router`, which sets each route up again at the first request, and so stalls the loop.
            app.router.routes += routes.router.routes

        # The last to be added is the first to see a request.
        app.add_middleware(RadixTreeMiddleware, router=self, protocols=PROTOCOLS)
        for plug_in in plug_ins:
            app.add_middleware(plug_in, router=self)
        app.add_middleware(AccessControl, config=services.config, router=self)
        return app

    async def _start(self) -> None:
        if self._starting is None:
            self._starting = asyncio.create_task(self._services.start())
        if not self._starting.done():
            await asyncio.shield(self._starting)

    async def _is_current(self, key: SessionKey) -> bool:
        return await self._services.sessions.has_key(key.session, key.digest)

    async def _knows_owner(self, digest: bytes) -> bool:
        return any((await self._services.sessions.knows_owner(digest)).values())

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        await self._start()
        try:
            yield
        finally:
            await self._explorer.close()
            await self._services.close()
            await asyncio.to_thread(self._release_folder)

    def _server(self) -> serving.Server:
        config = self._services.config
        _warn_if_open(config)
        app: ASGIApp = self.app
        if not self._has_plug_ins:  # Then nothing in the app needs to see a generation.
            app = RadixTreeMiddleware(app, router=self, protocols=PROTOCOLS)
        tune = not config.no_process_tuning
        return serving.Server(
            app, config.drain_timeout, self._cut_off, tune_process=tune, on_stopping=self._on_stopping
        )

    def _cut_off(self) -> None:
        for generation in self._services.pipeline.in_flight:
            generation.abort()

    def _on_stopping(self) -> None:
        self._services.is_stopping = True


def _release(rollouts: Rollouts, folder: Path) -> None:
    rollouts.reader.close()
    rollouts.store.abandon()
    default_folder.drop_delivered(folder)


def run_router(args: Any) -> None:
    """Serve until SIGTERM or SIGINT."""
    config = Config.from_args(args)
    process.set_up_logging()
    with serving.bind(config.host, config.port) as socket:
        router = SlimeRouter(args, bool(getattr(args, "verbose", False)), _has_port=bool(config.port))
        router._server().run([socket])


def _plug_ins(paths: Sequence[str] | str) -> list[Any]:
    if isinstance(paths, str):
        paths = paths.split()
    classes = []
    for path in paths:
        module, _, name = path.rpartition(".")
        if name == RadixTreeMiddleware.__name__ and module.partition(".")[0] in ("slime", "miles", "slime_router"):
            continue  # A trainer's own recording middleware, whose job is built in here.
        try:
            classes.append(getattr(importlib.import_module(module), name))
        except (ImportError, AttributeError, ValueError) as error:
            raise RouterError(f"cannot load the middleware {path!r}: {error}") from None
    return classes


async def _error_response(request: Request, error: RouterError) -> Response:
    return Response(error_body(request.scope["path"], error), error.status, media_type=JSON.decode())


async def _bad_query_response(request: Request, error: RequestValidationError) -> Response:
    problems = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
    return await _error_response(request, RouterError(problems))


def _warn_if_open(config: Config) -> None:
    if is_loopback(config.host) or (config.admin_key and config.api_key):
        return
    powers = "generate"
    if not config.admin_key and not config.api_key:
        powers = "generate, read and reward rollouts, and control the workers"
    message = (
        "listening on %s without both --api-key and --admin-key: anyone who can reach this port can %s. "
        "With keys, --trusted-networks lets in a trainer that sends none"
    )
    logger.warning(message, config.host, powers)
