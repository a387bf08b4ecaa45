"""Writing rows to a file, one at a time, and reading them back."""

import codecs
import json
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, Literal

import msgspec
import numpy as np

from slime_router.errors import RouterError
from slime_router.export.pages import BYTES_PER_TOKEN
from slime_router.export.rows import Row
from slime_router.export.trees import whole_rows
from slime_router.extras import require
from slime_router.rollouts.filters import Filter

Format = Literal["jsonl", "parquet", "slime", "verl", "trl", "tinker"]

IF_ANY_ROW_HAS = (
    "top_p_token_ids",
    "top_p_token_offsets",
    "images",
    "teacher_logprobs",
    "teacher_topk_ids",
    "teacher_topk_logprobs",
)
ROW_GROUP_TOKENS = 250_000


def write_lines(rows: Iterable[Any], file: IO[bytes]) -> None:
    for row in rows:
        file.write(msgspec.json.encode(row) + b"\n")


def write_trl(rows: Iterable[Row], file: IO[bytes], scratch: Path, names: Iterable[str]) -> None:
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


def write_torch(samples: Iterable[Row], file: IO[bytes], step: int) -> None:
    """What `torch.save({"rollout_id": step, "samples": [...]})` writes: a zip around a pickle.

    `torch.save` would need every sample in memory, so the pickle is put together here, a sample at a time.
    """

    def opcodes(value: Any) -> bytes:
        return pickle.dumps(value, protocol=2)[2:-1]  # Without its header and its STOP.

    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("rollout/data.pkl", "w", force_zip64=True) as data:
            data.write(pickle.PROTO + b"\x02" + opcodes({"rollout_id": step}) + opcodes("samples") + pickle.EMPTY_LIST)
            for sample in samples:
                data.write(opcodes(sample) + pickle.APPEND)
            data.write(pickle.SETITEM + pickle.STOP)
        archive.writestr("rollout/byteorder", "little")
        archive.writestr("rollout/version", "3\n")


def write_parquet(rows: Iterable[Row], file: IO[bytes], wanted: Filter, with_advantages: bool) -> None:
    require("pyarrow", "parquet", "Parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = _parquet_schema(wanted)
    if with_advantages:
        schema = schema.append(pa.field("advantage", pa.float64()))
    with pq.ParquetWriter(file, schema) as writer:
        group = []
        size = 0
        for row in rows:
            group.append(_for_parquet(row))
            size += len(row["tokens"]) + len(row.get("routed_experts") or "") // BYTES_PER_TOKEN
            size += sum(len(image or b"") for image in row["images"] or ()) // BYTES_PER_TOKEN
            if size >= ROW_GROUP_TOKENS:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group = []
                size = 0
        if group:
            writer.write_table(pa.Table.from_pylist(group, schema))


def _parquet_schema(wanted: Filter) -> Any:
    import pyarrow as pa

    text, extent = pa.string(), [("start", pa.int32()), ("end", pa.int32())]
    span = [("version", text), *extent, ("through", text), ("kv_version", text), ("epoch", pa.int32())]
    turn = [*extent, ("finish_reason", text), ("sampling_params", text), ("adapter", text), ("images", pa.list_(text))]
    turn += [
        ("adapter_load", pa.int32()),
        ("logprobs_mode", text),
        ("model", text),
        ("agent", text),
        ("time", pa.float64()),
        ("flags", pa.list_(text)),
    ]
    columns = [
        *((name, text) for name in ("id", "rollout_id", "session_id", "group_id")),
        ("tokens", pa.list_(pa.int32())),
        ("loss_mask", pa.list_(pa.int8())),
        ("rollout_logp", pa.list_(pa.float64())),
        ("weight_versions", pa.list_(pa.struct(span))),
        ("turns", pa.list_(pa.struct(turn))),
        ("status", text),
        ("outcome", text),
        ("reward", pa.float64()),
        ("parts", text),
        ("metadata", text),
        ("images", pa.list_(pa.binary())),
        ("teacher_logp", pa.list_(pa.float32())),
        ("teacher_top_ids", pa.list_(pa.list_(pa.int32()))),
        ("teacher_top_logp", pa.list_(pa.list_(pa.float32()))),
        ("model_layers", pa.struct([("types", pa.list_(text)), ("window", pa.int64())])),
    ]
    if wanted.top_p:
        columns += [("top_p_token_ids", pa.list_(pa.int32())), ("top_p_token_offsets", pa.list_(pa.int64()))]
    if wanted.top_logprobs:
        columns += [("top_ids", pa.list_(pa.list_(pa.int32()))), ("top_logp", pa.list_(pa.list_(pa.float32())))]
    if wanted.routed_experts:
        columns.append(("routed_experts", text))
    return pa.schema(columns)


def _for_parquet(row: Row) -> Row:
    """Fields without a fixed type become text: `group_id`, and as JSON `parts`, `metadata` and `sampling_params`."""
    if row["group_id"] is not None:
        row["group_id"] = str(row["group_id"])
    if row.get("parts") is not None:
        row["parts"] = json.dumps(row["parts"])
    if row["metadata"] is not None:
        row["metadata"] = json.dumps(row["metadata"])
    for turn in row["turns"]:
        turn["sampling_params"] = json.dumps(turn["sampling_params"])
    return row


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a JSONL or Parquet export, flat whatever its layout."""
    for row in whole_rows(_read_rows(path)):
        yield {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in row.items()}


def _read_rows(path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            if file.peek(4).startswith(b"PAR1"):
                yield from _read_parquet(file)
                return
            for number, line in enumerate(file, 1):
                line = line.removeprefix(codecs.BOM_UTF8).strip()
                if not line:
                    continue
                try:
                    yield msgspec.json.decode(line, type=Row)
                except ValueError as error:
                    raise RouterError(f"{path}, line {number}, is not a row of a JSONL export: {error}") from None
    except OSError as error:
        raise RouterError(f"cannot read {path}: {error.strerror or error}") from None


def _read_parquet(file: IO[bytes]) -> Iterator[Row]:
    require("pyarrow", "parquet", "Parquet")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        for batch in pq.ParquetFile(file).iter_batches(16):
            for row in batch.to_pylist():
                yield row | {
                    "turns": [turn | {"sampling_params": json.loads(turn["sampling_params"])} for turn in row["turns"]]
                }
    except (pa.ArrowInvalid, KeyError) as error:
        raise RouterError(f"{file.name} is not a Parquet export: {error}") from None
