"""A process of its own that ends what the runner's commands leave behind, even after the runner has been killed.

Each command has a process group, and a mark in its environment, which a process that leaves the group still has. The
runner writes `+MARK GROUP` when one starts, and `-MARK` when its episode has ended. When the pipe closes, all
commands are ended, and the episodes' folder is removed.

It runs as a script, so that it starts without importing the router.
"""

import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

MARK = "EPISODE_MARK"
SWEEP_SECONDS = 1  # A sweep reads every process's environment.
GRACE_SECONDS = 3
ROUNDS = 5  # A process can start another while it is being ended.


def signal_group(group: int, number: int) -> bool:
    """Returns whether it had a process."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def sweep(is_over: Callable[[str], bool]) -> None:
    for _ in range(ROUNDS):
        found = [one for one in psutil.process_iter(["environ"]) if is_over((one.info["environ"] or {}).get(MARK, ""))]
        if not found:
            return
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in found:
                with suppress(psutil.Error):
                    process.send_signal(number)
            deadline = time.monotonic() + GRACE_SECONDS
            while (found := list(filter(_is_alive, found))) and time.monotonic() < deadline:
                time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def main(run: str, folder: str) -> None:
    groups: dict[str, int] = {}
    ended: set[str] = set()
    unread, swept_at = b"", 0.0
    while True:
        if select.select([0], [], [], SWEEP_SECONDS)[0]:
            if not (data := os.read(0, 2**16)):
                break
            *lines, unread = (unread + data).split(b"\n")
            for line in map(os.fsdecode, lines):
                if line[0] == "+":
                    mark, group = line[1:].split()
                    groups[mark] = int(group)
                else:
                    groups.pop(line[1:], None)
                    ended.add(line[1:])
        if ended and time.monotonic() - swept_at >= SWEEP_SECONDS:
            sweep(ended.__contains__)
            ended.clear()
            swept_at = time.monotonic()
    for running in groups.values():
        signal_group(running, signal.SIGTERM)
    sweep(lambda mark: mark.startswith(run))
    for running in groups.values():
        signal_group(running, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
