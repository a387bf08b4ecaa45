"""Hooks for slime, each named by one of its flags. The manual's page on slime lists them."""

import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from statistics import fmean
from typing import Any

import httpx

from slime_router.client import Client
from slime_router.errors import RouterError
from slime_router.generation import Json
from slime_router.integrations.episodes import SESSION, play, router_url, setting
from slime_router.rollouts.groups.advantages import advantages

__all__ = ["generate", "group_baseline", "report", "report_evaluation"]

logger = logging.getLogger(__name__)

SCALED = ("grpo", "gspo", "cispo")
CENTRED = (*SCALED, "reinforce_plus_plus_baseline")
REWARDS_AT_ONCE = 32  # Each may carry a long trajectory's tokens.
REPORT_SECONDS = 60


async def generate(args: Any, sample: Any, sampling_params: Json, evaluation: bool = False) -> Any:
    """Run `agent(base_url, key, sample)` in a session of its own. It may return the reward."""

    def is_aborted() -> bool:
        trainer = type(sample).__module__.partition(".")[0]
        module = sys.modules.get(f"{trainer}.rollout.sglang_rollout")
        return module is not None and bool(module.GenerateState(args).aborted)

    return await play(args, sample, sampling_params, evaluation, is_aborted)


def group_baseline(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """The trainer's own rewards and advantages, but with groups found by name, and each rollout counted once."""
    rewards = [sample.get_reward_value(args) for sample in samples]
    if args.advantage_estimator not in CENTRED or not args.rewards_normalization:
        return rewards, rewards
    groups: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, sample in enumerate(samples):
        if not _has_failed(sample):
            groups[sample.group_index][_rollout_of(sample)].append(place)
    normalize = args.advantage_estimator in SCALED and args.grpo_std_normalization
    by_place = [0.0] * len(samples)
    for rollouts in groups.values():
        places = list(rollouts.values())
        found = advantages([[rewards[place] for place in own] for own in places], normalize=normalize)
        for place, advantage in zip(chain(*places), chain(*found), strict=True):
            by_place[place] = advantage
    return rewards, by_place


def report(args: Any, groups: list[Any], data_source: Any = None) -> None:
    """Tell the router a step's rewards and groups."""
    _post(args, _rewards(args, groups, args.reward_key, {}))


def report_evaluation(step: int, args: Any, data: Json, extra_metrics: Any = None) -> bool:
    """Tell the router an evaluation's rewards, and that its rollouts must not train. The trainer still logs it."""
    for dataset, results in data.items():
        labels = {"train": False, "metadata": {"dataset": dataset, "step": step}}
        _post(args, _rewards(args, results.get("samples") or (), args.eval_reward_key or args.reward_key, labels))
    return False


def _has_failed(sample: Any) -> bool:
    return SESSION in sample.metadata and sample.status.value == "failed"


def _rollout_of(sample: Any) -> Any:
    if SESSION in sample.metadata:
        return sample.metadata[SESSION]
    return id(sample) if sample.rollout_id is None else (sample.rollout_id,)


def _flat(samples: Iterable[Any]) -> Iterator[Any]:
    for sample in samples:
        yield from _flat(sample) if isinstance(sample, list) else [sample]


def _rewards(args: Any, samples: Iterable[Any], reward_key: str | None, labels: Json) -> Iterator[Json]:
    """An agent's rollout is named by its session, and a stock one by its tokens."""
    sessions = defaultdict(list)
    for sample in _flat(samples):
        if sample.reward is None:
            continue
        reward = sample.reward[reward_key] if reward_key else sample.reward
        given = {"group_id": sample.group_index, "reward": reward, "metadata": {"index": sample.index}} | labels
        given["delivered"] = True  # The trainer has the tokens, so the router need not keep them for it.
        if SESSION in sample.metadata:
            sessions[sample.metadata[SESSION]].append((sample, given))
        elif getattr(args, "router_policy", None) == "consistent_hashing":  # Only then does slime send its session.
            yield given | {"tokens": sample.tokens, "session_id": sample.session_id}
        else:
            yield given | {"tokens": sample.tokens}
    for session, branches in sessions.items():
        sample, given = branches[0]
        if _has_failed(sample):
            yield given | {"session_id": session, "reward": None, "failed": True}
        else:
            yield given | {"session_id": session, "reward": fmean(one["reward"] for _, one in branches)}


def _post(args: Any, rewards: Iterable[Json]) -> None:
    """The trainer has its samples already, so a failure here must not end its run."""
    waiting = list(rewards)
    with Client(router_url(args), api_key=setting(args, "admin_key"), timeout=REPORT_SECONDS) as client:
        for first in range(0, len(waiting), REWARDS_AT_ONCE):
            try:
                client.rewards(waiting[first : first + REWARDS_AT_ONCE])
            except RouterError as error:
                logger.warning("the router did not take all rewards: %s", error)
            except httpx.TransportError as error:
                logger.warning("%d rewards did not reach the router: %r", len(waiting) - first, error)
                return
