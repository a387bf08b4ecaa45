"""What happened to the fleet, for the viewer."""

import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

MAX_EVENTS = 500

Kind = Literal["up", "down", "version", "epoch"]


class Event(Struct):
    time: float
    kind: Kind
    text: str


class Events:
    def __init__(self) -> None:
        self.latest: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.on_change: Callable[[list[Event]], None] | None = None

    def add(self, kind: Kind, text: str) -> None:
        self.latest.append(Event(time.time(), kind, text))
        if self.on_change:
            self.on_change(list(self.latest))
