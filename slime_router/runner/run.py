"""A run: which set of tasks gets the next group, when an evaluation is due, and when all is over."""

import asyncio
import hashlib
import logging
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from msgspec import Struct

from slime_router.core.config import state_folder
from slime_router.core.demand import RouterStatus
from slime_router.core.errors import RouterError
from slime_router.core.open_files import raise_file_limit
from slime_router.core.versions import DEFAULT, number_of
from slime_router.runner.groups import SetContext
from slime_router.runner.journal import Journal, JournalThread
from slime_router.runner.limiter import Limiter
from slime_router.runner.machine import Machine
from slime_router.runner.on_ray import RayNodes, ray_nodes
from slime_router.runner.player import Player, Stage
from slime_router.runner.report import RunReport, keep_evaluation, kept_evaluations
from slime_router.runner.retrying_client import RetryingClient
from slime_router.runner.set_play import SetPlay
from slime_router.runner.tally import Tally
from slime_router.runner.task_set import TaskSet
from slime_router.runner.tasks import read_tasks

logger = logging.getLogger(__name__)

RENEW_SECONDS = 10  # The router does not wait for the end of a run that has gone silent.


class RunSettings(Struct, kw_only=True):
    """What holds for all sets of a run."""

    url: str = "http://127.0.0.1:30000"
    concurrency: int | None = None
    max_staleness: int | None = None
    reader: str | None = None
    folder: str | None = None  # Without one, each run begins anew.
    restart: bool = False
    ray: bool = False

    def __post_init__(self) -> None:
        if self.concurrency is not None and self.concurrency < 1:
            raise RouterError("the concurrency must be above 0")
        if (self.max_staleness or 0) < 0:
            raise RouterError("the bound on staleness cannot be negative")


def is_due(every: int | None, last: str, status: RouterStatus, changes: int) -> bool:
    """Whether to evaluate. `last` is `lineage/version` at the last time, and the version has had `changes` since."""
    lineage, _, version = last.partition("/")
    if not last or every is None:
        return not last
    before, now = (0 if one == DEFAULT else number_of(one) for one in (version, status.weight_version))
    steps = changes if before is None or now is None else now - before
    return steps >= every or lineage != status.lineage


class Run:
    """Training sets take turns by their weights. An evaluation goes ahead of them whenever it is due."""

    def __init__(self, sets: Sequence[TaskSet], settings: RunSettings, api_key: str | None) -> None:
        self.plays: list[SetPlay] = []
        self.limiter: Limiter | None = None
        self.waiting_for = ""
        self._sets = sets
        self._settings = settings
        self._api_key = api_key
        self._report = RunReport()
        self._told_router_at = 0.0
        self._versions_since: dict[str, set[str]] = {}  # By an evaluation's name: those seen since it last began.

    async def run(self) -> RunReport:
        """Raises `RouterError` if a task cannot be used, if nearly all episodes fail, or if the router stays away."""
        raise_file_limit()
        self.plays, self._report = [], RunReport()
        async with AsyncExitStack() as stack:
            limiter, nodes = await self._prepare(stack)
            try:
                async with asyncio.TaskGroup() as background:
                    watching = [background.create_task(one.watch()) for one in (limiter, nodes) if one]
                    async with asyncio.TaskGroup() as groups:
                        await self._play(limiter, groups)
                    for task in watching:
                        task.cancel()
            except ExceptionGroup as errors:
                raise _first(errors) from None
        return self._report

    async def _prepare(self, stack: AsyncExitStack) -> tuple[Limiter, RayNodes | None]:
        """Every task is checked before the router is asked."""
        settings, opened = self._settings, []
        folder = await asyncio.to_thread(self._make_folder)
        if settings.folder is None:
            stack.push_async_callback(asyncio.to_thread, _remove_journal, folder)
        for task_set in self._sets:
            own = (
                folder / f"{'evaluate' if task_set.evaluate else 'train'}-{task_set.name}" if task_set.name else folder
            )
            await asyncio.to_thread(own.mkdir, exist_ok=True)
            in_journal = JournalThread(own / "journal.db")
            stack.push_async_callback(in_journal.close)
            saved = await in_journal(partial(Journal.load, tasks=read_tasks(task_set.tasks, task_set.fields)))
            opened.append((task_set, own, in_journal, saved))
        router = RetryingClient(settings.url, self._api_key, reader=settings.reader)
        stack.push_async_callback(router.client.close)
        stage = Stage(router)
        stack.push_async_callback(stage.close)
        players = [Player(stage, task_set.roles, evaluates=task_set.evaluate) for task_set in self._sets]
        nodes = await stack.enter_async_context(ray_nodes(router)) if settings.ray else None
        status = await router.until_ready()
        limiter = self.limiter = Limiter(
            router, status, nodes or Machine(), settings.concurrency, settings.max_staleness
        )
        for (task_set, own, in_journal, saved), player in zip(opened, players, strict=True):
            play = nodes.player_for(task_set) if nodes else player.play
            context = SetContext(
                task_set, saved, router, limiter, in_journal, player, play, Tally(task_set.group_size), own
            )
            self.plays.append(SetPlay(context, own))
        return limiter, nodes

    def _make_folder(self) -> Path:
        given = Path(self._settings.folder).expanduser() if self._settings.folder else None
        try:
            (given or runs_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
            return given or Path(tempfile.mkdtemp(dir=runs_folder()))
        except OSError as error:
            raise RouterError(f"cannot keep the run's progress in {error.filename}: {error.strerror}") from None

    async def _play(self, limiter: Limiter, groups: asyncio.TaskGroup) -> None:
        training = [play for play in self.plays if not play.context.task_set.evaluate]
        evaluations = [play for play in self.plays if play.context.task_set.evaluate]
        for play in evaluations:
            self._report.evaluate[play.context.task_set.name] = await asyncio.to_thread(kept_evaluations, play.folder)
        for play in self.plays:
            if play in training or not (training and play.context.run.is_complete) or self._settings.restart:
                await self._begin(play, groups)
        await self._tell_router(training, ended_in=None)
        has_ended = False
        while not has_ended or any(play.is_active for play in evaluations):
            for play in training:
                await play.follow_rollbacks()
            if has_ended != all(play.is_over for play in training):
                has_ended = not has_ended
                await self._tell_router(training, ended_in=limiter.status.lineage if has_ended else None)
                continue
            if not has_ended and time.monotonic() - self._told_router_at >= RENEW_SECONDS:
                await self._tell_router(training, ended_in=None)
            for play in evaluations:
                await self._follow_evaluation(play, groups, may_begin=not has_ended)
            if not await self._begin_a_group(limiter, groups, evaluations, training):
                await limiter.news()
        for play in training:
            if not (play.context.tally.rewarded or play.context.tally.failed):
                logger.warning("this run is complete already: give more passes to go on, or restart it")
            self._report.train[play.context.task_set.name] = await play.report()

    async def _begin(self, play: SetPlay, groups: asyncio.TaskGroup) -> None:
        self._versions_since[play.context.task_set.name] = set()
        for group in await play.begin(restart=self._settings.restart):
            groups.create_task(play.play(group))

    async def _tell_router(self, training: list[SetPlay], ended_in: str | None) -> None:
        """So that the trainer does not wait for groups that will never come."""
        self._told_router_at = time.monotonic()
        if training:
            context = training[0].context
            path = f"/runs/{hashlib.sha256(context.run.owner_key.encode()).hexdigest()[:16]}"
            await context.router.call(lambda client: client.request("PUT", path, {"ended_in": ended_in}))

    async def _follow_evaluation(self, play: SetPlay, groups: asyncio.TaskGroup, *, may_begin: bool) -> None:
        task_set, status, last = play.context.task_set, play.context.limiter.status, play.context.run.weights
        seen = self._versions_since.setdefault(task_set.name, set())
        seen.add(status.weight_version)
        if play.is_active and play.is_over:
            report = await play.report()
            self._report.evaluate[task_set.name].append(report)
            if self._settings.folder:
                await asyncio.to_thread(keep_evaluation, play.folder, report)
            if task_set.name:
                logger.info("%s: %s", task_set.name, report.summary)
        elif may_begin and not play.is_active and is_due(task_set.every, last, status, len(seen) - 1):
            await self._begin(play, groups)

    async def _begin_a_group(
        self, limiter: Limiter, groups: asyncio.TaskGroup, evaluations: list[SetPlay], training: list[SetPlay]
    ) -> bool:
        is_ahead, has_more = limiter.is_ahead, any(play.has_more for play in training)
        awaits_fates = not has_more and any(not (play.is_over or play.playing) for play in training)
        self.waiting_for = "the trainer" if (is_ahead and has_more) or awaits_fates else ""
        if not limiter.has_room:
            return False
        in_turn = [] if is_ahead else sorted(training, key=lambda play: play.share_used)
        for play in (*evaluations, *in_turn):
            if play.is_active and (group := await play.next_group()):
                groups.create_task(play.play(group))
                return True
        return False


def runs_folder() -> Path:
    return state_folder() / "runs"


def folder_for(name: str, *identity: object) -> Path:
    """The same for the same command."""
    return runs_folder() / f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


def _remove_journal(folder: Path) -> None:
    """The output of failed episodes stays."""
    for file in folder.glob("journal.db*"):
        file.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def _first(errors: BaseException) -> BaseException:
    return _first(errors.exceptions[0]) if isinstance(errors, BaseExceptionGroup) else errors
