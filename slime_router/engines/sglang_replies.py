"""From SGLang's replies and streamed events to chunks."""

import base64
import struct
from contextlib import suppress
from itertools import pairwise, zip_longest
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from slime_router.core.errors import ErrorInStream, Unreachable
from slime_router.core.reply import (
    TOP_LOGPROBS,
    TOP_P,
    TOP_P_LOGPROBS,
    Chunk,
    Column,
    Finish,
    RawReply,
    Score,
    VersionSpan,
)
from slime_router.core.request import WorkerRequest
from slime_router.core.sampling import Json
from slime_router.engines.sampling import Count
from slime_router.web.json_body import decode_reply

DIALECT = "sglang"
SAMPLING_MASK, SAMPLING_LOGPROBS = "output_token_sampling_mask", "output_token_sampling_logprobs"
# Fields of `meta_info` that begin so may hold lists, which are not per token.
NOT_PER_TOKEN = ("input_", "spec_", "top_p_token_", "weight_versions", "cached_tokens")

NULL = Raw(b"null")

StreamMode = Literal["incremental", "cumulative"]
Int32s = str | list[Count]  # As a list, or packed in base64.


class Logprob(Struct, array_like=True, gc=False):
    value: float | None
    token: Count | None
    text: Any = None  # Unused, but skipping it is slower.


class FinishReason(Struct, gc=False):
    type: str
    matched: Any = None
    status_code: int | None = None
    message: str | None = None


class ReportedSpan(Struct, gc=False):
    version: str | int
    start: Count
    end: Count


class MetaSummary(Struct):
    """The fields of `meta_info` that do not grow with the output."""

    finish_reason: FinishReason | None = None
    weight_version: str | int | None = None
    weight_versions: list[ReportedSpan] | None = None
    prompt_tokens: Count | None = None
    cached_tokens: Count | None = None
    completion_tokens: Count | None = None
    spec_verify_ct: Count | None = None
    routed_experts: bytes | None = None
    top_p_token_ids: Int32s | None = None
    top_p_token_offsets: Int32s | None = None

    @property
    def spans(self) -> list[VersionSpan] | None:
        if not self.weight_versions:
            return None
        return [VersionSpan(str(span.version), span.start, span.end) for span in self.weight_versions]


Ids = list[Count]
Text = str | None
Logprobs = list[Logprob | None]
TopLogprobs = list[list[Logprob] | None]


class Meta(MetaSummary):
    output_token_logprobs: Logprobs | None = None
    output_top_logprobs: TopLogprobs | None = None


# Fields of `meta_info` that a chunk has a name for, or that every reply has.
KNOWN = {*Meta.__struct_fields__, "id", "input_token_logprobs"}


class Reply(Struct):
    meta_info: Meta
    text: str | None = None
    output_ids: list[Count] | None = None
    prompt_token_ids: list[Count] | None = None


class PromptMeta(Struct):
    input_token_logprobs: list[Logprob]
    input_top_logprobs: list[list[Logprob] | None] | None = None


class ScoredReply(Struct):
    meta_info: PromptMeta


class AllFields(Struct):
    meta_info: dict[str, Raw]


class EventMeta(MetaSummary):
    output_token_logprobs: Raw = NULL
    output_top_logprobs: Raw = NULL


class Event(Struct):
    """Its lists are parsed only as far as they are new."""

    meta_info: EventMeta | None = None
    text: Raw = NULL
    output_ids: Raw = NULL
    prompt_token_ids: list[Count] | None = None
    error: Any = None


def read_reply(body: bytes, request: WorkerRequest) -> Chunk:
    reply = decode_reply(body, Reply)
    meta = reply.meta_info
    if meta.finish_reason is None:
        raise Unreachable("its reply has no finish_reason")
    entries = meta.output_token_logprobs or []
    ids = reply.output_ids
    if ids is None:  # Older workers name the tokens only beside their logprobs.
        ids = _tokens_in(entries)
    chunk = _chunk(meta, body, ids, len(ids))
    add_logprobs(chunk, entries, meta.output_top_logprobs or [], ids)
    chunk.text = reply.text
    chunk.prompt_ids = reply.prompt_token_ids
    if request.generation.prompt_logprobs is not None and ids and not request.resumed:
        chunk.prompt_scores = _prompt_scores(decode_reply(body, ScoredReply).meta_info)
    chunk.raw_reply = _raw_reply(body, request, has_text=reply.text is not None)
    may_be_joined = request.resumed or meta.finish_reason.type == "abort"
    if may_be_joined or request.generation.sampling_mask:
        for key, raw in _possible_columns(body):
            _add_column(chunk, key, decode_reply(bytes(raw), object), (len(ids),))
        _take_sampling_mask(chunk)
    return chunk


def _prompt_scores(meta: PromptMeta) -> list[Score]:
    positions = list(zip_longest(meta.input_token_logprobs, meta.input_top_logprobs or ()))
    return [Score(own.value, [(one.value, one.token) for one in top or ()]) for own, top in positions[1:]]


class EventReader:
    """Reads the events of one stream.

    Events are cumulative or incremental, and an incremental stream can resend all that it has. Lengths tell which,
    field by field. Of a list that only grew, just the new end is parsed.
    """

    def __init__(self, request: WorkerRequest, incremental: bool) -> None:
        self._request = request
        self._incremental = incremental  # As the server says, until its events show it.
        self._ids: list[int] = []
        self._lists: dict[str, bytes] = {}  # Each field's list in the last event, without its closing bracket.
        self._has_columns = False  # Else only the first event and the last are searched for any.
        self.version: str | int | None = None
        self.finished = False
        self.mode: StreamMode | None = None  # Once its events have shown it.

    def read(self, body: bytes) -> Chunk:
        event = decode_reply(body, Event)
        if event.error is not None:
            raise ErrorInStream(_status(event.error.get("code") if isinstance(event.error, dict) else None), body)
        meta = event.meta_info
        if meta is None:
            raise Unreachable("an event has no meta_info")
        _raise_if_error(meta.finish_reason, body)

        had = len(self._ids)
        new = self._count(event, meta) - had
        entries = self._entries("logprobs", meta.output_token_logprobs, Logprobs, new)
        ids = self._new_ids(event, entries, new)
        self._ids += ids
        chunk = _chunk(meta, body, ids, len(self._ids))
        if new >= 0 and len(entries) in (new, had + new):
            top = self._entries("top", meta.output_top_logprobs, TopLogprobs, new)
            add_logprobs(chunk, entries, top, self._ids[len(self._ids) - len(entries) :])
        if self._incremental or not had:
            chunk.text = decode_reply(bytes(event.text), Text)
        chunk.prompt_ids = event.prompt_token_ids
        chunk.raw_reply = _raw_reply(body, self._request, has_text=event.text != NULL)
        chunk.raw_reply.incremental = self._incremental
        if new >= 0 and (self._has_columns or not had or chunk.finish):
            for key, raw in _possible_columns(body):
                _add_column(chunk, key, self._entries(key, raw, object, new), (new, had + new))
            _take_sampling_mask(chunk)
            self._has_columns |= bool(chunk.columns)
        self.version = meta.weight_version
        self.finished = chunk.finish is not None
        if self._incremental and chunk.finish and chunk.finish.type == "abort":
            chunk.raw_reply.forwardable = False  # After a retraction, it repeats what was sent.
        return chunk

    def _count(self, event: Event, meta: MetaSummary) -> int:
        """How many tokens the attempt has by now."""
        is_whole_reply = meta.finish_reason is not None and not self._ids
        if meta.completion_tokens is not None and not is_whole_reply:
            return meta.completion_tokens
        ids = decode_reply(bytes(event.output_ids), list[Count] | None)
        return len(ids or ()) or meta.completion_tokens or 0

    def _new_ids(self, event: Event, entries: list[Logprob | None], new: int) -> list[int]:
        if new <= 0:
            return []
        had = len(self._ids)
        ids: list[int] = self._entries("ids", event.output_ids, Ids, new)
        if had and ids:
            self._incremental = bytes(event.output_ids).count(b",") + 1 != had + new
            self.mode = "incremental" if self._incremental else "cumulative"
        if len(ids) not in (new, had + new):
            ids = _tokens_in(entries)
        if len(ids) < new:
            raise Unreachable(f"its reply is garbled: an event has {len(ids)} of its {new} new tokens")
        return ids[-new:]

    def _entries(self, name: str, raw: Raw, kind: Any, new: int) -> Any:
        """A list's `new` last entries if it only grew by those, and else all of it."""
        if raw == NULL:
            return []
        text, known = bytes(raw), self._lists.get(name)
        self._lists[name] = text[:-1]
        if known and new > 0 and text.startswith(known + b","):
            added = decode_reply(b"[" + text[len(known) + 1 :], kind)
            if len(added) == new:
                return added
        return decode_reply(text, kind)


def _chunk(meta: MetaSummary, body: bytes, ids: list[int], total: int) -> Chunk:
    _raise_if_error(meta.finish_reason, body)
    chunk = Chunk(
        ids=ids,
        logprobs=[],
        prompt_tokens=meta.prompt_tokens,
        cached_tokens=meta.cached_tokens,
        experts=meta.routed_experts or b"",
    )
    if meta.weight_version is not None:
        chunk.version = str(meta.weight_version)
    chunk.spans = meta.spans
    if meta.finish_reason:
        chunk.finish = finish_of(meta.finish_reason, total)
    if meta.top_p_token_ids is not None and meta.top_p_token_offsets is not None:
        sets = _top_p_sets(meta.top_p_token_ids, meta.top_p_token_offsets)
        if sets and len(sets) in (len(ids), total):
            chunk.columns[TOP_P] = Column(sets)
    return chunk


def _take_sampling_mask(chunk: Chunk) -> None:
    """From the worker's own fields into those that every engine has."""
    columns = chunk.columns
    if SAMPLING_MASK not in columns or not columns[SAMPLING_MASK].values:
        return
    with suppress(msgspec.ValidationError):  # Then the turn has no masks, and its row says so.
        columns[TOP_P] = Column(msgspec.convert(columns[SAMPLING_MASK].values, list[list[Count]]))
        # With `sampling_logprobs_mode`, these may be lists.
        if SAMPLING_LOGPROBS in columns and columns[SAMPLING_LOGPROBS].values:
            columns[TOP_P_LOGPROBS] = Column(msgspec.convert(columns[SAMPLING_LOGPROBS].values, list[float]))


def finish_of(reason: FinishReason, tokens: int) -> Finish:
    # A request that is aborted in the queue although it has tokens was retracted. If its rid is used again, SGLang
    # puts stale text into the reply.
    was_retracted = reason.type == "abort" and "queue" in (reason.message or "") and tokens > 0
    matched = reason.matched if isinstance(reason.matched, str | int) else None
    return Finish(reason.type, matched, numerical_failure=matched == "NaN happened", keeps_state=was_retracted)


def _raise_if_error(reason: FinishReason | None, body: bytes) -> None:
    if reason and reason.type == "abort" and reason.status_code:
        raise ErrorInStream(_status(reason.status_code), body, message=reason.message or "the worker refused it")


def _status(code: Any) -> int:
    if isinstance(code, int) and 400 <= code < 600:
        return code
    return 400


def _tokens_in(entries: list[Logprob | None]) -> list[int]:
    return [entry.token for entry in entries if entry and entry.token is not None]


def add_logprobs(chunk: Chunk, entries: list[Any], top: list[list[Logprob] | None], ids: list[int]) -> None:
    """`entries` must be about `ids`. A null among them is only that one's logprob missing."""
    if len(entries) == len(ids) and not all(entries):
        entries = [entry or Logprob(None, token) for entry, token in zip(entries, ids, strict=True)]
    if len(entries) != len(ids) or [entry.token for entry in entries] != ids:
        chunk.misaligned = True
        return
    chunk.logprobs = [entry.value for entry in entries]
    if top and len(top) == len(ids):
        chunk.columns[TOP_LOGPROBS] = Column([[(one.value, one.token) for one in choices or ()] for choices in top])


def _top_p_sets(ids: Int32s, offsets: Int32s) -> list[list[int]]:
    """None at all, unless the two fit each other."""
    try:
        tokens, bounds = _int32s(ids), _int32s(offsets)
    except (ValueError, struct.error):
        return []
    if not bounds or bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, len(tokens)):
        return []
    return [tokens[start:end] for start, end in pairwise(bounds)]


def _int32s(value: Int32s) -> list[int]:
    if isinstance(value, list):
        return value
    packed = base64.b64decode(value)
    return list(struct.unpack(f"<{len(packed) // 4}I", packed))


def _raw_reply(body: bytes, request: WorkerRequest, has_text: bool) -> RawReply:
    """A worker without a tokenizer sends no text, which a client that sent text cannot do without."""
    return RawReply(DIALECT, with_clients_rid(body, request), forwardable=has_text or not request.generation.as_text)


def with_clients_rid(body: bytes, request: WorkerRequest) -> bytes:
    if request.rid == request.generation.rid:
        return body
    return body.replace(msgspec.json.encode(request.rid), msgspec.json.encode(request.generation.rid), 1)


def _is_per_token(key: str) -> bool:
    return key.startswith("output_") and not key.endswith("_length")


def _possible_columns(body: bytes) -> list[tuple[str, Raw]]:
    meta = decode_reply(body, AllFields).meta_info
    others = [(key, raw) for key, raw in meta.items() if key not in KNOWN and not key.startswith(NOT_PER_TOKEN)]
    return [(key, raw) for key, raw in others if _is_per_token(key) or bytes(memoryview(raw)[:1]) == b"["]


def _add_column(chunk: Chunk, key: str, value: Any, fitting_lengths: tuple[int, ...]) -> None:
    if isinstance(value, list) and value and len(value) in fitting_lengths:
        chunk.columns[key] = Column(value, required=_is_per_token(key))
    elif value and _is_per_token(key):
        chunk.columns[key] = Column([], required=True)  # We cannot split it by token, so it is never whole.


def with_prompt_scores(decoded: bytes, prefilled: bytes) -> bytes:
    """A decode server's reply or batch of replies, with the input logprobs that only the prefill server has."""
    replies = decode_reply(decoded, Json | list[Json])
    scored = decode_reply(prefilled, Json | list[Json])
    try:
        for reply, other in zip(_as_batch(replies), _as_batch(scored), strict=True):
            reply["meta_info"] |= {key: value for key, value in other["meta_info"].items() if key.startswith("input_")}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Unreachable(f"its reply is garbled: {error!r}") from None
    return msgspec.json.encode(replies)


def _as_batch(replies: Json | list[Json]) -> list[Json]:
    if isinstance(replies, list):
        return replies
    return [replies]
