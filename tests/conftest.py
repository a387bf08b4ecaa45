import gc
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.harness")

from slime_router.cli import launch  # noqa: E402
from slime_router.generate import served_model  # noqa: E402
from slime_router.rollouts.store import writer  # noqa: E402
from tests.harness import models  # noqa: E402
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
