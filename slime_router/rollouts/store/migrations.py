"""Bringing the tables of formats 1, 2 and 3 to today's. Their records stay as they are, and are changed when read.

A reader gets temporary tables that hide the file's own, so that it sees today's format and changes nothing.
Format 3's groups are left as `groups_3` and `groupings`, for `groups.upgrade`, which needs every shard's file.
"""

from collections.abc import Iterator

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from radix.columns import pack_column
from radix.turn import PackedColumn, Turn
from slime_router.core.sqlite import SqliteFile
from slime_router.rollouts.store.schema import STATEMENTS, TABLES

LAST_RECORD = "(SELECT coalesce(max(id), 0) FROM main.records WHERE rollout = old.id)"
IS_EVALUATION = "NOT (SELECT train FROM log WHERE rollout = old.id ORDER BY stamp DESC LIMIT 1)"
# For each format, the values of today's columns of `rollouts`, beside `id`, `session` and `finished`.
ROLLOUT_COLUMNS = {
    # Format 1 called a rollout delivered once anyone had listed it, which does not count.
    1: {"changed": LAST_RECORD, "replaced": "0", "stage": "iif(finished IS NULL, 'open', 'unread')"},
    2: {
        **{name: name for name in ("changed", "replaced", "findable")},
        "stage": f"""CASE WHEN finished IS NULL THEN 'open' WHEN delivered THEN 'delivered'
            WHEN {IS_EVALUATION} THEN 'evaluation' ELSE 'unread' END""",
    },
    3: {
        **{name: name for name in ("changed", "replaced", "findable", "opened", "group_id", "deadline", "suspended")},
        "teacher": "iif(state IN ('open', 'awaiting_teacher'), teacher, NULL)",
        "stage": f"""CASE WHEN state NOT LIKE 'awaiting%' THEN state
            WHEN {IS_EVALUATION} THEN 'evaluation' ELSE 'unread' END""",
    },
}
LOG_OF_FORMAT_2 = "INSERT INTO log SELECT stamp, rollout, 'changed', group_name, train, NULL FROM finishes"


def upgrade(file: SqliteFile, version: int, *, write: bool) -> None:
    """The steps that need no record to be read. Run it within one transaction."""
    for statement in _changing(file, version) if write else _reading(version):
        file.rows(statement)


def drop_old_groups(file: SqliteFile) -> None:
    for table in ("groups_3", "groupings"):
        file.rows(f"DROP TABLE IF EXISTS {table}")


def _columns(version: int) -> dict[str, str]:
    return {name: name for name in ("id", "session", "finished")} | ROLLOUT_COLUMNS[version]


def _changing(file: SqliteFile, version: int) -> Iterator[str]:
    old_parts = "SELECT type, name FROM sqlite_master WHERE type IN ('index', 'trigger') AND sql IS NOT NULL"
    for kind, name in file.rows(f"{old_parts} AND tbl_name IN ('rollouts', 'groups', 'members', 'log')"):
        yield f"DROP {kind} {name}"
    yield "ALTER TABLE rollouts RENAME TO old"
    if version == 1:
        yield "ALTER TABLE records ADD COLUMN prompt BLOB"
    if version == 3:
        yield "ALTER TABLE log DROP COLUMN gone"
        yield "ALTER TABLE groups RENAME TO groups_3"
        yield "DROP TABLE members"
        yield "DROP TABLE receipts"
    yield from STATEMENTS
    if version == 2:
        yield LOG_OF_FORMAT_2
        yield "DROP TABLE finishes"
    columns = _columns(version)
    yield "CREATE INDEX log_by_rollout ON log (rollout)"
    yield f"INSERT INTO rollouts ({', '.join(columns)}) SELECT {', '.join(columns.values())} FROM old"
    yield "DROP INDEX log_by_rollout"
    yield "DROP TABLE old"


def _reading(version: int) -> Iterator[str]:
    for name in {1: ("log", "images", "prompts"), 2: ("log", "images"), 3: ()}[version]:
        yield f"CREATE TEMP TABLE {name} {TABLES[name]}"
    if version == 1:
        yield "CREATE TEMP VIEW records AS SELECT *, NULL AS prompt FROM main.records"
    if version == 2:
        yield LOG_OF_FORMAT_2
        yield "CREATE INDEX temp.log_by_rollout ON log (rollout)"
    if version == 3:
        yield "CREATE TEMP VIEW groups_3 AS SELECT * FROM main.groups"
    columns = ", ".join(f"{value} AS {name}" for name, value in _columns(version).items())
    yield f"CREATE TEMP VIEW rollouts AS SELECT {columns} FROM main.rollouts AS old"


class _EarlierColumns(Struct):
    """Up to format 3 these were fields of a turn."""

    top_p_ids: bytes = b""
    top_p_offsets: bytes = b""
    top_ids: bytes = b""  # Equally many for each token,
    top_logprobs: bytes = b""  # with NaN in the places that are empty.


class _EarlierRecord(Struct):
    turn: _EarlierColumns


_decode_earlier = msgspec.msgpack.Decoder(_EarlierRecord).decode


def with_earlier_columns(turn: Turn, record: bytes) -> Turn:
    earlier, columns = _decode_earlier(record).turn, {}
    if earlier.top_p_offsets:
        columns["top_p_token_ids"] = PackedColumn("<u4", earlier.top_p_ids, earlier.top_p_offsets)
    if earlier.top_ids:
        logprobs = np.frombuffer(earlier.top_logprobs, "<f4").reshape(turn.length, -1)
        ids, known = np.frombuffer(earlier.top_ids, "<u4").reshape(turn.length, -1), ~np.isnan(logprobs)
        for name, table in (("top_ids", ids), ("top_logp", logprobs)):
            lists = [row[wanted].tolist() for row, wanted in zip(table, known, strict=True)]
            columns[name] = pack_column(lists, table.dtype.str)
    return replace(turn, columns=columns) if columns else turn
