"""The rollouts that each KV cache is meant to keep, counted in tokens. A prefix that several share counts once."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache

from radix.turn import ID_BYTES
from slime_router.fleet.policy import Place

FIRST_BLOCK_TOKENS = 16
BLOCK_GROWTH = 8  # Each later block is this fraction of what comes before it.
MAX_REMEMBERED_TASKS = 65_536


class Block(NamedTuple):
    key: int  # A hash of it and all before it.
    tokens: int


def blocks_of(prompt: bytes) -> tuple[Block, ...]:
    """A first prompt, cut at the same places as any other, so that a common start gives common blocks."""
    blocks, key, start = [], 0, 0
    while start * ID_BYTES < len(prompt):
        end = start + max(start // BLOCK_GROWTH, FIRST_BLOCK_TOKENS)
        piece = prompt[start * ID_BYTES : end * ID_BYTES]
        key = hash((key, piece))
        blocks.append(Block(key, len(piece) // ID_BYTES))
        start = end
    return tuple(blocks)


@dataclass(eq=False, slots=True)
class Resident:
    rollout: int
    blocks: tuple[Block, ...]
    cache: "KvCache"
    length: int = 0
    running: int = 0
    idle_since: float = 0.0
    first_prompt: int = 0

    @property
    def own_tokens(self) -> int:
        return max(self.length - self.first_prompt, 0)


class KvCache:
    """The cache of one worker, or of one of its data-parallel ranks."""

    def __init__(self) -> None:
        self.idle: OrderedDict[Resident, None] = OrderedDict()  # The longest idle first.
        self.running = 0
        self.reading = 0  # Of those, the ones that are not being decoded by another worker.
        self.running_tokens = 0  # Whole lengths, which is what a decode step reads.
        self.elsewhere = 0  # What other shards keep in it.
        self._own = {True: 0, False: 0}  # The residents' own tokens, by whether they are running.
        self._blocks: Counter[Block] = Counter()
        self._block_tokens = 0

    def tokens(self, returning: float = 1.0) -> float:
        """`returning` is the share of idle rollouts that will have another turn."""
        return self._block_tokens + self._own[True] + returning * self._own[False]

    def cost(self, length: int, blocks: tuple[Block, ...]) -> int:
        return max(length - sum(block.tokens for block in blocks if block in self._blocks), 0)

    def add(self, rollout: int, blocks: tuple[Block, ...]) -> Resident:
        for block in blocks:
            self._block_tokens += block.tokens * (block not in self._blocks)
            self._blocks[block] += 1
        resident = Resident(rollout, blocks, self, first_prompt=sum(block.tokens for block in blocks))
        self.idle[resident] = None
        return resident

    def update(self, resident: Resident, length: int, started: int, now: float) -> None:
        """`started` is 1 for a turn that begins, and -1 for one that ends."""
        self._count(resident, -1)
        self.idle.pop(resident, None)
        resident.length = length
        resident.running += started
        resident.idle_since = now
        self.running += started
        if not resident.running:
            self.idle[resident] = None
        self._count(resident, +1)

    def remove(self, resident: Resident) -> None:
        """The resident must be idle."""
        self._count(resident, -1)
        del self.idle[resident]
        for block in resident.blocks:
            self._blocks[block] -= 1
            if not self._blocks[block]:
                del self._blocks[block]
                self._block_tokens -= block.tokens

    def _count(self, resident: Resident, sign: int) -> None:
        self._own[resident.running > 0] += sign * resident.own_tokens
        self.running_tokens += sign * resident.length * resident.running


class Residency:
    """A rollout is a resident of at most one cache. It stays counted there for as long as a turn of it runs."""

    def __init__(self) -> None:
        self.caches: dict[Place, KvCache] = defaultdict(KvCache)
        self._residents: dict[int, tuple[Place, Resident]] = {}
        self._longest: LRUCache[int, int] = LRUCache(MAX_REMEMBERED_TASKS)  # Of the rollouts with one first prompt.

    def likely_length(self, blocks: tuple[Block, ...], length: int) -> int:
        """How long a rollout will grow, going by the siblings and the earlier tries at its task that have left."""
        return max(length, self._longest.get(blocks[-1].key, 0))

    def forget_lengths(self) -> None:
        self._longest.clear()

    def find(self, rollout: int) -> tuple[Place, Resident] | tuple[None, None]:
        return self._residents.get(rollout, (None, None))

    def move_in(self, rollout: int, blocks: tuple[Block, ...], place: Place, *, stays: bool) -> Resident:
        home, resident = self.find(rollout)
        if resident is None or home != place:
            self.evict(rollout)
            resident = self.caches[place].add(rollout, blocks)
            if stays:
                self._residents[rollout] = place, resident
        return resident

    def end_turn(self, resident: Resident, length: int, now: float) -> None:
        resident.cache.update(resident, length, -1, now)
        if not resident.running and self.find(resident.rollout)[1] is not resident:
            resident.cache.remove(resident)  # It only visited, or has moved or ended meanwhile.

    def evict(self, rollout: int) -> Place | None:
        place, resident = self._residents.pop(rollout, (None, None))
        if resident is None:
            return None
        self._longest[resident.blocks[-1].key] = self.likely_length(resident.blocks, resident.length)
        if not resident.running:
            resident.cache.remove(resident)
        return place

    def evict_idle(self, place: Place, since: float) -> None:
        idle = self.caches[place].idle
        while idle and next(iter(idle)).idle_since < since:
            self.evict(next(iter(idle)).rollout)

    def set_aside(self, place: Place, most: float, returning: float) -> None:
        """Rollouts grow. The idle ones that will be shortest go, since a step ends with its longest."""

        def rank(resident: Resident) -> tuple[int, int]:
            return self.likely_length(resident.blocks, resident.length), resident.length

        cache = self.caches[place]
        while cache.idle and cache.tokens(returning) > most:
            self.evict(min(cache.idle, key=rank).rollout)

    def note_elsewhere(self, usage: Iterable[tuple[Place, int]]) -> None:
        for cache in self.caches.values():
            cache.elsewhere = 0
        for place, tokens in usage:
            self.caches[place].elsewhere += tokens
