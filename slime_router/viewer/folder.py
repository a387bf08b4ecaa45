"""The viewer on a data folder, with no worker and no model. It writes nothing."""

from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.fleet.events import FleetEvent
from slime_router.rollouts.folder import Folder
from slime_router.viewer.explorer import Explorer
from slime_router.viewer.routes import ViewerRoutes
from slime_router.web.exchange import json_response


class FolderViewer(ViewerRoutes):
    def __init__(self, path: Path) -> None:
        self._path = path
        with ExitStack() as stack:
            folder = Folder(path, stack, follows_router=True)
            self._open_files = stack.pop_all()
        self._explorers = [Explorer(queries, folder.feed, write=False) for queries in folder.queries]
        super().__init__(self._explorers[0])
        self.app = FastAPI(
            openapi_url=None,
            lifespan=self._lifespan,
            telemetry={"tracing": False, "metrics": False, "logs": False},
            exception_handlers={RouterError: _error_response},
        )
        self.app.include_router(self.router)
        self.app.get("/")(lambda: RedirectResponse("/ui"))
        self.app.get("/health")(lambda: json_response({"status": "ok"}))

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        with self._open_files:
            yield
            for explorer in self._explorers:
                await explorer.close()

    async def status(self) -> Json:
        return {"folder": self._path.resolve().name}

    async def events(self) -> list[FleetEvent]:
        return await self._explorer.queries.reader.run(lambda database: database.get("events", list[FleetEvent])) or []


async def _error_response(request: Request, error: RouterError) -> Response:
    return json_response({"error": {"message": str(error), "type": error.type}}, error.status)
