"""A run: which groups begin, and when it is over."""

import asyncio
import hashlib
import itertools
import logging
import math
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from slime_router.core.config import state_folder
from slime_router.core.demand import RouterStatus
from slime_router.core.errors import RouterError
from slime_router.core.open_files import raise_file_limit
from slime_router.core.sampling import Json, Sampling
from slime_router.core.session_settings import SessionSettings
from slime_router.runner.episode import Agent, Grader
from slime_router.runner.groups import GroupPlay, InJournal, RunContext
from slime_router.runner.journal import GroupToPlay, Journal, Run
from slime_router.runner.limiter import Limiter
from slime_router.runner.player import Player
from slime_router.runner.report import Report, report_of
from slime_router.runner.retrying_client import RetryingClient
from slime_router.runner.tally import Tally
from slime_router.runner.tasks import Fields, Source, read_tasks

logger = logging.getLogger(__name__)

OWN_FIELDS = {"timeout", "timeout_reward", "train", "group_id", "size", "spare", "owner_key"}
# Forced while it trains. A trainer compares with the model's own logprobs, whatever an agent would like to sample with.
PLAIN_SAMPLING: Json = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
}


class Runner:
    """Plays a group of episodes for each task, and gives their rewards to the router.

        async def agent(episode):
            reply = await ask(episode.base_url, episode.api_key, episode.messages)
            return float(episode.task["answer"] in reply)

        report = await Runner("tasks.jsonl", agent, group_size=8).run()

    With a `grader`, that gives the reward instead, even after the agent has raised or timed out. `session` has the
    fields for each episode's session. Progress is kept in `folder`; without one, each run begins anew.
    """

    def __init__(
        self,
        tasks: Source,
        agent: Agent,
        grader: Grader | None = None,
        *,
        url: str = "http://127.0.0.1:30000",
        api_key: str | None = None,
        group_size: int = 8,
        passes: int = 1,
        timeout: float = 3600,
        grader_timeout: float = 600,
        concurrency: int | None = None,
        max_staleness: int | None = None,
        reader: str | None = None,
        evaluate: bool = False,
        temperature: float | None = None,
        favour_informative: bool = False,
        policy_reward: float | None = None,
        prompt_field: str = "prompt",
        require: tuple[str, ...] = (),
        session: SessionSettings | None = None,
        folder: str | os.PathLike[str] | None = None,
        restart: bool = False,
    ) -> None:
        positive = {"group size": group_size, "number of passes": passes, "timeout": timeout}
        for name, value in (positive | {"grader's timeout": grader_timeout, "concurrency": concurrency}).items():
            if value is not None and not value > 0:
                raise RouterError(f"the {name} must be above 0")
        if (max_staleness or 0) < 0:
            raise RouterError("the bound on staleness cannot be negative")
        if evaluate and (favour_informative or max_staleness is not None):
            raise RouterError("an evaluation plays every task and has no trainer, so it can neither favour nor wait")
        if favour_informative and group_size < 2:
            raise RouterError("a group of one is never informative, so there is nothing to favour")
        settings: Json = dict(session or {})
        if settings.keys() & OWN_FIELDS:
            raise RouterError(f"the runner sets a session's {min(settings.keys() & OWN_FIELDS)} itself")
        if not isinstance(settings.get("metadata") or {}, dict):
            raise RouterError("a session's metadata must be an object, since the runner adds to it")
        settings["sampling_params"] = _sampling(settings.get("sampling_params") or {}, temperature, evaluate)
        is_constrained = Sampling(settings["sampling_params"]).constraints
        if is_constrained and not (evaluate or settings.get("train_constrained")):
            advice = "evaluate instead, or give the session train_constrained"
            raise RouterError(f"no token would train with these sampling parameters ({is_constrained[0]}): {advice}")
        self.tally = Tally(group_size)
        self.folder = Path(folder).expanduser() if folder else None
        self._tasks, self._fields = tasks, Fields(prompt_field, tuple(require))
        self._url, self._api_key, self._reader = url, api_key, reader
        self._agent, self._grader = agent, grader
        self._limits = timeout, grader_timeout, policy_reward
        self._passes, self._concurrency, self._max_staleness = passes, concurrency, max_staleness
        self._evaluates, self._favours, self._restart = evaluate, favour_informative, restart
        self._settings = settings | {"train": not evaluate}

    async def run(self) -> Report:
        """Raises `RouterError` if a task cannot be used, if nearly all episodes fail, or if the router stays away."""
        raise_file_limit()
        self.tally = Tally(self.tally.group_size)
        async with AsyncExitStack() as stack:
            folder = await asyncio.to_thread(self._make_folder)
            if self.folder is None:
                stack.push_async_callback(asyncio.to_thread, _remove_journal, folder)
            in_journal = await _open_journal(stack, folder / "journal.db")
            run: Run = await in_journal(lambda journal: journal.load(read_tasks(self._tasks, self._fields)))
            router = RetryingClient(self._url, self._api_key, run.owner_key, self._reader)
            stack.push_async_callback(router.client.close)
            status = await router.until_ready()
            run = await in_journal(lambda journal: self._take_up(journal, run, status))
            scratch = Path(await asyncio.to_thread(tempfile.mkdtemp, prefix="slime-router-episodes-"))
            stack.push_async_callback(asyncio.to_thread, shutil.rmtree, scratch, ignore_errors=True)
            player = Player(
                router, self._agent, self._grader, *self._limits, self._evaluates, folder / "failed" / run.name
            )
            limiter = Limiter(router, status, self.tally, self._concurrency, self._max_staleness)
            context = RunContext(
                run.name, router, player, limiter, self.tally, in_journal, self._settings, self._fields.prompt, scratch
            )
            await self._play(context, run)
            run.is_complete, run.store = not self.tally.nearly_all_failed, limiter.status.where
            await in_journal(lambda journal: journal.save(run))
            report: Report = await in_journal(lambda journal: report_of(journal, self.tally.group_size, folder))
            if self.tally.nearly_all_failed and report.episodes <= self.tally.failed:
                raise context.broken()
            return report

    def _make_folder(self) -> Path:
        try:
            (self.folder or runs_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
            return self.folder or Path(tempfile.mkdtemp(dir=runs_folder()))
        except OSError as error:
            raise RouterError(f"cannot keep the run's progress in {error.filename}: {error.strerror}") from None

    def _take_up(self, journal: Journal, run: Run, status: RouterStatus) -> Run:
        """Go on with the run in the journal, unless that was another experiment."""
        weights = f"{status.epoch}/{status.weight_version}" if self._evaluates else ""
        is_elsewhere = bool(run.store) and not status.is_at(run.store)
        is_another = run.is_complete and (is_elsewhere or self._evaluates)
        is_of_other_weights = self._evaluates and (is_elsewhere or run.weights != weights)
        if self._restart or is_another or is_of_other_weights:
            run = journal.begin_anew(run)
        elif is_elsewhere:
            logger.warning("the router has a new store; groups that no trainer took are still in %s", run.store)
        run.weights, run.store, run.is_complete = weights, status.where, False
        journal.take_up(run)
        self.tally.total = run.tasks * self._passes
        [(self.tally.done, self.tally.skipped)] = journal.rows(
            "SELECT count(*), count(*) FILTER (WHERE state = 'skipped') FROM groups"
            " WHERE state IN ('done', 'skipped') AND id < ?",
            self.tally.total,
        )
        if self.tally.done >= self.tally.total:
            logger.warning("this run is complete already: give more passes to go on, or restart it")
        elif self.tally.done:
            logger.info("going on after %d of %d groups", self.tally.done, self.tally.total)
        return run

    async def _play(self, context: RunContext, run: Run) -> None:
        try:
            async with asyncio.TaskGroup() as background:
                watching = background.create_task(context.limiter.watch())
                async with asyncio.TaskGroup() as groups:
                    orders = itertools.count()
                    async for planned in self._planned(context, run):
                        context.player.has_judge = bool(context.limiter.status.frozen_models)
                        context.limiter.begin_group(planned.id, is_resumed=planned.opening is not None)
                        groups.create_task(GroupPlay(context, planned, next(orders)).play())
                    self.tally.waiting_for = ""
                watching.cancel()
        except ExceptionGroup as errors:
            raise _first(errors) from None

    async def _planned(self, context: RunContext, run: Run) -> AsyncIterator[GroupToPlay]:
        """Groups that failed in an earlier start come last, so that a few bad tasks cannot stop the run for good."""
        before = position = await context.in_journal(Journal.position)

        async def left(state: str) -> AsyncIterator[GroupToPlay]:
            after = -1
            while planned := await context.in_journal(lambda journal: journal.unfinished(state, after, before)):  # noqa: B023
                if planned.opening is None:
                    await context.limiter.until_a_group_may_begin()
                yield planned
                after = planned.id

        async for planned in left("open"):
            yield planned
        while position < self.tally.total:
            await context.limiter.until_a_group_may_begin()
            chosen, moved_to = await context.in_journal(
                lambda journal: (journal.choose(run, self.tally.total, self._favours), journal.position())
            )
            skipped = moved_to - position - bool(chosen)
            self.tally.skipped += skipped
            self.tally.done += skipped
            if chosen:
                yield chosen
            elif not skipped:
                await context.limiter.news()
            position = moved_to
        async for planned in left("again"):
            yield planned


def runs_folder() -> Path:
    return state_folder() / "runs"


def folder_for(name: str, *identity: object) -> Path:
    """The same for the same command."""
    return runs_folder() / f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"


async def _open_journal(stack: AsyncExitStack, path: Path) -> InJournal:
    """Its calls run one at a time, off the event loop."""
    thread, loop = ThreadPoolExecutor(1), asyncio.get_running_loop()
    stack.callback(thread.shutdown, wait=False)
    journal = await loop.run_in_executor(thread, Journal, path)

    async def in_journal(work: Callable[[Journal], Any]) -> Any:
        return await loop.run_in_executor(thread, work, journal)

    stack.push_async_callback(in_journal, Journal.close)
    return in_journal


def _remove_journal(folder: Path) -> None:
    """The output of failed episodes stays."""
    for file in folder.glob("journal.db*"):
        file.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def _first(errors: BaseException) -> BaseException:
    return _first(errors.exceptions[0]) if isinstance(errors, BaseExceptionGroup) else errors


def _sampling(given: object, temperature: float | None, evaluates: bool) -> Json:
    """What the sessions force."""
    if not isinstance(given, dict):
        raise RouterError("a session's sampling_params must be an object")
    if temperature is not None:
        if not 0 <= temperature < math.inf:
            raise RouterError("the temperature must be a number, and not negative")
        if given.get("temperature", temperature) != temperature:
            raise RouterError("the session's sampling_params have another temperature: give it only once")
        given = given | {"temperature": temperature}
    return given if evaluates else PLAIN_SAMPLING | given
