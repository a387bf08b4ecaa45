"""The viewer on a data folder, with no worker and no model. It writes nothing."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse

from slime_router.errors import RouterError
from slime_router.export.sources import Folder
from slime_router.fleet.events import Event
from slime_router.generation import Json
from slime_router.rollouts.groups import views
from slime_router.rollouts.groups.book import GroupBook, Tables
from slime_router.rollouts.groups.table import TABLES, GroupTable
from slime_router.rollouts.reader import CurrentVersions, Found, Query, answer
from slime_router.rollouts.store import schema
from slime_router.rollouts.store.folder import ReadOnlyStore
from slime_router.rollouts.store.sqlite import SqliteFile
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
        self._groups = SqliteFile(None, write=True)  # A copy of the router's, which goes on from the log.
        self._files.callback(self._groups.close)
        self._copied: object = None
        self._looking = asyncio.Lock()
        self._book = GroupBook(Tables(self._on_groups, self._on_groups, math.inf), self._read_all, cancel=None)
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
            return await asyncio.to_thread(lambda: answer(store.current(), query))

    async def _read_all(self, query: Query) -> list[Found]:
        return [await self._read(store, query) for store in self._folder.stores]

    async def _versions(self, store: ReadOnlyStore) -> SavedVersions | None:
        return (await self._read(store, CurrentVersions(ask_every_worker=False))).versions

    async def _on_groups(self, work: Callable[[SqliteFile], Any]) -> Any:
        return await asyncio.to_thread(work, self._groups)

    async def _look(self, asked: views.Look) -> views.Seen:
        async with self._looking:
            async with self._reading:
                await asyncio.to_thread(self._copy_groups)
            return await views.look(self._book, asked)

    def _copy_groups(self) -> None:
        """Again whenever a trainer has read, since only the router knows what it did with each group."""
        first = self._folder.stores[0].current()
        with first.transaction():
            groupings = GroupTable(first.file, 0).groupings() if first.format == schema.FORMAT_VERSION else {}
            read = {size: grouping.read_at for size, grouping in groupings.items() if grouping.read_at}
            if read == self._copied:
                return
            self._groups.script(";".join(["DROP TABLE IF EXISTS " + name for name in TABLES] + list(schema.GROUPS)))
            for size in groupings:
                GroupTable(self._groups, size).copy_from(first.file)
            self._copied = read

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
