"""Rows a page at a time, from one shard or many. Each shard fills a `Part`, and `merge` makes them a `Page`."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from radix.clock import origin
from radix.turn import Rollout
from slime_router.errors import RouterError
from slime_router.export.rows import Filter, RowMaker
from slime_router.ledger.reader import Selection

# A page ends early at either bound, so it can be short, or empty, with more to come.
MAX_ROLLOUTS = 1000
MAX_BYTES = 2**22


class ListCursor(Struct, tag=True):
    """A listing, in order of rollout ids. It stands at a row of a rollout."""

    rollout: int = 0
    row: int = 0

    def __str__(self) -> str:
        return f"L{self.rollout:x}.{self.row:x}"

    def key(self, rollout: Rollout) -> int:
        return rollout.id

    def has_passed(self, key: int) -> bool:
        return key < self.rollout

    def rows_to_take(self, key: int, limit: int) -> slice:
        first = self.row if key == self.rollout else 0
        return slice(first, first + limit)

    def after(self, key: int) -> "ListCursor":
        return ListCursor(key + 1)


class FinishCursor(Struct, tag=True):
    """A trainer's cursor, over whole rollouts in order of finishing. It holds the last finish from each shard."""

    marks: dict[int, int]

    def __str__(self) -> str:
        return "F" + ".".join(f"{stamp:x}" for _, stamp in sorted(self.marks.items()))

    def key(self, rollout: Rollout) -> int:
        return rollout.finished

    def has_passed(self, key: int) -> bool:
        return key <= self.marks.get(origin(key), 0)

    def rows_to_take(self, key: int, limit: int) -> slice:
        return slice(0, None)

    def after(self, key: int) -> "FinishCursor":
        return FinishCursor(self.marks | {origin(key): key})


Cursor = ListCursor | FinishCursor


def parse_cursor(text: str | None, finished: bool) -> Cursor:
    if not text:
        return FinishCursor({}) if finished else ListCursor()
    with suppress(ValueError):
        numbers = [int(part, 16) for part in text[1:].split(".") if part]
        in_range = all(0 <= number < 2**63 for number in numbers)
        if in_range and finished and text[0] == "F":
            return FinishCursor({origin(stamp): stamp for stamp in numbers})
        if in_range and not finished and text[0] == "L" and len(numbers) == 2:
            return ListCursor(*numbers)
    raise RouterError(f"{text!r:.80} is not a cursor that was given for finished={str(finished).lower()}")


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


def selection(wanted: Filter, cursor: Cursor, limit: int) -> Selection:
    """The rollouts to read for a page. There are more than its rows, since some give none."""
    count = min(2 * limit + 1, MAX_ROLLOUTS)
    if isinstance(cursor, FinishCursor):
        return Selection(count, wanted.session_id, finished_after=cursor.marks)
    return Selection(count, wanted.session_id, first_id=cursor.rollout)


def fill(part: Part, rollouts: list[Rollout], maker: RowMaker, cursor: Cursor, limit: int) -> Iterator[None]:
    """Put the rows of `rollouts` into `part`, pausing after each so that an event loop can do other work."""
    size = 0
    for rollout in rollouts:
        key = cursor.key(rollout)
        if cursor.has_passed(key):
            continue
        plan = maker.plan(rollout)
        if plan and (limit <= 0 or size > MAX_BYTES):
            part.more = True
            return
        taken = cursor.rows_to_take(key, limit)
        rows = []
        for planned in plan[taken]:
            row = maker.row(rollout, planned)
            yield
            rows.append(Raw(msgspec.json.encode(row)))
            yield
        complete = taken.start + len(rows) >= len(plan)
        part.items.append(Item(key, rollout.id, taken.start, rows, complete))
        if not complete:
            part.more = True
            return
        limit -= len(rows)
        size += sum(map(len, rows))
        yield


def merge(parts: Sequence[Part], cursor: Cursor, limit: int) -> Page:
    """Interleave the shards' parts, up to the point that all of them have been read to."""
    read_to = [max((item.key for item in part.items), default=0) for part in parts if part.more]
    horizon = min(read_to, default=2**63)
    rows: list[Raw] = []
    delivered: list[int] = []
    for item in heapq.merge(*(part.items for part in parts), key=lambda item: item.key):
        if item.key > horizon or (item.rows and len(rows) >= limit):
            return Page(rows, cursor, True, delivered)
        taken = item.rows
        if isinstance(cursor, ListCursor):
            taken = taken[: limit - len(rows)]
        rows += taken
        if not item.complete or len(taken) < len(item.rows):
            return Page(rows, ListCursor(item.key, item.first + len(taken)), True, delivered)
        cursor = cursor.after(item.key)
        if taken:
            delivered.append(item.rollout)
    return Page(rows, cursor, bool(read_to), delivered)
