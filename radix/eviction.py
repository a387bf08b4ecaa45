"""The order in which rollouts leave memory."""

import time
from collections import OrderedDict

from radix.cached import CachedRollout
from radix.versions import Rank

# An open rollout that has been idle for this long has most likely ended. Stock slime never says so.
FORGOTTEN_SECONDS = 600
# Open rollouts keep this share of the places even against rewarded ones, or none could be finished once those fill it.
OPEN_SHARE = 0.25


class _Line:
    """Rollouts by last use, and by version."""

    def __init__(self) -> None:
        self._by_use: OrderedDict[int, CachedRollout] = OrderedDict()
        self._by_version: dict[Rank, OrderedDict[int, CachedRollout]] = {}

    def __len__(self) -> int:
        return len(self._by_use)

    def add(self, rollout: CachedRollout) -> None:
        self._by_use[rollout.id] = rollout
        self._by_version.setdefault(rollout.version, OrderedDict())[rollout.id] = rollout

    def discard(self, rollout: CachedRollout) -> None:
        if self._by_use.pop(rollout.id, None) is None:
            return
        same_version = self._by_version[rollout.version]
        del same_version[rollout.id]
        if not same_version:
            del self._by_version[rollout.version]

    def idlest(self) -> CachedRollout | None:
        return next(iter(self._by_use.values()), None)

    def older_than(self, rank: Rank) -> CachedRollout | None:
        oldest = min(self._by_version, default=rank)
        if oldest >= rank:
            return None
        return next(iter(self._by_version[oldest].values()))


class EvictionQueue:
    """The rollouts that no request is using."""

    def __init__(self) -> None:
        self._delivered = _Line()
        self._rewarded = _Line()
        self._open = _Line()

    def add(self, rollout: CachedRollout) -> None:
        rollout.idle_since = time.monotonic()
        if rollout.delivered:
            self._delivered.add(rollout)
        elif rollout.finished:
            self._rewarded.add(rollout)
        else:
            self._open.add(rollout)

    def discard(self, rollout: CachedRollout) -> None:
        for line in (self._delivered, self._rewarded, self._open):
            line.discard(rollout)

    def first(self, oldest_kept: Rank, backed: bool, in_use: int) -> CachedRollout | None:
        """The one whose loss costs least. If they are `backed` by a store, that is the one least likely to go on."""
        if self._delivered:
            return self._delivered.idlest()
        if backed and self._rewarded:
            return self._rewarded.idlest()
        idlest = self._open.idlest()
        outdated = self._open.older_than(oldest_kept)
        if outdated is not None:
            return outdated
        if idlest is not None and time.monotonic() - idlest.idle_since > FORGOTTEN_SECONDS:
            return idlest
        outdated = self._rewarded.older_than(oldest_kept)
        if outdated is not None:
            return outdated
        places = len(self._open) + len(self._rewarded) + in_use
        if len(self._open) > max(OPEN_SHARE * places, 1):
            return idlest
        return self._rewarded.idlest() or idlest
