"""One episode: its setup, the agent, the grader and the teardown. The runner and every plug-in play theirs with this.

It also decides whose fault a failure was.
"""

import asyncio
import logging
import shutil
import tempfile
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from slime_router.core.sampling import Json
from slime_router.runner.commands import Commands, tail_of
from slime_router.runner.episode import (
    TIMEOUT,
    Attempted,
    AttemptedGroup,
    Crashed,
    Endpoint,
    Episode,
    Grade,
    Result,
    Retry,
    grade_in,
)
from slime_router.runner.retrying_client import RetryingClient
from slime_router.runner.roles import ROLES, Roles
from slime_router.runner.shell import Shell

logger = logging.getLogger(__name__)

TRIES = 3  # Of an episode that the infrastructure lets down, and of a grading.
RETRY_SECONDS = 1
CLOCK_SECONDS = 0.25
LONGEST_SLEEP_SECONDS = 3600
MAX_KEPT_FILES = 32
ENDED_BY_OTHERS = "its session was ended or deleted at the router"


class Ran(NamedTuple):
    output: Any = None
    status: str = "0"
    error: BaseException | None = None

    @property
    def problem(self) -> str:
        if self.status == TIMEOUT:
            return "it ran out of time"
        if self.error is None or isinstance(self.error, Crashed | Retry):
            return str(self.error or "")
        return f"{type(self.error).__name__}: {self.error}"[:300]


class Verdict(Enum):
    GRADE = auto()
    AGAIN = auto()  # The infrastructure let it down, so its outcome says nothing of the model.
    ENDED = auto()  # At the router, by someone else.


class Tried(Struct):
    result: Result
    may_try_again: bool = False
    has_crashed: bool = False
    files: dict[str, bytes] = {}  # After a failure: the ends of the files in its folder, and `failure.txt`.


def verdict_on(standing: dict[str, Any] | None, seconds_since_outage: float) -> Verdict:
    """An agent that has had a reply since the router was away has got over that."""
    if standing is None or standing["outcome"]:
        return Verdict.ENDED
    if standing["fault"] == "infrastructure" or standing["interrupted"] or seconds_since_outage < standing["idle"]:
        return Verdict.AGAIN
    return Verdict.GRADE


async def until_settled(try_once: Callable[[], Awaitable[Tried]]) -> Tried:
    """Play an episode, and again while the infrastructure lets it down."""
    for tries in range(1, TRIES):
        tried = await try_once()
        if not tried.may_try_again:
            return tried
        await asyncio.sleep(tries * RETRY_SECONDS)
    return await try_once()


class Stage:
    """What the episodes on one machine share."""

    def __init__(self, router: RetryingClient) -> None:
        self.router = router
        self.shell = Shell()
        self.scratch = Path(tempfile.mkdtemp(prefix="slime-router-episodes-"))

    async def close(self) -> None:
        await self.shell.close()
        await asyncio.to_thread(shutil.rmtree, self.scratch, ignore_errors=True)


class Player:
    def __init__(self, stage: Stage, roles: Roles, *, evaluates: bool, needs_reward: bool = True) -> None:
        """Unless it `needs_reward`, an agent without a grader may return None, and leave its reward to others."""
        self._stage = stage
        self._router = stage.router
        self._roles = roles
        self._evaluates = evaluates
        self._needs_reward = needs_reward and not roles.group_grader
        commands = Commands(stage.shell, roles, stage.router.api_key)
        self._functions = {role: _as_function(commands, role, roles.loaded(role)) for role in ROLES}

    async def play(self, episode: Episode) -> Tried:
        """The episode's `folder` is only a name so far."""
        episode = replace(episode, folder=self._stage.scratch / episode.folder)
        errors: list[BaseException | None] = []
        async with self._using(episode.folder):
            try:
                tried = await self._play(episode, errors)
            finally:
                await self._tear_down(episode)
            if tried.result.failure:
                tried.files = await asyncio.to_thread(_evidence, episode.folder, tried.result.failure, errors)
            return tried

    @asynccontextmanager
    async def _using(self, folder: Path) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self._stage.shell.end(folder)
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _around(self, role: str, episode: Episode) -> Ran:
        function = self._functions[role]
        return await self._within(self._roles.grader_timeout, None, partial(function, episode)) if function else Ran()

    async def _tear_down(self, episode: Episode) -> None:
        ran = await self._around("teardown", episode)
        if ran.status != "0":
            logger.warning("the teardown of task %s failed: %s", episode.task_id, ran.problem)

    async def _play(self, episode: Episode, errors: list[BaseException | None]) -> Tried:
        ran = await self._around("setup", episode)
        errors.append(ran.error)
        if ran.status != "0":
            return Tried(Result(failure=f"the setup failed: {ran.problem}"), may_try_again=isinstance(ran.error, Retry))
        ran = await self._within(self._roles.timeout, episode.session_id, partial(self._functions["agent"], episode))
        errors.append(ran.error)
        if isinstance(ran.error, Retry):
            return Tried(Result(failure=f"the agent's infrastructure failed: {ran.problem}"), may_try_again=True)
        standing = await self._router.standing(episode.session_id, messages=bool(self._roles.grader))
        verdict = verdict_on(standing, time.monotonic() - self._router.last_outage)
        if standing is None or verdict is Verdict.ENDED:
            return Tried(Result(failure=ENDED_BY_OTHERS))
        if verdict is Verdict.AGAIN:
            return Tried(Result(failure="the router or a worker did not answer its agent"), may_try_again=True)
        result = Result(
            failure=self._why_nothing_trains(ran, standing),
            timed_out=ran.status == TIMEOUT,
            tokens=standing["sampled_tokens"],
            status=ran.status,
            versions=standing["weight_versions"],
        )
        if not result.failure:
            errors.append(await self._grade(episode, ran, standing, result))
        result.awaits_group = bool(self._roles.group_grader) and not result.failure
        return Tried(result, has_crashed=ran.error is not None)

    def _why_nothing_trains(self, ran: Ran, standing: Json) -> str:
        if not standing["turns"] and not (self._evaluates and ran.status == TIMEOUT):
            return f"the agent got no reply from the router: {ran.problem or 'it sent no request that worked'}"
        if standing["untrained_models"] and not self._evaluates:
            named = ", ".join(map(repr, standing["untrained_models"]))
            return f"no call of the agent names the session's train_model, so none trains: they name {named:.200}"
        return ""

    async def _grade(self, episode: Episode, ran: Ran, standing: Json, result: Result) -> BaseException | None:
        """Give the result its grade or its failure. Returns what was raised, if anything."""
        roles, grader = self._roles, self._functions["grader"]
        graded = ran
        if grader:
            attempted = Attempted(episode, ran.output, ran.status, None, **standing["transcript"])
            graded = await self._judged(episode.session_id, lambda judge: grader(replace(attempted, judge=judge)))
        elif roles.group_grader:
            return None
        elif ran.status == TIMEOUT or (ran.status != "0" and standing["fault"] == "policy"):
            result.takes_lowest, graded = roles.policy_reward is None, Ran(roles.policy_reward or 0.0)
        try:
            if graded.status != "0":
                raise Crashed(graded.problem)
            if grader or self._needs_reward or graded.output is not None:
                result.grade = grade_in(graded.output)
        except Crashed as error:
            result.failure = f"the {'grader' if grader else 'agent'} gave no reward: {error}"
        return graded.error

    async def grade_group(self, group: AttemptedGroup) -> list[Grade]:
        """The group's `folder` is only a name so far. Raises `Crashed` unless each episode gets a reward."""
        name, grader = group.folder.name, self._functions["group_grader"]
        group = replace(group, folder=self._stage.scratch / name)
        async with self._using(group.folder):
            graded = await self._judged(name, lambda judge: grader(replace(group, judge=judge)))
        if graded.status != "0":
            raise Crashed(graded.problem)
        if not isinstance(graded.output, list | tuple) or len(graded.output) != len(group.episodes):
            raise Crashed(f"{graded.output!r:.200} is not a list of {len(group.episodes)} rewards")
        return list(map(grade_in, graded.output))

    async def _judged(self, name: str, grade: Callable[[Endpoint | None], Awaitable[Any]]) -> Ran:
        """A grader that fails is tried again, since its judge may have been away for a moment."""
        for tries in range(1, TRIES + 1):
            ran = await self._with_judge(f"{name}-grader", grade)
            if ran.status in ("0", TIMEOUT) or tries == TRIES:
                break
            await asyncio.sleep(tries * RETRY_SECONDS)
        return ran

    async def _with_judge(self, session: str, grade: Callable[[Endpoint | None], Awaitable[Any]]) -> Ran:
        """With the agent's own key, a grader that named the wrong model would write into the rollout."""
        router, seconds = self._router, self._roles.grader_timeout
        if not await router.has_frozen_model():
            return await self._within(seconds, None, partial(grade, None))
        opened = await router.call(lambda client: client.open_session(session, train=False))
        ran = await self._within(seconds, session, partial(grade, Endpoint(opened["base_url"], opened["key"])))
        standing = await router.standing(session)
        await router.call(lambda client: client.delete_session(session))
        if ran.status == "0" and standing and standing["fault"] == "infrastructure":
            return Ran(status="1", error=Retry("its last call to the judge failed"))
        return ran

    async def _waited(self, session: str | None) -> float:
        standing = await self._router.standing(session) if session else None
        return float(standing["waited"]) if standing else 0.0

    async def _within(self, seconds: float, session: str | None, work: Callable[[], Awaitable[Any]]) -> Ran:
        """The time for which the session's turns wait in the router does not count."""

        async def run() -> Ran:
            try:
                return Ran(await work())
            except (Exception, SystemExit) as error:
                return Ran(status=error.status if isinstance(error, Crashed) else "1", error=error)

        now = self._router.now
        deadline, task = now() + seconds, asyncio.create_task(run())
        try:
            waited = 0.0
            while not task.done() and now() < deadline + waited:
                left = max(deadline + waited - now(), CLOCK_SECONDS)
                await asyncio.wait([task], timeout=min(left, LONGEST_SLEEP_SECONDS))
                if not task.done() and now() >= deadline + waited:
                    waited = max(waited, await self._waited(session))
            if not task.done():
                return Ran(status=TIMEOUT)
            return Ran(status="1", error=Crashed("it was cancelled")) if task.cancelled() else task.result()
        finally:
            if task.cancel():
                await asyncio.wait([task])


def _as_function(commands: Commands, role: str, loaded: Any) -> Any:
    if not isinstance(loaded, str):
        return loaded
    if role in ("setup", "teardown"):
        return partial(commands.around, role, loaded)
    return partial(getattr(commands, role), loaded)


def _evidence(folder: Path, failure: str, errors: list[BaseException | None]) -> dict[str, bytes]:
    """It leaves out the agent's own folder, which can be of any size."""
    files = sorted(file for file in folder.glob("*") if file.is_file())[:MAX_KEPT_FILES]
    raised = dict.fromkeys(error for error in errors if error and not isinstance(error, Crashed))
    lines = [f"{failure}\n", *(line for error in raised for line in traceback.format_exception(error))]
    return {file.name: tail_of(file) for file in files} | {"failure.txt": "".join(lines).encode(errors="replace")}
