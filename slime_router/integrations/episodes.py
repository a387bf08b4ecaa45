"""Running an agent for one of slime's or miles' samples, and making samples of what it did."""

import asyncio
import copy
import functools
import logging
import os
import pkgutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slime_router.client import AsyncClient
from slime_router.errors import RouterError
from slime_router.export.shapes import Shaper
from slime_router.generation import Json
from slime_router.web.urls import url_of

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.05
# They shape only a reply's text, which an agent must get as its API promises.
NOT_FORCED = ("no_stop_trim", "skip_special_tokens", "spaces_between_special_tokens")
FILLED = ("tokens", "response", "response_length", "loss_mask", "rollout_log_probs", "weight_versions",
          "rollout_routed_experts", "rollout_top_p_token_ids", "rollout_top_p_token_offsets")  # fmt: skip
SESSION = "slime_router_session"  # In a sample's metadata.


def setting(args: Any, name: str) -> str | None:
    return getattr(args, f"slime_router_{name}", None) or os.environ.get(f"SLIME_ROUTER_{name.upper()}")


def router_url(args: Any) -> str:
    return url_of(args.sglang_router_ip.strip("[]"), args.sglang_router_port)


@functools.lru_cache(maxsize=4)
def _client(url: str, key: str | None, loop: asyncio.AbstractEventLoop) -> AsyncClient:
    return AsyncClient(url, api_key=key)


@dataclass
class Episode:
    session: str
    agent: asyncio.Future[Any]
    was_suspended: bool = False


# By session. Each belongs to a sample in the trainer's buffer of partial rollouts, which bounds them.
_suspended: dict[str, Episode] = {}


class Branches(list[Any]):
    """A rollout's samples, even if it has only one: the trainers flatten a step by the shape of its first rollout.

    Their filters and partial rollouts take a rollout for one sample, so this answers as its first.
    """

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        for sample in self:
            setattr(sample, name, [0] * sample.response_length if name == "loss_mask" else value)


async def play(args: Any, sample: Any, sampling: Json, evaluation: bool, is_aborted: Callable[[], bool]) -> Any:
    """`is_aborted` says whether the trainer is ending its step."""
    client = _client(router_url(args), setting(args, "admin_key"), asyncio.get_running_loop())
    if isinstance(sample, list):
        sample = sample[0]  # One that failed, in a group that was kept for the next step.
    episode = _suspended.pop(sample.metadata.get(SESSION, ""), None)
    if episode is None:
        episode = await _begin(args, client, sample, sampling, evaluation)
    else:
        await client.suspend(episode.session, suspended=False)
    try:
        while not episode.agent.done() and not is_aborted():
            await asyncio.wait([episode.agent], timeout=POLL_SECONDS)
    except asyncio.CancelledError:
        episode.agent.cancel()
        raise
    if not episode.agent.done():
        await _set_aside(args, client, episode)
        sample.status = type(sample.status)("aborted")
        return sample
    try:
        reward = episode.agent.result()
    except Exception:  # The agent is the user's own program.
        reward = await _reward_after_error(args, client, episode.session)
        if reward is None:
            logger.exception("the agent of session %s failed, so its sample will not train", episode.session)
            return _failed(args, sample)
    return await _samples(args, client, episode, sample, reward)


async def _reward_after_error(args: Any, client: AsyncClient, session: str) -> Any:
    """An agent that gives up after a reply that was cut off, malformed or too long has earned a low reward."""
    reward = float(setting(args, "policy_reward") or 0)
    failure = {"session_id": session, "failed": True, "policy_reward": reward, "delivered": True}
    [result] = (await client.rewards([failure]))["results"]
    return _as_trainers_reward(args, reward) if result["fault"] == "policy" else None


def _as_trainers_reward(args: Any, reward: float) -> Any:
    keys = filter(None, (args.reward_key, getattr(args, "eval_reward_key", None)))
    return dict.fromkeys(keys, reward) or reward


async def _begin(args: Any, client: AsyncClient, sample: Any, sampling: Json, evaluation: bool) -> Episode:
    path = setting(args, "agent")
    if not path:
        raise RouterError("name the agent as slime_router_agent in --custom-config-path, or in SLIME_ROUTER_AGENT")
    agent = pkgutil.resolve_name(path.strip())
    session = sample.metadata[SESSION] = uuid.uuid4().hex
    sample.reward, sample.remove_sample = None, False
    forced = {name: value for name, value in sampling.items() if name not in NOT_FORCED and value is not None}
    group = None if evaluation else sample.group_index
    opened = await client.open_session(
        session,
        group_id=group,
        sampling_params=forced,
        train=not evaluation,
        return_routed_experts=getattr(args, "use_rollout_routing_replay", False),
    )
    return Episode(session, asyncio.ensure_future(agent(opened["base_url"], opened["key"], sample)))


async def _set_aside(args: Any, client: AsyncClient, episode: Episode) -> None:
    """With partial rollouts the agent lives on. To it, the training step is one slow reply."""
    if getattr(args, "partial_rollout", False):
        await client.suspend(episode.session)
        episode.was_suspended = True
        _suspended[episode.session] = episode
        return
    episode.agent.cancel()
    await client.delete_session(episode.session)  # Which ends its key, should the agent be a process that goes on.


async def _samples(args: Any, client: AsyncClient, episode: Episode, sample: Any, reward: Any) -> Branches:
    with_experts = getattr(args, "use_rollout_routing_replay", False)
    query: Json = {"status": "completed,truncated", "text": True, "top_p": True, "routed_experts": with_experts}
    if episode.was_suspended and getattr(args, "mask_offpolicy_in_partial_rollout", False):
        query |= {"max_staleness": 0, "mask_stale": True}
    rows = [row async for row in client.trajectories(session_id=episode.session, **query) if any(row["loss_mask"])]
    if not rows:
        logger.warning("the agent of session %s sampled nothing that can train: does it use base_url?", episode.session)
        return _failed(args, sample)
    if with_experts and not all(row["routed_experts"] for row in rows):
        raise RouterError("routing replay needs workers that were started with --enable-return-routed-experts")
    shaper = Shaper(experts_top_k=getattr(args, "moe_router_topk", None))
    samples = Branches()
    for row in rows:
        branch = copy.copy(sample)
        branch.metadata = dict(sample.metadata)
        shaped = shaper.slime({**row, "reward": 0.0}, sample.group_index)
        for name in FILLED:
            if shaped.get(name) is not None:
                setattr(branch, name, shaped[name])
        branch.status = type(sample.status)(row["status"])
        branch.rollout_id = sample.index
        if reward is not None:
            branch.reward = reward
        samples.append(branch)
    for warning in shaper.warnings:
        logger.warning("session %s: %s", episode.session, warning)
    return samples


def _failed(args: Any, sample: Any) -> Branches:
    """A group must keep its size, so this stands in with one token that does not train."""
    sample.tokens, sample.response, sample.response_length = [0, 0], "", 1
    sample.loss_mask, sample.rollout_log_probs, sample.remove_sample = [0], [0.0], True
    sample.rollout_top_p_token_ids, sample.rollout_top_p_token_offsets = [], [0, 0]
    sample.reward = _as_trainers_reward(args, 0.0)
    sample.status, sample.rollout_id = type(sample.status)("failed"), sample.index
    return Branches([sample])
