"""The groups of a whole router, kept up to date with every shard's log. One shard has them, or a folder's reader."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from slime_router.rollouts.groups.demand import Fate, Reading
from slime_router.rollouts.groups.group import Group, Member
from slime_router.rollouts.groups.grouper import take_in
from slime_router.rollouts.groups.table import ONLY_DECLARED, Grouping, GroupTable
from slime_router.rollouts.reader import Ask, Logged, end_of_log, in_order
from slime_router.rollouts.store.log import has_passed
from slime_router.rollouts.store.sqlite import SqliteFile

T = TypeVar("T")

DEFAULT_SIZE = 8
ENTRIES_AT_ONCE = 500
# An entry is taken in only once no shard can still log an earlier one, which takes about one commit.
SETTLE_SECONDS, SETTLE_TRIES = 0.02, 25

OnFile = Callable[[Callable[[SqliteFile], Any]], Awaitable[Any]]


class Tables(NamedTuple):
    """How to run a function on the file that has the groups."""

    read: OnFile
    write: OnFile
    room: float  # The bound of all the stores.


class Closed(Struct):
    """Which closed groups a reader asks for. Without `marks`, it asks only where the present is."""

    size: int
    marks: dict[int, int] | None
    limit: int


class ClosedGroups(Struct):
    groups: list[Group]
    end: dict[int, int]  # The marks of a cursor that has passed all there are.


class GroupBook:
    def __init__(self, tables: Tables, ask: Ask, cancel: Callable[[list[Member]], Awaitable[None]] | None) -> None:
        """`cancel` ends the rollouts that were still running when their group became complete."""
        self._tables = tables
        self._ask = ask
        self._cancel = cancel
        self._updating = asyncio.Lock()

    async def read(self, size: int, work: Callable[[GroupTable], T]) -> T:
        result: T = await self._tables.read(lambda file: work(GroupTable(file, size)))
        return result

    async def _write(self, size: int, work: Callable[[GroupTable], object]) -> None:
        await self._tables.write(lambda file: work(GroupTable(file, size)))

    async def _groupings(self) -> dict[int, Grouping]:
        return await self.read(ONLY_DECLARED, GroupTable.groupings)

    async def catch_up(self, size: int) -> None:
        """Take in all that was logged before this call."""
        async with self._updating:
            began, waits = None, 0
            while True:
                marks = (await self.read(size, GroupTable.grouping)).marks
                answers = await self._ask(Logged(marks, ENTRIES_AT_ONCE))
                began = began or max(found.settled for found in answers)
                entries, more = in_order(answers)
                if entries:
                    await self._write(size, lambda table: take_in(table, entries, self._tables.room))  # noqa: B023
                is_held_back = len(entries) < sum(len(found.entries) for found in answers)
                if not (more or is_held_back) or (entries and entries[-1].stamp >= began) or waits == SETTLE_TRIES:
                    break
                if not more:
                    waits += 1
                    await asyncio.sleep(SETTLE_SECONDS)
            await self._cancel_running(size)

    async def _cancel_running(self, size: int) -> None:
        groups = await self.read(size, GroupTable.cancelling)
        if not groups or self._cancel is None:
            return
        await self._cancel([member for group in groups for member in group.cancelling])

        def note(table: GroupTable) -> None:
            for group in filter(None, (table.get(one.id) for one in groups)):
                table.put(replace(group, cancelling=[]))

        await self._write(size, note)

    async def closed(self, asked: Closed) -> ClosedGroups:
        await self.catch_up(asked.size)
        grouping = await self.read(asked.size, GroupTable.grouping)
        marks = grouping.marks if asked.marks is None else asked.marks
        is_further = not all(has_passed(grouping.passed, stamp) for stamp in marks.values())
        if is_further or (await self.sizes_being_read())[:1] != [asked.size]:
            await self._write(asked.size, lambda table: _note_reader(table, marks))
        groups = await self.read(asked.size, lambda table: table.closed_after(marks, asked.limit))
        return ClosedGroups(groups, grouping.marks)

    async def note_fates(self, reading: Reading, count: Callable[[Fate], None]) -> None:
        """A group keeps the first, and is counted once, however often its page is asked for."""

        def note(table: GroupTable) -> list[Fate]:
            new = []
            for fate in reading.fates:
                group = table.get(fate.group)
                if group and not group.fate:
                    table.put(replace(group, fate=fate.cause))
                    new.append(fate)
            table.save(replace(table.grouping(), choice=reading.choice))
            return new

        for fate in await self._tables.write(lambda file: note(GroupTable(file, reading.size))):
            count(fate)

    async def count_unread(self, latest: Reading | None) -> int:
        """The groups after a trainer's `latest` reading. Without one, after the furthest cursor that is stored."""
        size = latest.size if latest else await self._likely_size()
        await self.catch_up(size)
        return await self.read(
            size, lambda table: table.count_after(latest.marks if latest else table.grouping().passed)
        )

    async def sizes_being_read(self) -> list[int]:
        """The one that was read last comes first."""
        groupings = await self._groupings()
        sizes = [size for size, grouping in groupings.items() if grouping.read_at]
        return sorted(sizes, key=lambda size: -groupings[size].read_at)

    async def _likely_size(self) -> int:
        return next(iter(await self.sizes_being_read()), DEFAULT_SIZE)

    async def open_groups(self, size: int | None, first: int, limit: int) -> list[Group]:
        size = size or await self._likely_size()
        await self.catch_up(size)
        return await self.read(size, lambda table: table.open_groups(first, limit))

    async def knows(self, name: str) -> bool:
        size = await self._likely_size()
        await self.catch_up(size)
        return await self.read(size, lambda table: table.knows(name))

    async def catch_up_after_closing(self) -> None:
        await self.catch_up(await self._likely_size())

    async def is_in_complete_group(self, rollout: int) -> bool:
        """A group that is only named can be complete only once a reader has said what size it has."""
        declared = [ONLY_DECLARED] if ONLY_DECLARED in await self._groupings() else []
        for size in [*declared, *(await self.sizes_being_read())[:1]]:
            await self.catch_up(size)
            if await self.read(size, lambda table: table.is_in_complete_group(rollout)):
                return True
        return False

    async def begin_following_declared(self) -> None:
        """Before the first group is declared, so that what was logged until then need never be read."""
        if ONLY_DECLARED in await self._groupings():
            return
        async with self._updating:
            if ONLY_DECLARED not in await self._groupings():
                marks = await end_of_log(self._ask)
                await self._write(ONLY_DECLARED, lambda table: table.save(Grouping(marks)))

    async def follow_declared(self) -> None:
        if ONLY_DECLARED in await self._groupings():
            await self.catch_up(ONLY_DECLARED)


def _note_reader(table: GroupTable, marks: dict[int, int]) -> None:
    grouping = table.grouping()
    grouping.read_at = time.time()
    grouping.passed |= {shard: stamp for shard, stamp in marks.items() if not has_passed(grouping.passed, stamp)}
    table.save(grouping)
