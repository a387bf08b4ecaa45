"""Sharing out the process's open files, and what to do when they have run out all the same."""

import asyncio
import errno
import logging
import resource
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from slime_router.core.errors import Exhausted

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Each request in flight takes two descriptors: the client's connection and the worker's.
WANTED_FILES = 2**18
ENOUGH_FILES = 16_384
KEPT_BACK = 128  # For the store, health checks and aborts.
# A generation has a connection from its client and one to its worker. The rest is for clients that get quick answers.
GENERATIONS_SHARE = 0.45
SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
RETRY_SECONDS = 0.05
PATIENCE_SECONDS = 10


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    wanted = WANTED_FILES
    if hard != resource.RLIM_INFINITY:
        wanted = min(hard, wanted)
    try:
        if soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    except (ValueError, OSError) as error:
        logger.warning("could not raise the limit on open files: %s", error)
    if soft < ENOUGH_FILES:
        logger.warning(
            "only %d files may be open, enough for about %d requests in flight: raise the hard limit "
            "(`ulimit -Hn`, LimitNOFILE= under systemd, or --ulimit nofile= with Docker)",
            soft,
            most_generations(),
        )


def _usable() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**30 if limit == resource.RLIM_INFINITY else max(limit - KEPT_BACK, limit // 2)


def most_generations() -> int:
    return int(GENERATIONS_SHARE * _usable())


def most_clients() -> int:
    return _usable() - most_generations()


async def despite_shortage(connect: Callable[[], Awaitable[T]]) -> T:
    """Raises `Exhausted` if it lasts, so that nobody takes it for the other side's failure."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return await connect()
        except OSError as error:
            if error.errno not in SHORTAGES:
                raise
            if time.monotonic() > deadline:
                raise Exhausted(error) from None
        await asyncio.sleep(RETRY_SECONDS)
