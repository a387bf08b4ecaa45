"""Where a reader stands. A cursor is all that is needed to go on, also after a restart."""

from contextlib import suppress
from typing import NamedTuple

from radix.clock import origin
from slime_router.errors import RouterError

NOW = "now"  # In place of a cursor: at the present.


class ListCursor(NamedTuple):
    """A listing, in order of rollout ids. It stands at a row of a rollout."""

    rollout: int = 0
    row: int = 0

    def __str__(self) -> str:
        return f"L{self.rollout:x}.{self.row:x}"


class LogCursor(NamedTuple):
    """A trainer's cursor, in the order of the log. It holds the last stamp that it has passed from each shard."""

    marks: dict[int, int]
    group_size: int = 0  # If it is over groups.

    def __str__(self) -> str:
        kind = f"G{self.group_size:x}." if self.group_size else "F"
        return kind + ".".join(f"{stamp:x}" for _, stamp in sorted(self.marks.items()))

    def after(self, stamp: int) -> "LogCursor":
        return LogCursor(self.marks | {origin(stamp): stamp}, self.group_size)


def _numbers(text: str, kind: str) -> list[int] | None:
    with suppress(ValueError):
        numbers = [int(part, 16) for part in text[1:].split(".") if part]
        if text[0] == kind and all(0 <= number < 2**63 for number in numbers):
            return numbers
    return None


def parse_cursor(text: str | None, finished: bool) -> ListCursor | LogCursor:
    if not text:
        return LogCursor({}) if finished else ListCursor()
    numbers = _numbers(text, "F" if finished else "L")
    if numbers is not None and finished:
        return LogCursor({origin(stamp): stamp for stamp in numbers})
    if numbers is not None and len(numbers) == 2:
        return ListCursor(*numbers)
    raise RouterError(f"{text!r:.80} is not a cursor that was given for finished={str(finished).lower()}")


def parse_group_cursor(text: str | None, size: int) -> LogCursor:
    numbers = _numbers(text, "G") if text else [size]
    if not numbers or numbers[0] != size:
        raise RouterError(f"{text!r:.80} is not a cursor that was given for groups of size {size}")
    return LogCursor({origin(stamp): stamp for stamp in numbers[1:]}, size)
