"""Reading what was recorded, rewarding it, and forgetting it."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any, get_args

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta, Raw, Struct

from radix.index import Search
from radix.resident import Entry
from radix.retrieval import ends_with, retrieve
from radix.trajectory import Status, flatten
from radix.turn import WHOLE_ROLLOUT, Reward
from slime_router.api.http import JSON, Exchange, Handover, json_response
from slime_router.api.services import Services, documented
from slime_router.errors import RouterError
from slime_router.store import pages
from slime_router.store.rows import Filter, raw_columns

MAX_LIMIT = 10_000
PIECE_BYTES = 200_000


class Lookup(Struct):
    text: str
    session_id: str | int | None = None
    strict: bool = False


class Retrieved(Struct):
    matched_chars: int
    rollout: int
    turn: int
    ambiguous: bool
    length: int
    columns: dict[str, Raw]
    weight_versions: list[dict[str, Any]]


class Rewarding(Struct, forbid_unknown_fields=True):
    reward: float
    session_id: str | int | None = None
    trajectory_id: str | None = None
    text: str | None = None
    group_id: str | Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    metadata: Any = None


def _awaits_reward(entry: Entry) -> bool:
    return entry.leaf and not entry.resident.rewards.keys() & {entry.turn.id, WHOLE_ROLLOUT}


async def _send_page(rows: list[Raw], rest: dict[str, Any], exchange: Exchange) -> None:
    """In pieces, since joining megabytes of rows would hold up generations."""
    await exchange.start(200, [(b"content-type", JSON)])
    await exchange.write(b'{"trajectories":[')
    for index, row in enumerate(rows):
        for at in range(0, len(row), PIECE_BYTES):
            await exchange.write((b"," if index and not at else b"") + memoryview(row)[at : at + PIECE_BYTES])
            await asyncio.sleep(0)
    await exchange.write(b"]," + msgspec.json.encode(rest)[1:], more=False)


class TrajectoryRoutes:
    def __init__(self, services: Services) -> None:
        self._services, self._ledger, shards = services, services.pipeline.ledger, services.shards
        self._retrieve = shards.operation(self._retrieve_here)
        self._part = shards.operation(self._part_here)
        self._deliver = shards.operation(self._deliver_here)
        self._locate = shards.operation(self._locate_here)
        self._reward = shards.operation(self._reward_here)
        self._delete = shards.operation(self._delete_here)

        routes = self.routes = APIRouter(tags=["trajectories"])
        routes.post("/retrieve_from_text", openapi_extra=documented(Lookup))(self.retrieve_from_text)
        routes.get("/trajectories")(self.trajectories)
        routes.post("/rewards", openapi_extra=documented(Rewarding))(self.rewards)
        routes.delete("/sessions/{session:path}")(self.delete_session)

    async def retrieve_from_text(self, request: Request) -> Response:
        """The tokens, logprobs and loss mask behind a text."""
        lookup, shards = await self._services.read(request, Lookup), self._services.shards
        lookup.session_id = session = self._services.exchange(request).session(lookup.session_id)
        results = (
            [await self._retrieve.at(shards.owner(session), lookup)]
            if session
            else await self._retrieve.everywhere(lookup)
        )
        best = max(results, key=lambda result: (result.matched_chars, result.turn))
        if lookup.strict and best.matched_chars < len(lookup.text):
            raise RouterError(
                f"recorded turns cover only {best.matched_chars} of the text's {len(lookup.text)} characters", 404
            )
        rivals = (result for result in results if result is not best and result.matched_chars == best.matched_chars)
        ambiguous = any(
            (rival.columns["tokens"], rival.weight_versions) != (best.columns["tokens"], best.weight_versions)
            for rival in rivals
        )
        if best.rollout:
            await self._deliver.at(results.index(best) if not session else shards.owner(session), [best.rollout])
        await self._services.pipeline.pacer.before(len(lookup.text))
        return json_response(
            {
                **best.columns,
                "response": lookup.text,
                "token_length": best.length,
                "loss_mask_length": best.length,
                "weight_versions": best.weight_versions,
                "matched_chars": best.matched_chars,
                "ambiguous": best.ambiguous or ambiguous,
            }
        )

    async def _key(self, text: str) -> bytes:
        await self._services.pipeline.pacer.before(len(text))
        return self._ledger.cache.vocabulary.key(text.encode())

    async def _retrieve_here(self, lookup: Lookup) -> Retrieved:
        key = await self._key(lookup.text)
        async with self._ledger.find_text(key, Search(str(lookup.session_id or "") or None, finished=True)) as matches:
            found = retrieve(self._ledger.cache.vocabulary, key, matches)
        rest = b""
        if found.rest or not matches:
            _, tokenizer = self._services.pipeline.loaded()
            rest = await tokenizer.after(found.rest) if matches else (await tokenizer.prompt(lookup.text))[0]
        flat = flatten(found.path, rest=rest)
        tokens = len(flat.ids), raw_columns(flat), flat.weight_versions
        if not matches:
            return Retrieved(0, 0, 0, False, *tokens)
        matched, entry = len(lookup.text) - len(found.rest.decode(errors="ignore")), matches[0].entry
        return Retrieved(matched, entry.resident.id, entry.turn.id, found.ambiguous, *tokens)

    async def trajectories(
        self,
        request: Request,
        session_id: str | None = None,
        group_id: str | None = None,
        status: Annotated[
            list[str] | None, Query(description="Repeated, or separated by commas. Default: all.")
        ] = None,
        rewarded: bool = False,
        min_version: str | None = None,
        max_staleness: Annotated[int | None, Query(ge=0, le=2**31)] = None,
        mask_stale: bool = False,
        per_turn: bool = False,
        routed_experts: bool = False,
        text: bool = False,
        top_p: bool = False,
        finished: Annotated[bool, Query(description="Hand out finished rollouts, whole and once.")] = False,
        limit: Annotated[int, Query(ge=1, le=MAX_LIMIT)] = 100,
        cursor: str | None = None,
    ) -> Response:
        """A page of trajectory rows."""
        statuses: Any = tuple(name for names in status or () for name in names.split(",") if name)
        if unknown := set(statuses) - set(get_args(Status)):
            raise RouterError(f"status must be among {', '.join(get_args(Status))}, not {min(unknown)!r:.40}")
        wanted = Filter(
            session_id=self._services.exchange(request).session(session_id) or None,
            group_id=group_id or None,
            status=statuses,
            rewarded=rewarded,
            min_version=min_version or None,
            max_staleness=max_staleness,
            mask_stale=mask_stale,
            per_turn=per_turn,
            routed_experts=routed_experts,
            text=text,
            top_p=top_p,
        )
        position = pages.Cursor.parse(cursor, finished)
        order = (wanted, position, limit)
        if wanted.session_id:
            parts = [await self._part.at(self._services.shards.owner(wanted.session_id), order)]
        else:
            parts = await self._part.everywhere(order)
        page = pages.merge(parts, position, limit)
        await self._deliver.where_possible(page.delivered)
        next_cursor = str(page.cursor) if page.more or finished else None
        rest = {"next_cursor": next_cursor} | ({"more": page.more} if finished else {})
        return Handover(self._services.config, partial(_send_page, page.rows, rest))

    async def _part_here(self, order: tuple[Filter, pages.Cursor, int]) -> pages.Part:
        wanted, fleet = order[0], self._services.pipeline.fleet
        if wanted.max_staleness is not None or wanted.min_version is not None:
            await fleet.check(fleet.live())  # A trainer may just have updated them behind our back.
        return await self._ledger.part(*order)

    async def _deliver_here(self, rollouts: list[int]) -> None:
        self._ledger.mark_delivered(rollouts)

    async def rewards(self, request: Request) -> Response:
        """Attach a reward, which finishes the rollout."""
        given, shards = await self._services.read(request, Rewarding), self._services.shards
        given.session_id = session = self._services.exchange(request).session(given.session_id)
        if not (session or given.trajectory_id or given.text):
            raise RouterError("name what is rewarded: session_id, trajectory_id or text")
        if given.trajectory_id and not re.fullmatch("[0-7]?[0-9a-f]{1,15}-[0-9a-f]{1,16}", given.trajectory_id):
            raise RouterError(f"there is no trajectory {given.trajectory_id!r:.80}", 404)
        candidates = [shards.owner(session)]
        if shards.count > 1 and not session:
            ranks = await self._locate.everywhere(given)
            furthest = max(ranks)[0]
            candidates = [
                shard for shard in sorted(range(shards.count), key=ranks.__getitem__) if ranks[shard][0] == furthest
            ]
        while candidates:
            if rollout := await self._reward.at(candidates.pop(), given):
                return json_response({"status": "success", "rollout_id": f"{rollout:x}"})
        if given.trajectory_id:
            raise RouterError(f"there is no trajectory {given.trajectory_id!r}", 404)
        if given.text:
            raise RouterError(
                "no recorded reply that is still without a reward ends this text: it was never sampled, goes on "
                "past the last reply, or has left memory. A session_id or trajectory_id leaves no doubt",
                404,
            )
        raise RouterError(f"session {session!r} has no recorded turn", 404)

    @asynccontextmanager
    async def _ending(self, given: Rewarding) -> AsyncIterator[tuple[int, Entry | None]]:
        """How far the best matches for a text reach, and the one to reward."""
        key, session = await self._key(given.text or ""), str(given.session_id or "") or None
        vocabulary = self._ledger.cache.vocabulary
        # Text after the last reply could be the later turns of a rollout that is no longer here.
        may_go_on = bool(session) or self._ledger.holds_every_rollout
        async with self._ledger.find_text(key, Search(session, prefer=_awaits_reward, finished=True)) as matches:
            entries = [m.entry for m in matches if _awaits_reward(m.entry) and ends_with(vocabulary, key, m, may_go_on)]
            chosen = max(entries, key=lambda entry: (not entry.users, entry.turn.id), default=None)
            yield matches[0].end if matches else 0, chosen

    async def _locate_here(self, given: Rewarding) -> tuple[int, int]:
        if given.trajectory_id:
            return 0, 0
        async with self._ending(given) as (end, entry):
            return end, entry.turn.id if entry else 0

    async def _reward_here(self, given: Rewarding) -> int:
        """The id of the rollout that got the reward, or 0."""
        ledger, reward = self._ledger, Reward(given.reward, given.group_id, msgspec.json.encode(given.metadata))
        if given.text and not given.trajectory_id:
            async with self._ending(given) as (_, entry):
                if entry is None:
                    return 0
                await ledger.reward(entry.resident, entry.turn.id, reward)
                return entry.resident.id
        key: str | int = str(given.session_id)
        turn = WHOLE_ROLLOUT
        if given.trajectory_id:
            key, turn = (int(part, 16) for part in given.trajectory_id.split("-"))
        if (resident := await ledger.hold(key)) is None:
            return 0
        try:
            if not (turn in resident.entries if given.trajectory_id else resident.entries):
                return 0
            await ledger.reward(resident, turn, reward)
            return resident.id
        finally:
            ledger.cache.unpin(resident)

    async def delete_session(self, session: str) -> Response:
        """Forget a session. It is no error if there is none."""
        return json_response(
            {"status": "success", "deleted": await self._delete.at(self._services.shards.owner(session), session)}
        )

    async def _delete_here(self, session: str) -> bool:
        return await self._ledger.delete(session)
