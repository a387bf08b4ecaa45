"""The room that is really left for a store, and a reserve for when there is none.

SQLite needs room even to delete. So a file of zeros holds some, and is given up when a write is refused. Every call
blocks, so the router makes them from the store's thread.
"""

import math
import resource
import shutil
import time
from pathlib import Path

PROBE_SECONDS = 10
SHARE_THAT_FITS = 0.9  # Of a file that may not grow. The rest is for the turns that come while room is made.


def largest_file() -> float:
    """That this process may write: `ulimit -f`."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return math.inf if limit == resource.RLIM_INFINITY else limit


class Disk:
    def __init__(self, store: Path, reserve: int) -> None:
        self.reserve = reserve
        self.room = 0  # For new turns: the store's freed pages, and how much its file can still grow.
        self.wanted_room = reserve  # With less, rollouts are dropped to make more.
        self.bound = math.inf  # Of the store, where a quota or a limit on files allows less than the disk has.
        self._file = store.with_suffix(".reserve")
        self._held = False
        self._refused_at: float | None = None
        self.release()  # One that a killed router left may be incomplete.

    def measure(self, used: int, freed: int) -> None:
        """Also takes the reserve, or takes it back, once there is room to spare."""
        free = shutil.disk_usage(self._file.parent).free
        if not self._held:
            if free >= 2 * self.reserve:
                self._take_reserve()
            free = max(free - self.reserve, 0)
        size = used + freed
        if self._refused_at is None:
            self.bound, self.wanted_room = largest_file() - self.reserve, self.reserve
            self.room = int(max(freed + min(free, self.bound - size), 0))
        else:
            self.bound, self.wanted_room, self.room = SHARE_THAT_FITS * size, 0, freed

    def _take_reserve(self) -> None:
        """A quota does not show in the free space. Only by writing can we tell that it has room again."""
        if self._refused_at is not None and time.monotonic() - self._refused_at < PROBE_SECONDS:
            return
        try:
            with self._file.open("wb") as file:
                file.write(bytes(self.reserve if self._refused_at is None else 2 * self.reserve))
                file.truncate(self.reserve)
        except OSError:
            self.note_refusal()
        else:
            self._held, self._refused_at = True, None

    def note_refusal(self) -> None:
        """If the disk has free space, that was a quota, and the store's file must grow no more."""
        if shutil.disk_usage(self._file.parent).free >= self.reserve:
            self._refused_at = time.monotonic()
        self.release()

    def release(self) -> None:
        self._file.unlink(missing_ok=True)
        self._held = False
