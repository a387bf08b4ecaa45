import statistics

import pytest

from slime_router.core.advantages import advantages


@pytest.mark.parametrize(
    ("rewards", "options", "expected"),
    [
        ([[0.1 + 0.2], [0.3], [0.3], [0.3]], {}, [[0], [0], [0], [0]]),
        ([[0.30000001192092896], [0.3]], {}, [[0], [0]]),
        ([[0.1 + 0.2 - 0.3], [0]], {}, [[0], [0]]),
        ([[10**6], [10**6 + 1]], {"normalize": False}, [[-0.5], [0.5]]),
        ([[1, 1, 1], [0]], {"normalize": False}, [[0.5, 0.5, 0.5], [-0.5]]),
        ([[1], [0], [0]], {"normalize": False, "baseline": "leave_one_out"}, [[1], [-0.5], [-0.5]]),
        ([[5]], {"baseline": "leave_one_out"}, [[0]]),
        ([[0, 1], [1, 0]], {}, [[-0.7071, 0.7071], [0.7071, -0.7071]]),
        ([], {}, []),
    ],
)
def test_advantages(rewards, options, expected):
    assert [[round(one, 4) for one in rows] for rows in advantages(rewards, **options)] == expected


def test_they_are_those_of_slime_and_verl():
    rewards = [0.0, 0.25, 1.0, 1.0, -3.0]
    theirs = [(reward - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-6) for reward in rewards]
    assert [one for [one] in advantages([[reward] for reward in rewards])] == pytest.approx(theirs, abs=1e-12)
