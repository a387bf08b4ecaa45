"""Reading a store on a connection and a thread of its own, so that neither commits nor the event loop wait."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from slime_router.core.sqlite import log_path
from slime_router.rollouts.store.database import Database

T = TypeVar("T")


class StoreReader:
    """The reader writes nothing, and follows a router that starts or stops on its file."""

    def __init__(self, path: Path, thread: ThreadPoolExecutor | None = None) -> None:
        self.path = path
        # Only one, since it competes with generations for the GIL.
        self._thread = thread or ThreadPoolExecutor(1, "queries")
        self._database: Database | None = None
        self._opened_at: object = None

    def _file_state(self) -> tuple[bool, int]:
        return log_path(self.path).exists(), self.path.stat().st_mtime_ns if self.path.exists() else 0

    def current(self) -> Database:
        """This blocks, so call it before serving or from within `run`."""
        if self._database and self._database.file.is_snapshot and self._file_state() != self._opened_at:
            self._database.close()
            self._database = None
        if self._database is None:
            self._opened_at = self._file_state()
            self._database = Database(self.path, write=False)
        return self._database

    async def run(self, work: Callable[[Database], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, lambda: work(self.current()))

    def close(self) -> None:
        """This blocks until the work in hand is done."""
        self._thread.shutdown()
        if self._database:
            self._database.close()
