"""Real engines on CPU, as child processes, and a relay whose death looks like a worker's."""

import asyncio
import os
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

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
# What trainers pass, as far as it runs on a CPU. slime's are miles' too.
SLIME_FLAGS = (
    "--trust-remote-code --random-seed 1235 --skip-server-warmup --enable-draft-weights-cpu-backup --enable-metrics"
)
VERL_SGLANG_FLAGS = "--skip-tokenizer-init --skip-server-warmup --log-level error --disable-cuda-graph"
VERL_VLLM_FLAGS = (
    "--logprobs-mode processed_logprobs --disable-log-stats --enable-prefix-caching --enable-chunked-prefill --seed 0 "
    '--override-generation-config {"temperature":1,"top_k":-1,"top_p":1,"repetition_penalty":1.0,"max_new_tokens":512}'
)
TRL_FLAGS = "--logprobs-mode processed_logprobs"


class Launch(NamedTuple):
    engine: str
    flags: str = ""
    environment: tuple = ()


RELEASES = {
    "sglang-0.5.12-verl": Launch("sglang", VERL_SGLANG_FLAGS, (("SGLANG_CPU_VERSION", "0.5.12"),)),
    "sglang-0.5.16-miles": Launch("sglang", SLIME_FLAGS, (("SGLANG_CPU_VERSION", "0.5.16"),)),
    "sglang-1.0.1-slime": Launch("sglang", f"{SLIME_FLAGS} --admin-api-key secret", (("SGLANG_CPU_VERSION", "1.0.1"),)),
    "vllm-0.23-trl": Launch("vllm", TRL_FLAGS, (("VLLM_CPU_VERSION", "0.23.0"),)),
    "vllm-0.24-verl": Launch("vllm", VERL_VLLM_FLAGS, (("VLLM_CPU_VERSION", "0.24.0"), ("VLLM_SERVER_DEV_MODE", "0"))),
    "vllm-0.36-trl": Launch("vllm", TRL_FLAGS, (("VLLM_CPU_VERSION", "0.36.0"),)),
}


@contextmanager
def started(name, *flags, **environment):
    """Some take the next port as well."""
    with launch.Process([*COMMANDS[name], *flags], launch.free_port(2), env=os.environ | environment) as process:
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
