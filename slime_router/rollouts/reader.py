"""Reading many rollouts from the store, without holding up generations.

Pages are put together by whoever was asked for them, from what each shard or file has `Found` for a `Query`.
"""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from slime_router.errors import RouterError
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.store.database import Backlogged, Database, OpenSession
from slime_router.rollouts.store.log import Entry, Kind, has_passed
from slime_router.versions import SavedVersions

# A batch of rollouts ends once it has this much, so that the rows made of it take a few megabytes.
BATCH_BYTES = 2**22 // 5
NEVER = 2**63 - 1


class Listing(Struct, tag=True):
    """Rollouts in order of id."""

    first_id: int
    limit: int
    with_experts: bool = False


class OfSession(Struct, tag=True):
    session: str
    first_id: int = 0
    finished_after: dict[int, int] | None = None
    with_experts: bool = False


class Named(Struct, tag=True):
    ids: list[int]
    some: bool = False  # Only as many as make a batch.
    with_experts: bool = False


class Changes(Struct, tag=True):
    """The ids of rollouts, each with a number that changes whenever it does."""

    since: int = 0  # Only those that a record from this stamp on has changed or replaced.


class Backlog(Struct, tag=True):
    pass


class Logged(Struct, tag=True):
    """The log, after a cursor's marks. With a `kind`, only such entries, and their rollouts too."""

    marks: dict[int, int]
    limit: int
    kind: Kind | None = None
    with_experts: bool = False


class LogEnd(Struct, tag=True):
    pass


class OpenSessions(Struct, tag=True):
    first_id: int
    limit: int


class Image(Struct, tag=True):
    digest: str


class CurrentVersions(Struct, tag=True):
    ask_every_worker: bool


Query = Listing | OfSession | Named | Logged | LogEnd | OpenSessions | CurrentVersions | Changes | Backlog | Image


class Found(Struct):
    rollouts: list[Rollout] = []
    entries: list[Entry] = []
    is_last: bool = True
    settled: int = NEVER  # No entry up to this stamp is still to come.
    versions: SavedVersions | None = None
    shard: int = 0
    taken: int = 0  # How many of the ids that were named it has dealt with.
    changes: list[tuple[int, int]] = []
    count: int = 0  # Of all rollouts.
    backlog: Backlogged | None = None
    marks: dict[int, int] = {}
    sessions: list[OpenSession] = []
    image: bytes | None = None


Ask = Callable[[Query], Awaitable[list[Found]]]  # Every shard that can have an answer.


def answer(database: Database, query: Query) -> Found:
    match query:
        case Listing(first_id, limit, with_experts):
            ids = database.ids_from(first_id, limit)
            rollouts, count = _batch(database, ids, with_experts)
            return Found(rollouts, is_last=count == len(ids) < limit)
        case OfSession():
            return _of_session(database, query)
        case Changes(since):
            with database.transaction():
                return Found(changes=database.changes(since), count=database.count())
        case Backlog():
            return Found(backlog=database.backlog())
        case Named(ids, True, with_experts):
            rollouts, count = _batch(database, ids, with_experts)
            return Found(rollouts, taken=count)
        case Named(ids, _, with_experts):
            return Found(list(filter(None, (database.rollout(one, with_experts=with_experts) for one in ids))))
        case Logged(marks, limit, kind, with_experts):
            entries = database.log.after(marks, limit, kind)
            rollouts, count = [], len(entries)
            if kind:
                rollouts, count = _batch(database, [entry.rollout for entry in entries], with_experts)
            return Found(rollouts, entries[:count], is_last=count == len(entries) < limit)
        case Image(digest):
            return Found(image=database.images.get(digest))
        case LogEnd():
            return Found(marks=database.log.end())
        case OpenSessions(first_id, limit):
            return Found(sessions=database.open_sessions(first_id, limit))
    return Found(versions=database.get("versions", SavedVersions))


def _of_session(database: Database, query: OfSession) -> Found:
    ids = database.rollouts_of(query.session)
    if query.finished_after is None:
        ids = [rollout for rollout in ids if rollout >= query.first_id]
        rollouts, count = _batch(database, ids, query.with_experts)
        return Found(rollouts, is_last=count == len(ids))
    finishes = (entry for rollout in ids for entry in database.log.of_rollout(rollout) if entry.kind == "finished")
    entries = [entry for entry in finishes if not has_passed(query.finished_after, entry.stamp)]
    entries.sort(key=lambda entry: entry.stamp)
    rollouts, count = _batch(database, [entry.rollout for entry in entries], query.with_experts)
    return Found(rollouts, entries[:count], is_last=count == len(entries))


def _batch(database: Database, ids: list[int], with_experts: bool) -> tuple[list[Rollout], int]:
    """Those of the first few that are there, and how many of the ids that took."""
    rollouts = []
    size = 0
    for count, rollout_id in enumerate(ids, 1):
        rollout = database.rollout(rollout_id, with_experts=with_experts)
        if rollout is None:
            continue
        rollouts.append(rollout)
        size += sum(len(turn.own_context) + len(turn.sampled) + len(turn.experts) for turn in rollout.turns.values())
        size += sum(len(scores.top_ids) for scores in rollout.scores.values())
        if size > BATCH_BYTES:
            return rollouts, count
    return rollouts, len(ids)


def in_order(answers: list[Found]) -> tuple[list[Entry], bool]:
    """The shards' entries as far as all have been read, and as none can still come before. And whether more wait."""
    unfinished = [found for found in answers if not found.is_last]
    horizon = min([NEVER, *(found.entries[-1].stamp for found in unfinished)])
    settled = min(found.settled for found in answers) if len(answers) > 1 else NEVER
    merged = heapq.merge(*(found.entries for found in answers), key=lambda entry: entry.stamp)
    return [entry for entry in merged if entry.stamp <= min(horizon, settled)], bool(unfinished) and horizon <= settled


async def end_of_log(ask: Ask) -> dict[int, int]:
    """The marks of a cursor at the present. After resharding, several files can hold one shard's stamps."""
    marks = (pair for found in await ask(LogEnd()) for pair in found.marks.items())
    return dict(sorted(marks))


async def image(ask: Ask, digest: str) -> bytes:
    found = next((found.image for found in await ask(Image(digest)) if found.image), None)
    if found is None:
        why = "the router could not read it, its rollout is gone, or an older release recorded it"
        raise RouterError(f"the store has no image {digest!r:.80}: {why}", 404)
    return found


class Reader:
    """For a store that this process is writing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Bulk reading competes with generations for the GIL, so there is one reader at a time.
        self._turn = asyncio.Semaphore(1)

    async def read(self, query: Query) -> Found:
        """On a connection of its own, so that commits do not wait."""

        def read() -> Found:
            with closing(Database(self._path, write=False)) as database:
                return answer(database, query)

        async with self._turn:
            return await asyncio.to_thread(read)
