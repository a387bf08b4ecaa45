import functools
import gc
import os
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import pytest
from fastapi.dependencies import utils as fastapi_dependencies
from packaging.version import Version

from slime_router.models.parser import PARSER_RELEASE

pytest.register_assert_rewrite("tests.harness")

from slime_router.cli import launch  # noqa: E402
from slime_router.generate import served_model  # noqa: E402
from slime_router.rollouts.store import writer  # noqa: E402
from tests.harness import models, network  # noqa: E402
from tests.harness.rig import Rig  # noqa: E402

# Routers keep their default folders there, also those that run in processes of their own.
_state = tempfile.TemporaryDirectory(prefix="slime-router-state-")
os.environ["XDG_STATE_HOME"] = _state.name

# A port is free for a while before its server takes it, so processes that test in parallel each have their own.
_share = len(launch.PORTS) // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
launch.PORTS = launch.PORTS[_share * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) :][:_share]

# Full collections would walk all that torch and the SDKs have defined, again and again.
gc.set_threshold(20_000, 20, 20)

# Each of a thousand routers would write its whole reserve.
writer.WAL_BYTES = 2**20

# Reading a tokenizer takes longer than most tests do.
served_model.load_model = models.load

# Each router would have FastAPI make the same validators again, which is half of a short test.
_analyzed = functools.cache(fastapi_dependencies.analyze_param)
fastapi_dependencies.analyze_param = lambda **given: _analyzed(
    **{name: frozenset(value) if isinstance(value, set) else value for name, value in given.items()}
)

ON_SOCKETS = {"sockets", "slow", "browser", "sglang", "grpc", "vllm", "dynamo", "releases", "trainers", "install"}


def pytest_runtest_setup(item):
    if item.get_closest_marker("recent_transformers") and Version(version("transformers")) < Version(PARSER_RELEASE):
        pytest.skip(f"needs transformers {PARSER_RELEASE}")


@pytest.fixture(autouse=True)
def network_in_memory(request, monkeypatch):
    if not ON_SOCKETS & {mark.name for mark in request.node.iter_markers()}:
        models.smol()  # It may have to be fetched.
        network.put_in_memory(monkeypatch)


@pytest.fixture
def skip_time(monkeypatch):
    """A function that moves every clock forward by some seconds, the event loop's too."""
    skipped = []
    for name, unit in (("time", 1), ("monotonic", 1), ("time_ns", 10**9)):
        read = getattr(time, name)
        monkeypatch.setattr(time, name, lambda read=read, unit=unit: read() + sum(skipped) * unit)
    return skipped.append


@pytest.fixture(autouse=True)
def state_folder(monkeypatch):
    """The same command goes on with the same default store, so each test has a place of its own for those."""
    with tempfile.TemporaryDirectory(dir=_state.name) as folder:
        monkeypatch.setenv("XDG_STATE_HOME", folder)
        yield Path(folder).resolve() / "slime-router"


@pytest.fixture
async def rig():
    async with Rig() as rig:
        yield rig


@pytest.fixture
async def worker(rig):
    return await rig.worker()


@pytest.fixture
async def router(rig, worker):
    return await rig.router(worker)


@pytest.fixture
def small_heap():
    """The garbage collector sees only what the test makes."""
    gc.freeze()
    yield
    gc.unfreeze()
