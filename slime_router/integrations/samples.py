"""slime's and miles' samples, made of a session's rows."""

import copy
from importlib import import_module
from itertools import pairwise
from typing import Any, ClassVar, SupportsFloat
from weakref import WeakValueDictionary

import numpy as np

from slime_router.client import Row
from slime_router.integrations import settings
from slime_router.training.shapes import Shaper
from slime_router.training.whole_rows import with_lists

SESSION = "slime_router_session"  # In a sample's metadata, as are the next two.
REPORTED = "slime_router_reported"
TAKES_LOWEST = "slime_router_takes_lowest"  # Its reward is 0 or its group's lowest, whichever is lower.
FILLED = ("tokens", "response", "response_length", "loss_mask", "rollout_log_probs", "weight_versions",
          "rollout_routed_experts", "rollout_top_p_token_ids", "rollout_top_p_token_offsets", "rollout_topk_token_ids",
          "rollout_topk_log_probs", "teacher_log_probs")  # fmt: skip


def has_failed(sample: Any) -> bool:
    return SESSION in sample.metadata and sample.status.value == "failed"


def with_lowest_rewards(samples: list[Any], rewards: list[float]) -> list[float]:
    lowest: dict[Any, float] = {}
    for sample, reward in zip(samples, rewards, strict=True):
        if not has_failed(sample):
            lowest[sample.group_index] = min(lowest.get(sample.group_index, reward), reward)
    return [
        lowest[sample.group_index] if sample.metadata.get(TAKES_LOWEST) and not has_failed(sample) else reward
        for sample, reward in zip(samples, rewards, strict=True)
    ]


def set_status(sample: Any, status: str) -> None:
    sample.status = type(sample.status)(status)


class Branches(list[Any]):
    """A rollout's samples, even if it has only one: the trainers flatten a step by the shape of its first rollout.

    Their filters, reward models and partial rollouts take a rollout for one sample, so this answers as its first.
    """

    _peers: "Peers | None" = None

    @property
    def index(self) -> Any:
        return self[0].index

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        for sample in self:
            setattr(sample, name, [0] * sample.response_length if name == "loss_mask" else value)
        if name == "reward" and self._peers:
            self._peers.level()


class Peers:
    """The finished rollouts of one group. It lives for as long as any of its members is held."""

    _by_group: ClassVar[WeakValueDictionary[int, "Peers"]] = WeakValueDictionary()

    def __init__(self) -> None:
        self._members: dict[int, list[Any]] = {}

    @classmethod
    def of(cls, sample: Any) -> "Peers":
        peers = cls() if sample.group_index is None else cls._by_group.setdefault(sample.group_index, cls())
        peers._members.pop(sample.index, None)  # It is being run again.
        return peers

    def add(self, branches: Branches) -> Branches:
        vars(branches)["_peers"] = self
        self._members[branches.index] = list(branches)
        self.level()
        return branches

    def level(self) -> None:
        """A stand-in takes the reward of a real member, so that a filter sees no spread that the real ones lack."""
        rewarded = [samples[0] for samples in self._members.values() if samples[0].reward is not None]
        real = next((sample for sample in rewarded if not has_failed(sample)), None)
        if real is not None:
            for sample in filter(has_failed, rewarded):
                sample.reward = real.reward


def branch_of(args: Any, sample: Any, row: Row, *, with_masks: bool) -> Any:
    branch = copy.copy(sample)
    flags = sorted({flag for turn in row["turns"] for flag in turn["flags"]})
    branch.metadata = sample.metadata | {"flags": flags, "outcome": row["outcome"]}
    shaper = Shaper(experts_top_k=getattr(args, "moe_router_topk", None), needs_masks=False)
    listed = with_lists(row)
    shaped = shaper.slime(
        listed | {"reward": 0.0, "teacher_logp": listed.get("teacher_logp") or None}, sample.group_index
    )
    for name in FILLED:
        if shaped.get(name) is not None:
            setattr(branch, name, shaped[name])
    branch.rollout_id, branch.multimodal_train_inputs = sample.index, None
    overflowed = row["outcome"] == "overflow" or "continuation_refused" in row["turns"][-1]["flags"]
    set_status(branch, "truncated" if overflowed else row["status"])
    if hasattr(settings.types_of(sample), "WeightVersionsPerCall"):
        branch.weight_versions = _versions_per_call(settings.types_of(sample), row)
    if with_masks:
        _add_sampling_mask(branch)
    return branch


def _versions_per_call(types: Any, row: Row) -> list[Any]:
    def spans_in(start: int, end: int) -> list[Any]:
        within = (
            (span["version"], max(span["start"], start), min(span["end"], end)) for span in row["weight_versions"]
        )
        return [types.WeightVersionSpan(version, first, last) for version, first, last in within if first < last]

    return [types.WeightVersionsPerCall(spans_in(turn["start"], turn["end"])) for turn in row["turns"]]


def _add_sampling_mask(sample: Any) -> None:
    """miles wants a set for every token, so one that does not train is alone in its own."""
    bounds = pairwise(sample.rollout_top_p_token_offsets)
    placed = zip(sample.tokens[-sample.response_length :], bounds, strict=True)
    sets = [sample.rollout_top_p_token_ids[start:end] or [token] for token, (start, end) in placed]
    sample.rollout_sampling_mask = import_module("miles.utils.sampling_mask").RolloutSamplingMask.from_mask_list(sets)


def stand_in(args: Any, sample: Any, *, with_masks: bool) -> Any:
    """A sample for an episode that failed. A group must keep its size, so this is one token that does not train."""
    sample = copy.copy(sample)
    sample.metadata = sample.metadata | {"flags": [], "outcome": "failed"}
    sample.tokens, sample.response, sample.response_length = [0, 0], "", 1
    sample.loss_mask, sample.rollout_log_probs, sample.remove_sample = [0], [0.0], True
    sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets = [], [0, 0]
    sample.weight_versions, sample.multimodal_train_inputs, sample.rollout_id = [], None, sample.index
    if getattr(args, "use_rollout_routing_replay", False):  # slime takes experts that are all 0 for a fault.
        experts = np.arange(args.moe_router_topk, dtype=np.int32)
        sample.rollout_routed_experts = np.tile(experts, (1, args.num_layers, 1))
    if getattr(args, "use_score_centering", False):
        count = args.score_centering_top_k
        sample.rollout_topk_token_ids = [list(range(count))]
        sample.rollout_topk_log_probs = [[-float(np.log(count))] * count]
    if settings.setting(args, "teacher"):
        sample.teacher_log_probs = [0.0]
    if with_masks:
        _add_sampling_mask(sample)
    set_status(sample, "failed")
    return sample


def reward_fields(reward: Any, key: str | None) -> dict[str, Any]:
    """The fields for `POST /rewards`. Empty for a reward that is no number, as a teacher's reply is not."""
    parts = None
    if isinstance(reward, dict):
        parts = {name: value for name, value in reward.items() if isinstance(value, int | float)}
        reward = reward.get(key)
    if not isinstance(reward, SupportsFloat):
        return {}
    return {"reward": float(reward)} | ({"parts": {name: float(one) for name, one in parts.items()}} if parts else {})
