"""The keys of sessions that a trainer has opened: one for the agent, and one for the owner."""

import hashlib
import re
import secrets
from typing import NamedTuple

from msgspec import Struct

from slime_router.core.errors import RouterError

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


def owner_digest(key: bytes) -> bytes:
    """All that the router keeps of an owner's key."""
    return hashlib.sha256(key.strip()).digest()[:16]


class Authority(Struct, frozen=True):
    """Whose episodes a request may reward, fail, reopen, relabel, suspend or delete."""

    owners: tuple[bytes, ...] = ()  # The digests of the keys that it came with.
    is_admin: bool = False
    is_only_an_owner: bool = False  # The router has keys, and nothing but an owner's key has let it in.

    def may_change(self, owner: bytes) -> bool:
        if not owner:
            return not self.is_only_an_owner
        return self.is_admin or owner in self.owners

    def require(self, owner: bytes, what: str) -> None:
        if self.may_change(owner):
            return
        if owner:
            raise RouterError(f"{what} has an owner: send the owner_key that it was opened with, or --admin-key", 403)
        raise RouterError(f"{what} was not opened with this owner_key, so it needs the router's --admin-key", 403)
