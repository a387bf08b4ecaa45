"""`serve`."""

import signal
from typing import Annotated

from cyclopts import Parameter

from slime_router.core.config import Config


def serve(*, config: Annotated[Config, Parameter(name="*")] = Config()) -> None:  # noqa: B008
    """Run the router."""
    if config.shards == 1:
        from slime_router.server.app import run_router

        run_router(config)
        return
    from slime_router.cluster import start_shards
    from slime_router.server import process

    process.set_up_logging()
    with start_shards(config):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            while True:
                signal.pause()
        except KeyboardInterrupt:
            pass
