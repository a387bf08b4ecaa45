"""Writing an export: the whole file or nothing, and only then its cursor."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.core.sampling import Json
from slime_router.rollouts.filters import Filter
from slime_router.training import formats, images, tinker
from slime_router.training.adjacent import GroupedRows, grouped
from slime_router.training.shapes import TRL_COLUMNS, Shaper
from slime_router.training.sources import AllRows, RowSource
from slime_router.training.whole_rows import with_lists

IMAGES_AT_HAND = 16


@dataclass(frozen=True)
class ExportFile:
    path: Path
    format: formats.Format = "jsonl"
    cursor_file: Path | None = None
    step: int = 0
    experts_top_k: int | None = None
    in_groups: bool = False
    groups_by_id: bool = False  # Its reader does not find groups by position.
    needs_masks: bool = True
    processor: Any = None  # The model's, for formats that hold what it makes of images.


class Exported(NamedTuple):
    rows: int
    warnings: list[str]


def export(source: RowSource, wanted: Filter, target: ExportFile, advance: Callable[[int], object]) -> Exported:
    cursor = None
    if target.cursor_file and target.cursor_file.is_file():
        cursor = target.cursor_file.read_text("utf-8-sig", errors="replace").strip()
    rows = AllRows(source, cursor, target.cursor_file is not None, advance)
    warnings = []
    with ExitStack() as stack:
        # Opened first, so that a cursor that cannot be written fails the export before it has replaced anything.
        cursor_file = stack.enter_context(atomically(target.cursor_file)) if target.cursor_file else None
        with atomically(target.path) as file:
            _FileWriter(source, wanted, target).write(rows, file)
        if cursor_file:
            cursor_file.write(f"{rows.cursor}\n".encode())
    if target.cursor_file and rows.cursor:
        try:
            source.confirm(rows.cursor)
        except RouterError as error:
            warnings.append(
                f"the file is whole, but its rollouts count as delivered only after the next export: {error}"
            )
    if +rows.skipped:
        warnings.append("skipped: " + ", ".join(f"{count} {cause}" for cause, count in (+rows.skipped).items()))
    return Exported(rows.count, warnings)


class _FileWriter:
    def __init__(self, source: RowSource, wanted: Filter, target: ExportFile) -> None:
        self._image = lru_cache(maxsize=IMAGES_AT_HAND)(source.image)
        self._wanted = wanted
        self._target = target
        self._shaper = Shaper(wanted.per_turn, target.experts_top_k, needs_masks=target.needs_masks)

    def write(self, rows: Iterable[Json], file: IO[bytes]) -> None:
        target = self._target
        match target.format:
            case "jsonl":
                formats.write_lines(map(self._with_images, rows), file)
            case "parquet":
                require("pyarrow", "parquet", "Parquet")
                from slime_router.training.parquet import write_parquet

                write_parquet(map(self._with_images, rows), file, self._wanted, with_advantages=target.in_groups)
            case "verl" if target.path.suffix == ".pt":
                formats.write_torch(map(self._verl, map(with_lists, rows)), file, target.step)
            case "verl":
                formats.write_lines(map(self._shaper.verl_as_json, map(with_lists, rows)), file)
            case "messages":
                formats.write_lines(map(_for_fine_tuning, rows), file)
            case "tinker":
                formats.write_lines(map(self._tinker, map(with_lists, rows)), file)
            case _:
                with grouped(rows, target.path.parent) as groups:
                    if not target.groups_by_id:
                        groups.check_positions(target.format)
                    self._write_groups(groups, file)

    def _write_groups(self, groups: GroupedRows, file: IO[bytes]) -> None:
        target = self._target
        rows = ((with_lists(row), number) for row, number in groups)
        if target.format == "slime":
            formats.write_torch((self._slime(row, number) for row, number in rows), file, target.step)
            return
        columns: tuple[str, ...] = (*TRL_COLUMNS, "advantage") if target.in_groups else TRL_COLUMNS
        columns += formats.IF_ANY_ROW_HAS
        columns += ("top_ids", "top_logp") if self._wanted.top_logprobs else ()
        formats.write_trl((self._trl(row) for row, _ in rows), file, target.path.parent, columns)

    def _images(self, row: Json) -> list[bytes]:
        return list(map(self._image, images.digests_of(row)))

    def _with_images(self, row: Json) -> Json:
        """An image that the store lacks is None. Our own formats allow that."""

        def stored(digest: str) -> bytes | None:
            try:
                return self._image(digest)
            except RouterError as error:
                if error.status != 404:
                    raise
                return None

        named = row["turns"][-1].get("images") if row["turns"] else None
        return row | {"images": list(map(stored, named))} if named else row

    def _processor(self, row: Json) -> Any:
        if self._target.processor is None:
            raise RouterError(
                f"trajectory {row['id']} has images: name the model whose processor reads them, as --processor"
            )
        return self._target.processor

    def _slime(self, row: Json, group_index: int | None) -> Json:
        sample, files = self._shaper.slime(row, group_index), self._images(row)
        if files:
            sample["multimodal_train_inputs"] = images.train_inputs(self._processor(row), row, files)
        return sample

    def _verl(self, row: Json) -> Json:
        output, files = self._shaper.verl(row), self._images(row)
        extra = output["extra_fields"]
        if "teacher_ids" in extra:
            require("torch", "torch", "A teacher's tensors for verl")
            import torch

            extra["teacher_ids"] = torch.tensor(extra["teacher_ids"], dtype=torch.int32)
            extra["teacher_logprobs"] = torch.tensor(extra["teacher_logprobs"], dtype=torch.float32)
        return output | ({"multi_modal_data": {"images": images.opened(files)}} if files else {})

    def _trl(self, row: Json) -> Json:
        if row.get("routed_experts") is not None:
            raise RouterError("TRL has no place for routed experts: leave out --routed-experts")
        files = self._images(row)
        return self._shaper.trl(row) | ({"images": files} if files else {})

    def _tinker(self, row: Json) -> Json:
        files = self._images(row)
        return tinker.datum(row, files, self._processor(row) if files else None)


def _for_fine_tuning(row: Json) -> Json:
    """The tools are JSON text, which is how TRL takes schemas that differ from row to row."""
    if "messages" not in row:
        advice = "it was no chat, or was recorded before 0.3; choose others with --since or --metadata"
        raise RouterError(f"trajectory {row['id']} has no messages: {advice}")
    if row["turns"][-1].get("images"):
        raise RouterError(f"trajectory {row['id']} has images, which only the other formats hold")
    return {"messages": row["messages"], "tools": json.dumps(row["tools"], ensure_ascii=False), "reward": row["reward"]}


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
