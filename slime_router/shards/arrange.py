"""Spreading a data folder's rollouts over the shards that own them."""

import logging
import math
from contextlib import ExitStack, closing
from pathlib import Path

from slime_router.config import Config
from slime_router.rollouts.deadlines import SavedClock
from slime_router.rollouts.store import default_folder
from slime_router.rollouts.store.database import Database, store_path
from slime_router.rollouts.store.encoding import SavedModel
from slime_router.rollouts.store.folder import MOVING, lock, stores
from slime_router.shards.owners import shard_of
from slime_router.versions import SavedVersions

logger = logging.getLogger(__name__)

MOVED_AT_ONCE = 256


def prepare_folder(config: Config) -> Path:
    """The router's data folder, made if need be, with a file for each shard."""
    folder = Path(config.data_dir).absolute() if config.data_dir else default_folder.create()
    arrange(folder, config.shards)
    if config.data_dir:
        default_folder.keep(folder)
    return folder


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
        _keep_lost_entries(databases, shards)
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
    clocks = filter(None, (database.get("clock", SavedClock) for database in databases))
    clock = max(clocks, key=lambda clock: clock.stopped_for, default=None)
    for database in databases[1:]:
        databases[0].receipts.copy_from(database.receipts)
    for database in databases:
        with database.transaction():
            for key, value in (("model", model), ("versions", versions), ("workers", workers), ("clock", clock)):
                if value is not None:
                    database.put(key, value)
            database.receipts.copy_from(databases[0].receipts)


def _keep_lost_entries(databases: list[Database], shards: int) -> None:
    """What the files that go away know of lost rollouts is kept in the first."""
    first = databases[0]
    with first.transaction():
        for database in databases[shards:]:
            gone = database.log.of_gone_rollouts()
            first.log.add(gone)
            first.log.mark_gone([entry.rollout for entry in gone], math.inf)


def _move_out(shard: int, databases: list[Database], shards: int) -> int:
    source = databases[shard]
    first = moved = 0
    while ids := source.ids_from(first, MOVED_AT_ONCE):
        copied = _copy_to_owners(source, ids, databases[:shards])
        with source.transaction():  # Only now that the copies are committed.
            source.delete(copied)
            source.log.remove(copied)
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
            owner = owners[shard_of(source.session_of(rollout), len(owners))]
            if owner is not source:
                owner.copy_from(source, rollout)
                copied.append(rollout)
    return copied
