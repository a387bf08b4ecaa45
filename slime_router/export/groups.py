"""A page of whole groups, with their advantages.

Nothing is kept for a reader. A group is complete at the finish that brings its count to a multiple of `size`, and that
count follows from the log of finishes and the cursor. So an id that is used again begins the next group.
"""

from collections import Counter, defaultdict
from statistics import fmean, pstdev
from typing import NamedTuple

from radix.trajectory import TRAINABLE, leaves
from radix.turn import Rollout
from slime_router.export.cursors import FinishCursor
from slime_router.export.pages import MAX_ROLLOUTS, MAX_TOKENS, Group, Page, Planned, Planner, in_order
from slime_router.export.rows import RowMaker
from slime_router.ledger.finishes import Finish
from slime_router.ledger.reader import Finished, Members, Named


class Grouping(NamedTuple):
    size: int
    informative: bool = False
    normalize: bool = True


class Baseline(NamedTuple):
    mean: float
    deviation: float

    @classmethod
    def of(cls, rewards: list[float]) -> "Baseline":
        """`rewards` has one for each rollout."""
        if min(rewards) == max(rewards):
            return cls(rewards[0], 0.0)
        return cls(fmean(rewards), pstdev(rewards))

    def advantage(self, reward: float, normalize: bool) -> float:
        if normalize and self.deviation:
            return (reward - self.mean) / self.deviation
        return reward - self.mean


def rollout_reward(rollout: Rollout) -> float | None:
    """Where its branches have rewards of their own, the mean over those that train."""
    values = {reward.value for reward in rollout.rewards.values() if not reward.failed}
    if len(values) <= 1:
        return next(iter(values), None)
    statuses = leaves(rollout)
    branches = [leaf for leaf, status in statuses.items() if status in TRAINABLE] or list(statuses)
    return fmean(reward.value for reward in map(rollout.reward_of, branches) if reward)


async def page_of_groups(planner: Planner, grouping: Grouping, cursor: FinishCursor, limit: int) -> Page:
    await planner.read_versions()
    wanted, train = planner.wanted, planner.wanted.train is not False
    entries, more = in_order(await planner.ask(Finished(cursor.marks, MAX_ROLLOUTS, with_rollouts=False)))
    names = {entry.group for entry in entries if entry.group is not None and wanted.group_id in (None, entry.group)}
    counts, members = await _passed_members(planner, Members(list(names), train, cursor.marks, grouping.size))
    page = Page(cursor, more)
    for entry in entries:
        if len(page.groups) >= limit or page.tokens > MAX_TOKENS:
            page.more = True
            break
        page.cursor = cursor = cursor.after(entry.stamp)
        if entry.group is None or entry.train != train or entry.group not in names:
            continue
        counts[entry.group] += 1
        members[entry.group].append(entry)
        if counts[entry.group] % grouping.size == 0:
            await _hand_out(planner, grouping, members[entry.group][-grouping.size :], page)
    return page


async def _passed_members(planner: Planner, query: Members) -> tuple[Counter[str], dict[str, list[Finish]]]:
    """For each group, how many of its rollouts the cursor has passed, and the last few of them in order."""
    counts: Counter[str] = Counter()
    members: dict[str, list[Finish]] = defaultdict(list)
    if not query.groups or not query.marks:
        return counts, members
    for found in await planner.ask(query):
        latest = {entry.group or "": entry.number for entry in sorted(found.finishes, key=lambda entry: entry.stamp)}
        counts.update(latest)
        for entry in found.finishes:
            members[entry.group or ""].append(entry)
    for entries in members.values():
        entries.sort(key=lambda entry: entry.stamp)
    return counts, members


async def _hand_out(planner: Planner, grouping: Grouping, entries: list[Finish], page: Page) -> None:
    """Put a complete group on the page, or count why not. One that the filter does not ask for is just passed."""
    ids = list(dict.fromkeys(entry.rollout for entry in entries))
    found = planner.with_makers(await planner.ask(Named(ids)))
    await planner.pacer.step(0)
    # A later reward may have put one into another group.
    members = [found[one] for one in ids if one in found and _is_member(found[one][1], entries[0])]
    if members and not any(planner.wanted.wants_labels(rollout.labels) for _, rollout in members):
        return
    is_whole = len(entries) == grouping.size and len(found) == len(ids)
    cause = _fill(page, grouping, members) if is_whole else "lost"
    if cause != "unwanted":
        page.done_with += [rollout.id for _, rollout in members]
        page.skipped[cause] += 1


def _is_member(rollout: Rollout, entry: Finish) -> bool:
    return (str(rollout.labels.group_id), rollout.labels.train) == (entry.group, entry.train)


def _fill(page: Page, grouping: Grouping, members: list[tuple[RowMaker, Rollout]]) -> str:
    """Returns `taken`, `unwanted`, or the cause of skipping it."""
    members = [(maker, rollout) for maker, rollout in members if not rollout.failed]
    if not any(status in TRAINABLE for _, rollout in members for status in leaves(rollout).values()):
        return "failed"
    plans = [maker.plan(rollout, keep_stale=True) for maker, rollout in members]
    if not any(plan.rows for plan in plans):
        return "unwanted"
    if members[0][0].filter.mask_stale:
        is_stale = all(row.is_stale for plan in plans for row in plan.rows)
    else:
        is_stale = any(plan.has_stale for plan in plans)
    if is_stale:
        return "stale"
    baseline = Baseline.of([rollout_reward(rollout) or 0.0 for _, rollout in members])
    group = Group(members[0][1].labels.group_id, [])
    for (maker, rollout), plan in zip(members, plans, strict=True):
        rewarded = [(row, row.reward.value) for row in plan.rows if row.reward]
        rows = [row._replace(advantage=baseline.advantage(value, grouping.normalize)) for row, value in rewarded]
        group.members.append(Planned(maker, rollout, rows))
    if grouping.informative and not any(row.advantage for member in group.members for row in member.rows):
        return "uninformative"
    page.groups.append(group)
    for member in group.members:
        page.count(member)
    return "taken"
