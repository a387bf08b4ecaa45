"""A page with `arrays=true`: the bytes of its rows' arrays, then its JSON, then the JSON's length in 8 bytes.

In the JSON, a row has `arrays` in place of those columns. It gives the numpy type, the shape and the offset of each.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from slime_router.core.sampling import Json

CONTENT_TYPE = "application/vnd.slime-router.arrays"
ALIGNMENT = LENGTH_BYTES = 8


class ArrayWriter:
    def __init__(self) -> None:
        self._offset = 0
        self._unsent: list[bytes] = []

    def row_json(self, row: Json) -> Iterator[bytes]:
        places = {}
        for name in [name for name, value in row.items() if hasattr(value, "dtype")]:
            array = row.pop(name)
            # Token ids are unsigned here, for which torch has few operations.
            places[name] = array.dtype.str.replace("u4", "i4"), array.shape, self._offset
            padding = -array.nbytes % ALIGNMENT
            self._unsent += array.tobytes(), bytes(padding)
            self._offset += array.nbytes + padding
        yield msgspec.json.encode(row | {"arrays": places})

    def body(self, page_json: Iterable[bytes]) -> Iterator[bytes]:
        """`page_json` makes its rows with `row_json`."""
        text = bytearray()
        for part in page_json:
            text += part
            yield from self._unsent
            self._unsent.clear()
        yield bytes(text + len(text).to_bytes(LENGTH_BYTES, "little"))


def read_page(body: bytes) -> Any:
    import numpy as np  # Importing the client must stay quick.

    length = int.from_bytes(body[-LENGTH_BYTES:], "little")
    page = msgspec.json.decode(body[-LENGTH_BYTES - length : -LENGTH_BYTES])
    for row in rows_in(page):
        for name, (kind, shape, offset) in row.pop("arrays").items():
            # A copy, so that it can be written to, and does not keep the whole page in memory.
            row[name] = np.frombuffer(body, kind, math.prod(shape), offset).reshape(shape).copy()
    return page


def rows_in(page: Json) -> list[Json]:
    """The rows of a page of trajectories, or of all the groups in a page of groups."""
    return [row for holder in page.get("groups", [page]) for row in holder["trajectories"]]
