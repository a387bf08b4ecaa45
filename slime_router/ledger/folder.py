"""The data folder: who may write to it, and how its rollouts are spread over shards."""

import fcntl
import logging
import math
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from radix.versions import SavedVersions
from slime_router.ledger.database import Database, store_path
from slime_router.ledger.records import SavedModel
from slime_router.ledger.sqlite import StoreError
from slime_router.sessions import shard_of

logger = logging.getLogger(__name__)

MOVED_AT_ONCE = 256
# In the first file, `files` counts the folder's files, and `shards` the shards that they are arranged for, or is this.
MOVING = -1


def lock(folder: Path, shard: int) -> BinaryIO:
    """Become the only writer of a shard's store, until the file is closed or the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = store_path(folder, shard).with_suffix(".lock").open("wb")
    except OSError as error:
        raise StoreError(f"cannot use {folder} as the data folder: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise StoreError(f"{folder} is in use by another router") from None
        raise StoreError(f"{folder} cannot be locked: {error}") from None
    return file


def stores(folder: Path) -> list[Path]:
    """Every shard's file, or an error if one is missing."""
    with closing(Database(store_path(folder, 0), write=False)) as first:
        paths = [store_path(folder, shard) for shard in range(first.get("files", int) or 1)]
    for path in paths:
        if not path.is_file():
            raise StoreError(f"{path} is missing, but the store has {len(paths)} shards; bring it into the folder")
    return paths


def arrange(folder: Path, shards: int) -> None:
    """Put every rollout in the file of the shard that owns it. Safe to interrupt, and to run again."""
    with ExitStack() as stack:

        def open_store(shard: int) -> Database:
            stack.enter_context(lock(folder, shard))
            return stack.enter_context(closing(Database(store_path(folder, shard), write=True)))

        first = open_store(0)
        if (first.get("shards", int) or 1, first.get("files", int) or 1) == (shards, shards):
            return
        files = max(len(stores(folder)), shards)
        databases = [first, *map(open_store, range(1, files))]
        with first.transaction():
            first.put("files", files)
            first.put("shards", MOVING)
        _share_settings(databases)
        moved = sum(_move_out(shard, databases, shards) for shard in range(files))
        _tidy_finishes(databases, shards)
        with first.transaction():
            first.put("files", shards)
            first.put("shards", shards)
    for shard in range(shards, files):
        for suffix in (".db", ".lock", ".catalog"):
            store_path(folder, shard).with_suffix(suffix).unlink(missing_ok=True)
    if moved:
        logger.info("moved %d rollouts to fit %d shard(s)", moved, shards)


def _share_settings(databases: list[Database]) -> None:
    model = next(filter(None, (database.get("model", SavedModel) for database in databases)), None)
    saved = filter(None, (database.get("versions", SavedVersions) for database in databases))
    versions = max(saved, key=lambda versions: (versions.epoch, len(versions.seen)), default=None)
    workers = databases[0].get("workers", list)
    for database in databases:
        for key, value in (("model", model), ("versions", versions), ("workers", workers)):
            if value is not None:
                database.put(key, value)


def _tidy_finishes(databases: list[Database], shards: int) -> None:
    """What the files that go away know of lost rollouts is kept in the first."""
    first = databases[0]
    with first.transaction():
        for database in databases[shards:]:
            gone = database.finishes.of_gone_rollouts()
            first.finishes.add(gone)
            first.finishes.mark_gone([entry.rollout for entry in gone], math.inf)
    for database in databases[:shards]:
        database.finishes.renumber()


def _move_out(shard: int, databases: list[Database], shards: int) -> int:
    source = databases[shard]
    first = moved = 0
    while ids := source.ids_from(first, MOVED_AT_ONCE):
        copied = _copy_to_owners(source, ids, databases[:shards])
        with source.transaction():  # Only now that the copies are committed.
            source.delete(copied)
            source.finishes.remove(copied)
        first = ids[-1] + 1
        moved += len(copied)
    return moved


def _copy_to_owners(source: Database, ids: list[int], owners: list[Database]) -> list[int]:
    copied = []
    with ExitStack() as transactions:
        for owner in owners:
            if owner is not source:
                transactions.enter_context(owner.transaction())
        for rollout in ids:
            records = source.records(rollout)
            if not records:
                continue
            owner = owners[shard_of(records[0].session, len(owners))]
            if owner is source:
                continue
            owner.append(records)
            owner.copy_state(source, rollout)
            copied.append(rollout)
    return copied
