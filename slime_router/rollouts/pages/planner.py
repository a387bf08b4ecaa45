"""A page of rows, from one shard or many. It is only planned here: its rows are made one by one, as they are sent."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from radix.spelling import Vocabulary
from radix.turn import ID_BYTES
from slime_router.core.errors import RawLogprobs
from slime_router.core.pacing import Pacer
from slime_router.core.sampling import Json
from slime_router.rollouts.cursors import Cursor, ListCursor
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.demand import GroupResult
from slime_router.rollouts.groups.feed import FeedQueries
from slime_router.rollouts.model import GroupId, Rollout
from slime_router.rollouts.pages.rows import Plan, PlannedRow, RowMaker
from slime_router.rollouts.pages.trees import TreeWriter
from slime_router.rollouts.queries import NEVER, Batch, Queries
from slime_router.rollouts.trajectories import has_raw_logprobs

# A page ends early at either bound, so it can be short, or empty, with more to come.
MAX_ROLLOUTS = 1000
MAX_TOKENS = 250_000
BYTES_PER_TOKEN = 32  # Roughly, in a row's columns.
# `skipped` always has these, and any other cause once it has a count.
SKIP_CAUSES = ("uninformative", "stale", "failed", "lost")
GROUP_SKIP_CAUSES = (*SKIP_CAUSES, "incomplete", "late")


class Planned(NamedTuple):
    """Some rows of one rollout."""

    maker: RowMaker
    rollout: Rollout
    rows: list[PlannedRow]

    @property
    def tokens(self) -> int:
        """Routed experts and a teacher's top-k count as the tokens that would take as much room."""
        turns = self.rollout.turns
        experts = sum(len(turn.experts) for turn in turns.values()) // (BYTES_PER_TOKEN // ID_BYTES)
        experts += sum(len(scores.top_ids) for scores in self.rollout.scores.values()) // ID_BYTES
        if self.maker.filter.layout == "tree":
            return experts + sum(turn.length + len(turn.own_context) // ID_BYTES for turn in turns.values())
        return experts + sum(turns[row.turn].start + row.kept for row in self.rows)


class PlannedGroup(NamedTuple):
    id: GroupId
    members: list[Planned]
    failed: int  # Members without a row.


@dataclass
class Page:
    cursor: ListCursor | Cursor
    more: bool = False
    ended: bool = False
    planned: list[Planned] = field(default_factory=list)
    groups: list[PlannedGroup] = field(default_factory=list)  # On a page of groups, instead.
    skipped: Counter[str] = field(default_factory=Counter)
    results: list[GroupResult] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0

    def add(self, planned: Planned) -> None:
        if planned.rows:
            self.planned.append(planned)
            self.count(planned)

    def count(self, planned: Planned) -> None:
        self.rows += len(planned.rows)
        self.tokens += planned.tokens

    def refuse_raw_logprobs(self) -> None:
        for _, rollout, rows in chain(self.planned, *(group.members for group in self.groups)):
            if rollout.labels.train and any(has_raw_logprobs(row.path(rollout)) for row in rows):
                way_past = "without_flag=raw_logprobs passes over it"
                raise RawLogprobs(f"rollout {rollout.id:x} is not handed out ({way_past}), since its", 409)

    def end(self) -> Json:
        """The fields that follow its rows or groups."""
        is_of_groups = isinstance(self.cursor, Cursor) and self.cursor.size
        skipped = dict.fromkeys(GROUP_SKIP_CAUSES if is_of_groups else SKIP_CAUSES, 0) | +self.skipped
        if isinstance(self.cursor, Cursor):
            return {"next_cursor": str(self.cursor), "more": self.more, "ended": self.ended, "skipped": skipped}
        return {"next_cursor": str(self.cursor) if self.more else None, "skipped": skipped}


def rows_of(planned: Iterable[Planned]) -> Iterator[Json]:
    with TreeWriter() as tree:
        for maker, rollout, rows in planned:
            for row in rows:
                yield maker.row(rollout, row, tree)


class Planner:
    def __init__(
        self, queries: Queries, feed: FeedQueries, wanted: Filter, vocabulary: Vocabulary, pacer: Pacer
    ) -> None:
        self.queries = queries
        self.feed = feed
        self.wanted = wanted
        self.vocabulary = vocabulary
        self.pacer = pacer

    def unplanned(self, batches: list[Batch]) -> dict[int, Planned]:
        """The rollouts in the shards' batches, by id, with no row planned yet."""
        loaded: dict[int, Planned] = {}
        for batch in batches:
            maker = RowMaker(self.wanted, self.vocabulary, batch.too_old)
            loaded |= {rollout.id: Planned(maker, rollout, []) for rollout in batch.rollouts()}
        return loaded

    async def with_lowest_rewards(self, loaded: dict[int, Planned]) -> dict[int, Planned]:
        """Apply each group's lowest reward to rows that are read outside their groups."""
        ids = [one.rollout.id for one in loaded.values() if one.rollout.takes_lowest]
        for rollout, lowest in (await self.feed.lowest_rewards(ids) if ids else {}).items():
            loaded[rollout] = loaded[rollout]._replace(rollout=loaded[rollout].rollout.with_lowest(lowest))
        return loaded

    async def list_rows(self, page: Page, limit: int) -> None:
        """Add to a page the rows that follow its cursor, in the order in which their rollouts began."""
        cursor, session = page.cursor, self.wanted.session_id
        assert isinstance(cursor, ListCursor)
        count = min(2 * limit + 1, MAX_ROLLOUTS)  # More than its rows, since some rollouts give none.
        batches = await self.queries.listing(session, cursor.rollout, count, self.wanted)
        loaded = await self.with_lowest_rewards(self.unplanned(batches))
        await self.pacer.run(self._list(page, cursor, batches, loaded, limit))

    def _list(
        self, page: Page, cursor: ListCursor, batches: list[Batch], loaded: dict[int, Planned], limit: int
    ) -> Iterator[None]:
        unfinished = [batch for batch in batches if not batch.is_last]
        horizon = min((max((one.id for one in batch.unlinked), default=0) for batch in unfinished), default=NEVER)
        page.more = bool(unfinished)
        for rollout_id, (maker, rollout, _) in sorted(loaded.items()):
            if rollout_id > horizon:
                return
            plan = maker.plan(rollout)
            if plan.rows and rollout.awaits_teacher:
                page.skipped["unscored"] += 1
                plan = Plan([])
            if plan.rows and (page.rows >= limit or page.tokens > MAX_TOKENS):
                page.more = True
                return
            first = cursor.row if rollout_id == cursor.rollout else 0
            # A tree that went over two pages would be sent twice.
            end = len(plan.rows) if self.wanted.layout == "tree" else first + limit - page.rows
            page.add(Planned(maker, rollout, plan.rows[first:end]))
            page.skipped["stale"] += plan.has_stale and not first
            if end < len(plan.rows):
                page.cursor, page.more = ListCursor(rollout_id, end), True
                return
            page.cursor = ListCursor(rollout_id + 1)
            yield
