"""Shards as child processes on this machine.

A child's standard input is a socket. It reads its `ShardSpec` there, says whether it started, and stops when the
socket closes. So it never outlives its parent, however that ends.
"""

import logging
import os
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress

import msgspec

from slime_router.cluster.shard import Shard, ShardSpec, drain_seconds
from slime_router.core.children import Child
from slime_router.core.errors import RouterError
from slime_router.core.urls import url_of

logger = logging.getLogger(__name__)

RESTART_SECONDS = 1
ENDED = "its process ended"
LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
CHILD_PROGRAM = f"from {__name__} import run_child; run_child()"


class ChildShard(Child):
    """Keeps one shard running: a thread starts it again whenever it dies."""

    def __init__(self, spec: ShardSpec) -> None:
        self._spec = spec
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        # With our import path, so that it finds the same package and the same plug-ins.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        super().__init__([sys.executable, "-P", "-c", CHILD_PROGRAM], env=environment)

    def start(self) -> None:
        self._channel, childs_end = socket.socketpair()
        with childs_end:
            self._spawn(stdin=childs_end)
        with suppress(OSError):  # It has died already, which `_failure` will tell.
            self._channel.sendall(msgspec.json.encode(self._spec) + b"\n")

    def _failure(self) -> str:
        """Why the shard did not start, or "" once it listens."""
        with suppress(OSError), self._channel.makefile(encoding="utf-8") as report:
            return (report.readline() or ENDED).strip()
        return ENDED

    def wait(self) -> None:
        failure = self._failure()
        if failure:
            raise RouterError(f"shard {self._spec.index} did not start: {failure}")
        threading.Thread(target=self._keep_running, daemon=True).start()

    def _keep_running(self) -> None:
        while True:
            status = self.child.wait()
            self._stopping.wait(RESTART_SECONDS)
            with self._lock:
                if self._stopping.is_set():
                    return
                logger.error("shard %d ended with status %d, and is started again", self._spec.index, status)
                self._channel.close()
                self.start()
            self._failure()  # It logs one itself, and ends.

    def ask_to_stop(self) -> None:
        with self._lock:
            self._stopping.set()
            self._channel.close()


def start(spec: ShardSpec, cleanup: ExitStack) -> list[str]:
    """Returns the shards' URLs once all listen."""
    config = spec.config
    host = config.host
    if host in LOOPBACK_FOR:
        host = _own_address(LOOPBACK_FOR[host])
    urls = [url_of(host, config.port + index) for index in range(config.shards)]
    children: list[ChildShard] = []
    cleanup.callback(_stop, children, drain_seconds(config))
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


def _stop(children: list[ChildShard], seconds: float) -> None:
    for child in children:
        child.ask_to_stop()
    for index, child in enumerate(children):
        if not child.join(seconds):
            logger.warning("shard %d did not drain in time", index)


def run_child() -> None:
    # A signal to the whole process group must not cut the drain short: the parent stops us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    shard = Shard(msgspec.json.decode(sys.stdin.buffer.readline(), type=ShardSpec))
    with suppress(KeyboardInterrupt, ConnectionError):
        with open(0, "w", encoding="utf-8", closefd=False) as report:
            print(" ".join(shard.wait().split()), file=report)
        sys.stdin.buffer.read()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    shard.stop()
