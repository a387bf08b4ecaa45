"""A generation's output, gathered from streamed events and from attempts."""

import base64
import struct
from typing import Any

from radix.turn import pack_ids
from radix.versions import Versions
from slime_router.fleet.upstream import Unreachable
from slime_router.rollout import meta as metas
from slime_router.rollout.meta import LOGPROBS, Json
from slime_router.rollout.reply import Reply, decode
from slime_router.rollout.request import Request
from slime_router.rollout.text import ReplyText
from slime_router.text.model import Model

ABORTED: Json = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}


class Output:
    """Call `begin`, `absorb` for each event (a whole reply is one event), and `end`, once for each attempt."""

    def __init__(
        self, request: Request, model: Model, versions: Versions, prompt_length: int, experts_start: int
    ) -> None:
        self._versions = versions
        self._request, self._model, self._prompt_length = request, model, prompt_length
        self.ids: list[int] = []
        self.text = ReplyText(request, model.encoder.vocabulary)
        self.finish: Json | None = None
        self.unproven: list[tuple[str, int, int]] = []  # Why tokens `start:end` must be masked.
        self.cumulative: bool | None = None  # How the worker streams, once its events have shown it.
        self.experts_next = experts_start
        self._experts: list[bytes] = []
        self._columns: dict[str, list[Any]] = {LOGPROBS: []}
        self._spans: list[Json] = []
        self._top: Json = {}
        self._meta: Json = {}
        self.sent_tokens = self.sent_chars = 0
        self.begin("")

    def begin(self, version: str) -> None:
        """`version` is the worker's, as far as we know."""
        self._base, self._cut, self.version = len(self.ids), len(self.text.text), version
        self._attempt: Json = {}
        self._seen: list[tuple[str, str, int]] = []  # For each event: its oldest and newest version, and its end.
        self.finish = self.cumulative = None

    def absorb(self, data: bytes) -> Json:
        """Returns the event, decoded. A garbled one raises, and adds no token."""
        decode(data, Reply)
        try:
            self._absorb(event := decode(data, Json))
        except (TypeError, ValueError, struct.error) as error:
            raise Unreachable(f"its reply is garbled: {error!r}") from None
        return event

    def _absorb(self, event: Json) -> None:
        # Events are cumulative or incremental, and an incremental stream can resend all that it has.
        # Lengths tell which, field by field.
        meta, had = event["meta_info"], len(self.ids) - self._base
        columns, ids = metas.columns_of(meta), event.get("output_ids") or []
        entries = columns.get(LOGPROBS, [])
        count = meta.get("completion_tokens", len(ids or entries))
        if meta.get("finish_reason") and not had:
            count = len(ids) or count
        if (new := count - had) > 0:
            if had:
                self.cumulative = len(ids) == count
            added = ids[-new:] if len(ids) in (count, new) else [entry and entry[1] for entry in entries[-new:]]
            if len(added) != new:
                raise ValueError(f"an event has {len(added)} of its {new} new tokens")
            pack_ids(added)  # Raises unless they are token ids.
            self.text.extend(added, event.get("text") or "")
            self.ids += added
            # An event names the version at its own time. Its tokens may be as old as the event before.
            version = str(meta.get("weight_version", self.version))
            self._seen.append((*self._versions.range(self.version, version), count))
            self.version = version
        for key, values in columns.items():
            column = self._columns.setdefault(key, [])
            if len(values) == count and new >= 0 and len(column) >= self._base:
                column[self._base :] = values
            elif len(values) == new and len(column) == self._base + had:
                column += values
        logprobs = self._columns[LOGPROBS]
        logprobs += ([None, token, None] for token in self.ids[len(logprobs) :])
        self._top = event | self._top if self._base else event
        self._attempt = self._attempt | meta
        self.finish = meta.get("finish_reason")
        if self._base:
            self._stop_at(self._cut)  # The worker cannot see a stop string that began before the cut.

    def _stop_at(self, begins_before: int) -> bool:
        if (found := self.text.find_stop(begins_before)) is None:
            return False
        self.finish = {"type": "stop", "matched": found[0]}
        for column in (self.ids, *self._columns.values()):
            del column[found[1] :]
        return True

    def end(self) -> None:
        meta, base, total = self._attempt, self._base, len(self.ids)
        self._attempt = {}
        count = self._seen[-1][2] if self._seen else 0
        spans = meta.get("weight_versions")
        if spans and spans[-1]["end"] == count:
            found = [(str(span["version"]), span.get("through") or "", span["end"]) for span in spans]
        else:
            found = self._seen
        start = base
        for version, through, end in found:
            if (end := min(base + end, total)) > start:
                last = self._spans[-1] if self._spans else {}
                if (last.get("version"), last.get("through", "")) == (version, through):
                    last["end"] = end
                else:
                    span = {"version": version, "start": start, "end": end}
                    self._spans.append(span | {"through": through} if through else span)
                start = end
        if base and count and meta.get("prompt_tokens") not in (None, self._prompt_length + base):
            self.unproven.append(("unknown_context", base, total))
        if count and isinstance(experts := meta.get("routed_experts"), str):
            self._add_experts(base64.b64decode(experts), self._prompt_length + base + count - 1)
        if not count:
            meta = {key: value for key, value in meta.items() if not (self.ids and key.startswith(metas.OF_PROMPT))}
        self._meta = metas.join(self._meta, meta)
        self._base, self._seen = total, []

    def _add_experts(self, rows: bytes, end: int) -> None:
        size = len(rows) // max(end - self.experts_next, 1)
        end = self._prompt_length + len(self.ids) - 1
        self._experts.append(rows[: (end - self.experts_next) * size])
        self.experts_next = end

    @property
    def mergeable(self) -> bool:
        """Whether every per-token field so far can be continued."""
        if max(self.ids, default=0) >= self._model.embedding_rows:
            return False  # Sent back in a prompt, that id would kill the worker.
        keys = (key for key, value in self._meta.items() if metas.must_be_per_token(key) and value)
        return all(len(self._columns.get(key, ())) == len(self.ids) for key in keys)

    @property
    def versions(self) -> int:
        return len(self._spans) + any("through" in span for span in self._spans)

    def settle_abort(self) -> bool:
        """An abort outranks every other reason to finish. If there was one, it becomes the reason."""
        params, budget = self._request.params, self._request.budget
        if not self.ids or self._stop_at(len(self.text.text)):
            return bool(self.ids)
        last = self.ids[-1]
        if not params.get("ignore_eos") and (
            last in self._model.stop_ids or last in (params.get("stop_token_ids") or ())
        ):
            self.finish = {"type": "stop", "matched": last}
        elif budget is not None and len(self.ids) >= budget:
            self.finish = {"type": "length"}
        else:
            return False
        return True

    def event(self, rid: str, *, final: bool, deltas: bool = False) -> Json:
        """The output so far as one worker would have sent it; with `deltas`, only what has not been sent."""
        total, finish = len(self.ids), (self.finish or ABORTED) if final else None
        text = self.text.final(finish) if finish else self.text.settled()
        meta = metas.join(self._meta, self._attempt)
        first, chars = (self.sent_tokens, self.sent_chars) if deltas else (0, 0)
        for key, column in self._columns.items():
            if len(column) == total:
                metas.write_column(meta, key, column[first:], total)
            elif metas.must_be_per_token(key) and meta.get(key):
                metas.drop_column(meta, key)  # It would not line up with the tokens.
        for key in ("weight_versions", "routed_experts"):
            meta.pop(key, None)
        meta |= {"id": rid, "finish_reason": finish, "completion_tokens": total}
        meta.setdefault("prompt_tokens", self._prompt_length)
        if finish:
            meta["weight_versions"] = self._spans
            meta.setdefault("weight_version", self.version)
            if finish["type"] == "length":
                meta["finish_reason"] = finish | {"length": total}
            if self._experts and self.experts_next == self._prompt_length + total - 1:
                meta["routed_experts"] = b"".join(self._experts)
        return self._top | {"text": text[chars:], "output_ids": self.ids[first:], "meta_info": meta}

    def mark_sent(self, text: str, deltas: bool) -> None:
        self.sent_tokens, self.sent_chars = len(self.ids), len(text) + (self.sent_chars if deltas else 0)
