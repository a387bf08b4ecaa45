"""A compressed trie over bytes.

Nodes are invisible to Python's garbage collector, so a full cache adds nothing to its pauses.
The price is that their cycles must be undone by hand, in `prune` and `clear`.
"""

from typing import Any

from msgspec import Struct

# A node, its label's header and its place in the parent, as measured by tracemalloc.
NODE_BYTES = 184


class Node(Struct, gc=False, eq=False):
    """Stands for the key that its ancestors' labels and its own spell, `depth` bytes long.

    A node that holds `prompts` or `replies` keeps its identity through every split and merge.
    """

    label: bytes
    depth: int
    parent: "Node | None"
    children: "tuple[Node, ...]" = ()
    initials: bytes = b""  # The first byte of each child's label. Nearly every node has one child, too few for a dict.
    prompts: Any = None  # What the index keeps for the turns whose prompt ends here,
    replies: Any = None  # and for those whose reply does.

    def __repr__(self) -> str:
        return f"Node({self.label[:20]!r}, depth={self.depth})"

    def replace_child(self, initial: int, *new: "Node") -> None:
        """Put a node, or none, in the place of the child whose label begins with `initial`."""
        at = self.initials.index(initial)
        self.children = self.children[:at] + new + self.children[at + 1 :]
        if not new:
            self.initials = self.initials[:at] + self.initials[at + 1 :]

    def labels(self) -> list[bytes]:
        """Its key in pieces, which stay valid whatever becomes of the trie."""
        labels = []
        node: Node | None = self
        while node is not None:
            labels.append(node.label)
            node = node.parent
        return labels[::-1]

    def back_to(self, depth: int) -> "tuple[Node, bytes]":
        """The start of its key that is `depth` bytes long, as an ancestor and what follows that."""
        node, rest = self, b""
        while node.depth > depth:
            assert node.parent is not None
            node, rest = node.parent, node.label
        return node, rest[: depth - node.depth]

    def key(self) -> bytes:
        return b"".join(self.labels())


def common_length(label: bytes, key: bytes, offset: int) -> int:
    """How many leading bytes of `label` stand in `key` at `offset`."""
    low, high = 0, min(len(label), len(key) - offset)
    while low < high:
        middle = (low + high + 1) // 2
        if key.startswith(label[low:middle], offset + low):
            low = middle
        else:
            high = middle - 1
    return low


class Trie:
    def __init__(self) -> None:
        self.root = Node(b"", 0, None)
        self.bytes = 0

    def walk(self, key: bytes) -> tuple[list[Node], int]:
        """The nodes that `key` enters, and how many of its bytes match. The last node may match only in part."""
        node, reach = self.root, 0
        path = [node]
        while reach < len(key):
            at = node.initials.find(key[reach])
            if at < 0:
                break
            node = node.children[at]
            path.append(node)
            if not key.startswith(node.label, reach):
                return path, reach + common_length(node.label, key, reach)
            reach = node.depth
        return path, reach

    def insert(self, node: Node, suffix: bytes) -> Node:
        """The node for `node`'s key followed by `suffix`, made if need be."""
        offset = 0
        while offset < len(suffix):
            at = node.initials.find(suffix[offset])
            if at < 0:
                label = suffix[offset:]
                child = Node(label, node.depth + len(label), node)
                node.children += (child,)
                node.initials += label[:1]
                self.bytes += NODE_BYTES + len(label)
                return child
            child = node.children[at]
            if not suffix.startswith(child.label, offset):
                child = self._split(child, common_length(child.label, suffix, offset))
                node.replace_child(suffix[offset], child)
            node = child
            offset += len(child.label)
        return node

    def _split(self, node: Node, at: int) -> Node:
        head, tail = node.label[:at], node.label[at:]
        upper = Node(head, node.depth - len(tail), node.parent, (node,), tail[:1])
        node.label, node.parent = tail, upper
        self.bytes += NODE_BYTES
        return upper

    def prune(self, node: Node) -> None:
        """Drop or merge `node`, and then its ancestors, for as long as they hold nothing."""
        while node.parent is not None and not node.prompts and not node.replies:
            if len(node.children) > 1:
                return
            parent = node.parent
            node.parent = None
            self.bytes -= NODE_BYTES
            if node.children:
                (child,) = node.children
                node.children = ()
                child.label = node.label + child.label
                child.parent = parent
                parent.replace_child(node.label[0], child)
                return
            parent.replace_child(node.label[0])
            self.bytes -= len(node.label)
            node = parent

    def clear(self) -> None:
        pending = [self.root]
        while pending:
            node = pending.pop()
            pending.extend(node.children)
            node.parent = node.prompts = node.replies = None
            node.children, node.initials = (), b""
        self.bytes = 0
