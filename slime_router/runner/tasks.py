"""Reading a file of tasks, one at a time."""

import csv
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ijson
import msgspec

from slime_router.core.errors import RouterError
from slime_router.core.extras import require

Task = dict[str, Any]
Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Rows = Iterator[tuple[str, Any]]  # Each with its place, as a person would look for it.

PARQUET_ROWS_AT_ONCE = 256
DELIMITERS = ",;\t"  # Spreadsheets write semicolons where the comma is the decimal mark.


class Fields(NamedTuple):
    prompt: str = "prompt"
    required: tuple[str, ...] = ()


def read_tasks(source: Source, fields: Fields) -> Iterator[bytes]:
    """Each task as JSON. Raises at the first that cannot be used."""
    if not isinstance(source, str | os.PathLike):
        for number, task in enumerate(source, 1):
            yield _checked(task, f"task {number}", fields)
        return
    path = Path(source).expanduser()
    read = READERS.get(path.suffix.lower())
    if read is None:
        raise RouterError(f"{path} is no file of tasks: its name must end in {', '.join(READERS)}")
    try:
        for place, task in read(path):
            yield _checked(task, f"{place} of {path}", fields)
    except OSError as error:
        raise RouterError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise RouterError(f"{path} is not UTF-8: save it in that encoding") from None
    except (ValueError, csv.Error, ijson.JSONError) as error:
        raise RouterError(f"cannot read {path}: {error}") from None


def _checked(task: Any, place: str, fields: Fields) -> bytes:
    if not isinstance(task, Mapping):
        raise RouterError(f"{place} is a {type(task).__name__}, but a task must be an object with fields")
    for name in (fields.prompt, *fields.required):
        value = task.get(name)
        if value is None or (isinstance(value, str) and not value.strip()):
            advice = "; name another with --prompt-field" if name == fields.prompt and name not in task else ""
            raise RouterError(f"{place} has no {name!r}; its fields are {', '.join(map(repr, task))}{advice}")
    if not _is_prompt(task[fields.prompt]):
        raise RouterError(f"the {fields.prompt!r} in {place} must be text, or a list of messages that each have a role")
    try:
        return msgspec.json.encode(dict(task), enc_hook=lambda value: value.tolist())
    except (TypeError, AttributeError, ValueError) as error:
        raise RouterError(f"{place} cannot be written as JSON: {error}") from None


def _is_prompt(prompt: Any) -> bool:
    if isinstance(prompt, list):
        return bool(prompt) and all(isinstance(message, Mapping) and "role" in message for message in prompt)
    return isinstance(prompt, str)


def _json_lines(path: Path) -> Rows:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg}, at column {error.colno})") from None


class _Utf8(NamedTuple):
    """A text file as ijson wants it, which is without a byte order mark."""

    text: Any

    def read(self, size: int) -> bytes:
        return bytes(self.text.read(size).encode())


def _json(path: Path) -> Rows:
    """A list, or one object after another, which is what `datasets` and pandas often write to a `.json`."""
    with path.open(encoding="utf-8-sig") as file:
        _, first, _ = next(ijson.parse(_Utf8(file), buf_size=1))
        file.seek(0)
        # The C backend cannot read integers past 64 bits as it reads floats.
        backend = ijson.get_backend("python")
        items = backend.items(
            _Utf8(file), "item" if first == "start_array" else "", use_float=True, multiple_values=True
        )
        for number, task in enumerate(items, 1):
            yield f"task {number}", task


def _csv(path: Path) -> Rows:
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter = max(DELIMITERS, key=file.readline().count)
        file.seek(0)
        rows = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
        names = [name.strip() for name in next(rows, [])]
        for number, cells in enumerate(rows, 2):
            if not any(cells):
                continue
            if any(cells[len(names) :]) or len(cells) < len(names):
                raise ValueError(f"row {number} has {len(cells)} cells, and the header has {len(names)}")
            yield f"row {number}", dict(zip(names, cells, strict=False))


def _parquet(path: Path) -> Rows:
    require("pyarrow", "parquet", "reading Parquet")
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        tasks = (task for batch in file.iter_batches(PARQUET_ROWS_AT_ONCE) for task in batch.to_pylist())
        for number, task in enumerate(tasks, 1):
            yield f"row {number}", task


READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
