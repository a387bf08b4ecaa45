"""Going through one set of tasks: which group is next, and what the set has come to."""

import itertools
import logging
import time
from collections import deque
from functools import partial
from pathlib import Path

from slime_router.core.demand import Fate
from slime_router.runner.groups import GroupPlay, SetContext
from slime_router.runner.journal import GroupToPlay, Journal
from slime_router.runner.report import Report, report_of
from slime_router.runner.tally import Tally

logger = logging.getLogger(__name__)

FATES_SECONDS = 0.5


class SetPlay:
    def __init__(self, context: SetContext, folder: Path) -> None:
        self.context = context
        self.playing = 0  # Groups.
        self.is_active = False  # It has been begun, and has not had its report.
        self.folder = folder
        self._set = context.task_set
        self._in_journal = context.in_journal
        self._orders = itertools.count()
        self._position = 0
        self._undone: deque[int] = deque()
        # These come last, so that a few bad tasks cannot stop a run for good.
        self._failed_before: deque[int] = deque()
        self._settled_lineage = ""  # Every group that is done is known to count under this one.
        self._asked_fates_at = 0.0

    @property
    def has_more(self) -> bool:
        return self._position < self.context.tally.total or bool(self._undone or self._failed_before)

    @property
    def is_over(self) -> bool:
        """After a rollback, that takes until the trainer has passed every group from before it."""
        is_settled = self._set.evaluate or self._settled_lineage == self.context.limiter.status.lineage
        return is_settled and not (self.has_more or self.playing)

    @property
    def share_used(self) -> float:
        return (self.context.tally.done - self.context.tally.skipped + self.playing + 0.5) / self._set.weight

    async def begin(self, *, restart: bool) -> list[GroupPlay]:
        """Returns the groups that an earlier start has left open."""
        left_open = await self._in_journal(lambda journal: self._take_up(journal, restart))
        self.is_active = True
        return list(map(self._to_play, left_open))

    def _take_up(self, journal: Journal, restart: bool) -> list[GroupToPlay]:
        """Go on with the run in the journal, unless that was another experiment."""
        context, status, task_set = self.context, self.context.limiter.status, self._set
        run, scripts = context.run, task_set.digests()
        weights = f"{status.lineage}/{status.weight_version}" if task_set.evaluate else ""
        seed = task_set.seed if task_set.shuffle else None
        changed = [name for name in scripts | (run.scripts or {}) if scripts.get(name) != (run.scripts or {}).get(name)]
        changed = [*(changed if run.scripts is not None else ()), *(["the shuffling"] if run.seed != seed else ())]
        if changed and journal.position():
            logger.warning("%s has changed, so the run begins again from the first task", changed[0])
        is_elsewhere = bool(run.store) and not status.is_at(run.store)
        is_another = run.is_complete and (is_elsewhere or task_set.evaluate)
        is_of_other_weights = task_set.evaluate and (is_elsewhere or run.weights != weights)
        if restart or changed or is_another or is_of_other_weights:
            run = context.run = journal.begin_anew(run)
        elif is_elsewhere:
            logger.warning("the router has a new store; groups that no trainer took are still in %s", run.store)
        run.weights, run.store, run.is_complete, run.scripts, run.seed = weights, status.where, False, scripts, seed
        journal.take_up(run)
        context.failures, self._position = self.folder / "failed" / run.name, journal.position()
        self._undone, self._failed_before = deque(journal.in_state("undone")), deque(journal.in_state("again"))
        tally = context.tally = Tally(task_set.group_size, run.tasks * task_set.passes)
        counted = "count(*), count(*) FILTER (WHERE state = 'skipped')"
        sql = f"SELECT {counted} FROM groups WHERE state IN ('done', 'skipped') AND id < ?"
        [(tally.done, tally.skipped)] = journal.rows(sql, tally.total)
        if tally.done:
            logger.info("going on after %d of %d groups", tally.done, tally.total)
        return list(map(journal.reopen, journal.in_state("open")))

    def _to_play(self, planned: GroupToPlay) -> GroupPlay:
        self.playing += 1
        return GroupPlay(self.context, planned, next(self._orders))

    async def play(self, group: GroupPlay) -> None:
        await group.play()
        self.playing -= 1
        if group.lineage != self._settled_lineage:
            self._settled_lineage = ""
        self.context.limiter.wake()

    async def next_group(self) -> GroupPlay | None:
        """None if there is none for now."""
        run, tally, favours = self.context.run, self.context.tally, self._set.favour_informative
        while not self._undone and self._position < tally.total:
            chosen, moved_to = await self._in_journal(
                lambda journal: (journal.choose(run, tally.total, favours), journal.position())
            )
            skipped, self._position = moved_to - self._position - bool(chosen), moved_to
            tally.skipped += skipped
            tally.done += skipped
            if chosen or not skipped:
                return chosen and self._to_play(chosen)
        waiting = self._undone or self._failed_before
        if not waiting:
            return None
        return self._to_play(await self._in_journal(lambda journal: journal.reopen(waiting.popleft())))

    async def follow_rollbacks(self) -> None:
        """Find the groups that the weights no longer hold, and that the trainer will not take again."""
        lineage = self.context.limiter.status.lineage
        if lineage == self._settled_lineage or time.monotonic() < self._asked_fates_at + FATES_SECONDS:
            return
        self._asked_fates_at, self._settled_lineage, after = time.monotonic(), lineage, -1
        while groups := await self._in_journal(partial(Journal.before_rollback, lineage=lineage, after=after)):
            if "unread" in await self._learn_fates(groups, lineage):
                self._settled_lineage = ""
            after = groups[-1][0]

    async def _learn_fates(self, groups: list[tuple[int, int, int, int]], lineage: str) -> set[Fate]:
        context = self.context
        ids = {context.group_name(pass_number, task): group for group, pass_number, task, _ in groups}
        body = {"finished": dict(zip(ids, (stamp for *_, stamp in groups), strict=True))}
        fates = await context.router.call(lambda client: client.request("POST", "/runs/fates", body))
        kept, lost = ([ids[name] for name in ids if fates[name] == fate] for fate in ("kept", "lost"))
        await self._in_journal(lambda journal: journal.note_fates(lineage, kept, lost))
        if lost:
            logger.info("the trainer has gone back to earlier weights, so %d group(s) are played again", len(lost))
        self._undone += lost
        context.tally.done -= len(lost)
        return set(fates.values())

    async def report(self) -> Report:
        context, tally, run = self.context, self.context.tally, self.context.run
        run.is_complete, run.store = not tally.nearly_all_failed, context.limiter.status.where
        await self._in_journal(lambda journal: journal.save(run))
        report = await self._in_journal(lambda journal: report_of(journal, self._set, self.folder))
        if tally.nearly_all_failed and report.episodes <= tally.failed:
            raise context.broken()
        self.is_active = False
        if self._set.evaluate and len(report.weight_versions) > 1:
            versions = ", ".join(report.weight_versions)
            logger.warning("the weights changed during this evaluation, which is of the versions %s", versions)
        return report
