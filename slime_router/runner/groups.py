"""Seeing one group through, from its opening to its last reward, whatever is restarted meanwhile."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slime_router.client.types import Json
from slime_router.errors import RouterError
from slime_router.generation import Sampling
from slime_router.runner.episode import Endpoint, Episode, Grade, Result
from slime_router.runner.journal import Journal, Opening, Planned
from slime_router.runner.link import Link
from slime_router.runner.player import Player
from slime_router.runner.tally import Tally
from slime_router.runner.turnstile import Turnstile

logger = logging.getLogger(__name__)

TRIES = 3  # Of an episode that the infrastructure lets down.
RETRY_SECONDS = 1
MAX_WARNINGS = 10

InJournal = Callable[[Callable[[Journal], Any]], Awaitable[Any]]


class StoreChanged(Exception):
    """The router has come back with another store, and knows nothing of the group."""


@dataclass
class Stage:
    """What all groups of a run share."""

    name: str
    link: Link
    player: Player
    turnstile: Turnstile
    tally: Tally
    in_journal: InJournal
    settings: Json
    prompt_field: str
    scratch: Path

    def broken(self) -> RouterError:
        where = f"Their output is in {self.player.failures}"
        return RouterError(f"nearly all episodes fail, most often because {self.tally.commonest_cause}\n{where}")


class GroupPlay:
    def __init__(self, stage: Stage, planned: Planned, order: int) -> None:
        self._stage = stage
        self._planned = planned
        self._order = order
        self._name = f"{stage.name}-{planned.pass_number + 1}-{planned.task_number + 1}"
        labels = {"run": stage.name, "pass": planned.pass_number + 1, "task": planned.task_number + 1}
        if isinstance(planned.task.get("id"), str | int):
            labels["task_id"] = planned.task["id"]
        self._settings: Json = stage.settings | {"metadata": labels | (stage.settings.get("metadata") or {})}
        self._opening = planned.opening
        self._results = dict(planned.results)

    async def play(self) -> None:
        stage, is_first = self._stage, True
        while True:
            endpoints = await self._open()
            if is_first:
                stage.turnstile.group_is_open()
            is_first = False
            try:
                await self._play_members(endpoints)
                break
            except* StoreChanged:
                self._opening = None
        await stage.in_journal(lambda journal: journal.finish(self._planned, list(self._results.values())))
        stage.tally.done += 1
        stage.turnstile.wake()

    async def _open(self) -> dict[str, Endpoint | None]:
        """A session from before a restart has no endpoint, since its agent must lose the key that it had."""
        stage = self._stage
        if self._opening and stage.turnstile.pulse.is_at(self._opening.store):
            return dict.fromkeys(self._opening.sessions)
        size = stage.tally.group_size
        store = stage.turnstile.pulse.where
        opened = await stage.link.call(lambda client: client.open_group(self._name, size, **self._settings))
        endpoints = {one["session_id"]: Endpoint(one["base_url"], one["key"]) for one in opened["sessions"]}
        opening = self._opening = Opening(store, list(endpoints))
        self._results = {}
        await stage.in_journal(lambda journal: journal.note_opening(self._planned.id, opening))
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
        async with self._stage.turnstile.completing(self._planned.id):
            for session in held_back:
                await self._send(session)

    async def _play_member(self, number: int, session: str, endpoint: Endpoint | None) -> Result:
        stage, task = self._stage, self._planned.task
        for tries in range(1, TRIES + 1):
            async with stage.turnstile.episode():
                endpoint = endpoint or await self._reopen(number, session)
                if endpoint is None:
                    return Result(failure="its session was ended or deleted at the router")
                folder = stage.scratch / f"{self._name}-{number + 1}-{secrets.token_hex(3)}"
                episode = Episode(
                    session, *endpoint, task[stage.prompt_field], task, self._planned.pass_number + 1, folder
                )
                tried = await stage.player.play(episode)
            stage.tally.crashes += tried.has_crashed
            if tried.result.failure:
                await self._require_same_store()
            if not tried.may_try_again or tries == TRIES:
                break
            endpoint = None
            await asyncio.sleep(tries * RETRY_SECONDS)
        return tried.result

    async def _reopen(self, number: int, session: str) -> Endpoint | None:
        """The new rollout takes the earlier one's place in the group. None if that has ended."""
        link, settings = self._stage.link, self._settings
        standing = await link.standing(session)
        if standing is None or standing["outcome"]:
            await self._require_same_store()
            return None
        sampling = Sampling(dict(settings.get("sampling_params") or {})).for_sibling(number).values
        own: Json = settings | {"group_id": self._name, "sampling_params": sampling}
        opened = await link.call(lambda client: client.open_session(session, **own))
        return Endpoint(opened["base_url"], opened["key"])

    async def _require_same_store(self) -> None:
        assert self._opening is not None
        if not (await self._stage.turnstile.pulse_now()).is_at(self._opening.store):
            raise StoreChanged

    async def _note(self, session: str, result: Result) -> None:
        stage = self._stage
        self._results[session] = result
        await stage.in_journal(lambda journal: journal.note_result(self._planned.id, session, result))
        is_broken = stage.tally.note(self._order, result)
        if result.failure and stage.tally.is_new(result.failure) and stage.tally.failed <= MAX_WARNINGS:
            logger.warning("an episode of task %d failed, because %s", self._planned.task_number + 1, result.failure)
        if is_broken:
            raise stage.broken()

    async def _send(self, session: str) -> None:
        """It may have been sent before. An evaluation is for no trainer, so the store need not keep it for one."""
        link, result = self._stage.link, self._results[session]
        body = result.reward_body(session) | {"delivered": self._stage.player.evaluates}
        try:
            await link.call(lambda client: client.rewards([body]))
        except RouterError as error:
            if error.status not in (404, 409):
                raise
            await self._require_same_store()
            if result.grade:
                logger.warning("the router did not take a reward of task %d: %s", self._planned.task_number + 1, error)
