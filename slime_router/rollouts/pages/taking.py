"""A reader's page: the whole groups, or the finished rollouts, that follow a cursor. What it leaves out is counted."""

from typing import NamedTuple

from slime_router.core.advantages import Baseline, advantages
from slime_router.core.errors import RouterError
from slime_router.rollouts.cursors import Cursor
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.groups.demand import GroupResult
from slime_router.rollouts.groups.group import FeedGroup, Handout
from slime_router.rollouts.model import Rollout, name_of
from slime_router.rollouts.pages.planner import MAX_ROLLOUTS, MAX_TOKENS, Page, Planned, PlannedGroup, Planner
from slime_router.rollouts.pages.rows import RowMaker
from slime_router.rollouts.trajectories import TRAINABLE, replies_digest

LEAST_LOOKED_AT = 64  # Rollouts, at a time.
MOST_PASSED_OVER = 10_000  # A page ends after so many, even if it is empty.


class GroupOptions(NamedTuple):
    size: int
    informative: bool = False
    normalize: bool = True
    baseline: Baseline = "mean"


class Overfull(RouterError):
    def __init__(self, group: FeedGroup, size: int) -> None:
        super().__init__(
            f"the group {group.name!r:.80} has more than its {size} members, so they may be from different steps. "
            "Use each name once, or declare groups with PUT /groups/{id}. If `size` is wrong, give the right one; "
            "else cursor=now goes on without all that is waiting",
            409,
        )


class Taker:
    """Fills one page. With `options` it takes groups."""

    def __init__(self, page: Page, planner: Planner, options: GroupOptions | None, limit: int) -> None:
        self._page = page
        self._planner = planner
        self._wanted = planner.wanted
        self._options = options
        self._limit = limit
        self._loaded: dict[int, Planned] = {}
        self._asked_for: set[int] = set()

    @property
    def _is_full(self) -> bool:
        page = self._page
        return (len(page.groups) if self._options else page.rows) >= self._limit or page.tokens > MAX_TOKENS

    @property
    def is_done(self) -> bool:
        """Whether the page is worth sending as it is."""
        return bool(self._page.rows) or self._page.skipped.total() > MOST_PASSED_OVER

    async def fill(self) -> None:
        """Add all that there is for now, or that fits."""
        page, planner = self._page, self._planner
        while True:
            cursor, among = page.cursor, None
            assert isinstance(cursor, Cursor)
            if self._wanted.session_id:
                among = await planner.queries.ids_of(self._wanted.session_id)
            count = min(max(2 * self._limit * max(cursor.size, 1), LEAST_LOOKED_AT), MAX_ROLLOUTS)
            stretch = await planner.feed.after(cursor, count, among)
            for place, handout in enumerate(stretch.handouts):
                # A cursor cannot stand among those at one position.
                is_next_position = not place or handout.position != stretch.handouts[place - 1].position
                if is_next_position and self._is_full:
                    page.more = True
                    return
                try:
                    await self._take(handout, stretch.handouts[place:])
                except Overfull:
                    if not (page.groups and is_next_position):
                        raise
                    page.more = True  # The groups before it are sound, and the next page has the error.
                    return
                page.cursor = cursor._replace(position=handout.position)
            page.cursor, page.more = cursor._replace(position=stretch.end), stretch.more
            if not page.more or self._is_full or page.skipped.total() > MOST_PASSED_OVER:
                return

    def _passes_over(self, handout: Handout) -> str:
        """Why, if that can be told without its rollouts."""
        if not self._wanted.wants_kind(handout.train):
            return "filtered" if handout.train else "evaluation"
        if handout.verdict in ("earlier", "ungrouped"):
            return handout.verdict
        if handout.group and self._wanted.group_id not in (None, handout.group.name):
            return "filtered"
        return ""

    async def _take(self, handout: Handout, upcoming: list[Handout]) -> None:
        cause = self._passes_over(handout)
        if cause:
            self._page.skipped[cause] += 1
            return
        while not self._asked_for.issuperset(_rewarded(handout)):
            await self._load_some(upcoming)
        await self._planner.pacer.step(0)
        loaded = [self._loaded[rollout] for rollout in _rewarded(handout) if rollout in self._loaded]
        if self._options:
            self._take_group(handout, loaded, self._options)
        else:
            self._take_rollout(handout, loaded)

    async def _load_some(self, upcoming: list[Handout]) -> None:
        """A batch of the rollouts that come next."""
        wanted = (one for handout in upcoming if not self._passes_over(handout) for one in _rewarded(handout))
        ids = [rollout for rollout in wanted if rollout not in self._asked_for]
        batches = await self._planner.queries.named(self._wanted.session_id, ids, self._wanted)
        loaded = self._planner.unplanned(batches)
        self._loaded |= loaded if self._options else await self._planner.with_lowest_rewards(loaded)
        self._asked_for.update(ids[: min(batch.taken for batch in batches)])

    def _take_rollout(self, handout: Handout, loaded: list[Planned]) -> None:
        page = self._page
        if not loaded:
            page.skipped["lost" if _rewarded(handout) else "failed"] += 1
            return
        [(maker, rollout, _)] = loaded
        plan = maker.plan(rollout)
        page.add(Planned(maker, rollout, plan.rows))
        if plan.has_stale:
            page.skipped["stale"] += 1
        elif not plan.rows:
            page.skipped["filtered" if self._can_train(rollout) else "failed"] += 1

    def _take_group(self, handout: Handout, loaded: list[Planned], options: GroupOptions) -> None:
        group = handout.group
        assert group is not None
        if loaded and not any(self._wanted.wants_labels(one.rollout.labels) for one in loaded):
            cause = "filtered"
        elif handout.verdict == "overfull":
            raise Overfull(group, options.size)
        elif handout.verdict != "complete":
            cause = handout.verdict
        elif len(loaded) < len(_rewarded(handout)):
            cause = "lost"
        else:
            size = max(len(handout.members), group.size or options.size)
            cause = self._add_group([one for one in loaded if _is_in(group, one.rollout)], size, options)
        if cause != "taken":
            self._page.skipped[cause] += 1
        played = [one.rollout for one in loaded]
        sampled = sum(turn.length for rollout in played for turn in rollout.turns.values())
        is_identical = len(played) > 1 and len(set(map(replies_digest, played))) == 1
        key = 0 if handout.verdict == "late" else group.id
        workers = frozenset(turn.worker for rollout in played for turn in rollout.turns.values() if is_identical)
        self._page.results.append(
            GroupResult(key, handout.position, cause, len(played), sampled, is_identical, workers)
        )

    def _add_group(self, members: list[Planned], size: int, options: GroupOptions) -> str:
        """Returns `taken`, or the cause of skipping it."""
        rollouts = with_lowest_reward([member.rollout for member in members])
        planned, is_stale = [], False
        for member, rollout in zip(members, rollouts, strict=True):
            plan = member.maker.plan(rollout, keep_stale=True)
            planned.append(Planned(member.maker, rollout, plan.rows))
            is_stale |= plan.has_stale
        if is_stale and not self._wanted.mask_stale:
            return "stale"
        planned = with_advantages(planned, options.normalize, options.baseline)
        if not planned and is_stale:
            return "stale"
        if not planned:
            return "filtered" if any(map(self._can_train, rollouts)) else "failed"
        if options.informative and not any(row.advantage for member in planned for row in member.rows):
            return "uninformative"
        self._page.groups.append(PlannedGroup(planned[0].rollout.labels.group_id, planned, size - len(planned)))
        for member in planned:
            self._page.count(member)
        return "taken"

    def _can_train(self, rollout: Rollout) -> bool:
        """Whether a reader with no filter would train a token of this rollout."""
        maker = RowMaker(Filter(status=TRAINABLE, train=rollout.labels.train), self._planner.vocabulary)
        return maker.trains(rollout, maker.plan(rollout).rows)


def _rewarded(handout: Handout) -> list[int]:
    return [member.rollout for member in handout.members if member.result == "rewarded"]


def _is_in(group: FeedGroup, rollout: Rollout) -> bool:
    """A rollout can have been moved just as the group became complete."""
    return (name_of(rollout.labels.group_id), rollout.labels.train) == (group.name, group.train)


def with_lowest_reward(group: list[Rollout]) -> list[Rollout]:
    lowest = min((reward.value for rollout in group for reward in rollout.rewards.values()), default=0.0)
    return [rollout.with_lowest(lowest) for rollout in group]


def with_advantages(members: list[Planned], normalize: bool, baseline: Baseline) -> list[Planned]:
    """Only those that train a token: any other would move the baseline, and learn nothing."""
    members = [member for member in members if member.maker.trains(member.rollout, member.rows)]
    rewards = [[row.reward.value for row in member.rows if row.reward] for member in members]
    return [
        member._replace(rows=[row._replace(advantage=one) for row, one in zip(member.rows, own, strict=True)])
        for member, own in zip(members, advantages(rewards, normalize=normalize, baseline=baseline), strict=True)
    ]
