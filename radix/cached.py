"""A rollout and its turns while they are in memory. Like trie nodes, they are hidden from the garbage collector."""

from msgspec import Struct, field

from radix.trie import Node
from radix.turn import NO_SETUP, Path, Reward, Rollout, Setup, Turn
from radix.versions import Rank


class IndexEntry(Struct, gc=False, eq=False):
    """A turn's place in one index: the nodes at which its prompt and its shown reply end."""

    cached: "CachedTurn"
    prompt_end: Node
    reply_end: Node


class CachedTurn(Struct, gc=False, eq=False):
    turn: Turn
    rollout: "CachedRollout"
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
        return self.rollout.turns.get(self.turn.parent)

    def path(self, kept: int) -> Path:
        path = []
        cached: CachedTurn | None = self
        while cached is not None:
            path.append((cached.turn, kept))
            kept = cached.turn.kept
            cached = cached.parent
        return path[::-1]


class CachedRollout(Struct, gc=False, eq=False):
    id: int
    session: str
    turns: dict[int, CachedTurn] = field(default_factory=dict)
    rewards: dict[int, Reward] = field(default_factory=dict)
    finished: int = 0
    setup: Setup = NO_SETUP
    opened: bool = False  # By a trainer, so it is kept even without a turn.
    replaced: bool = False
    replaces: int = 0
    version: Rank = (0, 0, 0)  # Of its newest turn.
    pins: int = 0  # While it has any, it is not evicted.
    undecoded: int = 0  # Turns not yet in the text index.
    loading: bool = False  # Only some of its stored turns are here so far.
    changes: int = 0
    idle_since: float = 0.0
    fetched: bool = False  # Someone has been sent it, as it is now.
    delivered: bool = False  # It is finished, and a reader has shown that it has it.
    dropped: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.turns or self.rewards or self.opened)

    def snapshot(self) -> Rollout:
        """A copy that another thread may read."""
        turns = {key: cached.turn for key, cached in self.turns.items()}
        return Rollout(self.id, self.session, turns, dict(self.rewards), self.finished, self.setup, self.replaced)
