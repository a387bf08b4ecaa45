"""Rows as Parquet. Fields without a fixed type are text: `group_id`, and as JSON the `AS_JSON` ones."""

import base64
import json
from collections.abc import Iterable, Iterator
from types import NoneType, UnionType
from typing import IO, Annotated, Any, NotRequired, Union, get_args, get_origin, is_typeddict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from radix.experts import WIRE
from slime_router.core.errors import RouterError
from slime_router.core.rows import Row
from slime_router.core.sampling import Json
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.pages.planner import BYTES_PER_TOKEN

ROW_GROUP_TOKENS = 250_000
AS_JSON = ("parts", "metadata", "sampling_params")


def _arrow_type(hint: Any) -> Any:
    origin, arguments = get_origin(hint), [one for one in get_args(hint) if one is not NoneType]
    if origin is Annotated:
        return pa.type_for_alias(arguments[1])
    if origin in (NotRequired, Union, UnionType) and len(arguments) == 1:
        return _arrow_type(arguments[0])
    if origin is list:
        return pa.list_(_arrow_type(arguments[0]))
    if is_typeddict(hint):
        return pa.struct({name: _arrow_type(field) for name, field in hint.__annotations__.items()})
    return {int: pa.int32(), float: pa.float64()}.get(hint, pa.string())


def _schema(wanted: Filter, with_advantages: bool) -> Any:
    is_there = {
        "advantage": with_advantages,
        "routed_experts": wanted.routed_experts,
        **dict.fromkeys(("top_p_token_ids", "top_p_token_offsets"), wanted.top_p),
        **dict.fromkeys(("top_ids", "top_logp"), wanted.top_logprobs),
        **dict.fromkeys(("prompt", "response", "messages", "tools", "shared", "mask_start"), False),
    }
    fields = [field for field in _arrow_type(Row) if is_there.get(field.name, True)]
    return pa.schema([*fields, ("images", pa.list_(pa.binary()))])


def write_parquet(rows: Iterable[Json], file: IO[bytes], wanted: Filter, with_advantages: bool) -> None:
    schema = _schema(wanted, with_advantages)
    with pq.ParquetWriter(file, schema) as writer:
        group = []
        size = 0
        for row in map(_for_schema, rows):
            group.append(row)
            size += len(row["tokens"]) + len(row.get("routed_experts") or "") // BYTES_PER_TOKEN
            size += sum(len(image or b"") for image in row.get("images", ())) // BYTES_PER_TOKEN
            if size >= ROW_GROUP_TOKENS:
                writer.write_table(pa.Table.from_pylist(group, schema))
                group = []
                size = 0
        if group:
            writer.write_table(pa.Table.from_pylist(group, schema))


def _for_schema(row: Json) -> Json:
    # pyarrow converts an array of another type one number at a time.
    row["tokens"], row["loss_mask"] = row["tokens"].astype(np.int32), row["loss_mask"].astype(np.int8)
    if row.get("routed_experts") is not None:
        row["routed_experts"] = base64.b64encode(row["routed_experts"].astype(WIRE).data).decode()
    if row["group_id"] is not None:
        row["group_id"] = str(row["group_id"])
    for fields in (row, *row["turns"]):
        fields |= {name: json.dumps(fields[name]) for name in AS_JSON if fields.get(name) is not None}
    return row


def read_parquet(file: IO[bytes]) -> Iterator[Json]:
    try:
        for batch in pq.ParquetFile(file).iter_batches(16):
            for row in batch.to_pylist():
                for turn in row["turns"]:
                    turn["sampling_params"] = msgspec.json.decode(turn["sampling_params"])
                yield row
    except (pa.ArrowInvalid, KeyError) as error:
        raise RouterError(f"{file.name} is not a Parquet export: {error}") from None
