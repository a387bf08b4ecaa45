"""Parsing a client's token ids. One that is outside the vocabulary would kill a worker."""

import struct
from collections.abc import Sequence
from contextlib import suppress

import msgspec
import numpy as np

from radix.turn import pack_ids
from slime_router.core.errors import RouterError
from slime_router.core.pacing import Pacer

_decode_ids = msgspec.json.Decoder(list[int]).decode


def parse_ids(spelled: bytes, vocab_size: int) -> bytes:
    """Pack ids that are written as by `spell_ids`."""
    if not spelled:
        return b""
    try:
        ids = _decode_ids(b"[%b]" % spelled[:-1])
    except msgspec.DecodeError as error:
        raise RouterError(f"input_ids must be a list of integers: {str(error).partition(' - at')[0]}") from None
    if not ids:
        raise RouterError("input_ids must be a list of integers: it has a stray comma")
    with suppress(struct.error):  # One is negative or huge.
        packed = pack_ids(ids)
        if int(np.frombuffer(packed, "<u4").max()) < vocab_size:
            return packed
    check_ids(ids, vocab_size)
    return pack_ids(ids)


def check_ids(ids: Sequence[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise RouterError(f"token id {token} is outside the model's vocabulary, 0 to {vocab_size - 1}")


async def parse_many_ids(spelled: bytes, vocab_size: int, pacer: Pacer) -> bytes:
    """As `parse_ids`, giving way to other work if there are very many."""
    parts = []
    start = 0
    while end := spelled.find(b",", start + Pacer.HEAVY_BYTES) + 1:
        parts.append(parse_ids(spelled[start:end], vocab_size))
        start = end
        await pacer.step(len(spelled))
    parts.append(parse_ids(spelled[start:], vocab_size))
    return b"".join(parts)
