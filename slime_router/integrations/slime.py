"""Hooks for slime, each named by one of its flags. The manual's page on slime lists them."""

import asyncio
import logging
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from slime_router.client import Client
from slime_router.core.advantages import advantages
from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json
from slime_router.integrations.branches import TrainerCall
from slime_router.integrations.connection import OWNER_KEY
from slime_router.integrations.episodes import play
from slime_router.integrations.from_runner import take_step
from slime_router.integrations.samples import REPORTED, SESSION, has_failed, reward_fields, with_lowest_rewards
from slime_router.integrations.settings import SCALED, group_name, router_url, setting, takes_baselines, trainer_of

__all__ = ["generate", "generate_rollout", "group_baseline", "report", "report_evaluation"]

logger = logging.getLogger(__name__)

REWARDS_AT_ONCE = 32  # Each may carry a long trajectory's tokens.
REPORT_SECONDS = 60


async def generate(args: Any, sample: Any, sampling_params: Json, evaluation: bool = False) -> Any:
    """Play one episode of the agent that the settings name."""

    def state() -> Any:
        module = sys.modules.get(f"{trainer}.rollout.sglang_rollout")
        return module and module.GenerateState(args)

    trainer = trainer_of(sample[0] if isinstance(sample, list) else sample)
    return await play(TrainerCall(args, sampling_params, evaluation, state), sample)


def generate_rollout(args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> Any:
    """Take a step's groups from a running `slime-router run`."""
    return asyncio.run(take_step("slime", args, rollout_id, data_source))


def group_baseline(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """The trainer's own rewards and advantages, but with groups found by name, and each rollout counted once."""
    # A reward model of groups scores after `generate`, and the asynchronous rollouts call no other hook.
    _post(args, _rewards(args, (one for one in samples if SESSION in one.metadata), args.reward_key, {}))
    rewards = with_lowest_rewards(samples, [sample.get_reward_value(args) for sample in samples])
    if not takes_baselines(args):
        return rewards, rewards
    groups: dict[Any, dict[Any, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, sample in enumerate(samples):
        if not has_failed(sample):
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


def _rollout_of(sample: Any) -> Any:
    if SESSION in sample.metadata:
        return sample.metadata[SESSION]
    return id(sample) if sample.rollout_id is None else (sample.rollout_id,)


def _flat(samples: Iterable[Any]) -> Iterator[Any]:
    for sample in samples:
        yield from _flat(sample) if isinstance(sample, list) else [sample]


def _rewards(args: Any, samples: Iterable[Any], reward_key: str | None, labels: Json) -> Iterator[Json]:
    """An agent's rollout is named by its session, and a stock one by its tokens."""
    by_session: dict[str, list[Any]] = defaultdict(list)
    for sample in _flat(samples):
        if SESSION in sample.metadata:
            by_session[sample.metadata[SESSION]].append(sample)
        elif given := _reward(sample, reward_key, labels):
            # Only under this policy does slime send its session.
            if getattr(args, "router_policy", None) == "consistent_hashing":
                given["session_id"] = sample.session_id
            yield given | {"tokens": sample.tokens, "group_id": group_name(sample)}
    for session, (sample, *_) in by_session.items():
        is_news = labels or not sample.metadata.get(REPORTED)
        if is_news and not has_failed(sample) and (given := _reward(sample, reward_key, labels)):
            sample.metadata[REPORTED] = True
            yield given | {"session_id": session, "replace": bool(labels)}


def _reward(sample: Any, reward_key: str | None, labels: Json) -> Json:
    """The trainer has the tokens, so the router need not keep them for it."""
    fields = reward_fields(sample.reward, reward_key)
    if not fields:
        return {}
    return fields | {"metadata": {"index": sample.index}, "delivered": True} | labels


def _post(args: Any, rewards: Iterable[Json]) -> None:
    """The trainer has its samples already, so nothing here may end its run."""
    try:
        waiting = list(rewards)
        if not waiting:
            return
        with Client(
            router_url(args), api_key=setting(args, "admin_key"), timeout=REPORT_SECONDS, owner_key=OWNER_KEY
        ) as client:
            for first in range(0, len(waiting), REWARDS_AT_ONCE):
                try:
                    client.rewards(waiting[first : first + REWARDS_AT_ONCE])
                except RouterError as error:
                    logger.warning("the router did not take all rewards: %s", error)
    except Exception:  # Samples and rewards are the user's own.
        logger.exception("not all rewards reached the router")
