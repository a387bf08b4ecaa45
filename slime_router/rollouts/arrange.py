"""Spreading a data folder's rollouts over the shards that own them."""

import logging
import secrets
from contextlib import ExitStack
from pathlib import Path

from radix.clock import Clock
from slime_router.core.config import Config
from slime_router.core.sharding import shard_of
from slime_router.core.versions import SavedVersions
from slime_router.rollouts import default_folder
from slime_router.rollouts.deadlines import SavedClock
from slime_router.rollouts.groups.table import FeedState, FeedTables
from slime_router.rollouts.groups.upgrade import take_in_logs
from slime_router.rollouts.retention import HAS_DROPPED_OPEN
from slime_router.rollouts.store.database import Database, store_path
from slime_router.rollouts.store.encoding import SavedModel
from slime_router.rollouts.store.folder import MOVING, stores, writing

logger = logging.getLogger(__name__)

MOVED_AT_ONCE = 256


def prepare_folder(config: Config, *, has_port: bool = False) -> Path:
    """The router's data folder, made if need be, with a file for each shard."""
    folder = Path(config.data_dir).absolute() if config.data_dir else default_folder.choose(config, has_port=has_port)
    arrange(folder, config.shards, is_default=not config.data_dir)
    if config.data_dir:
        default_folder.keep(folder)
    return folder


def arrange(folder: Path, shards: int, *, is_default: bool = False) -> None:
    """Put every rollout in the file of the shard that owns it. Safe to interrupt, and to run again."""
    with ExitStack() as stack:
        first = stack.enter_context(writing(folder, 0))
        is_arranged = (first.get("shards", int) or 1, first.get("files", int) or 1) == (shards, shards)
        has_feed = first.get("feed", FeedState) is not None
        if is_arranged and has_feed and not is_default and not first.get("started", int):
            return
        files = max(len(stores(folder)), shards)
        databases = [first, *(stack.enter_context(writing(folder, shard)) for shard in range(1, files))]
        _start_feed(databases, is_default)
        if is_arranged:
            return
        with first.transaction():
            first.put("files", files)
            first.put("shards", MOVING)
        _share_settings(databases)
        moved = sum(_move_out(shard, databases, shards) for shard in range(files))
        with first.transaction():
            first.put("files", shards)
            first.put("shards", shards)
    for shard in range(shards, files):
        for suffix in (".db", ".lock", ".catalog"):
            store_path(folder, shard).with_suffix(suffix).unlink(missing_ok=True)
    if moved:
        logger.info("moved %d rollouts to fit %d shard(s)", moved, shards)


def _start_feed(databases: list[Database], is_default: bool) -> None:
    """Take in every log, so that none has to move. In a default folder, readers without a cursor begin here."""
    tables = FeedTables(databases[0])
    with databases[0].transaction():
        take_in_logs(databases[0], databases)
        state, started = tables.state(), 0
        if is_default and state.position:
            started = state.position = max(Clock().next(), state.position + 1)
        state.store_name = state.store_name or secrets.token_hex(6)
        tables.save(state)
    for database in databases:
        if (database.get("started", int) or 0) != started:
            database.put("started", started)


def _share_settings(databases: list[Database]) -> None:
    saved = filter(None, (database.get("versions", SavedVersions) for database in databases))
    clocks = list(filter(None, (database.get("clock", SavedClock) for database in databases)))
    clock = max(clocks, key=lambda clock: clock.stopped_for, default=None)
    if clock:
        clock.waited = {rollout: seconds for one in clocks for rollout, seconds in one.waited.items()}
    settings = {
        "model": next(filter(None, (database.get("model", SavedModel) for database in databases)), None),
        "versions": max(saved, key=lambda versions: (versions.epoch, len(versions.seen)), default=None),
        "workers": databases[0].get("workers", list),
        "frozen_models": databases[0].get("frozen_models", list),
        "clock": clock,
        HAS_DROPPED_OPEN: any(database.get(HAS_DROPPED_OPEN, bool) for database in databases),
    }
    for database in databases:
        with database.transaction():
            for key, value in settings.items():
                if value is not None:
                    database.put(key, value)


def _move_out(shard: int, databases: list[Database], shards: int) -> int:
    source = databases[shard]
    first = moved = 0
    while ids := source.ids_from(first, MOVED_AT_ONCE):
        copied = _copy_to_owners(source, ids, databases[:shards])
        with source.transaction():  # Only now that the copies are committed.
            source.delete(copied)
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
