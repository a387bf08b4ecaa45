"""Writing rows to a file, one at a time, and reading them back."""

import codecs
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Literal

import msgspec

from slime_router.core.errors import RouterError
from slime_router.core.extras import require
from slime_router.core.sampling import Json
from slime_router.rollouts.pages.row_json import row_json
from slime_router.training.whole_rows import whole_rows, with_lists

Format = Literal["jsonl", "parquet", "slime", "verl", "trl", "tinker", "messages"]

IF_ANY_ROW_HAS = (
    "top_p_token_ids",
    "top_p_token_offsets",
    "images",
    "teacher_logprobs",
    "teacher_topk_ids",
    "teacher_topk_logprobs",
)


def write_lines(rows: Iterable[Json], file: IO[bytes]) -> None:
    for row in rows:
        file.writelines(row_json(row))
        file.write(b"\n")


def write_trl(rows: Iterable[Json], file: IO[bytes], scratch: Path, names: Iterable[str]) -> None:
    """One JSON object of lists. Each is gathered in a file of its own."""
    with ExitStack() as stack:
        columns = {name: stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for name in names}
        unused = set(IF_ANY_ROW_HAS)
        for index, row in enumerate(rows):
            unused -= row.keys()
            for name, column in columns.items():
                column.write(b"," * bool(index) + msgspec.json.encode(row.get(name)))
        columns = {name: column for name, column in columns.items() if name not in unused}
        for index, (name, column) in enumerate(columns.items()):
            file.write(b'%b"%b":[' % (b"," if index else b"{", name.encode()))
            column.seek(0)
            shutil.copyfileobj(column, file)
            file.write(b"]")
        file.write(b"}\n")


def write_torch(samples: Iterable[Json], file: IO[bytes], step: int) -> None:
    """What `torch.save({"rollout_id": step, "samples": [...]})` writes: a zip around a pickle.

    `torch.save` would need every sample in memory, so the pickle is put together here, a sample at a time.
    """

    def opcodes(value: Any) -> bytes:
        return pickle.dumps(value, protocol=3)[2:-1]  # Without its header and its STOP. Later protocols have frames.

    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("rollout/data.pkl", "w", force_zip64=True) as data:
            data.write(pickle.PROTO + b"\x02" + opcodes({"rollout_id": step}) + opcodes("samples") + pickle.EMPTY_LIST)
            for sample in samples:
                data.write(opcodes(sample) + pickle.APPEND)
            data.write(pickle.SETITEM + pickle.STOP)
        archive.writestr("rollout/byteorder", "little")
        archive.writestr("rollout/version", "3\n")


def read_rows(path: Path) -> Iterator[Json]:
    """The rows of a JSONL or Parquet export, flat whatever its layout."""
    return map(with_lists, whole_rows(_read_rows(path)))


def _read_rows(path: Path) -> Iterator[Json]:
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith(b"PAR1"):
                require("pyarrow", "parquet", "Parquet")
                from slime_router.training.parquet import read_parquet

                yield from read_parquet(file)
                return
            for number, line in enumerate(file, 1):
                line = line.removeprefix(codecs.BOM_UTF8).strip()
                if not line:
                    continue
                try:
                    yield msgspec.json.decode(line, type=Json)
                except ValueError as error:
                    raise RouterError(f"{path}, line {number}, is not a row of a JSONL export: {error}") from None
    except OSError as error:
        raise RouterError(f"cannot read {path}: {error.strerror or error}") from None
