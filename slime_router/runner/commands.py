"""An agent and a grader that are commands. A task reaches them only as data: in files and in the environment."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any

from slime_router.runner.episode import Attempted, Crashed, Endpoint, Episode
from slime_router.runner.shell import Files, Shell, anchored

MAX_VARIABLE_BYTES = 128 * 1024 - 64  # Linux starts no program with a longer one.
TAIL_BYTES = 2**16


class Commands:
    def __init__(self, shell: Shell, agent: str, grader: str, admin_key: str | None) -> None:
        here = Path.cwd()
        self._shell = shell
        self._agent, self._grader = anchored(agent, here), anchored(grader, here)
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("SLIME_ROUTER_") and name != "TASK_PROMPT" and value.strip() != admin_key
        } | {"RUN_DIR": str(here)}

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

    async def agent(self, episode: Episode) -> None:
        prompt = episode.prompt if isinstance(episode.prompt, str) else json.dumps(episode.prompt, ensure_ascii=False)
        environment = self._pointed_at(Endpoint(episode.url, episode.api_key))
        files = Files(episode.folder / "prompt.txt", episode.folder / "agent.out", episode.folder / "agent.err")
        self._shell.remove_at_the_end(episode.folder.parent)
        await asyncio.to_thread(_write, episode, {files.given: prompt, files.output: ""})
        if "\0" not in prompt and len(prompt.encode()) <= MAX_VARIABLE_BYTES:
            environment["TASK_PROMPT"] = prompt
        elif "TASK_PROMPT" in self._agent:
            raise Crashed("TASK_PROMPT cannot hold more than 128 KB, or a NUL: read the prompt from standard input")
        await self._run(self._agent, episode, environment, files)

    async def grader(self, attempted: Attempted) -> Any:
        """The task is written only now, since it holds the answer."""
        episode = attempted.episode
        task_file = episode.folder / "task.json"
        files = Files(Path(os.devnull), episode.folder / "grader.out", episode.folder / "grader.err")
        await asyncio.to_thread(_write, episode, {task_file: json.dumps(episode.task)})
        environment = self._pointed_at(attempted.judge) | {
            "TASK_FILE": str(task_file),
            "AGENT_OUTPUT": str(episode.folder / "agent.out"),
            "AGENT_STATUS": attempted.status,
        }
        await self._run(self._grader, episode, environment, files)
        line = await asyncio.to_thread(_last_line, files.output)
        try:
            return json.loads(line.lower() if line in ("True", "False") else line)
        except ValueError:
            return line  # It may still be a number, such as `.5`.

    async def _run(self, command: str, episode: Episode, environment: dict[str, str], files: Files) -> None:
        status = await self._shell.run(command, episode.folder / "work", environment, files)
        if status:
            last = await asyncio.to_thread(_last_line, files.errors)
            raise Crashed(f"it exited with {status}: {last or 'it printed no error':.300}", str(status))


def _write(episode: Episode, texts: dict[Path, str]) -> None:
    (episode.folder / "work").mkdir(parents=True, exist_ok=True)  # An agent may have removed it.
    for path, text in texts.items():
        path.unlink(missing_ok=True)
        path.write_bytes(text.encode())


def _last_line(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2].strip()
