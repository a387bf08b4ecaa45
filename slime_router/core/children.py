"""Starting and ending the child processes that run our own code: shards, and the demo's and benchmarks' servers."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


class Child:
    """A command that can be started again. `options` are those of `subprocess.Popen`."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.command = list(command)
        self._options = options
        self.start()

    def start(self) -> None:
        self._spawn()

    def _spawn(self, **options: Any) -> None:
        self.child = subprocess.Popen(self.command, **self._options, **options)

    def kill(self) -> None:
        self.child.kill()
        self.child.wait()

    def join(self, seconds: float) -> bool:
        """Wait for a child that was asked to stop, and then kill it. Returns whether it ended by itself."""
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(seconds)
            return True
        self.kill()
        return False


def python_command(module: str, *arguments: object) -> list[str]:
    """The command that runs a module. It imports from the current folder only if this process does.

    Otherwise a clone in that folder would hide the installed package.
    """
    flags = [] if os.getcwd() in map(os.path.abspath, sys.path) else ["-P"]
    return [sys.executable, *flags, "-m", module, *map(str, arguments)]
