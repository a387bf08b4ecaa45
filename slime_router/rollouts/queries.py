"""Reading many rollouts from the store, without holding up generations.

Pages are put together by whoever was asked for them, from what each shard or file has `Found` for a `Query`.
"""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from slime_router.errors import RouterError
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.store.database import Database, OpenSession
from slime_router.rollouts.store.log import Entry
from slime_router.versions import Age, Versions, Weights

T = TypeVar("T")

# A batch of rollouts ends once it has this much, so that the rows made of it take a few megabytes.
BATCH_BYTES = 2**22 // 5
NEVER = 2**63 - 1


class ForRollouts(Struct, tag=True, kw_only=True):
    with_experts: bool = False
    age: Age | None = None  # With it, the answer says which of their weights are too old.


class Listing(ForRollouts):
    """Rollouts in order of id."""

    first_id: int
    limit: int


class OfSession(ForRollouts):
    session: str
    first_id: int = 0


class Named(ForRollouts):
    ids: list[int]
    some: bool = False  # Only as many as make a batch.


class IdsOfSession(Struct, tag=True):
    session: str


class Changes(Struct, tag=True):
    """The ids of rollouts, each with a number that changes whenever it does."""

    since: int = 0  # Only those that a record from this stamp on has changed.


class Logged(Struct, tag=True):
    """The log's entries after a stamp, which `marks` has for each shard."""

    marks: dict[int, int]
    limit: int


class OpenSessions(Struct, tag=True):
    first_id: int
    limit: int


class Image(Struct, tag=True):
    digest: str


Query = Listing | OfSession | Named | IdsOfSession | Logged | OpenSessions | Changes | Image


class Found(Struct):
    shard: int = 0
    rollouts: list[Rollout] = []
    too_old: frozenset[Weights] = frozenset()
    entries: list[Entry] = []
    is_last: bool = True
    settled: int = NEVER  # No entry up to this stamp is still to come.
    taken: int = 0  # How many of the ids that were named it has dealt with.
    ids: list[int] = []
    changes: list[tuple[int, int]] = []
    count: int = 0  # Of all rollouts.
    sessions: list[OpenSession] = []
    image: bytes | None = None

    def judge_age(self, age: Age, versions: Versions) -> None:
        """Each shard judges its own, since it has seen its own versions."""
        turns = (turn for rollout in self.rollouts for turn in rollout.turns.values())
        seen = {Weights.of(span) for turn in turns for span in turn.spans}
        self.too_old = frozenset(weights for weights in seen if versions.is_too_old(weights, age))


Ask = Callable[[Query], Awaitable[list[Found]]]  # Every shard that can have an answer.


def answer(database: Database, query: Query) -> Found:
    found = Found(database.shard)
    match query:
        case Listing(first_id, limit):
            ids = database.ids_from(first_id, limit)
            _add_rollouts(found, database, ids, query, BATCH_BYTES)
            found.is_last = found.taken == len(ids) < limit
        case OfSession(session, first_id):
            ids = [rollout for rollout in database.rollouts_of(session) if rollout >= first_id]
            _add_rollouts(found, database, ids, query, BATCH_BYTES)
            found.is_last = found.taken == len(ids)
        case Named(ids, some):
            _add_rollouts(found, database, ids, query, BATCH_BYTES if some else NEVER)
        case IdsOfSession(session):
            found.ids = database.rollouts_of(session)
        case Changes(since):
            with database.transaction():
                found.changes, found.count = database.changes(since), database.count()
        case Logged(marks, limit):
            found.entries = database.log.after(marks.get(database.shard, 0), limit)
            found.is_last = len(found.entries) < limit
        case Image(digest):
            found.image = database.images.get(digest)
        case OpenSessions(first_id, limit):
            found.sessions = database.open_sessions(first_id, limit)
    return found


def _add_rollouts(found: Found, database: Database, ids: list[int], query: ForRollouts, most_bytes: int) -> None:
    size = 0
    for rollout_id in ids:
        found.taken += 1
        rollout = database.rollout(rollout_id, with_experts=query.with_experts)
        if rollout is None:
            continue
        found.rollouts.append(rollout)
        size += sum(len(turn.own_context) + len(turn.sampled) + len(turn.experts) for turn in rollout.turns.values())
        size += sum(len(scores.top_ids) for scores in rollout.scores.values())
        if size > most_bytes:
            return


def in_order(answers: list[Found]) -> tuple[list[tuple[int, Entry]], bool]:
    """The shards' entries as far as all have been read, and as none can still come before. And whether more wait.

    Each entry comes with its shard.
    """
    unfinished = [found for found in answers if not found.is_last]
    horizon = min([NEVER, *(found.entries[-1].stamp for found in unfinished)])
    settled = min(found.settled for found in answers) if len(answers) > 1 else NEVER
    logs = [[(found.shard, entry) for entry in found.entries] for found in answers]
    merged = heapq.merge(*logs, key=lambda pair: pair[1].stamp)
    entries = [(shard, entry) for shard, entry in merged if entry.stamp <= min(horizon, settled)]
    return entries, bool(unfinished) and horizon <= settled


async def image(ask: Ask, digest: str) -> bytes:
    found = next((found.image for found in await ask(Image(digest)) if found.image), None)
    if found is None:
        why = "the router could not read it, its rollout is gone, or an older release recorded it"
        raise RouterError(f"the store has no image {digest!r:.80}: {why}", 404)
    return found


class Queries:
    """Reads a store that this process is writing, on a connection of its own, so that commits do not wait."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: Database | None = None
        self._thread = ThreadPoolExecutor(1, "queries")  # Only one, since it competes with generations for the GIL.

    async def run(self, work: Callable[[Database], T]) -> T:
        def run() -> T:
            if self._database is None:
                self._database = Database(self._path, write=False)
            return work(self._database)

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    async def read(self, query: Query) -> Found:
        return await self.run(lambda database: answer(database, query))

    async def close(self) -> None:
        await asyncio.to_thread(self.abandon)

    def abandon(self) -> None:
        self._thread.shutdown()
        if self._database:
            self._database.close()
