"""Sending a page. A row is made only once the client has taken those before it, to keep memory small."""

from collections.abc import Callable, Iterable, Iterator

import msgspec

from slime_router.core import array_pages
from slime_router.core.pacing import Pacer
from slime_router.core.sampling import Json
from slime_router.rollouts.pages.planner import Page, Planned, rows_of
from slime_router.rollouts.pages.row_json import row_json
from slime_router.web.exchange import JSON, Exchange

PIECE_BYTES = 200_000


RowEncoder = Callable[[Json], Iterator[bytes]]


async def send_page(
    page_json: Callable[[RowEncoder], Iterator[bytes]], as_arrays: bool, pacer: Pacer, exchange: Exchange
) -> None:
    if as_arrays:
        writer = array_pages.ArrayWriter()
        parts, content_type = writer.body(page_json(writer.row_json)), array_pages.CONTENT_TYPE.encode()
    else:
        parts, content_type = page_json(row_json), JSON
    gone: list[bool] = []
    piece = bytearray()
    await exchange.start(200, [(b"content-type", content_type)])
    with exchange.watching(lambda: gone.append(True)):
        for part in parts:
            for start in range(0, len(part), PIECE_BYTES):
                piece += memoryview(part)[start : start + PIECE_BYTES]
                if len(piece) >= PIECE_BYTES:
                    await exchange.write(bytes(piece))
                    await pacer.step(len(piece))
                    piece.clear()
            if gone:
                return
    await exchange.write(bytes(piece), more=False)


def _rows_json(planned: Iterable[Planned], encode: RowEncoder) -> Iterator[bytes]:
    yield b'"trajectories":['
    for index, row in enumerate(rows_of(planned)):
        if index:
            yield b","
        yield from encode(row)
    yield b"]"


def trajectories_json(page: Page, encode: RowEncoder) -> Iterator[bytes]:
    yield b"{"
    yield from _rows_json(page.planned, encode)
    yield b"," + msgspec.json.encode(page.end())[1:]


def groups_json(page: Page, encode: RowEncoder) -> Iterator[bytes]:
    yield b'{"groups":['
    for index, group in enumerate(page.groups):
        yield b'%b{"group_id":%b,"failed":%d,' % (b"," if index else b"", msgspec.json.encode(group.id), group.failed)
        yield from _rows_json(group.members, encode)
        yield b"}"
    yield b"]," + msgspec.json.encode(page.end())[1:]
