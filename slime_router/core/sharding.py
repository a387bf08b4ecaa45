"""Which shard a session belongs to."""

import hashlib


def shard_of(session: str | None, shards: int) -> int:
    """Without a session it is shard 0. `ShardChooser` finds those turns a better one."""
    if not session or shards == 1:
        return 0
    return int.from_bytes(hashlib.blake2b(session.encode(), digest_size=8).digest()) % shards
