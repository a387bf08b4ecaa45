"""Real engines on CPU, as child processes, and a relay whose death looks like a worker's."""

import asyncio
import time
from contextlib import contextmanager, suppress

from slime_router import engines
from slime_router.cli import launch
from slime_router.core.config import Config
from slime_router.core.errors import Unreachable
from slime_router.core.pacing import Pacer
from slime_router.engines.base import Network
from tests.harness import ROOT

SGLANG, VLLM, DYNAMO = (str(ROOT / "scripts" / name) for name in ("sglang-cpu", "vllm-cpu", "dynamo-cpu"))
COMMANDS = {
    "sglang": [SGLANG, "serve"],
    "sglang_grpc": [SGLANG, "serve", "--smg-grpc-mode", "--skip-server-warmup"],
    "vllm": [VLLM, "serve"],
    "dynamo": [DYNAMO, "sglang"],
    "dynamo_mocker": [DYNAMO, "mocker"],
}


@contextmanager
def started(name, *flags):
    """Some take the next port as well."""
    with launch.Process([*COMMANDS[name], *flags], launch.free_port(2)) as process:
        if name == "sglang_grpc":
            process.url = process.url.replace("http:", "grpc:")
        yield process


def ready(process):
    if process.url.startswith("http:"):
        process.wait()
    asyncio.run(_recognised(process))
    return process


async def _recognised(process):
    network, deadline = Network(Config(), Pacer()), time.monotonic() + 900
    try:
        while process.child.poll() is None and time.monotonic() < deadline:
            with suppress(Unreachable):
                return await (await engines.detect(process.url, network)).close()
            await asyncio.sleep(0.5)
        raise AssertionError(f"it did not start: {process.log()[-3000:]}")
    finally:
        await network.close()


class Relay:
    """Another address for a worker."""

    def __init__(self, url):
        self._scheme, _, address = url.partition("://")
        self._port, self._transports = int(address.rpartition(":")[2]), []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", port := launch.free_port())
        self.url = f"{self._scheme}://127.0.0.1:{port}"
        return self

    async def _connect(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._transports += [writer.transport, far_writer.transport]
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

    def die(self):
        self._server.close()
        for transport in self._transports:
            transport.abort()

    async def __aexit__(self, *error):
        self.die()
        await asyncio.sleep(0.01)


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
    writer.close()
