"""Routers and workers as child processes on loopback, for the demo and the benchmarks."""

import socket
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import httpx

from slime_router.core.children import Child, python_command
from slime_router.core.errors import RouterError

PORTS = range(10_000, 30_000)  # Below those that the kernel hands to outgoing connections.
MOST_CLAIMS = 64

_claims: deque[socket.socket] = deque()


def _claim(port: int) -> None:
    """A child takes seconds to listen. Holding the UDP port of that number keeps every `free_port` away meanwhile."""
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        claim.bind(("127.0.0.1", port))
        _claims.append(claim.dup())  # The copy stays open after this block.
    if len(_claims) > MOST_CLAIMS:
        _claims.popleft().close()


def free_port(run: int = 1) -> int:
    """The first of `run` consecutive free ports, which no process has just been given."""
    for _ in range(1000):
        first = PORTS[time.perf_counter_ns() // 100 % (len(PORTS) - run)]
        try:
            for port in range(first, first + run):
                _claim(port)
                socket.create_server(("127.0.0.1", port)).close()
            return first
        except OSError:
            continue
    raise RouterError("found no free port on 127.0.0.1")


class Process(Child):
    """Runs `command --port N`, and ends it by its process id."""

    def __init__(self, command: Sequence[str], port: int | None = None, probe: str = "/health", **options: Any) -> None:
        self.port, self._probe = port or free_port(), probe
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        options |= {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        super().__init__([*command, "--port", str(self.port)], **options)

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def wait(self, seconds: float = 900) -> Self:
        deadline = time.monotonic() + seconds
        with httpx.Client(trust_env=False, timeout=30) as http:
            while self.child.poll() is None and time.monotonic() < deadline:
                try:
                    if http.get(self.url + self._probe).is_success:
                        return self
                except httpx.TransportError:
                    pass
                time.sleep(0.05)
        last = (self.log().strip().splitlines() or ["it printed nothing"])[-1]
        raise RouterError(f"`{' '.join(self.command[1:])}` did not start: {last.removeprefix('error: ')}")

    def stop(self) -> None:
        self.child.terminate()
        self.join(20)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        self._log.close()


def slime_router(*arguments: object, port: int | None = None, **options: Any) -> Process:
    return Process(python_command("slime_router", *arguments), port, **options)
