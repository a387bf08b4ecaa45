"""Sending a page as JSON. A row is made only once the client has taken those before it, to keep memory small."""

from collections.abc import Iterable, Iterator

import msgspec

from slime_router.core.pacing import Pacer
from slime_router.rollouts.pages.planner import Page, Planned, encoded_rows
from slime_router.web.exchange import JSON, Exchange

PIECE_BYTES = 200_000


async def send_parts(parts: Iterator[bytes], pacer: Pacer, exchange: Exchange) -> None:
    gone: list[bool] = []
    piece = bytearray()
    await exchange.start(200, [(b"content-type", JSON)])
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


def _rows_json(planned: Iterable[Planned]) -> Iterator[bytes]:
    yield b'"trajectories":['
    for index, row in enumerate(encoded_rows(planned)):
        if index:
            yield b","
        yield row
    yield b"]"


def trajectories_json(page: Page) -> Iterator[bytes]:
    yield b"{"
    yield from _rows_json(page.planned)
    yield b"," + msgspec.json.encode(page.end())[1:]


def groups_json(page: Page) -> Iterator[bytes]:
    yield b'{"groups":['
    for index, group in enumerate(page.groups):
        yield b'%b{"group_id":%b,"failed":%d,' % (b"," if index else b"", msgspec.json.encode(group.id), group.failed)
        yield from _rows_json(group.members)
        yield b"}"
    yield b"]," + msgspec.json.encode(page.end())[1:]
