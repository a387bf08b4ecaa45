"""The order in which rollouts leave memory."""

from collections import OrderedDict

from radix.resident import Resident
from radix.versions import Rank


class EvictionQueue:
    """The rollouts that no request is using, by last use and by version."""

    def __init__(self) -> None:
        self._by_use: OrderedDict[int, Resident] = OrderedDict()
        self._by_version: dict[Rank, OrderedDict[int, Resident]] = {}

    def add(self, resident: Resident) -> None:
        self._by_use[resident.id] = resident
        self._by_version.setdefault(resident.version, OrderedDict())[resident.id] = resident

    def discard(self, resident: Resident) -> None:
        if self._by_use.pop(resident.id, None) is not None:
            peers = self._by_version[resident.version]
            del peers[resident.id]
            if not peers:
                del self._by_version[resident.version]

    def first(self, oldest_kept: Rank) -> Resident | None:
        """A rollout of a version before `oldest_kept` if there is one, else the least recently used."""
        if not self._by_use:
            return None
        oldest = min(self._by_version)
        return next(iter((self._by_version[oldest] if oldest < oldest_kept else self._by_use).values()))
