"""The data folder of a router that was not given one. The same command always gets the same one. Every call blocks."""

import hashlib
import itertools
import logging
import shutil
import socket
import sqlite3
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from radix.clock import Clock
from slime_router.core.config import Config, state_folder
from slime_router.core.sqlite import StoreError
from slime_router.rollouts.groups.grouper import LEAST_GONE, forget_gone
from slime_router.rollouts.groups.readers import passed_by_all, stored_readers
from slime_router.rollouts.groups.table import FeedTables
from slime_router.rollouts.groups.upgrade import take_in_logs
from slime_router.rollouts.store.database import Database, shard_in, store_path
from slime_router.rollouts.store.encoding import RetentionClass
from slime_router.rollouts.store.folder import MARKER, FolderInUse, is_marked, lock, writing
from slime_router.rollouts.store.log import Entry

logger = logging.getLogger(__name__)

# For this long after its router has stopped, a folder is kept for its open rollouts.
KEPT_SECONDS = 24 * 3600
DROPPED_AT_ONCE = 1000


def choose(config: Config, *, has_port: bool) -> Path:
    """Only one router at a time `has_port`. Any other takes the first of its command's folders that is free."""
    command = socket.gethostname(), config.host, config.port, config.hf_checkpoint, sorted(config.worker_urls)
    name = f"{config.port}-{hashlib.sha256(repr(command).encode()).hexdigest()[:12]}"
    parent = state_folder()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = parent / (name if number == 1 else f"{name}-{number}")
            if store_path(folder, 0).exists() and not is_marked(folder):  # Someone has given it as --data-dir.
                continue
            if has_port and _is_in_use(folder):
                _wait_for_last_router(folder, config.drain_timeout)
            if has_port or not _is_in_use(folder):
                break
        mark(folder)
        _remove_old(parent)
    except OSError as error:
        advice = "give --data-dir, or set XDG_STATE_HOME"
        raise StoreError(f"cannot make a data folder in {parent}: {error.strerror}; {advice}") from None
    logger.info("rollouts are stored in %s, and the same command goes on with them", folder)
    return folder


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("rollouts*.db"), key=shard_in)


def _is_in_use(folder: Path) -> bool:
    try:
        for path in _files(folder):
            lock(folder, shard_in(path)).close()
    except FolderInUse:
        return True
    return False


def _wait_for_last_router(folder: Path, drain_timeout: float) -> None:
    """A router gives up its port at once when it is told to stop, and its store only after its last reply."""
    logger.info("waiting for the last router on %s to stop", folder)
    deadline = time.monotonic() + 2 * drain_timeout + 10
    while _is_in_use(folder) and time.monotonic() < deadline:
        time.sleep(0.1)


def mark(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / MARKER).write_text(socket.gethostname())


def keep(folder: Path) -> None:
    """A folder that the user has named is the user's from then on."""
    with suppress(FileNotFoundError, NotADirectoryError):
        (folder / MARKER).unlink()


def find(store_name: str) -> Path | None:
    """The default folder whose store has this name."""
    for path in state_folder().glob("*/rollouts.db"):
        with suppress(StoreError), closing(Database(path, write=False)) as database:
            if store_name and FeedTables(database).state().store_name == store_name:
                return path.parent
    return None


def copy_aside(database: Database) -> Path:
    """Returns a new default folder that has a copy. All shards of one start choose the same."""
    own = database.path.parent
    folder = own.with_name(f"{own.name}-until-{database.get('started', int) or 0:x}")
    mark(folder)
    with database.file.explaining_errors(), closing(sqlite3.connect(folder / database.path.name)) as copy:
        database.file.connection.backup(copy)
    return folder


def drop_delivered(folder: Path) -> None:
    """When its router has stopped. What is open or unread stays."""
    if not is_marked(folder):
        return
    try:
        with ExitStack() as stack:
            files = [stack.enter_context(writing(folder, shard_in(path))) for path in _files(folder)]
            unread = _drop_delivered(files)
    except StoreError as error:
        logger.warning("%s still holds what was delivered: %s", folder, error)
        return
    if unread:
        logger.warning("%s holds %d finished rollouts that a reader has still to pass", folder, unread)


def _drop_delivered(files: list[Database]) -> int:
    """Returns how many finished rollouts are left. A node that does not have the first file knows of no reader."""
    first = next((file for file in files if not file.shard), None)
    if first:
        take_in_logs(first, files)
    for file in files:
        ids = file.ids_at(RetentionClass.DELIVERED)
        if first:
            for stage in (RetentionClass.UNREAD, RetentionClass.EVALUATION, RetentionClass.FAILED):
                ids += _passed(first, file.ids_at(stage))
        clock = Clock(file.shard)
        clock.last = file.last_id()
        for at in range(0, len(ids), DROPPED_AT_ONCE):
            with file.transaction():
                file.drop([Entry(clock.next(), rollout, "dropped") for rollout in ids[at : at + DROPPED_AT_ONCE]])
    if first:
        take_in_logs(first, files)
        with first.transaction():
            forget_gone(FeedTables(first), LEAST_GONE)
    for file in files:
        if first:
            file.log.prune(file.log.last_stamp())
        used, freed = file.sizes()
        if freed > used:
            file.file.rows("VACUUM")
    return sum(len(file.ids_at(RetentionClass.UNREAD)) for file in files)


def _passed(first: Database, ids: list[int]) -> list[int]:
    tables, readers = FeedTables(first), stored_readers(first)
    parts = (ids[at : at + DROPPED_AT_ONCE] for at in range(0, len(ids) if readers else 0, DROPPED_AT_ONCE))
    return [rollout for part in parts for rollout in passed_by_all(tables, readers, part)]


def _remove_old(parent: Path) -> None:
    """Remove folders that no router has had for a while, unless a reader has still to pass something in them."""
    for marker in parent.glob(f"*/{MARKER}"):
        folder = marker.parent
        # One that is in use, cannot be read, or is being removed by another router too, is left alone.
        with suppress(FileNotFoundError, StoreError), ExitStack() as stack:
            if marker.read_text() != socket.gethostname():  # In a shared home, another node's locks may be unseen.
                continue
            if any(file.stat().st_mtime > time.time() - KEPT_SECONDS for file in folder.iterdir()):
                continue
            for path in _files(folder):
                stack.enter_context(lock(folder, shard_in(path)))
            files = [stack.enter_context(closing(Database(path, write=False))) for path in _files(folder)]
            unread = [rollout for file in files for rollout in file.ids_at(RetentionClass.UNREAD)]
            if not unread or len(_passed(files[0], unread)) == len(unread):
                shutil.rmtree(folder, ignore_errors=True)
