import os
import tempfile

import pytest

pytest.register_assert_rewrite("tests.harness")

from slime_router.generate import served_model  # noqa: E402
from tests.harness import models  # noqa: E402
from tests.harness.rig import Rig  # noqa: E402

# Routers keep their default folders there, also those that run in processes of their own.
_state = tempfile.TemporaryDirectory(prefix="slime-router-state-")
os.environ["XDG_STATE_HOME"] = _state.name

# Reading a tokenizer takes longer than most tests do.
served_model.load_model = models.load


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
