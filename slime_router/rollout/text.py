"""A reply's text, rebuilt from its ids so that characters and stop strings can span attempts."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from radix.spelling import CONTINUATION_BYTES, Vocabulary
from slime_router.rollout.request import Request


class ReplyText:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._stops, self._hide = vocabulary, request.stops, request.hides_specials
        self._trim = not request.params.get("no_stop_trim")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = False
        self.text = ""
        self._ends: list[int] = []  # The text's length after each token.

    def extend(self, ids: Sequence[int], shown: str = "") -> None:
        """`shown` is the worker's text for them, which tells whether it strips a first space."""
        parts, length = [], len(self.text)
        for token in ids:
            piece = self._vocabulary.piece(token, self._hide)
            if not self._begun:
                piece = piece.lstrip(CONTINUATION_BYTES)
                self._begun = bool(piece)
                if self._vocabulary.dummy_space and shown and not shown.startswith(" "):
                    piece = piece.removeprefix(b" ")
            parts.append(self._decoder.decode(piece))
            length += len(parts[-1])
            self._ends.append(length)
        self.text += "".join(parts)

    def find_stop(self, begins_before: int) -> tuple[str, int] | None:
        """The first stop string to be completed, of those that begin before a character, and the tokens it takes."""
        found = [
            (at + len(stop), stop)
            for stop in self._stops
            if (at := self.text.find(stop, 0, begins_before + len(stop) - 1)) >= 0
        ]
        if not found:
            return None
        end, stop = min(found)
        return stop, bisect_left(self._ends, end) + 1

    def settled(self) -> str:
        """The text that no later token can turn into a stop string."""
        held = max(
            (size for stop in self._stops for size in range(1, len(stop)) if self.text.endswith(stop[:size])), default=0
        )
        return self.text[: len(self.text) - held]

    def final(self, finish: dict[str, Any]) -> str:
        matched = finish.get("matched")
        if isinstance(matched, str) and (at := self.text.find(matched)) >= 0:
            return self.text[: at if self._trim else at + len(matched)]
        if isinstance(matched, int) and self._trim:
            return self.text[: self._ends[-2] if len(self._ends) > 1 else 0]
        return self.text + self._decoder.getstate()[0].decode(errors="replace")
