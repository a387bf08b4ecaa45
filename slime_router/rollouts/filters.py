"""Which rollouts and rows a reader wants, and in what shape. The routes, `export` and the viewer share it."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from radix.clock import seconds
from radix.trajectory import spans_of
from radix.turn import Path
from slime_router.core.fields import value_at
from slime_router.core.rows import Status
from slime_router.core.versions import Age
from slime_router.rollouts.model import Reward, Rollout, Setup
from slime_router.rollouts.training import side_calls
from slime_router.rollouts.trajectories import flags_of

Layout = Literal["flat", "tree"]
METADATA = "metadata."


class Filter(Struct, frozen=True, kw_only=True, omit_defaults=True):
    session_id: str | None = None
    group_id: str | None = None
    metadata: dict[str, str] = {}
    train: bool | None = None  # Unless it is given, a session that is asked for by name may be either.
    status: tuple[Status | Literal["failed"], ...] = ()  # Empty for all. Only the viewer lists failed rollouts.
    rewarded: bool = False
    model: str | None = None
    agent: str | None = None  # Empty for the turns that name none.
    flag: tuple[str, ...] = ()
    without_flag: tuple[str, ...] = ()
    min_reward: float | None = None
    max_reward: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    since: float | None = None  # The Unix time of its last turn.
    until: float | None = None
    version: str | None = None  # Some token has it.
    rolled_back: bool | None = None  # Whether weights that were rolled back will do. For groups they will not.
    min_version: str | None = None
    max_staleness: int | None = None
    mask_stale: bool = False  # Mask the tokens that are too old, instead of dropping their trajectory.
    per_turn: bool = False
    routed_experts: bool = False
    text: bool = False
    messages: bool = False
    top_p: bool = False
    top_logprobs: bool = False
    layout: Layout = "flat"

    @property
    def age(self) -> Age | None:
        age = Age(self.min_version, self.max_staleness, self.rolled_back is not False)
        return None if age == Age() else age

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

    def wants_reward(self, reward: Reward | None) -> bool:
        if reward is None:
            return not self.rewarded and self.min_reward is None and self.max_reward is None
        return _is_within(reward.value, self.min_reward, self.max_reward)

    def unwanted_turns(self, rollout: Rollout) -> set[int]:
        """A session's side calls are among them, unless the reader names a model itself."""
        unwanted = side_calls(rollout) if self.model is None else set()
        for turn in rollout.turns.values():
            if self.model not in (None, turn.model) or self.agent not in (None, turn.agent):
                unwanted.add(turn.id)
        return unwanted

    def wants_path(self, path: Path) -> bool:
        last = path[-1][0]
        if not _is_within(last.end, self.min_length, self.max_length):
            return False
        if not _is_within(seconds(last.id), self.since, self.until):
            return False
        if self.version is not None and all(self.version not in (one.version, one.through) for one in spans_of(path)):
            return False
        if not self.flag and not self.without_flag:
            return True
        flags = {flag for turn, _ in path for flag in flags_of(turn)}
        return flags.issuperset(self.flag) and flags.isdisjoint(self.without_flag)


def _is_within(value: float, least: float | None, most: float | None) -> bool:
    return (least is None or value >= least) and (most is None or value <= most)


def metadata_has(metadata: Any, key: str, text: str) -> bool:
    value = value_at(metadata, key)
    if isinstance(value, str):
        return value == text
    try:
        return bool(value == msgspec.json.decode(text.lower()))
    except (ValueError, RecursionError):
        return False
