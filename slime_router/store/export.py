"""From a live router or a data folder to a file."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import IO

import httpx
import msgspec
from msgspec import Raw, Struct

from radix.spelling import Vocabulary
from radix.versions import SavedVersions, Versions
from slime_router.config import key_header
from slime_router.errors import RouterError
from slime_router.store import formats, pages
from slime_router.store.database import Database, SavedModel
from slime_router.store.folder import stores
from slime_router.store.groups import grouped
from slime_router.store.rows import Filter, Row, RowMaker
from slime_router.store.shapes import Shaper

PAGE_ROWS = 100


class Page(Struct):
    trajectories: list[Raw]
    next_cursor: str | None
    more: bool = True


# Takes a cursor, and whether it is a trainer's.
Source = Callable[[str | None, bool], Page]


@contextmanager
def from_router(url: str, key: str | None, wanted: Filter) -> Iterator[Source]:
    def read(cursor: str | None, finished: bool) -> Page:
        query = msgspec.to_builtins(wanted) | {"limit": PAGE_ROWS, "finished": finished, "cursor": cursor or ""}
        try:
            response = http.get(f"{url}/trajectories", params=query)
            if response.is_error:
                raise RouterError(f"{url} answered {response.status_code}: {response.text[:300]}")
            return msgspec.json.decode(response.content, type=Page)
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise RouterError(f"cannot read trajectories from {url}: {error}") from None

    with httpx.Client(headers=key_header(key), timeout=600, trust_env=False) as http:
        yield read


@contextmanager
def from_folder(folder: Path, wanted: Filter) -> Iterator[Source]:
    def read(text: str | None, finished: bool) -> Page:
        cursor = pages.Cursor.parse(text, finished)
        parts = []
        for database, maker in shards:
            rollouts, last = pages.from_store(database, wanted.session_id, cursor, PAGE_ROWS)
            parts.append(pages.Part([], not last))
            for _ in pages.fill(parts[-1], rollouts, maker, cursor, PAGE_ROWS):
                pass
        page = pages.merge(parts, cursor, PAGE_ROWS)
        return Page(page.rows, str(page.cursor), page.more)

    with ExitStack() as stack:
        databases = [stack.enter_context(closing(Database(path, write=False))) for path in stores(folder)]
        if databases[0].get("shards", int) == -1:
            raise RouterError(f"{folder} is being moved to another shard count: start the router on it to finish that")
        model = databases[0].get("model", SavedModel)
        vocabulary = model.vocabulary() if model else Vocabulary()
        shards = [(db, RowMaker(wanted, Versions(db.get("versions", SavedVersions)), vocabulary)) for db in databases]
        yield read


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


@dataclass(frozen=True)
class Target:
    path: Path
    format: formats.Format = "jsonl"
    cursor_file: Path | None = None
    step: int = 0
    experts_top_k: int | None = None


def export(source: Source, wanted: Filter, target: Target, advance: Callable[[int], object]) -> tuple[int, list[str]]:
    """Returns the number of rows, and any warnings. The cursor moves only once the file is in place."""
    cursor_file, cursor, count = target.cursor_file, None, 0
    if cursor_file and cursor_file.is_file():
        cursor = cursor_file.read_text("utf-8-sig", errors="replace").strip()

    def raw_rows() -> Iterator[Raw]:
        nonlocal cursor, count
        more = True
        while more:
            page = source(cursor, cursor_file is not None)
            yield from page.trajectories
            cursor, count, more = (
                page.next_cursor,
                count + len(page.trajectories),
                page.more and page.next_cursor is not None,
            )
            advance(len(page.trajectories))

    rows, shaper = (
        (msgspec.json.decode(raw, type=Row) for raw in raw_rows()),
        Shaper(wanted.per_turn, target.experts_top_k),
    )
    with ExitStack() as stack:
        next_cursor = stack.enter_context(atomically(cursor_file)) if cursor_file else None
        with atomically(target.path) as file:
            match target.format:
                case "jsonl":
                    formats.write_lines(raw_rows(), file)
                case "parquet":
                    formats.write_parquet(
                        rows, file, ["routed_experts"] * wanted.routed_experts + ["prompt", "response"] * wanted.text
                    )
                case "verl" if target.path.suffix == ".pt":
                    formats.write_torch((shaper.verl(row, True) for row in rows), file, target.step)
                case "verl":
                    formats.write_lines((shaper.verl(row, False) for row in rows), file)
                case "slime" | "trl":
                    groups = stack.enter_context(grouped(raw_rows(), target.path.parent))
                    if warning := groups.warning(target.format):
                        shaper.warnings[warning] = None
                    if target.format == "slime":
                        formats.write_torch(starmap(shaper.slime, groups), file, target.step)
                    else:
                        formats.write_trl((shaper.trl(row) for row, _ in groups), file, target.path.parent)
        if next_cursor:
            next_cursor.write(f"{cursor}\n".encode())
    return count, list(shaper.warnings)
