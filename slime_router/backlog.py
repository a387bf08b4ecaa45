"""Why a trainer may be waiting: what is open, what is undelivered, and whether anything can be recorded."""

import time

from msgspec import Struct

from radix.clock import seconds
from slime_router.fleet.fleet import Fleet
from slime_router.rollouts import reader
from slime_router.rollouts.groups.views import Waiting
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.sqlite import StoreError
from slime_router.shards.groups import ShardGroups

GAUGES = {
    "undelivered_rollouts": "Finished rollouts that no trainer has shown that it has.",
    "open_episodes": "Sessions that a trainer has opened, and that have not ended.",
    "oldest_episode_seconds": "The age of the oldest of those.",
    "open_groups": "Groups that are not complete.",
    "oldest_group_seconds": "The age of the oldest of those.",
    "wanted_groups": "Groups that a trainer has asked for and not got.",
    "paused_seconds": "For how long the whole fleet has been paused.",
    "disk_full": "1 while turns are refused because the store's disk is full.",
}


class Backlog(Struct):
    """Of one shard."""

    gauges: dict[str, float]
    groups: Waiting


async def backlog_of(rollouts: Rollouts, fleet: Fleet, groups: ShardGroups) -> Backlog:
    def age(stamp: int | None) -> float:
        return time.time() - seconds(stamp) if stamp else 0.0

    stored = (await rollouts.reader.read(reader.Backlog())).backlog
    assert stored is not None
    try:
        waiting = await groups.waiting_here()
    except StoreError:  # Groups cannot be worked out on a full disk, which `disk_full` says.
        waiting = Waiting()
    gauges = {
        "undelivered_rollouts": stored.undelivered,
        "open_episodes": stored.open_episodes,
        "oldest_episode_seconds": age(stored.oldest_episode),
        "open_groups": waiting.count,
        "oldest_group_seconds": age(waiting.oldest[0].id if waiting.oldest else None),
        "wanted_groups": groups.wanted,
        "paused_seconds": fleet.paused_seconds,
        "disk_full": float(await rollouts.store.is_full()),
    }
    return Backlog(gauges, waiting)
