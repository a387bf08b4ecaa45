"""The store's tables, as a new store gets them. `migrations` brings an older store to the same."""

FORMAT_VERSION = 4
APPLICATION_ID = 0x534C4D52
PAGE_BYTES = 16_384  # Of a new store. A turn is a few KB, and every page is a system call.

TABLES = {
    "meta": "(key TEXT PRIMARY KEY, value BLOB NOT NULL)",
    # `changed` is the id of its latest record, and `findable` says that `landmarks` has its
    # prefix hashes, and that they are current.
    # From `stage` on, the columns are `encoding.Columns`.
    "rollouts": """(
        id INTEGER PRIMARY KEY, session TEXT, changed INTEGER NOT NULL, findable INTEGER NOT NULL DEFAULT 0,
        replaced INTEGER NOT NULL DEFAULT 0, stage TEXT NOT NULL DEFAULT 'open', finished INTEGER,
        opened INTEGER NOT NULL DEFAULT 0, owner BLOB, group_id, deadline REAL, suspended INTEGER NOT NULL DEFAULT 0,
        teacher TEXT
    )""",
    "records": """(
        id INTEGER PRIMARY KEY, rollout INTEGER NOT NULL, crc INTEGER NOT NULL, data BLOB NOT NULL, prompt BLOB
    )""",
    "prompts": "(digest BLOB NOT NULL UNIQUE, data BLOB NOT NULL)",
    "images": "(digest TEXT NOT NULL UNIQUE, data BLOB NOT NULL)",
    "image_uses": "(rollout INTEGER, digest TEXT, PRIMARY KEY (rollout, digest)) WITHOUT ROWID",
    "landmarks": """(
        fingerprint INTEGER, rollout INTEGER, is_end INTEGER NOT NULL, PRIMARY KEY (fingerprint, rollout)
    ) WITHOUT ROWID""",
    "responses": "(id TEXT PRIMARY KEY, rollout INTEGER NOT NULL, items BLOB NOT NULL)",
    "response_items": "(rollout INTEGER NOT NULL, digest BLOB NOT NULL, data BLOB NOT NULL, UNIQUE (rollout, digest))",
    "log": """(
        stamp INTEGER PRIMARY KEY, rollout INTEGER NOT NULL, kind TEXT NOT NULL, group_name TEXT,
        train INTEGER NOT NULL, details BLOB
    )""",
    # The feed, in the first shard's store. The columns are the fields of `FeedGroup` and of `Member`.
    "groups": """(
        id INTEGER PRIMARY KEY, name, group_id, train, size, sessions, closed, joined, ended, rewarded, unscored, last,
        result, is_forgotten
    )""",
    "members": """(
        rollout INTEGER PRIMARY KEY, group_key, train, session, owner, result, reward, ended, ready, finished, gone,
        is_late, is_delivered, ended_by_router, is_of_format_2
    )""",
}
INDEXES = {
    "by_session": "rollouts (session) WHERE session IS NOT NULL",
    "by_stage": "rollouts (stage, changed)",
    "by_finish": "rollouts (finished) WHERE finished IS NOT NULL",
    "by_owner": "rollouts (owner) WHERE owner IS NOT NULL",
    "by_deadline": "rollouts (deadline) WHERE deadline IS NOT NULL",
    "unfindable": "rollouts (id) WHERE NOT findable",
    "by_rollout": "records (rollout)",
    "by_prompt": "records (prompt) WHERE prompt IS NOT NULL",
    "image_uses_by_digest": "image_uses (digest)",
    "landmarks_by_rollout": "landmarks (rollout)",
    "responses_by_rollout": "responses (rollout)",
    "groups_by_name": "groups (name)",
    "groups_by_closing": "groups (closed, size, ended)",
    "groups_by_last": "groups (last)",
    "groups_unscored": "groups (id) WHERE unscored",
    "groups_cancelling": "groups (id) WHERE closed AND ended < joined",
    "members_by_group": "members (group_key)",
    "members_by_readiness": "members (ready)",
    "members_by_finish": "members (finished)",
    "members_gone": "members (gone) WHERE gone > 0",
}
# These leave alone what a store has already.
STATEMENTS = (
    *(f"CREATE TABLE IF NOT EXISTS {name} {columns}" for name, columns in TABLES.items()),
    *(f"CREATE INDEX IF NOT EXISTS {name} ON {columns}" for name, columns in INDEXES.items()),
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
