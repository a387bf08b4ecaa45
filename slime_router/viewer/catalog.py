"""One shard's summaries, in SQLite, to be sorted, filtered and added up. It is only a cache, and every call blocks."""

import logging
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from slime_router.generation import Json
from slime_router.rollouts.filters import Filter, metadata_has
from slime_router.rollouts.store.sqlite import SqliteFile, StoreError
from slime_router.viewer.summary import SEPARATOR, UNTRAINED, Summary

logger = logging.getLogger(__name__)

LAYOUT = 2  # A catalog with another is made anew.
Sort = Literal["time", "reward", "length", "sampled", "turns", "version"]
SORT_KEYS = {"reward": "reward", "version": "epoch * 1e9 + version_order"}
LAST = -1e300  # Where those without a reward sort, in either direction.
MAX_VERSIONS = 500
Position = tuple[float, int]  # In a list: its sort key, and its id. Lists go from high to low.


class Order(Struct):
    sort: Sort = "time"
    ascending: bool = False

    @property
    def key(self) -> str:
        sign = "-" if self.ascending else ""
        return f"coalesce({sign}({SORT_KEYS.get(self.sort, self.sort)}) * 1.0, {LAST})"


def _conditions(wanted: Filter) -> tuple[str, list[Any]]:
    """Those of a filter that the viewer's search form has."""
    pairs: list[tuple[str, Any]] = [
        ("group_id = ?", wanted.group_id),
        ("most_reward >= ?", wanted.min_reward),
        ("least_reward <= ?", wanted.max_reward),
        ("length >= ?", wanted.min_length),
        ("length <= ?", wanted.max_length),
        ("time >= ?", wanted.since),
        ("time <= ?", wanted.until),
        ("(reward IS NOT NULL) = ?", wanted.rewarded or None),
        *(("metadata_has(metadata, ?)", f"{key}={value}") for key, value in wanted.metadata.items()),
    ]
    sets = {"statuses": wanted.status, "flags": wanted.flag, "versions": [wanted.version], "models": [wanted.model]}
    for column, names in sets.items():
        pairs += [(f"instr({column}, ?)", SEPARATOR + name + SEPARATOR) for name in names if name]
    given = [(condition, value) for condition, value in pairs if value is not None]
    return " AND ".join(condition for condition, _ in given) or "1", [value for _, value in given]


def _has(metadata: str, pair: str) -> bool:
    key, _, value = pair.partition("=")
    return metadata_has(msgspec.json.decode(metadata), key.strip(), value.strip())


class Catalog:
    def __init__(self, path: Path | None, *, write: bool) -> None:
        """Unless it may `write` there, it works on a copy in memory."""
        try:
            self._open(path if write else None, None if write else path)
        except StoreError as error:
            logger.warning("the viewer's catalog is kept in memory: %s", error)
            if path and write:
                path.unlink(missing_ok=True)
            self._open(None, None)

    def _open(self, path: Path | None, original: Path | None) -> None:
        file = self._file = SqliteFile(path, write=True)
        if original:
            with suppress(StoreError), closing(SqliteFile(original, write=False)) as source, source.explaining_errors():
                source.connection.backup(file.connection)
        if file.value("PRAGMA user_version") != LAYOUT:
            columns = ", ".join(Summary._fields[1:])
            file.script(
                f"DROP TABLE IF EXISTS summaries; CREATE TABLE summaries (id INTEGER PRIMARY KEY, {columns}, changed);"
                f"PRAGMA user_version = {LAYOUT}"
            )
        file.connection.create_function("metadata_has", 2, _has, deterministic=True)
        self._changed: dict[int, int] = dict(file.rows("SELECT id, changed FROM summaries"))

    def close(self) -> None:
        self._file.close()

    def outdated(self, changes: dict[int, int]) -> list[int]:
        """Given every rollout there is: forget those that are gone, and say which need a summary, the newest last."""
        gone = [(rollout,) for rollout in self._changed.keys() - changes.keys()]
        with self._file.transaction():
            self._file.for_rows("DELETE FROM summaries WHERE id IN (VALUES {})", gone)
        for (rollout,) in gone:
            del self._changed[rollout]
        return sorted(rollout for rollout, changed in changes.items() if self._changed.get(rollout) != changed)

    def add(self, summaries: Iterable[Summary], changes: dict[int, int]) -> None:
        rows = [(*summary, changes[summary.id]) for summary in summaries]
        with self._file.transaction():
            self._file.for_rows("REPLACE INTO summaries VALUES {}", rows)
        self._changed.update((row[0], row[-1]) for row in rows)

    def listed(
        self, wanted: Filter, order: Order, after: Position | None, limit: int, name: str = ""
    ) -> list[tuple[Position, Json]]:
        """With `name`, only those whose session, group or id is just that."""
        conditions, values = _conditions(wanted)
        if after:
            conditions, values = f"{conditions} AND ({order.key}, id) < (?, ?)", [*values, *after]
        if name:
            conditions, values = f"{conditions} AND ? IN (session, group_id, printf('%x', id))", [*values, name]
        best = f"SELECT id, {order.key} AS key FROM summaries WHERE {conditions} ORDER BY key DESC, id DESC LIMIT ?"
        sql = f"SELECT key, summaries.* FROM ({best}) JOIN summaries USING (id) ORDER BY key DESC, id DESC"
        rows = self._file.rows(sql, *values, limit)
        return [((key, row[0]), _described(Summary._make(row[:-1]))) for key, *row in rows]

    def count(self, wanted: Filter) -> int:
        conditions, values = _conditions(wanted)
        return int(self._file.value(f"SELECT count(*) FROM summaries WHERE {conditions}", *values))

    def totals(self) -> Json:
        [sums] = self._file.rows("SELECT count(*), count(reward), total(turns), total(sampled) FROM summaries")
        return dict(zip(("rollouts", "rewarded", "turns", "sampled"), sums, strict=True))

    def by_version(self) -> list[Json]:
        """Sums, so that shards can be added. Evaluation is in none but its own cause and reward."""
        sums = {name: f"total({name} * train)" for name in ("length", "truncated", "staleness")}
        sums |= {name: f"total({name})" for name in ("sampled", *UNTRAINED)}
        sums |= {
            "rollouts": "total(train)",
            "rewarded": "count(nullif(train, 0) * reward)",
            "reward": "total(reward * train)",
        }
        sums |= {"evaluated": "count(nullif(NOT train, 0) * reward)", "evaluation_reward": "total(reward * NOT train)"}
        order = "epoch, version_order, min(time)"
        sql = f"SELECT version, {order}, {', '.join(sums.values())} FROM summaries WHERE turns GROUP BY version"
        rows = self._file.rows(f"{sql} ORDER BY epoch DESC, version_order DESC, min(time) DESC LIMIT {MAX_VERSIONS}")
        return [{"version": row[0], "order": row[1:4], "sums": dict(zip(sums, row[4:], strict=True))} for row in rows]

    def groups(self) -> list[tuple[str, int, float, float, float, str]]:
        """Each with its rewarded rollouts, their least and most reward, and the time and version of the latest."""
        return self._file.rows(
            "SELECT group_id, count(*), min(reward), max(reward), max(time),"
            " substr(max(printf('%020.6f', time) || version), 21) FROM summaries"
            " WHERE group_id IS NOT NULL AND train AND reward IS NOT NULL GROUP BY group_id"
        )


def _described(summary: Summary) -> Json:
    names = {
        name: getattr(summary, name).split(SEPARATOR)[1:-1] for name in ("statuses", "flags", "models", "versions")
    }
    return summary._asdict() | names | {"id": f"{summary.id:x}", "metadata": None}
