"""How many episodes to run at once, and which groups the trainer will still be able to use. All are pure functions."""

import math
from collections.abc import Collection
from typing import NamedTuple

from slime_router.core.demand import Demand

LEAST_AT_ONCE = 16
# A short queue keeps the workers from idling between requests.
SPARE_SHARE = 0.1
BUSY_CPU = 0.9
FREE_MEMORY_SHARE = 0.15
SHRINK = 0.9


class Conditions(NamedTuple):
    running: int  # Episodes.
    in_flight: int  # Generations at the router, with those that are `queued`.
    queued: int
    capacity: int
    are_calling: bool  # Most of the episodes that were begun have reached the router, so their load shows.
    cpu: float  # Of this machine, from 0 to 1.
    free_memory: float  # A share, like the next.
    memory_each: float  # What an episode seems to take.
    most: int  # That the limit on open files allows.


def next_limit(limit: int, now: Conditions) -> int:
    """The limit doubles until the workers or this machine are full. Lowering it ends no episode: fewer begin."""
    spare_memory = now.free_memory - FREE_MEMORY_SHARE
    if spare_memory < 0:
        return max(min(limit, math.floor(SHRINK * now.running)), 1)
    queued = max(now.queued, now.in_flight - now.capacity)
    wanted_queue = max(SPARE_SHARE * (now.in_flight - queued), LEAST_AT_ONCE / 2)
    if queued > 2 * wanted_queue:
        return min(max(math.floor(SHRINK * now.running), LEAST_AT_ONCE), limit)
    if queued > wanted_queue or now.cpu > BUSY_CPU or now.running < SHRINK * limit:
        return limit
    growth = float(limit if now.are_calling else LEAST_AT_ONCE)
    if now.in_flight:
        growth = min(growth, now.running * ((1 + SPARE_SHARE) * now.capacity / now.in_flight - 1))
    if now.memory_each > 0:
        growth = min(growth, spare_memory / now.memory_each / 2)
    return min(limit + max(math.ceil(growth), 0), now.most)


def last_usable_update(trainer: Demand, max_staleness: int) -> int:
    """A group that begins now must be taken before the update after this one."""
    return trainer.updates + max_staleness // trainer.stride


def _places(trainer: Demand, update: int) -> int:
    """The places in the batches up to that update's, for groups that are not complete yet."""
    return (update - trainer.updates + 1) * trainer.batch - trainer.taken - trainer.ready


def room_for_groups(trainer: Demand, max_staleness: int, unfinished: int) -> int:
    """A trainer that waits is never left waiting, whatever its batches have been so far."""
    if not trainer.batch:
        return 1 - trainer.ready - unfinished
    places = _places(trainer, last_usable_update(trainer, max_staleness))
    return max(places, trainer.wanted - trainer.ready) - unfinished


def may_complete(trainer: Demand, deadline: int, others: Collection[int]) -> bool:
    """Whether a group can go to the trainer without taking the last place that an older one could still have.

    The trainer takes groups as they complete. Quick ones would crowd out the long ones, which then would never train.
    `deadline` and `others` are from `last_usable_update`, for this group and for all that are unfinished.
    """
    if not trainer.batch:
        return True
    older = sorted(other for other in others if trainer.updates <= other < deadline)
    return all(not 0 < _places(trainer, other) <= count for count, other in enumerate(older, 1))
