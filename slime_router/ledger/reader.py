"""Reading many rollouts, from the store if there is one and else from memory, without holding up generations.

Pages are put together by whoever was asked for them, from what each shard or file has `Found` for a `Query`.
"""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from contextlib import closing
from typing import Protocol, TypeVar

from msgspec import Struct

from radix.cache import TurnCache
from radix.turn import Rollout
from radix.versions import SavedVersions
from slime_router.ledger.database import Database
from slime_router.ledger.finishes import Finish, Finishes, has_passed
from slime_router.ledger.store import Store

T = TypeVar("T")

# A batch of rollouts ends once it has this much, so that the rows made of it take a few megabytes.
BATCH_BYTES = 2**22 // 5
NEVER = 2**63 - 1


class Listing(Struct, tag=True):
    """Rollouts in order of id."""

    first_id: int
    limit: int


class OfSession(Struct, tag=True):
    session: str
    first_id: int = 0
    finished_after: dict[int, int] | None = None


class Named(Struct, tag=True):
    ids: list[int]
    some: bool = False  # Only as many as make a batch.


class Changes(Struct, tag=True):
    """Every rollout's id, with a number that changes whenever it does."""


class Finished(Struct, tag=True):
    """The log of finishes, after a cursor's marks."""

    marks: dict[int, int]
    limit: int
    with_rollouts: bool


class Members(Struct, tag=True):
    """The last `count` entries that a cursor has passed, of each of some groups."""

    groups: list[str]
    train: bool
    marks: dict[int, int]
    count: int


class CurrentVersions(Struct, tag=True):
    pass


Query = Listing | OfSession | Named | Finished | Members | CurrentVersions | Changes


class Found(Struct):
    rollouts: list[Rollout] = []
    finishes: list[Finish] = []
    is_last: bool = True
    settled: int = NEVER  # No finish up to this stamp is still to come.
    versions: SavedVersions | None = None
    shard: int = 0
    taken: int = 0  # How many of the ids that were named it has dealt with.
    changes: list[tuple[int, int]] = []


class Shelf(Protocol):
    """Where rollouts are kept."""

    finishes: Finishes

    def rollout(self, rollout_id: int) -> Rollout | None: ...
    def ids_from(self, first: int, limit: int) -> list[int]: ...
    def rollouts_of(self, session: str) -> list[int]: ...
    def changes(self) -> list[tuple[int, int]]: ...


class InMemory:
    def __init__(self, cache: TurnCache, finishes: Finishes) -> None:
        self._cache = cache
        self.finishes = finishes

    def rollout(self, rollout_id: int) -> Rollout | None:
        cached = self._cache.rollouts.get(rollout_id)
        return cached.snapshot() if cached else None

    def ids_from(self, first: int, limit: int) -> list[int]:
        ids = list(self._cache.rollouts)  # In order, since none is ever loaded back.
        start = bisect_left(ids, first)
        return ids[start : start + limit]

    def rollouts_of(self, session: str) -> list[int]:
        return [rollout.id for rollout in self._cache.rollouts_of(session)]

    def changes(self) -> list[tuple[int, int]]:
        return [(one.id, 2 * one.changes + one.replaced) for one in self._cache.rollouts.values() if not one.is_empty]


def answer(shelf: Shelf, query: Query) -> Found:
    match query:
        case Listing(first_id, limit):
            ids = shelf.ids_from(first_id, limit)
            rollouts, count = _batch(shelf, ids)
            return Found(rollouts, is_last=count == len(ids) < limit)
        case OfSession():
            return _of_session(shelf, query)
        case Changes():
            return Found(changes=shelf.changes())
        case Named(ids, some=True):
            rollouts, count = _batch(shelf, ids)
            return Found(rollouts, taken=count)
        case Named(ids):
            return Found(list(filter(None, map(shelf.rollout, ids))))
        case Finished(marks, limit, with_rollouts):
            entries = shelf.finishes.after(marks, limit)
            rollouts, count = [], len(entries)
            if with_rollouts:
                rollouts, count = _batch(shelf, [entry.rollout for entry in entries])
            return Found(rollouts, entries[:count], is_last=count == len(entries) < limit)
        case Members(groups, train, marks, count):
            passed = (shelf.finishes.latest_passed(group, train, marks, count) for group in groups)
            return Found(finishes=[entry for entries in passed for entry in entries])
    return Found()


def _of_session(shelf: Shelf, query: OfSession) -> Found:
    ids = shelf.rollouts_of(query.session)
    if query.finished_after is None:
        ids = [rollout for rollout in ids if rollout >= query.first_id]
        rollouts, count = _batch(shelf, ids)
        return Found(rollouts, is_last=count == len(ids))
    logged = (entry for rollout in ids for entry in shelf.finishes.of_rollout(rollout))
    entries = [entry for entry in logged if not has_passed(query.finished_after, entry.stamp)]
    entries.sort(key=lambda entry: entry.stamp)
    rollouts, count = _batch(shelf, [entry.rollout for entry in entries])
    return Found(rollouts, entries[:count], is_last=count == len(entries))


def _batch(shelf: Shelf, ids: list[int]) -> tuple[list[Rollout], int]:
    """Those of the first few that are there, and how many of the ids that took."""
    rollouts = []
    size = 0
    for count, rollout in enumerate(map(shelf.rollout, ids), 1):
        if rollout is None:
            continue
        rollouts.append(rollout)
        size += sum(len(turn.own_context) + len(turn.sampled) + len(turn.experts) for turn in rollout.turns.values())
        if size > BATCH_BYTES:
            return rollouts, count
    return rollouts, len(ids)


class Reader:
    def __init__(self, cache: TurnCache, kept: Store | Finishes) -> None:
        """Without a store, the log of finishes is in memory too."""
        self._cache = cache
        self._kept = kept
        # Bulk reading competes with generations for the GIL, so there is one reader at a time.
        self._turn = asyncio.Semaphore(1)

    async def _from_disk(self, store: Store, work: Callable[[Database], T]) -> T:
        """On a connection of its own, so that commits do not wait."""

        def read() -> T:
            with closing(Database(store.database.path, write=False)) as database:
                return work(database)

        async with self._turn:
            return await asyncio.to_thread(read)

    async def read(self, query: Query) -> Found:
        if isinstance(self._kept, Store):
            return await self._from_disk(self._kept, lambda database: answer(database, query))
        return answer(InMemory(self._cache, self._kept), query)
