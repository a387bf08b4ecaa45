"""A reply's text, decoded from its ids as SGLang would, so that characters and stop strings can span attempts."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from radix.spelling import CONTINUATION_BYTES, Vocabulary
from slime_router.core.reply import Finish
from slime_router.core.sampling import Sampling


class FoundStop(NamedTuple):
    stop: str
    tokens: int  # How many it takes to complete it.


class _Decoder:
    def __init__(self, vocabulary: Vocabulary, hides_specials: bool, strips_space: bool) -> None:
        self._vocabulary = vocabulary
        self._hides_specials = hides_specials
        self._strips_space = strips_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = False
        self.text = ""
        self.tokens = 0

    def feed(self, ids: Sequence[int]) -> None:
        raw = self._vocabulary.spell(ids, self._hides_specials)
        if not self._begun:
            raw = raw.lstrip(CONTINUATION_BYTES)  # The end of a character that began in the prompt.
            self._begun = bool(raw)
            if self._strips_space:
                raw = raw.removeprefix(b" ")
        self.text += self._utf8.decode(raw)
        self.tokens += len(ids)

    @property
    def unfinished(self) -> str:
        return self._utf8.getstate()[0].decode(errors="replace")


class ReplyText:
    """Follows a list of ids that grows, and decodes each one once, when its text is first asked for."""

    def __init__(self, ids: list[int], sampling: Sampling, vocabulary: Vocabulary) -> None:
        self._ids = ids
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._strips_space = False
        self._decoder: _Decoder | None = None
        self._settled = 0
        self._searched: dict[int | None, int] = {}
        self._final: tuple[Finish, int, str] | None = None  # The last answer of `final`, after what it depends on.

    def begins_as(self, workers_text: str) -> None:
        """Only a worker's own text tells whether it strips a SentencePiece model's first space."""
        self._strips_space = self._vocabulary.dummy_space and not workers_text.startswith(" ")

    def begin_again(self) -> None:
        """Call this when the list has lost its last ids."""
        self._decoder = None

    def _new_decoder(self) -> _Decoder:
        return _Decoder(self._vocabulary, self._sampling.hides_specials, self._strips_space)

    def _caught_up(self) -> _Decoder:
        if self._decoder is None:
            self._decoder = self._new_decoder()
        self._decoder.feed(self._ids[self._decoder.tokens :])
        return self._decoder

    def __len__(self) -> int:
        return len(self._caught_up().text)

    def first_stop(self, across: int | None = None) -> FoundStop | None:
        """The first stop string to be completed. With `across`, of those that have that position inside them."""
        if not self._stops:
            return None
        text = self._caught_up().text
        searched = self._searched.get(across, across or 0)  # No such stop ends before here.
        found = []
        for stop in self._stops:
            start = max(searched - len(stop) + 1, 0)
            at = text.find(stop, start, len(text) if across is None else across + len(stop) - 1)
            if at >= 0:
                found.append((at + len(stop), stop))
        if not found:
            self._searched[across] = max(len(text), searched)
            return None
        end, stop = min(found)
        decoder = self._new_decoder()
        while len(decoder.text) < end:
            decoder.feed([self._ids[decoder.tokens]])
        return FoundStop(stop, decoder.tokens)

    @cached_property
    def _stops(self) -> list[str]:
        return sorted(self._sampling.stops)

    def settled(self) -> str:
        """The text that no later token can turn into a stop string. Each character is settled once."""
        text = self._caught_up().text
        if not self._stops:
            return text
        self._settled = max(self._settled, len(text) - max(map(len, self._stops)) + 1)
        while self._settled < len(text) and not self._begins_a_stop(text[self._settled :]):
            self._settled += 1
        return text[: self._settled]

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_right(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

    def final(self, finish: Finish) -> str:
        if self._final is None or self._final[:2] != (finish, len(self._ids)):
            self._final = finish, len(self._ids), self._final_text(finish.matched)
        return self._final[2]

    def _final_text(self, matched: str | int | None) -> str:
        if isinstance(matched, int) and self._sampling.trims_stop:
            without_last = self._new_decoder()
            without_last.feed(self._ids[:-1])
            return without_last.text
        decoder = self._caught_up()
        if isinstance(matched, str) and matched in decoder.text:
            end = decoder.text.index(matched)
            if not self._sampling.trims_stop:
                end += len(matched)
            return decoder.text[:end]
        return decoder.text + decoder.unfinished
