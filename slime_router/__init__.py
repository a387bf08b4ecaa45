"""A token-exact rollout proxy between RL trainers and inference workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slime_router.client import AsyncClient, Client
    from slime_router.core.errors import RouterError
    from slime_router.runner import Retry, Runner
    from slime_router.server.app import SlimeRouter, run_router
    from slime_router.server.middleware import RadixTreeMiddleware
    from slime_router.training.collate import collate, micro_batches

# Each name is imported on first use, so that a trainer that only needs the client does not load the server.
_MODULES = {
    "AsyncClient": "slime_router.client",
    "Client": "slime_router.client",
    "RadixTreeMiddleware": "slime_router.server.middleware",
    "Retry": "slime_router.runner",
    "RouterError": "slime_router.core.errors",
    "Runner": "slime_router.runner",
    "SlimeRouter": "slime_router.server.app",
    "collate": "slime_router.training.collate",
    "micro_batches": "slime_router.training.collate",
    "run_router": "slime_router.server.app",
}
__all__ = [
    "AsyncClient",
    "Client",
    "RadixTreeMiddleware",
    "Retry",
    "RouterError",
    "Runner",
    "SlimeRouter",
    "collate",
    "micro_batches",
    "run_router",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
