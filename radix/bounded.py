"""The forest of a `StringRadixTrie` that stands alone."""

from collections import OrderedDict
from collections.abc import Sequence

from radix.clock import Clock
from radix.forest import Forest, NewTurn
from radix.tree import Tree


class BoundedForest:
    """Past `max_tokens`, the trees that were added to longest ago are removed."""

    def __init__(self, max_tokens: float) -> None:
        self.forest = Forest()
        self.clock = Clock()
        self._max_tokens = max_tokens
        self._trees: OrderedDict[int, Tree] = OrderedDict()

    def insert(self, tree: Tree | None, turns: Sequence[NewTurn]) -> None:
        tree = tree or Tree(self.clock.next())
        for turn in turns:
            self.forest.add(tree, turn)
        self._trees[tree.id] = tree
        self._trees.move_to_end(tree.id)
        while self.forest.tokens > self._max_tokens:
            self.forest.remove(self._trees.popitem(last=False)[1])
