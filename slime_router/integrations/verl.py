"""An agent loop for verl, which runs an agent in a session and takes its rollout from the router."""

import asyncio
import functools
import json
import os
import time
import uuid
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from slime_router.client import Row
from slime_router.core.errors import RouterError
from slime_router.core.layers import experts_top_k
from slime_router.core.sampling import Json
from slime_router.core.session_settings import SessionSetup
from slime_router.integrations.connection import NO_ROW, connection
from slime_router.integrations.playing import TrainersEpisode, roles_from
from slime_router.models.model import model_folder
from slime_router.training.images import opened
from slime_router.training.shapes import Shaper
from slime_router.training.whole_rows import with_lists

__all__ = ["AgentLoop"]


class GroupRewards(list[asyncio.Future[float | None]]):
    """What the agents of one prompt return. verl starts them together, in one process."""

    async def lowest(self) -> float:
        await asyncio.wait(self)
        return min(reward for one in self if (reward := one.result()) is not None)


_groups: WeakValueDictionary[str, GroupRewards] = WeakValueDictionary()  # By uid, while any of its agents runs.


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """An episode's task is the data set's row. The loop's file names its `agent`, and any `grader` and so on."""

    def __init__(self, *args: Any, url: str, train_model: str | None = None, **kwargs: Any) -> None:
        self._roles = roles_from(lambda name: kwargs.pop(name, None))
        super().__init__(*args, **kwargs)
        problems = list(self._problems())
        if problems:
            raise RouterError(f"slime-router: {'; '.join(problems)}")
        self._router = connection(url, os.environ.get("SLIME_ROUTER_ADMIN_KEY"))
        self._train_model = train_model
        self._replays_routing = bool(self.rollout_config.get("enable_rollout_routing_replay"))

    def _problems(self) -> Iterator[str]:
        model = self.config.actor_rollout_ref.model
        lora = model.get("lora") or {}
        if not self.config.trainer.use_v1:
            yield "set trainer.use_v1=true, since a rollout that forks gives several outputs"
        if (model.get("lora_rank") or lora.get("rank")) and not lora.get("merge"):
            yield "set actor_rollout_ref.model.lora.merge=true, since verl's servers offer no adapter over HTTP"
        if self.rollout_config.name not in ("sglang", "vllm"):
            yield "set actor_rollout_ref.rollout.name to sglang or vllm"
        if (self.rollout_config.get("disaggregation") or {}).get("enabled"):
            yield "set actor_rollout_ref.rollout.disaggregation.enabled=false, since verl names no decode server"
        if self.mm_processor_kwargs:
            yield "leave out data.mm_processor_kwargs, which the workers' own processors would not follow"

    async def run(self, sampling_params: Json, **sample: Any) -> Any:
        own: asyncio.Future[float | None] = asyncio.get_running_loop().create_future()
        group = _groups.setdefault(sample.get("uid") or uuid.uuid4().hex, GroupRewards())
        group.append(own)
        try:
            return await self._run(sampling_params, sample, own, group)
        finally:
            if not own.done():
                own.set_result(None)

    async def _run(
        self, sampling_params: Json, sample: Json, own: asyncio.Future[float | None], group: GroupRewards
    ) -> Any:
        router, episode = self._router, TrainersEpisode(self._router, self._roles, self._setup(sampling_params, sample))
        await router.follow(self.server_manager._load_balancer.get_all_servers.remote)
        await self._compare_templates()
        first_step, began = await self._step_of_weights(), time.monotonic()
        try:
            result = await episode.play(list(sample["raw_prompt"]), sample, sample.get("index", sample.get("uid")))
        except asyncio.CancelledError:
            await router.end(episode.session, **NO_ROW)
            raise
        if ending := episode.ending(result):
            await router.end(episode.session, **ending)
        reward = result.grade.reward if result.grade else None
        own.set_result(reward)
        rows = [] if result.failure else await router.rows(episode.session, routed_experts=self._replays_routing)
        if not rows:  # verl then leaves out the prompt.
            raise RouterError(f"session {episode.session} has nothing that can train: {result.failure}".rstrip(": "))
        steps = {"min_global_steps": first_step, "max_global_steps": await self._step_of_weights()}
        if result.takes_lowest:
            reward = await group.lowest()
        outputs = []
        for row in reversed(rows):  # verl scores the last, and gives its reward to the others.
            outputs.append(await self._output(row, await router.images(row), reward, steps))
        outputs[-1].metrics.generate_sequences = time.monotonic() - began
        return outputs if len(outputs) > 1 else outputs[0]

    async def _compare_templates(self) -> None:
        theirs, client = self.config.actor_rollout_ref.model.get("custom_chat_template"), self._router.client
        if theirs and (await client.request("GET", "/chat_template"))["chat_template"].strip() != theirs.strip():
            raise RouterError("slime-router: start the router with a --chat-template that is custom_chat_template")

    async def _step_of_weights(self) -> int:
        """verl tells its engines no version. Only the reply to a request of its own says which weights they have."""
        reply = await self.server_manager.generate(uuid.uuid4().hex, prompt_ids=[0], sampling_params={"max_tokens": 1})
        step = int(reply.extra_fields.get("global_steps") or 0)
        await self._router.name_version(step, late=self.config.trainer.v1.trainer_mode != "sync")
        return step

    def _setup(self, sampling_params: Json, sample: Json) -> SessionSetup:
        rollout = self.rollout_config
        setup = SessionSetup(
            sampling_params={name: value for name, value in sampling_params.items() if name != "logprobs"},
            max_response_length=rollout.response_length,
            chat_template_kwargs=dict(self.apply_chat_template_kwargs),
            return_routed_experts=self._replays_routing,
            group_id=sample.get("uid"),
        )
        if self._train_model:
            setup["train_model"] = self._train_model
        return setup

    async def _output(self, row: Row, images: list[bytes], reward: float | None, steps: Json) -> Any:
        top_k = None
        if self._replays_routing:
            if row["routed_experts"] is None:
                raise RouterError("slime-router: routing replay needs workers that return routed experts")
            top_k = await asyncio.to_thread(_experts_top_k, self.config.actor_rollout_ref.model.path)
        fields = Shaper(experts_top_k=top_k).verl(with_lists(row) | {"reward": reward})
        fields["extra_fields"] |= steps
        if images:
            fields["multi_modal_data"] = {"images": await asyncio.to_thread(opened, images)}
        return AgentLoopOutput(**fields)


@functools.cache
def _experts_top_k(model: str) -> int | None:
    return experts_top_k(json.loads((model_folder(model) / "config.json").read_bytes()))
