"""Writing an export: the whole file or nothing, and only then its cursor."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from msgspec import Raw

from slime_router.errors import RouterError
from slime_router.export import formats
from slime_router.export.adjacent import grouped
from slime_router.export.rows import Row
from slime_router.export.shapes import TRL_COLUMNS, Shaper
from slime_router.export.sources import AllRows, Source
from slime_router.rollouts.filters import Filter


@dataclass(frozen=True)
class Target:
    path: Path
    format: formats.Format = "jsonl"
    cursor_file: Path | None = None
    step: int = 0
    experts_top_k: int | None = None
    in_groups: bool = False


class Exported(NamedTuple):
    rows: int
    warnings: list[str]


def export(source: Source, wanted: Filter, target: Target, advance: Callable[[int], object]) -> Exported:
    cursor = None
    if target.cursor_file and target.cursor_file.is_file():
        cursor = target.cursor_file.read_text("utf-8-sig", errors="replace").strip()
    rows = AllRows(source, cursor, target.cursor_file is not None, advance)
    shaper = Shaper(wanted.per_turn, target.experts_top_k)
    with ExitStack() as stack:
        # Opened first, so that a cursor that cannot be written fails the export before it has replaced anything.
        cursor_file = stack.enter_context(atomically(target.cursor_file)) if target.cursor_file else None
        with atomically(target.path) as file:
            _write(rows, file, wanted, target, shaper)
        if cursor_file:
            cursor_file.write(f"{rows.cursor}\n".encode())
    if target.cursor_file and rows.cursor:
        try:
            source.confirm(rows.cursor)
        except RouterError as error:
            shaper.warn(f"the file is whole, but its rollouts count as delivered only after the next export: {error}")
    if +rows.skipped:
        shaper.warn("skipped: " + ", ".join(f"{count} {cause}" for cause, count in (+rows.skipped).items()))
    return Exported(rows.count, shaper.warnings)


def _write(raw_rows: Iterable[Raw], file: IO[bytes], wanted: Filter, target: Target, shaper: Shaper) -> None:
    rows = (msgspec.json.decode(raw, type=Row) for raw in raw_rows)
    match target.format:
        case "jsonl":
            formats.write_lines(raw_rows, file)
        case "parquet":
            formats.write_parquet(rows, file, wanted, with_advantages=target.in_groups)
        case "verl" if target.path.suffix == ".pt":
            formats.write_torch(map(shaper.verl, rows), file, target.step)
        case "verl":
            formats.write_lines(map(shaper.verl_as_json, rows), file)
        case "slime":
            with grouped(raw_rows, target.path.parent) as groups:
                shaper.warn(groups.warning("slime"))
                formats.write_torch(starmap(shaper.slime, groups), file, target.step)
        case "trl":
            with grouped(raw_rows, target.path.parent) as groups:
                shaper.warn(groups.warning("trl"))
                columns: tuple[str, ...] = (*TRL_COLUMNS, "advantage") if target.in_groups else TRL_COLUMNS
                columns += formats.MASK_FIELDS
                columns += ("top_ids", "top_logp") if wanted.top_logprobs else ()
                formats.write_trl((shaper.trl(row) for row, _ in groups), file, target.path.parent, columns)


@contextmanager
def atomically(path: Path) -> Iterator[IO[bytes]]:
    """`path` gets the whole file or stays as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise RouterError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if partial.exists():
            partial.unlink()
