"""Delivery: a finished rollout stays until a trainer has shown that it has it."""

import asyncio
from collections.abc import Sequence
from typing import Any

from slime_router.rollouts.records import DeliveryRecord
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.receipts import Receipt


def mark_delivered(rollouts: Rollouts, ids: Sequence[int]) -> asyncio.Future[Any]:
    """That counts only for those that are finished."""
    return rollouts.store.write(lambda database: database.mark_delivered(ids), lambda _: _apply(rollouts, ids))


async def await_receipt(rollouts: Rollouts, receipt: Receipt) -> None:
    """Before a page is sent."""
    await rollouts.store.write(lambda database: database.receipts.add(receipt, rollouts.store.max_bytes))


async def confirm(rollouts: Rollouts, reader: bytes, cursor: str) -> None:
    """A reader has sent a cursor, which shows that it has every page that led there."""

    def redeem(database: Database) -> list[int]:
        ids = database.receipts.redeem(reader, cursor)
        database.mark_delivered(ids)
        return ids

    if await rollouts.store.read(lambda database: database.receipts.has(reader, cursor)):
        await rollouts.store.write(redeem, lambda ids: _apply(rollouts, ids))


def _apply(rollouts: Rollouts, ids: Sequence[int]) -> None:
    for rollout in filter(None, map(rollouts.cache.rollouts.get, ids)):
        rollouts.cache.apply(rollout, DeliveryRecord(), stamp=0)
