"""One router among several, whether its process is a child of ours or a Ray actor."""

import logging
import os
import threading
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

from msgspec import Struct

from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.rollouts import default_folder
from slime_router.rollouts.store.database import store_path
from slime_router.server import process, serving
from slime_router.server.app import SlimeRouter

logger = logging.getLogger(__name__)

RETRY_SECONDS = 5


class ShardSpec(Struct):
    config: Config
    plug_ins: list[str] | str | None
    has_default_folder: bool  # Then a node that does not see the driver's folder makes its own.
    secret: str  # By which the shards know one another.
    index: int = 0
    urls: list[str] = []

    @property
    def port(self) -> int:
        return self.config.port + self.index

    @property
    def folder(self) -> Path:
        assert self.config.data_dir is not None
        return Path(self.config.data_dir)

    def namespace(self) -> SimpleNamespace:
        """What a plug-in sees as `router.args`."""
        settings = asdict(self.config) | {"port": self.port, "middleware_paths": self.plug_ins}
        return SimpleNamespace(**{f"slime_router_{name}": value for name, value in settings.items()})


def drain_seconds(config: Config) -> float:
    """The longest that a shard takes to stop."""
    return config.drain_timeout + 2 * serving.LAST_REPLIES_SECONDS


class Shard:
    """A shard serves in a thread. If that fails the process ends, and whoever started it starts it again."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        self._server: serving.Server | None = None
        self._failure = ""
        self._stopping = threading.Event()
        process.set_up_logging()
        self._thread = threading.Thread(target=self._run, name="router", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        spec, config = self._spec, self._spec.config
        if spec.has_default_folder:
            default_folder.mark(spec.folder)
        elif not store_path(spec.folder, spec.index).is_file():
            raise RouterError(f"this node does not see {config.data_dir}: --data-dir must be shared by all nodes")
        with serving.bind(config.host, spec.port) as socket:
            self._server = SlimeRouter(
                spec.namespace(), _shard=spec.index, _shard_urls=spec.urls, _secret=spec.secret
            )._server()
            self._server.run([socket])

    def _run(self) -> None:
        try:
            self._serve()
        except RouterError as error:
            self._failure = str(error)
        finally:
            self._failure = self._failure or "its server ended"
            # At the first start the driver hears of it, and stops us meanwhile.
            if not self._stopping.wait(RETRY_SECONDS):
                logger.error("shard %d will restart: %s", self._spec.index, self._failure)
                os._exit(1)

    def wait(self) -> str:
        """Why it did not start, or "" once it listens."""
        while not self._failure and not (self._server and self._server.started):
            time.sleep(0.05)
        return self._failure

    def follow(self, urls: list[str]) -> None:
        """A shard may have moved. The list is changed in place, since the router holds it too."""
        self._spec.urls[:] = urls

    def stop(self) -> None:
        """Drain, and flush the store."""
        self._stopping.set()
        while self._thread.is_alive():
            if self._server:
                self._server.should_exit = True
            self._thread.join(0.05)
        if self._spec.has_default_folder and not store_path(self._spec.folder, 0).exists():
            default_folder.drop_delivered(self._spec.folder)  # The driver sees only its own node's.
