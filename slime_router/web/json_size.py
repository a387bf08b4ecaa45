"""Refusing JSON that is small as text and huge as Python objects, before it is decoded."""

import numpy as np

from slime_router.core.errors import RouterError

# A list, an object or a string costs about this many times as much as a number.
VALUES_PER_STRUCTURE = 8
PIECE_BYTES = 2**18


def check_values(data: bytes, most: int) -> None:
    """Bound JSON that is about to be decoded whole. Commas in strings count too, but no prompt has that many."""
    if len(data) > most and data.count(b",") > most:
        raise RouterError(f"the body has more than {most} JSON values (--max-json-values)", 413)


def check_structure(data: bytes, most: int) -> None:
    """Counts the lists, objects and strings. It is for a thread, and gives up the GIL between pieces."""
    count = 0
    in_string = escaped = False
    for start in range(0, len(data), PIECE_BYTES):
        piece = data[start + escaped : start + PIECE_BYTES].replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = piece.endswith(b"\\")
        codes = np.frombuffer(piece, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        openings = np.flatnonzero((codes == ord("[")) | (codes == ord("{")))
        outside = np.searchsorted(quotes, openings) % 2 == in_string
        count += (len(quotes) + (not in_string)) // 2 + int(outside.sum())
        in_string ^= len(quotes) % 2 == 1
        if count > most:
            limit = "an eighth of --max-json-values"
            raise RouterError(f"the body has more than {most} JSON lists, objects and strings ({limit})", 413)
