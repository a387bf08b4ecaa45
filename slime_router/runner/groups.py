"""Seeing one group through, from its opening to its last reward, whatever is restarted meanwhile."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json, Sampling
from slime_router.runner.episode import Endpoint, Episode, Grade, Result
from slime_router.runner.journal import GroupToPlay, Journal, Opening
from slime_router.runner.limiter import Limiter
from slime_router.runner.player import Player
from slime_router.runner.retrying_client import RetryingClient
from slime_router.runner.tally import Tally

logger = logging.getLogger(__name__)

TRIES = 3  # Of an episode that the infrastructure lets down.
RETRY_SECONDS = 1
MAX_WARNINGS = 10

InJournal = Callable[[Callable[[Journal], Any]], Awaitable[Any]]


class StoreChanged(Exception):
    """The router has come back with another store, and knows nothing of the group."""


@dataclass
class RunContext:
    """What all groups of a run share."""

    name: str
    router: RetryingClient
    player: Player
    limiter: Limiter
    tally: Tally
    in_journal: InJournal
    settings: Json
    prompt_field: str
    scratch: Path

    def broken(self) -> RouterError:
        where = f"Their output is in {self.player.failures}"
        return RouterError(f"nearly all episodes fail, most often because {self.tally.commonest_cause}\n{where}")


class GroupPlay:
    def __init__(self, context: RunContext, planned: GroupToPlay, order: int) -> None:
        self._context = context
        self._planned = planned
        self._order = order
        self._name = f"{context.name}-{planned.pass_number + 1}-{planned.task_number + 1}"
        labels = {"run": context.name, "pass": planned.pass_number + 1, "task": planned.task_number + 1}
        if isinstance(planned.task.get("id"), str | int):
            labels["task_id"] = planned.task["id"]
        self._settings: Json = context.settings | {"metadata": labels | (context.settings.get("metadata") or {})}
        self._opening = planned.opening
        self._results = dict(planned.results)

    async def play(self) -> None:
        context, is_first = self._context, True
        while True:
            endpoints = await self._open()
            if is_first:
                context.limiter.group_is_open()
            is_first = False
            try:
                await self._play_members(endpoints)
                break
            except* StoreChanged:
                self._opening = None
        await context.in_journal(lambda journal: journal.finish(self._planned, list(self._results.values())))
        context.tally.done += 1
        context.limiter.wake()

    async def _open(self) -> dict[str, Endpoint | None]:
        """A session from before a restart has no endpoint, since its agent must lose the key that it had."""
        context = self._context
        if self._opening and context.limiter.status.is_at(self._opening.store):
            return dict.fromkeys(self._opening.sessions)
        size = context.tally.group_size
        store = context.limiter.status.where
        opened = await context.router.call(lambda client: client.open_group(self._name, size, **self._settings))
        endpoints = {one["session_id"]: Endpoint(one["base_url"], one["key"]) for one in opened["sessions"]}
        opening = self._opening = Opening(store, list(endpoints))
        self._results = {}
        await context.in_journal(lambda journal: journal.note_opening(self._planned.id, opening))
        return dict(endpoints)

    async def _play_members(self, endpoints: dict[str, Endpoint | None]) -> None:
        ended: list[str] = []
        held_back: list[str] = []  # The last to end, and those whose reward depends on the others'.

        async def play(number: int, session: str, endpoint: Endpoint | None) -> None:
            if session not in self._results:
                await self._note(session, await self._play_member(number, session, endpoint))
            ended.append(session)
            if len(ended) < len(endpoints) and not self._results[session].takes_lowest:
                await self._send(session)
            else:
                held_back.append(session)

        async with asyncio.TaskGroup() as members:
            for number, (session, endpoint) in enumerate(endpoints.items()):
                members.create_task(play(number, session, endpoint))
        lowest = min((result.grade.reward for result in self._results.values() if result.grade), default=0.0)
        for result in self._results.values():
            if result.takes_lowest:
                result.grade = Grade(lowest)
        async with self._context.limiter.completing(self._planned.id):
            for session in held_back:
                await self._send(session)

    async def _play_member(self, number: int, session: str, endpoint: Endpoint | None) -> Result:
        context, task = self._context, self._planned.task
        for tries in range(1, TRIES + 1):
            async with context.limiter.episode():
                endpoint = endpoint or await self._reopen(number, session)
                if endpoint is None:
                    return Result(failure="its session was ended or deleted at the router")
                folder = context.scratch / f"{self._name}-{number + 1}-{secrets.token_hex(3)}"
                episode = Episode(
                    session, *endpoint, task[context.prompt_field], task, self._planned.pass_number + 1, folder
                )
                tried = await context.player.play(episode)
            context.tally.crashes += tried.has_crashed
            if tried.result.failure:
                await self._require_same_store()
            if not tried.may_try_again or tries == TRIES:
                break
            endpoint = None
            await asyncio.sleep(tries * RETRY_SECONDS)
        return tried.result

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

    async def _note(self, session: str, result: Result) -> None:
        context = self._context
        self._results[session] = result
        await context.in_journal(lambda journal: journal.note_result(self._planned.id, session, result))
        is_broken = context.tally.note(self._order, result)
        if result.failure and context.tally.is_new(result.failure) and context.tally.failed <= MAX_WARNINGS:
            logger.warning("an episode of task %d failed, because %s", self._planned.task_number + 1, result.failure)
        if is_broken:
            raise context.broken()

    async def _send(self, session: str) -> None:
        """The result may have been sent before.

        An evaluation is for no trainer, so the store need not keep it for one.
        """
        router, result = self._context.router, self._results[session]
        body = result.reward_body(session) | {"delivered": self._context.player.evaluates}
        try:
            await router.call(lambda client: client.rewards([body]))
        except RouterError as error:
            if error.status not in (404, 409):
                raise
            await self._require_same_store()
            if result.grade:
                logger.warning("the router did not take a reward of task %d: %s", self._planned.task_number + 1, error)
