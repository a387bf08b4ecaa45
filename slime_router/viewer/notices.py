"""What the viewer says of workers and readers at the top of every page."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile

from slime_router.fleet.worker import Worker
from slime_router.rollouts.groups.demand import GroupResult

MOST_NAMED = 3
LEAST_SKIPPED = 4  # In a row.
LEAST_IDENTICAL = 3


def of_workers(workers: Iterable[Worker]) -> Iterator[str]:
    workers = list(workers)
    out = [worker for worker in workers if not worker.usable]
    if len(out) == len(workers):
        yield "No worker can serve the policy, so nothing is being sampled."
    for worker in out[:MOST_NAMED]:
        yield f"Worker {worker.url} is {worker.state}" + (f": {worker.problem}." if worker.problem else ".")
    if len(out) > MOST_NAMED:
        yield f"{len(out) - MOST_NAMED} more workers cannot serve."


def of_reader(name: str, latest: list[GroupResult]) -> Iterator[str]:
    skipped = Counter(one.cause for one in takewhile(lambda one: one.cause != "taken", reversed(latest)))
    if skipped.total() >= LEAST_SKIPPED:
        causes = ", ".join(f"{count} {cause}" for cause, count in skipped.most_common())
        yield f"The reader {name} has skipped its last {skipped.total()} groups: {causes}."
    identical = Counter(worker for one in latest for worker in one.workers)
    for worker, count in identical.most_common(MOST_NAMED):
        if count >= LEAST_IDENTICAL:
            yield (
                f"Worker {worker} gave every member the same reply in {count} of the last {len(latest)} groups of the "
                f"reader {name}. slime-router check tells whether it samples."
            )
