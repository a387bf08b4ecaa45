"""Cutting a step's rows into parts that each fit a budget of tokens."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from slime_router.core.errors import RouterError
from slime_router.training.masks import Attention
from slime_router.training.packing import SortedRow, count_nodes


class Part(NamedTuple):
    branches: list[SortedRow]
    is_tree: bool

    @property
    def size(self) -> int:
        if self.is_tree:
            return count_nodes(self.branches)
        return len(self.branches) * max((len(branch.tokens) for branch in self.branches), default=0)


def cut(branches: list[SortedRow], attention: Attention, max_tokens: int, ranks: int) -> list[Part]:
    """A multiple of `ranks` parts, the largest first. With too few rows, the last ones are empty."""
    longest = max((len(branch.tokens) for branch in branches), default=0)
    if longest > max_tokens:
        raise RouterError(f"max_tokens is {max_tokens}, and the longest row alone has {longest} tokens")
    parts = _parts(branches, attention, max_tokens)
    count = -(-len(parts) // ranks) * ranks
    if ranks > 1:  # The smallest budget that needs no more parts makes them alike in size.
        budgets = range(longest, max_tokens)
        least = bisect_left(budgets, True, key=lambda budget: len(_parts(branches, attention, budget)) <= count)
        parts = _parts(branches, attention, longest + least)
    while len(parts) < count:
        largest = max(parts, key=lambda part: (len(part.branches) > 1, part.size))
        place = next(place for place, part in enumerate(parts) if part is largest)
        half = len(largest.branches) // 2
        halves = largest.branches[:half], largest.branches[half:]
        parts[place : place + 1] = [Part(some, largest.is_tree) for some in halves]
    return sorted(parts, key=lambda part: -part.size)


def _parts(branches: list[SortedRow], attention: Attention, budget: int) -> list[Part]:
    trees, others = [], []
    for run in _runs(branches, budget):
        # A dense mask can be worth it for the rows that share the most, and not for all that would fit.
        for some in [run] if attention.takes_tree(run) else _families(run):
            if attention.takes_tree(some):
                trees.append(Part(some, is_tree=True))
            else:
                others += some
    return trees + list(_lines(others, budget))


def _runs(branches: list[SortedRow], budget: int) -> Iterator[list[SortedRow]]:
    """Consecutive branches. Once a run is half full, it ends where the next row has the least to repeat."""
    start = 0
    while start < len(branches):
        end, nodes, ends = start + 1, len(branches[start].tokens), []
        while end < len(branches):
            added = len(branches[end].tokens) - branches[end].shared
            if 2 * nodes >= budget or nodes + added > budget:
                ends.append(end)
            if nodes + added > budget:
                end = min(reversed(ends), key=lambda place: branches[place].shared)
                break
            end, nodes = end + 1, nodes + added
        yield branches[start:end]
        start = end


def _families(run: list[SortedRow]) -> list[list[SortedRow]]:
    """A run, cut wherever two rows share the least."""
    least = min((branch.shared for branch in run[1:]), default=0)
    starts = [0, *(place for place in range(1, len(run)) if run[place].shared == least)]
    return [run[start:end] for start, end in zip(starts, [*starts[1:], len(run)], strict=True)]


def _lines(branches: list[SortedRow], budget: int) -> Iterator[Part]:
    """Rows of like lengths go together, so that there is little padding."""
    ordered, start = sorted(branches, key=lambda branch: -len(branch.tokens)), 0
    while start < len(ordered):
        count = max(budget // max(len(ordered[start].tokens), 1), 1)
        yield Part(ordered[start : start + count], is_tree=False)
        start += count
