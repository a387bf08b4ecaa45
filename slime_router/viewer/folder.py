"""The viewer on a data folder, with no worker and no model. It writes nothing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from slime_router.errors import RouterError
from slime_router.export.sources import Folder
from slime_router.fleet.events import Event
from slime_router.generation import Json
from slime_router.rollouts.reader import Found, Query, answer
from slime_router.rollouts.store.folder import ReadOnlyStore
from slime_router.viewer.explorer import Answer, Explorer, Question
from slime_router.viewer.routes import ViewerRoutes
from slime_router.web.exchange import json_response


class FolderViewer:
    def __init__(self, path: Path) -> None:
        self._path = path
        with ExitStack() as stack:
            folder = self._folder = Folder(path, stack)
            self._files = stack.pop_all()
        self._reading = asyncio.Lock()
        self._explorers = [
            Explorer(partial(self._read, store), lambda: folder.vocabulary, store.path, write=False)
            for store in folder.stores
        ]
        self.app = FastAPI(
            openapi_url=None,
            lifespan=self._lifespan,
            telemetry={"tracing": False, "metrics": False, "logs": False},
            exception_handlers={RouterError: _error_response},
        )
        self.app.include_router(ViewerRoutes(self._ask, self._status, lambda: folder.vocabulary).router)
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
            return await asyncio.to_thread(lambda: answer(store.current(), query))

    async def _ask(self, question: Question) -> list[Answer]:
        return await asyncio.gather(*(explorer.answer(question) for explorer in self._explorers))

    async def _status(self) -> Json:
        async with self._reading:
            events = await asyncio.to_thread(lambda: self._folder.stores[0].current().get("events", list[Event]))
        return {"folder": self._path.resolve().name, "events": events or []}


async def _error_response(request: Request, error: RouterError) -> Response:
    return json_response({"error": {"message": str(error), "type": error.type}}, error.status)
