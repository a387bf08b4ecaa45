"""LoRA adapters are weights too: each one that is loaded leaves what earlier ones sampled a step behind."""

import re
import time

from msgspec import Struct
from msgspec.structs import replace

MAX_KNOWN = 10_000
NUMBERED = re.compile(r"(.*?)([0-9]{1,18})", re.DOTALL)


class Adapter(Struct, frozen=True):
    load: int  # The number of the load that brought these weights.
    path: str | None  # None until a worker has said.
    time: float


class Adapters(Struct):
    loads: int = 0  # They are numbered from 1.
    loaded: dict[str, Adapter] = {}  # By name.
    unloaded: dict[str, Adapter] = {}
    rollbacks: list[tuple[int, int]] = []  # Each undid the loads after its first number, up to its second.

    @property
    def state(self) -> tuple[object, ...]:
        return self.loads, len(self.loaded), len(self.unloaded), self.rollbacks[-1:]

    def copy(self) -> "Adapters":
        return Adapters(self.loads, dict(self.loaded), dict(self.unloaded), list(self.rollbacks))

    def load(self, name: str, path: str | None = None, *, counts: bool = True) -> None:
        earlier = self.loaded.pop(name, None) or self.unloaded.pop(name, None)
        if earlier and counts and self._goes_back(name, path, earlier):
            before = [one for one in self.rollbacks[1 - MAX_KNOWN :] if one[0] < earlier.load]
            self.rollbacks = [*before, (earlier.load, self.loads)]
            self.loaded[name] = replace(earlier, time=time.time())
            return
        self.loads += counts
        self.loaded[name] = Adapter(self.loads, path, time.time())
        if len(self.loaded) > MAX_KNOWN:
            self.unload(next(iter(self.loaded)))

    def _goes_back(self, name: str, path: str | None, earlier: Adapter) -> bool:
        """Whether the files of `step-3` are loaded again after `step-5`."""
        own = NUMBERED.fullmatch(name)
        has_other_files = path and earlier.path and path != earlier.path
        if own is None or has_other_files or self.was_rolled_back(earlier.load):
            return False
        known = (self.loaded | self.unloaded).items()
        since = (other for other, one in known if one.load >= earlier.load and not self.was_rolled_back(one.load))
        return any(one and one[1] == own[1] and int(one[2]) > int(own[2]) for one in map(NUMBERED.fullmatch, since))

    def unload(self, name: str) -> None:
        if name in self.loaded:
            self.unloaded[name] = self.loaded.pop(name)
        if len(self.unloaded) > MAX_KNOWN:
            del self.unloaded[next(iter(self.unloaded))]

    def see(self, name: str, path: str, *, counts: bool = True) -> None:
        """A worker has begun to list it. The other workers will too, and that is still one load."""
        known = self.loaded.get(name)
        if known is None or known.path not in (None, path):
            self.load(name, path, counts=counts)
        else:
            self.loaded[name] = replace(known, path=path)

    def load_of(self, name: str) -> int:
        """An adapter that is not known yet is taken to be the next. The base model, `""`, is always the latest."""
        if name:
            return self.loaded[name].load if name in self.loaded else self.loads + 1
        return self.rollbacks[-1][0] if self.was_rolled_back(self.loads) else self.loads

    def was_rolled_back(self, load: int) -> bool:
        return any(kept < load <= last for kept, last in self.rollbacks)

    def loads_since(self, load: int) -> int:
        """Without those that were rolled back."""
        return self.loads - load - sum(max(last - max(kept, load), 0) for kept, last in self.rollbacks)
