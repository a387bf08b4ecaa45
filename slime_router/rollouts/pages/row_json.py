"""A row as JSON."""

import base64
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from radix.experts import WIRE
from radix.spelling import array_json
from slime_router.core.sampling import Json

EXPERTS_AT_ONCE = 3 * 2**16  # Pieces of base64 join up if each is of a multiple of 3 bytes.

_encode = msgspec.json.Encoder(enc_hook=lambda array: Raw(array_json(array))).encode


def row_json(row: Json) -> Iterator[bytes]:
    """In parts, since a long row's routed experts are tens of megabytes."""
    if row.get("routed_experts") is None:
        yield _encode(row)
        return
    experts = row.pop("routed_experts").ravel()
    yield _encode(row)[:-1] + b',"routed_experts":"'
    for start in range(0, len(experts), EXPERTS_AT_ONCE):
        yield base64.b64encode(experts[start : start + EXPERTS_AT_ONCE].astype(WIRE).data)
    yield b'"}'
