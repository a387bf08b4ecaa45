"""An SQLite file, with errors that name it. Every call blocks, so the router makes them from a thread."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from slime_router.core.errors import RouterError

ROWS_PER_STATEMENT = 200
LOCAL_DISK = "use a folder on a local disk. For a router, give --data-dir or set XDG_STATE_HOME"
AMONG = "IN (SELECT value FROM json_each(?))"  # Its value is `listed`.


class StoreError(RouterError):
    def __init__(self, message: str) -> None:
        super().__init__(message, 507)


class DiskFull(StoreError):
    pass


class StoreBusy(StoreError):
    pass


def listed(values: Iterable[object]) -> str:
    return msgspec.json.encode(list(values)).decode()


def log_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


class SqliteFile:
    def __init__(self, path: Path | None, *, write: bool, wait: float = 30) -> None:
        """Without a `path` the file is in memory. It will `wait` so many seconds for another process's lock."""
        self.path = path
        if path and not write and not path.is_file():
            raise StoreError(f"there is no store at {path}")
        options = "mode=rwc" if write else "mode=ro"
        # SQLite would make a write-ahead log to read beside. Without one, no router has the file open.
        self.is_snapshot = path is not None and not write and not log_path(path).exists()
        if self.is_snapshot:
            options += "&immutable=1"
        with self.explaining_errors():
            self.connection = sqlite3.connect(
                f"{path.resolve().as_uri()}?{options}" if path else ":memory:",
                uri=True,
                isolation_level=None,
                check_same_thread=False,
                timeout=wait,
            )

    def close(self) -> None:
        self.connection.close()

    def damaged(self, how: object) -> StoreError:
        return StoreError(f"the store {self.path} is damaged: {how}")

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if "disk" in str(error):
                raise DiskFull(f"the store {self.path} cannot be used: {error}; is the disk full?") from None
            kind = StoreBusy if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY" else StoreError
            raise kind(f"the store {self.path} cannot be used: {error}") from None
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise self.damaged(error) from None

    def use_write_ahead_log(self) -> None:
        """Without one, every reader would stall the writer. SQLite does not fail where it can have none."""
        if self.value("PRAGMA journal_mode = WAL") != "wal" and self.path:
            raise StoreError(f"the file system of {self.path} has no shared memory for SQLite's log: {LOCAL_DISK}")

    def script(self, sql: str) -> None:
        with self.explaining_errors():
            self.connection.executescript(sql)

    def rows(self, sql: str, *values: Any) -> list[Any]:
        with self.explaining_errors():
            return self.connection.execute(sql, values).fetchall()

    def each_row(self, sql: str, *values: Any) -> Iterator[Any]:
        """Yield rows that may not fit in memory together."""
        with self.explaining_errors():
            cursor = self.connection.execute(sql, values)
            yield from iter(cursor.fetchone, None)

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        for row in self.rows(sql, *values):
            return row[0]
        return None

    def for_rows(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
        """Run a statement with many rows of values in place of its `{}`.

        `executemany` would give up the GIL for each row, and may wait milliseconds to get it back.
        """
        for first in range(0, len(rows), ROWS_PER_STATEMENT):
            some = rows[first : first + ROWS_PER_STATEMENT]
            slots = f"({','.join('?' * len(some[0]))})"
            self.rows(statement.format(",".join([slots] * len(some))), *chain.from_iterable(some))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Within another, it is just a part of that."""
        if self.connection.in_transaction:
            yield
            return
        self.rows("BEGIN")
        try:
            yield
            self.rows("COMMIT")
        finally:
            if self.connection.in_transaction:
                self.connection.rollback()
