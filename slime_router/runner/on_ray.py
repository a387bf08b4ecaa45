"""Playing episodes on the nodes of a Ray cluster. Each node has one actor, which plays them as the runner would."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from slime_router.core.errors import RouterError, one_line
from slime_router.core.extras import require
from slime_router.core.open_files import raise_file_limit
from slime_router.core.urls import is_loopback
from slime_router.runner.episode import Episode, Result
from slime_router.runner.machine import MOST_AT_ONCE, Machine
from slime_router.runner.pace import LEAST_AT_ONCE
from slime_router.runner.player import Player, Stage, Tried
from slime_router.runner.retrying_client import RetryingClient
from slime_router.runner.roles import Roles
from slime_router.runner.task_set import TaskSet

logger = logging.getLogger(__name__)

WATCH_SECONDS = 1
NO_NODE_SECONDS = 900


class NodeActor:
    def __init__(self, url: str, api_key: str | None) -> None:
        raise_file_limit()
        self._stage = Stage(RetryingClient(url, api_key))
        self._machine = Machine()
        self._players: dict[str, Player] = {}
        self._playing: set[asyncio.Task[Tried]] = set()

    async def play(self, name: str, roles: Roles, evaluates: bool, episode: Episode) -> Tried:
        if name not in self._players:
            self._players[name] = Player(self._stage, roles, evaluates=evaluates)
        playing = asyncio.create_task(self._players[name].play(episode))
        self._playing.add(playing)
        playing.add_done_callback(self._playing.discard)
        return await playing

    async def read(self) -> tuple[int, tuple[float, float, float]]:
        return self._machine.most, self._machine.read(len(self._playing))

    async def close(self) -> None:
        """Each episode that is still running gets its teardown."""
        for playing in self._playing:
            playing.cancel()
        await asyncio.gather(*self._playing, return_exceptions=True)
        await self._stage.close()


@dataclass
class RayEpisodeNode:
    actor: Any
    cpus: float
    running: int = 0
    most: int = 0
    reading: tuple[float, float, float] = (0, 1, 0)


class RayNodes:
    """It also stands for the whole cluster when the runner asks how busy its machine is."""

    def __init__(self, ray: Any, router: RetryingClient) -> None:
        self._ray = ray
        self._router = router
        self._nodes: dict[str, RayEpisodeNode] = {}
        errors = ray.exceptions
        self._actor_is_lost = errors.RayActorError, errors.ActorUnschedulableError, errors.OutOfMemoryError

    @property
    def most(self) -> int:
        return sum(node.most for node in self._nodes.values()) or LEAST_AT_ONCE

    def read(self, running: int) -> tuple[float, float, float]:
        readings = [node.reading for node in self._nodes.values()] or [(1, 1, 0)]
        cpu, free, each = map(fmean, zip(*readings, strict=True))
        return cpu, free, each / len(readings)

    async def find_nodes(self) -> None:
        """A node without CPUs, as a cluster's head often is, plays nothing."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        url, alive = self._router.client.url, [one for one in await asyncio.to_thread(self._ray.nodes) if one["Alive"]]
        if is_loopback(urlsplit(url).hostname or "") and len({node["NodeManagerAddress"] for node in alive}) > 1:
            raise RouterError(f"other nodes cannot reach the router as {url}: give its address on the network as --url")
        for node in alive:
            if node["NodeID"] not in self._nodes and node["Resources"].get("CPU"):
                pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                as_actor = self._ray.remote(num_cpus=0, scheduling_strategy=pinned, max_concurrency=MOST_AT_ONCE + 2)
                actor = as_actor(NodeActor).remote(url, self._router.api_key)
                self._nodes[node["NodeID"]] = RayEpisodeNode(actor, node["Resources"]["CPU"])

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            for node in list(self._nodes.values()):
                with suppress(*self._actor_is_lost):  # The node's next episode finds it lost.
                    node.most, node.reading = await node.actor.read.remote()
            await self.find_nodes()

    def player_for(self, task_set: TaskSet) -> Callable[[Episode], Awaitable[Tried]]:
        return partial(self._play, secrets.token_hex(8), task_set.roles, task_set.evaluate)

    async def _play(self, name: str, roles: Roles, evaluates: bool, episode: Episode) -> Tried:
        deadline = time.monotonic() + NO_NODE_SECONDS
        while not self._nodes:
            if time.monotonic() > deadline:
                raise RouterError("the run has stopped, because the Ray cluster has no node with a CPU")
            await asyncio.sleep(WATCH_SECONDS)
        node_id, node = min(self._nodes.items(), key=lambda pair: (pair[1].running + 1) / pair[1].cpus)
        node.running += 1
        try:
            tried: Tried = await node.actor.play.remote(name, roles, evaluates, episode)
            return tried
        except self._actor_is_lost as error:
            if self._nodes.get(node_id) is node:
                del self._nodes[node_id]
                logger.warning("a Ray node is lost, so its episodes are played again: %s", one_line(error))
            failure = "its Ray node was lost"
            return Tried(Result(failure=failure), may_try_again=True, files={"failure.txt": failure.encode()})
        except self._ray.exceptions.RayTaskError as error:
            raise RouterError(f"a Ray node cannot play an episode: {one_line(error.cause)}") from None
        finally:
            node.running -= 1

    async def close(self) -> None:
        await asyncio.gather(*(node.actor.close.remote() for node in self._nodes.values()), return_exceptions=True)
        for node in self._nodes.values():
            self._ray.kill(node.actor)


@asynccontextmanager
async def ray_nodes(router: RetryingClient) -> AsyncIterator[RayNodes]:
    """The cluster is the one that this process has joined, or `RAY_ADDRESS`, or the one on this machine."""
    require("ray", "ray", "--ray")
    import ray

    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            await asyncio.to_thread(ray.init, "auto")
    except (OSError, ValueError) as error:
        raise RouterError(f"cannot join a Ray cluster: {one_line(error)}") from None
    nodes = RayNodes(ray, router)
    try:
        await nodes.find_nodes()
        yield nodes
    finally:
        await nodes.close()
        if is_ours:
            ray.shutdown()
