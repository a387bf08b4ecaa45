"""Reading a long prompt in a JSON body as few times as possible. Any doubt falls back on a whole decode."""

import os
import re
from contextlib import suppress

import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import asdict

from slime_router.api.http import decode_json
from slime_router.errors import RouterError

Fields = dict[str, Raw]

# A shorter body is just decoded. In a longer one, the ids are looked for this far.
LONG_BODY = 4096
IDS_OPEN = re.compile(rb'"input_ids": ?\[(?=\d)')
PLACEHOLDER = b'"%b"' % os.urandom(12).hex().encode()
WHITESPACE = b" \t\r\n"
ABSENT = Raw()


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


def split_fields(body: bytes) -> tuple[Fields, str | None]:
    """The fields of a body, and its text if that has been decoded and so is not among them.

    A long list of ids is cut out first, since just checking it would cost more than the rest of the request.
    `spelled_ids` and `parse_ids` check it instead, as far as it is not known already.
    """
    with suppress(RouterError):
        if len(body) > LONG_BODY and (found := IDS_OPEN.match(body, max(body.find(b'"input_ids"', 0, LONG_BODY), 0))):
            start, end = found.end() - 1, body.find(b"]", found.end()) + 1
            fields = decode_json(b"".join((body[:start], PLACEHOLDER, body[end:])), Fields) if end else {}
            if bytes(fields.get("input_ids", b"")) == PLACEHOLDER:  # Else that was some inner key.
                return fields | {"input_ids": Raw(memoryview(body)[start:end])}, None
        elif len(body) > LONG_BODY:
            usual = asdict(decode_json(body, UsualText))
            text = usual.pop("text")
            return {name: raw for name, raw in usual.items() if raw is not ABSENT}, text
    return decode_json(body, Fields), None


def spelled_ids(raw: Raw) -> bytes:
    """A JSON list of ids as `spell_ids` writes it, without parsing it."""
    compact = bytes(raw)
    if any(space in compact for space in WHITESPACE):
        codes = np.frombuffer(compact, np.uint8)
        if np.count_nonzero((codes[1:] <= ord(" ")) > (codes[:-1] == ord(","))):
            decode_json(compact, Raw, "input_ids")  # `1 2` must not become `12`.
        compact = compact.translate(None, WHITESPACE)
    if not compact.startswith(b"["):
        raise RouterError("input_ids must be a list of integers")
    if compact == b"[]":
        raise RouterError("the prompt is empty: input_ids has no ids")
    return b"".join((memoryview(compact)[1:-1], b","))
