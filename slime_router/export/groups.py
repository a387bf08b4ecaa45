"""A page of whole groups, with their advantages."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from slime_router.export.cursors import LogCursor
from slime_router.export.pages import MAX_TOKENS, Page, Planned, PlannedGroup, Planner, can_train
from slime_router.export.rows import RowMaker
from slime_router.rollouts.groups.advantages import Baseline, advantages
from slime_router.rollouts.groups.book import Closed, ClosedGroups
from slime_router.rollouts.groups.demand import Fate
from slime_router.rollouts.groups.group import Group, GroupState
from slime_router.rollouts.model import Rollout, name_of
from slime_router.rollouts.reader import Named
from slime_router.rollouts.trajectories import replies_digest

# Of those that a page looks at, some may be skipped or be another reader's.
MOST_LOOKED_AT = 200

AskClosed = Callable[[Closed], Awaitable[ClosedGroups]]


class GroupOptions(NamedTuple):
    size: int
    informative: bool = False
    normalize: bool = True
    baseline: Baseline = "mean"


async def fill_with_groups(page: Page, planner: Planner, ask: AskClosed, options: GroupOptions, limit: int) -> Page:
    """Add to a page the groups that follow its cursor."""
    cursor, wanted = page.cursor, planner.wanted
    assert isinstance(cursor, LogCursor)
    closed = (await ask(Closed(options.size, cursor.marks, MOST_LOOKED_AT))).groups
    page.more = len(closed) >= MOST_LOOKED_AT
    if closed:
        await planner.read_versions()
    last_stamp = 0
    for group in closed:
        if group.closed != last_stamp and (len(page.groups) >= limit or page.tokens > MAX_TOKENS):
            page.more = True
            break
        last_stamp = group.closed
        page.cursor = cursor = cursor.after(group.closed)
        if group.train == (wanted.train is not False) and wanted.group_id in (None, group.name):
            await _hand_out(planner, options, group, page)
    return page


async def _hand_out(planner: Planner, options: GroupOptions, group: Group, page: Page) -> None:
    """Put a closed group on the page, or count why not. One that the filter does not ask for is just passed."""
    found = planner.with_makers(await planner.ask(Named(list(group.members), False, planner.wanted.routed_experts)))
    await planner.pacer.step(0)
    in_order = sorted(group.members.values(), key=lambda member: member.finished)
    members = [found[one.rollout] for one in in_order if one.rollout in found and _is_in(group, found[one.rollout][1])]
    if members and not any(planner.wanted.wants_labels(rollout.labels) for _, rollout in members):
        return
    rewarded = {member.rollout for member in in_order if member.result == "rewarded"}
    if group.state is not GroupState.COMPLETE:
        cause = group.state.value
    elif not rewarded <= found.keys():
        cause = "lost"
    else:
        cause = _fill(page, options, group, [member for member in members if member[1].id in rewarded])
    if cause != "unwanted":
        page.done_with += [rollout.id for _, rollout in members]
        page.skipped[cause] += 1
        played = [rollout for _, rollout in members if rollout.id in rewarded and rollout.turns]
        sampled = sum(turn.length for rollout in played for turn in rollout.turns.values())
        is_identical = len(played) > 1 and len(set(map(replies_digest, played))) == 1
        page.fates.append(Fate(group.id, cause, len(played), sampled, is_identical))


def _is_in(group: Group, rollout: Rollout) -> bool:
    """It can have been moved out of a group that no reader had yet given a size."""
    return (name_of(rollout.labels.group_id), rollout.labels.train) == (group.name, group.train)


def _fill(page: Page, options: GroupOptions, group: Group, members: list[tuple[RowMaker, Rollout]]) -> str:
    """Returns `taken`, `unwanted`, or the cause of skipping it."""
    if not any(can_train(rollout) for _, rollout in members):
        return "failed"
    plans = [(maker, rollout, maker.plan(rollout, keep_stale=True)) for maker, rollout in members]
    plans = [(maker, rollout, plan) for maker, rollout, plan in plans if plan.rows]
    if not plans:
        return "unwanted"
    if plans[0][0].filter.mask_stale:
        is_stale = all(row.is_stale for _, _, plan in plans for row in plan.rows)
    else:
        is_stale = any(plan.has_stale for _, _, plan in plans)
    if is_stale:
        return "stale"
    planned = [Planned(maker, rollout, plan.rows) for maker, rollout, plan in plans]
    planned = with_advantages(planned, options.normalize, options.baseline)
    if options.informative and not any(row.advantage for member in planned for row in member.rows):
        return "uninformative"
    failed = max(len(group.members), group.size) - len(planned)
    page.groups.append(PlannedGroup(planned[0].rollout.labels.group_id, planned, failed))
    for member in planned:
        page.count(member)
    return "taken"


def with_advantages(members: list[Planned], normalize: bool, baseline: Baseline) -> list[Planned]:
    rewards = [[row.reward.value for row in member.rows if row.reward] for member in members]
    return [
        member._replace(rows=[row._replace(advantage=one) for row, one in zip(member.rows, own, strict=True)])
        for member, own in zip(members, advantages(rewards, normalize=normalize, baseline=baseline), strict=True)
    ]
