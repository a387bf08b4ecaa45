"""The images that turns were sampled with. Each is held once, for as long as some stored rollout has it."""

import base64
from collections.abc import Mapping
from contextlib import suppress

from slime_router.core.sqlite import SqliteFile


class Images:
    def __init__(self, file: SqliteFile) -> None:
        self._file = file

    def add(self, rollout: int, urls: Mapping[str, str]) -> None:
        """`urls` are `data:` URLs, by digest."""
        for digest, url in urls.items():
            if not self._file.value("SELECT 1 FROM images WHERE digest = ?", digest):
                with suppress(ValueError):  # An export that needs it is then refused.
                    self._file.rows("INSERT INTO images VALUES (?, ?)", digest, base64.b64decode(url.partition(",")[2]))
            self._file.rows("INSERT OR IGNORE INTO image_uses VALUES (?, ?)", rollout, digest)

    def get(self, digest: str) -> bytes | None:
        data: bytes | None = self._file.value("SELECT data FROM images WHERE digest = ?", digest)
        return data

    def delete(self, rollout: int) -> None:
        unused = "DELETE FROM images WHERE digest = ?1 AND NOT EXISTS (SELECT 1 FROM image_uses WHERE digest = ?1)"
        for (digest,) in self._file.rows("DELETE FROM image_uses WHERE rollout = ? RETURNING digest", rollout):
            self._file.rows(unused, digest)

    def copy_from(self, source: "Images", rollout: int) -> None:
        sql = "SELECT digest, data FROM image_uses JOIN images USING (digest) WHERE rollout = ?"
        for digest, data in source._file.each_row(sql, rollout):
            self._file.rows("INSERT OR IGNORE INTO images VALUES (?, ?)", digest, data)
            self._file.rows("INSERT OR IGNORE INTO image_uses VALUES (?, ?)", rollout, digest)
