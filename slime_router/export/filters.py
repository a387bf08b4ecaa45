"""Which rollouts and rows a reader wants, and in what shape."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from radix.trajectory import Status, flags_of
from radix.turn import Path, Reward, Rollout, Setup, Turn

Layout = Literal["flat", "tree"]
METADATA = "metadata."


class Filter(Struct, frozen=True, kw_only=True, omit_defaults=True):
    session_id: str | None = None
    group_id: str | None = None
    metadata: dict[str, str] = {}
    train: bool | None = None  # Unless it is given, a session that is asked for by name may be either.
    status: tuple[Status, ...] = ()  # Empty for all.
    rewarded: bool = False
    model: str | None = None
    agent: str | None = None  # Empty for the turns that name none.
    flag: tuple[str, ...] = ()
    without_flag: tuple[str, ...] = ()
    min_version: str | None = None
    max_staleness: int | None = None
    mask_stale: bool = False  # Mask the tokens that are too old, instead of dropping their trajectory.
    per_turn: bool = False
    routed_experts: bool = False
    text: bool = False
    top_p: bool = False
    layout: Layout = "flat"

    @property
    def judges_age(self) -> bool:
        return self.min_version is not None or self.max_staleness is not None

    def as_query(self) -> dict[str, Any]:
        query: dict[str, Any] = msgspec.to_builtins(self)
        metadata = query.pop("metadata", {})
        return query | {METADATA + key: value for key, value in metadata.items()}

    def wants_kind(self, train: bool) -> bool:
        if self.train is None:
            return train or self.session_id is not None
        return train == self.train

    def wants_rollout(self, rollout: Rollout) -> bool:
        if self.session_id is None:
            return self.wants_kind(rollout.labels.train) and not rollout.failed
        return self.session_id == rollout.session and self.wants_kind(rollout.labels.train)

    def wants_labels(self, labels: Reward | Setup) -> bool:
        if self.group_id is not None and (labels.group_id is None or str(labels.group_id) != self.group_id):
            return False
        if not self.metadata:
            return True
        metadata = msgspec.json.decode(labels.metadata)
        return all(metadata_has(metadata, key, text) for key, text in self.metadata.items())

    def wants_turn(self, turn: Turn) -> bool:
        return self.model in (None, turn.model) and self.agent in (None, turn.agent)

    def wants_path(self, path: Path) -> bool:
        if not any(self.wants_turn(turn) for turn, _ in path):
            return False
        if not self.flag and not self.without_flag:
            return True
        flags = {flag for turn, _ in path for flag in flags_of(turn)}
        return flags.issuperset(self.flag) and flags.isdisjoint(self.without_flag)


def _value_at(metadata: Any, key: str) -> Any:
    """A key with dots also names a value inside another."""
    if not isinstance(metadata, dict):
        return None
    if key in metadata or "." not in key:
        return metadata.get(key)
    outer, _, inner = key.partition(".")
    return _value_at(metadata.get(outer), inner)


def metadata_has(metadata: Any, key: str, text: str) -> bool:
    value = _value_at(metadata, key)
    if isinstance(value, str):
        return value == text
    try:
        return bool(value == msgspec.json.decode(text.lower()))
    except (ValueError, RecursionError):
        return False
