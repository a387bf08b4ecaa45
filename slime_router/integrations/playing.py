"""Playing one of a trainer's episodes, with the runner's own code and the same agent and grader."""

import logging
import math
import re
import secrets
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.core.session_settings import SessionSetup
from slime_router.integrations.connection import RouterConnection
from slime_router.runner.episode import Episode, Result
from slime_router.runner.player import Player, Tried, until_settled
from slime_router.runner.roles import Roles
from slime_router.runner.tasks import Task

logger = logging.getLogger(__name__)

DOTTED_NAME = re.compile(r"\w+(\.\w+)+")
LOGGED = ("setup.err", "agent.err", "grader.err", "failure.txt")
LOGGED_BYTES = 2000


def roles_from(setting: Callable[[str], Any]) -> Roles:
    """From a plug-in's settings, which may be text from the environment. Raises for one that cannot be used."""
    names = ("agent", "grader", "setup", "teardown", "show", "grader_timeout", "policy_reward")
    given: Json = {name: setting(name) for name in names} | {"timeout": setting("agent_timeout") or math.inf}
    given = {name: value for name, value in given.items() if value not in (None, "")}
    agent = str(given.get("agent", "")).strip()
    if not agent:
        raise RouterError("name the agent: a shell command, or module:function")
    if DOTTED_NAME.fullmatch(agent) and not Path(agent).is_file():
        module, _, function = agent.rpartition(".")
        raise RouterError(f"write the agent as {module}:{function}, which must be an `async def {function}(episode)`")
    shown = given.get("show", ())
    given["show"] = shown.replace(",", " ").split() if isinstance(shown, str) else list(shown)
    try:
        return msgspec.convert(given, Roles, strict=False)
    except msgspec.ValidationError as error:
        raise RouterError(f"a setting is not valid: {error}") from None


class TrainersEpisode:
    def __init__(self, router: RouterConnection, roles: Roles, setup: SessionSetup) -> None:
        self.session = uuid.uuid4().hex
        self._router = router
        self._setup = setup
        self._player = Player(router.stage, roles, evaluates=setup.get("train") is False, needs_reward=False)
        self._opened: Json | None = None
        self._is_suspended = False

    async def open(self) -> Json:
        self._opened = await self._router.client.open_session(self.session, **self._setup)
        if self._is_suspended:
            await self.suspend(True)
        return self._opened

    async def suspend(self, suspended: bool) -> None:
        self._is_suspended = suspended
        await self._router.client.suspend(self.session, suspended=suspended)

    async def play(self, prompt: Any, task: Task, task_id: object) -> Result:
        async def try_once() -> Tried:
            opened, self._opened = self._opened or await self.open(), None
            folder = Path(f"{self.session}-{secrets.token_hex(3)}")
            episode = Episode(self.session, opened["base_url"], opened["key"], prompt, task, 1, folder, str(task_id))
            return await self._player.play(episode)

        tried = await until_settled(try_once)
        if tried.result.failure:
            told = [content[-LOGGED_BYTES:] for name, content in tried.files.items() if name in LOGGED]
            logger.warning("session %s will not train: %s", self.session, b"\n".join(told).decode(errors="replace"))
        return tried.result

    def ending(self, result: Result) -> Json:
        """For `POST /rewards`. It is empty if the reward is left to the trainer."""
        if result.takes_lowest and not result.timed_out:
            return {"failed": True}  # The router finds the group's lowest reward.
        return result.reward_fields(self._setup.get("metadata") or {}) if result.grade or result.failure else {}
