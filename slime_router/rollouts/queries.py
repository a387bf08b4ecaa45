"""Reading many rollouts from the stores of all shards, whether of a running router or of a data folder."""

from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from radix.spelling import Vocabulary
from slime_router.core.errors import RouterError
from slime_router.core.versions import Age, Versions, Weights
from slime_router.rollouts.filters import Filter
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.store.database import Database
from slime_router.rollouts.store.log import Entry
from slime_router.rollouts.store.reader import StoreReader
from slime_router.shards.operations import Sharded, on_every, on_owner, on_owner_or_every
from slime_router.shards.peers import Shards

# A batch of rollouts ends once it has this much, so that the rows made of it take a few megabytes.
BATCH_BYTES = 2**22 // 5
NEVER = 2**63 - 1


class Batch(Struct):
    """The rollouts that one shard has read."""

    unlinked: list[Rollout] = []
    taken: int = 0  # How many of the ids that were asked for it has dealt with.
    is_last: bool = True
    too_old: frozenset[Weights] = frozenset()  # Each shard judges its own, since it has seen its own versions.

    def rollouts(self) -> list[Rollout]:
        return [rollout.linked() for rollout in self.unlinked]


class LogBatch(NamedTuple):
    entries: list[Entry]
    is_last: bool
    settled: int  # No entry up to this stamp is still to come.


def read_batch(database: Database, ids: list[int], most_bytes: int = BATCH_BYTES, with_experts: bool = False) -> Batch:
    """The first of these rollouts, until they fill `most_bytes`. Ids that the store lacks are passed over."""
    batch, size = Batch(), 0
    for rollout_id in ids:
        if size > most_bytes:
            batch.is_last = False
            break
        batch.taken += 1
        rollout = database.rollout(rollout_id, with_experts=with_experts)
        if rollout is not None:
            batch.unlinked.append(rollout.unlinked())
            turns = rollout.turns.values()
            size += sum(len(turn.own_context) + len(turn.sampled) + len(turn.experts) for turn in turns)
            size += sum(len(scores.top_ids) for scores in rollout.scores.values())
    return batch


class Queries(Sharded, ABC):
    def __init__(self, shards: Shards, reader: StoreReader) -> None:
        super().__init__(shards)
        self.reader = reader

    @abstractmethod
    async def vocabulary(self) -> Vocabulary: ...

    @abstractmethod
    async def versions(self, age: Age | None = None) -> Versions:
        """The weight versions that this shard has seen, up to date enough to judge an `age` by."""

    def settled(self) -> int:
        """A stamp up to which every entry of this shard's log can be read."""
        return NEVER

    async def _batch(self, ids: list[int], wanted: Filter) -> Batch:
        age = wanted.age
        versions = await self.versions(age) if age else None
        batch = await self.reader.run(partial(read_batch, ids=ids, with_experts=wanted.routed_experts))
        if age and versions:
            turns = (turn for rollout in batch.unlinked for turn in rollout.turns.values())
            seen = {Weights.of(span) for turn in turns for span in turn.spans}
            batch.too_old = frozenset(weights for weights in seen if versions.is_too_old(weights, age))
        return batch

    @on_owner_or_every
    async def listing(self, session: str | None, first_id: int, limit: int, wanted: Filter) -> Batch:
        """Rollouts in order of id."""
        if session:
            ids = [rollout for rollout in await self.ids_of(session) if rollout >= first_id][:limit]
        else:
            ids = await self.reader.run(lambda database: database.ids_from(first_id, limit))
        batch = await self._batch(ids, wanted)
        batch.is_last &= len(ids) < limit
        return batch

    @on_owner_or_every
    async def named(self, session: str | None, ids: list[int], wanted: Filter) -> Batch:
        return await self._batch(ids, wanted)

    @on_owner
    async def ids_of(self, session: str) -> list[int]:
        return await self.reader.run(lambda database: database.rollouts_of(session))

    @on_every
    async def logged(self, offsets: dict[int, int], limit: int) -> LogBatch:
        """The log's entries after a stamp, which `offsets` has for each shard."""
        settled, after = self.settled(), offsets.get(self.shards.index, 0)
        entries = await self.reader.run(lambda database: database.log.after(after, limit))
        return LogBatch(entries, len(entries) < limit, settled)

    async def image(self, digest: str) -> bytes:
        found = next(filter(None, await self._image(digest)), None)
        if found is None:
            why = "the router could not read it, its rollout is gone, or an older release recorded it"
            raise RouterError(f"the store has no image {digest!r:.80}: {why}", 404)
        return found

    @on_every
    async def _image(self, digest: str) -> bytes | None:
        return await self.reader.run(lambda database: database.images.get(digest))
