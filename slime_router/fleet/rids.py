"""The request ids that one worker may be given.

SGLang aborts every request whose id begins with the one that is named. So no id in flight may begin another.
"""

from bisect import bisect_left, insort

from cachetools import FIFOCache

from slime_router.core.request import PROBE_PREFIX, RID_LENGTH, RID_PREFIX

MAX_RETIRED = 8192


class Rids:
    def __init__(self) -> None:
        self._in_flight: list[str] = []  # Sorted.
        self._retired: FIFOCache[str, None] = FIFOCache(MAX_RETIRED)

    def add(self, rid: str) -> None:
        insort(self._in_flight, rid)

    def remove(self, rid: str) -> None:
        del self._in_flight[bisect_left(self._in_flight, rid)]

    def retire(self, rid: str) -> None:
        """The worker may still hold state or an abort under this rid, so no later request may have it."""
        self._retired[rid] = None

    def allow(self, rid: str) -> bool:
        could_begin_ours = rid.startswith(RID_PREFIX) and len(rid) < RID_LENGTH
        if could_begin_ours or rid in self._retired or _overlap(rid, PROBE_PREFIX):
            return False
        place = bisect_left(self._in_flight, rid)
        return not any(_overlap(rid, other) for other in self._in_flight[max(place - 1, 0) : place + 1])


def _overlap(rid: str, other: str) -> bool:
    return rid.startswith(other) or other.startswith(rid)
