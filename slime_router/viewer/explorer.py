"""Answering the viewer's questions about one shard, or one file of a data folder.

Nothing is done for the viewer until someone opens it. From then on each question brings the catalog up to date.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from radix.spelling import Vocabulary
from radix.turn import unpack_ids
from slime_router.generation import Json
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.reader import Changes, Found, Named, Query
from slime_router.tasks import Background, Coalesced
from slime_router.viewer.catalog import Catalog, Order, Position
from slime_router.viewer.summary import summarise

T = TypeVar("T")

PAGE_ROLLOUTS = 50
READ_AT_ONCE = 256
# A question waits this long for the catalog, and a search of texts goes on for this long. The page then asks again.
PATIENCE_SECONDS = 1.5


class RolloutList(Struct, tag=True):
    wanted: Filter
    order: Order
    text: str = ""  # To be found in a rollout or in its names.
    after: Position | None = None
    limit: int = PAGE_ROLLOUTS


class Totals(Struct, tag=True):
    pass


class Health(Struct, tag=True):
    pass


class Whole(Struct, tag=True):
    ids: list[int]


Question = RolloutList | Totals | Health | Whole


class Answer(Struct):
    pending: int = 0  # Rollouts that the catalog does not have yet.
    listed: list[tuple[Position, Json]] = []
    named: list[Json] = []  # Those whose name is the very text that is searched for.
    stopped_at: Position | None = None  # If the list goes on.
    count: int = 0
    totals: Json = {}
    versions: list[Json] = []
    groups: list[tuple[str, int, float, float, float, str]] = []
    rollouts: list[Rollout] = []


class Explorer:
    def __init__(
        self,
        read: Callable[[Query], Awaitable[Found]],
        vocabulary: Callable[[], Vocabulary],
        store: Path,
        *,
        write: bool,
    ) -> None:
        self._read = read
        self._vocabulary = vocabulary
        self._path = store.with_suffix(".catalog")
        self._write = write
        self._catalog: Catalog | None = None
        self._in_use = asyncio.Lock()
        self._background = Background()
        self._updates = Coalesced(self._update, self._background)
        self._pending = 0

    async def close(self) -> None:
        async with self._in_use:
            await self._background.close()
            if self._catalog:
                self._catalog.close()

    async def _with_catalog(self, work: Callable[[Catalog], T]) -> T:
        async with self._in_use:
            if self._catalog is None:
                self._catalog = await asyncio.to_thread(Catalog, self._path, write=self._write)
            return await asyncio.to_thread(work, self._catalog)

    async def _update(self) -> None:
        changes = dict((await self._read(Changes())).changes)
        outdated = await self._with_catalog(lambda catalog: catalog.outdated(changes))
        self._pending = len(outdated)
        try:
            while outdated:
                found = await self._read(Named(outdated[: -READ_AT_ONCE - 1 : -1], some=True))
                summaries = (summarise(rollout, self._vocabulary()) for rollout in found.rollouts)
                await self._with_catalog(lambda catalog: catalog.add(summaries, changes))  # noqa: B023
                del outdated[-found.taken :]
                self._pending = len(outdated)
        finally:
            self._pending = 0

    async def answer(self, question: Question) -> Answer:
        if isinstance(question, Whole):
            found = await self._read(Named(question.ids))
            return Answer(rollouts=[rollout.unlinked() for rollout in found.rollouts])
        update = self._updates.request()
        is_far_behind = self._pending > 100 * READ_AT_ONCE
        await asyncio.wait([update], timeout=0 if is_far_behind else PATIENCE_SECONDS)
        pending = 0 if update.done() else max(self._pending, 1)
        if update.done():
            update.result()
        match question:
            case Totals():
                return Answer(pending, totals=await self._with_catalog(Catalog.totals))
            case Health():
                versions = await self._with_catalog(Catalog.by_version)
                return Answer(pending, versions=versions, groups=await self._with_catalog(Catalog.groups))
        answer = Answer(pending, count=await self._with_catalog(lambda catalog: catalog.count(question.wanted)))
        if question.text:
            await self._search_texts(question, answer)
            return answer
        listed = await self._listed(question, question.after, question.limit + 1)
        answer.listed = listed[: question.limit]
        if len(listed) > question.limit:
            answer.stopped_at = answer.listed[-1][0]
        return answer

    async def _listed(
        self, asked: RolloutList, after: Position | None, limit: int, name: str = ""
    ) -> list[tuple[Position, Json]]:
        return await self._with_catalog(lambda catalog: catalog.listed(asked.wanted, asked.order, after, limit, name))

    async def _search_texts(self, search: RolloutList, answer: Answer) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        if search.after is None:
            answer.named = [row for _, row in await self._listed(search, None, search.limit, search.text.strip())]
        candidates = await self._listed(search, search.after, 16 * READ_AT_ONCE)
        answer.stopped_at = candidates[-1][0] if len(candidates) == 16 * READ_AT_ONCE else None
        while candidates:
            found = await self._read(Named([rollout for (_, rollout), _ in candidates[:READ_AT_ONCE]], some=True))
            hits = await asyncio.to_thread(_mentioning, found.rollouts, search.text.lower(), self._vocabulary())
            seen, candidates = candidates[: found.taken], candidates[found.taken :]
            answer.listed += [(position, row) for position, row in seen if position[1] in hits]
            if len(answer.listed) > search.limit:
                del answer.listed[search.limit :]
                answer.stopped_at = answer.listed[-1][0]
                return
            if candidates and (answer.named or time.monotonic() > deadline):
                answer.stopped_at = seen[-1][0]
                return


def _mentioning(rollouts: list[Rollout], needle: str, vocabulary: Vocabulary) -> set[int]:
    def mentions(rollout: Rollout) -> bool:
        if needle in f"{rollout.id:x} {rollout.session} {rollout.labels.group_id or ''}".lower():
            return True
        own = b"".join(turn.own_context + turn.sampled for turn in rollout.turns.values())
        return needle in vocabulary.decode(unpack_ids(own)).lower()

    return {rollout.id for rollout in rollouts if mentions(rollout)}
