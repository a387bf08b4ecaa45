"""The two ways that a client spells tokens: as text, and as a JSON list of ids."""

import codecs
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson
from numpy.typing import NDArray

from radix.turn import Shown, Turn

REPLACEMENT = "\ufffd".encode()
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Spelled(NamedTuple):
    """Spellings of a turn that the caller has at hand, so that the indexes need not make them again."""

    context_ids: bytes = b""
    reply_text: bytes | None = None


UNSPELLED = Spelled()


def array_json(array: NDArray[Any]) -> bytes:
    """Without making a Python object of each number."""
    return orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)


def spell_ids(ids: Sequence[int]) -> bytes:
    """`b"71,712,"`: the comma after every id keeps `71` from being a prefix of `712`."""
    return msgspec.json.encode(ids)[1:-1] + b"," if ids else b""


def spell_packed(packed: bytes) -> bytes:
    """As `spell_ids`, and several times quicker for many."""
    return array_json(np.frombuffer(packed, "<u4"))[1:-1] + b"," if packed else b""


def follow_ids(turn: Turn, first: int, key: bytes, offset: int) -> tuple[int, int]:
    """How many of a turn's sampled tokens `key` spells, reading from token `first` at `offset`, and where they end."""
    kept = first
    for token in turn.sampled_ids(first):
        piece = b"%d," % token
        if not key.startswith(piece, offset):
            break
        kept, offset = kept + 1, offset + len(piece)
    return kept, offset


def inside_character(text: bytes, offset: int) -> bool:
    return offset < len(text) and text[offset] & 0xC0 == 0x80


def _readable(raw: bytes) -> tuple[bytes, int]:
    """`raw` as a worker shows it, broken characters replaced, less an unfinished last one; and that one's size."""
    if raw.isascii():
        return raw, 0
    # Leading continuation bytes finish a character that the prompt began.
    rest = raw.lstrip(CONTINUATION_BYTES)
    text, used = codecs.utf_8_decode(rest, "replace", False)
    return raw[: len(raw) - len(rest)] + text.encode(), len(rest) - used


class Vocabulary:
    """The bytes of every token. `bos` is the token that the worker puts before a text, if any."""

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
        self._visible = tuple(b"" if token in self.specials else piece for token, piece in enumerate(self.pieces))

    def piece(self, token: int, hide_specials: bool = False) -> bytes:
        table = self._visible if hide_specials else self.pieces
        return table[token] if token < len(table) else b""

    def spell(self, ids: Sequence[int], hide_specials: bool = False) -> bytes:
        if len(ids) > 1:
            try:
                return b"".join(itemgetter(*ids)(self._visible if hide_specials else self.pieces))
            except IndexError:
                pass  # Models pad their vocabulary, and can sample the padding.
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
        text = text[len(self.pieces[self.bos]) :]
        return text.removeprefix(b" ") if self.dummy_space else text

    def prompt_key(self, ids: Sequence[int]) -> bytes:
        """The key of the text that a whole prompt was made from."""
        text = self.spell(ids)
        return text.removeprefix(b" ") if self.dummy_space and text.startswith(b" ") else self.key(text)

    def shown_text(self, ids: Sequence[int], shown: Shown) -> bytes:
        text, _ = _readable(self.spell(ids[: shown.tokens], shown.hides_specials))
        return text.removeprefix(b" ") if shown.strips_space else text

    def align(self, ids: Sequence[int], text: bytes, hides_specials: bool) -> tuple[Shown, bytes] | None:
        """Which tokens a worker's reply text shows, and their `shown_text`. None if it is not their spelling."""
        full, unfinished = _readable(self.spell(ids, hides_specials))
        if unfinished and text.endswith(REPLACEMENT):
            text = text[: len(full)]
        if inside_character(full, 0):
            # The worker leaves out a character that began in the prompt.
            text = full[: len(full) - len(full.lstrip(CONTINUATION_BYTES))] + text
        strips_space = not full.startswith(text)
        if strips_space and not (self.dummy_space and full.startswith(b" " + text)):
            return None
        hidden = len(full) - strips_space - len(text) + unfinished
        count = len(ids)
        while count and hidden > 0:
            count, hidden = count - 1, hidden - len(self.piece(ids[count - 1], hides_specials))
        shown = Shown(self.last_character(ids, count, hides_specials), hides_specials, strips_space)
        return shown, text if hidden == 0 and text.isascii() and not unfinished else self.shown_text(ids, shown)

    def last_character(self, ids: Sequence[int], count: int, hides_specials: bool) -> int:
        """Step back from `count` tokens to the last one that shows something and ends a character."""
        while count:
            piece = self.piece(ids[count - 1], hides_specials)
            if piece and (piece.isascii() or not _readable(self.spell(ids[:count], hides_specials))[1]):
                break
            count -= 1
        return count

    def follow(self, turn: Turn, first: int, key: bytes, offset: int) -> tuple[int, int]:
        """As `follow_ids`, for text. A hidden special token stays if a later token is spelled."""
        kept, end = first, offset
        for index, token in enumerate(turn.sampled_ids(first), first):
            piece = self.piece(token)
            if index == 0 and turn.shown.strips_space and not key.startswith(piece, offset):
                piece = piece[1:]
            if piece and key.startswith(piece, offset):
                offset += len(piece)
                # Only a reply that itself ended inside a character is taken up inside one.
                if not inside_character(key, offset) or index + 1 == turn.length:
                    kept, end = index + 1, offset
            elif token >= len(self.pieces) or (piece and not (turn.shown.hides_specials and token in self.specials)):
                break
        return kept, end
