"""Python clients for a router."""

from slime_router.client.awaited import AsyncClient
from slime_router.client.blocking import Client
from slime_router.client.calls import Session
from slime_router.core.rows import Group, GroupPage, Row, RowPage

__all__ = ["AsyncClient", "Client", "Group", "GroupPage", "Row", "RowPage", "Session"]
