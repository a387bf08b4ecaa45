"""One control request, sent to many workers."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from slime_router.errors import RouterError
from slime_router.fleet.upstream import Unreachable, Upstream
from slime_router.fleet.worker import Worker

MAX_NAMED = 32
MAX_QUOTED = 200


class Answer(NamedTuple):
    worker: Worker
    status: int  # 0 if there was none.
    body: bytes


async def fan_out(
    upstream: Upstream, workers: Sequence[Worker], method: str, path: str, body: bytes | None, timeout: float
) -> list[Answer]:
    async def ask(worker: Worker) -> Answer:
        try:
            return Answer(worker, *await upstream.call(method, worker.base + path, body, timeout))
        except Unreachable as error:
            return Answer(worker, 0, str(error).encode())

    return await asyncio.gather(*map(ask, workers))


def require_all(path: str, answers: Sequence[Answer]) -> None:
    """Raise an error that names the workers which failed. A 4xx from all of them keeps its status."""
    failed = [answer for answer in answers if not 200 <= answer.status < 300]
    if not failed:
        return
    named = "; ".join(
        f"{worker.url}: {status or 'unreachable'} {body[:MAX_QUOTED].decode(errors='replace').strip()}"
        for worker, status, body in failed[:MAX_NAMED]
    )
    more = f"; and {len(failed) - MAX_NAMED} more" if len(failed) > MAX_NAMED else ""
    refused = len(failed) == len(answers) and all(400 <= answer.status < 500 for answer in failed)
    message = f"{path} failed on {len(failed)} of {len(answers)} workers: {named}{more}"
    raise RouterError(message, failed[0].status if refused else 502)
