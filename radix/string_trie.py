"""The forest as a library: texts in, tokens out."""

import logging
import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from radix.bounded import BoundedForest
from radix.clock import Clock
from radix.encoder import Encoder, as_encoder
from radix.forest import Forest, NewTurn
from radix.index import Match, Search
from radix.retrieval import retrieve
from radix.spelling import spell_ids
from radix.trajectory import Tokens, flatten
from radix.turn import DEFAULT_VERSION, PromptText, Shown, Span, Turn, pack_ids, pack_logprobs

logger = logging.getLogger(__name__)


class _Inserted(NamedTuple):
    ids: list[int]
    mask: list[int]
    logprobs: list[float]


class _InsertedTurn(NamedTuple):
    """One turn of an inserted text: its context is the tokens `start:middle`, and its reply `middle:end`."""

    start: int
    middle: int
    end: int
    prompt: bytes
    reply: bytes


class StringRadixTrie:
    """Remembers which tokens a text was sampled as, and gives them back for any text that continues it.

    `max_cache_size` counts tokens; None is no bound. `tokenizer` is a `transformers` or `tokenizers` tokenizer.
    Without one, only texts that were inserted whole can be retrieved.
    """

    def __init__(self, max_cache_size: int | None = 10_000_000, tokenizer: Any = None, verbose: bool = False) -> None:
        self._owner: BoundedForest | None = BoundedForest(math.inf if max_cache_size is None else max_cache_size)
        self._forest = self._owner.forest
        self._encoder: Encoder | None = None
        self._verbose = verbose
        if tokenizer is not None:
            self._encoder = as_encoder(tokenizer)
            self._forest.use_vocabulary(self._encoder.vocabulary)

    @classmethod
    def _over(cls, forest: Forest, encoder: Encoder | None) -> "StringRadixTrie":
        """A view of a router's turns, for reading."""
        trie = cls()
        trie._owner, trie._forest, trie._encoder = None, forest, encoder
        return trie

    def insert(
        self,
        text: str,
        token_ids: Sequence[int],
        logp: Sequence[float] | None = None,
        loss_mask: Sequence[int] | None = None,
        weight_version: str | int | None = None,
    ) -> bool:
        """Record a whole text with its tokens. `loss_mask` defaults to 1 throughout if `logp` is given, else to 0."""
        if self._owner is None:
            raise TypeError("a router's trie is for reading: it holds only what workers sampled through the router")
        if not text or not len(token_ids):
            raise ValueError("text and token_ids must not be empty")
        inserted = _checked(token_ids, logp, loss_mask)
        version = DEFAULT_VERSION if weight_version is None else str(weight_version)
        key = self._forest.vocabulary.key(text.encode())
        match = self._known_start(key, inserted)
        rest = key[match.end :] if match else key
        known = match.cached.turn.end if match else 0
        turns = _turns(self._owner.clock, match, self._split(rest, inserted, known), inserted, version)
        self._owner.insert(match.cached.tree if match else None, turns)
        if self._verbose:
            logger.info("inserted %d tokens, %d of them new", len(token_ids), len(token_ids) - known)
        return True

    def _known_start(self, key: bytes, inserted: _Inserted) -> Match | None:
        """An earlier insert that this one extends with the very same tokens and logprobs."""
        for match in self._forest.by_ids.find(spell_ids(inserted.ids[:-1]), Search(session="", adapter="")):
            entry, turn = match.cached.in_text, match.cached.turn
            if entry is None or not match.kept == turn.length == turn.shown.tokens:
                continue
            if not key.startswith(entry.reply_end.key()):
                continue
            _, mask, logprobs = flatten(match.cached.path(match.kept)).lists()
            if mask == inserted.mask[: turn.end] and logprobs == inserted.logprobs[: turn.end]:
                return Match(match.cached, match.kept, entry.reply_end.depth, after_reply=True)
        return None

    def _split(self, text: bytes, inserted: _Inserted, first: int) -> list[_InsertedTurn]:
        """The tokens from `first` on, which `text` spells, as turns: each run of mask 1 is a reply."""
        ids, mask, _ = inserted
        vocabulary = self._forest.vocabulary

        def spell(start: int, end: int) -> bytes:
            if start == 0:
                return vocabulary.prompt_key(ids[:end])
            return vocabulary.spell(ids[start:end])

        if not any(mask[first:]):
            return [_InsertedTurn(first, len(ids), len(ids), text, b"")]
        if spell(first, len(ids)) != text:
            # Nothing says where in the text a token lies, so it is all one reply, with the context masked.
            return [_InsertedTurn(first, first, len(ids), b"", text)]
        parts = []
        start = end = first
        for bit, run in groupby(mask[first:]):
            middle = end
            end += len(list(run))
            if bit:
                parts.append(_InsertedTurn(start, middle, end, spell(start, middle), spell(middle, end)))
                start = end
        if start < end:
            parts.append(_InsertedTurn(start, end, end, spell(start, end), b""))
        return parts

    def retrieve_from_text(self, text: str, return_logprob: bool = True) -> tuple[list[int], list[float], list[int]]:
        """`(token_ids, logp, loss_mask)`. What no turn covers is tokenized, with mask 0.

        With `return_logprob` false, `logp` is all zeros.
        """
        key = self._forest.vocabulary.key(text.encode())
        for _ in self._forest.decode_for(key, None, hold=lambda tree: None):
            pass
        ids, mask, logprobs = self._tokens_of(text, key).lists()
        if not return_logprob:
            logprobs = [0.0] * len(ids)
        return ids, logprobs, mask

    def _tokens_of(self, text: str, key: bytes) -> Tokens:
        index, search = self._forest.by_text, Search(session=None, finished=True)
        matches = index.find(key, search)
        found = retrieve(self._forest.vocabulary, key, matches)
        if not found.rest:
            return flatten(found.path)
        without_reply = index.with_prompt(key, search)
        if without_reply and not without_reply.turn.length:
            return flatten(without_reply.path(0))
        if self._encoder is None:
            raise ValueError("part of the text was never inserted, and there is no tokenizer to encode it with")
        if matches:
            return flatten(found.path, rest=self._encoder.encode_after(found.rest))
        return flatten([], rest=self._encoder.encode_prompt(text))


def _turns(
    clock: Clock, match: Match | None, parts: list[_InsertedTurn], inserted: _Inserted, version: str
) -> list[NewTurn]:
    logprobs = [value if bit else math.nan for value, bit in zip(inserted.logprobs, inserted.mask, strict=True)]
    parent_id = kept = 0
    if match:
        parent_id, kept = match.cached.turn.id, match.kept
    turns = []
    asked = clock.next()
    for part in parts:
        length = part.end - part.middle
        turn = Turn(
            id=clock.next(),
            asked=asked,
            parent=parent_id,
            kept=kept,
            start=part.middle,
            own_context=pack_ids(inserted.ids[part.start : part.middle]),
            sampled=pack_ids(inserted.ids[part.middle : part.end]),
            logprobs=pack_logprobs(logprobs[part.middle : part.end]),
            spans=(Span(version, 0, 0, length),),
            shown=Shown(length),
            finish="stop",
        )
        turns.append(NewTurn(turn, PromptText(after_reply=True, text=part.prompt), reply_text=part.reply))
        parent_id, kept = turn.id, length
    return turns


def _checked(token_ids: Sequence[int], logp: Sequence[float] | None, loss_mask: Sequence[int] | None) -> _Inserted:
    ids = list(token_ids)
    for name, values in (("logp", logp), ("loss_mask", loss_mask)):
        if values is not None and len(values) != len(ids):
            raise ValueError(f"{name} has {len(values)} entries for {len(ids)} token_ids")
    if not all(isinstance(token, int) and 0 <= token < 2**32 for token in ids):
        raise ValueError("token_ids must be integers from 0 to 2**32 - 1")
    if loss_mask is None:
        loss_mask = [int(logp is not None)] * len(ids)
    mask = [int(bool(bit)) for bit in loss_mask]
    if logp is None:
        if any(mask):
            raise ValueError("a token with loss_mask 1 needs a logp")
        logp = [0.0] * len(ids)
    return _Inserted(ids, mask, [value if bit else 0.0 for value, bit in zip(logp, mask, strict=True)])
