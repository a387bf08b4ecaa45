"""Where a reader stands. A cursor is all that is needed to go on, also after a restart."""

import re
from typing import NamedTuple

from slime_router.core.errors import RouterError

NOW = "now"  # In place of a cursor: at the present,
START = "start"  # or at the oldest that the store has.

NUMBER = "[0-7]?[0-9a-f]{1,15}"  # It fits SQLite's integers.
LISTING = re.compile(rf"L({NUMBER})\.({NUMBER})")
# Up to format 3 a cursor had a stamp for each shard, and nothing after those.
FEED = re.compile(
    rf"(?:[Ff]|[Gg](?P<size>{NUMBER})\.)(?P<stamps>(?:{NUMBER}(?:\.{NUMBER})*)?)"
    rf"(?:_(?P<since>{NUMBER})_(?P<store>[0-9a-f]{{1,32}}))?"
)


class ListCursor(NamedTuple):
    """A listing, in order of rollout ids. It stands at a row of a rollout."""

    rollout: int = 0
    row: int = 0

    def __str__(self) -> str:
        return f"L{self.rollout:x}.{self.row:x}"

    @classmethod
    def parse(cls, text: str | None) -> "ListCursor":
        found = LISTING.fullmatch(text or "L0.0")
        if found is None:
            raise RouterError(f"{text!r:.80} is not a cursor that was given for finished=false")
        return cls(int(found[1], 16), int(found[2], 16))


class Cursor(NamedTuple):
    """A position in the feed of one store."""

    position: int = 0
    size: int = 0  # Of a group that is only named. 0 if it reads single rollouts.
    train: bool = True
    since: int = 0  # What is from before this stamp belongs to an earlier experiment.
    store_name: str = ""

    def __str__(self) -> str:
        kind = f"G{self.size:x}." if self.size else "F"
        text = f"{kind if self.train else kind.lower()}{self.position:x}"
        return f"{text}_{self.since:x}_{self.store_name}" if self.store_name else text

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        found = FEED.fullmatch(text)
        if found is None:
            raise RouterError(f"{text!r:.80} is not a cursor that was given for groups, or for finished=true")
        position = max(int(stamp or "0", 16) for stamp in found["stamps"].split("."))
        size, since = (int(found[name] or "0", 16) for name in ("size", "since"))
        return cls(position, size, text[0].isupper(), since, found["store"] or "")
