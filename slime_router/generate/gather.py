"""Adding one attempt's chunks to a generation's output, and working out which weights sampled them."""

from typing import Any

from msgspec.structs import replace

from slime_router.core.reply import Chunk, Column, Finish, RawReply, VersionSpan
from slime_router.core.request import WorkerRequest
from slime_router.core.versions import Versions
from slime_router.generate.output import MaskedSpan, Output, Sent


class Gatherer:
    """Once it is closed, the output has a version for every token that arrived."""

    def __init__(
        self, output: Output, request: WorkerRequest, version: str, kv_version: str, versions: Versions
    ) -> None:
        """`version` is the last that the worker is known to have had before it got the request.

        `kv_version` is the oldest whose KV the request could find there.
        """
        self.output = output
        output.finish = None
        self._request = request
        self._version = version
        self._kv_version = kv_version
        self.cached_tokens: int | None = None
        self._versions = versions
        self._base = len(output.ids)
        self.count = 0
        self._sightings: list[VersionSpan] = []  # What the chunks' own versions prove.
        self._last: Chunk | None = None
        self._raw_reply: RawReply | None = None
        self._text_before = len(output.decoded) if self._base else 0

    def add(self, chunk: Chunk) -> None:
        output = self.output
        if not output.ids and chunk.text:
            output.decoded.begins_as(chunk.text)
        self._add_tokens(chunk)
        self._note_version(chunk)
        self._note_prompt(chunk)
        self._note_original(chunk)
        self._last = chunk
        output.finish = self._finish(chunk)
        found = None
        if not chunk.stops_checked:
            found = output.decoded.first_stop()
        elif self._base:
            found = output.decoded.first_stop(across=self._text_before)  # Which the worker cannot see.
        if found:
            output.end_at(found)
        if output.model.placeholder_ids:
            output.end_before_placeholder(len(output.ids) - len(chunk.ids))
        if chunk.was_relayed:
            output.relayed = Sent(len(output.ids), output.verbatim_chars)

    def catch_up(self) -> None:
        """With the events that the client has, and that the engine had not parsed when the attempt broke off."""
        for chunk in self._request.relay.catch_up() if self._request.relay else ():
            self.add(chunk)

    def _finish(self, chunk: Chunk) -> Finish | None:
        """Not every engine names the end token that it stopped at."""
        output = self.output
        is_unnamed = chunk.raw_reply is None and chunk.finish == Finish("stop")
        if is_unnamed and self.count and output.request.sampling.stops_at(output.ids[-1], output.model.stop_ids):
            return Finish("stop", output.ids[-1])
        return chunk.finish

    def _add_tokens(self, chunk: Chunk) -> None:
        output = self.output
        start = len(output.ids)
        output.ids += chunk.ids
        self.count += len(chunk.ids)
        self._write_last(output.logprobs, chunk.logprobs)
        output.logprobs += [None] * (len(output.ids) - len(output.logprobs))
        if chunk.misaligned:
            output.masked.append(MaskedSpan("misaligned_logprobs", start, len(output.ids)))
        for name, (values, required) in chunk.columns.items():
            self._write_last(output.columns.setdefault(name, Column([], required)).values, values)

    def _write_last(self, column: list[Any], values: list[Any]) -> None:
        """Make `values` the entries of the last tokens, unless that would leave a gap before them."""
        first = len(self.output.ids) - len(values)
        if values and self._base <= first <= len(column):
            column[first:] = values

    def _note_version(self, chunk: Chunk) -> None:
        """A chunk names the version at its own time. Its tokens may be as old as the chunk before."""
        if chunk.began_under and not self._sightings:
            self._version = chunk.began_under
        now = chunk.version or self._version
        self.output.version = now
        if chunk.ids:
            version, through = self._versions.between(self._version, now)
            _append(self._sightings, VersionSpan(version, self.count - len(chunk.ids), self.count, through))
            self._version = now

    def may_be_as_new_as(self, version: str) -> None:
        """Widen the range of chunks that named no version, and were never followed by one that did."""
        if self._versions.rank(version) > self._versions.rank(self._version):
            self._sightings = [VersionSpan(self._version, 0, self.count, version)]

    def _note_prompt(self, chunk: Chunk) -> None:
        """The client's prompt is the first attempt's."""
        if chunk.cached_tokens is not None:
            self.cached_tokens = chunk.cached_tokens
        if self._base:
            return
        output = self.output
        output.prompt_ids = chunk.prompt_ids or output.prompt_ids
        output.media_places = chunk.media_places or output.media_places
        if chunk.prompt_scores is not None:
            output.prompt_scores = chunk.prompt_scores
        if chunk.prompt_tokens is not None:
            output.prompt_tokens = chunk.prompt_tokens
            output.cached_tokens = chunk.cached_tokens

    def _note_original(self, chunk: Chunk) -> None:
        """The one rule for passing bytes straight through: both edges speak one dialect, and it is a single attempt."""
        output, raw_reply = self.output, chunk.raw_reply
        output.verbatim = None
        output.workers_text = None
        if not self._base and not self._request.stream:
            output.workers_text = chunk.text
        if raw_reply is None:
            return
        if self._raw_reply is not None:
            output.raw_replies.pop()
        output.raw_replies.append(raw_reply)
        self._raw_reply = raw_reply
        if not self._base and raw_reply.forwardable and raw_reply.dialect == output.request.dialect:
            output.verbatim = raw_reply.body
            output.verbatim_chars += len(chunk.text or "")

    def close(self) -> None:
        output, last = self.output, self._last
        if last is None or not self.count:
            return
        total = len(output.ids)
        spans = [span for span in self._spans(last) if span.start < span.end]
        for span in spans:
            # If it found nothing cached, the oldest KV under it is what it computed itself.
            kv_version = spans[0].version if self.cached_tokens == 0 else self._kv_version
            start, end = self._base + span.start, min(self._base + span.end, total)
            other_weights = "" if kv_version == span.version else kv_version
            _append(output.spans, VersionSpan(span.version, start, end, span.through, other_weights))
        if output.oldest_version != output.version:
            output.verbatim = None  # It names the newest.
        if self._base and last.prompt_tokens not in (None, self._request.length):
            output.masked.append(MaskedSpan("unknown_context", self._base, total))
        if last.experts and self._request.experts_start is not None:
            output.experts_top_k = last.experts_top_k or output.experts_top_k
            self._add_experts(last.experts, self._request.experts_start)

    def _spans(self, last: Chunk) -> list[VersionSpan]:
        if last.spans is None:
            return self._sightings
        if _cover(last.spans, self.count):
            return last.spans
        if not self._request.stream:
            self.output.masked.append(MaskedSpan("unknown_version", self._base, len(self.output.ids)))
        return self._sightings

    def _add_experts(self, rows: bytes, start: int) -> None:
        """There is a row for each position but the last."""
        output = self.output
        dropped = self._base + self.count - len(output.ids)  # Tokens beyond a stop string.
        end = self._request.length + self.count - 1
        if dropped:
            row_bytes = len(rows) // max(end - start, 1)
            rows = rows[: (end - dropped - start) * row_bytes]
        output.experts += rows
        output.experts_end = end - dropped


def _cover(spans: list[VersionSpan], count: int) -> bool:
    position = 0
    for span in spans:
        if span.start != position or span.end < position:
            return False
        position = span.end
    return position == count


def _append(spans: list[VersionSpan], span: VersionSpan) -> None:
    if span.end <= span.start:
        return
    if spans and replace(spans[-1], start=span.start, end=span.end) == span:
        spans[-1].end = span.end
    else:
        spans.append(span)
