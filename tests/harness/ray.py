"""A Ray cluster that stays on this machine."""

import os
from contextlib import contextmanager
from unittest import mock

import ray
from ray._private import node, ray_constants
from ray.cluster_utils import Cluster

# Despite its name, the second makes Ray listen on loopback on every system.
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
OBJECT_STORE_BYTES = 80 * 2**20  # About the least that Ray accepts. Shards talk over HTTP.


def add_node(cluster, cpus=0):
    return cluster.add_node(num_cpus=cpus, object_store_memory=OBJECT_STORE_BYTES, include_dashboard=False)


@contextmanager
def loopback_cluster(nodes):
    """Its nodes listen on loopback and contact nobody."""
    with (
        mock.patch.dict(os.environ, ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard, this server only runs the usage reporter. Even when that is turned off, it asks the
        # cloud providers' metadata addresses where it is, and Ray has no setting against that.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        cluster = Cluster()
        for _ in range(nodes):
            add_node(cluster)
        ray.init(cluster.address)
        try:
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
