"""The trainer's own groups, for the viewer and the metrics. Nothing here counts as reading them."""

from msgspec import Struct

from slime_router.rollouts.groups.book import GroupBook
from slime_router.rollouts.groups.group import Group
from slime_router.rollouts.groups.table import ONLY_DECLARED, UNSIZED, Choice, GroupTable

MOST_USES = 50
MOST_OPEN = 10


class Look(Struct):
    size: int | None = None  # Default: the trainer's.
    rollouts: list[int] = []
    name: str | None = None  # Its latest uses, and any that has one of the `rollouts`.
    verdicts: bool = False


class Seen(Struct):
    size: int = UNSIZED
    choice: Choice = Choice()
    group_of: dict[int, int] = {}
    uses: list[Group] = []
    verdicts: dict[int, str] = {}


class Waiting(Struct):
    size: int = 0  # 0 if no reader has given one. Then only declared groups can be said to wait.
    count: int = 0
    oldest: list[Group] = []


async def look(book: GroupBook, asked: Look) -> Seen:
    size = asked.size or next(iter(await book.sizes_being_read()), UNSIZED)
    if asked.rollouts or asked.name is not None or asked.verdicts:
        await book.catch_up(size)

    def read(table: GroupTable) -> Seen:
        seen = Seen(size, table.grouping().choice, table.groups_of(asked.rollouts))
        if asked.name is not None:
            uses = [*table.uses_of(asked.name, MOST_USES), *filter(None, map(table.get, seen.group_of.values()))]
            seen.uses = list({use.id: use for use in uses}.values())
        if asked.verdicts:
            seen.verdicts = table.verdicts()
        return seen

    return await book.read(size, read)


async def waiting(book: GroupBook) -> Waiting:
    size = next(iter(await book.sizes_being_read()), ONLY_DECLARED)
    await (book.catch_up(size) if size else book.follow_declared())
    return await book.read(size, lambda table: Waiting(size, table.count_open(), table.open_groups(0, MOST_OPEN)))
