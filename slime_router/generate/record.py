"""Turning a generation's output into a recorded turn, with whatever cannot be proved masked."""

import logging
import math
from typing import Any

import msgspec
import numpy as np

from radix import experts
from radix.columns import pack_column
from radix.forest import NewTurn
from radix.pending import PendingTurn
from radix.spelling import Alignment, spell_ids
from radix.trajectory import flatten, unexpanded_ids
from radix.turn import PackedColumn, Span, Turn, pack_ids, pack_logprobs, unpack_ids
from slime_router.core.reply import TOP_LOGPROBS, TOP_P, TOP_P_LOGPROBS
from slime_router.core.request import GenerationRequest
from slime_router.core.sampling import LogprobsMode
from slime_router.generate.loop import Generation
from slime_router.generate.matching import search_for
from slime_router.generate.output import MaskedSpan, Output
from slime_router.generate.prompt import Prompt
from slime_router.generate.served_model import ServedModel
from slime_router.models.ids import parse_ids
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import Rollout, State
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.training import constraint_on
from slime_router.rollouts.turns import Begun, Turns

logger = logging.getLogger(__name__)

# Below this a logprob stands for minus infinity. Rounding can put one just above zero.
LOWEST_LOGPROB = -1e38
HIGHEST_LOGPROB = 1e-3
ANY_ID = 2**32


class Recorder:
    def __init__(self, served: ServedModel, rollouts: Rollouts, turns: Turns) -> None:
        self._served = served
        self._accepts_raw = served.fleet.config.accept_raw_logprobs
        self._turns = turns
        self._forest = rollouts.forest
        self._versions = rollouts.versions
        self._stats = rollouts.stats

    def place_for(self, generation: Generation, pins: Pins) -> Begun | None:
        """The rollout that is to get a generation's turn, and where in it. None if there is no turn to record."""
        output, request, prompt = generation.output, generation.request, generation.prompt
        if request.is_scoring:
            self._stats["unrecorded"].labels("scoring").inc()
        elif not output.ids:
            self._stats["unrecorded"].labels("no_tokens").inc()
        elif not request.media:
            return prompt.rollout, prompt.pending
        elif output.prompt_ids:
            return self._as_processed(prompt, output.prompt_ids, pins)
        else:
            self._stats["unrecorded"].labels("no_prompt_ids").inc()
            logger.warning("rid=%s: not recorded: the worker did not return the prompt's ids", request.rid)
        return None

    def _as_processed(self, prompt: Prompt, ids: list[int], pins: Pins) -> Begun:
        """With media, the worker makes its own prompt ids. The turn is linked by those."""
        request, sent = prompt.request, prompt.pending
        # Ids with their placeholders unexpanded match no recorded turn, though the processed ones may.
        is_linked = (request.as_text or sent.parent) and flatten(sent.path()).ids.tolist() == ids[: sent.reused]
        if is_linked or prompt.rollout.state is State.DELETED:
            sent.context = pack_ids(ids[sent.reused :])
            sent.spelled_context = b""
            return prompt.rollout, sent
        match = self._forest.by_ids.find_one(spell_ids(ids), search_for(request))
        if match and match.cached.tree.indexing == "loading":
            match = None
        rollout, pending = self._turns.begin(request.session, match, prompt.rollout, pins)
        pending.context = pack_ids(ids[pending.reused :])
        pending.fork = "retokenized" if sent.parent else ""
        pending.judge_link(self._forest.vocabulary)
        return rollout, pending

    def turn(self, generation: Generation, pending: PendingTurn) -> NewTurn:
        """Also leaves in the output the routed experts that the client asked for."""
        assert generation.route is not None
        output, prompt, place = generation.output, generation.prompt, generation.route.place
        request = output.request
        sound = _sound_tokens(output)
        logprobs, mode = _sampled_with(output)
        logprobs = self._masked(request, logprobs, _masked_spans(output, logprobs, sound, pending.length))
        alignment = self._align(output, sound)
        extras: dict[str, Any] = {}
        flags = request.flags + request.sampling.constraints
        if mode == "raw" and request.sampling.reshapes_logits and not self._accepts_raw:
            flags += ("raw_logprobs",)
        if prompt.conversation:
            if output.parsed().malformed:
                flags += ("malformed_call",)
            named = prompt.conversation.name_reply(output.text, output.parsed(), alignment.text)
            extras["tag"], extras["note"], output.name = named
            extras["chat"] = prompt.conversation.part(output.parsed(), pending.tree).packed()
        if generation.client_left and output.finish_type == "abort":
            flags += ("client_left",)
        if request.media:
            extras["own_unexpanded"] = self._unexpanded(prompt, pending)
        if output.experts:
            fetched = self._new_experts(prompt, output, pending.length + len(output.ids) - 1)
            extras |= experts.packed(np.frombuffer(fetched, experts.WIRE)) if fetched else {}
            extras["experts_start"] = prompt.known_experts
        turn = pending.turn(
            id=self._turns.clock.next(),
            sampled=pack_ids(output.ids),
            logprobs=pack_logprobs(logprobs),
            spans=self._spans(output, generation.epoch),
            shown=alignment.shown,
            finish=output.finish_type,
            params=msgspec.json.encode(request.sampling.values),
            logprobs_mode=mode,
            layers=prompt.model.layers,
            worker=place.address,
            rank=place.rank,
            adapter=request.adapter,
            media=request.media,
            choice=generation.is_choice,
            retry=request.is_retry,
            model=request.caller.model,
            names_another_model=not request.adapter and not self._served.is_own_name(request.caller.model),
            columns=_columns(output) if output.columns else None,
            agent=request.caller.agent,
            flags=tuple(dict.fromkeys(flags)),
            **extras,
        )
        return NewTurn(turn, pending.prompt_text, pending.spelled_context, alignment.text)

    def _masked(self, request: GenerationRequest, logprobs: list[Any], spans: list[MaskedSpan]) -> list[float]:
        """The logprobs, with NaN for each token in a span. A token is counted under its first cause."""
        if not spans:
            return logprobs
        masked: set[int] = set()
        for cause, start, end in spans:
            new = set(range(start, min(end, len(logprobs)))) - masked
            self._stats["tokens_masked"].labels(cause).inc(len(new))
            masked |= new
        causes = ", ".join(sorted({span.cause for span in spans}))
        logger.warning("rid=%s session=%r: sampled tokens are masked: %s", request.rid, request.session, causes)
        return [math.nan if index in masked else value for index, value in enumerate(logprobs)]

    def _spans(self, output: Output, began_in_epoch: int) -> tuple[Span, ...]:
        versions, spans = self._versions, []
        for span in output.spans:
            # A relaunch may have ended the request's epoch since, and the new one not have got this far.
            epoch = versions.epoch if versions.reached(span.through or span.version) else began_in_epoch
            spans.append(
                Span(span.version, epoch, span.start, span.end, span.through, span.kv_version, output.adapter_load)
            )
            if span.kv_version:
                self._stats["tokens_on_old_kv"].inc(span.end - span.start)
            if span.through:
                self._stats["tokens_in_version_ranges"].inc(span.end - span.start)
        return tuple(spans)

    def _align(self, output: Output, sound: int) -> Alignment:
        """Which tokens the client has seen in the text. No later prompt may take up one after the `sound` ones."""
        assert output.finish is not None
        vocabulary, ids, text = self._forest.vocabulary, output.ids, output.text.encode()
        hides_specials = output.request.sampling.hides_specials
        alignment = vocabulary.align(ids, text, hides_specials) or vocabulary.align(ids, text, not hides_specials)
        if alignment is None:
            self._stats["text_mismatches"].inc()
            ends_in_stop_token = isinstance(output.finish.matched, int)
            count = min(len(ids) - int(ends_in_stop_token), sound)
            return vocabulary.align_first(ids, count, hides_specials, strips_space=False)
        shown = alignment.shown
        if shown.tokens > sound:
            return vocabulary.align_first(ids, sound, shown.hides_specials, shown.strips_space)
        return alignment

    def _unexpanded(self, prompt: Prompt, pending: PendingTurn) -> bytes:
        """The turn's context as it was sent, if the worker has expanded placeholders in it."""
        sent = parse_ids(b"".join(prompt.ids), ANY_ID)
        known = unexpanded_ids(pending.path())
        if sent == known + pending.context:
            return b""
        if sent.startswith(known):
            return sent[len(known) :]
        # The worker tokenized an earlier reply differently, so only their texts line up.
        text, known_text = (self._forest.vocabulary.spell(unpack_ids(ids)) for ids in (sent, known))
        if not text.startswith(known_text):
            return b""
        return prompt.model.encoder.encode_after(text[len(known_text) :])

    def _new_experts(self, prompt: Prompt, output: Output, end: int) -> bytes:
        """The rows of routed experts that are not recorded yet, up to position `end`."""
        fetched, wanted, known = output.experts, output.request.experts_start, prompt.known_experts
        if wanted is None or end <= known:
            return b""
        item = experts.WIRE.itemsize
        size = item * (experts.own_rows(prompt.ancestors[-1][0]).shape[1] if known else len(fetched) // end // item)
        if known and len(fetched) == size * end:
            fetched = fetched[size * known :]  # A worker that always sends all rows.
        elif len(fetched) != size * (end - known):
            rid = output.request.rid
            logger.warning("rid=%s: routed experts are not recorded: they do not fit %d rows", rid, end - known)
            return b""
        elif wanted == known:
            return fetched
        earlier = [rows.astype(experts.WIRE).data for rows in experts.rows_between(prompt.ancestors, wanted, known)]
        output.replace_experts(b"".join([*earlier, memoryview(fetched)[max(wanted - known, 0) * size :]]))
        return fetched

    def count(self, turn: Turn, pending: PendingTurn, rollout: Rollout) -> None:
        """Count a turn that has been stored."""
        stats = self._stats
        stats["turns"].inc()
        stats["sampled_tokens"].inc(turn.length)
        if turn.flags and (constraint := constraint_on(turn, rollout)):
            stats["tokens_masked"].labels(constraint).inc(turn.length)
        if pending.fork:
            stats["forks"].labels(pending.fork).inc()
        if pending.parent is None:
            return
        left_out = pending.parent.turn.length - pending.kept
        if pending.link == "whole":
            stats["tokens_left_out"].labels("hidden_tail").inc(left_out)
        elif pending.link == "cut":
            stats["tokens_left_out"].labels("trimmed").inc(left_out)


def images_of(request: GenerationRequest) -> dict[str, str] | None:
    """The images, by digest, that the router has read. Images come first among a request's media."""
    if not request.media:
        return None
    urls = zip(request.media, request.media_urls("image_data"), strict=False)
    return {digest: url for digest, url in urls if url and url.startswith("data:")}


def _sampled_with(output: Output) -> tuple[list[Any], LogprobsMode]:
    """A trainer that replays sampling masks takes its own logprobs within them, so these must be too."""
    within_masks = output.whole_column(TOP_P_LOGPROBS)
    if within_masks and output.whole_column(TOP_P):
        return within_masks, "processed"
    return output.logprobs, output.logprobs_mode


def _columns(output: Output) -> dict[str, PackedColumn] | None:
    """The per-token fields that are recorded, under the names that a row gives them."""
    columns = {}
    top_p, top = output.whole_column(TOP_P), output.whole_column(TOP_LOGPROBS)
    if top_p:
        columns["top_p_token_ids"] = pack_column(top_p, "<u4")
    if top and any(top):
        known = [[pair for pair in place if None not in pair] for place in top]
        columns["top_ids"] = pack_column([[token for _, token in place] for place in known], "<u4")
        columns["top_logp"] = pack_column([[logprob for logprob, _ in place] for place in known], "<f4")
    return columns or None


def _sound_tokens(output: Output) -> int:
    """How many tokens come before the first id that the model does not have."""
    rows = output.model.embedding_rows
    if max(output.ids) < rows:
        return len(output.ids)
    return next(index for index, token in enumerate(output.ids) if token >= rows)


def _masked_spans(output: Output, logprobs: list[Any], sound: int, prompt_length: int) -> list[MaskedSpan]:
    assert output.finish is not None
    total = len(output.ids)
    spans = []
    if sound < total:
        # What follows such an id has a context that no model can have had.
        spans.append(MaskedSpan("impossible_token", sound, total))
    spans += output.masked
    spans += _without_sound_logprobs(logprobs)
    if output.finish.numerical_failure:
        spans.append(MaskedSpan("nan_stop", 0, total))
    if output.prompt_tokens not in (None, prompt_length):
        spans.append(MaskedSpan("unknown_context", 0, total))
    return spans


def _without_sound_logprobs(logprobs: list[Any]) -> list[MaskedSpan]:
    try:
        if sum(logprobs) > LOWEST_LOGPROB and max(logprobs) <= HIGHEST_LOGPROB:
            return []
    except TypeError:
        pass  # There is a None among them.
    spans = []
    for index, value in enumerate(logprobs):
        if value is None:
            spans.append(MaskedSpan("missing_logprob", index, index + 1))
        elif not value > LOWEST_LOGPROB:
            spans.append(MaskedSpan("nonfinite_logprob", index, index + 1))
        elif value > HIGHEST_LOGPROB:
            spans.append(MaskedSpan("impossible_logprob", index, index + 1))
    return spans
