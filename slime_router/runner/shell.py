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
from typing import NamedTuple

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

    def anchor(word: re.Match[str]) -> str:
        path = _own_file(word, here)
        return shlex.quote(str(path)) if path else word[0]

    if not command.strip():
        raise RouterError("a command cannot be empty")
    return WORD.sub(anchor, command)


def own_files(command: str, here: Path) -> list[Path]:
    """The scripts and settings that a command names."""
    found = (_own_file(word, here) for word in WORD.finditer(command.replace("$RUN_DIR/", "./")))
    absolute = (Path(word) for match in WORD.finditer(command) for word in shlex.split(match[0]) if word[:1] == "/")
    return [*filter(None, found), *(path for path in absolute if path.suffix in OWN_SUFFIXES and os.path.isfile(path))]


def _own_file(found: re.Match[str], here: Path) -> Path | None:
    [word] = shlex.split(found[0])
    path, before = here / word, found.string[: found.start()].rstrip()
    if before.endswith(">") or os.path.isabs(word) or not os.path.isfile(path):
        return None
    is_program = "/" in word and os.access(path, os.X_OK)
    return path if is_program or path.suffix in OWN_SUFFIXES else None


class Files(NamedTuple):
    """A command's standard input, output and error."""

    given: Path
    output: Path
    errors: Path


class Shell:
    """What a command leaves running lives on until `end` is called for its folder."""

    def __init__(self) -> None:
        self._run = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._starting: asyncio.Task[asyncio.subprocess.Process] | None = None
        self._started: dict[Path, dict[str, asyncio.subprocess.Process | None]] = {}  # By folder, and by mark.

    async def close(self) -> None:
        if self._starting:
            process = await self._starting
            assert process.stdin is not None
            process.stdin.close()
            await process.wait()

    async def _start_reaper(self, scratch: Path) -> None:
        if self._starting is None:
            command = sys.executable, "-P", reaper.__file__, self._run, str(scratch)
            starting = asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE, start_new_session=True)
            self._starting = asyncio.ensure_future(starting)
        await asyncio.shield(self._starting)

    def _tell(self, line: str) -> None:
        pipe = self._starting.result().stdin if self._starting else None
        assert pipe is not None
        pipe.write(f"{line}\n".encode())

    async def end(self, folder: Path) -> None:
        started = self._started.pop(folder, {})
        await asyncio.gather(*(_end(process) for process in started.values() if process))
        for mark in started:
            self._tell(f"-{mark}")

    async def run(self, command: str, folder: Path, environment: dict[str, str], files: Files) -> int:
        """It runs in `folder/work`. Returns its exit status, as a shell gives it. Cancelling this ends the command."""
        await self._start_reaper(folder.parent)
        mark, work = f"{self._run}-{next(self._numbers)}", folder / "work"
        with ExitStack() as opened:
            process = await asyncio.create_subprocess_shell(
                command,
                stdin=opened.enter_context(files.given.open("rb")),
                stdout=opened.enter_context(files.output.open("wb")),
                stderr=opened.enter_context(files.errors.open("wb")),
                cwd=work,
                env=environment | {reaper.MARK: mark, "PWD": str(work)},
                start_new_session=True,
            )
        self._tell(f"+{mark} {process.pid}")
        started = self._started.setdefault(folder, {})
        started[mark] = None
        try:
            while process.returncode is None:
                with suppress(TimeoutError):
                    async with asyncio.timeout(WATCH_SECONDS):
                        await process.wait()
                if sum(file.stat().st_size for file in files[1:] if file.exists()) > MAX_OUTPUT_BYTES:
                    raise Crashed(f"it printed more than {MAX_OUTPUT_BYTES >> 20} MB")
        except BaseException:
            await _end(process)
            raise
        if reaper.signal_group(process.pid, 0):  # The id of an empty group may be given to another.
            started[mark] = process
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
