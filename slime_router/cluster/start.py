"""Starting shards, and stopping them."""

import secrets
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from slime_router.cluster import local, on_ray
from slime_router.cluster.shard import ShardSpec
from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.rollouts import default_folder
from slime_router.rollouts.arrange import prepare_folder


class RunningShards:
    """Any of `urls` answers for all of them. `url` is on the driver's node, at the configured port."""

    def __init__(self, urls: list[str], cleanup: ExitStack) -> None:
        self.urls = urls
        self.url = urls[0]
        self._cleanup = cleanup

    def stop(self) -> None:
        """Drain every shard and flush its store."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def start_shards(args: Any, shards: int | None = None) -> RunningShards:
    """Start routers on consecutive ports, and return when all listen. `args` is as for `SlimeRouter`.

    They run on the Ray that this process is connected to, else on `slime_router_ray_address`, else as child processes.
    """
    config = Config.from_args(args)
    if shards is not None:
        config = replace(config, shards=shards)
    if not config.port:
        raise RouterError("shards listen on consecutive ports, so --port cannot be 0")
    folder = prepare_folder(config, has_port=True)
    plug_ins = getattr(args, "slime_router_middleware_paths", None)
    spec = ShardSpec(replace(config, data_dir=str(folder)), plug_ins, not config.data_dir, secrets.token_hex())
    with ExitStack() as cleanup:
        if spec.has_default_folder:
            cleanup.callback(default_folder.drop_delivered, folder)
        if config.ray_address or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            urls = on_ray.start(spec, cleanup)
        else:
            urls = local.start(spec, cleanup)
        return RunningShards(urls, cleanup.pop_all())
