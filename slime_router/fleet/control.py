"""One request, sent to many workers."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import NamedTuple

from slime_router.core.errors import RouterError, Unreachable
from slime_router.fleet.worker import Worker
from slime_router.web.client import HttpAnswer

MAX_NAMED = 32
MAX_QUOTED = 200


class WorkerAnswer(NamedTuple):
    worker: Worker
    status: int  # 0 if there was none.
    body: bytes

    @property
    def succeeded(self) -> bool:
        return 200 <= self.status < 300

    def __str__(self) -> str:
        quoted = self.body[:MAX_QUOTED].decode(errors="replace").strip()
        return f"{self.worker.url}: {self.status or 'unreachable'} {quoted}"


async def fan_out(calls: Iterable[tuple[Worker, Awaitable[HttpAnswer]]]) -> list[WorkerAnswer]:
    async def ask(worker: Worker, call: Awaitable[HttpAnswer]) -> WorkerAnswer:
        try:
            return WorkerAnswer(worker, *await call)
        except Unreachable as error:
            return WorkerAnswer(worker, 0, str(error).encode())
        except RouterError as error:
            return WorkerAnswer(worker, error.status, str(error).encode())

    return await asyncio.gather(*(ask(worker, call) for worker, call in calls))


def require_all(what: str, answers: Sequence[WorkerAnswer]) -> None:
    """Raise an error that names the workers which failed. A 4xx from all of them keeps its status."""
    failed = [answer for answer in answers if not answer.succeeded]
    if not failed:
        return
    named = [str(answer) for answer in failed[:MAX_NAMED]]
    if len(failed) > MAX_NAMED:
        named.append(f"and {len(failed) - MAX_NAMED} more")
    message = f"{what} failed on {len(failed)} of {len(answers)} workers: {'; '.join(named)}"
    if all(400 <= answer.status < 500 for answer in answers):
        raise RouterError(message, failed[0].status)
    raise RouterError(message, 502)
