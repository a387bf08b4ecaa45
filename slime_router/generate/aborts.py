"""Aborts that come through the router. They end generations for good: none is tried again."""

import asyncio
import re
from collections.abc import Callable, Collection, Iterable

from slime_router.fleet.control import fan_out, require_all
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.worker import Worker
from slime_router.generate.job import Job

# An abort can overtake its request, so one that has not taken effect is repeated.
REPEATS = 6
REPEAT_SECONDS = 0.5
LAST_TOKENS_SECONDS = 2


async def abort(fleet: Fleet, in_flight: Iterable[Job], rid: str | None, *, tell_all_workers: bool) -> None:
    """Abort the generations of one request, or all. Workers may also have requests that are not ours."""
    its_own = re.compile(re.escape(rid or "") + r"(_\d+){0,2}")  # A batch's prompts and their choices are numbered.
    jobs = [job for job in in_flight if rid is None or its_own.fullmatch(job.request.rid)]
    orders: set[tuple[Worker, str | None]] = set()
    if tell_all_workers and (rid is None or not jobs):
        orders.update((worker, rid) for worker in fleet.live())
    for job in jobs:
        job.stop()
        if job.attempt:
            workers_rid = None if rid is None else job.attempt.rid
            orders.update((worker, workers_rid) for worker in job.attempt.route.workers)
    if jobs:
        fleet.network.background.spawn(_repeat(fleet, jobs))
    require_all("the abort", await fan_out((worker, worker.engine.abort(name)) for worker, name in orders))


async def _repeat(fleet: Fleet, jobs: list[Job]) -> None:
    for _ in range(REPEATS):
        await asyncio.sleep(REPEAT_SECONDS)
        await fleet.check_paused({job.attempt.route.worker for job in jobs if job.attempt})
        for job in jobs:
            if job.attempt is None:
                continue
            if job.attempt.route.worker.paused:
                job.cut()  # An abort misses a request that a pause is holding.
            else:
                job.attempt.abort_soon()


async def take_off_workers(jobs: Collection[Job], is_suspended: Callable[[], bool]) -> None:
    """For a session that was just suspended. Its generations keep their tokens, and go on when that ends."""
    for _ in range(REPEATS):
        attempts = [job.attempt for job in jobs if job.attempt]
        if not attempts or not is_suspended():
            return
        await fan_out((worker, worker.engine.abort(one.rid)) for one in attempts for worker in one.route.workers)
        for _ in range(10):
            if any(job.attempt for job in jobs):
                await asyncio.sleep(REPEAT_SECONDS / 10)


def stop_all(jobs: Iterable[Job]) -> None:
    """End every generation as an abort, with the tokens that its worker hands back in time."""
    for job in jobs:
        job.stop()
        if job.attempt:
            job.attempt.abort_soon()
            asyncio.get_running_loop().call_later(LAST_TOKENS_SECONDS, job.cut)
