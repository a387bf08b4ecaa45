"""`POST /rewards`."""

import asyncio
import re
from typing import Annotated, Any

import msgspec
from fastapi import Request, Response
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from radix.spelling import spell_ids
from slime_router.core.errors import RouterError
from slime_router.core.sampling import Count, Json
from slime_router.core.session_settings import GroupName, OwnerKey, RewardValue
from slime_router.rollouts.model import WHOLE_ROLLOUT
from slime_router.rollouts.rewards import Rewarded, RewardUpdate
from slime_router.rollouts.targets import TextOrTokens, target_of
from slime_router.server.access import authority_of
from slime_router.server.routes.base import Routes, documented
from slime_router.server.services import Services
from slime_router.shards.operations import on_chosen, on_every
from slime_router.web.exchange import Exchange, json_response
from slime_router.web.json_body import convert

# Two ids in hexadecimal, the first of which fits SQLite's integers.
TRAJECTORY_ID = re.compile("[0-7]?[0-9a-f]{1,15}-0*[1-9a-f][0-9a-f]{0,15}")
MAX_LISTED = 16_384
GIVEN_AT_ONCE = 256
MAX_PARTS = 256


class RewardBody(Struct, forbid_unknown_fields=True):
    reward: RewardValue | None = None
    parts: Annotated[dict[str, RewardValue | None], Meta(max_length=MAX_PARTS)] | None = None
    finish: bool = True
    failed: bool = False
    replace: bool = False
    policy_reward: RewardValue | UnsetType | None = UNSET
    timed_out: bool = False
    delivered: bool = False
    session_id: str | int | None = None
    trajectory_id: str | None = None
    text: str | None = None
    tokens: list[Count] | None = None
    group_id: GroupName | None = None
    metadata: Any = None
    train: bool | None = None
    owner_key: OwnerKey | None = None


class Order(Struct):
    update: RewardUpdate
    session: str
    trajectory_id: str | None
    trajectory: TextOrTokens | None

    @property
    def target(self) -> tuple[object, ...]:
        rollout = self.trajectory_id and self.trajectory_id.partition("-")[0]
        return self.session, rollout, self.trajectory and self.trajectory.key

    def as_not_the_last(self) -> "Order":
        """Equal texts are rewards for as many rollouts, so each of those still finishes its own."""
        if not self.trajectory_id or self.update.value is None:
            return self
        return replace(self, update=replace(self.update, finishes=False))


class RewardRoutes(Routes):
    def __init__(self, services: Services) -> None:
        super().__init__(services, "trajectories")
        self.router.post("/rewards", openapi_extra=documented(RewardBody))(self.rewards)

    async def rewards(self, request: Request) -> Response:
        """Give a reward, or say that the episode failed. A list gives many at once."""
        exchange = self.exchange(request)
        content = exchange.parse_trainers(await exchange.body())
        if not isinstance(content, list):
            return json_response(await self._give(_order(exchange, convert(content, RewardBody))))
        if len(content) > MAX_LISTED:
            raise RouterError(f"a list can have at most {MAX_LISTED} rewards")
        orders = []
        for index, body in enumerate(convert(content, list[RewardBody])):
            try:
                orders.append(_order(exchange, body))
            except RouterError as error:
                raise RouterError(f"reward {index} of the list is not valid, so none was given: {error}") from None
        return _summary(await self._give_all(orders))

    async def _give_all(self, orders: list[Order]) -> list[Json | RouterError]:
        """Rewards that do not finish a rollout go first, so that no trainer takes it without them."""
        results: dict[int, Json | RouterError] = {}
        for finishes in (False, True):
            chosen = {index: order for index, order in enumerate(orders) if order.update.finishes == finishes}
            results |= await self._give_side_by_side(chosen)
        return [results[index] for index in range(len(orders))]

    async def _give_side_by_side(self, orders: dict[int, Order]) -> dict[int, Json | RouterError]:
        """So that they share commits. Those for one rollout go in their order, and only the last finishes it."""
        by_target: dict[tuple[object, ...], list[int]] = {}
        for index, order in orders.items():
            by_target.setdefault(order.target, []).append(index)
        for *earlier, _ in by_target.values():
            for index in earlier:
                orders[index] = orders[index].as_not_the_last()
        waiting = iter(by_target.values())
        results: dict[int, Json | RouterError] = {}

        async def give() -> None:
            for index in (index for indexes in waiting for index in indexes):
                await self.pipeline.pacer.step(0)
                try:
                    results[index] = await self._give(orders[index])
                except RouterError as error:
                    results[index] = error

        await asyncio.gather(*(give() for _ in range(min(len(by_target), GIVEN_AT_ONCE))))
        return results

    async def _give(self, order: Order) -> Json:
        if not order.trajectory_id or TRAJECTORY_ID.fullmatch(order.trajectory_id):
            for shard in await self._likely_shards(order):
                rewarded = await self._reward(shard, order)
                if rewarded is not None:
                    return _reply(rewarded)
        raise _not_found(order)

    async def _likely_shards(self, order: Order) -> list[int]:
        """The shards whose matches reach furthest into a text, the one with the latest match first."""
        if order.session or self.shards.count == 1:
            return [self.shards.owner(order.session)]
        shards = list(range(self.shards.count))
        if order.trajectory_id or order.trajectory is None:
            return shards
        found = await self._locate(order.trajectory)
        furthest = max(reach for reach, _ in found)
        return sorted((shard for shard in shards if found[shard][0] == furthest), key=found.__getitem__, reverse=True)

    @on_every
    async def _locate(self, trajectory: TextOrTokens) -> tuple[int, int]:
        await self.pipeline.pacer.step(len(trajectory.key))
        async with target_of(self.rollouts, trajectory, None) as target:
            return target.reach, target.turn.turn.id if target.turn else 0

    @on_chosen
    async def _reward(self, order: Order) -> Rewarded | None:
        rewards = self.services.rewards
        if order.trajectory_id:
            rollout, turn = (int(part, 16) for part in order.trajectory_id.split("-"))
            return await rewards.give_to_named(rollout, turn, order.update)
        if order.trajectory:
            await self.pipeline.pacer.step(len(order.trajectory.key))
            return await rewards.give_by_content(order.trajectory, order.session or None, order.update)
        if order.update.value is None:
            return await rewards.fail(order.session, order.update)
        return await rewards.give_to_named(order.session, WHOLE_ROLLOUT, order.update)


def _reply(rewarded: Rewarded) -> Json:
    reply: Json = {"status": "success", "rollout_id": f"{rewarded.rollout:x}", "delivered": rewarded.delivered}
    if rewarded.finished:
        reply["finished"] = f"{rewarded.finished:x}"
    if rewarded.fault or rewarded.outcome == "overflow":
        reply["outcome"] = rewarded.outcome
    if rewarded.fault:
        reply["fault"] = rewarded.fault
    return reply


def _order(exchange: Exchange, body: RewardBody) -> Order:
    if body.failed and body.reward is not None:
        raise RouterError("give a reward, or failed: true, and not both")
    if not body.failed and body.reward is None:
        raise RouterError("reward must be a finite number; for an episode without one, send failed: true")
    if not body.finish and (body.failed or body.delivered or body.timed_out):
        raise RouterError("finish: false cannot go with failed, timed_out or delivered, which end the rollout")
    if body.policy_reward not in (None, UNSET) and not body.failed:
        raise RouterError("policy_reward is for an episode that failed: send failed: true with it")
    trajectory = None
    if body.tokens:
        trajectory = TextOrTokens(spell_ids(body.tokens).decode(), is_text=False)
    elif body.text:
        trajectory = TextOrTokens(body.text, is_text=True)
    session = exchange.session(body.session_id)
    if not (session or body.trajectory_id or trajectory):
        raise RouterError("name what is rewarded: session_id, trajectory_id, text or tokens")
    update = RewardUpdate(
        authority=authority_of(exchange, body.owner_key),
        value=body.reward,
        policy_reward=0.0 if body.policy_reward is UNSET else body.policy_reward,
        or_lowest=body.policy_reward is UNSET,
        # A NaN has been read as null.
        parts={name: value for name, value in (body.parts or {}).items() if value is not None} or None,
        group_id=body.group_id,
        metadata=None if body.metadata is None else msgspec.json.encode(body.metadata),
        train=body.train,
        finishes=body.finish,
        replaces=body.replace,
        timed_out=body.timed_out,
        delivered=body.delivered,
    )
    return Order(update, session, body.trajectory_id, trajectory)


def _summary(results: list[Json | RouterError]) -> Response:
    """With the status of the first failure, so that no client can overlook one."""
    errors = {index: result for index, result in enumerate(results) if isinstance(result, RouterError)}
    if not errors:
        return json_response({"status": "success", "results": results})
    listed = [{"status": "error", "message": str(one)} if isinstance(one, RouterError) else one for one in results]
    index, first = next(iter(errors.items()))
    message = f"{len(errors)} of {len(results)} rewards were not given, and the others were. Reward {index}: {first}"
    return json_response({"error": {"message": message, "type": first.type}, "results": listed}, first.status)


def _not_found(order: Order) -> RouterError:
    if order.trajectory_id:
        return RouterError(f"there is no trajectory {order.trajectory_id!r:.80}", 404)
    if order.trajectory:
        return RouterError(
            "no recorded reply that is still without a reward ends this text: it was never sampled, goes on past the "
            "last reply, or has been dropped for want of room. A session_id or trajectory_id leaves no doubt",
            404,
        )
    return RouterError(f"session {order.session!r} has no recorded turn; if its episode failed, send failed: true", 404)
