"""Putting the rows of each group next to each other, for trainers that find groups by position."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from slime_router.core.errors import RouterError
from slime_router.core.sampling import Json

GroupId = str | int | None

REMEDIES = {
    "slime": "its --custom-reward-post-process-path is slime_router.integrations.slime.group_baseline",
    "trl": "your code takes each baseline over a `group_id`, counting each `rollout_id` once",
}


@dataclass
class _StoredGroup:
    places: list[int] = field(default_factory=list)  # Each row's offset in the scratch file.
    rollouts: set[str] = field(default_factory=set)


class GroupedRows:
    """The rows wait in a scratch file, so only their places are in memory."""

    def __init__(self, rows: Iterable[Json], scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._groups: dict[GroupId, _StoredGroup] = {}
        for row in rows:
            group = self._groups.setdefault(row["group_id"], _StoredGroup())
            group.places.append(scratch.tell())
            group.rollouts.add(row["rollout_id"])
            pickle.dump(row, scratch)

    def __iter__(self) -> Iterator[tuple[Json, int | None]]:
        """Each row with a number for its group: the id if that is an integer, else one that no other group has."""
        unused = max((name for name in self._groups if isinstance(name, int)), default=-1) + 1
        for name, group in self._groups.items():
            if isinstance(name, str):
                number: int | None = unused
                unused += 1
            else:
                number = name
            for offset in group.places:
                self._scratch.seek(offset)
                yield pickle.load(self._scratch), number

    def check_positions(self, trainer: str) -> None:
        """Raises if this trainer would get its advantages wrong by position."""
        named = [group for name, group in self._groups.items() if name is not None]
        sizes = sorted({len(group.rollouts) for group in named})
        problems = []
        if None in self._groups:
            problems.append(f"{len(self._groups[None].places)} rows have no group_id")
        if len(sizes) > 1:
            problems.append(f"some groups are incomplete: they have from {sizes[0]} to {sizes[-1]} rollouts")
        forked = sum(len(group.places) > len(group.rollouts) for group in named)
        if forked:
            problems.append(f"{forked} groups have a forked rollout, which gives several rows")
        if problems:
            raise RouterError(
                f"{trainer} finds groups by position, which cannot work here: {'; '.join(problems)}. "
                f"Export whole groups of one row for each rollout, or pass --groups-by-id if {REMEDIES[trainer]}"
            )


@contextmanager
def grouped(rows: Iterable[Json], folder: Path) -> Iterator[GroupedRows]:
    with tempfile.TemporaryFile(dir=folder) as scratch:
        yield GroupedRows(rows, scratch)
