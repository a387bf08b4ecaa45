"""Turning a generation's output into a recorded turn, with whatever cannot be proved masked."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from typing import Any

import msgspec

from radix import experts
from radix.pending import PendingTurn
from radix.spelling import Alignment, spell_ids
from radix.trajectory import flatten
from radix.turn import Span, pack_ids, pack_logprobs, unpack_ids
from slime_router.generation import GenerationRequest
from slime_router.ledger.ledger import Ledger
from slime_router.rollout.execute import Job
from slime_router.rollout.output import TOP_P, Doubt, Output
from slime_router.rollout.prepare import Prepared, search_for, unexpanded_ids
from slime_router.text.ids import parse_ids

logger = logging.getLogger(__name__)

# Below this a logprob stands for minus infinity. Rounding can put one just above zero.
LOWEST_LOGPROB = -1e38
HIGHEST_LOGPROB = 1e-3
ANY_ID = 2**32


class Recorder:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cache = ledger.cache
        self._stats = ledger.stats

    async def record(self, job: Job, prepared: Prepared, output: Output, *, is_choice: bool) -> None:
        """Also leaves in `output` the routed experts that the client asked for."""
        if not output.ids:
            self._stats["unrecorded.no_tokens"] += 1
        elif not job.request.media:
            await self._record(job, prepared, prepared.pending, output, is_choice)
        elif output.prompt_ids:
            with self._as_processed(job.request, prepared.pending, output.prompt_ids) as pending:
                await self._record(job, prepared, pending, output, is_choice)
        else:
            self._stats["unrecorded.no_prompt_ids"] += 1
            logger.warning("rid=%s: not recorded: the worker did not return the prompt's ids", job.request.rid)

    @contextmanager
    def _as_processed(self, request: GenerationRequest, sent: PendingTurn, ids: list[int]) -> Iterator[PendingTurn]:
        """With media, the worker makes its own prompt ids. The turn is linked by those."""
        cache = self._cache
        if sent.rollout.dropped or flatten(sent.path()).ids.tolist() == ids[: sent.reused]:
            sent.context = pack_ids(ids[sent.reused :])
            sent.spelled_context = b""
            yield sent
            return
        match = cache.by_ids.find_one(spell_ids(ids), search_for(request))
        with cache.begin_turn(request.session, match, sent.rollout) as pending:
            pending.context = pack_ids(ids[pending.reused :])
            pending.fork = "retokenized"
            pending.judge_link(cache.vocabulary)
            yield pending

    async def _record(self, job: Job, prepared: Prepared, pending: PendingTurn, output: Output, choice: bool) -> None:
        assert job.route is not None
        request, place = job.request, job.route.place
        sound = _sound_tokens(output)
        logprobs = self._masked(request, output, _doubts(output, sound, pending.length))
        alignment = self._align(output, sound)
        extras: dict[str, Any] = {}
        flags = request.flags
        if prepared.conversation:
            flags += ("malformed_call",) * output.parsed().malformed
            extras["tag"], extras["note"] = prepared.conversation.name_reply(output, alignment.text)
        if request.media:
            extras["own_unexpanded"] = self._unexpanded(prepared, pending)
        top_p = output.whole_column(TOP_P)
        if top_p:
            extras["top_p_ids"] = pack_ids(list(chain.from_iterable(top_p)))
            extras["top_p_offsets"] = pack_ids([0, *accumulate(map(len, top_p))])
        if output.experts:
            extras["experts"] = self._new_experts(prepared, output, pending.length + len(output.ids) - 1)
            extras["experts_start"] = prepared.known_experts
        turn = pending.turn(
            id=self._cache.clock.next(),
            sampled=pack_ids(output.ids),
            logprobs=pack_logprobs(logprobs),
            spans=self._spans(output, job.epoch),
            shown=alignment.shown,
            finish=output.finish_type,
            params=msgspec.json.encode(request.sampling.values),
            logprobs_mode=output.logprobs_mode,
            worker=place.address,
            rank=place.rank,
            adapter=request.adapter,
            media=request.media,
            choice=choice,
            retry=request.is_retry,
            model=request.caller.model,
            agent=request.caller.agent,
            flags=tuple(dict.fromkeys(flags)),
            **extras,
        )
        if await self._ledger.record(pending, turn, alignment.text):
            self._count(pending, turn.length)

    def _masked(self, request: GenerationRequest, output: Output, doubts: list[Doubt]) -> list[float]:
        """The logprobs, with NaN for each token in doubt. A token is counted under the first cause that it has."""
        logprobs: list[Any] = output.logprobs
        if not doubts:
            return logprobs
        logprobs = [value or 0.0 for value in logprobs]
        for cause, start, end in doubts:
            for index in range(start, min(end, len(logprobs))):
                if not math.isnan(logprobs[index]):
                    self._stats[f"tokens_masked.{cause}"] += 1
                    logprobs[index] = math.nan
        causes = ", ".join(sorted({doubt.cause for doubt in doubts}))
        logger.warning("rid=%s session=%r: sampled tokens are masked: %s", request.rid, request.session, causes)
        return logprobs

    def _spans(self, output: Output, began_in_epoch: int) -> tuple[Span, ...]:
        versions, spans = self._cache.versions, []
        for span in output.spans:
            # A relaunch may have ended the request's epoch since, and the new one not have got this far.
            epoch = versions.epoch if versions.reached(span.through or span.version) else began_in_epoch
            spans.append(Span(span.version, epoch, span.start, span.end, span.through))
            if span.through:
                self._stats["tokens_in_version_ranges"] += span.end - span.start
        return tuple(spans)

    def _align(self, output: Output, sound: int) -> Alignment:
        """Which tokens the client has seen in the text. No later prompt may take up one after the `sound` ones."""
        assert output.finish is not None
        vocabulary, ids, text = self._cache.vocabulary, output.ids, output.text.encode()
        hides_specials = output.request.sampling.hides_specials
        alignment = vocabulary.align(ids, text, hides_specials) or vocabulary.align(ids, text, not hides_specials)
        if alignment is None:
            self._stats["text_mismatches"] += 1
            ends_in_stop_token = isinstance(output.finish.matched, int)
            count = min(len(ids) - int(ends_in_stop_token), sound)
            return vocabulary.align_first(ids, count, hides_specials, strips_space=False)
        shown = alignment.shown
        if shown.tokens > sound:
            return vocabulary.align_first(ids, sound, shown.hides_specials, shown.strips_space)
        return alignment

    def _unexpanded(self, prepared: Prepared, pending: PendingTurn) -> bytes:
        """The turn's context as it was sent, if the worker has expanded placeholders in it."""
        sent = parse_ids(b"".join(prepared.ids), ANY_ID)
        known = unexpanded_ids(pending.path())
        if sent == known + pending.context:
            return b""
        if sent.startswith(known):
            return sent[len(known) :]
        # The worker tokenized an earlier reply differently, so only their texts line up.
        text, known_text = (self._cache.vocabulary.spell(unpack_ids(ids)) for ids in (sent, known))
        if not text.startswith(known_text):
            return b""
        return prepared.model.encoder.encode_after(text[len(known_text) :])

    def _new_experts(self, prepared: Prepared, output: Output, end: int) -> bytes:
        """The rows of routed experts that are not recorded yet, up to position `end`."""
        fetched, wanted, known = output.experts, output.request.experts_start, prepared.known_experts
        if wanted is None or end <= known:
            return b""
        size = experts.row_bytes(prepared.ancestors[-1][0]) if known else len(fetched) // end
        if known and len(fetched) == size * end:
            fetched = fetched[size * known :]  # A worker that always sends all rows.
        elif len(fetched) != size * (end - known):
            rid = output.request.rid
            logger.warning("rid=%s: routed experts are not recorded: they do not fit %d rows", rid, end - known)
            return b""
        elif wanted == known:
            return fetched
        earlier = experts.rows_between(prepared.ancestors, wanted, known)
        output.replace_experts(b"".join([*earlier, memoryview(fetched)[max(wanted - known, 0) * size :]]))
        return fetched

    def _count(self, pending: PendingTurn, sampled: int) -> None:
        stats = self._stats
        stats["turns"] += 1
        stats["sampled_tokens"] += sampled
        if pending.fork:
            stats[f"forks.{pending.fork}"] += 1
        if pending.parent is None:
            return
        left_out = pending.parent.turn.length - pending.kept
        if pending.link == "whole":
            stats["tokens_left_out.hidden_tail"] += left_out
        elif pending.link == "cut":
            stats["tokens_left_out.trimmed"] += left_out


def _sound_tokens(output: Output) -> int:
    """How many tokens come before the first id that the model does not have."""
    rows = output.model.embedding_rows
    if max(output.ids) < rows:
        return len(output.ids)
    return next(index for index, token in enumerate(output.ids) if token >= rows)


def _doubts(output: Output, sound: int, prompt_length: int) -> list[Doubt]:
    assert output.finish is not None
    total = len(output.ids)
    doubts = []
    if sound < total:
        # What follows such an id has a context that no model can have had.
        doubts.append(Doubt("impossible_token", sound, total))
    doubts += output.doubts
    doubts += _logprob_doubts(output.logprobs)
    if output.finish.numerical_failure:
        doubts.append(Doubt("nan_stop", 0, total))
    if output.prompt_tokens not in (None, prompt_length):
        doubts.append(Doubt("unknown_context", 0, total))
    return doubts


def _logprob_doubts(logprobs: list[Any]) -> list[Doubt]:
    try:
        if sum(logprobs) > LOWEST_LOGPROB and max(logprobs) <= HIGHEST_LOGPROB:
            return []
    except TypeError:
        pass  # There is a None among them.
    doubts = []
    for index, value in enumerate(logprobs):
        if value is None:
            doubts.append(Doubt("missing_logprob", index, index + 1))
        elif not value > LOWEST_LOGPROB:
            doubts.append(Doubt("nonfinite_logprob", index, index + 1))
        elif value > HIGHEST_LOGPROB:
            doubts.append(Doubt("impossible_logprob", index, index + 1))
    return doubts
