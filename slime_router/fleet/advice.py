"""Warnings, each given once, of set-ups that work but would mislead a trainer."""

import logging

from slime_router.fleet.worker import Worker

logger = logging.getLogger(__name__)

MIXED_MODES = (
    "the fleet mixes logprobs modes: worker %s gives %s logprobs, and worker %s %s ones. Raw ones get no requests with "
    "a temperature or a penalty; with top-k or top-p, the trainer must go by each turn's logprobs_mode"
)
SAME_SEED = "workers %s and %s were launched with the same seed, %d, so they can sample the same replies"
THRASHING = (
    "workers had cached only %.0f%% of the history that later turns sent them again, so more rollouts seem to be open "
    "than their KV caches hold: --policy rollout_aware can make such a step much quicker"
)
TURNS_JUDGED = 500
THRASHING_BELOW = 0.5


class Advice:
    def __init__(self) -> None:
        self._given: set[str] = set()
        self._turns = self._history = self._cached = 0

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

    def on_later_turn(self, history: int, cached: int) -> None:
        """For a turn on the worker that had its parent, under the same weights."""
        self._turns += 1
        self._history += history
        self._cached += min(cached, history)
        if self._turns < TURNS_JUDGED:
            return
        if self._cached < THRASHING_BELOW * self._history:
            self._warn(THRASHING, 100 * self._cached / self._history)
        self._turns = self._history = self._cached = 0
