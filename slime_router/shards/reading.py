"""Reading from every shard's store, and telling each what a reader has."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from msgspec import Struct
from msgspec.structs import replace

from slime_router.fleet.fleet import Fleet
from slime_router.rollouts import delivery
from slime_router.rollouts.reader import CurrentVersions, Found, Query
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.receipts import Receipt
from slime_router.shards.peers import Shards

POLL_SECONDS = 0.05


class Confirmation(Struct):
    reader: bytes
    cursor: str


class ShardReader:
    def __init__(self, rollouts: Rollouts, fleet: Fleet, shards: Shards) -> None:
        self._rollouts = rollouts
        self._fleet = fleet
        self._shards = shards
        self._read = shards.operation(self._read_here)
        self._last_logged = shards.operation(self._last_logged_here)
        self._confirm = shards.operation(self._confirm_here)
        self._await_receipt = shards.operation(self._await_receipt_here)

    async def ask(self, query: Query, session: str | None = None) -> list[Found]:
        """With a `session`, only its shard is asked."""
        answers = await self._read.at_owner_or_everywhere(session, query)
        return [replace(found, rollouts=[rollout.linked() for rollout in found.rollouts]) for found in answers]

    async def _read_here(self, query: Query) -> Found:
        if isinstance(query, CurrentVersions):  # A trainer may just have updated the workers behind our back.
            await (self._fleet.check(self._fleet.live()) if query.ask_every_worker else self._fleet.refresh())
            return Found(versions=self._rollouts.versions.save(), shard=self._shards.index)
        settled = self._rollouts.settled()
        found = await self._rollouts.reader.read(query)
        rollouts = [rollout.unlinked() for rollout in found.rollouts]
        return replace(found, rollouts=rollouts, settled=settled, shard=self._shards.index)

    async def log_positions(self, session: str | None) -> list[int]:
        return await self._last_logged.at_owner_or_everywhere(session, None)

    async def _last_logged_here(self, _: None) -> int:
        return self._rollouts.last_logged

    async def until_logged(
        self, session: str | None, positions: list[int], deadline: float, is_over: Callable[[], Awaitable[bool]]
    ) -> None:
        """Wait until some shard's log has grown, or until a `deadline` of `time.monotonic`."""
        while time.monotonic() < deadline and not await is_over():
            await asyncio.sleep(POLL_SECONDS)
            if await self.log_positions(session) != positions:
                return

    async def confirm(self, reader: bytes, cursor: str) -> None:
        """A shard that is down hears of it with the reader's next cursor."""
        await self._confirm.where_possible(Confirmation(reader, cursor))

    async def _confirm_here(self, confirmation: Confirmation) -> None:
        await delivery.confirm(self._rollouts, confirmation.reader, confirmation.cursor)

    async def await_receipt(self, receipt: Receipt, session: str | None) -> None:
        await self._await_receipt.at_owner_or_everywhere(session, receipt)

    async def _await_receipt_here(self, receipt: Receipt) -> None:
        await delivery.await_receipt(self._rollouts, receipt)
