"""API keys, as people paste them."""

from slime_router.core.errors import RouterError


def clean_key(key: str, name: str = "the key") -> str:
    """A key that was read from a file or pasted often ends in a newline."""
    key = key.strip()
    if not key.isprintable():
        raise RouterError(f"{name} holds a line break or another control character")
    return key


def key_header(key: str | None) -> dict[str, str]:
    key = clean_key(key or "")
    if not key:
        return {}
    return {"Authorization": f"Bearer {key}"}
