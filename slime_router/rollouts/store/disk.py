"""The room that is really left for a store, and a reserve for when there is none.

SQLite needs room even to delete. So a file of zeros holds some, and is given up when the disk is full. Every call
blocks, so the router makes them from the store's thread.
"""

import shutil
from contextlib import suppress
from pathlib import Path


class Disk:
    def __init__(self, store: Path, reserve: int) -> None:
        self.reserve = reserve
        self.room = 0  # For new turns: the store's freed pages, and the disk's free space beyond the reserve.
        self._file = store.with_suffix(".reserve")
        self._held = False
        self.release()  # One that a killed router left may be incomplete.

    def measure(self, freed: int) -> None:
        """Also takes the reserve, or takes it back, once there is room to spare."""
        free = shutil.disk_usage(self._file.parent).free
        if not self._held and free >= 2 * self.reserve:
            with suppress(OSError):  # Then the next measurement tries again.
                self._file.write_bytes(bytes(self.reserve))
                self._held = True
            free -= self.reserve
        elif not self._held:
            free = max(free - self.reserve, 0)
        self.room = freed + free

    def release(self) -> None:
        self._file.unlink(missing_ok=True)
        self._held = False
