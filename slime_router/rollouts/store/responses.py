"""What `previous_response_id` refers to: a conversation's items, for as long as its rollout is stored.

Many clients send the whole conversation with every request, so a rollout holds each distinct item once, and a response
is a list of their digests.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from slime_router.core.sqlite import SqliteFile

DIGEST_BYTES = 16


class ResponseRecord(NamedTuple):
    id: str
    rollout: int
    digests: bytes
    items: dict[bytes, bytes]  # By digest.

    @classmethod
    def of(cls, response_id: str, rollout: int, items: Sequence[bytes]) -> "ResponseRecord":
        digests = [hashlib.sha256(item).digest()[:DIGEST_BYTES] for item in items]
        return cls(response_id, rollout, b"".join(digests), dict(zip(digests, items, strict=True)))


class StoredResponses:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    def add(self, record: ResponseRecord) -> None:
        """Nothing is kept for a rollout that has been deleted meanwhile."""
        sql = "INSERT INTO responses SELECT ?, id, ? FROM rollouts WHERE id = ? RETURNING 1"
        if self._file.rows(sql, record.id, record.digests, record.rollout):
            rows = [(record.rollout, digest, item) for digest, item in record.items.items()]
            self._file.for_rows("INSERT OR IGNORE INTO response_items VALUES {}", rows)

    def items(self, response_id: str, session: str) -> list[bytes] | None:
        found = self._file.rows(
            "SELECT rollout, items FROM responses JOIN rollouts ON rollouts.id = rollout"
            " WHERE responses.id = ? AND session IS ?",
            response_id,
            session or None,
        )
        if not found:
            return None
        [(rollout, digests)] = found
        items = dict(self._file.rows("SELECT digest, data FROM response_items WHERE rollout = ?", rollout))
        return [items[digests[at : at + DIGEST_BYTES]] for at in range(0, len(digests), DIGEST_BYTES)]

    def delete(self, rollout: int) -> None:
        if self._file.rows("DELETE FROM responses WHERE rollout = ? RETURNING 1", rollout):
            self._file.rows("DELETE FROM response_items WHERE rollout = ?", rollout)

    def copy_from(self, source: "StoredResponses", rollout: int) -> None:
        for table in ("responses", "response_items"):
            rows = source._file.rows(f"SELECT * FROM {table} WHERE rollout = ?", rollout)
            self._file.for_rows(f"INSERT OR IGNORE INTO {table} VALUES {{}}", rows)
