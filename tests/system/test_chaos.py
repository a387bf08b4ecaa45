import pytest

from tests import chaos

pytestmark = pytest.mark.slow


async def test_a_short_chaos_run():
    result = await chaos.run(turns=4000, kills=2, seed=1)
    assert result.passed, result
    assert result.evicted and result.rollouts > 10 * result.given_up
    assert len(result.faults) == 8 and result.groups.taken
    assert result.checked_tokens > 4 * result.turns
