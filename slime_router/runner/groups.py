"""Seeing one group through, from its opening to its last reward, whatever is restarted meanwhile."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from slime_router.core.errors import RouterError
from slime_router.core.fields import value_at
from slime_router.core.sampling import Json, Sampling
from slime_router.runner.episode import AttemptedGroup, Crashed, Endpoint, Episode, Grade, Result
from slime_router.runner.journal import GroupToPlay, JournalThread, Opening, SavedRun
from slime_router.runner.limiter import Limiter
from slime_router.runner.player import ENDED_BY_OTHERS, Player, Tried, until_settled
from slime_router.runner.retrying_client import RetryingClient
from slime_router.runner.tally import Tally
from slime_router.runner.task_set import TaskSet

logger = logging.getLogger(__name__)

MAX_WARNINGS = 10
MAX_KEPT = 200  # Folders of failed episodes.


class StoreChanged(Exception):
    """The router has come back with another store, and knows nothing of the group."""


@dataclass
class SetContext:
    """What all groups of one set of tasks share."""

    task_set: TaskSet
    run: SavedRun
    router: RetryingClient
    limiter: Limiter
    in_journal: JournalThread
    player: Player  # On this machine.
    play: Callable[[Episode], Awaitable[Tried]]  # Here, or on a cluster.
    tally: Tally
    failures: Path
    kept: int = 0

    def group_name(self, pass_number: int, task_number: int) -> str:
        return f"{self.run.name}-{pass_number + 1}-{task_number + 1}"

    def broken(self) -> RouterError:
        whose = f" of {self.task_set.name}" if self.task_set.name else ""
        where = f"Their output is in {self.failures}"
        return RouterError(f"nearly all episodes{whose} fail, most often because {self.tally.commonest_cause}\n{where}")

    async def keep(self, name: str, files: dict[str, bytes]) -> None:
        def write() -> None:
            (self.failures / name).mkdir(parents=True, exist_ok=True)
            for file, content in files.items():
                (self.failures / name / file).write_bytes(content)

        self.kept += 1
        if self.kept <= MAX_KEPT:
            await asyncio.to_thread(write)


class GroupPlay:
    def __init__(self, context: SetContext, planned: GroupToPlay, order: int) -> None:
        """It has its place with the limiter from now on."""
        self._context = context
        self._set = context.task_set
        self._planned = planned
        self._order = order
        self._name = context.group_name(planned.pass_number, planned.task_number)
        labels: Json = {"run": context.run.name, "pass": planned.pass_number + 1, "task": planned.task_number + 1}
        if isinstance(planned.task.get("id"), str | int):
            labels["task_id"] = planned.task["id"]
        if self._set.name:
            labels["task_set"] = self._set.name
        settings: Json = self._set.settings | {"owner_key": context.run.owner_key}
        self._settings: Json = settings | {"metadata": labels | (settings.get("metadata") or {})}
        self._task_id = str(labels.get("task_id", labels["task"]))
        self._opening = planned.opening
        self._results = dict(planned.results)
        self._finished = 0  # The router's stamp of its last reward.
        trains, is_resumed = not self._set.evaluate, planned.opening is not None
        context.limiter.begin_group(self._name, self._set.group_size, trains=trains, is_resumed=is_resumed)

    async def play(self) -> None:
        context, is_first = self._context, True
        while True:
            endpoints = await self._open()
            if is_first:
                context.limiter.group_is_open(self._set.group_size)
            is_first = False
            try:
                await self._play_members(endpoints)
                break
            except* StoreChanged:
                self._opening = None
        results = list(self._results.values())
        await context.in_journal(lambda journal: journal.finish(self._planned, results, self.lineage, self._finished))
        context.tally.done += 1

    @property
    def lineage(self) -> str | None:
        """That of the weights when it was opened."""
        return self._opening.lineage if self._opening else None

    async def _open(self) -> dict[str, Endpoint | None]:
        """A session from before a restart has no endpoint, since its agent must lose the key that it had."""
        context, status, size = self._context, self._context.limiter.status, self._set.group_size
        if self._opening and status.is_at(self._opening.store):
            return dict.fromkeys(self._opening.sessions)
        opened = await context.router.call(lambda client: client.open_group(self._name, size, **self._settings))
        endpoints = {one["session_id"]: Endpoint(one["base_url"], one["key"]) for one in opened["sessions"]}
        opening = self._opening = Opening(status.where, list(endpoints), status.lineage)
        self._results = {}
        await context.in_journal(lambda journal: journal.note_opening(self._planned.id, opening))
        return dict(endpoints)

    async def _play_members(self, endpoints: dict[str, Endpoint | None]) -> None:
        ended: list[str] = []
        held_back: list[str] = []  # The last to end, and those whose reward depends on the others'.

        async def play(number: int, session: str, endpoint: Endpoint | None) -> None:
            if session not in self._results:
                await self._note({session: await self._play_member(number, session, endpoint)})
            ended.append(session)
            result = self._results[session]
            if len(ended) < len(endpoints) and not (result.takes_lowest or result.awaits_group):
                await self._send(session)
            else:
                held_back.append(session)

        async with asyncio.TaskGroup() as members:
            for number, (session, endpoint) in enumerate(endpoints.items()):
                members.create_task(play(number, session, endpoint))
        if ungraded := [session for session in endpoints if self._results[session].awaits_group]:
            await self._note(await self._grade_together(ungraded))
        lowest = min((result.grade.reward for result in self._results.values() if result.grade), default=0.0)
        for result in self._results.values():
            if result.takes_lowest:
                result.grade = Grade(lowest)
        async with self._context.limiter.completing(self._name):
            for session in held_back:
                await self._send(session)

    async def _play_member(self, number: int, session: str, first: Endpoint | None) -> Result:
        context, task, unused = self._context, self._planned.task, [first]

        async def try_once() -> Tried:
            async with context.limiter.episode():
                endpoint = (unused and unused.pop()) or await self._reopen(number, session)
                if endpoint is None:
                    return Tried(Result(failure=ENDED_BY_OTHERS))
                name = f"{self._name}-{number + 1}-{secrets.token_hex(3)}"
                prompt = value_at(task, self._set.prompt_field)
                episode = Episode(
                    session, *endpoint, prompt, task, self._planned.pass_number + 1, Path(name), self._task_id
                )
                tried = await context.play(episode)
            context.tally.crashes += tried.has_crashed
            if tried.result.failure:
                await context.keep(name, tried.files)
                await self._require_same_store()
            return tried

        return (await until_settled(try_once)).result

    async def _grade_together(self, sessions: list[str]) -> dict[str, Result]:
        context, episodes = self._context, []
        results = {session: replace(self._results[session], awaits_group=False) for session in sessions}
        for session, result in results.items():
            standing = await context.router.standing(session, messages=True)
            if standing is None:
                await self._require_same_store()
                return {session: Result(failure=ENDED_BY_OTHERS) for session in sessions}
            episodes.append(
                standing["transcript"] | {"status": result.status, "reward": result.grade and result.grade.reward}
            )
        try:
            async with context.limiter.episode():
                grades = await context.player.grade_group(
                    AttemptedGroup(self._planned.task, episodes, Path(self._name))
                )
        except Crashed as error:
            failure = f"the group grader gave no rewards: {error}"
            await context.keep(self._name, {"failure.txt": failure.encode(errors="replace")})
            return {session: Result(failure=failure) for session in sessions}
        return {
            session: replace(results[session], grade=grade) for session, grade in zip(sessions, grades, strict=True)
        }

    async def _reopen(self, number: int, session: str) -> Endpoint | None:
        """The new rollout takes the earlier one's place in the group. None if that has ended."""
        router, settings = self._context.router, self._settings
        standing = await router.standing(session)
        if standing is None or standing["outcome"]:
            await self._require_same_store()
            return None
        sampling = Sampling(dict(settings.get("sampling_params") or {})).for_sibling(number).values
        own: Json = settings | {"group_id": self._name, "sampling_params": sampling}
        opened = await router.call(lambda client: client.open_session(session, **own))
        return Endpoint(opened["base_url"], opened["key"])

    async def _require_same_store(self) -> None:
        assert self._opening is not None
        if not (await self._context.limiter.status_now()).is_at(self._opening.store):
            raise StoreChanged

    async def _note(self, results: dict[str, Result]) -> None:
        context, tally = self._context, self._context.tally
        self._results |= results
        await context.in_journal(lambda journal: journal.note_results(self._planned.id, results))
        for result in (result for result in results.values() if not result.awaits_group):
            is_broken = tally.note(self._order, result)
            if result.failure and tally.is_new(result.failure) and tally.failed <= MAX_WARNINGS:
                logger.warning("an episode of task %s failed, because %s", self._task_id, result.failure)
            if is_broken:
                raise context.broken()

    async def _send(self, session: str) -> None:
        """The result may have been sent before.

        An evaluation is for no trainer, so the store need not keep it for one.
        """
        result, settings = self._results[session], self._settings
        own = {"session_id": session, "owner_key": settings["owner_key"], "delivered": self._set.evaluate}
        try:
            given = await self._context.router.give(result.reward_fields(settings["metadata"]) | own)
        except RouterError as error:
            if error.status not in (404, 409):
                raise
            await self._require_same_store()
            if result.grade:
                logger.warning("the router did not take a reward of task %s: %s", self._task_id, error)
        else:
            self._finished = max(self._finished, int(given["finished"], 16))
