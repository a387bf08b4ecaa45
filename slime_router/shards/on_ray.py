"""Shards as actors, spread over a Ray cluster's nodes. Ray starts an actor again whenever its process dies."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from slime_router.errors import RouterError, one_line
from slime_router.extras import require
from slime_router.shards.shard import Shard, ShardSpec, drain_seconds
from slime_router.web.urls import is_loopback, url_of

logger = logging.getLogger(__name__)

ANY_ADDRESS = ("0.0.0.0", "::")
# Ray runs actors at nice 15, where a busy node would starve the process that every generation passes through.
FULL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}


class Node(NamedTuple):
    id: str
    listen_on: str
    call_at: str


def start(spec: ShardSpec, cleanup: ExitStack) -> list[str]:
    """Returns the shards' URLs once all listen."""
    require("ray", "ray", "--ray-address")
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    config = spec.config
    if not ray.is_initialized():
        cleanup.callback(ray.shutdown)
        try:
            ray.init(config.ray_address)
        except (OSError, ValueError) as error:
            raise RouterError(f"cannot use Ray ({config.ray_address}): {one_line(error)}") from None
    usable = _nodes(config.host)
    nodes = [usable[index % len(usable)] for index in range(config.shards)]
    urls = [url_of(node.call_at, config.port + index) for index, node in enumerate(nodes)]
    actors: list[Any] = []
    for index, node in enumerate(nodes):
        # Pinned, so that its address outlives a restart. No CPU is reserved, so that it never holds up a trainer.
        pinned = NodeAffinitySchedulingStrategy(node.id, soft=False)
        as_actor = ray.remote(num_cpus=0, max_restarts=-1, scheduling_strategy=pinned, runtime_env=FULL_PRIORITY)
        own = structs.replace(spec, config=replace(config, host=node.listen_on), index=index, urls=urls)
        actors.append(as_actor(Shard).remote(own))
    cleanup.callback(_stop, actors, drain_seconds(config))
    for index, failure in enumerate(ray.get([actor.wait.remote() for actor in actors])):
        if failure:
            raise RouterError(f"shard {index} did not start: {failure}")
    return urls


def _nodes(host: str) -> list[Node]:
    """The nodes that can serve, the driver's first."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != here)
    found = []
    for node in alive:
        address = node["NodeManagerAddress"]
        if host in ANY_ADDRESS:
            found.append(Node(node["NodeID"], host, address))
        elif address == alive[0]["NodeManagerAddress"]:
            found.append(Node(node["NodeID"], host, host))
        elif not is_loopback(host):
            found.append(Node(node["NodeID"], address, address))
    if len(found) < len(alive):
        logger.warning("--host %s keeps every shard on this machine; pass its own address to use all nodes", host)
    return found


def _stop(actors: list[Any], seconds: float) -> None:
    import ray

    _, late = ray.wait([actor.stop.remote() for actor in actors], num_returns=len(actors), timeout=seconds)
    if late:
        logger.warning("%d shard(s) did not drain in time", len(late))
    for actor in actors:
        ray.kill(actor)
