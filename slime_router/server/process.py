"""Every setting that the router changes for its whole process: the file limit, malloc, threads and garbage collection.

`--no-process-tuning` leaves them all alone, and a bare `SlimeRouter(args).app` never touches them.
"""

import asyncio
import ctypes
import gc
import logging
import math
import os
import platform
import sys
import time

from slime_router.core.open_files import raise_file_limit

logger = logging.getLogger(__name__)

# While a thread reads the store or draws a rollout, the loop waits this long for the GIL after every system call.
SWITCH_SECONDS = 0.0002
MALLOC_OPTIONS = {
    -3: 280_000,  # M_MMAP_THRESHOLD: just above the buffer that asyncio takes for every read.
    -4: 16_384,  # M_MMAP_MAX: well below the kernel's limit on mappings. Past it, the heap is used.
    -1: 2**26,  # M_TRIM_THRESHOLD: glibc stops raising this by itself once any option is set.
}
# Python's own trigger remains, for bursts between our collections.
BURST_OBJECTS = 20_000
YOUNG_SECONDS = 0.5
# A full collection walks every request in flight, so the wait for the next grows with what this one cost.
FULL_SHARE_OF_TIME = 1 / 500
# Garbage adds to that cost, so a longer wait could lead to a longer one still. None may gather more objects than this.
MAX_GARBAGE = 100_000


def set_up_logging() -> None:
    """Does nothing to a program that has set up its own."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    ours = logging.getLogger("slime_router")
    if ours.level == logging.NOTSET:
        ours.setLevel(logging.INFO)
    # We import transformers only for templates and parsers, so its advice to install torch does not apply.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def tune() -> None:
    """Call it before serving, and run `collect_garbage` while serving."""
    raise_file_limit()
    sys.setswitchinterval(SWITCH_SECONDS)
    # Each turn's prompt is a little too long for the holes that the last one left, so glibc's heap would only grow.
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def freeze_start_up() -> None:
    """What exists by now stays for good, and walking it again would be most of every full collection."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(BURST_OBJECTS)


class Collector:
    """Collects garbage by the clock.

    By itself Python waits until new objects outnumber those freed. Under steady load that hardly ever happens: cycles
    pile up, and the collection that comes at last has everything to walk.
    """

    def __init__(self) -> None:
        self._full_at = -math.inf
        self._full_due = 0.0

    def tick(self, now: float) -> None:
        if now < self._full_due:
            gc.collect(1)
            return
        began = time.thread_time()
        garbage = gc.collect()
        until_affordable = (time.thread_time() - began) / FULL_SHARE_OF_TIME
        until_too_much = (now - self._full_at) * MAX_GARBAGE / max(garbage, 1)
        self._full_at = now
        self._full_due = now + min(until_affordable, until_too_much)


async def collect_garbage() -> None:
    collector = Collector()
    while True:
        collector.tick(time.monotonic())
        await asyncio.sleep(YOUNG_SECONDS)
