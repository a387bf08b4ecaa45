"""Making one event of the many that have arrived together, so that a router which is behind catches up at once."""

import msgspec
from msgspec import Raw, Struct

from slime_router.engines.sglang_replies import StreamMode

VERSION = b'"weight_version":'
PLAIN = b'"finish_reason":null'
EMPTY_LIST = Raw(b"[]")


class Increment(Struct, forbid_unknown_fields=True):
    text: str
    output_ids: list[int]
    meta_info: dict[str, Raw]


_decode = msgspec.json.Decoder(list[Increment]).decode


def as_few_as_possible(events: list[bytes], mode: StreamMode | None) -> list[bytes]:
    """The same tokens. An event that ends the stream stays apart, and so do all if the version changes among them."""
    if len(events) < 3 or mode is None:
        return events
    *middle, last = events
    if PLAIN not in middle[-1] or _version_in(middle[0]) != _version_in(middle[-1]):
        return events
    if mode == "cumulative":
        return [middle[-1], last]
    joined = _joined(middle)
    return [joined, last] if joined else events


def _version_in(event: bytes) -> bytes:
    start = event.find(VERSION)
    return event[start : event.find(b",", start)] if start >= 0 else b""


def _joined(events: list[bytes]) -> bytes | None:
    """None unless they hold nothing for each token but ids and logprobs, and none of those is missing."""
    try:
        increments = _decode(b"[%b]" % b",".join(events))
        first, last = increments[0], increments[-1]
        lists = [bytes(one.meta_info["output_token_logprobs"])[1:-1] for one in increments]
        added = int(bytes(last.meta_info["completion_tokens"])) - int(bytes(first.meta_info["completion_tokens"]))
    except (ValueError, KeyError, RecursionError):
        return None
    ids = [token for one in increments for token in one.output_ids]
    others = [raw for key, raw in last.meta_info.items() if key != "output_token_logprobs" and raw != EMPTY_LIST]
    has_more_lists = any(bytes(raw).startswith(b"[") for raw in others) or "top_p_token_ids" in last.meta_info
    logprobs = b",".join(filter(None, lists))
    if has_more_lists or added != len(ids) - len(first.output_ids) or logprobs.count(b"],") + 1 != len(ids):
        return None
    meta = last.meta_info | {"output_token_logprobs": Raw(b"[%b]" % logprobs)}
    return msgspec.json.encode(Increment("".join(one.text for one in increments), ids, meta))
