"""Indexed turns that continue one another. Like trie nodes, they are hidden from the garbage collector."""

from typing import Literal

from msgspec import Struct, field

from radix.trie import Node
from radix.turn import Path, Turn

# How much of a tree is in its forest. While it is `loading`, only some of its turns are.
Indexing = Literal["loading", "whole", "removed"]


class IndexEntry(Struct, gc=False, eq=False):
    """A turn's place in one index: the nodes at which its prompt and its shown reply end."""

    cached: "CachedTurn"
    prompt_end: Node
    reply_end: Node


class CachedTurn(Struct, gc=False, eq=False):
    turn: Turn
    tree: "Tree"
    depth: int
    as_text: bool  # Its prompt came as text.
    opening: bytes = b""  # Of a root that came as ids: the first bytes of its text, which say what lookups need it.
    continuations: int = 0  # Turns and requests in flight that continue it.
    leaf: bool = True  # No turn has taken up its whole reply.
    in_ids: IndexEntry | None = None
    in_text: IndexEntry | None = None  # None until a turn that came as ids has been decoded.

    def __repr__(self) -> str:
        return f"CachedTurn({self.turn.id})"

    @property
    def parent(self) -> "CachedTurn | None":
        return self.tree.indexed.get(self.turn.parent)

    def path(self, kept: int) -> Path:
        path = []
        cached: CachedTurn | None = self
        while cached is not None:
            path.append((cached.turn, kept))
            kept = cached.turn.kept
            cached = cached.parent
        return path[::-1]


class Tree(Struct, gc=False, eq=False):
    """Turns that belong together, by id and oldest first. A tree can have several roots."""

    id: int
    session: str = ""
    turns: dict[int, Turn] = field(default_factory=dict)
    finished: int = 0  # When it ended, as an id. It takes no turn after that.
    replaced: bool = False  # Its session has gone on to another tree.
    # Only a forest changes the rest.
    indexing: Indexing = "whole"
    indexed: dict[int, CachedTurn] = field(default_factory=dict)
    undecoded: int = 0  # Turns not yet in the text index.
