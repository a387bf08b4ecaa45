import pytest

pytest.register_assert_rewrite("tests.harness")

from slime_router.rollout import served_model  # noqa: E402
from tests.harness import models  # noqa: E402
from tests.harness.rig import Rig  # noqa: E402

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
