"""Reading from every shard's store."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from slime_router.fleet.fleet import Fleet
from slime_router.rollouts.queries import ForRollouts, Found, Query
from slime_router.rollouts.rollouts import Rollouts
from slime_router.shards.peers import Shards

POLL_SECONDS = 0.05


class ShardQueries:
    def __init__(self, rollouts: Rollouts, fleet: Fleet, shards: Shards) -> None:
        self._rollouts = rollouts
        self._fleet = fleet
        self._read = shards.operation(self._read_here)
        self._last_logged = shards.operation(self._last_logged_here)
        self._learn_versions = shards.operation(self._learn_versions_here)

    async def ask(self, query: Query, session: str | None = None) -> list[Found]:
        """With a `session`, only its shard is asked."""
        answers = await self._read.at_owner_or_everywhere(session, query)
        return [replace(found, rollouts=[rollout.linked() for rollout in found.rollouts]) for found in answers]

    async def _read_here(self, query: Query) -> Found:
        settled = self._rollouts.settled()
        found = await self._rollouts.queries.read(query)
        if isinstance(query, ForRollouts) and query.age:
            found.judge_age(query.age, self._rollouts.versions)
        return replace(found, rollouts=[rollout.unlinked() for rollout in found.rollouts], settled=settled)

    async def learn_versions(self, session: str | None, *, ask_every_worker: bool) -> None:
        """A trainer may just have updated the workers behind our back."""
        await self._learn_versions.at_owner_or_everywhere(session, ask_every_worker)

    async def _learn_versions_here(self, ask_every_worker: bool) -> None:
        await (self._fleet.check(self._fleet.live()) if ask_every_worker else self._fleet.refresh())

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
