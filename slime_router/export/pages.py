"""A page of rows, from one shard or many. It is only planned here: its rows are made one by one, as they are sent."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from radix.spelling import Vocabulary
from radix.turn import ID_BYTES
from slime_router.errors import RawLogprobs
from slime_router.export.cursors import ListCursor, LogCursor
from slime_router.export.rows import Plan, PlannedRow, RowMaker
from slime_router.export.trees import TreeWriter
from slime_router.generation import Json
from slime_router.pacing import Pacer
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.demand import Fate
from slime_router.rollouts.model import GroupId, Rollout, State
from slime_router.rollouts.reader import NEVER, Ask, CurrentVersions, Found, Listing, Logged, OfSession, in_order
from slime_router.rollouts.store.log import Entry
from slime_router.rollouts.trajectories import TRAINABLE, has_raw_logprobs, leaves
from slime_router.versions import Versions

# A page ends early at either bound, so it can be short, or empty, with more to come.
MAX_ROLLOUTS = 1000
MAX_TOKENS = 250_000
BYTES_PER_TOKEN = 32  # Roughly, in a row's columns.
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
        experts = sum(len(turn.experts) for turn in turns.values()) // BYTES_PER_TOKEN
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
    cursor: ListCursor | LogCursor
    more: bool = False
    planned: list[Planned] = field(default_factory=list)
    groups: list[PlannedGroup] = field(default_factory=list)  # On a page of groups, instead.
    skipped: Counter[str] = field(default_factory=Counter)
    done_with: list[int] = field(default_factory=list)  # The rollouts that a reader of this page no longer needs.
    fates: list[Fate] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0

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
        is_of_groups = isinstance(self.cursor, LogCursor) and self.cursor.group_size
        skipped = {cause: self.skipped[cause] for cause in (GROUP_SKIP_CAUSES if is_of_groups else SKIP_CAUSES)}
        if self.skipped["unscored"]:
            skipped["unscored"] = self.skipped["unscored"]
        if isinstance(self.cursor, LogCursor):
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
        self._makers: dict[int, RowMaker] = {}  # By shard, since each has seen its own versions.

    async def read_versions(self) -> None:
        if self.wanted.judges_age:
            for found in await self.ask(CurrentVersions(ask_every_worker=self.wanted.bounds_age)):
                self._makers[found.shard] = RowMaker(self.wanted, Versions(found.versions), self._vocabulary)

    def with_makers(self, answers: list[Found]) -> dict[int, tuple[RowMaker, Rollout]]:
        """By rollout id."""
        rollouts: dict[int, tuple[RowMaker, Rollout]] = {}
        for found in answers:
            maker = self._makers.get(found.shard) or RowMaker(self.wanted, Versions(), self._vocabulary)
            rollouts |= {rollout.id: (maker, rollout) for rollout in found.rollouts}
        return rollouts

    async def fill(self, page: Page, limit: int) -> Page:
        """Add to a page what follows its cursor."""
        await self.read_versions()
        cursor, session, experts = page.cursor, self.wanted.session_id, self.wanted.routed_experts
        count = min(2 * limit + 1, MAX_ROLLOUTS)  # More than its rows, since some rollouts give none.
        if isinstance(cursor, ListCursor):
            query = (
                OfSession(session, cursor.rollout, None, experts)
                if session
                else Listing(cursor.rollout, count, experts)
            )
            await self.pacer.run(self._list(page, cursor, await self.ask(query), limit))
        else:
            log = (
                OfSession(session, 0, cursor.marks, experts)
                if session
                else Logged(cursor.marks, count, "finished", experts)
            )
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
            if plan.rows and rollout.state is State.AWAITING_TEACHER:
                page.skipped["unscored"] += 1
                plan = Plan([])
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
            page.cursor = ListCursor(rollout_id + 1)
            yield

    def _take(self, page: Page, cursor: LogCursor, answers: list[Found], limit: int) -> Iterator[None]:
        rollouts = self.with_makers(answers)
        entries, page.more = in_order(answers)
        for entry in entries:
            if page.rows >= limit or page.tokens > MAX_TOKENS:
                page.more = True
                return
            page.cursor = cursor = cursor.after(entry.stamp)
            if entry.rollout in rollouts:
                self._take_one(page, *rollouts[entry.rollout])
            elif self.wanted.wants_kind(entry.train) and self.wanted.group_id in (None, entry.group):
                page.skipped[_cause_of_loss(entry)] += 1
            yield

    def _take_one(self, page: Page, maker: RowMaker, rollout: Rollout) -> None:
        plan = maker.plan(rollout)
        if rollout.failed or not (plan.rows or can_train(rollout)):
            if self.wanted.wants_kind(rollout.labels.train) and self.wanted.wants_labels(rollout.labels):
                page.skipped["failed"] += 1
                page.done_with.append(rollout.id)
            return
        _add(page, Planned(maker, rollout, plan.rows))
        page.skipped["stale"] += plan.has_stale
        if plan.rows or plan.has_stale:
            page.done_with.append(rollout.id)


def _add(page: Page, planned: Planned) -> None:
    if planned.rows:
        page.planned.append(planned)
        page.count(planned)


def can_train(rollout: Rollout) -> bool:
    return not rollout.failed and any(status in TRAINABLE for status in leaves(rollout).values())


def _cause_of_loss(entry: Entry) -> str:
    return "failed" if entry.details.result == "failed" else "lost"
