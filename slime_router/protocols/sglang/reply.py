"""Writing a `/generate` reply or stream, as one uninterrupted call to SGLang would have given it.

Usually that is the worker's own bytes. Otherwise the tokens come from the output, and any other fields that the
workers sent are joined across attempts.
"""

from collections import defaultdict
from functools import reduce
from itertools import accumulate, chain, zip_longest
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from radix.turn import pack_ids
from slime_router.core.reply import TOP_LOGPROBS, TOP_P, TOP_P_LOGPROBS, RawReply
from slime_router.core.sampling import Json
from slime_router.generate.output import Output, Sent
from slime_router.protocols.base import Writer
from slime_router.web.exchange import ServerEvent
from slime_router.web.json_body import decode_reply

ABORTED: Json = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
# These are written from the output, so the workers' own are not even decoded.
REWRITTEN = ("output_token_logprobs", "output_top_logprobs", "top_p_token_offsets", "weight_versions", "routed_experts")
# These describe the client's prompt, so the first attempt that read it has the right values.
OF_PROMPT = ("prompt_tokens", "cached_tokens", "input_", "image_tokens", "audio_tokens", "video_tokens")
SUMMED = ("e2e_latency", "num_retractions", "reasoning_tokens", "spec_")
AVERAGED = ("_rate", "_length")


class GenerateWriter(Writer):
    def __init__(self, as_list: bool) -> None:
        self._as_list = as_list
        self.relays = not as_list
        self._sent: dict[int, Sent] = defaultdict(Sent)

    def reply(self, outputs: list[Output]) -> bytes:
        replies = [output.verbatim or _written(output, output.text, Sent()) for output in outputs]
        if self._as_list:
            return b"[%b]" % b",".join(replies)
        return replies[0]

    def events(self, index: int, output: Output) -> list[ServerEvent]:
        if output.verbatim:
            data, chars = output.verbatim, output.verbatim_chars
        else:
            # A stream goes on in the way that its first worker began it.
            incremental = bool(output.raw_replies) and output.raw_replies[0].incremental
            text = output.text
            sent = max(self._sent[index], output.relayed) if incremental else Sent()
            data, chars = _written(output, text, sent), len(text)
        self._sent[index] = Sent(len(output.ids), chars)
        if self._as_list:
            data = b'%b,"index":%d}' % (data.rstrip()[:-1], index)
        return [ServerEvent(data)]


def _written(output: Output, text: str, sent: Sent) -> bytes:
    """The output beyond what has been `sent`."""
    attempts = [
        _fields_of(raw_reply) for raw_reply in output.raw_replies if raw_reply.dialect == output.request.dialect
    ]
    reply: Json = {}
    for fields, _ in reversed(attempts):
        reply |= fields
    meta = reduce(_join, (meta for _, meta in attempts), Json())
    meta |= {
        "id": output.request.rid,
        "finish_reason": _finish_reason(output, meta.get("finish_reason")),
        "prompt_tokens": output.prompt_tokens or output.prompt_length,
        "completion_tokens": len(output.ids),
    }
    if output.oldest_version is not None:
        meta["weight_version"] = output.oldest_version
    if output.cached_tokens is not None:
        meta["cached_tokens"] = output.cached_tokens
    _write_logprobs(meta, output, sent.tokens)
    _write_top_p(meta, output, sent.tokens)
    _write_other_columns(meta, output, sent.tokens)
    if output.finish:
        meta["weight_versions"] = [replace(span, kv_version="") for span in output.spans]
        if output.has_all_experts:
            meta["routed_experts"] = output.experts
    reply |= {"text": text[sent.chars :], "output_ids": output.ids[sent.tokens :], "meta_info": meta}
    return msgspec.json.encode(reply)


def _fields_of(raw_reply: RawReply) -> tuple[Json, Json]:
    """A worker's reply, and apart from it its `meta_info`."""
    fields = decode_reply(raw_reply.body, dict[str, Raw])
    meta = decode_reply(bytes(fields.pop("meta_info")), dict[str, Raw])
    return fields, {key: decode_reply(bytes(raw), object) for key, raw in meta.items() if key not in REWRITTEN}


def _finish_reason(output: Output, workers: Any) -> Json | None:
    finish = output.finish
    if finish is None:
        return None
    if finish.type == "length":
        return {"type": "length", "length": len(output.ids)}
    if isinstance(workers, dict) and (workers.get("type"), workers.get("matched")) == (finish.type, finish.matched):
        return workers
    if finish.type == "abort":
        return ABORTED
    return {"type": finish.type, "matched": finish.matched}


def _write_logprobs(meta: Json, output: Output, first: int) -> None:
    wants_text = bytes(output.request.extras.get("return_text_in_logprobs", b"")) == b"true"
    vocabulary = output.model.encoder.vocabulary

    def entries(pairs: Any) -> list[tuple[Any, ...]]:
        if wants_text:
            return [(value, token, vocabulary.decode([token or 0])) for value, token in pairs]
        return [(value, token, None) for value, token in pairs]

    meta["output_token_logprobs"] = entries(zip(output.logprobs[first:], output.ids[first:], strict=True))
    if "output_token_logprobs_length" in meta:
        meta["output_token_logprobs_length"] = len(output.ids)
    top = output.whole_column(TOP_LOGPROBS)
    if top is not None:
        meta["output_top_logprobs"] = list(map(entries, top[first:]))


def _write_top_p(meta: Json, output: Output, first: int) -> None:
    as_base64 = isinstance(meta.pop("top_p_token_ids", None), str)
    sets = output.whole_column(TOP_P)
    if sets is None:
        return
    if output.request.sampling_mask:
        meta["output_token_sampling_mask"], meta["output_token_sampling_mask_length"] = sets[first:], len(sets)
        if output.logprobs_mode == "processed":
            meta["output_token_sampling_logprobs"] = output.logprobs[first:]
    ids = list(chain.from_iterable(sets[first:]))
    offsets = [0, *accumulate(map(len, sets[first:]))]
    if as_base64:
        meta |= {"top_p_token_ids": pack_ids(ids), "top_p_token_offsets": pack_ids(offsets)}
    else:
        meta |= {"top_p_token_ids": ids, "top_p_token_offsets": offsets}


def _write_other_columns(meta: Json, output: Output, first: int) -> None:
    for key, column in output.columns.items():
        if key in (TOP_LOGPROBS, TOP_P, TOP_P_LOGPROBS):
            continue
        if len(column.values) == len(output.ids):
            meta[key] = column.values[first:]
            if f"{key}_length" in meta:
                meta[f"{key}_length"] = len(output.ids)
        elif column.required and len(output.raw_replies) > 1:  # It would not line up with the tokens.
            meta.pop(key, None)
            meta.pop(f"{key}_length", None)


def _join(earlier: Json, later: Json) -> Json:
    """Two attempts' `meta_info`. For keys that we do not know, the later value wins."""
    joined = earlier | later
    for key in earlier.keys() & later.keys():
        if key.startswith(OF_PROMPT) and "prompt_tokens" in earlier:
            joined[key] = earlier[key]
        elif key.startswith(SUMMED):
            joined[key] = _combined(key, earlier, later)
    return joined


def _combined(key: str, earlier: Json, later: Json) -> Any:
    first, second = earlier[key], later[key]
    if isinstance(first, list) and isinstance(second, list) and _are_numbers(*first, *second):
        return [one + other for one, other in zip_longest(first, second, fillvalue=0)]
    if not _are_numbers(first, second):
        return second
    if not key.endswith(AVERAGED):
        return first + second
    first_steps, second_steps = (meta.get("spec_verify_ct") or 0 for meta in (earlier, later))
    if not first_steps + second_steps:
        return second
    return (first * first_steps + second * second_steps) / (first_steps + second_steps)


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) for value in values)
