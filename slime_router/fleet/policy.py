"""Where an attempt runs, and whether it must wait. Every function here is pure: `scheduler.py` acts on the answers.

With more rollouts than a KV cache holds, each one is evicted while it waits for a tool, and every turn reads its whole
history again. It is quicker to finish some first. So a cache has residents, whose turns go straight to it, and any
other turn waits for room.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from slime_router.core.config import Policy

# A worker keeps the turns whose prefix it holds until it has this much more to do than the least loaded one.
OVERLOAD_RATIO = 1.5
OVERLOAD_SLACK = 8
# Smaller differences in pace come from prompt lengths and batch sizes, not from the worker.
SLOW_RATIO = 3
# Shares of a cache's capacity. Between the two, residents have room to grow.
ADMIT_BELOW = 0.8
SET_ASIDE_ABOVE = 0.95
# A worker that is running less than this has time to spare for reading prompts again.
UNDERUSED_BELOW = 0.15
# Nothing waits for a worker that runs fewer requests. One alone could not show that a trainer has ended its step.
WITNESSES = 2
# While fewer turns than this follow another, there is nothing to keep, and nothing waits.
LEAST_RETURNING = 0.1
# With replies this many times as long as their prompt, a group gains more from several workers than from one cache.
LONG_REPLY_RATIO = 4


class Place(NamedTuple):
    """One KV cache: a worker's address, and its data-parallel rank."""

    address: str
    rank: int | None


class WorkerLoad(NamedTuple):
    address: str
    requests: int
    capacity: int = 0  # How many it runs at once, if it says.
    pace: float | None = None  # Its recent seconds per token.
    by_rank: Sequence[int] = ()  # Empty if it has only one.

    @property
    def is_full(self) -> bool:
        return 0 < self.capacity <= self.requests


class Room(NamedTuple):
    """A KV cache, as one attempt would find it. All but the last are in tokens."""

    limit: float  # 0 if it is unknown, and then nothing waits for it.
    kept: float  # For its residents.
    running: int
    needed: float  # By the attempt, with its likely reply and without what the cache has of its prompt.
    requests: int = WITNESSES  # That are running.


class Snapshot(NamedTuple):
    workers: Sequence[WorkerLoad]  # Those that may take the attempt.
    turn: int  # Rises with each decision, so that ties take turns.
    room: Callable[[Place], Room]
    returning: float = 0.0  # The share of turns that follow another.
    others_wait: bool = False


class Claim(NamedTuple):
    rollout: str = ""
    cached_at: Place | None = None  # Where its prefix last ran.
    home: Place | None = None  # Where its rollout is a resident.


class Decision(NamedTuple):
    place: Place
    waits: bool = False  # Then `place` is only the one that it would like best.


def decide(policy: Policy, snapshot: Snapshot, claim: Claim) -> Decision:
    workers = snapshot.workers
    match policy:
        case "round_robin":
            return Decision(Place(workers[snapshot.turn % len(workers)].address, None))
        case "least_loaded":
            return Decision(Place(least_loaded(workers, snapshot.turn).address, None))
        case "consistent_hashing":
            return Decision(_hashed(workers, claim.rollout))
    place = _near_its_cache(workers, snapshot.turn, claim.cached_at)
    if policy == "cache_aware" or claim.home == place:
        return Decision(place)
    if not snapshot.others_wait and has_room(snapshot.room(place), snapshot.returning):
        return Decision(place)
    if claim.home and any(worker.address == claim.home.address for worker in workers):
        return Decision(claim.home)
    return Decision(place, waits=True)


def keeps_siblings_together(policy: Policy, prompt_tokens: int, likely_reply_tokens: float) -> bool:
    """A group's replies are alike in length. On one worker, a long group is still running when the others are idle."""
    return policy != "rollout_aware" or likely_reply_tokens < LONG_REPLY_RATIO * prompt_tokens


def has_room(room: Room, returning: float) -> bool:
    if not room.limit or returning < LEAST_RETURNING or room.running < UNDERUSED_BELOW * room.limit:
        return True
    return room.requests < WITNESSES or room.kept + room.needed <= ADMIT_BELOW * room.limit


def share_of(capacity: float, elsewhere: int, shards: int) -> float:
    """What the other shards leave of a cache, and at least a fair share."""
    return max(capacity - elsewhere / ADMIT_BELOW, capacity / shards)


class QueueOrder(NamedTuple):
    longest_first: int
    arrival: int


def place_in_line(likely_length: int, has_begun: bool, arrival: int) -> QueueOrder:
    """Rollouts that have begun go first, the longest ahead. The others keep their order, so no short task starves."""
    return QueueOrder(-likely_length if has_begun else 0, arrival)


def least_loaded(workers: Sequence[WorkerLoad], turn: int, weights: Mapping[str, float] | None = None) -> WorkerLoad:
    """The worker that would be least busy with one more request."""
    if len(workers) == 1:
        return workers[0]
    first, by_address = turn % len(workers), weights or _weights(workers)
    return min([*workers[first:], *workers[:first]], key=lambda worker: _cost(worker, by_address))


def _near_its_cache(workers: Sequence[WorkerLoad], turn: int, cached_at: Place | None) -> Place:
    weights = _weights(workers)
    worker, rank = least_loaded(workers, turn, weights), None
    if cached_at:
        holder = next((one for one in workers if one.address == cached_at.address), None)
        if holder and not _is_overloaded(holder, worker, weights):
            worker, rank = holder, cached_at.rank
    return Place(worker.address, _rank_for(worker.by_rank, rank))


def _weights(workers: Sequence[WorkerLoad]) -> dict[str, float]:
    """What a request weighs on each worker."""
    weights = {worker.address: 1.0 for worker in workers}
    if len(workers) == 1:
        return weights
    fastest = min((worker.pace for worker in workers if worker.pace), default=0)
    all_say_capacity = all(worker.capacity for worker in workers)
    for worker in workers:
        if worker.pace and worker.pace > SLOW_RATIO * fastest:
            # Squared, because a slow worker should lose its rollouts, not just get fewer new ones.
            weights[worker.address] = (worker.pace / fastest) ** 2
        if all_say_capacity:
            weights[worker.address] /= worker.capacity
    return weights


def _cost(worker: WorkerLoad, weights: Mapping[str, float]) -> float:
    return (worker.requests + 1) * weights[worker.address]


def _is_overloaded(worker: WorkerLoad, idlest: WorkerLoad, weights: Mapping[str, float]) -> bool:
    if worker.is_full and not idlest.is_full:
        return True
    return _cost(worker, weights) > OVERLOAD_RATIO * _cost(idlest, weights) + OVERLOAD_SLACK * weights[idlest.address]


def _rank_for(by_rank: Sequence[int], cached_on: int | None) -> int | None:
    if not by_rank:
        return None
    idlest = by_rank.index(min(by_rank))
    if cached_on is None or cached_on >= len(by_rank):
        return idlest
    return idlest if by_rank[cached_on] > OVERLOAD_RATIO * by_rank[idlest] + OVERLOAD_SLACK else cached_on


def _hashed(workers: Sequence[WorkerLoad], rollout: str) -> Place:
    def score(*parts: str) -> int:
        return int.from_bytes(hashlib.blake2b("\0".join(parts).encode(), digest_size=8).digest())

    worker = max(workers, key=lambda worker: score(rollout, worker.address))
    return Place(worker.address, score(rollout) % len(worker.by_rank) if worker.by_rank else None)
