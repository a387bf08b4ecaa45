"""`view`."""

import logging
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from slime_router.core.config import Config
from slime_router.core.urls import is_loopback, url_of
from slime_router.rollouts.keys import SessionKey
from slime_router.server import process, serving
from slime_router.server.access import AccessControl
from slime_router.viewer.folder import FolderViewer

logger = logging.getLogger(__name__)


class NoRouter:
    async def _start(self) -> None:
        """There are no workers to meet."""

    async def _is_current(self, key: SessionKey) -> bool:
        return False

    async def _knows_owner(self, digest: bytes) -> bool:
        return False


def view(
    *,
    data_dir: Path,
    host: str = "127.0.0.1",
    port: int = 30100,
    admin_key: Annotated[str | None, Parameter(env_var="SLIME_ROUTER_ADMIN_KEY")] = None,
) -> None:
    """Open a data folder in the viewer, read-only. It needs no worker and no model.

    Args:
        data_dir: A router's data folder, whether or not the router runs.
        admin_key: The password that the browser must give.
        host: Address to listen on.
        port: Port to listen on.
    """
    config = Config(host=host, port=port, admin_key=admin_key)
    process.set_up_logging()
    with serving.bind(host, port) as socket:
        app = AccessControl(FolderViewer(data_dir.expanduser()).app, config, NoRouter())
        if not is_loopback(host) and not admin_key:
            logger.warning("without --admin-key, anyone who can reach this port can read the rollouts")
        socket.listen()  # A browser that follows the link at once then waits, and is not refused.
        print(f"Open {url_of(host, socket.getsockname()[1])}/ui", flush=True)
        serving.Server(app, 0, lambda: None, tune_process=False).run([socket])
