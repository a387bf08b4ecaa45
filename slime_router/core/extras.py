"""Optional dependencies."""

from importlib.util import find_spec

from slime_router.core.errors import RouterError


def require(module: str, extra: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise RouterError(f"{purpose} needs {module}: install slime-router with its [{extra}] extra")
