"""Running a user's command so that nothing of it is left afterwards."""

import asyncio
import itertools
import os
import re
import secrets
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

from slime_router.core.errors import RouterError
from slime_router.runner import reaper
from slime_router.runner.episode import Crashed

MAX_OUTPUT_BYTES = 256 * 2**20
WATCH_SECONDS = 0.5
WORD = re.compile(r"""(?:[^\s'"|&;<>()\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""", re.DOTALL)
OWN_SUFFIXES = {".py", ".sh", ".js", ".mjs", ".ts", ".rb", ".pl", ".jar", ".yaml", ".yml", ".toml"}


def anchored(command: str, here: Path) -> str:
    """A command runs in an empty folder, so the programs and settings that it names in `here` get their full paths.

    Other files do not: `cat answer.txt` must read the agent's, even if the user has one too.
    """

    def anchor(found: re.Match[str]) -> str:
        [word] = shlex.split(found[0])
        path, before = here / word, command[: found.start()].rstrip()
        if before.endswith(">") or os.path.isabs(word) or not os.path.isfile(path):
            return found[0]
        is_program = "/" in word and os.access(path, os.X_OK)
        return shlex.quote(str(path)) if is_program or path.suffix in OWN_SUFFIXES else found[0]

    if not command.strip():
        raise RouterError("a command cannot be empty")
    return WORD.sub(anchor, command)


class Files(NamedTuple):
    """A command's standard input, output and error."""

    given: Path
    output: Path
    errors: Path


class Shell:
    async def __aenter__(self) -> Self:
        self._run = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._folders: set[Path] = set()
        self._reaper = await asyncio.create_subprocess_exec(
            sys.executable, "-P", reaper.__file__, self._run, stdin=subprocess.PIPE, start_new_session=True
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()
        await self._reaper.wait()

    def _tell(self, line: str) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.write(os.fsencode(line) + b"\n")

    def remove_at_the_end(self, folder: Path) -> None:
        if folder not in self._folders:
            self._folders.add(folder)
            self._tell(str(folder))

    async def run(self, command: str, folder: Path, environment: dict[str, str], files: Files) -> int:
        """Returns its exit status, as a shell gives it. When this is cancelled, the command is ended."""
        mark = f"{self._run}-{next(self._numbers)}"
        with ExitStack() as opened:
            process = await asyncio.create_subprocess_shell(
                command,
                stdin=opened.enter_context(files.given.open("rb")),
                stdout=opened.enter_context(files.output.open("wb")),
                stderr=opened.enter_context(files.errors.open("wb")),
                cwd=folder,
                env=environment | {reaper.MARK: mark, "PWD": str(folder)},
                start_new_session=True,
            )
        self._tell(f"+{mark} {process.pid}")
        try:
            while process.returncode is None:
                with suppress(TimeoutError):
                    async with asyncio.timeout(WATCH_SECONDS):
                        await process.wait()
                if sum(file.stat().st_size for file in files[1:] if file.exists()) > MAX_OUTPUT_BYTES:
                    raise Crashed(f"it printed more than {MAX_OUTPUT_BYTES >> 20} MB")
        finally:
            await _end(process)
            self._tell(f"-{mark}")
        return process.returncode if process.returncode >= 0 else 128 - process.returncode


async def _end(process: asyncio.subprocess.Process) -> None:
    """The command gets a moment to clean up: `docker run` stops its container on SIGTERM, and cannot on SIGKILL."""
    with suppress(TimeoutError):
        async with asyncio.timeout(reaper.GRACE_SECONDS):
            number = signal.SIGTERM.value
            while reaper.signal_group(process.pid, number):
                number = 0
                await asyncio.sleep(0.02)
    reaper.signal_group(process.pid, signal.SIGKILL)
    await process.wait()
