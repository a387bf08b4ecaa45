"""`POST /rewards`."""

import re
from typing import Annotated, Any

import msgspec
from fastapi import Request, Response
from msgspec import Meta, Struct

from radix.turn import WHOLE_ROLLOUT, Reward
from slime_router.api.routes import Routes, documented
from slime_router.errors import RouterError
from slime_router.ledger import rewards
from slime_router.services import Services
from slime_router.web.exchange import json_response

# Two ids in hexadecimal, the first of which fits SQLite's integers.
TRAJECTORY_ID = re.compile("[0-7]?[0-9a-f]{1,15}-0*[1-9a-f][0-9a-f]{0,15}")


class RewardBody(Struct, forbid_unknown_fields=True):
    reward: float
    session_id: str | int | None = None
    trajectory_id: str | None = None
    text: str | None = None
    group_id: str | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    metadata: Any = None


class RewardRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "trajectories")
        self._locate = self.shards.operation(self._locate_here)
        self._reward = self.shards.operation(self._reward_here)
        self.router.post("/rewards", openapi_extra=documented(RewardBody))(self.rewards)

    async def rewards(self, request: Request) -> Response:
        """Attach a reward, which finishes the rollout."""
        exchange = self.exchange(request)
        given = await exchange.read(RewardBody)
        session = given.session_id = exchange.session(given.session_id)
        if not (session or given.trajectory_id or given.text):
            raise RouterError("name what is rewarded: session_id, trajectory_id or text")
        if given.trajectory_id and not TRAJECTORY_ID.fullmatch(given.trajectory_id):
            raise _not_found(given)
        for shard in await self._likely_shards(given, session):
            rollout = await self._reward.at(shard, given)
            if rollout is not None:
                return json_response({"status": "success", "rollout_id": f"{rollout:x}"})
        raise _not_found(given)

    async def _likely_shards(self, given: RewardBody, session: str) -> list[int]:
        """For a text, those whose matches reach furthest into it, the one with the latest match first."""
        if session or self.shards.count == 1:
            return [self.shards.owner(session)]
        shards = list(range(self.shards.count))
        if given.trajectory_id:
            return shards
        found = await self._locate.everywhere(given.text or "")
        furthest = max(reach for reach, _ in found)
        return sorted((shard for shard in shards if found[shard][0] == furthest), key=found.__getitem__, reverse=True)

    async def _locate_here(self, text: str) -> tuple[int, int]:
        await self.pipeline.pacer.step(len(text))
        async with rewards.target_of_text(self.ledger, text, None) as target:
            return target.reach, target.turn.turn.id if target.turn else 0

    async def _reward_here(self, given: RewardBody) -> int | None:
        reward = Reward(given.reward, given.group_id, msgspec.json.encode(given.metadata))
        session = str(given.session_id or "")
        if given.trajectory_id:
            rollout, turn = (int(part, 16) for part in given.trajectory_id.split("-"))
            return await rewards.reward_named(self.ledger, rollout, turn, reward)
        if given.text:
            await self.pipeline.pacer.step(len(given.text))
            return await rewards.reward_text(self.ledger, given.text, session or None, reward)
        return await rewards.reward_named(self.ledger, session, WHOLE_ROLLOUT, reward)


def _not_found(given: RewardBody) -> RouterError:
    if given.trajectory_id:
        return RouterError(f"there is no trajectory {given.trajectory_id!r:.80}", 404)
    if given.text:
        return RouterError(
            "no recorded reply that is still without a reward ends this text: it was never sampled, goes on past the "
            "last reply, or has left memory. A session_id or trajectory_id leaves no doubt",
            404,
        )
    return RouterError(f"session {given.session_id!r} has no recorded turn", 404)
