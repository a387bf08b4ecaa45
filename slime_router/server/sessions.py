"""Opening, suspending and deleting sessions, and checking their keys, on whichever shard owns each."""

import hmac
import time
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from radix.clock import seconds
from slime_router.core.rows import Outcome
from slime_router.core.sampling import Json
from slime_router.core.transcript import Transcript
from slime_router.generate import aborts
from slime_router.generate.pipeline import Pipeline
from slime_router.rollouts import sessions
from slime_router.rollouts.keys import Authority, new_key
from slime_router.rollouts.model import Fault, Setup
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.store.database import OpenSession
from slime_router.rollouts.training import EVERY_MODEL
from slime_router.rollouts.transcripts import last_transcript
from slime_router.shards.operations import Sharded, on_every, on_live, on_owner
from slime_router.shards.peers import Shards


class Opened(NamedTuple):
    session: str
    key: str
    rollout: int


class RunningSession(NamedTuple):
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
    weight_versions: list[str]  # Those that have sampled in it.
    transcript: Transcript | None  # If it is asked for.


class Sessions(Sharded):
    def __init__(self, pipeline: Pipeline, rollouts: Rollouts, shards: Shards) -> None:
        super().__init__(shards)
        self._pipeline = pipeline
        self._rollouts = rollouts
        self._started = rollouts.clock.next()

    @on_owner
    async def open(self, session: str, setup: Setup, authority: Authority) -> Opened:
        key, digest = new_key(session)
        rollout = await sessions.open_session(self._rollouts, session, replace(setup, key=digest), authority)
        return Opened(session, key, rollout)

    @on_owner
    async def has_key(self, session: str, digest: bytes) -> bool:
        async with self._rollouts.hold(session) as rollout:
            return rollout is not None and not rollout.is_cut_off and hmac.compare_digest(rollout.setup.key, digest)

    @on_live()
    async def knows_owner(self, digest: bytes) -> bool:
        return await self._rollouts.reader.run(lambda database: database.knows_owner(digest))

    @on_owner
    async def standing(self, session: str, with_messages: bool) -> Standing | None:
        async with self._rollouts.hold(session) as rollout:
            if rollout is None:
                return None
            sampled = sum(turn.length for turn in rollout.turns.values())
            last = next(reversed(rollout.turns), rollout.id)
            models, train_model = {turn.model for turn in rollout.turns.values()}, rollout.setup.train_model
            spans = (span for turn in rollout.turns.values() for span in turn.spans)
            return Standing(
                outcome=rollout.outcome,
                fault=rollout.fault,
                turns=len(rollout.turns),
                sampled_tokens=sampled,
                idle=time.time() - seconds(last),
                interrupted=last < self._started,
                waited=self._rollouts.deadlines.waited.get(rollout.id, 0.0),
                untrained_models=[] if train_model in (None, EVERY_MODEL, *models) else sorted(models),
                weight_versions=list(dict.fromkeys(name for span in spans for name in (span.version, span.newest))),
                transcript=last_transcript(rollout) if with_messages else None,
            )

    @on_owner
    async def delete(self, session: str, authority: Authority) -> bool:
        return await sessions.delete(self._rollouts, session, authority)

    @on_owner
    async def suspend(self, session: str, suspended: bool, authority: Authority) -> None:
        rollout = await sessions.suspend(self._rollouts, session, suspended, authority)
        if rollout is not None:
            await aborts.take_off_workers(list(self._pipeline.in_flight.of(rollout.id)), lambda: rollout.is_suspended)

    async def running(self, first_id: int, limit: int) -> list[RunningSession]:
        """The open sessions of all shards, oldest first."""
        found = [one for listed in await self._running(first_id, limit) for one in listed]
        return sorted(found, key=lambda one: one.stored.rollout)[:limit]

    @on_every
    async def _running(self, first_id: int, limit: int) -> list[RunningSession]:
        found = await self._rollouts.reader.run(lambda database: database.open_sessions(first_id, limit))
        return [RunningSession(stored, len(self._pipeline.in_flight.of(stored.rollout))) for stored in found]
