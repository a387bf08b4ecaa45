"""Which of Ray's errors mean that a shard must be started again."""

from unittest.mock import Mock

import pytest
import ray

from slime_router.cluster.on_ray import _has_died


@pytest.mark.parametrize(
    ("error", "has_died"),
    [
        (None, False),
        (ray.exceptions.ActorUnavailableError("it does not answer just now", None), False),
        (ray.exceptions.ActorDiedError(), True),
        (ray.exceptions.ActorUnschedulableError("its node is gone"), True),
        (ray.exceptions.OutOfMemoryError("Ray has killed it to free memory"), True),
    ],
)
def test_whether_a_shard_has_died(error, has_died, monkeypatch):
    monkeypatch.setattr(ray, "get", Mock(side_effect=error))
    assert _has_died(object()) is has_died
