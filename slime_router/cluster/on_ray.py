"""Shards as actors, spread over a Ray cluster's nodes. The driver starts one again whenever its process dies.

If its node is gone, it starts on another. The lock on its store keeps it from writing while the old process still does.
"""

import logging
import threading
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from slime_router.cluster.shard import Shard, ShardSpec, drain_seconds
from slime_router.core.errors import RouterError, one_line
from slime_router.core.extras import require
from slime_router.core.urls import is_loopback, url_of

logger = logging.getLogger(__name__)

ANY_ADDRESS = ("0.0.0.0", "::")
# Ray runs actors at nice 15, where a busy node would starve the process that every generation passes through.
FULL_PRIORITY = {"env_vars": {"RAY_worker_niceness": "0"}}
WATCH_SECONDS = 1


class RayNode(NamedTuple):
    id: str
    listen_on: str
    call_at: str


class Actors:
    def __init__(self, spec: ShardSpec, usable: list[RayNode]) -> None:
        self._spec = spec
        self._nodes = [usable[index % len(usable)] for index in range(spec.config.shards)]
        self.urls = list(map(self._url_of, range(len(self._nodes))))  # Changed in place when a shard moves.
        self._actors = list(map(self._spawn, range(len(self._nodes))))
        self._stranded: set[int] = set()
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._keep_running, name="shards", daemon=True)

    def _url_of(self, index: int) -> str:
        return url_of(self._nodes[index].call_at, self._spec.config.port + index)

    def _spawn(self, index: int) -> Any:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        node, spec = self._nodes[index], self._spec
        # Pinned, so that we know its address. No CPU is reserved, so that it never holds up a trainer.
        pinned = NodeAffinitySchedulingStrategy(node.id, soft=False)
        as_actor = ray.remote(num_cpus=0, scheduling_strategy=pinned, runtime_env=FULL_PRIORITY)
        own = structs.replace(spec, config=replace(spec.config, host=node.listen_on), index=index, urls=self.urls)
        return as_actor(Shard).remote(own)

    def wait(self) -> None:
        import ray

        for index, failure in enumerate(ray.get([actor.wait.remote() for actor in self._actors])):
            if failure:
                raise RouterError(f"shard {index} did not start: {failure}")
        self._watcher.start()

    def _keep_running(self) -> None:
        """Each is told the URLs again and again, and that call fails once it has died."""
        import ray

        calls: dict[int, Any] = {}
        while not self._stopping.wait(WATCH_SECONDS) and ray.is_initialized():
            for index, actor in enumerate(self._actors):
                try:
                    if index not in calls:
                        calls[index] = actor.follow.remote(self.urls)
                    _, unanswered = ray.wait([calls[index]], timeout=0)
                    if unanswered:
                        continue
                    if _has_died(calls.pop(index)):
                        self._start_again(index)
                except Exception:  # Such as Ray's own servers being away. The shards still need watching afterwards.
                    logger.exception("shard %d could not be checked or started this time", index)

    def _start_again(self, index: int) -> None:
        usable = _nodes(self._spec.config.host)
        if self._nodes[index] not in usable:
            if self._spec.has_default_folder:  # Elsewhere it would serve an empty store, as if nothing were lost.
                if index not in self._stranded:
                    logger.error("shard %d is lost with its node: only a shared --data-dir lets it move", index)
                self._stranded.add(index)
                return
            self._nodes[index] = min(usable, key=self._nodes.count)
            self.urls[index] = self._url_of(index)
        logger.error("shard %d has ended, and is started again at %s", index, self.urls[index])
        self._actors[index] = self._spawn(index)

    def stop(self) -> None:
        import ray

        self._stopping.set()
        if self._watcher.is_alive():
            self._watcher.join()
        stops = [actor.stop.remote() for actor in self._actors]
        _, late = ray.wait(stops, num_returns=len(stops), timeout=drain_seconds(self._spec.config))
        if late:
            logger.warning("%d shard(s) did not drain in time", len(late))
        for actor in self._actors:
            ray.kill(actor)


def _has_died(call: Any) -> bool:
    import ray

    try:
        ray.get(call)
    except (ray.exceptions.ActorDiedError, ray.exceptions.ActorUnschedulableError, ray.exceptions.OutOfMemoryError):
        return True
    except ray.exceptions.ActorUnavailableError:
        return False  # Ray does not know yet.
    return False


def start(spec: ShardSpec, cleanup: ExitStack) -> list[str]:
    """Returns the shards' URLs once all listen."""
    require("ray", "ray", "--ray-address")
    import ray

    config = spec.config
    if not ray.is_initialized():
        cleanup.callback(ray.shutdown)
        try:
            ray.init(config.ray_address)
        except (OSError, ValueError) as error:
            raise RouterError(f"cannot use Ray ({config.ray_address}): {one_line(error)}") from None
    usable = _nodes(config.host)
    if len(usable) < sum(node["Alive"] for node in ray.nodes()):
        message = "--host %s keeps every shard on this machine; pass its own address to use all nodes"
        logger.warning(message, config.host)
    actors = Actors(spec, usable)
    cleanup.callback(actors.stop)
    actors.wait()
    return actors.urls


def _nodes(host: str) -> list[RayNode]:
    """The nodes that can serve, the driver's first."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != here)
    found = []
    for node in alive:
        address = node["NodeManagerAddress"]
        if host in ANY_ADDRESS:
            found.append(RayNode(node["NodeID"], host, address))
        elif address == alive[0]["NodeManagerAddress"]:
            found.append(RayNode(node["NodeID"], host, host))
        elif not is_loopback(host):
            found.append(RayNode(node["NodeID"], address, address))
    return found
