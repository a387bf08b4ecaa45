"""Stage 1: find the turn that a prompt continues, and the ids to send."""

import struct
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import msgspec
import numpy as np

from radix.cache import TurnCache
from radix.draft import Draft
from radix.index import Match, Search, not_continued
from radix.resident import Path, Resident
from radix.spelling import spell_ids, spell_packed
from radix.turn import ID_BYTES, Wording, pack_ids
from slime_router.errors import RouterError
from slime_router.rollout.ledger import Ledger, in_slices
from slime_router.rollout.request import Prompt, Request
from slime_router.tasks import Pacer
from slime_router.text.model import Model
from slime_router.text.tokenizer import Tokenizer

_decode_ids = msgspec.json.Decoder(list[int]).decode


@dataclass(slots=True)
class Prepared:
    draft: Draft
    ids: list[bytes]  # What the worker gets: pieces that join to what `spell_ids` writes.
    text: str | None = None  # Sent instead, when the worker's processor must be the first to read it.
    path: Path | None = None  # The ancestors, if their routed experts will be needed.
    cached: int = 0


def parse_ids(spelled: bytes, vocab_size: int) -> bytes:
    """Pack ids written as by `spell_ids`. One outside the vocabulary would kill the worker."""
    try:
        ids = _decode_ids(b"[%b]" % spelled[:-1])
    except msgspec.DecodeError as error:
        raise RouterError(f"input_ids must be a list of integers: {str(error).partition(' - at')[0]}") from None
    if spelled and not ids:
        raise RouterError("input_ids must be a list of integers: it has a stray comma")
    with suppress(struct.error):  # One is negative or huge.
        packed = pack_ids(ids)
        if int(np.frombuffer(packed, "<u4").max(initial=0)) < vocab_size:
            return packed
    bad = next(token for token in ids if not 0 <= token < vocab_size)
    raise RouterError(f"token id {bad} is outside the model's vocabulary, 0 to {vocab_size - 1}")


async def parse_in_slices(spelled: bytes, vocab_size: int, pacer: Pacer) -> bytes:
    """As `parse_ids`, giving way to other work if there are very many."""
    parts, start = [], 0
    while end := spelled.find(b",", start + Pacer.HEAVY_BYTES) + 1:
        parts.append(parse_ids(spelled[start:end], vocab_size))
        start = end
        await pacer.before(len(spelled))
    return b"".join((*parts, parse_ids(spelled[start:], vocab_size)))


def search_for(request: Request) -> Search:
    return Search(request.session, (request.adapter, request.media), not_continued)


async def prepare(request: Request, ledger: Ledger, model: Model, tokenizer: Tokenizer, pacer: Pacer) -> Prepared:
    """The caller must release the draft."""
    cache, as_text = ledger.cache, request.ids is None
    held = await ledger.hold(request.session, create=True) if request.session else None
    try:
        if request.ids is None:
            draft, rest = await _link_text(cache, request, held)
        else:
            draft, rest = link_ids(cache, request, request.ids, held)
    finally:
        if held:
            cache.unpin(held)
    try:
        # All that is needed of the ancestors is read now: the session may be deleted while we read the rest.
        reused = [spell_packed(unexpanded_ids(draft.path()))] if as_text and request.media else draft.spell_reused()
        prepared = Prepared(draft, reused)
        prepared.path = draft.path() if request.experts_start is not None else None
        if as_text:
            await _tokenize(prepared, rest, request, tokenizer, pacer)
            if len(cache.vocabulary.pieces) > model.vocab_size:
                await parse_in_slices(draft.spelled_context, model.vocab_size, pacer)
        else:
            # The ids before these were checked when they were recorded, all but a reply's hidden tail.
            if draft.parent:
                turn = draft.parent.turn
                parse_ids(spell_ids(turn.sampled_ids(turn.shown.tokens, draft.kept)), model.embedding_rows)
            draft.context = await parse_in_slices(rest, model.vocab_size, pacer)
            draft.spelled_context = rest.replace(b"-", b"")  # JSON allows `-0`.
    except BaseException:
        cache.release(draft)
        raise
    prepared.ids.append(draft.spelled_context)
    draft.judge_link(cache.vocabulary)
    return prepared


def link_ids(cache: TurnCache, request: Request, spelled: bytes, within: Resident | None) -> tuple[Draft, bytes]:
    """Rule 7. A draft that holds the known start of the ids, and the rest of them."""
    match = next(iter(cache.by_ids.find(spelled, search_for(request))), None)
    return cache.open(request.session, match, within), spelled[match.end :] if match else spelled


async def _link_text(cache: TurnCache, request: Request, within: Resident | None) -> tuple[Draft, bytes]:
    """A draft that holds the known start of the text, and the rest of it."""
    prompt = request.compose() if request.compose else Prompt(request.text or "")
    text = prompt.text.encode()
    match: Match | None = prompt.match
    key = b"" if match else cache.vocabulary.key(text)
    with nullcontext(()) if match else cache.reading_for(key, request.session) as steps:
        await in_slices(steps)
        if match:
            wording, rest = Wording(True, text), text[match.end :]
        else:
            match = next(iter(cache.by_text.find(key, search_for(request))), None)
            wording, rest = Wording(False, key), key[match.end :] if match else text
            if match and (mark := match.entry.in_text):
                wording = Wording(match.after_reply, key[(mark.end if match.after_reply else mark.start).depth :])

        expected = prompt.expected if prompt.expected and not prompt.expected.resident.dropped else None
        draft = cache.open(request.session, match, within or (expected.resident if expected else None))
    draft.wording, draft.fork = wording, prompt.fork
    if match and match.whole and match.entry is expected:
        draft.fork = ""
    elif match and not match.whole and request.compose:
        draft.fork = prompt.fork or "message_changed"
    return draft, rest


async def _tokenize(prepared: Prepared, rest: bytes, request: Request, tokenizer: Tokenizer, pacer: Pacer) -> None:
    draft = prepared.draft
    if draft.parent:
        draft.context = await tokenizer.after(rest)
    else:
        draft.context, prepared.cached = await tokenizer.prompt(text := rest.decode())
        prepared.text = text if request.media else None
    if not draft.length:
        raise RouterError("the prompt is empty: its text has no tokens")
    await pacer.before(len(draft.context))
    draft.spelled_context = spell_packed(draft.context)


def unexpanded_ids(path: Path) -> bytes:
    """A path's ids with each media placeholder written once, since the worker expands it on every request."""
    return b"".join((turn.unexpanded or turn.context) + turn.sampled[: kept * ID_BYTES] for turn, kept in path)
