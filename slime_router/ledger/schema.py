"""The store's tables. A new store is made as format 1 was, and then takes the same steps as an old one."""

from collections.abc import Iterator

from slime_router.ledger import finishes
from slime_router.ledger.finishes import Finish, Finishes
from slime_router.ledger.sqlite import SqliteFile

FORMAT_VERSION = 2
APPLICATION_ID = 0x534C4D52
PAGE_BYTES = 16_384  # Of a new store. A turn is a few KB, and every page is a system call.

FORMAT_1 = f"""
PRAGMA page_size = {PAGE_BYTES};
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE rollouts (id INTEGER PRIMARY KEY, session TEXT, finished INTEGER, delivered INTEGER NOT NULL DEFAULT 0);
CREATE INDEX by_delivery ON rollouts (id) WHERE delivered;
CREATE TABLE records (id INTEGER PRIMARY KEY, rollout INTEGER NOT NULL, crc INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX by_rollout ON records (rollout);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""
LAST_RECORD = "(SELECT coalesce(max(id), 0) FROM main.records WHERE rollout = rollouts.id)"
PROMPTS = "CREATE TABLE {schema}.prompts (digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL)"
TO_FORMAT_2 = (
    "DROP INDEX IF EXISTS by_session",
    "DROP INDEX IF EXISTS by_finish",
    "ALTER TABLE rollouts ADD COLUMN replaced INTEGER NOT NULL DEFAULT 0",  # Its session's id was used again.
    "ALTER TABLE rollouts ADD COLUMN changed INTEGER NOT NULL DEFAULT 0",  # The id of its latest record.
    "ALTER TABLE rollouts ADD COLUMN findable INTEGER NOT NULL DEFAULT 0",  # Its landmarks are current.
    "ALTER TABLE records ADD COLUMN prompt BLOB",
    # Format 1 called a rollout delivered once anyone had listed it.
    f"UPDATE rollouts SET delivered = 0, changed = {LAST_RECORD}",
    "CREATE INDEX by_session ON rollouts (session) WHERE session IS NOT NULL",
    "CREATE INDEX by_idleness ON rollouts (changed) WHERE finished IS NULL",
    "CREATE INDEX by_finish ON rollouts (finished) WHERE finished IS NOT NULL AND NOT delivered",
    "CREATE INDEX unfindable ON rollouts (id) WHERE NOT findable",
    "CREATE INDEX by_prompt ON records (prompt) WHERE prompt IS NOT NULL",
    "CREATE TRIGGER replacing AFTER INSERT ON rollouts WHEN new.session IS NOT NULL BEGIN"
    " UPDATE rollouts SET replaced = 1 WHERE session = new.session AND id < new.id AND NOT replaced;"
    " UPDATE rollouts SET replaced = 1 WHERE id = new.id"
    " AND EXISTS (SELECT 1 FROM rollouts WHERE session = new.session AND id > new.id); END",
    PROMPTS.format(schema="main"),
    "CREATE TABLE landmarks (fingerprint INTEGER, rollout INTEGER, is_end INTEGER NOT NULL,"
    " PRIMARY KEY (fingerprint, rollout)) WITHOUT ROWID",
    "CREATE INDEX landmarks_by_rollout ON landmarks (rollout)",
)
# Temporary tables hide the file's own, so that a reader sees format 2 and changes nothing.
AS_FORMAT_2 = (
    f"CREATE TEMP VIEW rollouts AS SELECT *, 0 AS replaced, {LAST_RECORD} AS changed FROM main.rollouts AS rollouts",
    "CREATE TEMP VIEW records AS SELECT *, NULL AS prompt FROM main.records",
    PROMPTS.format(schema="temp"),
)


def is_current(file: SqliteFile) -> bool:
    return bool(file.value("SELECT count(*) FROM sqlite_master WHERE name = 'finishes'"))


def migrate(file: SqliteFile, old_finishes: Iterator[Finish], *, write: bool) -> None:
    """In one transaction, so that an interrupted migration leaves format 1 as it was."""
    with file.transaction():
        for statement in TO_FORMAT_2 if write else AS_FORMAT_2:
            file.rows(statement)
        finishes.create(file, "main" if write else "temp")
        Finishes(file).add(old_finishes)
        if write:
            file.rows(f"PRAGMA user_version = {FORMAT_VERSION}")
