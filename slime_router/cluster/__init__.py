"""Starting several routers that act as one: child processes on this machine, or actors on a Ray cluster."""

from slime_router.cluster.start import RunningShards, start_shards

__all__ = ["RunningShards", "start_shards"]
