"""The keys of sessions that a trainer has opened."""

import hashlib
import re
import secrets
from typing import NamedTuple

# The session's id in hexadecimal, and a secret.
KEY = re.compile(rb"sk-slime-((?:[0-9a-f]{2})+)-([0-9a-f]{32})")


class SessionKey(NamedTuple):
    session: str
    digest: bytes  # All that the router keeps of it.


def new_key(session: str) -> tuple[str, bytes]:
    """A key, and its digest."""
    key = f"sk-slime-{session.encode().hex()}-{secrets.token_hex(16)}"
    return key, hashlib.sha256(key.encode()).digest()


def read_key(offered: bytes) -> SessionKey | None:
    """None if it is not a session's key."""
    found = KEY.fullmatch(offered)
    if found is None:
        return None
    return SessionKey(bytes.fromhex(found[1].decode()).decode(errors="replace"), hashlib.sha256(offered).digest())
