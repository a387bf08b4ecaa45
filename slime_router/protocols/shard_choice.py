"""Which shard has a rollout without a session.

Every turn of such a rollout begins with its first prompt, so its home is a hash of the prompt up to where the chat
template opens the first reply. Shard 0 has the rest: prompts without that mark, those that came in a batch, and those
from before the shards were changed. So a prompt that holds a reply which its home does not know is looked for there.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from radix.index import Search, not_continued
from radix.spelling import spell_ids
from radix.turn import unpack_ids
from slime_router.core.errors import RouterError
from slime_router.core.request import ChatPrompt, GenerationRequest, IdsPrompt, TextPrompt
from slime_router.core.sharding import shard_of
from slime_router.generate.pipeline import Pipeline
from slime_router.models.ids import parse_ids
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.rollouts import Rollouts
from slime_router.shards.operations import Sharded, on_chosen, on_first, on_live
from slime_router.shards.peers import Shards

FIRST_PIECE_BYTES = 8192
# The mark is looked for in this much of a text, or of spelled ids.
SEARCHED_BYTES = 2**21
# What a first prompt may have after the mark, without whitespace. Anything else may be a reply.
OPENINGS = ("", "<think>", "<think></think>", "</think>", "<|channel>thought<channel|>")


class PromptHash(NamedTuple):
    home: int
    has_reply: bool | None  # None if the prompt has no mark.


class PromptQuery(Struct):
    """A prompt's text or spelled ids, or the tags of a chat's replies."""

    text: str | None = None
    ids: bytes | None = None
    tags: list[bytes] = []
    adapter: str = ""
    media: tuple[str, ...] = ()


class ShardChooser(Sharded):
    def __init__(self, pipeline: Pipeline, rollouts: Rollouts, shards: Shards) -> None:
        super().__init__(shards)
        self._rollouts = rollouts
        self._pipeline = pipeline
        # Whether shard 0 may have rollouts that began without the mark. None until it has said.
        self._has_unmarked: bool | None = None
        if shards.index == 0:
            self._has_unmarked = rollouts.restored_any_without_session

    @on_live()
    async def _note_unmarked(self) -> None:
        self._has_unmarked = True

    @on_first
    async def _first_has_unmarked(self) -> bool:
        return bool(self._has_unmarked)

    async def _may_continue(self, request: GenerationRequest, handle: PromptHash) -> bool:
        """When a rollout that began unmarked gets its mark, that prompt looks like a first one, but is not."""
        if handle.has_reply is None:
            if self.shards.index == 0 and not self._has_unmarked:
                await self._note_unmarked()
            return False
        if handle.has_reply or isinstance(request.prompt, ChatPrompt):
            return handle.has_reply
        if self._has_unmarked is None:
            self._has_unmarked = await self._first_has_unmarked() or bool(self._has_unmarked)
        return self._has_unmarked

    async def next_shard(self, requests: Sequence[GenerationRequest], is_batch: bool) -> tuple[int, bool]:
        """Where a call goes from here, and whether that is final. If not, the home still has to look."""
        shards = self.shards
        owners = {shards.owner(request.session) for request in requests if request.session}
        unbegun = set()  # The homes of a batch's first prompts.
        for request in requests:
            if request.session:
                continue
            handle = await self._handle(request)
            if not is_batch and handle.home != shards.index:
                return handle.home, False
            if handle.has_reply is None and shards.index != 0:
                return 0, False
            owner = await self._owner(request, handle) if await self._may_continue(request, handle) else None
            if owner is not None or not is_batch:
                owners.add(handle.home if owner is None else owner)
            elif handle.home != 0:
                unbegun.add(handle.home)
            else:
                owners.add(0)
        if owners - {0} and unbegun - owners:  # Later, they would be looked for only at home and on shard 0.
            owners |= unbegun
        if len(owners) > 1:
            raise RouterError("the prompts of this batch belong to different shards: send them as separate requests")
        return next(iter(owners), 0), True

    async def _owner(self, request: GenerationRequest, handle: PromptHash) -> int | None:
        if handle.home == 0:
            return 0
        query = PromptQuery(adapter=request.adapter, media=request.media)
        match request.prompt:
            case TextPrompt(text):
                query.text = text
            case IdsPrompt(spelled):
                query.ids = spelled
            case ChatPrompt():
                query.tags = (await self._pipeline.policy.conversation(request)).possible_tags
        at_home, is_sure = await self._reach(handle.home, query)
        if is_sure:
            return handle.home
        elsewhere, _ = await self._reach(0, query)
        if elsewhere > at_home:
            return 0
        return handle.home if at_home else None

    @on_chosen
    async def _reach(self, query: PromptQuery) -> tuple[int, bool]:
        """How far this shard knows a prompt, and whether that ends in a whole reply which nobody has continued."""
        finder, forest = self._rollouts.finder, self._rollouts.forest
        if query.text is None and query.ids is None:
            with Pins(self._rollouts.cache) as pins:
                await finder.pin_tagged(query.tags, pins)
                known = max((place for place, tag in enumerate(query.tags, 1) if forest.tagged(tag)), default=0)
                return known, known == len(query.tags)
        index = forest.by_text if query.ids is None else forest.by_ids
        key = query.ids or forest.vocabulary.key((query.text or "").encode())
        with Pins(self._rollouts.cache) as pins:
            matches = await finder.find(index, key, Search("", query.adapter, query.media, not_continued), pins)
            if not matches:
                return 0, False
            return matches[0].end, matches[0].whole and matches[0].cached.leaf

    async def _handle(self, request: GenerationRequest) -> PromptHash:
        if isinstance(request.prompt, ChatPrompt):
            messages = request.prompt.messages
            task = next((message["content"] for message in messages if message["role"] == "user"), "")
            has_reply = any(message["role"] == "assistant" for message in messages)
            return PromptHash(shard_of(task, self.shards.count), has_reply)
        mark = await self._pipeline.served.reply_marker()
        if not mark:
            return PromptHash(0, has_reply=None)
        if isinstance(request.prompt, TextPrompt):
            text = request.prompt.text[:SEARCHED_BYTES]
        else:
            text = await self._decoded_up_to(mark, request.prompt.spelled)
        task, found, rest = text.partition(mark)
        if not found:
            return PromptHash(0, has_reply=None)
        task = self._rollouts.forest.vocabulary.key(task.encode()).decode().strip()
        return PromptHash(shard_of(task, self.shards.count), "".join(rest[:200].split()) not in OPENINGS)

    async def _decoded_up_to(self, mark: str, spelled: bytes) -> str:
        """The text of some ids, at least until a little after `mark`. Empty if they cannot have it."""
        model = self._pipeline.served.model
        vocabulary = model.encoder.vocabulary
        specials = [token for token in unpack_ids(model.encoder.encode(mark)) if token in vocabulary.specials]
        if specials and spell_ids(specials[-1:]) not in spelled:
            return ""
        text = b""
        start, size = 0, FIRST_PIECE_BYTES
        while start < min(len(spelled), SEARCHED_BYTES) and text.find(mark.encode(), 0, max(len(text) - 200, 0)) < 0:
            end = spelled.find(b",", start + size) + 1 or len(spelled)
            await self._pipeline.pacer.go_on(end - start)
            text += vocabulary.spell(unpack_ids(parse_ids(spelled[start:end], model.embedding_rows)))
            start, size = end, min(2 * size, self._pipeline.pacer.HEAVY_BYTES + 1)
        return text.decode(errors="replace")
