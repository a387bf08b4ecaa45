"""Several routers that act as one, on Ray."""

from slime_router.cluster.start import RunningShards, start_shards

__all__ = ["RunningShards", "start_shards"]
