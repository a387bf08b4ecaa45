"""The order in which rollouts leave memory."""

from collections import OrderedDict

from radix.cached import CachedRollout
from radix.versions import Rank


class EvictionQueue:
    """The rollouts that no request is using, by last use and by version."""

    def __init__(self) -> None:
        self._by_use: OrderedDict[int, CachedRollout] = OrderedDict()
        self._by_version: dict[Rank, OrderedDict[int, CachedRollout]] = {}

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

    def first(self, oldest_kept: Rank) -> CachedRollout | None:
        """A rollout of a version before `oldest_kept` if there is one, else the least recently used."""
        if not self._by_use:
            return None
        oldest = min(self._by_version)
        if oldest < oldest_kept:
            return next(iter(self._by_version[oldest].values()))
        return next(iter(self._by_use.values()))
