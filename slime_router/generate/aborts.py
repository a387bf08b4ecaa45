"""Aborts that come through the router. They end generations for good: none is tried again."""

import asyncio
import re
from collections.abc import Callable, Collection, Iterable

from slime_router.fleet.control import fan_out, require_all
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.worker import Worker
from slime_router.generate.loop import Generation

# An abort can overtake its request, so one that has not taken effect is repeated.
REPEATS = 6
REPEAT_SECONDS = 0.5


async def abort(fleet: Fleet, in_flight: Iterable[Generation], rid: str | None, *, tell_all_workers: bool) -> None:
    """Abort the generations of one request, or all. Workers may also have requests that are not ours."""
    its_own = re.compile(re.escape(rid or "") + r"(_\d+){0,2}")  # A batch's prompts and their choices are numbered.
    generations = [one for one in in_flight if rid is None or its_own.fullmatch(one.request.rid)]
    orders: set[tuple[Worker, str | None]] = set()
    if tell_all_workers and (rid is None or not generations):
        orders.update((worker, rid) for worker in fleet.live())
    for one in generations:
        one.stop()
        if one.attempt:
            workers_rid = None if rid is None else one.attempt.rid
            orders.update((worker, workers_rid) for worker in one.attempt.route.workers)
    for worker, name in orders:
        if name:
            worker.rids.retire(name)
    if generations:
        fleet.network.background.spawn(_repeat(fleet, generations))
    require_all("the abort", await fan_out((worker, worker.engine.abort(name)) for worker, name in orders))


async def _repeat(fleet: Fleet, generations: list[Generation]) -> None:
    for _ in range(REPEATS):
        await asyncio.sleep(REPEAT_SECONDS)
        await fleet.check_paused({one.attempt.route.worker for one in generations if one.attempt})
        for one in generations:
            if one.attempt is None:
                continue
            if one.attempt.route.worker.paused:
                one.cut()  # An abort misses a request that a pause is holding.
            else:
                one.attempt.abort_soon()


async def take_off_workers(generations: Collection[Generation], is_suspended: Callable[[], bool]) -> None:
    """Take a suspended session's generations off the workers. They keep their tokens, and go on afterwards."""
    for _ in range(REPEATS):
        attempts = [one.attempt for one in generations if one.attempt]
        if not attempts or not is_suspended():
            return
        await asyncio.gather(*(one.abort() for one in attempts))
        for _ in range(10):
            if any(one.attempt for one in generations):
                await asyncio.sleep(REPEAT_SECONDS / 10)
