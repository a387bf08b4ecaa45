"""What is recorded: turns, rewards and the rollouts that they belong to.

The store writes these structs by field name, so a field may be added, with a default, but never renamed.
"""

import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Literal

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from numpy.typing import NDArray

ID_BYTES = 4

# How a prompt took up its parent's reply: all that was shown, with the end cut off, or changed some other way.
Link = Literal["whole", "cut", "branch"]
# What a trainer may want to know of a turn. The manual explains each.
Flag = Literal["malformed_call", "continuation_refused", "forked", "image_left_out", "instructions_changed"]


def pack_ids(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def unpack_ids(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // ID_BYTES}I", packed)


def pack_logprobs(logprobs: Sequence[float]) -> bytes:
    """Four bytes each when that loses nothing, as with an engine's own, else eight. NaN marks an untrainable token."""
    wide = struct.pack(f"<{len(logprobs)}d", *logprobs)
    narrow = np.frombuffer(wide, "<f8").astype("<f4")
    if narrow.astype("<f8").tobytes() == wide:
        return narrow.tobytes()
    return wide


class Span(Struct, frozen=True, gc=False, array_like=True):
    """The sampled tokens `start:end` of one turn came from one weight version, or from a range of them."""

    version: str  # The oldest that is possible.
    epoch: int
    start: int
    end: int
    through: str = ""  # The newest that is possible, if the worker could not vouch for `version`.

    @property
    def newest(self) -> str:
        return self.through or self.version


class Shown(Struct, frozen=True, gc=False, array_like=True):
    """How a reply's text relates to its tokens. Those after the first `tokens` are its hidden tail."""

    tokens: int
    hides_specials: bool = False
    strips_space: bool = False


class Turn(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    """One generation. Its prompt is the parent's prompt, `kept` of the parent's sampled tokens, and `context`."""

    id: int
    asked: int  # Orders requests, as `id` orders replies.
    parent: int = 0
    kept: int = 0
    link: Link = "whole"
    fork: str = ""  # Why the prompt left the recorded history, if it did.
    start: int  # The prompt's length in tokens.
    own_context: bytes = field(name="context")  # What follows the part that is borrowed, as `sharing` explains.
    sampled: bytes
    logprobs: bytes
    spans: tuple[Span, ...]
    shown: Shown
    finish: str
    params: bytes = b"{}"
    logprobs_mode: str = "tempered"
    worker: str = ""
    rank: int | None = None
    adapter: str = ""
    media: tuple[str, ...] = ()
    choice: bool = False  # One of several replies to a single call.
    retry: bool = False  # The client asked again, so it never got an earlier reply to this request.
    model: str = ""  # As the client named it.
    agent: str = ""
    flags: tuple[str, ...] = ()
    own_unexpanded: bytes = field(default=b"", name="unexpanded")
    borrowed: int = 0  # In bytes, of the lender's context,
    borrowed_unexpanded: int = 0  # and of its `unexpanded`.
    lender_id: int = 0
    lender: "Turn | None" = None  # Only in memory: see `unlinked`.
    experts: bytes = b""  # Routed experts, from position `experts_start` up to the last token.
    experts_start: int = 0
    top_p_ids: bytes = b""  # The tokens that top-p left to choose from, for one sampled token after another,
    top_p_offsets: bytes = b""  # and where each one's begin. There is one more offset than sampled tokens.
    tag: bytes = b""  # A second name to find the turn by,
    note: bytes = b""  # and what whoever named it wants back with it.

    def __repr__(self) -> str:
        return f"Turn({self.id})"

    @property
    def context(self) -> bytes:
        if not self.borrowed:
            return self.own_context
        return self._joined(lambda turn: (turn.borrowed, turn.own_context))

    @property
    def unexpanded(self) -> bytes:
        """Its context before the worker expanded the media placeholders in it. Empty if there were none."""
        if not self.borrowed_unexpanded:
            return self.own_unexpanded
        return self._joined(lambda turn: (turn.borrowed_unexpanded, turn.own_unexpanded))

    def _joined(self, parts_of: Callable[["Turn"], tuple[int, bytes]]) -> bytes:
        wanted, own = parts_of(self)
        pieces = [own] if own else []
        turn = self
        while wanted:
            assert turn.lender is not None
            turn = turn.lender
            borrowed, own = parts_of(turn)
            if borrowed < wanted:
                pieces.append(own[: wanted - borrowed])
                wanted = borrowed
        return b"".join(pieces[::-1])

    def unlinked(self) -> "Turn":
        """For encoding, where only the lender's id belongs."""
        return replace(self, lender=None) if self.lender else self

    def linked(self, turns: dict[int, "Turn"]) -> "Turn":
        return replace(self, lender=turns[self.lender_id]) if self.lender_id else self

    def flagged(self, flag: str) -> "Turn":
        return self if flag in self.flags else replace(self, flags=(*self.flags, flag))

    @property
    def length(self) -> int:
        return len(self.sampled) // ID_BYTES

    @property
    def end(self) -> int:
        return self.start + self.length

    def sampled_ids(self, start: int = 0, end: int | None = None) -> tuple[int, ...]:
        if end is None:
            end = self.length
        return unpack_ids(self.sampled[start * ID_BYTES : end * ID_BYTES])

    def sampled_logprobs(self) -> NDArray[np.floating[Any]]:
        if len(self.logprobs) == len(self.sampled):
            return np.frombuffer(self.logprobs, "<f4")
        return np.frombuffer(self.logprobs, "<f8")


# Turns from the root down, each with the number of its sampled tokens that the path keeps.
Path = list[tuple[Turn, int]]


class PromptText(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """The new part of a text prompt, as the client wrote it.

    It follows the first `borrowed` bytes of the lender's whole prompt, if any. Else it follows the parent's shown reply
    if `after_reply`, and otherwise the parent's prompt.
    """

    after_reply: bool
    text: bytes
    borrowed: int = 0


GroupId = str | int | None


class Reward(Struct, frozen=True, gc=False):
    value: float
    group_id: GroupId = None
    metadata: bytes = b"null"  # JSON.
    train: bool = True
    failed: bool = False  # The episode ended without a reward, so `value` means nothing.


class Setup(Struct, frozen=True, gc=False, omit_defaults=True):
    """What a trainer said of a session when it opened it."""

    group_id: GroupId = None
    metadata: bytes = b"null"  # JSON.
    train: bool = True
    sampling: bytes = b"{}"  # JSON.
    history: str = ""
    key: bytes = b""  # A digest.


NO_SETUP = Setup()
# The key of a reward given to a whole session rather than to one of its turns.
WHOLE_ROLLOUT = 0


def labels_of(rewards: dict[int, Reward], setup: Setup) -> Reward | Setup:
    """Whichever last gave a rollout's `group_id`, `metadata` and `train`."""
    return next(reversed(rewards.values()), None) or setup


class Rollout(Struct):
    """One use of a session, or one tree of turns without a session. Turns and rewards are by turn id, oldest first."""

    id: int
    session: str
    turns: dict[int, Turn]
    rewards: dict[int, Reward]
    finished: int = 0  # Orders first rewards; 0 until there is one.
    setup: Setup = NO_SETUP
    replaced: bool = False  # Its session's id has been used again.

    @property
    def labels(self) -> Reward | Setup:
        return labels_of(self.rewards, self.setup)

    @property
    def failed(self) -> bool:
        return bool(self.rewards) and all(reward.failed for reward in self.rewards.values())

    def reward_of(self, turn: int) -> Reward | None:
        """A leaf's own reward, else the session's, else the latest that another branch got."""
        rewards = (self.rewards.get(turn), self.rewards.get(WHOLE_ROLLOUT))
        for reward in chain(rewards, reversed(self.rewards.values())):
            if reward is not None and not reward.failed:
                return reward
        return None

    def unlinked(self) -> "Rollout":
        return replace(self, turns={key: turn.unlinked() for key, turn in self.turns.items()})

    def link(self) -> None:
        for key, turn in self.turns.items():
            self.turns[key] = turn.linked(self.turns)

    def path_to(self, leaf: Turn) -> Path:
        path = [(leaf, leaf.length)]
        turn = leaf
        while turn.parent:
            parent = self.turns[turn.parent]
            path.append((parent, turn.kept))
            turn = parent
        return path[::-1]
