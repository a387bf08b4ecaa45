"""Rows a page at a time, from memory or from a store, and from one shard or many."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from radix.cache import TurnCache
from radix.clock import origin
from radix.turn import Rollout
from slime_router.errors import RouterError
from slime_router.store.database import Database
from slime_router.store.rows import RowMaker

# A page ends early at either bound, so it can be short, or empty, with more to come.
MAX_ROLLOUTS = 1000
MAX_BYTES = 2**22
ROW_BYTES_PER_ID_BYTE = 5


class Cursor(NamedTuple):
    """A listing stands at a row of a rollout. A trainer's cursor holds the last finish that it took from each shard."""

    rollout: int = 0
    row: int = 0
    marks: dict[int, int] | None = None

    @classmethod
    def parse(cls, text: str | None, finished: bool) -> "Cursor":
        try:
            numbers = [int(part, 16) for part in text[1:].split(".") if part] if text else []
            if all(0 <= number < 2**63 for number in numbers):
                if finished and (not text or text[0] == "F"):
                    return cls(marks={origin(stamp): stamp for stamp in numbers})
                if not finished and (not text or (text[0] == "L" and len(numbers) == 2)):
                    return cls(numbers[0], numbers[1]) if numbers else cls()
        except ValueError:
            pass
        raise RouterError(f"{text!r:.80} is not a cursor that was given for finished={str(finished).lower()}")

    def __str__(self) -> str:
        if self.marks is None:
            return f"L{self.rollout:x}.{self.row:x}"
        return "F" + ".".join(f"{stamp:x}" for _, stamp in sorted(self.marks.items()))


class Item(Struct, array_like=True):
    """Rows of one rollout, from row `first`. `key` is its place in the order being read."""

    key: int
    rollout: int
    first: int
    rows: list[Raw]
    complete: bool


class Part(Struct):
    """One shard's share of a page."""

    items: list[Item]
    more: bool


class Page(NamedTuple):
    rows: list[Raw]
    cursor: Cursor
    more: bool
    delivered: list[int]


def _rollouts_for(limit: int) -> int:
    """Some rollouts give no row."""
    return min(2 * limit + 1, MAX_ROLLOUTS)


def from_memory(cache: TurnCache, session: str | None, cursor: Cursor, limit: int) -> tuple[list[Rollout], bool]:
    """Copies of the next rollouts, and whether they are the last."""
    if session is not None:
        residents = [cache.sessions[session]] if session in cache.sessions else []
        return [resident.snapshot() for resident in residents], True
    table = cache.rollouts if cursor.marks is None else cache.finished
    keys = list(table)
    first = bisect_left(keys, cursor.rollout if cursor.marks is None else cursor.marks.get(cache.clock.shard, 0) + 1)
    end = first + _rollouts_for(limit)
    return [table[key].snapshot() for key in keys[first:end]], end >= len(keys)


def from_store(database: Database, session: str | None, cursor: Cursor, limit: int) -> tuple[list[Rollout], bool]:
    count = _rollouts_for(limit)
    if session is not None:
        ids = list(filter(None, [database.find_session(session)]))
    elif cursor.marks is None:
        ids = database.ids_from(cursor.rollout, count)
    else:
        ids = database.finished_after(cursor.marks, count)
    rollouts, size = [], 0
    for stored in filter(None, map(database.load, ids)):
        rollouts.append(stored.rollout)
        size += sum(len(turn.context) + len(turn.sampled) + len(turn.experts) for turn in stored.rollout.turns.values())
        if size > MAX_BYTES // ROW_BYTES_PER_ID_BYTE:
            return rollouts, stored.rollout.id == ids[-1] and len(ids) < count
    return rollouts, len(ids) < count


def fill(part: Part, rollouts: list[Rollout], maker: RowMaker, cursor: Cursor, limit: int) -> Iterator[None]:
    """Put the rows of `rollouts` into `part`, pausing after each so that an event loop can do other work."""
    size = 0
    for rollout in rollouts:
        key = rollout.id if cursor.marks is None else rollout.finished
        if key < (cursor.rollout if cursor.marks is None else cursor.marks.get(origin(key), 0) + 1):
            continue
        plan = maker.plan(rollout)
        if plan and (limit <= 0 or size > MAX_BYTES):
            part.more = True
            return
        first, rows = cursor.row if key == cursor.rollout else 0, []
        for make in plan[first : first + limit] if cursor.marks is None else plan:
            row = make()
            yield
            rows.append(Raw(msgspec.json.encode(row)))
            yield
        part.items.append(Item(key, rollout.id, first, rows, first + len(rows) >= len(plan)))
        if not part.items[-1].complete:
            part.more = True
            return
        limit, size = limit - len(rows), size + sum(map(len, rows))
        yield


def merge(parts: Sequence[Part], cursor: Cursor, limit: int) -> Page:
    """Interleave the shards' parts, up to the point that all of them have been read to."""
    horizon = min((part.items[-1].key if part.items else 0 for part in parts if part.more), default=None)
    more = horizon is not None
    rows: list[Raw] = []
    delivered: list[int] = []
    for item in heapq.merge(*(part.items for part in parts), key=lambda item: item.key):
        if (horizon is not None and item.key > horizon) or (item.rows and len(rows) >= limit):
            more = True
            break
        taken = item.rows[: limit - len(rows)] if cursor.marks is None else item.rows
        rows += taken
        if not item.complete or len(taken) < len(item.rows):
            return Page(rows, Cursor(item.key, item.first + len(taken)), True, delivered)
        cursor = (
            Cursor(item.key + 1) if cursor.marks is None else Cursor(marks=cursor.marks | {origin(item.key): item.key})
        )
        if taken:
            delivered.append(item.rollout)
    return Page(rows, cursor, more, delivered)
