"""Reading a `/generate` body. Only what the router needs is decoded; the rest stays as the client's bytes."""

import hashlib
import os
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from slime_router.api.http import check_nesting, convert, decode_json, with_whole_numbers
from slime_router.api.scan import WHITESPACE, Fields, spelled_ids, split_fields
from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.rollout.request import Request

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0)]

MEDIA = ("image_data", "video_data", "audio_data")
# With these, the worker's context is more than the prompt that we see.
HIDDEN_CONTEXT = ("input_embeds", "session_params", "positional_embed_overrides")
UNMERGEABLE = (
    "return_hidden_states",
    "return_entropy",
    "return_indexer_topk",
    "return_flat_raw",
    "return_sampling_mask",
    "custom_logit_processor",
)
# In a batch, a list in one of these has an entry for each prompt.
PER_PROMPT = {
    "text",
    "input_ids",
    "sampling_params",
    "rid",
    "session_id",
    *MEDIA,
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
    "return_hidden_states",
    "return_sampling_mask",
    "lora_path",
    "extra_key",
    "cache_salt",
    "custom_logit_processor",
    "bootstrap_host",
    "bootstrap_port",
    "bootstrap_room",
}
MAX_STOPS, MAX_STOP_LENGTH = 256, 1024

Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]


class Params(Struct):
    """The sampling parameters that the router acts on. The worker judges the others."""

    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: list[int] | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    skip_special_tokens: bool | None = None
    no_stop_trim: bool | None = None
    ignore_eos: bool | None = None


def check_batch(count: int, config: Config) -> None:
    if count > config.max_batch:
        raise RouterError(
            f"the request asks for {count} generations, over the limit of {config.max_batch} (--max-batch)"
        )


def _opening(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:64]).translate(None, WHITESPACE)[:2]


def _is_set(raw: Raw | None) -> bool:
    return raw is not None and (len(raw) > 5 or bytes(raw) not in (b"null", b"false", b"[]", b"{}", b'""', b"0"))


def read_fields(body: bytes, config: Config) -> tuple[Fields, str | None]:
    """As `split_fields`, without the nulls, and within the limit on nesting."""
    fields, text = split_fields(body)
    for name, raw in list(fields.items()):
        if len(raw) == 4 and bytes(raw) == b"null":
            del fields[name]
        elif len(raw) > config.max_nesting and name not in ("text", "input_ids") and _opening(raw)[:1] in b"[{":
            check_nesting([decode_json(raw, object, name)], config.max_nesting)
    return fields, text


def take(fields: Fields, name: str, kind: type[T] | Any) -> T | None:
    raw = fields.pop(name, None)
    return None if raw is None else decode_json(raw, kind, name)


def split_batch(fields: Fields, config: Config) -> list[Fields] | None:
    """One set of fields for each prompt. None if there is a single prompt, not in a list."""
    name = "input_ids" if "input_ids" in fields else "text"
    if name not in fields or not _opening(fields[name]).startswith(b"[[" if name == "input_ids" else b"["):
        return None
    count = len(decode_json(fields[name], list[Raw], name))
    check_batch(count, config)
    if not count:
        raise RouterError("the prompt is empty: text is an empty list")
    items: list[Fields] = [{} for _ in range(count)]
    for key, raw in fields.items():
        values = [raw] * count
        if key in PER_PROMPT and _opening(raw).startswith(b"[[" if key == "token_ids_logprob" else b"["):
            if len(values := decode_json(raw, list[Raw], key)) != count:
                raise RouterError(f"{key} has {len(values)} entries for a batch of {count} prompts")
        elif key == "rid":
            values = [Raw(msgspec.json.encode(f"{decode_json(raw, str, key)}_{index}")) for index in range(count)]
        for item, value in zip(items, values, strict=True):
            if len(value) != 4 or bytes(value) != b"null":
                item[key] = value
    return items


def has_hidden_context(fields: Fields) -> bool:
    return any(name in fields and _is_set(fields[name]) for name in HIDDEN_CONTEXT)


def _media(fields: Fields) -> tuple[str, ...]:
    digests = []
    for name in MEDIA:
        if name in fields:
            content = decode_json(fields[name], object, name)
            for item in content if isinstance(content, list) else [content]:
                data = item.encode() if isinstance(item, str) else msgspec.json.encode(item, order="sorted")
                kind = "" if name == "image_data" else name.removesuffix("_data") + ":"
                digests.append(kind + hashlib.sha256(data).hexdigest())
    return tuple(digests)


def new_rid() -> str:
    return os.urandom(12).hex()


def read_request(fields: Fields, text: str | None) -> Request:
    """Consumes `fields`. Leaves `n` among the parameters, and the session to the caller."""
    request = Request(fields=fields, rid=take(fields, "rid", str) or new_rid())
    text = take(fields, "text", str) if text is None else text
    if "input_ids" in fields:
        request.ids = spelled_ids(fields.pop("input_ids"))
    elif text:
        request.text = text
    else:
        raise RouterError("the prompt is empty" if text == "" else "the request needs text or input_ids")
    request.params = with_whole_numbers(take(fields, "sampling_params", dict[str, Any]) or {})
    convert(request.params, Params, "sampling_params")
    request.stream = bool(take(fields, "stream", bool))
    if not take(fields, "return_logprob", bool):
        # The worker would have ignored these, and asking for input logprobs forfeits its prefix cache.
        for name in ("logprob_start_len", "top_logprobs_num", "token_ids_logprob"):
            fields.pop(name, None)
    if fields:
        fields.update({name: raw.copy() for name, raw in fields.items()})  # Each was a view of the whole body.
        request.adapter = decode_json(fields["lora_path"], str, "lora_path") if "lora_path" in fields else ""
        request.media = _media(fields)
        request.unmergeable = any(name.startswith(UNMERGEABLE) and _is_set(raw) for name, raw in fields.items())
        if _is_set(fields.get("return_routed_experts")):
            request.experts_start = take(fields, "routed_experts_start_len", Count) or 0
    return request
