"""Answering the viewer's questions about one shard, or one file of a data folder.

Nothing is done for the viewer until someone opens it. From then on each question brings the catalog up to date.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec import Struct

from radix.clock import seconds, stamp_at
from radix.spelling import Vocabulary
from radix.turn import unpack_ids
from slime_router.errors import RouterError
from slime_router.export.folder import COMMIT_SECONDS
from slime_router.generation import Json
from slime_router.rollouts.groups.views import Look, Seen
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.queries import Changes, Found, Named, Query
from slime_router.rollouts.store.sqlite import StoreError
from slime_router.tasks import Background, Coalesced
from slime_router.versions import SavedVersions, Versions
from slime_router.viewer.catalog import Catalog
from slime_router.viewer.health import Sums
from slime_router.viewer.search import Position, Search
from slime_router.viewer.summary import summarise

logger = logging.getLogger(__name__)
T = TypeVar("T")

PAGE_ROLLOUTS = 50
READ_AT_ONCE = 256
GROUPED_AT_ONCE = 4096
# A question waits this long for the catalog, and a search of texts goes on for this long. The page then asks again.
PATIENCE_SECONDS = 1.5


class RolloutList(Struct, tag=True):
    search: Search
    after: Position | None = None
    limit: int = PAGE_ROLLOUTS


class Totals(Struct, tag=True):
    pass


class Health(Struct, tag=True):
    search: Search


class Whole(Struct, tag=True):
    ids: list[int]


Question = RolloutList | Totals | Health | Whole


class Answer(Struct):
    pending: int = 0  # Rollouts that the catalog does not have yet.
    is_missing: bool = False  # Its shard gave none.
    listed: list[tuple[Position, Json]] = []
    named: list[Json] = []  # Those whose name is the very text that is searched for.
    stopped_at: Position | None = None  # If the list goes on.
    count: int = 0
    sums: Sums = Sums([], [])
    rollouts: list[Rollout] = []


class Source(NamedTuple):
    read: Callable[[Query], Awaitable[Found]]
    look: Callable[[Look], Awaitable[Seen]]
    versions: Callable[[], Awaitable[SavedVersions | None]]
    vocabulary: Callable[[], Vocabulary]


class Explorer:
    def __init__(self, source: Source, store: Path, *, write: bool) -> None:
        self._source = source
        self._path: Path | None = store.with_suffix(".catalog")
        self._write = write
        self._catalog: Catalog | None = None
        self._in_use = asyncio.Lock()
        self._background = Background()
        self._updates = Coalesced(self._update, self._background)
        self._groupings = Coalesced(self._group, self._background)
        self._pending = 0
        self._complete_before = 0  # The catalog has every record with an earlier stamp.

    async def close(self) -> None:
        async with self._in_use:
            await self._background.close()
            if self._catalog:
                self._catalog.close()

    async def _with_catalog(self, work: Callable[[Catalog], T]) -> T:
        async with self._in_use:
            if self._catalog is None:
                self._catalog = await asyncio.to_thread(Catalog, self._path, write=self._write)
            try:
                return await asyncio.to_thread(work, self._catalog)
            except StoreError:  # As on a full disk. The next question gets a copy in memory.
                self._catalog.close()
                self._catalog, self._write, self._complete_before = None, False, 0
                raise

    async def _outdated(self, since: int) -> tuple[dict[int, int], list[int]]:
        found = await self._source.read(Changes(since))
        changes = dict(found.changes)
        outdated = await self._with_catalog(lambda catalog: catalog.outdated(changes, found.count))
        return await self._outdated(0) if outdated is None else (changes, outdated)

    async def _update(self) -> None:
        changes, outdated = await self._outdated(self._complete_before)
        self._pending = len(outdated)
        try:
            versions = Versions(await self._source.versions()) if outdated else Versions()
            while outdated:
                found = await self._source.read(Named(outdated[: -READ_AT_ONCE - 1 : -1], some=True))
                summaries = (summarise(one, versions, self._source.vocabulary()) for one in found.rollouts)
                await self._with_catalog(partial(Catalog.add, summaries=summaries, changes=changes))
                del outdated[-found.taken :]
                self._pending = len(outdated)
        finally:
            self._pending = 0
        if changes:
            self._complete_before = stamp_at(seconds(max(changes.values())) - COMMIT_SECONDS)

    async def _group(self) -> None:
        await asyncio.shield(self._updates.request())
        try:
            ungrouped = await self._with_catalog(Catalog.ungrouped)
            for first in range(0, len(ungrouped), GROUPED_AT_ONCE):
                some = ungrouped[first : first + GROUPED_AT_ONCE]
                group_of = dict.fromkeys(some, 0) | (await self._source.look(Look(rollouts=some))).group_of
                await self._with_catalog(partial(Catalog.set_groups, group_of=group_of))
        except RouterError as error:  # The page says so, since it asks about groups too.
            logger.debug("the viewer cannot learn the groups: %s", error)

    async def answer(self, question: Question) -> Answer:
        if isinstance(question, Whole):
            found = await self._source.read(Named(question.ids))
            return Answer(rollouts=[rollout.unlinked() for rollout in found.rollouts])
        update = (self._groupings if isinstance(question, Health) else self._updates).request()
        is_far_behind = self._pending > 100 * READ_AT_ONCE
        await asyncio.wait([update], timeout=0 if is_far_behind else PATIENCE_SECONDS)
        pending = 0 if update.done() else max(self._pending, 1)
        if update.done():
            update.result()
        match question:
            case Totals():
                return Answer(pending, sums=Sums(await self._with_catalog(Catalog.versions), []))
            case Health(search):
                return Answer(pending, sums=await self._with_catalog(lambda catalog: catalog.sums(search)))
        answer = Answer(pending, count=await self._with_catalog(lambda catalog: catalog.count(question.search)))
        if question.search.text:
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
        return await self._with_catalog(lambda catalog: catalog.listed(asked.search, after, limit, name))

    async def _search_texts(self, asked: RolloutList, answer: Answer) -> None:
        deadline, text = time.monotonic() + PATIENCE_SECONDS, asked.search.text
        if asked.after is None:
            answer.named = [row for _, row in await self._listed(asked, None, asked.limit, text)]
        candidates = await self._listed(asked, asked.after, 16 * READ_AT_ONCE)
        answer.stopped_at = candidates[-1][0] if len(candidates) == 16 * READ_AT_ONCE else None
        while candidates:
            found = await self._source.read(
                Named([rollout for (_, rollout), _ in candidates[:READ_AT_ONCE]], some=True)
            )
            hits = await asyncio.to_thread(_mentioning, found.rollouts, text.lower(), self._source.vocabulary())
            seen, candidates = candidates[: found.taken], candidates[found.taken :]
            answer.listed += [(position, row) for position, row in seen if position[1] in hits]
            if len(answer.listed) > asked.limit:
                del answer.listed[asked.limit :]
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
