"""Reading the body of a reply: whole, or as server-sent events."""

from collections.abc import AsyncIterator, Awaitable, Callable

from slime_router.core.errors import Unreachable

MAX_REPLY_BYTES = 2**31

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


async def read_events(read: Read) -> AsyncIterator[list[bytes]]:
    """The JSON of as many server-sent events as have arrived, each on one line, and without `[DONE]`."""
    unfinished: list[bytes] = []  # The pieces of a line that has not ended yet.
    data: list[bytes] = []  # The data lines of an event that has not ended yet.
    size = 0
    while part := await read():
        size += len(part)
        _check_size(size)
        whole, newline, rest = part.rpartition(b"\n")
        events = []
        if newline:
            for line in b"".join((*unfinished, whole)).split(b"\n"):
                if line.startswith(b"data:"):
                    data.append(line[5:].strip())
                elif not line.strip():
                    events.append(b" ".join(data))
                    data, size = [], len(rest)
            unfinished = []
        unfinished.append(rest)
        if events := _with_content(events):
            yield events
    if events := _with_content([b" ".join(data)]):
        yield events


def _with_content(events: list[bytes]) -> list[bytes]:
    return [event for event in events if event not in (b"", b"[DONE]")]
