"""The roles that are commands. A task reaches them only as data: in files and in the environment."""

import asyncio
import json
import logging
import os
import re
import shlex
from pathlib import Path
from typing import Any

from slime_router.core.fields import value_at
from slime_router.runner.episode import Attempted, AttemptedGroup, Crashed, Endpoint, Episode, Retry
from slime_router.runner.roles import Roles
from slime_router.runner.shell import Files, Shell
from slime_router.runner.tasks import Task

logger = logging.getLogger(__name__)

MAX_VARIABLE_BYTES = 128 * 1024 - 256  # Linux starts no program with a longer one.
TAIL_BYTES = 2**18
# `EX_TEMPFAIL`, and what `docker run` gives when it cannot start a container.
RETRY_STATUSES = (75, 125)
OWN_VARIABLES = ("TASK_ID", "TASK_PROMPT", "TASK_FILE")
# Those that would lead an agent to the file of tasks, or that an episode sets anew.
WITHHELD = ("RUN_DIR", "OLDPWD", "TRANSCRIPT_FILE", *OWN_VARIABLES)


def variable_for(field: str) -> str:
    return "TASK_" + re.sub(r"[^A-Z0-9]", "_", field.upper())


class Commands:
    def __init__(self, shell: Shell, roles: Roles, admin_key: str | None) -> None:
        self._shell = shell
        self._roles = roles
        self._has_warned = False
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("SLIME_ROUTER_") and name not in WITHHELD and value.strip() != admin_key
        }

    async def agent(self, command: str, episode: Episode) -> None:
        prompt, environment = _as_text(episode.prompt), self._for(episode, Endpoint(episode.url, episode.api_key))
        await asyncio.to_thread(_write, episode.folder, {"prompt.txt": prompt, "agent.out": "", "task.json": None})
        if _fits_a_variable(prompt):
            environment["TASK_PROMPT"] = prompt
        elif "TASK_PROMPT" in command:
            raise Crashed("TASK_PROMPT cannot hold more than 128 KB, or a NUL: read the prompt from standard input")
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                "task %s's prompt does not fit TASK_PROMPT, so it is only on standard input", episode.task_id
            )
        # The command line can use this variable, though it is not exported.
        command = f"RUN_DIR={shlex.quote(self._roles.here)}\n{command}"
        await self._run("agent", command, episode.folder, environment, episode.folder / "prompt.txt")

    async def around(self, role: str, command: str, episode: Episode) -> None:
        """The setup or the teardown."""
        await self._run_with_task(role, command, episode.folder, episode.task, self._for(episode, None))

    async def grader(self, command: str, attempted: Attempted) -> Any:
        episode = attempted.episode
        if not (episode.folder / "agent.out").exists():  # The agent is a function.
            await asyncio.to_thread(_write, episode.folder, {"agent.out": _as_text(attempted.output or "")})
        environment = self._for(episode, attempted.judge) | {
            "AGENT_OUTPUT": str(episode.folder / "agent.out"),
            "AGENT_STATUS": attempted.status,
        }
        transcript = {"messages": attempted.messages, "tools": attempted.tools}
        return await self._graded(command, episode.folder, episode.task, environment, transcript)

    async def group_grader(self, command: str, group: AttemptedGroup) -> Any:
        return await self._graded(command, group.folder, group.task, self._pointed_at(group.judge), group.episodes)

    async def _graded(
        self, command: str, folder: Path, task: Task, environment: dict[str, str], transcript: Any
    ) -> Any:
        await asyncio.to_thread(lambda: _write(folder, {"transcript.json": _as_text(transcript)}))
        environment["TRANSCRIPT_FILE"] = str(folder / "transcript.json")
        await self._run_with_task("grader", command, folder, task, environment)
        line = await asyncio.to_thread(_last_line, folder / "grader.out")
        try:
            return json.loads(line.lower() if line in ("True", "False") else line)
        except ValueError:
            return line  # It may still be a number, such as `.5`.

    def _pointed_at(self, endpoint: Endpoint | None) -> dict[str, str]:
        if endpoint is None:
            return dict(self._environment)
        others = {name: value for name, value in self._environment.items() if name != "ANTHROPIC_AUTH_TOKEN"}
        return others | {
            "OPENAI_BASE_URL": endpoint.base_url,
            "OPENAI_API_BASE": endpoint.base_url,  # LiteLLM's and LangChain's name for it.
            "OPENAI_API_KEY": endpoint.api_key,
            "ANTHROPIC_BASE_URL": endpoint.url,
            "ANTHROPIC_API_KEY": endpoint.api_key,
        }

    def _for(self, episode: Episode, endpoint: Endpoint | None) -> dict[str, str]:
        """What every command of an episode gets."""
        shown = {"TASK_ID": episode.task_id}
        for field in self._roles.show:
            value = value_at(episode.task, field)
            if value is None:
                raise Crashed(f"the task has no {field!r} to show")
            shown[variable_for(field)] = _as_text(value)
        for name, text in shown.items():
            if not _fits_a_variable(text):
                raise Crashed(f"{name} cannot hold more than 128 KB, or a NUL: have the setup write it to a file")
        return self._pointed_at(endpoint) | shown | {"EPISODE_ID": episode.folder.name}

    async def _run_with_task(
        self, role: str, command: str, folder: Path, task: Task, environment: dict[str, str]
    ) -> None:
        """The task holds the answer, so its file is not there while the agent runs."""
        await asyncio.to_thread(lambda: _write(folder, {"task.json": _as_text(task)}))
        own = {"TASK_FILE": str(folder / "task.json"), "RUN_DIR": self._roles.here}
        await self._run(role, command, folder, environment | own, Path(os.devnull))

    async def _run(self, role: str, command: str, folder: Path, environment: dict[str, str], given: Path) -> None:
        files = Files(given, folder / f"{role}.out", folder / f"{role}.err")
        status = await self._shell.run(command, folder, environment, files)
        if not status:
            return
        last = await asyncio.to_thread(_last_line, files.errors)
        message = f"it exited with {status}: {last or 'it printed no error':.300}"
        raise Retry(message) if status in RETRY_STATUSES else Crashed(message, str(status))


def _as_text(value: Any) -> str:
    """Anything but text is JSON. A trainer's task may hold arrays and other objects."""
    if isinstance(value, str):
        return value
    return json.dumps(
        value, ensure_ascii=False, default=lambda one: one.tolist() if hasattr(one, "tolist") else str(one)
    )


def _fits_a_variable(text: str) -> bool:
    return "\0" not in text and len(text.encode()) <= MAX_VARIABLE_BYTES


def _write(folder: Path, texts: dict[str, str | None]) -> None:
    """None removes a file."""
    (folder / "work").mkdir(parents=True, exist_ok=True)  # An agent may have removed it.
    for name, text in texts.items():
        (folder / name).unlink(missing_ok=True)
        if text is not None:
            (folder / name).write_bytes(text.encode())


def tail_of(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        return file.read(TAIL_BYTES)


def _last_line(path: Path) -> str:
    return tail_of(path).decode(errors="replace").strip().rpartition("\n")[2].strip()
