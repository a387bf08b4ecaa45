"""A page of rows, from one shard or many. It is only planned here: its rows are made one by one, as they are sent."""

import heapq
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from radix.spelling import Vocabulary
from radix.turn import ID_BYTES, GroupId, Rollout
from radix.versions import Versions
from slime_router.export.cursors import FinishCursor, ListCursor
from slime_router.export.filters import Filter
from slime_router.export.rows import PlannedRow, RowMaker
from slime_router.export.trees import TreeWriter
from slime_router.generation import Json
from slime_router.ledger.finishes import Finish
from slime_router.ledger.reader import NEVER, CurrentVersions, Finished, Found, Listing, OfSession, Query
from slime_router.pacing import Pacer

# A page ends early at either bound, so it can be short, or empty, with more to come.
MAX_ROLLOUTS = 1000
MAX_TOKENS = 250_000
SKIP_CAUSES = ("uninformative", "stale", "failed", "lost")

Ask = Callable[[Query], Awaitable[list[Found]]]  # Every shard that can have an answer.


class Planned(NamedTuple):
    """Some rows of one rollout."""

    maker: RowMaker
    rollout: Rollout
    rows: list[PlannedRow]

    @property
    def tokens(self) -> int:
        turns = self.rollout.turns
        if self.maker.filter.layout == "tree":
            return sum(turn.length + len(turn.own_context) // ID_BYTES for turn in turns.values())
        return sum(turns[row.turn].start + row.kept for row in self.rows)


class Group(NamedTuple):
    id: GroupId
    members: list[Planned]


@dataclass
class Page:
    cursor: ListCursor | FinishCursor
    more: bool = False
    planned: list[Planned] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)  # On a page of groups, instead.
    skipped: Counter[str] = field(default_factory=Counter)
    done_with: list[int] = field(default_factory=list)  # The rollouts that a reader of this page no longer needs.
    rows: int = 0
    tokens: int = 0

    def count(self, planned: Planned) -> None:
        self.rows += len(planned.rows)
        self.tokens += planned.tokens

    def end(self) -> Json:
        """The fields that follow its rows or groups."""
        skipped = {cause: self.skipped[cause] for cause in SKIP_CAUSES}
        if isinstance(self.cursor, FinishCursor):
            return {"next_cursor": str(self.cursor), "more": self.more, "skipped": skipped}
        return {"next_cursor": str(self.cursor) if self.more else None, "skipped": skipped}


def encoded_rows(planned: Iterable[Planned]) -> Iterator[bytes]:
    with TreeWriter() as tree:
        for maker, rollout, rows in planned:
            for row in rows:
                yield maker.encoded(rollout, row, tree)


class Planner:
    def __init__(self, ask: Ask, wanted: Filter, vocabulary: Vocabulary, pacer: Pacer) -> None:
        self.ask = ask
        self.wanted = wanted
        self.pacer = pacer
        self._vocabulary = vocabulary
        self._makers: dict[int, RowMaker] = {}  # By shard, since each numbers its own epochs.

    async def read_versions(self) -> None:
        if self.wanted.judges_age:
            for found in await self.ask(CurrentVersions()):
                self._makers[found.shard] = RowMaker(self.wanted, Versions(found.versions), self._vocabulary)

    def with_makers(self, answers: list[Found]) -> dict[int, tuple[RowMaker, Rollout]]:
        """By rollout id."""
        rollouts: dict[int, tuple[RowMaker, Rollout]] = {}
        for found in answers:
            maker = self._makers.get(found.shard) or RowMaker(self.wanted, Versions(), self._vocabulary)
            rollouts |= {rollout.id: (maker, rollout) for rollout in found.rollouts}
        return rollouts

    async def page(self, cursor: ListCursor | FinishCursor, limit: int) -> Page:
        await self.read_versions()
        page, session = Page(cursor), self.wanted.session_id
        count = min(2 * limit + 1, MAX_ROLLOUTS)  # More than its rows, since some rollouts give none.
        if isinstance(cursor, ListCursor):
            query = OfSession(session, cursor.rollout) if session else Listing(cursor.rollout, count)
            await self.pacer.run(self._list(page, cursor, await self.ask(query), limit))
        else:
            log = OfSession(session, 0, cursor.marks) if session else Finished(cursor.marks, count, True)
            await self.pacer.run(self._take(page, cursor, await self.ask(log), limit))
        return page

    def _list(self, page: Page, cursor: ListCursor, answers: list[Found], limit: int) -> Iterator[None]:
        unfinished = [found for found in answers if not found.is_last]
        horizon = min((max((one.id for one in found.rollouts), default=0) for found in unfinished), default=NEVER)
        page.more = bool(unfinished)
        for rollout_id, (maker, rollout) in sorted(self.with_makers(answers).items()):
            if rollout_id > horizon:
                return
            plan = maker.plan(rollout)
            if plan.rows and (page.rows >= limit or page.tokens > MAX_TOKENS):
                page.more = True
                return
            first = cursor.row if rollout_id == cursor.rollout else 0
            # A tree that went over two pages would be sent twice.
            end = len(plan.rows) if self.wanted.layout == "tree" else first + limit - page.rows
            _add(page, Planned(maker, rollout, plan.rows[first:end]))
            page.skipped["stale"] += plan.has_stale and not first
            if end < len(plan.rows):
                page.cursor, page.more = ListCursor(rollout_id, end), True
                return
            if plan.rows and rollout.finished:
                page.done_with.append(rollout_id)
            page.cursor = ListCursor(rollout_id + 1)
            yield

    def _take(self, page: Page, cursor: FinishCursor, answers: list[Found], limit: int) -> Iterator[None]:
        rollouts = self.with_makers(answers)
        entries, page.more = in_order(answers)
        for entry in entries:
            if page.rows >= limit or page.tokens > MAX_TOKENS:
                page.more = True
                return
            page.cursor = cursor = cursor.after(entry.stamp)
            if not entry.is_first:
                continue
            if entry.rollout in rollouts:
                self._take_one(page, *rollouts[entry.rollout])
            elif self.wanted.wants_kind(entry.train) and self.wanted.group_id in (None, entry.group):
                page.skipped["lost"] += 1
            yield

    def _take_one(self, page: Page, maker: RowMaker, rollout: Rollout) -> None:
        if rollout.failed:
            if self.wanted.wants_kind(rollout.labels.train) and self.wanted.wants_labels(rollout.labels):
                page.skipped["failed"] += 1
                page.done_with.append(rollout.id)
            return
        plan = maker.plan(rollout)
        _add(page, Planned(maker, rollout, plan.rows))
        page.skipped["stale"] += plan.has_stale
        if plan.rows or plan.has_stale:
            page.done_with.append(rollout.id)


def _add(page: Page, planned: Planned) -> None:
    if planned.rows:
        page.planned.append(planned)
        page.count(planned)


def in_order(answers: list[Found]) -> tuple[list[Finish], bool]:
    """The shards' finishes as far as all have been read, and as none can still come before. And whether more wait."""
    unfinished = [found for found in answers if not found.is_last]
    horizon = min([NEVER, *(found.finishes[-1].stamp for found in unfinished)])
    settled = min(found.settled for found in answers) if len(answers) > 1 else NEVER
    merged = heapq.merge(*(found.finishes for found in answers), key=lambda entry: entry.stamp)
    return [entry for entry in merged if entry.stamp <= min(horizon, settled)], bool(unfinished) and horizon <= settled
