"""One router inside a Ray actor."""

import logging
import os
import threading
import time
from pathlib import Path
from typing import Any

from slime_router import server
from slime_router.app import SlimeRouter
from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.store.database import store_path

logger = logging.getLogger(__name__)

RETRY_SECONDS = 5
REST_SECONDS = 1


class Shard:
    """Ray runs `__init__` again whenever the process dies, and that is all the recovery there is."""

    def __init__(self, args: Any, index: int, urls: list[str]) -> None:
        self._args, self._index, self._urls = args, index, urls
        self._server: server.Server | None = None
        self._failure = ""
        self._stopping = threading.Event()
        server.set_up_process()
        server.keep_long_prompts_off_the_heap()
        self._thread = threading.Thread(target=self._run, name="router", daemon=True)
        self._thread.start()
        self._rest_soon()

    def _rest_soon(self) -> None:
        import ray

        ray.get_runtime_context().current_actor.rest.options(enable_task_events=False).remote()

    def rest(self) -> None:
        """An idle actor takes the GIL every 10 ms to look for signals, which adds 2% to the router's CPU."""
        if not self._stopping.wait(REST_SECONDS):
            self._rest_soon()

    def _serve(self) -> None:
        config = Config.from_args(self._args)
        if config.data_dir and not store_path(Path(config.data_dir), self._index).is_file():
            raise RouterError(f"this node does not see {config.data_dir}: --data-dir must be shared by all nodes")
        with server.bind(config.host, config.port) as socket:
            self._server = SlimeRouter(self._args, _shard=self._index, _shard_urls=self._urls)._server()
            self._server.run([socket])

    def _run(self) -> None:
        try:
            self._serve()
        except RouterError as error:
            self._failure = str(error)
        finally:
            self._failure = self._failure or "its server ended"
            # At the first start the driver hears of it and stops us. Later, only Ray can try again.
            if not self._stopping.wait(RETRY_SECONDS):
                logger.error("shard %d will restart: %s", self._index, self._failure)
                os._exit(1)

    def wait(self) -> str:
        """Why it did not start, or "" once it listens."""
        while not self._failure and not (self._server and self._server.started):
            time.sleep(0.05)
        return self._failure

    def stop(self) -> None:
        """Drain, and flush the store."""
        self._stopping.set()
        while self._thread.is_alive():
            if self._server:
                self._server.should_exit = True
            self._thread.join(0.05)
