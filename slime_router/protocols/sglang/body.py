"""Splitting a `/generate` body into fields and prompts, reading a long prompt as few times as possible.

Fields stay as the client's bytes until someone needs them. Any doubt falls back on a whole decode.
"""

import os
import re
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import asdict

from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.request import MEDIA
from slime_router.protocols.base import check_batch
from slime_router.web.json_body import check_nesting, decode_json, decode_pythons_json
from slime_router.web.json_size import check_values

Fields = dict[str, Raw]

# A shorter body is just decoded. In a longer one, the ids are looked for this far.
LONG_BODY = 4096
IDS_OPEN = re.compile(rb'"input_ids": ?\[(?=\d)')
NOT_A_LIST = re.compile(rb"\]\s*,\s*[^\[\s]")
PLACEHOLDER = b'"%b"' % os.urandom(12).hex().encode()
WHITESPACE = b" \t\r\n"
ABSENT = Raw()
# In a batch, a list in one of these has an entry for each prompt.
PER_PROMPT = {"text", "input_ids", "sampling_params", "rid", "session_id", *MEDIA, "return_logprob",
              "logprob_start_len", "top_logprobs_num", "token_ids_logprob", "return_hidden_states",
              "return_sampling_mask", "lora_path", "extra_key", "cache_salt", "custom_logit_processor",
              "bootstrap_host", "bootstrap_port", "bootstrap_room"}  # fmt: skip
# For a single prompt these are lists already.
LISTS = ("input_ids", "token_ids_logprob")


class GenerateBody(NamedTuple):
    fields: Fields
    text: str | None = None  # If it has been decoded already, and so is not among the fields.


class UsualText(Struct, forbid_unknown_fields=True):
    """A body with no other fields than these has its text decoded in the pass that splits it."""

    text: str
    sampling_params: Raw = ABSENT
    rid: Raw = ABSENT
    session_id: Raw = ABSENT
    stream: Raw = ABSENT
    return_logprob: Raw = ABSENT
    logprob_start_len: Raw = ABSENT
    top_logprobs_num: Raw = ABSENT
    return_routed_experts: Raw = ABSENT
    lora_path: Raw = ABSENT


def read_body(data: bytes, config: Config) -> GenerateBody:
    """Without its nulls, and within the limit on nesting."""
    try:
        fields, text = _split(data)
    except RouterError:
        if b"NaN" not in data:  # pandas writes it for a missing value.
            raise
        check_values(data, config.max_json_values)
        fields, text = _split(msgspec.json.encode(decode_pythons_json(data)))
    for name, raw in fields.items():
        if len(raw) > config.max_json_values and name != "input_ids":
            check_values(bytes(raw), config.max_json_values)
        if len(raw) > config.max_nesting and name not in ("text", "input_ids") and _opening(raw)[:1] in b"[{":
            check_nesting([decode_json(raw, object, name)], config.max_nesting)
    return GenerateBody(_without_nulls(fields), text)


def _split(data: bytes) -> GenerateBody:
    if len(data) > LONG_BODY:
        with suppress(RouterError):
            body = _split_long(data)
            if body is not None:
                return body
    return GenerateBody(decode_json(data, Fields))


def _split_long(data: bytes) -> GenerateBody | None:
    """A long list of ids is cut out first, since just checking it would cost more than the rest of the request.

    `spelled_ids` and `parse_ids` check it instead, as far as it is not known already.
    """
    ids = IDS_OPEN.match(data, max(data.find(b'"input_ids"', 0, LONG_BODY), 0))
    if ids is None:
        usual = asdict(decode_json(data, UsualText))
        text = usual.pop("text")
        return GenerateBody({name: raw for name, raw in usual.items() if raw is not ABSENT}, text)
    start = ids.end() - 1
    end = data.find(b"]", start) + 1
    if not end:
        return None
    fields = decode_json(b"".join((data[:start], PLACEHOLDER, data[end:])), Fields)
    if bytes(fields.get("input_ids", b"")) != PLACEHOLDER:
        return None  # That was some inner key.
    return GenerateBody(fields | {"input_ids": Raw(memoryview(data)[start:end])})


def spelled_ids(raw: Raw) -> bytes:
    """A JSON list of ids as `spell_ids` writes it, without parsing it."""
    compact = bytes(raw)
    if any(space in compact for space in WHITESPACE):
        codes = np.frombuffer(compact, np.uint8)
        is_space, follows_comma = codes[1:] <= ord(" "), codes[:-1] == ord(",")
        if np.any(is_space & ~follows_comma):
            decode_json(compact, Raw, "input_ids")  # `1 2` must not become `12`.
        compact = compact.translate(None, WHITESPACE)
    if not compact.startswith(b"["):
        raise RouterError("input_ids must be a list of integers")
    if compact == b"[]":
        raise RouterError("the prompt is empty: input_ids has no ids")
    spelled = b"".join((memoryview(compact)[1:-1], b","))
    return spelled.replace(b".0,", b",") if spelled.endswith(b".0,") else spelled  # Ids that went through floats.


def split_batch(fields: Fields, config: Config) -> list[Fields] | None:
    """One set of fields for each prompt. None if there is a single prompt, not in a list."""
    prompt = "input_ids" if "input_ids" in fields else "text"
    if prompt not in fields or not _is_per_prompt(prompt, fields[prompt]):
        return None
    if prompt == "input_ids" and NOT_A_LIST.search(memoryview(fields[prompt])):
        raise RouterError("input_ids must be a list of integers, or a list of such lists")
    count = len(decode_json(fields[prompt], list[Raw], prompt))
    check_batch(count, config)
    if not count:
        raise RouterError("the prompt is empty: text is an empty list")
    columns = {name: _for_each_prompt(name, raw, count) for name, raw in fields.items()}
    return [_without_nulls({name: column[index] for name, column in columns.items()}) for index in range(count)]


def _for_each_prompt(name: str, raw: Raw, count: int) -> list[Raw]:
    if _is_per_prompt(name, raw):
        values = decode_json(raw, list[Raw], name)
        if len(values) != count:
            raise RouterError(f"{name} has {len(values)} entries for a batch of {count} prompts")
        return values
    if name == "rid":
        rid = decode_json(raw, str, name)
        return [Raw(msgspec.json.encode(f"{rid}_{index}")) for index in range(count)]
    return [raw] * count


def _is_per_prompt(name: str, raw: Raw) -> bool:
    if name in LISTS:
        return _opening(raw) == b"[["
    return name in PER_PROMPT and _opening(raw).startswith(b"[")


def _opening(raw: Raw) -> bytes:
    return bytes(memoryview(raw)[:64]).translate(None, WHITESPACE)[:2]


def _without_nulls(fields: Fields) -> Fields:
    return {name: raw for name, raw in fields.items() if len(raw) != 4 or bytes(raw) != b"null"}
