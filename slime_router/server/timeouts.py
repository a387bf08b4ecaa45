"""Ending the episodes whose time is up."""

import asyncio
import logging
import time

from slime_router.core.sqlite import StoreError
from slime_router.fleet.fleet import Fleet
from slime_router.generate.loop import InFlight
from slime_router.rollouts import sessions
from slime_router.rollouts.model import State
from slime_router.rollouts.rollouts import Rollouts

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
# Trainers pause workers behind our back, so while any episode has a timeout, the fleet is asked this often.
ASK_SECONDS = 1


def _waiting(rollouts: Rollouts, in_flight: InFlight) -> set[int]:
    """The opened episodes with a turn that is in the router and not on a worker. A suspension counts by itself."""
    found = (rollouts.cache.sessions.get(one.request.session) for one in in_flight if one.attempt is None)
    return {one.id for one in found if one and one.was_opened and one.state is State.OPEN and not one.is_suspended}


async def enforce_timeouts(rollouts: Rollouts, fleet: Fleet, in_flight: InFlight) -> None:
    asked_at = 0.0
    while True:
        await asyncio.sleep(TICK_SECONDS)
        if rollouts.deadlines and time.monotonic() - asked_at > ASK_SECONDS:
            asked_at = time.monotonic()
            await fleet.refresh()
        overdue = rollouts.deadlines.tick(_waiting(rollouts, in_flight), is_stopped=not fleet.can_generate)
        try:
            await sessions.end(rollouts, overdue, State.TIMEOUT)
        except StoreError as error:
            logger.error("%d episodes could not be timed out yet: %s", len(overdue), error)
