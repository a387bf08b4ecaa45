"""Shards as child processes on this machine.

A child reads its `ShardSpec` from its standard input, says on a pipe whether it started, and stops when its standard
input closes. So it never outlives its parent, however that ends.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import msgspec

from slime_router.errors import RouterError
from slime_router.shards.shard import Shard, ShardSpec, drain_seconds
from slime_router.web.urls import url_of

logger = logging.getLogger(__name__)

RESTART_SECONDS = 1
LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
CHILD_PROGRAM = f"from {__name__} import run_child; run_child()"


class ChildShard:
    """Keeps one shard running: a thread starts it again whenever it dies."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._spawn()

    def _spawn(self) -> None:
        report, childs_end = os.pipe()
        # With our import path, so that it finds the same package and the same plug-ins.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-c", CHILD_PROGRAM, str(childs_end)]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, pass_fds=[childs_end], env=environment
        )
        os.close(childs_end)
        self._report = report
        assert self._child.stdin is not None
        with suppress(BrokenPipeError):  # It has died already, which `_failure` will tell.
            self._child.stdin.write(msgspec.json.encode(self._spec) + b"\n")

    def _failure(self) -> str:
        """Why it did not start, or "" once it listens."""
        with open(self._report, encoding="utf-8") as report:
            return (report.readline() or "its process ended").strip()

    def wait(self) -> None:
        failure = self._failure()
        if failure:
            raise RouterError(f"shard {self._spec.index} did not start: {failure}")
        threading.Thread(target=self._keep_running, daemon=True).start()

    def _keep_running(self) -> None:
        while True:
            status = self._child.wait()
            self._stopping.wait(RESTART_SECONDS)
            with self._lock:
                if self._stopping.is_set():
                    return
                logger.error("shard %d ended with status %d, and is started again", self._spec.index, status)
                self._close_input()
                self._spawn()
            self._failure()  # It logs one itself, and ends.

    def _close_input(self) -> None:
        assert self._child.stdin is not None
        self._child.stdin.close()

    def ask_to_stop(self) -> None:
        with self._lock:
            self._stopping.set()
            self._close_input()

    def join(self) -> None:
        try:
            self._child.wait(drain_seconds(self._spec.config))
        except subprocess.TimeoutExpired:
            logger.warning("shard %d did not drain in time", self._spec.index)
            self._child.kill()
            self._child.wait()


def start(spec: ShardSpec, cleanup: ExitStack) -> list[str]:
    """Returns the shards' URLs once all listen."""
    config = spec.config
    host = config.host
    if host in LOOPBACK_FOR:
        host = _own_address(LOOPBACK_FOR[host])
    urls = [url_of(host, config.port + index) for index in range(config.shards)]
    children: list[ChildShard] = []
    cleanup.callback(_stop, children)
    for index in range(config.shards):
        children.append(ChildShard(msgspec.structs.replace(spec, index=index, urls=urls)))
    for child in children:
        child.wait()
    return urls


def _own_address(loopback: str) -> str:
    """Clients are told the shards' URLs, so those must be good on other machines too, if this one has a name."""
    family = socket.AF_INET6 if ":" in loopback else socket.AF_INET
    try:
        return str(socket.getaddrinfo(socket.gethostname(), None, family)[0][4][0])
    except socket.gaierror:
        return loopback


def _stop(children: list[ChildShard]) -> None:
    for child in children:
        child.ask_to_stop()
    for child in children:
        child.join()


def run_child() -> None:
    # A signal to the whole process group must not cut the drain short: the parent stops us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    shard = Shard(msgspec.json.decode(sys.stdin.buffer.readline(), type=ShardSpec))
    with suppress(KeyboardInterrupt, BrokenPipeError):
        with open(int(sys.argv[1]), "w", encoding="utf-8") as report:
            print(" ".join(shard.wait().split()), file=report)
        sys.stdin.buffer.read()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    shard.stop()
