"""A rollout, and what a trainer says of it. Only `records.apply` changes one.

The store writes `Reward` and `Setup` by field name, so a field may be added, with a default, but never renamed.
"""

from enum import StrEnum
from itertools import chain
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from radix.tree import Tree
from radix.turn import Path, Turn
from slime_router.core.rows import Outcome

GroupId = str | int | None
# Why its latest request got no reply: the prompt was too long, or a worker or the router let it down.
LastError = Literal["", "overflow", "infrastructure"]
Fault = Literal["policy", "infrastructure", "unknown"]

AS_OPENED = b""  # In place of a reward's metadata: the metadata that its session was opened with.


class State(StrEnum):
    """How an episode stands. One that failed or timed out may have a reward all the same."""

    OPEN = "open"
    REWARDED = "rewarded"
    FAILED = "failed"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"  # Its group was complete without it.
    DELETED = "deleted"  # Only requests that were in flight see this.


class Reward(Struct, frozen=True, gc=False, omit_defaults=True):
    value: float
    group_id: GroupId = None
    metadata: bytes = b"null"  # JSON.
    train: bool = True
    failed: bool = False  # The episode ended without a reward, so only the labels count.
    parts: dict[str, float] | None = None
    at_most_lowest: bool = False  # A reader gets its group's lowest reward instead, if that is lower.


class Declaration(Struct, frozen=True, gc=False, array_like=True):
    """A group that a trainer began with `PUT /groups/{id}`."""

    id: int
    size: int
    sessions: int  # `size` and the spares.


class Setup(Struct, frozen=True, gc=False, omit_defaults=True):
    """What a trainer said of a session when it opened it."""

    group_id: GroupId = None
    metadata: bytes = b"null"  # JSON.
    train: bool = True
    sampling: bytes = b"{}"  # JSON.
    history: str = ""
    key: bytes = b""  # The digest of its agent's key,
    owner: bytes = b""  # and of its owner's.
    declared: Declaration | None = None
    timeout: float | None = None
    timeout_reward: float | None = None
    max_length: int | None = None
    max_response_length: int | None = None
    templated_prompt: bool = False
    adapter: str | None = None
    template_arguments: bytes = b"{}"  # JSON.
    routed_experts: bool = False
    sampling_mask: bool = False
    top_logprobs: int = 0
    train_model: str | None = None
    train_constrained: bool = False
    teacher: str | None = None
    teacher_top_k: int = 0


class TurnScores(Struct, frozen=True, gc=False, array_like=True):
    """What a teacher makes of a turn's first tokens: all that a row can have, or none if it refused the turn."""

    logprobs: bytes = b""  # float32.
    top_ids: bytes = b""  # Equally many for each token,
    top_logprobs: bytes = b""  # with these.


NO_SETUP = Setup()
# The key of a reward given to a whole session rather than to one of its turns.
WHOLE_ROLLOUT = 0


class Rollout(Tree, gc=False, eq=False, kw_only=True):
    """One use of a session, or one tree of turns without a session. Rewards and scores are by turn id."""

    state: State = State.OPEN
    setup: Setup = NO_SETUP
    opened_under: tuple[str, int] | None = None  # The fleet's weight version at the time, and its epoch.
    rewards: dict[int, Reward] = field(default_factory=dict)  # The latest comes last.
    last_reward: Reward | None = None  # Also if it was a failure.
    scores: dict[int, TurnScores] = field(default_factory=dict)  # In the cache they are all empty.
    changed: int = 0  # The stamp of its latest record; 0 while the store does not know it.
    delivered: bool = False  # A reward has said that the trainer has its tokens.
    last_error: LastError = ""
    # The next two are readings of `Deadlines.now`.
    deadline: float | None = None
    suspended_at: float | None = None

    @property
    def labels(self) -> Reward | Setup:
        """Whichever last gave its `group_id`, `metadata` and `train`."""
        return self.last_reward or self.setup

    @property
    def name(self) -> str:
        """What a message calls this rollout."""
        return f"session {self.session!r:.80}" if self.session else f"rollout {self.id:x}"

    @property
    def was_opened(self) -> bool:
        return bool(self.setup.key)

    @property
    def failed(self) -> bool:
        """Whether it ended without a reward."""
        return bool(self.finished) and not self.rewards

    @property
    def unscored(self) -> set[int]:
        """The turns that wait for its teacher."""
        return self.turns.keys() - self.scores.keys() if self.setup.teacher and not self.failed else set()

    @property
    def awaits_teacher(self) -> bool:
        """Whether it has its reward, but readers may not have it yet."""
        # Up to format 3 a turn could follow the reward, and no reader waited for its scores.
        return any(turn < self.finished for turn in self.unscored)

    @property
    def is_suspended(self) -> bool:
        return self.suspended_at is not None

    @property
    def is_cut_off(self) -> bool:
        """Whether its generations must stop, and its key opens nothing any more."""
        return self.state not in (State.OPEN, State.REWARDED)

    @property
    def stops_generations(self) -> bool:
        """What waits in a suspended rollout that has been replaced would wait for ever."""
        return self.is_cut_off or (self.replaced and self.is_suspended)

    @property
    def outcome(self) -> Outcome | None:
        if not self.finished:
            return None
        if self.state is State.TIMEOUT:
            return "timeout"
        if self.last_error == "overflow":
            return "overflow"
        return "failed" if self.failed else "rewarded"

    @property
    def fault(self) -> Fault:
        """Whose fault it would be, if its agent gave up now."""
        last = next(reversed(self.turns.values()), None)
        if self.last_error == "infrastructure":
            return "infrastructure"
        if last is None:
            return "unknown"
        if self.last_error == "overflow" or last.finish == "length" or "malformed_call" in last.flags:
            return "policy"
        if last.finish == "abort" and "client_left" not in last.flags:
            return "infrastructure"
        return "unknown"

    def reward_of(self, turn: int) -> Reward | None:
        """A leaf's own reward, else the session's, else the latest that another turn got."""
        rewards = (self.rewards.get(turn), self.rewards.get(WHOLE_ROLLOUT))
        return next(filter(None, chain(rewards, reversed(self.rewards.values()))), None)

    @property
    def takes_lowest(self) -> bool:
        return any(reward.at_most_lowest for reward in self.rewards.values())

    def with_lowest(self, lowest: float) -> "Rollout":
        """As a reader gets it, given its group's lowest reward."""
        own = self.rewards.items()
        lowered = {turn: replace(one, value=lowest) for turn, one in own if one.at_most_lowest and lowest < one.value}
        return replace(self, rewards=self.rewards | lowered)

    def unlinked(self) -> "Rollout":
        """A copy for sending to another shard, where `linked` undoes it."""
        return replace(self, turns={key: turn.unlinked() for key, turn in self.turns.items()})

    def linked(self) -> "Rollout":
        turns: dict[int, Turn] = {}
        for key, turn in self.turns.items():
            turns[key] = turn.linked(turns)
        return replace(self, turns=turns)

    def path_to(self, leaf: Turn) -> Path:
        path = [(leaf, leaf.length)]
        turn = leaf
        while turn.parent:
            parent = self.turns[turn.parent]
            path.append((parent, turn.kept))
            turn = parent
        return path[::-1]


def rollout_of(tree: Tree) -> Rollout:
    """Every tree in a router's forest is a rollout."""
    assert isinstance(tree, Rollout)
    return tree


def name_of(group_id: GroupId) -> str | None:
    """`7` and `"7"` name the same group."""
    return None if group_id is None else str(group_id)
