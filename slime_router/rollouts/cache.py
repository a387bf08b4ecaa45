"""The rollouts that are in memory, where prompts can find their turns. The store has them all.

A rollout can leave at any moment unless it is pinned, and every pin is a `with` block.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from msgspec.structs import replace

from radix.forest import Forest, NewTurn
from radix.tree import Tree
from slime_router.rollouts.model import Rollout, State, TurnScores
from slime_router.rollouts.records import Record, ScoresRecord, TurnRecord, apply

# The Python objects around a rollout and around a reward, as measured by tracemalloc.
ROLLOUT_BYTES = 1100
REWARD_BYTES = 350
NO_SCORES = TurnScores()


class CachedRollout(Rollout, gc=False, eq=False, kw_only=True):
    tree: Tree
    replaces: int = 0  # The rollout that its session had before.
    pins: int = 0
    size: int = 0  # Apart from its turns.


class Cache:
    def __init__(self, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.forest = Forest()
        self.rollouts: dict[int, CachedRollout] = {}
        self.sessions: dict[str, CachedRollout] = {}  # The latest rollout of each.
        self.on_evict: Callable[[CachedRollout], None] | None = None  # Called just before.
        self.evicted: Counter[str] = Counter()
        self._own_bytes = 0
        # Those without a pin, the longest unused first. An open one is the likelier to be needed again.
        self._ended: OrderedDict[int, CachedRollout] = OrderedDict()
        self._open: OrderedDict[int, CachedRollout] = OrderedDict()

    @property
    def bytes_used(self) -> int:
        return self.forest.bytes_used + self._own_bytes

    def owner(self, tree: Tree) -> CachedRollout:
        return self.rollouts[tree.id]

    @contextmanager
    def pinned(self, rollout: CachedRollout) -> Iterator[CachedRollout]:
        """One that has no record when its last pin ends is forgotten."""
        if not rollout.pins:
            self._leave_line(rollout)
        rollout.pins += 1
        try:
            yield rollout
        finally:
            rollout.pins -= 1
            if not rollout.pins:
                self._release(rollout)

    def _leave_line(self, rollout: CachedRollout) -> None:
        self._open.pop(rollout.id, None)
        self._ended.pop(rollout.id, None)

    def _release(self, rollout: CachedRollout) -> None:
        if rollout.state is State.GONE:
            return
        if rollout.changed:
            line = self._ended if rollout.finished or rollout.replaced else self._open
            line[rollout.id] = rollout
            self._evict()
            return
        self.drop(rollout)
        earlier = self.rollouts.get(rollout.replaces)
        if earlier is not None and not rollout.replaced:  # Nothing came of using its id again.
            earlier.replaced = False
            self.sessions[earlier.session] = earlier
            self.show(earlier)

    def begin(self, rollout_id: int, session: str) -> AbstractContextManager[CachedRollout]:
        """An empty rollout, pinned. It replaces the one that the session has."""
        rollout = CachedRollout(id=rollout_id, session=session, tree=Tree(rollout_id, session))
        earlier = self.sessions.get(session)
        if earlier is not None:
            rollout.replaces, earlier.replaced = earlier.id, True
            self.show(earlier)
        return self._enter(rollout)

    def begin_loading(self, stored: Rollout) -> AbstractContextManager[CachedRollout]:
        """A stored rollout, pinned. Its turns are still to be given to `index`, and then it to `show`."""
        fields = {name: getattr(stored, name) for name in stored.__struct_fields__}
        fields["scores"] = dict.fromkeys(stored.scores, NO_SCORES)
        rollout = CachedRollout(**fields, tree=Tree(stored.id, stored.session, "loading"))
        rollout.replaced |= stored.session in self.sessions  # By one that has no record yet.
        return self._enter(rollout)

    def _enter(self, rollout: CachedRollout) -> AbstractContextManager[CachedRollout]:
        self.rollouts[rollout.id] = rollout
        if rollout.session and not rollout.replaced:
            self.sessions[rollout.session] = rollout
        self._measure(rollout)
        return self.pinned(rollout)

    def show(self, rollout: CachedRollout) -> None:
        """Let prompts find it, as its session's latest rollout or as an earlier one."""
        if rollout.state is not State.GONE:
            rollout.tree.state = "superseded" if rollout.replaced else "current"

    def index(self, rollout: CachedRollout, new: NewTurn) -> None:
        # The forest's copy shares its long parts with other turns.
        rollout.turns[new.turn.id] = self.forest.add(rollout.tree, new).turn

    def apply(self, rollout: CachedRollout, record: Record, stamp: int, new: NewTurn | None = None) -> None:
        """`new` is a turn record's turn, with its spellings."""
        if rollout.state is State.GONE:
            return
        if isinstance(record, ScoresRecord):  # Only readers need the values, and they read the store.
            record = replace(record, scores=NO_SCORES)
        apply(rollout, record, stamp)
        if isinstance(record, TurnRecord):
            self.index(rollout, new or NewTurn(record.turn, record.prompt_text))
        else:
            self._measure(rollout)

    def _measure(self, rollout: CachedRollout) -> None:
        size, setup = ROLLOUT_BYTES, rollout.setup
        for reward in rollout.rewards.values():
            size += REWARD_BYTES + len(reward.metadata) + sum(100 + len(name) for name in reward.parts or ())
        if rollout.was_opened:
            size += REWARD_BYTES + len(setup.metadata) + len(setup.sampling) + len(setup.template_arguments)
        self._own_bytes += size - rollout.size
        rollout.size = size

    def drop(self, rollout: CachedRollout) -> None:
        """Requests in flight that belong to it see that it is gone, and record nothing."""
        if rollout.state is State.GONE:
            return
        rollout.state = State.GONE
        rollout.turns = {}
        self._leave_line(rollout)
        del self.rollouts[rollout.id]
        if self.sessions.get(rollout.session) is rollout:
            del self.sessions[rollout.session]
        self._own_bytes -= rollout.size
        self.forest.remove(rollout.tree)

    def _evict(self) -> None:
        while self.bytes_used > self.max_bytes and (self._ended or self._open):
            rollout = next(iter((self._ended or self._open).values()))
            self.evicted.update(rollouts=1, turns=len(rollout.turns))
            if self.on_evict:
                self.on_evict(rollout)
            self.drop(rollout)
