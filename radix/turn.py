"""A turn: one generation, and its place among the others.

The store writes these structs by field name, so a field may be added, with a default, but keeps its stored name.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace
from numpy.typing import NDArray

ID_BYTES = 4
DEFAULT_VERSION = "default"  # Of weights that nobody has named.

# How a prompt took up its parent's reply: all that was shown, with the end cut off, or changed some other way.
Link = Literal["whole", "cut", "branch"]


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
    kv_version: str = ""  # Other weights, whose KV may have been read.
    adapter_load: int = 0  # How many adapters had been loaded: up to its own, or for the base model up to then.

    @property
    def newest(self) -> str:
        return self.through or self.version


class Shown(Struct, frozen=True, gc=False, array_like=True):
    """How a reply's text relates to its tokens. Those after the first `tokens` are its hidden tail."""

    tokens: int
    hides_specials: bool = False
    strips_space: bool = False


class PackedColumn(Struct, frozen=True, gc=False, array_like=True):
    """A list of numbers for each sampled token."""

    kind: str  # A numpy type.
    values: bytes  # Those of one token after another,
    offsets: bytes  # and where each token's begin. There is one more offset than sampled tokens.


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
    names_another_model: bool = False  # That is none of the policy's own names.
    agent: str = ""
    flags: tuple[str, ...] = ()
    own_unexpanded: bytes = field(default=b"", name="unexpanded")
    borrowed: int = 0  # In bytes, of the source's context,
    borrowed_unexpanded: int = 0  # and of its `unexpanded`.
    source_id: int = field(default=0, name="lender_id")
    source: "Turn | None" = None  # Only in memory: see `unlinked`.
    experts: bytes = b""  # Routed experts, from position `experts_start` up to the last token.
    experts_start: int = 0
    experts_kind: str = "<i4"  # A numpy type.
    columns: dict[str, PackedColumn] | None = None  # Further per-token fields, by name.
    layers: bytes = b""  # JSON, if the model has layers that do not see the whole context through attention.
    tag: bytes = b""  # A second name to find the turn by,
    note: bytes = b""  # and what whoever named it wants back with it.
    chat: bytes = b""  # The messages that it adds, if it is a chat's.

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
            assert turn.source is not None
            turn = turn.source
            borrowed, own = parts_of(turn)
            if borrowed < wanted:
                pieces.append(own[: wanted - borrowed])
                wanted = borrowed
        return b"".join(pieces[::-1])

    def unlinked(self) -> "Turn":
        """A copy for encoding, where only the source's id belongs."""
        return replace(self, source=None) if self.source else self

    def linked(self, turns: dict[int, "Turn"]) -> "Turn":
        return replace(self, source=turns[self.source_id]) if self.source_id else self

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

    It follows the first `borrowed` bytes of the source's whole prompt, if any. Else it follows the parent's shown reply
    if `after_reply`, and otherwise the parent's prompt.
    """

    after_reply: bool
    text: bytes
    borrowed: int = 0
