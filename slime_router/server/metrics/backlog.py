"""Why a trainer may be waiting: what is open, what is undelivered, and whether anything can be recorded."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from msgspec import Struct

from radix.clock import seconds
from slime_router.core.errors import RouterError
from slime_router.fleet.fleet import Fleet
from slime_router.rollouts.groups import views
from slime_router.rollouts.groups.groups import Groups
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.database import Database

OLDEST_SHOWN = 10
PATIENCE_SECONDS = 1
BACKLOG_GAUGES = {
    "undelivered_rollouts": "Rewarded rollouts that the slowest reader has not passed.",
    "open_episodes": "Sessions that a trainer has opened, and that have not ended.",
    "oldest_episode_seconds": "The age of the oldest of those.",
    "open_groups": "Groups that are not complete.",
    "oldest_group_seconds": "The age of the oldest of those.",
    "wanted_groups": "Groups that readers have asked for and not got.",
    "paused_seconds": "For how long the whole fleet has been paused.",
    "disk_full": "1 while turns are refused because the store cannot write them.",
    "store_stalled_seconds": "For how long the store has been at one write.",
}


class Backlog(Struct):
    """One shard's backlog. Only the first knows of groups and readers."""

    gauges: dict[str, float]
    groups: dict[int, dict[str, Any]] = {}  # The oldest that are open.
    readers: list[dict[str, Any]] = []


async def backlog_of(rollouts: Rollouts, fleet: Fleet, groups: Groups) -> Backlog:
    """This must not wait for the store's writer, whose being stuck is one of the things that it tells."""
    backlog = Backlog(dict.fromkeys(BACKLOG_GAUGES, 0.0))
    if groups.shards.index == 0:
        with suppress(RouterError, TimeoutError):  # The feed is then a little behind, and other figures say why.
            await asyncio.wait_for(groups.until_current(), PATIENCE_SECONDS)
        await _add_feed(backlog, groups)
    episodes, oldest = await rollouts.reader.run(Database.backlog)
    backlog.gauges |= {
        "open_episodes": episodes,
        "oldest_episode_seconds": time.time() - seconds(oldest) if oldest else 0.0,
        "paused_seconds": fleet.paused_seconds,
        "disk_full": float(bool(await rollouts.store.refusal())),
        "store_stalled_seconds": rollouts.store.stalled_seconds,
    }
    return backlog


async def _add_feed(backlog: Backlog, groups: Groups) -> None:
    trainer, readers = groups.delivery.trainer(), await groups.delivery.described()
    size, lags = trainer.cursor.size if trainer else 0, [reader["lag"] for reader in readers if reader["train"]]

    def read(tables: FeedTables) -> None:
        backlog.groups = views.open_groups(tables, size, 0, OLDEST_SHOWN)
        backlog.gauges |= {
            "undelivered_rollouts": max(lags) if lags else tables.count_rollouts_after(0, 0, train=True),
            "open_groups": tables.count_open(size),
            "oldest_group_seconds": max((group["age"] for group in backlog.groups.values()), default=0.0),
            "wanted_groups": sum(reader["wanted"] for reader in readers),
        }

    backlog.readers = readers
    await groups.feed.read(read)
