"""Warnings, each given once, of set-ups that work but would mislead a trainer."""

import logging

from slime_router.fleet.worker import Worker

logger = logging.getLogger(__name__)

MIXED_MODES = (
    "the fleet mixes logprobs modes: worker %s gives %s logprobs, and worker %s %s ones. Raw ones get no requests with "
    "a temperature or a penalty; with top-k or top-p, the trainer must go by each turn's logprobs_mode"
)
SAME_SEED = "workers %s and %s were launched with the same seed, %d, so they can sample the same replies"


class Advice:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def _warn(self, message: str, *values: object) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message, *values)

    def on_join(self, worker: Worker, live: list[Worker]) -> None:
        mode, seed = worker.config.logprobs_mode, worker.config.random_seed
        for other in live:
            if other.config.logprobs_mode != mode:
                self._warn(MIXED_MODES, worker.url, mode, other.url, other.config.logprobs_mode)
            if other is not worker and seed is not None and other.config.random_seed == seed:
                self._warn(SAME_SEED, worker.url, other.url, seed)
