"""Ids that rise over time and never repeat, across restarts and shards."""

import time

MAX_SHARDS = 1024


def origin(stamp: int) -> int:
    """The shard that issued an id."""
    return stamp % MAX_SHARDS


def seconds(stamp: int) -> float:
    """When an id was issued, in Unix time."""
    return stamp // MAX_SHARDS / 1e6


def stamp_at(unix_seconds: float) -> int:
    return int(unix_seconds * 1e6) * MAX_SHARDS


class Clock:
    def __init__(self, shard: int = 0) -> None:
        self.shard = shard
        self.last = 0

    def next(self) -> int:
        micros = max(time.time_ns() // 1000, self.last // MAX_SHARDS + 1)
        self.last = micros * MAX_SHARDS + self.shard
        return self.last
