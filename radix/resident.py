"""A rollout while it is in memory. Like trie nodes, these structs are hidden from the garbage collector."""

from msgspec import Struct, field

from radix.trie import Node
from radix.turn import Reward, Rollout, Turn
from radix.versions import Rank

# Turns from the root down, each with the number of its sampled tokens that the path keeps.
Path = list[tuple[Turn, int]]


class Mark(Struct, gc=False, eq=False):
    """A turn's place in one index: the nodes at which its prompt and its shown reply end."""

    entry: "Entry"
    start: Node
    end: Node


class Entry(Struct, gc=False, eq=False):
    turn: Turn
    resident: "Resident"
    depth: int
    head: bytes  # The first bytes of its root's text, which say what text lookups could need it.
    users: int = 0  # Turns and requests in flight that continue it.
    leaf: bool = True
    in_ids: Mark | None = None
    in_text: Mark | None = None

    def __repr__(self) -> str:
        return f"Entry({self.turn.id})"

    @property
    def parent(self) -> "Entry | None":
        return self.resident.entries.get(self.turn.parent)

    def path(self, kept: int) -> Path:
        path = []
        entry: Entry | None = self
        while entry is not None:
            path.append((entry.turn, kept))
            kept, entry = entry.turn.kept, entry.parent
        return path[::-1]


class Namesakes(Struct, gc=False, eq=False):
    """The turns that share a tag. The collector would walk a whole dict of bare tuples."""

    entries: tuple[Entry, ...]


class Resident(Struct, gc=False, eq=False):
    id: int
    session: str
    entries: dict[int, Entry] = field(default_factory=dict)
    rewards: dict[int, Reward] = field(default_factory=dict)
    finished: int = 0
    version: Rank = (0, 0, 0)  # Of its newest turn.
    pins: int = 0
    unread: int = 0  # Turns not yet in the text index.
    loading: bool = False  # Only some of its stored turns are here so far.
    fetched: bool = False
    dropped: bool = False

    def snapshot(self) -> Rollout:
        """A copy that another thread may read."""
        turns = {key: entry.turn for key, entry in self.entries.items()}
        return Rollout(self.id, self.session, turns, dict(self.rewards), self.finished)
