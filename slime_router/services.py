"""What protocols and routes work with."""

from dataclasses import dataclass, field

from slime_router.config import Config
from slime_router.peers import Shards
from slime_router.rollout.homes import Homes
from slime_router.rollout.pipeline import Pipeline


@dataclass
class Services:
    config: Config
    pipeline: Pipeline
    shards: Shards
    homes: Homes = field(init=False)

    def __post_init__(self) -> None:
        self.homes = Homes(self.pipeline, self.shards)
