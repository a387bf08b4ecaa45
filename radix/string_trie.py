"""The cache as a library: texts in, tokens out."""

import logging
import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from radix.cache import TurnCache
from radix.draft import Draft
from radix.encoder import Encoder, as_encoder
from radix.index import Match, Search
from radix.resident import Resident
from radix.retrieval import Retrieval, retrieve
from radix.spelling import Spelled, spell_ids
from radix.trajectory import flatten
from radix.turn import Shown, Span, Turn, Wording, pack_ids, pack_logprobs
from radix.versions import DEFAULT

logger = logging.getLogger(__name__)


class StringRadixTrie:
    """Remembers which tokens a text was sampled as, and gives them back for any text that continues it.

    `max_cache_size` counts tokens; None is no bound. `tokenizer` is a `transformers` or `tokenizers` tokenizer.
    Without one, only texts that were inserted whole can be retrieved.
    """

    def __init__(self, max_cache_size: int | None = 10_000_000, tokenizer: Any = None, verbose: bool = False) -> None:
        self._cache = TurnCache(max_tokens=math.inf if max_cache_size is None else max_cache_size)
        self._encoder: Encoder | None = None
        self._verbose = verbose
        self._on_turn: Callable[[Resident, Turn, Wording], None] | None = None
        if tokenizer is not None:
            self._encoder = as_encoder(tokenizer)
            self._cache.use_vocabulary(self._encoder.vocabulary)

    @classmethod
    def _over(
        cls, cache: TurnCache, encoder: Encoder | None, on_turn: Callable[[Resident, Turn, Wording], None]
    ) -> "StringRadixTrie":
        """A view of a router's cache."""
        trie = cls()
        trie._cache, trie._encoder, trie._on_turn = cache, encoder, on_turn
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
        if not text or not len(token_ids):
            raise ValueError("text and token_ids must not be empty")
        for name, values in (("logp", logp), ("loss_mask", loss_mask)):
            if values is not None and len(values) != len(token_ids):
                raise ValueError(f"{name} has {len(values)} entries for {len(token_ids)} token_ids")
        ids = list(token_ids)
        if not all(isinstance(token, int) and 0 <= token < 2**32 for token in ids):
            raise ValueError("token_ids must be integers from 0 to 2**32 - 1")
        mask = [int(logp is not None)] * len(ids) if loss_mask is None else [int(bool(bit)) for bit in loss_mask]
        if logp is None and any(mask):
            raise ValueError("a token with loss_mask 1 needs a logp")
        logprobs = [0.0] * len(ids) if logp is None else [p if bit else 0.0 for p, bit in zip(logp, mask, strict=True)]
        version = DEFAULT if weight_version is None else str(weight_version)
        key = self._cache.vocabulary.key(text.encode())

        match = self._known_start(key, ids, mask, logprobs)
        draft = self._cache.open("", match)
        try:
            self._add_rest(draft, key[match.end :] if match else key, ids, mask, logprobs, version)
        finally:
            self._cache.release(draft)
        if self._verbose:
            logger.info("inserted %d tokens, %d of them new", len(ids), len(ids) - draft.reused)
        return True

    def _known_start(self, key: bytes, ids: list[int], mask: list[int], logprobs: list[float]) -> Match | None:
        """An earlier insert that this one extends with the very same tokens and logprobs."""
        for match in self._cache.by_ids.find(spell_ids(ids[:-1]), Search("", ("", ()))):
            mark, turn = match.entry.in_text, match.entry.turn
            if mark and match.kept == turn.length == turn.shown.tokens and key.startswith(mark.end.key()):
                _, known_mask, known_logprobs = flatten(match.entry.path(match.kept)).lists()
                if (known_mask, known_logprobs) == (mask[: turn.end], logprobs[: turn.end]):
                    return Match(match.entry, match.kept, mark.end.depth, True)
        return None

    def _add_rest(
        self, draft: Draft, text: bytes, ids: list[int], mask: list[int], logprobs: list[float], version: str
    ) -> None:
        vocabulary, first = self._cache.vocabulary, draft.reused

        def spell(start: int, end: int) -> bytes:
            return vocabulary.spell(ids[start:end]) if start else vocabulary.prompt_key(ids[:end])

        # Each step is one turn: where its context starts, where its reply starts and ends, and their texts.
        steps = []
        if not any(mask[first:]):
            steps.append((first, len(ids), len(ids), text, b""))
        elif spell(first, len(ids)) != text:
            # Nothing says where in the text a token lies, so it is all one reply, with the context masked.
            steps.append((first, first, len(ids), b"", text))
        else:
            start = end = first
            for bit, run in groupby(mask[first:]):
                middle, end = end, end + len(list(run))
                if bit or end == len(ids):
                    middle = middle if bit else end
                    steps.append((start, middle, end, spell(start, middle), spell(middle, end)))
                    start = end

        parent = draft.parent.turn if draft.parent else None
        for start, middle, end, prompt, reply in steps:
            turn = Turn(
                id=self._cache.clock.next(),
                asked=draft.asked,
                parent=parent.id if parent else 0,
                kept=parent.length if parent else 0,
                start=middle,
                context=pack_ids(ids[start:middle]),
                sampled=pack_ids(ids[middle:end]),
                logprobs=pack_logprobs([logprobs[i] if mask[i] else math.nan for i in range(middle, end)]),
                spans=(Span(version, self._cache.versions.epoch, 0, end - middle),),
                shown=Shown(end - middle),
                finish="stop",
            )
            self._cache.add(draft.resident, turn, Wording(True, prompt), Spelled(reply_text=reply))
            if self._on_turn:
                self._on_turn(draft.resident, turn, Wording(True, prompt))
            parent = turn

    def retrieve_from_text(self, text: str, return_logprob: bool = True) -> tuple[list[int], list[float], list[int]]:
        """`(token_ids, logp, loss_mask)`. What no turn covers is tokenized, with mask 0.

        With `return_logprob` false, `logp` is all zeros.
        """
        cache, search = self._cache, Search(None, finished=True)
        key = cache.vocabulary.key(text.encode())
        with cache.reading_for(key, None) as steps:
            for _ in steps:
                pass
            return self._retrieve(text, key, search, return_logprob)

    def _retrieve(
        self, text: str, key: bytes, search: Search, return_logprob: bool
    ) -> tuple[list[int], list[float], list[int]]:
        cache = self._cache
        matches = cache.by_text.find(key, search)
        found = retrieve(cache.vocabulary, key, matches)
        rest = b""
        if found.rest and (entry := cache.by_text.with_prompt(key, search)) and not entry.turn.length:
            found = Retrieval(entry.path(0), b"", False)
        elif found.rest:
            if self._encoder is None:
                raise ValueError("part of the text was never inserted, and there is no tokenizer to encode it with")
            rest = self._encoder.encode_after(found.rest) if matches else self._encoder.encode_prompt(text)
        if matches:
            matches[0].entry.resident.fetched = True
        ids, mask, logprobs = flatten(found.path, rest=rest).lists()
        return ids, logprobs if return_logprob else [0.0] * len(ids), mask
