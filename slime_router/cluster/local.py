"""A Ray that stays on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

# Despite its name, the second makes Ray listen on loopback on every system.
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A Ray that only keeps shards alive has no use for these reports, which take a few percent of a core.
QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "0",
}
OBJECT_STORE_BYTES = 80 * 2**20  # About the least that Ray accepts. Shards talk over HTTP.


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes started in this block listen on loopback and contact nobody."""
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard, this server only runs the usage reporter. Even when that is turned off, it asks the
        # cloud providers' metadata addresses where it is, and Ray has no setting against that.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        yield


def start_local_ray() -> None:
    import ray

    with loopback_only(), mock.patch.dict(os.environ, QUIET):
        ray.init("local", num_cpus=0, num_gpus=0, object_store_memory=OBJECT_STORE_BYTES, include_dashboard=False)
