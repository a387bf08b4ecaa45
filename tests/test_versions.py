import math

import pytest

from slime_router.core.versions import Age, Versions, Weights


def test_numbers_are_ordered_as_numbers_and_default_is_oldest():
    versions = Versions()
    assert sorted(["10", "default", "9", "9.5"], key=versions.rank) == ["default", "9", "9.5", "10"]


def test_names_are_ordered_by_first_sight_even_after_a_restart():
    versions = Versions()
    for name in ("zebra", "apple", "mango"):
        versions.rank(name)
    versions.current = "mango"
    restored = Versions(versions.save())
    assert sorted(["mango", "apple", "zebra", "default"], key=restored.rank) == ["default", "zebra", "apple", "mango"]
    assert restored.staleness("zebra", 0) == 2


def test_the_epoch_comes_first():
    versions = Versions()
    versions.epoch, versions.current = 1, "3"
    assert versions.rank("400", 0) < versions.rank("0", 1)
    assert [versions.staleness("1", 1), versions.staleness("400", 0)] == [2, math.inf]


def after(*steps):
    """`<3` is every worker going back to version 3."""
    versions = Versions()
    for step in steps:
        if step.startswith("<"):
            versions.begin_epoch(step[1:])
        else:
            versions.advance(step)
        versions.rank(versions.current)
    return versions


@pytest.mark.parametrize(
    ("one", "other", "epochs"),
    [
        (["6", "<0", "8"], ["6", "8"], (1, 1)),  # The other missed a relaunch,
        (["6", "<0", "3", "<1", "2"], ["6", "<2"], (2, 2)),  # or one of two,
        (["6", "<0"], ["6"], (1, 0)),  # or has yet to see it.
        (["6", "<default", "7"], ["6", "7"], (0, 0)),  # It missed an outage,
        (["6", "<default", "7"], ["6", "<default", "1", "7"], (0, 0)),  # or took it for a relaunch.
        (["6", "<default", "7", "<1"], ["6", "7", "<1"], (2, 2)),
    ],
)
def test_shards_agree_on_the_epoch(one, other, epochs):
    one, other = after(*one), after(*other)
    one.agree_with(other.epochs())
    other.agree_with(one.epochs())
    assert (one.epoch, other.epoch) == epochs
    if one.current == other.current:
        assert one.was_rolled_back("6", 0) == other.was_rolled_back("6", 0)


def test_judging_a_tokens_age_sees_no_version_and_reads_few():
    class Counted(list):
        def __getitem__(self, at):
            reads.append(at)
            return super().__getitem__(at)

        def __iter__(self):
            raise AssertionError("it goes through every version")

    versions, reads = Versions(), []
    versions._order = Counted()
    for step in range(1500):
        versions.advance(f"step-{step}")
        versions.rank(versions.current)
    state, reads = versions.state, []
    ages = [Age(max_staleness=1), Age(max_staleness=2), Age(min_version="step-1498"), Age(min_version="unheard of")]
    judged = [versions.is_too_old(Weights("step-1497", "step-1497", 0, 0), age) for age in ages]
    assert (judged, versions.state == state, len(reads) < 100) == ([True, False, True, True], True, True)
