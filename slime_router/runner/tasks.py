"""Reading a file of tasks, one at a time. What could be misread is refused, with its place."""

import csv
import json
import math
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.core.fields import value_at

Task = dict[str, Any]
Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Rows = Iterator[tuple[str, Any]]  # Each with its place, as a person would look for it.

PARQUET_ROWS_AT_ONCE = 256
DELIMITERS = ",;\t"  # Spreadsheets write semicolons where the comma is the decimal mark.
FLOAT_DIGITS = 17
LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
SPACE = re.compile(r"\s*")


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
        for place, task in read(path, fields):
            yield _checked(task, f"{place} of {path}", fields)
    except OSError as error:
        raise RouterError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError:
        raise RouterError(f"{path} is not UTF-8: save it in that encoding") from None
    except (ValueError, csv.Error) as error:
        raise RouterError(f"cannot read {path}: {error}") from None


def _checked(task: Any, place: str, fields: Fields) -> bytes:
    if not isinstance(task, Mapping):
        raise RouterError(f"{place} is a {type(task).__name__}, but a task must be an object with fields")
    for name in (fields.prompt, *fields.required):
        value = value_at(task, name)
        if value is None and name not in task:
            raise RouterError(f"{place} has no {name!r}; {_advice_for(task, name, fields)}")
        if value is None or (isinstance(value, str) and not value.strip()):
            raise RouterError(f"the {name!r} in {place} is empty")
    if problem := _problem_with_prompt(value_at(task, fields.prompt)):
        raise RouterError(f"the {fields.prompt!r} in {place} {problem}")
    try:
        plain = msgspec.to_builtins(dict(task), enc_hook=lambda value: value.tolist())
        _require_finite(plain, "")
        return msgspec.json.encode(plain)
    except (TypeError, AttributeError, ValueError) as error:
        raise RouterError(f"{place} cannot be written as JSON: {error}") from None


def _advice_for(task: Mapping[str, Any], missing: str, fields: Fields) -> str:
    for name, value in task.items():
        if isinstance(value, list) and value and value_at(value[0], missing) is not None:
            return f"the tasks seem to be the list in its {name!r}, so save just that list as the file"
    listed = f"its fields are {', '.join(map(repr, task))}"
    return f"{listed}; name one with --prompt-field" if missing == fields.prompt else listed


def _problem_with_prompt(prompt: Any) -> str | None:
    if isinstance(prompt, str):
        return None
    if isinstance(prompt, list) and prompt and all(isinstance(message, Mapping) for message in prompt):
        if all("role" in message for message in prompt):
            return None
        if all("from" in message for message in prompt):
            return "has ShareGPT's `from` and `value`: write messages with `role` and `content`, and without the answer"
    return "must be text, or a list of messages that each have a role"


def _require_finite(value: Any, path: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"its {path.lstrip('.')!r} is {value}, which JSON cannot hold: write it as text, or as null")
    if isinstance(value, dict):
        for name, inner in value.items():
            _require_finite(inner, f"{path}.{name}")
    elif isinstance(value, list | tuple):
        for inner in value:
            _require_finite(inner, path)


def _require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the name {name!r} is given {count} times")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        _require_distinct(name for name, _ in pairs)
    return fields


def _float(text: str) -> float:
    exact, value = Decimal(text), float(text)
    if (exact and not value) or len("".join(map(str, exact.as_tuple().digits)).rstrip("0")) > FLOAT_DIGITS:
        raise ValueError(f"the number {text:.40} would be rounded: write it as text")
    return value


JSON_READER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)


def _json_lines(path: Path, fields: Fields) -> Rows:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.lstrip().startswith("["):
                raise ValueError(f"line {number} begins a list, and not a task: if the file is one list, name it .json")
            try:
                if line.strip():
                    yield f"line {number}", JSON_READER.decode(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg}, at column {error.colno})") from None
            except ValueError as error:
                raise ValueError(f"in line {number}, {error}") from None


def _json(path: Path, fields: Fields) -> Rows:
    """A list, or one object after another, which is what `datasets` and pandas often write to a `.json`."""
    text, tasks = path.read_text(encoding="utf-8-sig").strip(), []
    end = 0
    while end < len(text):
        value, end = JSON_READER.raw_decode(text, end)
        tasks += value if isinstance(value, list) else [value]
        end += len(next(SPACE.finditer(text, end))[0])
    for number, task in enumerate(tasks, 1):
        yield f"task {number}", task


def _csv(path: Path, fields: Fields) -> Rows:
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8-sig", newline="") as file:
        header = file.readline()
        said = re.fullmatch(r'"?sep=(.)"?\s*', header)  # Excel's way to name the delimiter.
        header = file.readline() if said else header
        possible = "\t" if path.suffix.lower() == ".tsv" else DELIMITERS
        delimiter = said[1] if said else max(possible, key=header.count)
        # Spaces after a delimiter are part of a cell, unless the header has them too.
        rows = csv.reader(
            chain([header], file), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in header
        )
        names = [name.strip() for name in next(rows, [])]
        _require_distinct(filter(None, names))
        for number, cells in enumerate(rows, 3 if said else 2):
            if fields.prompt not in names and fields.prompt in re.split(f"[{DELIMITERS}] *", ",".join(cells)):
                raise ValueError(f"its header is in row {number}: remove the rows above that")
            if any(cells):
                yield f"row {number}", _task_in(names, cells, number, fields)


def _task_in(names: list[str], cells: list[str], number: int, fields: Fields) -> Task:
    """A column without a name, such as pandas' index, is named by its number."""
    if any(cells[len(names) :]) or len(cells) < len(names):
        raise ValueError(f"row {number} has {len(cells)} cells, and the header has {len(names)}")
    columns = enumerate(zip(names, cells, strict=False), 1)
    task: Task = {name or f"column_{column}": cell for column, (name, cell) in columns if name or cell}
    if LIKE_MESSAGES.match(task.get(fields.prompt, "")):
        try:
            task[fields.prompt] = JSON_READER.decode(task[fields.prompt])
        except ValueError:
            raise ValueError(f"the messages in row {number} are not JSON: write them with json.dumps") from None
    return task


def _parquet(path: Path, fields: Fields) -> Rows:
    require("pyarrow", "parquet", "reading Parquet")
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        _require_distinct(file.schema_arrow.names)
        batches = file.iter_batches(PARQUET_ROWS_AT_ONCE)
        for number, task in enumerate((task for batch in batches for task in batch.to_pylist()), 1):
            yield f"row {number}", task


READERS: dict[str, Callable[[Path, Fields], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
