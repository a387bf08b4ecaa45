"""The store's tables. A new store is made as format 1 was, and then takes the same steps as an old one."""

from collections.abc import Sequence

from radix.clock import MAX_SHARDS
from slime_router.rollouts.store.log import ORIGIN
from slime_router.rollouts.store.sqlite import SqliteFile

FORMAT_VERSION = 3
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
LOG = (
    "CREATE TABLE {schema}.log (stamp INTEGER PRIMARY KEY, rollout INTEGER NOT NULL, kind TEXT NOT NULL,"
    " group_name TEXT, train INTEGER NOT NULL, details BLOB, gone INTEGER)",
    f"CREATE INDEX {{schema}}.log_by_origin ON log ({ORIGIN}, stamp)",
    "CREATE INDEX {schema}.log_by_rollout ON log (rollout)",
    "CREATE INDEX {schema}.log_gone ON log (gone) WHERE gone IS NOT NULL",
)
IMAGES = (
    "CREATE TABLE {schema}.images (digest TEXT NOT NULL UNIQUE, data BLOB NOT NULL)",
    "CREATE TABLE {schema}.image_uses (rollout INTEGER, digest TEXT, PRIMARY KEY (rollout, digest)) WITHOUT ROWID",
    "CREATE INDEX {schema}.image_uses_by_digest ON image_uses (digest)",
)
LOG_FROM_FORMAT_2 = (
    "INSERT INTO log SELECT stamp, rollout, iif(is_first, 'finished', 'changed'), group_name, train, NULL, gone"
    " FROM finishes"
)
GROUPS = (
    "CREATE TABLE groupings (size INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE groups (size INTEGER NOT NULL, id INTEGER NOT NULL, name TEXT NOT NULL, train INTEGER NOT NULL,"
    " has_room INTEGER NOT NULL, closed INTEGER, cancelling INTEGER NOT NULL, verdict TEXT NOT NULL,"
    " data BLOB NOT NULL, UNIQUE (size, id))",
    "CREATE INDEX groups_by_name ON groups (size, name, train, id)",
    "CREATE INDEX groups_open ON groups (size, name, has_room) WHERE closed IS NULL",
    f"CREATE INDEX groups_closed ON groups (size, closed % {MAX_SHARDS}, closed) WHERE closed IS NOT NULL",
    "CREATE INDEX groups_cancelling ON groups (size) WHERE cancelling",
    "CREATE TABLE members (size INTEGER, rollout INTEGER, group_id INTEGER NOT NULL, session TEXT,"
    " PRIMARY KEY (size, rollout)) WITHOUT ROWID",
    "CREATE INDEX members_by_group ON members (size, group_id)",
    "CREATE INDEX members_by_session ON members (size, session) WHERE session IS NOT NULL",
)
STATE = "CASE WHEN finished IS NULL THEN 'open' WHEN delivered THEN 'delivered' ELSE 'awaiting_trainer' END"
TO_FORMAT_3 = (
    "ALTER TABLE rollouts ADD COLUMN state TEXT NOT NULL DEFAULT 'open'",
    "ALTER TABLE rollouts ADD COLUMN opened INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE rollouts ADD COLUMN group_id",
    "ALTER TABLE rollouts ADD COLUMN deadline REAL",
    "ALTER TABLE rollouts ADD COLUMN suspended INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE rollouts ADD COLUMN teacher TEXT",
    f"UPDATE rollouts SET state = {STATE}",
    "DROP INDEX by_delivery",
    "DROP INDEX by_idleness",
    "DROP INDEX by_finish",
    "ALTER TABLE rollouts DROP COLUMN delivered",
    "CREATE INDEX by_state ON rollouts (state, changed)",
    "CREATE INDEX by_deadline ON rollouts (deadline) WHERE deadline IS NOT NULL",
    "CREATE TABLE receipts (id INTEGER PRIMARY KEY, reader BLOB NOT NULL, cursor TEXT NOT NULL,"
    " previous TEXT NOT NULL, rollouts BLOB NOT NULL, UNIQUE (reader, cursor, previous))",
    "CREATE TABLE responses (id TEXT PRIMARY KEY, rollout INTEGER NOT NULL, items BLOB NOT NULL)",
    "CREATE INDEX responses_by_rollout ON responses (rollout)",
    "CREATE TABLE response_items (rollout INTEGER NOT NULL, digest BLOB NOT NULL, data BLOB NOT NULL,"
    " UNIQUE (rollout, digest))",
    *GROUPS,
)
# Temporary tables hide the file's own, so that a reader sees the current format and changes nothing.
READING_AS_CURRENT = {
    1: (
        f"CREATE TEMP VIEW rollouts AS SELECT *, 0 AS replaced, {LAST_RECORD} AS changed,"
        " iif(finished IS NULL, 'open', 'awaiting_trainer') AS state FROM main.rollouts AS rollouts",
        "CREATE TEMP VIEW records AS SELECT *, NULL AS prompt FROM main.records",
        PROMPTS.format(schema="temp"),
    ),
    2: (f"CREATE TEMP VIEW rollouts AS SELECT *, {STATE} AS state FROM main.rollouts",),
}


def upgrade(file: SqliteFile, version: int, *, write: bool) -> None:
    """The steps that need no record to be read. Unless it may `write`, only this connection sees them."""
    steps: Sequence[str] = READING_AS_CURRENT[version]
    if write:
        steps = (*TO_FORMAT_2, *TO_FORMAT_3) if version == 1 else TO_FORMAT_3
    for statement in (*steps, *(one.format(schema="main" if write else "temp") for one in (*LOG, *IMAGES))):
        file.rows(statement)
    if version == 2:
        file.rows(LOG_FROM_FORMAT_2)
    if write:
        file.rows("DROP TABLE IF EXISTS finishes")
        file.rows(f"PRAGMA user_version = {FORMAT_VERSION}")
