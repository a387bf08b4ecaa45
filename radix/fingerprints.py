"""Finding a rollout that is not in memory, by a prompt that continues it.

When a rollout leaves memory, the fingerprints of a few starts of its text and ids are kept. Nobody knows
where in a new prompt an old reply ended, so a lookup takes the fingerprint of every start of the prompt, all at once.
A false hit only loads a rollout that then does not match. Fingerprints are stored, so they must not change.
"""

import hashlib
import mmap
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from radix.forest import Forest
from radix.index import MIN_KEPT_WITHOUT_SESSION
from radix.spelling import spell_ids
from radix.tree import CachedTurn, IndexEntry, Tree

BLOCK_BYTES = 4096
MAX_LEAVES = 16
FILTER_BITS = 27
_RANDOM = np.frombuffer(hashlib.shake_256(b"radix fingerprints").digest(8 * (BLOCK_BYTES + 7)), "<u8") | np.uint64(1)
_WEIGHTS, _CHAINING, _PROBES = _RANDOM[:BLOCK_BYTES], int(_RANDOM[BLOCK_BYTES]), _RANDOM[BLOCK_BYTES + 1 :]

Fingerprints = NDArray[np.int64]


class PrefixHash(NamedTuple):
    fingerprint: int
    is_end: bool  # Of a trajectory, so that a prompt which reaches it most likely continues this very rollout.


def fingerprints(key: bytes, shortest: int) -> Iterator[Fingerprints]:
    """The fingerprint of each start of `key` that is at least `shortest` long, the shorter first, a block at a time."""
    first = max(shortest - 1, 0)
    view = memoryview(key)
    aligned = first // BLOCK_BYTES * BLOCK_BYTES
    checksum = zlib.crc32(view[:aligned])
    for start in range(aligned, len(key), BLOCK_BYTES):
        block = view[start : start + BLOCK_BYTES]
        terms = (np.frombuffer(block, np.uint8).astype(np.uint64) + np.uint64(1)) * _WEIGHTS[: len(block)]
        before = np.uint64((checksum + (start << 32)) * _CHAINING % 2**64)
        yield (terms.cumsum() + before).view(np.int64)[max(first - start, 0) :]
        checksum = zlib.crc32(block, checksum)


def tag_fingerprint(tag: bytes) -> int:
    return int.from_bytes(tag[:8], signed=True)


def prefix_hashes(forest: Forest, tree: Tree) -> set[PrefixHash]:
    """Where its newest trajectories end, and where their first replies begin and end, which any branch passes.

    Only retrieval and rewards look for a session without its name, and they go by text.
    """
    found = set()
    ends = list(islice((cached for cached in reversed(tree.indexed.values()) if cached.leaf), MAX_LEAVES))
    for cached in dict.fromkeys([*ends, *map(_root, ends)]):
        first_ids = cached.turn.sampled_ids(0, min(cached.turn.shown.tokens, MIN_KEPT_WITHOUT_SESSION))
        first_text = forest.vocabulary.shown_text(first_ids, cached.turn.shown)
        found |= _along(forest.by_text.entry_of(cached), len(first_text))
        if not tree.session:
            assert cached.in_ids is not None
            found |= _along(cached.in_ids, len(spell_ids(first_ids)))
    if not tree.session:
        found.update(
            PrefixHash(tag_fingerprint(one.turn.tag), one.leaf) for one in tree.indexed.values() if one.turn.tag
        )
    return found


def _root(cached: CachedTurn) -> CachedTurn:
    while cached.parent is not None:
        cached = cached.parent
    return cached


def _along(entry: IndexEntry, first_bytes: int) -> set[PrefixHash]:
    key = entry.reply_end.key()
    lengths = {entry.prompt_end.depth + first_bytes: False, len(key): entry.cached.leaf}
    return {PrefixHash(_of(key[:length]), is_end) for length, is_end in lengths.items() if length}


def _of(key: bytes) -> int:
    return int(next(fingerprints(key, len(key)))[0])


class BloomFilter:
    """Says of nearly all fingerprints that no prefix hash has them, so that few lookups need the store."""

    def __init__(self) -> None:
        # A mapping takes memory only as it is written to, and gives it all back when it goes.
        self._bits = np.frombuffer(mmap.mmap(-1, 2**FILTER_BITS // 8, mmap.MAP_PRIVATE), np.uint8)
        self.added = 0

    @staticmethod
    def _places(values: Fingerprints, probe: Any) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
        bits = ((values.view(np.uint64) * probe) >> np.uint64(64 - FILTER_BITS)).view(np.int64)
        return bits >> 3, (1 << (bits & 7)).astype(np.uint8)

    def add(self, values: Iterable[int]) -> None:
        array = np.fromiter(values, np.int64)
        places, masks = self._places(np.repeat(array, len(_PROBES)), np.tile(_PROBES, len(array)))
        np.bitwise_or.at(self._bits, places, masks)
        self.added += len(array)

    def passing(self, values: Fingerprints) -> list[int]:
        for probe in _PROBES:
            places, masks = self._places(values, probe)
            values = values[self._bits[places] & masks != 0]
            if not len(values):
                break
        passed: list[int] = values.tolist()
        return passed
