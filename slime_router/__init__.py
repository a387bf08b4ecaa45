"""A token-exact rollout proxy between RL trainers and SGLang workers."""

from slime_router.api.generate import RadixTreeMiddleware
from slime_router.app import SlimeRouter, run_router
from slime_router.client import AsyncClient, Client, collate
from slime_router.errors import RouterError

__all__ = ["AsyncClient", "Client", "RadixTreeMiddleware", "RouterError", "SlimeRouter", "collate", "run_router"]
