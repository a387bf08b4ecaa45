"""Reading the body of a reply: whole, or as server-sent events."""

from collections.abc import AsyncIterator, Awaitable, Callable

from slime_router.errors import Unreachable

MAX_REPLY_BYTES = 2**31
DONE_LINES = (b"data: [DONE]", b"data:[DONE]")

Read = Callable[[], Awaitable[bytes]]  # The next part of a body, or `b""` at its end.


def _check_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        raise Unreachable(f"its reply is over {MAX_REPLY_BYTES} bytes")


def refuse_redirect(status: int, location: str) -> None:
    """Following one would turn a POST into a GET, or send the key elsewhere."""
    if 300 <= status < 400:
        raise Unreachable(f"it redirects ({status}) to {location[:200]!r}: use that address instead")


async def read_body(read: Read) -> bytes:
    parts = []
    size = 0
    while part := await read():
        size += len(part)
        _check_size(size)
        parts.append(part)
    return b"".join(parts)


class _EventParser:
    def __init__(self) -> None:
        self._line: list[bytes] = []  # The pieces of a line that has not ended yet.
        self._data: list[bytes] = []  # The data lines of an event that has not ended yet.
        self._size = 0

    def feed(self, part: bytes) -> list[bytes]:
        self._size += len(part)
        _check_size(self._size)
        *ends, rest = part.split(b"\n")
        events = []
        for end in ends:
            line = b"".join((*self._line, end))
            self._line = []
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif not line.strip():
                events += self.end_event()
        self._line.append(rest)
        return events

    def end_event(self) -> list[bytes]:
        data = b" ".join(self._data)
        self._data = []
        self._size = 0
        if data in (b"", b"[DONE]"):
            return []
        return [data]


async def read_event_batches(read: Read) -> AsyncIterator[list[bytes]]:
    """The JSON of as many events as have arrived, each on one line, and without `[DONE]`."""
    parser = _EventParser()
    while part := await read():
        yield parser.feed(part)
    yield parser.end_event()


async def read_data_lines(read: Read) -> AsyncIterator[list[bytes]]:
    """For a stream whose events have one line each: the JSON of as many as have arrived, without `[DONE]`."""
    unfinished: list[bytes] = []
    size = 0
    while part := await read():
        whole, newline, rest = part.rpartition(b"\n")
        if newline:
            lines = b"".join((*unfinished, whole)).split(b"\n")
            unfinished, size = [], 0
            data = [line[5:] for line in lines if line.startswith(b"data:") and not line.startswith(DONE_LINES)]
            if data:
                yield data
        unfinished.append(rest)
        size += len(rest)
        _check_size(size)
