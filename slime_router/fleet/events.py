"""What happened to the fleet, for the viewer."""

import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

MAX_EVENTS = 500

Kind = Literal["up", "down", "removed", "stale", "version", "epoch"]


class FleetEvent(Struct):
    time: float
    kind: Kind
    text: str
    earlier: int = 0  # How many came before it, whether or not they are kept.


class Events:
    def __init__(self) -> None:
        self.latest: deque[FleetEvent] = deque(maxlen=MAX_EVENTS)
        self.on_change: Callable[[list[FleetEvent]], None] | None = None

    def add(self, kind: Kind, text: str) -> None:
        earlier = self.latest[0].earlier + len(self.latest) if self.latest else 0
        self.latest.append(FleetEvent(time.time(), kind, text, earlier))
        if self.on_change:
            self.on_change(list(self.latest))
