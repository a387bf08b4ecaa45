"""Parsing many of a stream's events as one: those that arrived together, or that went to the client unparsed."""

from collections.abc import Iterator

import msgspec
from msgspec import Raw, Struct

from slime_router.core.errors import RouterError, Unreachable
from slime_router.core.reply import Chunk
from slime_router.core.request import WorkerRequest
from slime_router.engines.sglang_replies import DIALECT, EventReader, StreamMode, with_clients_rid

VERSION = b'"weight_version":'
PLAIN = b'"finish_reason":null'
EMPTY_LIST = Raw(b"[]")
MOST_UNPARSED = 128


class Increment(Struct, forbid_unknown_fields=True):
    text: str
    output_ids: list[int]
    meta_info: dict[str, Raw]


_decode = msgspec.json.Decoder(list[Increment]).decode


class Unfinished(Struct, gc=False):
    finish_reason: None = None
    weight_version: str | int | None = None


class PlainEvent(Struct, gc=False):
    """An event that is no error and no end. Its lists are checked to be JSON, and are not parsed."""

    text: str
    meta_info: Unfinished
    error: None = None


_decode_plain = msgspec.json.Decoder(PlainEvent).decode


class Stream:
    """One attempt's events. While they only add tokens under one version, they can be relayed and parsed later."""

    def __init__(self, request: WorkerRequest, incremental: bool) -> None:
        self._request = request
        self._reader = EventReader(request, incremental)
        self._unparsed: list[bytes] = []
        self.relays = request.relay is not None and request.generation.dialect == DIALECT
        if request.relay:
            request.relay.catch_up = self._catch_up

    def relay(self, data: bytes) -> bool:
        """Send these bytes to the client, if they are one plain event. Otherwise they are left to `read`."""
        reader, request, event = self._reader, self._request, data[6:]
        if reader.mode is None or reader.finished or len(self._unparsed) >= MOST_UNPARSED:
            return False
        if not (data.startswith(b"data: ") and data.endswith(b"}\n\n")):
            return False
        try:
            if _decode_plain(event.decode()).meta_info.weight_version != reader.version:
                return False
        except (ValueError, RecursionError):
            return False
        if request.relay is None or not request.relay.write(with_clients_rid(data, request)):
            return False
        if reader.mode == "cumulative":
            self._unparsed.clear()
        self._unparsed.append(event)
        return True

    def read(self, events: list[bytes]) -> Iterator[Chunk]:
        yield from self._catch_up()
        for event in as_few_as_possible(events, self._reader.mode):
            if not self._reader.finished:  # After the last event we read on, so that the connection can be used again.
                yield self._reader.read(event)

    def _catch_up(self) -> list[Chunk]:
        events, self._unparsed = self._unparsed, []
        try:
            chunks = list(map(self._reader.read, as_few_as_possible(events, self._reader.mode)))
        except Unreachable as error:  # No other worker can go on from events that the client has and we cannot read.
            raise RouterError(f"the worker's stream cannot be continued, since {error}", 502) from None
        for chunk in chunks:
            chunk.was_relayed = True
        return chunks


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
