"""Stage 4: turn a reply into a turn, masking whatever cannot be proved."""

import logging
import math
from collections.abc import Sequence

import msgspec

from radix.draft import Draft
from radix.spelling import Spelled, spell_ids
from radix.trajectory import expert_row_bytes, expert_rows, flatten
from radix.turn import Shown, Span, Turn, pack_ids, pack_logprobs, unpack_ids
from radix.versions import Versions
from slime_router.fleet.fleet import Fleet
from slime_router.rollout.execute import Job, Outcome
from slime_router.rollout.ledger import Ledger
from slime_router.rollout.meta import top_p_data
from slime_router.rollout.prepare import Prepared, link_ids, parse_ids, unexpanded_ids
from slime_router.rollout.reply import Meta, Reply, decode

logger = logging.getLogger(__name__)

# SGLang writes minus infinity as the lowest float32.
LOWEST_LOGPROB = -1e38
# Rounding can put a logprob just above zero.
HIGHEST_LOGPROB = 1e-3
ANY_ID = 2**32

Doubt = tuple[str, int, int]


def _logprobs(reply: Reply) -> tuple[list[float], list[Doubt]]:
    ids, entries = reply.ids, reply.meta_info.output_token_logprobs or []
    try:
        if [entry.token for entry in entries] == ids:  # type: ignore[union-attr]
            values: list[float] = [entry.value for entry in entries]  # type: ignore[union-attr, misc]
            if sum(values) > LOWEST_LOGPROB and max(values) <= HIGHEST_LOGPROB:
                return values, []
    except (AttributeError, TypeError):
        pass  # There is a null among them.
    if len(entries) != len(ids) or any(
        entry and entry.token != token for entry, token in zip(entries, ids, strict=True)
    ):
        return [0.0] * len(ids), [("misaligned_logprobs", 0, len(ids))]
    found = [entry.value if entry else None for entry in entries]
    doubts = [
        ("missing_logprob" if value is None else "nonfinite_logprob", index, index + 1)
        for index, value in enumerate(found)
        if value is None or value <= LOWEST_LOGPROB
    ]
    doubts += [
        ("impossible_logprob", index, index + 1)
        for index, value in enumerate(found)
        if value is not None and value > HIGHEST_LOGPROB
    ]
    return [value or 0.0 for value in found], doubts


def _version_ends(meta: Meta, length: int, before: str, versions: Versions) -> list[tuple[str, str, int]] | None:
    """Each span's version, `through` and end. None if the worker's spans do not cover the reply."""
    if not meta.weight_versions:
        after = before if meta.weight_version is None else str(meta.weight_version)
        return [(*versions.range(before, after), length)]
    ends, position = [], 0
    for span in meta.weight_versions:
        if span.start != position or span.end < position:
            return None
        if span.end > position:
            ends.append((str(span.version), span.through, position := span.end))
    return ends if position == length else None


class Recorder:
    def __init__(self, ledger: Ledger, fleet: Fleet) -> None:
        self._ledger, self._fleet, self._stats = ledger, fleet, ledger.stats

    async def record(self, job: Job, prepared: Prepared, outcome: Outcome, choice: bool) -> None:
        """Also puts into `outcome.body` the routed experts that the client asked for."""
        reply, cache = outcome.reply, self._ledger.cache
        if not reply.ids:
            self._stats["unrecorded.no_tokens"] += 1
        elif not job.request.media:
            await self._record(job, prepared, prepared.draft, outcome, choice)
        elif not reply.prompt_token_ids:
            self._stats["unrecorded.no_prompt_ids"] += 1
            logger.warning("rid=%s: not recorded: the worker did not return the prompt's ids", job.request.rid)
        elif (draft := self._as_processed(job, prepared, reply.prompt_token_ids)) is prepared.draft:
            await self._record(job, prepared, draft, outcome, choice)
        else:
            try:
                await self._record(job, prepared, draft, outcome, choice)
            finally:
                cache.release(draft)

    def _as_processed(self, job: Job, prepared: Prepared, ids: list[int]) -> Draft:
        """With media, the worker makes its own prompt ids. The turn is linked by those."""
        sent, cache = prepared.draft, self._ledger.cache
        if sent.resident.dropped or flatten(sent.path()).ids.tolist() == ids[: sent.reused]:
            sent.context, sent.spelled_context = pack_ids(ids[sent.reused :]), b""
            return sent
        draft, _ = link_ids(cache, job.request, spell_ids(ids), sent.resident)
        draft.context, draft.fork = pack_ids(ids[draft.reused :]), "retokenized"
        draft.judge_link(cache.vocabulary)
        return draft

    async def _record(self, job: Job, prepared: Prepared, draft: Draft, outcome: Outcome, choice: bool) -> None:
        turn, spelled = self._turn(job, prepared, draft, outcome, choice)
        outcome.reply.forget_tokens()
        if await self._ledger.record(draft.resident, turn, draft.wording, spelled):
            self._count(draft, turn.length)

    def _turn(self, job: Job, prepared: Prepared, draft: Draft, outcome: Outcome, choice: bool) -> tuple[Turn, Spelled]:
        request, reply, route = job.request, outcome.reply, outcome.route
        ids, meta = reply.ids, reply.meta_info
        assert route is not None

        logprobs, doubts = _logprobs(reply)
        if reply.finish.matched == "NaN happened":
            doubts.append(("nan_stop", 0, len(ids)))
        if meta.prompt_tokens not in (None, draft.length):
            doubts.append(("unknown_context", 0, len(ids)))
        sound, rows = len(ids), job.model.embedding_rows
        if max(ids) >= rows:
            # What follows such an id has a context that no model can have had.
            sound = next(index for index, token in enumerate(ids) if token >= rows)
            doubts.insert(0, ("impossible_token", sound, len(ids)))
        before = outcome.version_before or route.worker.version
        if (ends := _version_ends(meta, len(ids), before, self._fleet.versions)) is None:
            doubts.append(("unknown_version", 0, len(ids)))
            ends = [(str(meta.weight_version), "", len(ids))]
        self._mask(job, logprobs, doubts + outcome.unproven)
        spans, start = [], 0
        for version, through, end in ends:
            spans.append(Span(version, self._fleet.epoch_of(through or version, job.epoch), start, end, through))
            self._stats["tokens_in_version_ranges"] += end - start if through else 0
            start = end

        text = reply.text.encode()
        shown, whole_tokens = self._shown(reply, text, request.hides_specials)
        if shown.tokens > sound:  # No later prompt may take up the impossible id.
            vocabulary = self._ledger.cache.vocabulary
            count = vocabulary.last_character(ids, sound, shown.hides_specials)
            shown = Shown(count, shown.hides_specials, shown.strips_space)
            whole_tokens = vocabulary.shown_text(ids, shown)
        top_p = (b"", b"")
        if meta.top_p_token_offsets is not None:
            top_p = top_p_data(meta.top_p_token_ids, meta.top_p_token_offsets, len(ids))
        tag = note = b""
        if request.annotate:
            beyond = text[len(whole_tokens) :] if text.startswith(whole_tokens) else b""
            tag, note = request.annotate(reply.text, reply.finish.type, beyond)

        turn = draft.turn(
            id=self._ledger.cache.clock.next(),
            sampled=pack_ids(ids),
            logprobs=pack_logprobs(logprobs),
            spans=tuple(spans),
            shown=shown,
            finish=reply.finish.type,
            params=msgspec.json.encode(request.params),
            worker=route.holder.base,
            rank=route.rank,
            adapter=request.adapter,
            media=request.media,
            choice=choice,
            unexpanded=self._unexpanded(job, prepared, draft) if request.media else b"",
            top_p_ids=top_p[0],
            top_p_offsets=top_p[1],
            experts=self._experts(job, prepared, draft.length + len(ids) - 1, outcome),
            experts_start=job.experts_start,
            tag=tag,
            note=note,
        )
        return turn, Spelled(draft.spelled_context, whole_tokens)

    def _unexpanded(self, job: Job, prepared: Prepared, draft: Draft) -> bytes:
        """The turn's context as it was sent, if the worker has expanded placeholders in it."""
        sent = parse_ids(b"".join(prepared.ids), ANY_ID)
        known = unexpanded_ids(draft.path())
        if not sent.startswith(known):
            # The worker tokenized an earlier reply differently, so only their texts line up.
            spell = self._ledger.cache.vocabulary.spell
            text, known_text = spell(unpack_ids(sent)), spell(unpack_ids(known))
            return job.model.encoder.encode_after(text[len(known_text) :]) if text.startswith(known_text) else b""
        return b"" if sent[len(known) :] == draft.context else sent[len(known) :]

    def _shown(self, reply: Reply, text: bytes, hides_specials: bool) -> tuple[Shown, bytes]:
        vocabulary, ids = self._ledger.cache.vocabulary, reply.ids
        if found := vocabulary.align(ids, text, hides_specials) or vocabulary.align(ids, text, not hides_specials):
            return found
        self._stats["text_mismatches"] += 1
        count = len(ids) - isinstance(reply.finish.matched, int)
        shown = Shown(vocabulary.last_character(ids, count, hides_specials), hides_specials)
        return shown, vocabulary.shown_text(ids, shown)

    def _mask(self, job: Job, logprobs: list[float], doubts: Sequence[Doubt]) -> None:
        for cause, start, end in doubts:
            for index in range(start, end):
                self._stats[f"tokens_masked.{cause}"] += not math.isnan(logprobs[index])
                logprobs[index] = math.nan
        if doubts:
            causes = ", ".join(sorted({cause for cause, _, _ in doubts}))
            logger.warning(
                "rid=%s session=%r: sampled tokens are masked: %s", job.request.rid, job.request.session, causes
            )

    def _count(self, draft: Draft, sampled: int) -> None:
        stats = self._stats
        stats["turns"] += 1
        stats["sampled_tokens"] += sampled
        if draft.fork:
            stats[f"forks.{draft.fork}"] += 1
        if draft.parent and draft.link != "branch" and (left := draft.parent.turn.length - draft.kept):
            stats["tokens_left_out." + ("hidden_tail" if draft.link == "whole" else "trimmed")] += left

    def _experts(self, job: Job, prepared: Prepared, end: int, outcome: Outcome) -> bytes:
        """The new rows of routed experts, for positions from `job.experts_start` to `end`."""
        fetched, wanted, known = outcome.reply.meta_info.routed_experts, job.request.experts_start, job.experts_start
        if not fetched or wanted is None or end <= known:
            return b""
        path = prepared.path or []
        size = expert_row_bytes(path[-1][0]) if known else len(fetched) // end
        if known and len(fetched) == size * end:
            fetched = fetched[size * known :]  # A worker that ignores `routed_experts_start_len`.
        elif len(fetched) != size * (end - known):
            logger.warning(
                "rid=%s: routed experts are not recorded: they do not fit %d rows", job.request.rid, end - known
            )
            return b""
        elif wanted == known:
            return fetched
        rows = b"".join([*expert_rows(path, wanted, known), memoryview(fetched)[max(wanted - known, 0) * size :]])
        body = decode(outcome.body, dict[str, msgspec.Raw])
        meta = decode(bytes(body["meta_info"]), dict[str, msgspec.Raw])
        outcome.body = msgspec.json.encode({**body, "meta_info": {**meta, "routed_experts": rows}})
        return fetched
