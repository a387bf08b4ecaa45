"""The two ways that a client spells tokens: as text, and as a JSON list of ids."""

import codecs
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from radix.turn import Shown, Turn

REPLACEMENT = "\ufffd".encode()
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def array_json(array: NDArray[Any]) -> bytes:
    """Without making a Python object of each number."""
    return orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)


def spell_ids(ids: Sequence[int]) -> bytes:
    """`b"71,712,"`: the comma after every id keeps `71` from being a prefix of `712`."""
    if not ids:
        return b""
    return msgspec.json.encode(ids)[1:-1] + b","


def spell_packed(packed: bytes) -> bytes:
    """As `spell_ids`, and several times quicker for many."""
    if not packed:
        return b""
    return array_json(np.frombuffer(packed, "<u4"))[1:-1] + b","


def _inside_character(text: bytes, offset: int) -> bool:
    return offset < len(text) and text[offset] in CONTINUATION_BYTES


class _Readable(NamedTuple):
    text: bytes
    unfinished: int  # The size of a last character that is not yet whole, and is not in `text`.


def _readable(raw: bytes) -> _Readable:
    """`raw` as a worker shows it, with broken characters replaced."""
    if raw.isascii():
        return _Readable(raw, 0)
    # Leading continuation bytes finish a character that the prompt began.
    rest = raw.lstrip(CONTINUATION_BYTES)
    text, used = codecs.utf_8_decode(rest, "replace", False)
    return _Readable(raw[: len(raw) - len(rest)] + text.encode(), len(rest) - used)


class Alignment(NamedTuple):
    """Which of a reply's tokens its text shows, and their text."""

    shown: Shown
    text: bytes


class Vocabulary:
    """The bytes of every token.

    `bos` is the token that a worker puts before a text, if any. `dummy_space` says that it puts a space there too,
    as SentencePiece does.
    """

    def __init__(
        self,
        pieces: Sequence[bytes] = (),
        specials: Iterable[int] = (),
        bos: int | None = None,
        dummy_space: bool = False,
    ) -> None:
        self.pieces = tuple(pieces)
        self.specials = frozenset(specials)
        self.bos = bos
        self.dummy_space = dummy_space
        visible = list(self.pieces)
        for token in self.specials:
            visible[token] = b""
        self._tables = {False: self.pieces, True: tuple(visible)}  # By whether special tokens are hidden.

    def piece(self, token: int, hide_specials: bool = False) -> bytes:
        if token >= len(self.pieces):
            return b""  # Models pad their vocabulary, and can sample the padding.
        return self._tables[hide_specials][token]

    def spell(self, ids: Sequence[int], hide_specials: bool = False) -> bytes:
        if len(ids) > 1:
            with suppress(IndexError):
                return b"".join(itemgetter(*ids)(self._tables[hide_specials]))
        return b"".join([self.piece(token, hide_specials) for token in ids])

    def decode(self, ids: Sequence[int], hide_specials: bool = False) -> str:
        return self.spell(ids, hide_specials).decode(errors="replace")

    def without_specials(self, text: bytes) -> bytes:
        if text.strip():
            for token in self.specials:
                text = text.replace(self.pieces[token], b"")
        return text

    def key(self, text: bytes) -> bytes:
        """A text as the index holds it: the same with and without a leading BOS."""
        if self.bos is None or not text.startswith(self.pieces[self.bos]):
            return text
        text = text.removeprefix(self.pieces[self.bos])
        if self.dummy_space:
            return text.removeprefix(b" ")
        return text

    def prompt_key(self, ids: Sequence[int]) -> bytes:
        """The key of the text that a whole prompt was made from."""
        text = self.spell(ids)
        if self.dummy_space and text.startswith(b" "):
            return text[1:]
        return self.key(text)

    def shown_text(self, ids: Sequence[int], shown: Shown) -> bytes:
        text = _readable(self.spell(ids[: shown.tokens], shown.hides_specials)).text
        if shown.strips_space:
            return text.removeprefix(b" ")
        return text

    def align(self, ids: Sequence[int], text: bytes, hides_specials: bool) -> Alignment | None:
        """Line up a reply's text with its tokens. None if it is not their spelling."""
        spelled = self.spell(ids, hides_specials)
        full, unfinished = _readable(spelled)
        if unfinished and text.endswith(REPLACEMENT):
            text = text[: len(full)]
        if _inside_character(full, 0):
            # The worker leaves out a character that began in the prompt.
            text = full[: len(full) - len(full.lstrip(CONTINUATION_BYTES))] + text
        strips_space = not full.startswith(text)
        if strips_space and not (self.dummy_space and full.startswith(b" " + text)):
            return None
        hidden_bytes = len(full) - int(strips_space) - len(text) + unfinished
        count = len(ids)
        while count and hidden_bytes > 0:
            count -= 1
            hidden_bytes -= len(self.piece(ids[count], hides_specials))
        shown = Shown(self._last_character(ids, count, hides_specials), hides_specials, strips_space)
        if hidden_bytes == 0 and full == spelled:
            return Alignment(shown, text)
        return Alignment(shown, self.shown_text(ids, shown))

    def align_first(self, ids: Sequence[int], count: int, hides_specials: bool, strips_space: bool) -> Alignment:
        """As `align`, for a reply that is taken to show its first `count` tokens."""
        shown = Shown(self._last_character(ids, count, hides_specials), hides_specials, strips_space)
        return Alignment(shown, self.shown_text(ids, shown))

    def _last_character(self, ids: Sequence[int], count: int, hides_specials: bool) -> int:
        """Step back from `count` tokens to the last one that shows something and ends a character."""
        while count:
            piece = self.piece(ids[count - 1], hides_specials)
            if piece and (piece.isascii() or not _readable(self.spell(ids[:count], hides_specials)).unfinished):
                break
            count -= 1
        return count

    def follow(self, turn: Turn, first: int, key: bytes, offset: int) -> tuple[int, int]:
        """How many of a turn's sampled tokens `key` spells, from token `first` at `offset`, and where they end.

        A hidden special token stays if a later token is spelled.
        """
        kept, end = first, offset
        for index, token in enumerate(turn.sampled_ids(first), first):
            piece = self.piece(token)
            if index == 0 and turn.shown.strips_space and not key.startswith(piece, offset):
                piece = piece[1:]
            if piece and key.startswith(piece, offset):
                offset += len(piece)
                # Only a reply that itself ended inside a character is taken up inside one.
                if not _inside_character(key, offset) or index + 1 == turn.length:
                    kept, end = index + 1, offset
                continue
            is_hidden = not piece or (turn.shown.hides_specials and token in self.specials)
            if token >= len(self.pieces) or not is_hidden:
                break
        return kept, end
