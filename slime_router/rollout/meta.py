"""Joining the `meta_info` of several attempts into that of one uninterrupted call."""

import base64
import struct
from itertools import accumulate, chain, pairwise, zip_longest
from typing import Any

from radix.turn import pack_ids

LOGPROBS = "output_token_logprobs"
TOP_P_IDS, TOP_P_OFFSETS = "top_p_token_ids", "top_p_token_offsets"
# These describe the client's prompt, so the first attempt that read it has the right values.
OF_PROMPT = ("prompt_tokens", "cached_tokens", "input_", "image_tokens", "audio_tokens", "video_tokens")
SUMMED = ("e2e_latency", "num_retractions", "reasoning_tokens")
NOT_PER_TOKEN = (*OF_PROMPT, "spec_", "weight_versions", TOP_P_OFFSETS)

Json = dict[str, Any]


def _int32(value: str | list[int]) -> list[int]:
    if isinstance(value, list):
        return value
    packed = base64.b64decode(value)
    return list(struct.unpack(f"<{len(packed) // 4}i", packed))


def columns_of(meta: Json) -> dict[str, list[Any]]:
    """The fields that may have an entry for each output token."""
    found = {key: value for key, value in meta.items() if isinstance(value, list) and not key.startswith(NOT_PER_TOKEN)}
    if meta.get(TOP_P_IDS) is not None and meta.get(TOP_P_OFFSETS) is not None:
        ids = _int32(meta[TOP_P_IDS])
        found[TOP_P_IDS] = [ids[start:end] for start, end in pairwise(_int32(meta[TOP_P_OFFSETS]))]
    return found


def must_be_per_token(key: str) -> bool:
    return key == TOP_P_IDS or (key.startswith("output_") and not key.endswith("_length"))


def write_column(meta: Json, key: str, column: list[Any], total: int) -> None:
    if key == TOP_P_IDS:
        ids, offsets = list(chain.from_iterable(column)), [0, *accumulate(map(len, column))]
        as_text = isinstance(meta.get(TOP_P_IDS), str)
        meta[TOP_P_IDS], meta[TOP_P_OFFSETS] = (pack_ids(ids), pack_ids(offsets)) if as_text else (ids, offsets)
    else:
        meta[key] = column
        if f"{key}_length" in meta:
            meta[f"{key}_length"] = total


def drop_column(meta: Json, key: str) -> None:
    for name in (key, f"{key}_length", *[TOP_P_OFFSETS] * (key == TOP_P_IDS)):
        meta.pop(name, None)


def top_p_data(ids: Any, offsets: Any, count: int) -> tuple[bytes, bytes]:
    """Both packed, or empty unless they fit `count` tokens."""
    try:
        ids, offsets = _int32(ids), _int32(offsets)
        if len(offsets) == count + 1 and offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, len(ids)):
            return pack_ids(ids), pack_ids(offsets)
    except (TypeError, ValueError, struct.error):
        pass
    return b"", b""


def _numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) for value in values)


def join(earlier: Json, later: Json) -> Json:
    """All but the per-token fields. For keys that we do not know, the later value wins."""
    joined = earlier | later
    weights = [part.get("spec_verify_ct") or 0 for part in (earlier, later)]
    for key in earlier.keys() & later.keys():
        first, second = earlier[key], later[key]
        if key.startswith(OF_PROMPT):
            joined[key] = first if "prompt_tokens" in earlier else second
        elif not (key in SUMMED or key.startswith("spec_")):
            continue
        elif isinstance(first, list) and isinstance(second, list) and _numbers(*first, *second):
            joined[key] = [a + b for a, b in zip_longest(first, second, fillvalue=0)]
        elif not _numbers(first, second):
            continue
        elif key.endswith(("_rate", "_length")):
            joined[key] = (first * weights[0] + second * weights[1]) / sum(weights) if sum(weights) else second
        else:
            joined[key] = first + second
    return joined
