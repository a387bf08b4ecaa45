import math

from slime_router.versions import Versions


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
