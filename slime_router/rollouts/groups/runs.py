"""What runners and the trainer learn of each other: that the tasks have run out, and which a rollback has undone."""

import time
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from radix.clock import seconds
from slime_router.core.demand import Fate
from slime_router.rollouts.groups.delivery import Delivery
from slime_router.rollouts.groups.feed import Feed
from slime_router.rollouts.groups.group import FeedGroup
from slime_router.rollouts.groups.readers import Reader
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.rollouts import Rollouts
from slime_router.shards.operations import Sharded, on_first

MAX_RUNS = 256
SILENT_SECONDS = 60  # A runner renews its notice several times in this long.
NEVER_TRAINED = ("stale", "lost", "earlier", "incomplete", "")


class RunNotice(NamedTuple):
    """The last that a runner has said."""

    ended_in: str  # The lineage of the weights when it ended. Empty while it has tasks to play.
    stamp: int


def last_ending(notices: Collection[RunNotice], started: int, now: float) -> RunNotice | None:
    """The latest notice, if that is an ending and every unfinished run is silent. `started` is the router's stamp."""
    latest = max(notices, key=lambda notice: notice.stamp, default=None)
    heard_at = (seconds(max(notice.stamp, started)) for notice in notices if not notice.ended_in)
    if latest is None or not latest.ended_in or any(now - moment < SILENT_SECONDS for moment in heard_at):
        return None
    return latest


class Runs(Sharded):
    def __init__(self, rollouts: Rollouts, feed: Feed, delivery: Delivery) -> None:
        """This blocks, so it is for before serving."""
        super().__init__(feed.shards)
        self._rollouts = rollouts
        self._feed = feed
        self._delivery = delivery
        self._started = rollouts.clock.next()
        self._notices = rollouts.store.database.get("runs", dict[str, RunNotice]) or {}  # By each run's name.

    @on_first
    async def note(self, name: str, ended_in: str | None) -> None:
        """`ended_in` is the lineage that the run has caught up with, or None while it has tasks to play."""
        others = [pair for pair in self._notices.items() if pair[0] != name][1 - MAX_RUNS :]
        notices = self._notices = dict(others) | {name: RunNotice(ended_in or "", self._rollouts.clock.next())}
        await self._rollouts.store.write(lambda database: database.put("runs", notices))

    @on_first
    async def have_ended(self, since: int) -> bool:
        """A run that ended before `since` is of an earlier experiment, and one before a rollback has more to play."""
        ending = last_ending(self._notices.values(), self._started, time.time())
        if ending is None or ending.ended_in != self._rollouts.versions.lineage or ending.stamp <= since:
            return False
        return not await self._feed.current(FeedTables.awaits_teacher)

    @on_first
    async def fates(self, finished: dict[str, int]) -> dict[str, Fate]:
        """`finished` has each group's name, and the stamp of its last reward."""
        trainer = self._delivery.trainer()
        if trainer is None or trainer.lineage != self._rollouts.versions.lineage:
            return dict.fromkeys(finished, "unread" if trainer else "kept")
        reader = replace(trainer)
        await self._rollouts.store.read(lambda database: None)  # This waits until its last page's results are stored.

        def read(tables: FeedTables) -> dict[str, Fate]:
            return {name: fate_of(tables.latest_named(name, 1), stamp, reader) for name, stamp in finished.items()}

        return await self._feed.current(read)


def fate_of(latest: list[FeedGroup], finished: int, trainer: Reader) -> Fate:
    if not latest:  # The store has forgotten it.
        return "kept" if finished <= trainer.began_at else "lost"
    [group] = latest
    if not group.result and (group.unscored or not group.closed or group.last > trainer.served):
        return "unread"
    return "lost" if group.result in NEVER_TRAINED else "kept"
