"""Which shard a session belongs to."""

import hashlib


def shard_of(session: str | None, shards: int) -> int:
    """Turns without a session can continue any other such turn, so shard 0 has them all."""
    if not session or shards == 1:
        return 0
    return int.from_bytes(hashlib.blake2b(session.encode(), digest_size=8).digest()) % shards
