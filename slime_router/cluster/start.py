"""Placing shards on a Ray cluster's nodes, and stopping them."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

from slime_router import server
from slime_router.cluster.local import start_local_ray
from slime_router.cluster.shard import Shard
from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.extras import require
from slime_router.store import folder
from slime_router.text.model import one_line

logger = logging.getLogger(__name__)

ANY_ADDRESS = ("0.0.0.0", "::")
PLUG_INS = "slime_router_middleware_paths"

# Ray runs actors at nice 15, where a busy node would starve the process that every generation passes through.
FULL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}


class RunningShards:
    """Any of `urls` answers for all of them. `url` is on the driver's node, at the configured port."""

    def __init__(self, urls: list[str], cleanup: ExitStack) -> None:
        self.urls, self.url, self._cleanup = urls, urls[0], cleanup

    def stop(self) -> None:
        """Drain every shard and flush its store."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def _nodes(host: str) -> list[tuple[str, str, str]]:
    """For each node that can serve, the driver's first: its id, the address to listen on, and the one to call."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != here)
    found = []
    for node in nodes:
        address = node["NodeManagerAddress"]
        if host in ANY_ADDRESS:
            found.append((node["NodeID"], host, address))
        elif address == nodes[0]["NodeManagerAddress"]:
            found.append((node["NodeID"], host, host))
        elif not server.is_loopback(host):
            found.append((node["NodeID"], address, address))
    if len(found) < len(nodes):
        logger.warning("--host %s keeps every shard on this machine; pass its own address to use all nodes", host)
    return found


def _stop(actors: list[Any], seconds: float) -> None:
    import ray

    _, late = ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=seconds)
    if late:
        logger.warning("%d shard(s) did not drain in time", len(late))
    for actor in actors:
        ray.kill(actor)


def start_shards(args: Any, shards: int | None = None) -> RunningShards:
    """Start routers on consecutive ports, and return when all listen. `args` is as for `SlimeRouter`.

    They run on the Ray that this process is connected to, else on `slime_router_ray_address`, else on a local one.
    """
    require("ray", "ray", "running shards")
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    config = Config.from_args(args)
    data_dir = config.data_dir and str(Path(config.data_dir).resolve())
    config = replace(config, shards=config.shards if shards is None else shards, data_dir=data_dir)
    if not config.port:
        raise RouterError("shards listen on consecutive ports, so --port cannot be 0")
    if data_dir:
        folder.arrange(Path(data_dir), config.shards)
    with ExitStack() as cleanup:
        if not ray.is_initialized():
            cleanup.callback(ray.shutdown)
            try:
                ray.init(config.ray_address) if config.ray_address else start_local_ray()
            except (OSError, ValueError) as error:
                raise RouterError(f"cannot use Ray ({config.ray_address or 'local'}): {one_line(error)}") from None
        nodes = _nodes(config.host)
        places = [nodes[index % len(nodes)] for index in range(config.shards)]
        urls = [server.url_of(address, config.port + index) for index, (_, _, address) in enumerate(places)]
        actors: list[Any] = []
        for index, (node, host, _) in enumerate(places):
            settings = asdict(config) | {"host": host, "port": config.port + index}
            own = SimpleNamespace(**{f"slime_router_{name}": value for name, value in settings.items()})
            setattr(own, PLUG_INS, getattr(args, PLUG_INS, None))
            # Pinned, so that its address outlives a restart. No CPU is reserved, so that it never holds up a trainer.
            pinned = NodeAffinitySchedulingStrategy(node, soft=False)
            actor = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=pinned, runtime_env=FULL_PRIORITY)
            actors.append(actor(Shard).remote(own, index, urls))
        cleanup.callback(_stop, actors, config.drain_timeout + 2 * server.LAST_REPLIES_SECONDS)
        for index, failure in enumerate(ray.get([actor.wait.remote() for actor in actors])):
            if failure:
                raise RouterError(f"shard {index} did not start: {failure}")
        return RunningShards(urls, cleanup.pop_all())
