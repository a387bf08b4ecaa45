"""Opening, suspending and deleting sessions, and checking their keys, on whichever shard owns each."""

import hmac
import time
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from radix.clock import seconds
from slime_router.generate import aborts
from slime_router.generate.pipeline import Pipeline
from slime_router.generation import Json
from slime_router.rollouts import sessions
from slime_router.rollouts.keys import Authority, SessionKey, new_key
from slime_router.rollouts.model import Fault, Outcome, Setup
from slime_router.rollouts.queries import OpenSessions
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.database import OpenSession
from slime_router.rollouts.training import EVERY_MODEL
from slime_router.shards.peers import Shards


class Opening(Struct):
    session: str
    setup: Setup
    authority: Authority


class Opened(NamedTuple):
    session: str
    key: str
    rollout: int


class Running(NamedTuple):
    stored: OpenSession
    in_flight: int

    def described(self, now: float) -> Json:
        stored = self.stored
        return {
            "session_id": stored.session,
            "rollout_id": f"{stored.rollout:x}",
            "group_id": stored.group_id,
            "age": now - seconds(stored.rollout),
            "idle": 0.0 if self.in_flight else now - seconds(stored.changed),
            "in_flight": self.in_flight,
            "suspended": bool(stored.suspended),
        }


class Standing(Struct):
    """How a session's latest episode stands."""

    outcome: Outcome | None
    fault: Fault
    turns: int
    sampled_tokens: int
    idle: float
    interrupted: bool  # The router has restarted since its last turn, so its agent may have met a dead address.
    waited: float  # The seconds for which its turns have waited in the router.
    untrained_models: list[str]  # If it has a `train_model` that none of its calls named: the names that they gave.


class ShardSessions:
    def __init__(self, pipeline: Pipeline, rollouts: Rollouts, shards: Shards) -> None:
        self._pipeline = pipeline
        self._rollouts = rollouts
        self._shards = shards
        self._started = rollouts.clock.next()
        self._standing = shards.operation(self._standing_here)
        self._open = shards.operation(self._open_here)
        self._delete = shards.operation(self._delete_here)
        self._has_key = shards.operation(self._has_key_here)
        self._knows_owner = shards.operation(self._knows_owner_here)
        self._suspend = shards.operation(self._suspend_here)
        self._running = shards.operation(self._running_here)

    async def open(self, session: str, setup: Setup, authority: Authority) -> Opened:
        key, digest = new_key(session)
        rollout = await self._open.at(
            self._shards.owner(session), Opening(session, replace(setup, key=digest), authority)
        )
        return Opened(session, key, rollout)

    async def _open_here(self, opening: Opening) -> int:
        return await sessions.open_session(self._rollouts, opening.session, opening.setup, opening.authority)

    async def is_current(self, key: SessionKey) -> bool:
        return await self._has_key.at(self._shards.owner(key.session), key)

    async def _has_key_here(self, key: SessionKey) -> bool:
        async with self._rollouts.hold(key.session) as rollout:
            return rollout is not None and not rollout.is_cut_off and hmac.compare_digest(rollout.setup.key, key.digest)

    async def knows_owner(self, digest: bytes) -> bool:
        return any((await self._knows_owner.where_possible(digest)).values())

    async def _knows_owner_here(self, digest: bytes) -> bool:
        return await self._rollouts.queries.run(lambda database: database.knows_owner(digest))

    async def standing(self, session: str) -> Standing | None:
        return await self._standing.at(self._shards.owner(session), session)

    async def _standing_here(self, session: str) -> Standing | None:
        async with self._rollouts.hold(session) as rollout:
            if rollout is None:
                return None
            sampled = sum(turn.length for turn in rollout.turns.values())
            last = next(reversed(rollout.turns), rollout.id)
            models, train_model = {turn.model for turn in rollout.turns.values()}, rollout.setup.train_model
            return Standing(
                outcome=rollout.outcome,
                fault=rollout.fault,
                turns=len(rollout.turns),
                sampled_tokens=sampled,
                idle=time.time() - seconds(last),
                interrupted=last < self._started,
                waited=self._rollouts.deadlines.waited.get(rollout.id, 0.0),
                untrained_models=[] if train_model in (None, EVERY_MODEL, *models) else sorted(models),
            )

    async def delete(self, session: str, authority: Authority) -> bool:
        return await self._delete.at(self._shards.owner(session), (session, authority))

    async def _delete_here(self, order: tuple[str, Authority]) -> bool:
        return await sessions.delete(self._rollouts, *order)

    async def suspend(self, session: str, suspended: bool, authority: Authority) -> None:
        await self._suspend.at(self._shards.owner(session), (session, suspended, authority))

    async def _suspend_here(self, order: tuple[str, bool, Authority]) -> None:
        rollout = await sessions.suspend(self._rollouts, *order)
        if rollout is not None:
            await aborts.take_off_workers(list(self._pipeline.in_flight.of(rollout.id)), lambda: rollout.is_suspended)

    async def running(self, query: OpenSessions) -> list[Running]:
        """The open sessions of all shards, oldest first."""
        found = [one for listed in await self._running.everywhere(query) for one in listed]
        return sorted(found, key=lambda one: one.stored.rollout)[: query.limit]

    async def _running_here(self, query: OpenSessions) -> list[Running]:
        found = await self._rollouts.queries.read(query)
        return [Running(stored, len(self._pipeline.in_flight.of(stored.rollout))) for stored in found.sessions]
