"""Ending the episodes whose time is up."""

import asyncio
import logging
import time

from slime_router.fleet.fleet import Fleet
from slime_router.rollouts import sessions
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.sqlite import StoreError

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
# Trainers pause workers behind our back, so while any episode has a timeout, the fleet is asked this often.
ASK_SECONDS = 1


async def enforce_timeouts(rollouts: Rollouts, fleet: Fleet) -> None:
    asked_at = 0.0
    while True:
        await asyncio.sleep(TICK_SECONDS)
        if rollouts.deadlines and time.monotonic() - asked_at > ASK_SECONDS:
            asked_at = time.monotonic()
            await fleet.refresh()
        overdue = rollouts.deadlines.tick(is_stopped=not fleet.can_generate)
        try:
            await sessions.end(rollouts, overdue, "timeout")
        except StoreError as error:
            logger.error("%d episodes could not be timed out yet: %s", len(overdue), error)
