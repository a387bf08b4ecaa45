"""What `GET /demand` says. The runner paces itself by it."""

from typing import Literal

from msgspec import Struct

# What has become of a group since a rollback: it is in the weights that survive, it is not, or it has yet to be read.
Fate = Literal["kept", "lost", "unread"]
MAX_FATES = 1000


class Demand(Struct):
    """All counts are of groups."""

    updates: int  # Of the weights, since the router started.
    batch: int  # What the trainer takes from one update to the next; 0 until it has asked.
    stride: int  # The staleness that one update adds.
    taken: int  # Since the last update.
    wanted: int  # It waits for these now.
    ready: int  # Complete, and not yet read.


class RouterStatus(Struct):
    data_dir: str
    store: str  # Its name, which is another if the folder has been made anew.
    weight_version: str
    epoch: int
    lineage: str  # Changes at each rollback.
    requests: int
    in_flight: int
    queued: int
    capacity: int
    workers: dict[str, int]  # By state.
    frozen_models: list[str]
    trainer: Demand

    @property
    def where(self) -> str:
        return f"{self.data_dir} (store {self.store})"

    def is_at(self, where: str) -> bool:
        """A journal of format 3 has only the folder."""
        return where in (self.where, self.data_dir)
