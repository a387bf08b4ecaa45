"""What a trainer may say of a session, alone or for a whole group, and how it is told of one that was opened."""

from typing import Annotated, Any
from urllib.parse import quote

import msgspec
from fastapi import Request
from msgspec import Meta, Struct

from slime_router.config import History
from slime_router.errors import BadParameter
from slime_router.generate.teaching import Teaching
from slime_router.generation import Json
from slime_router.protocols.base import checked_sampling, with_numbers
from slime_router.rollouts.keys import owner_digest
from slime_router.rollouts.model import LARGEST_REWARD, Setup
from slime_router.text.template import RESERVED_KWARGS

LONGEST_TIMEOUT = 1e9
MAX_TOP_LOGPROBS = 1024

RewardValue = Annotated[float, Meta(ge=-LARGEST_REWARD, le=LARGEST_REWARD)]
OwnerKey = Annotated[str, Meta(pattern=r"\S", max_length=1024)]
GroupName = str | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class OwnerBody(Struct, forbid_unknown_fields=True, kw_only=True):
    owner_key: OwnerKey | None = None


class SessionBody(OwnerBody, forbid_unknown_fields=True, kw_only=True):
    group_id: GroupName | None = None
    metadata: Any = None
    sampling_params: Json | None = None
    history: History | None = None
    train: bool | None = None
    timeout: Annotated[float, Meta(gt=0, le=LONGEST_TIMEOUT)] | None = None
    timeout_reward: RewardValue | None = None
    max_length: Annotated[int, Meta(ge=2, le=2**31)] | None = None
    max_response_length: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    templated_prompt: bool | None = None
    adapter: str | None = None
    chat_template_kwargs: Json | None = None
    return_routed_experts: bool | None = None
    return_sampling_mask: bool | None = None
    top_logprobs_num: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    train_model: str | None = None
    train_constrained: bool | None = None
    teacher: str | None = None
    teacher_top_k: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    def setup(self, teaching: Teaching) -> Setup:
        """Without the agent's key."""
        if self.teacher:
            teaching.require(self.teacher, self.teacher_top_k or 0)
        elif self.teacher_top_k:
            raise BadParameter("teacher_top_k", "needs a teacher")
        sampling = checked_sampling(with_numbers(self.sampling_params or {}), "sampling_params").values
        if sampling.get("n") not in (None, 1) or sampling.get("max_new_tokens") == 0:
            raise BadParameter("sampling_params", "cannot force n, or a max_new_tokens of 0")
        if self.timeout_reward is not None and self.timeout is None:
            raise BadParameter("timeout_reward", "needs a timeout")
        reserved = (self.chat_template_kwargs or {}).keys() & RESERVED_KWARGS
        if reserved:
            raise BadParameter("chat_template_kwargs", f"cannot set {min(reserved)}")
        return Setup(
            group_id=self.group_id,
            metadata=msgspec.json.encode(self.metadata),
            train=self.train is not False,
            sampling=msgspec.json.encode({name: value for name, value in sampling.items() if name != "n"}),
            history=self.history or "",
            owner=owner_digest(self.owner_key.encode()) if self.owner_key else b"",
            timeout=self.timeout,
            timeout_reward=self.timeout_reward,
            max_length=self.max_length,
            max_response_length=self.max_response_length,
            templated_prompt=bool(self.templated_prompt),
            adapter=self.adapter,
            template_arguments=msgspec.json.encode(self.chat_template_kwargs or {}),
            routed_experts=bool(self.return_routed_experts),
            sampling_mask=bool(self.return_sampling_mask),
            top_logprobs=self.top_logprobs_num or 0,
            train_model=self.train_model,
            train_constrained=bool(self.train_constrained),
            teacher=self.teacher or None,
            teacher_top_k=self.teacher_top_k or 0,
        )


def described(request: Request, session: str, key: str, rollout: int) -> Json:
    base_url = f"{str(request.base_url).rstrip('/')}/sessions/{quote(session, safe='')}"
    return {"session_id": session, "base_url": base_url, "key": key, "rollout_id": f"{rollout:x}"}
