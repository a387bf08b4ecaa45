"""When open rollouts time out.

Their time runs only while the router is up, the fleet can generate, and none of their turns waits in the router.
"""

import math
import time
from collections.abc import Iterable

from msgspec import Struct

from radix.clock import seconds
from slime_router.rollouts.model import Rollout, State
from slime_router.rollouts.store.writer import Store

SAVE_SECONDS = 1


class SavedClock(Struct):
    stopped_for: float = 0.0
    running_at: float | None = None  # When it was last saved, if any rollout had a deadline then.
    waited: dict[int, float] = {}  # Of the rollouts with a deadline.


class Deadlines:
    """Each is a reading of `now`."""

    def __init__(self, store: Store) -> None:
        """This blocks, so it is for before serving."""
        self._store = store
        self._due = dict(store.database.deadlines())  # By rollout. A suspended one has none.
        self._earliest = min(self._due.values(), default=math.inf)
        self._saved = store.database.get("clock", SavedClock)  # None until a session has had a timeout.
        self._ticked_at = self._saved_at = time.time()
        last = self._saved or SavedClock()
        self._stopped_for = last.stopped_for
        self.waited = dict(last.waited)  # By rollout, the seconds for which its turns have waited in the router.
        if self._due:
            # A router that was killed may have set its first deadline after it last saved the clock.
            running_at = last.running_at or seconds(store.database.last_id())
            self._stopped_for += max(self._ticked_at - running_at, 0)

    def __len__(self) -> int:
        return len(self._due)

    def now(self) -> float:
        """Unix time, less all the time in which no episode could go on."""
        return time.time() - self._stopped_for

    def is_past(self, rollout: Rollout) -> bool:
        if rollout.deadline is None or rollout.is_suspended:
            return False
        return rollout.deadline + self.waited.get(rollout.id, 0) <= self.now()

    def follow(self, rollout: Rollout) -> None:
        if rollout.state is not State.OPEN or rollout.replaced:
            self.forget(rollout.id)
        elif rollout.deadline is None or rollout.is_suspended:
            self._due.pop(rollout.id, None)
        else:
            self._due[rollout.id] = rollout.deadline
            self._earliest = min(self._earliest, rollout.deadline)

    def forget(self, rollout: int) -> None:
        self._due.pop(rollout, None)
        self.waited.pop(rollout, None)

    def tick(self, waiting: Iterable[int], *, is_stopped: bool) -> list[int]:
        """The rollouts whose time is up. They are named again at each tick, until they end or are forgotten."""
        previous, self._ticked_at = self._ticked_at, time.time()
        if is_stopped:
            self._stopped_for += self._ticked_at - previous
        else:
            for rollout in waiting:
                self.waited[rollout] = self.waited.get(rollout, 0) + self._ticked_at - previous
        if self._ticked_at - self._saved_at >= SAVE_SECONDS:
            self.save()
        now = self.now()
        if now < self._earliest:
            return []
        self._earliest = min(self._due.values(), default=math.inf)
        return [rollout for rollout, due in self._due.items() if due + self.waited.get(rollout, 0) <= now]

    def save(self) -> None:
        self._saved_at = time.time()
        waited = {rollout: seconds for rollout, seconds in self.waited.items() if rollout in self._due}
        clock = SavedClock(self._stopped_for, self._saved_at if self._due else None, waited)
        if clock != self._saved and (self._saved or self._due):
            self._saved = clock
            self._store.write_behind(lambda database: database.put("clock", clock))
