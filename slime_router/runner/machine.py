"""What this machine has left for more episodes."""

import resource
from typing import Protocol

import psutil

FILES_AN_EPISODE = 4
MOST_AT_ONCE = 16_384


class MachineReader(Protocol):
    @property
    def most(self) -> int: ...
    def read(self, running: int) -> tuple[float, float, float]: ...


class Machine:
    def __init__(self) -> None:
        psutil.cpu_percent()  # Each reading is since the one before.
        self._free_when_idle = _free_memory()
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.most = MOST_AT_ONCE if files == resource.RLIM_INFINITY else min(files // FILES_AN_EPISODE, MOST_AT_ONCE)

    def read(self, running: int) -> tuple[float, float, float]:
        """Shares of the whole: the CPU in use, the memory that is free, and the memory that each episode takes."""
        free = _free_memory()
        if not running:
            self._free_when_idle = free
        return psutil.cpu_percent() / 100, free, (self._free_when_idle - free) / max(running, 1)


def _free_memory() -> float:
    memory = psutil.virtual_memory()
    return float(memory.available / memory.total)
