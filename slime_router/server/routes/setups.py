"""What a trainer may say of a session, alone or for a whole group, and how it is told of one that was opened."""

from typing import TypeVar
from urllib.parse import quote

import msgspec
from fastapi import Request
from msgspec import Struct
from msgspec.structs import replace

from slime_router.core.errors import BadParameter, RouterError
from slime_router.core.sampling import Json
from slime_router.core.session_settings import OwnerKey, SessionSetup
from slime_router.generate.teaching import Teaching
from slime_router.models.template import RESERVED_KWARGS
from slime_router.protocols.base import checked_sampling, with_numbers
from slime_router.rollouts.keys import owner_digest
from slime_router.rollouts.model import Setup
from slime_router.web.exchange import Exchange
from slime_router.web.json_body import convert

Given = TypeVar("Given", bound=SessionSetup)


class OwnerBody(Struct, forbid_unknown_fields=True, kw_only=True):
    owner_key: OwnerKey | None = None


async def read_setup(exchange: Exchange, kind: type[Given]) -> Given:
    """A field that is null counts as left out."""
    fields = convert(exchange.parse_trainers(await exchange.body()), Json)
    unknown = fields.keys() - kind.__annotations__.keys()
    if unknown:
        raise RouterError(f"the body is not valid: it has the unknown field `{min(unknown):.80}`")
    return convert({name: value for name, value in fields.items() if value is not None}, kind)


def stored_setup(given: SessionSetup, teaching: Teaching) -> Setup:
    """What the store keeps of a session's settings. The agent's key is added when the session is opened."""
    teacher, top_k = given.get("teacher") or None, given.get("teacher_top_k", 0)
    if teacher:
        teaching.require(teacher, top_k)
    elif top_k:
        raise BadParameter("teacher_top_k", "needs a teacher")
    sampling = checked_sampling(with_numbers(dict(given.get("sampling_params", {}))), "sampling_params").values
    if sampling.pop("n", None) not in (None, 1) or sampling.get("max_new_tokens") == 0:
        raise BadParameter("sampling_params", "cannot force n, or a max_new_tokens of 0")
    if "timeout_reward" in given and "timeout" not in given:
        raise BadParameter("timeout_reward", "needs a timeout")
    template_arguments = given.get("chat_template_kwargs", {})
    if reserved := template_arguments.keys() & RESERVED_KWARGS:
        raise BadParameter("chat_template_kwargs", f"cannot set {min(reserved)}")
    same_names: Json = {name: value for name, value in given.items() if name in Setup.__struct_fields__}
    return replace(
        Setup(**same_names),
        metadata=msgspec.json.encode(given.get("metadata")),
        sampling=msgspec.json.encode(sampling),
        owner=owner_digest(given["owner_key"].encode()) if "owner_key" in given else b"",
        template_arguments=msgspec.json.encode(template_arguments),
        routed_experts=given.get("return_routed_experts", False),
        sampling_mask=given.get("return_sampling_mask", False),
        top_logprobs=given.get("top_logprobs_num", 0),
        teacher=teacher,
    )


def described(request: Request, session: str, key: str, rollout: int) -> Json:
    base_url = f"{str(request.base_url).rstrip('/')}/sessions/{quote(session, safe='')}"
    return {"session_id": session, "base_url": base_url, "key": key, "rollout_id": f"{rollout:x}"}
