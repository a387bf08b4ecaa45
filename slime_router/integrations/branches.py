"""Making a trainer's samples of a rollout's rows, with all that its settings ask to replay."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from slime_router.core.errors import RouterError
from slime_router.core.rows import Row
from slime_router.core.sampling import Json
from slime_router.integrations import samples, settings
from slime_router.integrations.connection import RouterConnection
from slime_router.integrations.samples import REPORTED, Branches
from slime_router.training.images import train_inputs


class TrainerCall(NamedTuple):
    """What the trainer called its generate function with."""

    args: Any
    sampling: Json
    evaluation: bool
    state: Callable[[], Any]  # Its `GenerateState`.


class BranchMaker:
    def __init__(self, call: TrainerCall, router: RouterConnection, sample: Any) -> None:
        self._call = call
        self._args = call.args
        self._router = router
        self._with_masks = not call.evaluation and settings.replays_masks(sample, call.sampling)
        self._with_experts = not call.evaluation and getattr(call.args, "use_rollout_routing_replay", False)

    @property
    def query(self) -> Json:
        """What the rows must be asked for with."""
        with_top = not self._call.evaluation and getattr(self._args, "use_score_centering", False)
        return {"text": True, "top_p": True, "routed_experts": self._with_experts, "top_logprobs": with_top}

    async def branches(self, sample: Any, rows: list[Row]) -> Branches:
        """Each is a copy of `sample`."""
        if self._with_experts and any(row["routed_experts"] is None for row in rows):
            raise settings.refuse(self._args, "routing replay needs workers with --enable-return-routed-experts")
        asks_for_masks = "return_top_p_token_ids" in (self._call.sampling.get("custom_params") or ())
        needs_masks = self._with_masks or (asks_for_masks and not self._call.evaluation)
        if needs_masks and not all("top_p_token_ids" in row for row in rows):
            raise settings.refuse(self._args, "the workers send no sampling masks, so set --rollout-top-p 1")
        return Branches([await self._branch(sample, row) for row in rows])

    async def _branch(self, sample: Any, row: Row) -> Any:
        branch = samples.branch_of(self._args, sample, row, with_masks=self._with_masks)
        if getattr(self._args, "rollout_skip_special_tokens", False):
            response = branch.tokens[-branch.response_length :]
            branch.response = self._call.state().tokenizer.decode(response, skip_special_tokens=True)
        if row["turns"][-1].get("images") and not self._call.evaluation:
            try:
                files = await self._router.images(row)
                inputs = await asyncio.to_thread(train_inputs, self._call.state().processor, row, files)
            except RouterError as error:
                raise settings.refuse(self._args, str(error)) from None
            branch.multimodal_train_inputs = inputs
        return branch

    def stand_in(self, sample: Any, reward: Any) -> Branches:
        stand_in = samples.stand_in(self._args, sample, with_masks=self._with_masks)
        stand_in.metadata[REPORTED], stand_in.reward = True, reward
        return Branches([stand_in])

    def as_trainers(self, reward: float, parts: dict[str, float] | None = None) -> Any:
        """With `--reward-key`, the trainer takes a reward out of a dict."""
        keys = list(filter(None, (self._args.reward_key, getattr(self._args, "eval_reward_key", None))))
        return dict.fromkeys(keys, reward) | (parts or {}) if keys else reward
