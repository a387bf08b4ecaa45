"""One try at one episode: the agent, and then the grader. It decides whose fault a failure was."""

import asyncio
import shutil
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from slime_router.runner.episode import (
    TIMEOUT,
    Agent,
    Attempted,
    Crashed,
    Endpoint,
    Episode,
    Grade,
    Grader,
    Result,
    grade_in,
)
from slime_router.runner.retrying_client import RetryingClient

MAX_KEPT = 200  # Folders of failed episodes.
CLOCK_SECONDS = 0.25


class Ran(NamedTuple):
    output: Any = None
    status: str = "0"
    error: BaseException | None = None

    @property
    def problem(self) -> str:
        if self.status == TIMEOUT:
            return "it ran out of time"
        if self.error is None or isinstance(self.error, Crashed):
            return str(self.error or "")
        return f"{type(self.error).__name__}: {self.error}"[:300]


class Verdict(Enum):
    GRADE = auto()
    AGAIN = auto()  # The infrastructure let it down, so its outcome says nothing of the model.
    ENDED = auto()  # At the router, by someone else.


class Tried(NamedTuple):
    result: Result
    may_try_again: bool = False
    has_crashed: bool = False


def verdict_on(standing: dict[str, Any] | None, seconds_since_outage: float) -> Verdict:
    """An agent that has had a reply since the router was away has got over that."""
    if standing is None or standing["outcome"]:
        return Verdict.ENDED
    if standing["fault"] == "infrastructure" or standing["interrupted"] or seconds_since_outage < standing["idle"]:
        return Verdict.AGAIN
    return Verdict.GRADE


@dataclass
class Player:
    router: RetryingClient
    agent: Agent
    grader: Grader | None  # Without one, the agent returns its own reward.
    timeout: float
    grader_timeout: float
    policy_reward: float | None
    evaluates: bool
    failures: Path
    has_judge: bool = False
    _kept: int = 0

    async def play(self, episode: Episode) -> Tried:
        errors: list[BaseException | None] = []
        tried = None
        try:
            tried = await self._play(episode, errors)
            return tried
        finally:
            failure = tried.result.failure if tried else ""
            self._kept += bool(failure)
            keep = self.failures / episode.folder.name if failure and self._kept <= MAX_KEPT else None
            await asyncio.to_thread(_clear_away, episode, keep, failure, errors)

    async def _play(self, episode: Episode, errors: list[BaseException | None]) -> Tried:
        ran = await self._within(self.timeout, episode.session_id, lambda: self.agent(episode))
        errors.append(ran.error)
        standing = await self.router.standing(episode.session_id)
        verdict = verdict_on(standing, time.monotonic() - self.router.last_outage)
        if standing is None or verdict is Verdict.ENDED:
            return Tried(Result(failure="its session was ended or deleted at the router"))
        if verdict is Verdict.AGAIN:
            return Tried(Result(failure="the router or a worker did not answer its agent"), may_try_again=True)
        graded = await self._grade(episode, ran, standing["fault"])
        errors.append(graded.error)
        timed_out = ran.status == TIMEOUT
        result = Result(timed_out=timed_out, tokens=standing["sampled_tokens"])
        if not standing["turns"] and not (self.evaluates and timed_out):
            result.failure = (
                f"the agent got no reply from the router: {ran.problem or 'it sent no request that worked'}"
            )
        elif standing["untrained_models"] and not self.evaluates:
            named = ", ".join(map(repr, standing["untrained_models"]))
            result.failure = (
                f"no call of the agent names the session's train_model, so none trains: they name {named:.200}"
            )
        elif graded.status != "0":
            result.failure = f"the {'grader' if self.grader else 'agent'} gave no reward: {graded.problem}"
        else:
            result.grade = graded.output
            result.takes_lowest = self.grader is None and ran.status != "0" and self.policy_reward is None
        return Tried(result, has_crashed=ran.error is not None)

    async def _grade(self, episode: Episode, ran: Ran, fault: str) -> Ran:
        grader = self.grader
        if grader is None and ran.status != "0":
            return Ran(Grade(self.policy_reward or 0.0)) if ran.status == TIMEOUT or fault == "policy" else ran

        async def graded(judge: Endpoint | None) -> Grade:
            return grade_in(await grader(Attempted(episode, ran.output, ran.status, judge)) if grader else ran.output)

        async with self._judge(episode) as judge:
            return await self._within(self.grader_timeout, judge and _judges_session(episode), lambda: graded(judge))

    @asynccontextmanager
    async def _judge(self, episode: Episode) -> AsyncIterator[Endpoint | None]:
        """With the agent's own key, a grader that named the wrong model would write into the rollout."""
        if not (self.has_judge and self.grader):
            yield None
            return
        session = _judges_session(episode)
        opened = await self.router.call(lambda client: client.open_session(session, train=False))
        yield Endpoint(opened["base_url"], opened["key"])
        await self.router.call(lambda client: client.delete_session(session))

    async def _waited(self, session: str | None) -> float:
        standing = await self.router.standing(session) if session else None
        return float(standing["waited"]) if standing else 0.0

    async def _within(self, seconds: float, session: str | None, work: Callable[[], Awaitable[Any]]) -> Ran:
        """The time for which the session's turns wait in the router does not count."""

        async def run() -> Ran:
            try:
                return Ran(await work())
            except (Exception, SystemExit) as error:
                return Ran(status=error.status if isinstance(error, Crashed) else "1", error=error)

        deadline, task = self.router.now() + seconds, asyncio.create_task(run())
        try:
            waited = 0.0
            while not task.done() and self.router.now() < deadline + waited:
                await asyncio.wait([task], timeout=max(deadline + waited - self.router.now(), CLOCK_SECONDS))
                if not task.done() and self.router.now() >= deadline + waited:
                    waited = max(waited, await self._waited(session))
            if not task.done():
                return Ran(status=TIMEOUT)
            return Ran(status="1", error=Crashed("it was cancelled")) if task.cancelled() else task.result()
        finally:
            if task.cancel():
                await asyncio.wait([task])


def _judges_session(episode: Episode) -> str:
    return f"{episode.session_id}-grader"


def _clear_away(episode: Episode, keep: Path | None, failure: str, errors: list[BaseException | None]) -> None:
    if keep:
        episode.folder.mkdir(exist_ok=True)
        raised = dict.fromkeys(error for error in errors if error and not isinstance(error, Crashed))
        lines = [f"{failure}\n", *(line for error in raised for line in traceback.format_exception(error))]
        (episode.folder / "failure.txt").write_text("".join(lines), encoding="utf-8", errors="replace")
        keep.mkdir(parents=True, exist_ok=True)
        for file in episode.folder.iterdir():
            if file.is_file():  # Not the agent's own folder, which can be of any size.
                shutil.move(file, keep / file.name)
    shutil.rmtree(episode.folder, ignore_errors=True)
