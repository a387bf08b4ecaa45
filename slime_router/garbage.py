"""When Python's cycle collector runs.

By itself it waits until new objects outnumber those freed. Under steady load that hardly ever happens: cycles pile up,
and the collection that comes at last has everything to walk. So we collect by the clock.
"""

import gc
import time

# Python's own trigger remains, for bursts between our collections.
BURST_OBJECTS = 20_000
YOUNG_SECONDS = 0.5
# A full collection walks every request in flight, so the wait for the next grows with what this one cost.
FULL_SHARE_OF_TIME = 1 / 500


def settle() -> None:
    """What exists by now stays for good, and walking it again would be most of every full collection."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(BURST_OBJECTS)


class Collector:
    def __init__(self) -> None:
        self._young_due = self._full_due = 0.0

    def tick(self, now: float) -> None:
        if now < self._young_due:
            return
        self._young_due = now + YOUNG_SECONDS
        if now < self._full_due:
            gc.collect(1)
        else:
            began = time.thread_time()
            gc.collect()
            self._full_due = now + (time.thread_time() - began) / FULL_SHARE_OF_TIME
