"""What protocols and routes work with."""

from dataclasses import dataclass

from slime_router.config import Config
from slime_router.peers import Shards
from slime_router.rollout.pipeline import Pipeline


@dataclass(frozen=True)
class Services:
    config: Config
    pipeline: Pipeline
    shards: Shards
