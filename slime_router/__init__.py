"""A token-exact rollout proxy between RL trainers and inference workers."""

from slime_router.api.middleware import RadixTreeMiddleware
from slime_router.app import SlimeRouter, run_router
from slime_router.client import AsyncClient, Client
from slime_router.errors import RouterError
from slime_router.export.collate import collate
from slime_router.runner import Runner

__all__ = [
    "AsyncClient",
    "Client",
    "RadixTreeMiddleware",
    "RouterError",
    "Runner",
    "SlimeRouter",
    "collate",
    "run_router",
]
