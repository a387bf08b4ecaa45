"""One set's tasks and progress, in SQLite. Every call blocks, and is one transaction.

A group is written down before it is opened, and a result before it is sent. So after a kill, the router has nothing
that the journal does not know of.
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from slime_router.core.advantages import are_all_equal
from slime_router.core.demand import MAX_FATES
from slime_router.core.errors import RouterError
from slime_router.core.sqlite import AMONG, SqliteFile, StoreBusy, listed
from slime_router.runner.choosing import TaskHistory
from slime_router.runner.episode import Result
from slime_router.runner.tasks import Task

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 4
PASSED_OVER_AT_ONCE = 1000
SCHEMA = """
CREATE TABLE IF NOT EXISTS run (data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS tasks (number INTEGER PRIMARY KEY, task BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS histories (task INTEGER PRIMARY KEY, history BLOB NOT NULL);
-- `state` is open, done, skipped, failed, `again` if it failed in an earlier start, or `undone` by a rollback.
-- A skipped one has the `reward` and `tokens` of its task's last group.
CREATE TABLE IF NOT EXISTS groups (
    id INTEGER PRIMARY KEY, pass INTEGER NOT NULL, task INTEGER NOT NULL, state TEXT NOT NULL, opening BLOB,
    rewards BLOB, reward REAL, tokens REAL, informative INTEGER, failed INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX IF NOT EXISTS unfinished ON groups (state, id);
CREATE TABLE IF NOT EXISTS results (group_id INTEGER, session TEXT, result BLOB, PRIMARY KEY (group_id, session));
"""
# Format 4 adds the weights' lineage that a group is known to count in, its last reward's stamp, and its versions.
LINEAGES = """
ALTER TABLE groups ADD COLUMN lineage TEXT;
ALTER TABLE groups ADD COLUMN finished INTEGER;
ALTER TABLE groups ADD COLUMN versions BLOB;
"""


class SavedRun(Struct):
    name: str
    tasks: int
    digest: str  # Of the tasks.
    weights: str = ""  # Those that an evaluation is of.
    store: str = ""  # Where the router keeps it.
    is_complete: bool = False
    owner_key: str = field(default_factory=secrets.token_urlsafe)  # No agent gets it, so none can reward itself.
    scripts: dict[str, str] | None = None  # As `Roles.digests` gave them.
    seed: int | None = None  # That shuffles its tasks.


class Opening(Struct):
    store: str
    sessions: list[str]
    lineage: str | None = None


class GroupToPlay(NamedTuple):
    """A group to play. Its `id` is its place in the run: all tasks of one pass, and then the next pass."""

    id: int
    pass_number: int
    task_number: int
    task: Task
    opening: Opening | None  # From before the run was stopped, like the results.
    results: dict[str, Result]


class Journal:
    def __init__(self, path: Path) -> None:
        file = self._file = SqliteFile(path, write=True, wait=0)
        self.rows = file.each_row
        try:
            file.script("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL")
            if file.value("PRAGMA user_version") > FORMAT:
                raise RouterError(f"{path} was written by a later slime-router")
            file.script(f"PRAGMA synchronous = NORMAL; {SCHEMA}")
            if not file.value("SELECT 1 FROM pragma_table_info('groups') WHERE name = 'lineage'"):
                file.script(f"BEGIN; {LINEAGES} PRAGMA user_version = {FORMAT}; COMMIT")
        except RouterError as error:
            file.close()
            if isinstance(error, StoreBusy):
                raise RouterError(f"this run is going on in another process, which has {path}") from None
            raise RouterError(f"cannot keep the run's progress: {error}") from None

    def close(self) -> None:
        self._file.close()

    def run(self) -> SavedRun | None:
        data = self._file.value("SELECT data FROM run")
        return msgspec.json.decode(data, type=SavedRun) if data else None

    def save(self, run: SavedRun) -> None:
        self._file.rows("REPLACE INTO run (rowid, data) VALUES (1, ?)", msgspec.json.encode(run))

    def load(self, tasks: Iterable[bytes]) -> SavedRun:
        """The run so far if it has these very tasks, and else a new one. If reading them raises, nothing changes."""
        digest, earlier = hashlib.sha256(), self.run()

        def noted() -> Iterator[tuple[int, bytes]]:
            for number, task in enumerate(tasks):
                digest.update(task)
                yield number, task

        with self._file.transaction(), self._file.explaining_errors():
            self._file.rows("DELETE FROM tasks")
            count = self._file.connection.executemany("INSERT INTO tasks VALUES (?, ?)", noted()).rowcount
            if count < 1:
                raise RouterError("there are no tasks")
            if earlier is None:
                return self.begin_anew(SavedRun("", count, digest.hexdigest()))
            if earlier.digest == digest.hexdigest():
                return earlier
            logger.warning("the tasks have changed, so the run begins again from the first")
            return self.begin_anew(replace(earlier, tasks=count, digest=digest.hexdigest()))

    def begin_anew(self, earlier: SavedRun) -> SavedRun:
        run = SavedRun(secrets.token_hex(4), earlier.tasks, earlier.digest, owner_key=earlier.owner_key)
        with self._file.transaction():
            for table in ("histories", "groups", "results"):
                self._file.rows(f"DELETE FROM {table}")
            self.save(run)
        return run

    def take_up(self, run: SavedRun) -> None:
        """At each start. A grader may have been mended since, so groups with nothing but failures are played again."""
        with self._file.transaction():
            self._file.rows("UPDATE groups SET state = 'again' WHERE state = 'failed'")
            for (group,) in self._file.rows("SELECT id FROM groups WHERE state = 'open'"):
                results = self._planned(group).results.values()
                if results and all(result.failure for result in results):
                    self._file.rows("UPDATE groups SET state = 'again', opening = NULL WHERE id = ?", group)
            self.save(run)

    def position(self) -> int:
        """The `id` of the first group that has not been chosen or skipped."""
        return int(self._file.value("SELECT coalesce(max(id) + 1, 0) FROM groups"))

    def in_state(self, state: str) -> list[int]:
        return [group for (group,) in self._file.rows("SELECT id FROM groups WHERE state = ? ORDER BY id", state)]

    def reopen(self, group: int) -> GroupToPlay:
        self._file.rows("UPDATE groups SET state = 'open' WHERE id = ?", group)
        return self._planned(group)

    def choose(self, run: SavedRun, end: int, favours_informative: bool) -> GroupToPlay | None:
        """The next group before `end`. None if there is none for now.

        To favour informative tasks, a task's last group must have ended before the next pass decides on it.
        """
        with self._file.transaction():
            for group in range(self.position(), end)[:PASSED_OVER_AT_ONCE]:
                pass_number, place = divmod(group, run.tasks)
                task = place if run.seed is None else int(_shuffled(run.tasks, run.seed, pass_number)[place])
                history = self._history(task) if favours_informative else TaskHistory()
                is_open = "SELECT 1 FROM groups WHERE state = 'open' AND task = ?"
                if favours_informative and self._file.value(is_open, task):
                    return None
                state = "skipped" if history.rests_in(pass_number) else "open"
                values = group, pass_number, task, state, history.reward, history.tokens
                self._file.rows(
                    "INSERT INTO groups (id, pass, task, state, reward, tokens) VALUES (?, ?, ?, ?, ?, ?)", *values
                )
                if state == "open":
                    return self._planned(group)
        return None

    def _history(self, task: int) -> TaskHistory:
        data = self._file.value("SELECT history FROM histories WHERE task = ?", task)
        return msgspec.json.decode(data, type=TaskHistory) if data else TaskHistory()

    def _planned(self, group: int) -> GroupToPlay:
        sql = "SELECT pass, number, tasks.task, opening FROM groups JOIN tasks ON number = groups.task WHERE id = ?"
        [(pass_number, number, task, opening)] = self.rows(sql, group)
        results = self.rows("SELECT session, result FROM results WHERE group_id = ?", group)
        return GroupToPlay(
            group,
            pass_number,
            number,
            msgspec.json.decode(task),
            msgspec.json.decode(opening, type=Opening) if opening else None,
            {session: msgspec.json.decode(result, type=Result) for session, result in results},
        )

    def note_opening(self, group: int, opening: Opening) -> None:
        with self._file.transaction():
            self._file.rows("DELETE FROM results WHERE group_id = ?", group)
            self._file.rows("UPDATE groups SET opening = ? WHERE id = ?", msgspec.json.encode(opening), group)

    def note_results(self, group: int, results: dict[str, Result]) -> None:
        rows = [(group, session, msgspec.json.encode(result)) for session, result in results.items()]
        with self._file.transaction():
            self._file.for_rows("REPLACE INTO results VALUES {}", rows)

    def before_rollback(self, lineage: str, after: int) -> list[tuple[int, int, int, int]]:
        """Some groups that were played under another lineage: the id, pass, task and stamp of each."""
        sql = "SELECT id, pass, task, finished FROM groups WHERE state = 'done' AND id > ? AND lineage != ? ORDER BY id"
        return self._file.rows(f"{sql} LIMIT {MAX_FATES}", after, lineage)

    def note_fates(self, lineage: str, kept: list[int], lost: list[int]) -> None:
        with self._file.transaction():
            self._file.rows(f"UPDATE groups SET lineage = ? WHERE id {AMONG}", lineage, listed(kept))
            self._file.rows(f"UPDATE groups SET state = 'undone', informative = NULL WHERE id {AMONG}", listed(lost))

    def finish(self, planned: GroupToPlay, results: list[Result], lineage: str | None, stamp: int) -> None:
        rewards = [result.grade.reward for result in results if result.grade]
        with self._file.transaction():
            self._file.rows("DELETE FROM results WHERE group_id = ?", planned.id)
            state, failed = "done" if rewards else "failed", len(results) - len(rewards)
            self._file.rows(
                "UPDATE groups SET state = ?, failed = ?, opening = NULL WHERE id = ?", state, failed, planned.id
            )
            if not rewards:
                return
            reward, tokens = fmean(rewards), fmean(result.tokens for result in results if result.grade)
            is_informative = not are_all_equal(rewards)
            versions = msgspec.json.encode([result.versions for result in results if result.grade])
            columns = "rewards, reward, tokens, informative, versions, lineage, finished"
            values = msgspec.json.encode(rewards), reward, tokens, is_informative, versions, lineage, stamp
            self._file.rows(f"UPDATE groups SET ({columns}) = (?, ?, ?, ?, ?, ?, ?) WHERE id = ?", *values, planned.id)
            if len(rewards) > 1:
                history = self._history(planned.task_number).after(planned.pass_number, is_informative, reward, tokens)
                self._file.rows(
                    "REPLACE INTO histories VALUES (?, ?)", planned.task_number, msgspec.json.encode(history)
                )


@lru_cache(maxsize=64)
def _shuffled(count: int, seed: int, pass_number: int) -> Any:
    """numpy keeps this generator's numbers the same in every release, so a run can go on after an upgrade."""
    return np.random.RandomState([seed % 2**32, pass_number]).permutation(count)


class JournalThread:
    """Runs a journal's calls one at a time, off the event loop."""

    def __init__(self, path: Path) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._opened = self._thread.submit(Journal, path)

    async def __call__(self, work: Callable[[Journal], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(lambda: work(self._opened.result())))

    async def close(self) -> None:
        with suppress(RouterError):  # It was never opened, and the first call has said why.
            await self(Journal.close)
        self._thread.shutdown(wait=False)
