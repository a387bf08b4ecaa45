"""Receipts: the rollouts that were on a page, kept until its reader sends the page's `next_cursor` back."""

import msgspec
from msgspec import Struct

from slime_router.rollouts.store.sqlite import SqliteFile

# The oldest receipts go first. One takes a few KB at most, so they stay within a twentieth of the store.
ROOM_PER_RECEIPT = 50_000
LEAST_KEPT = 1000


class Receipt(Struct):
    reader: bytes  # Two readers can stand at one cursor with different rollouts behind them.
    cursor: str  # The page's `next_cursor`.
    previous: str  # The cursor that asked for the page.
    rollouts: list[int]


class Receipts:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    def add(self, receipt: Receipt, room: float) -> None:
        sql = "REPLACE INTO receipts (reader, cursor, previous, rollouts) VALUES (?, ?, ?, ?) RETURNING id"
        rollouts = msgspec.msgpack.encode(receipt.rollouts)
        latest = self._file.value(sql, receipt.reader, receipt.cursor, receipt.previous, rollouts)
        self._file.rows("DELETE FROM receipts WHERE id < ?", latest - max(room / ROOM_PER_RECEIPT, LEAST_KEPT))

    def has(self, reader: bytes, cursor: str) -> bool:
        return bool(self._file.value("SELECT 1 FROM receipts WHERE reader = ? AND cursor = ?", reader, cursor))

    def redeem(self, reader: bytes, cursor: str) -> list[int]:
        """The rollouts of the page that ended at this cursor, and of all the pages that led to it."""
        sql = "DELETE FROM receipts WHERE reader = ? AND cursor = ? RETURNING previous, rollouts"
        rollouts: list[int] = []
        cursors = [cursor]
        while cursors:
            for previous, listed in self._file.rows(sql, reader, cursors.pop()):
                rollouts += msgspec.msgpack.decode(listed)
                cursors.append(previous)
        return rollouts

    def copy_from(self, source: "Receipts") -> None:
        rows = source._file.rows("SELECT reader, cursor, previous, rollouts FROM receipts ORDER BY id")
        self._file.for_rows("INSERT OR IGNORE INTO receipts (reader, cursor, previous, rollouts) VALUES {}", rows)
