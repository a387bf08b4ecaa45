"""The viewer on a data folder, with no worker and no model. It writes nothing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from slime_router.errors import RouterError
from slime_router.export.folder import Folder
from slime_router.fleet.events import Event
from slime_router.generation import Json
from slime_router.rollouts.groups import views
from slime_router.rollouts.queries import Found, Query
from slime_router.rollouts.store.folder import ReadOnlyStore
from slime_router.versions import SavedVersions
from slime_router.viewer.explorer import Answer, Explorer, Question, Source
from slime_router.viewer.routes import Run, ViewerRoutes
from slime_router.web.exchange import json_response


class FolderViewer:
    def __init__(self, path: Path) -> None:
        self._path = path
        with ExitStack() as stack:
            folder = self._folder = Folder(path, stack)
            self._files = stack.pop_all()
        self._reading = asyncio.Lock()
        self._explorers = []
        for store in folder.stores:
            source = Source(
                partial(self._read, store), self._look, partial(self._versions, store), lambda: folder.vocabulary
            )
            self._explorers.append(Explorer(source, store.path, write=False))
        self.app = FastAPI(
            openapi_url=None,
            lifespan=self._lifespan,
            telemetry={"tracing": False, "metrics": False, "logs": False},
            exception_handlers={RouterError: _error_response},
        )
        run = Run(self._ask, self._look, self._events, self._status, self._notices, lambda: folder.vocabulary)
        self.app.include_router(ViewerRoutes(run).router)
        self.app.get("/")(lambda: RedirectResponse("/ui"))
        self.app.get("/health")(lambda: json_response({"status": "ok"}))

    @asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        with self._files:
            yield
            async with self._reading:
                for explorer in self._explorers:
                    await explorer.close()

    async def _read(self, store: ReadOnlyStore, query: Query) -> Found:
        async with self._reading:
            await asyncio.to_thread(self._folder.look_for_vocabulary)
            return await asyncio.to_thread(self._folder.answer, store, query)

    async def _versions(self, store: ReadOnlyStore) -> SavedVersions | None:
        async with self._reading:
            return await asyncio.to_thread(lambda: store.current().get("versions", SavedVersions))

    async def _look(self, asked: views.Look) -> views.Seen:
        async with self._reading:
            return await asyncio.to_thread(self._folder.in_feed, partial(views.look, asked=asked), as_of_now=True)

    async def _ask(self, question: Question) -> list[Answer]:
        return await asyncio.gather(*(explorer.answer(question) for explorer in self._explorers))

    async def _status(self) -> Json:
        return {"folder": self._path.resolve().name}

    async def _notices(self) -> list[str]:
        return []

    async def _events(self) -> Json:
        async with self._reading:
            events = await asyncio.to_thread(lambda: self._folder.stores[0].current().get("events", list[Event]))
        return {"events": events or []}


async def _error_response(request: Request, error: RouterError) -> Response:
    return json_response({"error": {"message": str(error), "type": error.type}}, error.status)
