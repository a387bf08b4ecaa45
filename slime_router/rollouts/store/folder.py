"""The data folder: its files, and who may write to them."""

import fcntl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from slime_router.core.sqlite import LOCAL_DISK, StoreError
from slime_router.rollouts.store.database import Database, store_path

# In the first file, `files` counts the folder's files, and `shards` the shards that they are arranged for, or is this.
MOVING = -1
# A folder with this file is a default folder: the router made it, and may remove it. The file names its host.
MARKER = "temporary"


def is_marked(folder: Path) -> bool:
    return (folder / MARKER).is_file()


class FolderInUse(StoreError):
    pass


def lock(folder: Path, shard: int) -> BinaryIO:
    """Become the only writer of a shard's store, until the file is closed or the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = store_path(folder, shard).with_suffix(".lock").open("ab")
    except OSError as error:
        raise StoreError(f"cannot use {folder} as the data folder: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise FolderInUse(f"{folder} is in use by another router") from None
        raise StoreError(f"{folder} cannot be locked ({error.strerror}): {LOCAL_DISK}") from None
    return file


def stores(folder: Path) -> list[Path]:
    """Every shard's file, or an error if one is missing."""
    with closing(Database(store_path(folder, 0), write=False)) as first:
        paths = [store_path(folder, shard) for shard in range(first.get("files", int) or 1)]
    for path in paths:
        if not path.is_file():
            raise StoreError(f"{path} is missing, but the store has {len(paths)} shards; bring it into the folder")
    return paths


@contextmanager
def writing(folder: Path, shard: int) -> Iterator[Database]:
    """A shard's store, while no router has it."""
    with lock(folder, shard), closing(Database(store_path(folder, shard), write=True)) as database:
        yield database
