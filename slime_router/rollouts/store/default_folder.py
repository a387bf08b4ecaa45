"""The data folder of a router that was not given one. It lasts only as long as it holds something for a trainer."""

import logging
import os
import shutil
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.folder import lock
from slime_router.rollouts.store.sqlite import StoreError

logger = logging.getLogger(__name__)

# A folder is ours to remove while it has this file.
MARKER = "temporary"
# For this long, the open rollouts of a router that was killed can be taken up with --data-dir.
KEPT_SECONDS = 24 * 3600


def state_folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", "").strip() or "~/.local/state").expanduser()
    return state.resolve() / "slime-router"


def create() -> Path:
    parent = state_folder()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        _remove_old(parent)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        mark(folder)
    except OSError as error:
        advice = "give --data-dir, or set XDG_STATE_HOME"
        raise StoreError(f"cannot make a data folder in {parent}: {error.strerror}; {advice}") from None
    logger.info("rollouts are stored in %s; after a crash, go on with them by giving that as --data-dir", folder)
    return folder


def mark(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / MARKER).touch()


def is_marked(folder: Path) -> bool:
    return (folder / MARKER).is_file()


def keep(folder: Path) -> None:
    """A folder that the user has named is the user's from then on."""
    with suppress(FileNotFoundError, NotADirectoryError):
        (folder / MARKER).unlink()


def release(folder: Path) -> None:
    """When its router has stopped."""
    waiting = _remove_unless_needed(folder)
    if waiting:
        logger.warning("%s is kept: it holds %d finished rollouts that no trainer has taken", folder, waiting)


def _remove_old(parent: Path) -> None:
    """Those that killed routers left."""
    for marker in parent.glob(f"*/{MARKER}"):
        with suppress(FileNotFoundError):  # Another router is removing it too.
            if all(file.stat().st_mtime < time.time() - KEPT_SECONDS for file in marker.parent.iterdir()):
                release(marker.parent)


def _remove_unless_needed(folder: Path) -> int:
    """Returns how many rollouts wait in it. One that is in use, or cannot be read, is left alone."""
    if not is_marked(folder):
        return 0
    waiting = 0
    with suppress(StoreError), ExitStack() as locks:
        for path in folder.glob("rollouts*.db"):
            locks.enter_context(lock(folder, int(path.stem.partition("-")[2] or 0)))
            with closing(Database(path, write=False)) as database:
                waiting += database.count("state IN ('awaiting_teacher', 'awaiting_trainer')")
        if not waiting:
            shutil.rmtree(folder, ignore_errors=True)
    return waiting
