"""Finding the turn that a prompt continues, and the ids to send.

The known start of a prompt gets the ids that were recorded for it. Only the rest is tokenized, or parsed.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from radix import experts
from radix.cached import CachedRollout
from radix.index import Match, Search, not_continued
from radix.pending import PendingTurn
from radix.spelling import spell_ids, spell_packed
from radix.turn import ID_BYTES, Path, PromptText
from slime_router.errors import RouterError
from slime_router.fleet.placement import Affinity, Place
from slime_router.generation import ChatPrompt, GenerationRequest, IdsPrompt, TextPrompt
from slime_router.ledger.ledger import Ledger
from slime_router.pacing import Pacer
from slime_router.rollout.conversation import Composed, Conversation
from slime_router.rollout.output import Output
from slime_router.rollout.served_model import ServedModel
from slime_router.text.ids import parse_ids, parse_many_ids
from slime_router.text.model import Model

EMPTY_PROMPT = "the prompt is empty: its text has no tokens"


@dataclass(slots=True)
class Prepared:
    """A prompt that is ready to be sent. It holds all that is needed of its ancestors, which may be deleted."""

    pending: PendingTurn
    model: Model
    ids: list[bytes]  # What the worker gets: pieces that join to what `spell_ids` writes.
    text: str | None = None  # Sent instead, when the worker's media processor must be the first to read it.
    conversation: Conversation | None = None
    cached_tokens: int = 0  # Of its new text, which an earlier prompt had too.
    known_experts: int = 0  # For how many positions the routed experts are recorded already,
    ancestors: Path = field(default_factory=list)  # and the turns that hold them.

    @property
    def affinity(self) -> Affinity:
        pending = self.pending
        rollout = pending.rollout.session or str(pending.rollout.id)
        as_text = pending.prompt_text is not None
        if pending.parent is None:
            return Affinity(rollout, first_prompt=hash(pending.context), as_text=as_text)
        return Affinity(rollout, Place(pending.parent.turn.worker, pending.parent.turn.rank), as_text=as_text)

    def new_output(self, request: GenerationRequest) -> Output:
        parser = self.conversation.parser if self.conversation else None
        return Output(request, self.model, self.pending.length, parser)


class Preparer:
    def __init__(self, ledger: Ledger, served: ServedModel, pacer: Pacer) -> None:
        self._ledger = ledger
        self._cache = ledger.cache
        self._served = served
        self._pacer = pacer

    @asynccontextmanager
    async def prepare(self, request: GenerationRequest) -> AsyncIterator[Prepared]:
        """The prompt's rollout stays in memory until the block ends."""
        async with AsyncExitStack() as stack:
            rollout = None
            if request.session:
                rollout = await stack.enter_async_context(self._ledger.hold(request.session, create=True))
            prepared = await self._prepare(request, rollout, stack)
            prepared.ids.append(prepared.pending.spelled_context)
            prepared.pending.judge_link(self._cache.vocabulary)
            yield prepared

    async def _prepare(
        self, request: GenerationRequest, rollout: CachedRollout | None, stack: AsyncExitStack
    ) -> Prepared:
        match request.prompt:
            case IdsPrompt(spelled):
                return await self._from_ids(request, spelled, rollout, stack)
            case TextPrompt(text):
                return await self._from_text(request, Composed(text), rollout, stack)
            case ChatPrompt() as chat:
                conversation = Conversation(chat, request, await self._served.chat_model(), self._cache)
                prepared = await self._from_text(request, conversation.compose(), rollout, stack)
                prepared.conversation = conversation
                return prepared
        raise AssertionError("the request has been prepared already")

    async def _from_ids(
        self, request: GenerationRequest, spelled: bytes, rollout: CachedRollout | None, stack: AsyncExitStack
    ) -> Prepared:
        model = self._served.model
        match = self._cache.by_ids.find_one(spelled, search_for(request))
        pending = stack.enter_context(self._cache.begin_turn(request.session, match, rollout))
        prepared = self._begin(request, pending, pending.spell_reused())
        rest = spelled
        if match:
            rest = spelled[match.end :]
            # The ids before these were checked when they were recorded, all but a reply's hidden tail.
            turn = match.cached.turn
            parse_ids(spell_ids(turn.sampled_ids(turn.shown.tokens, match.kept)), model.embedding_rows)
        pending.context = await parse_many_ids(rest, model.vocab_size, self._pacer)
        pending.spelled_context = rest.replace(b"-", b"")  # JSON allows `-0`.
        return prepared

    async def _from_text(
        self, request: GenerationRequest, prompt: Composed, rollout: CachedRollout | None, stack: AsyncExitStack
    ) -> Prepared:
        pending, rest = await self._link_text(request, prompt, rollout, stack)
        if request.media:
            prepared = self._begin(request, pending, [spell_packed(unexpanded_ids(pending.path()))])
        else:
            prepared = self._begin(request, pending, pending.spell_reused())
        tokenizer = self._served.tokenizer
        if pending.parent:
            pending.context = await tokenizer.after(rest)
        else:
            pending.context, prepared.cached_tokens = await tokenizer.prompt(rest.decode())
            if request.media:
                prepared.text = rest.decode()
        if not pending.length:
            raise RouterError(EMPTY_PROMPT)
        await self._pacer.go_on(len(pending.context))
        pending.spelled_context = spell_packed(pending.context)
        vocab_size = self._served.model.vocab_size
        if len(self._cache.vocabulary.pieces) > vocab_size:  # The tokenizer has tokens that the model lacks.
            await parse_many_ids(pending.spelled_context, vocab_size, self._pacer)
        return prepared

    async def _link_text(
        self, request: GenerationRequest, prompt: Composed, rollout: CachedRollout | None, stack: AsyncExitStack
    ) -> tuple[PendingTurn, bytes]:
        """A turn that holds the known start of the text, and the rest of it."""
        cache, text = self._cache, prompt.text.encode()
        if prompt.match:
            pending = stack.enter_context(cache.begin_turn(request.session, prompt.match))
            pending.prompt_text = PromptText(after_reply=True, text=text)
            return pending, text[prompt.match.end :]

        key = cache.vocabulary.key(text)
        with cache.decoding_for(key, request.session) as steps:
            await self._pacer.run(steps)
            match = cache.by_text.find_one(key, search_for(request))
            pending = stack.enter_context(cache.begin_turn(request.session, match, rollout or prompt.expected_rollout))
        pending.fork = prompt.fork_after(match)
        if match is None:
            pending.prompt_text = PromptText(after_reply=False, text=key)
            return pending, text
        pending.prompt_text = _text_after(match, key)
        return pending, key[match.end :]

    def _begin(self, request: GenerationRequest, pending: PendingTurn, reused: list[bytes]) -> Prepared:
        prepared = Prepared(pending, self._served.model, reused)
        if pending.parent and request.experts_start is not None and not request.media:
            prepared.known_experts = experts.known_rows(pending.parent.turn, pending.kept)
            prepared.ancestors = pending.path()
        return prepared

    async def check(self, prompt: TextPrompt | IdsPrompt) -> None:
        """For a prompt that is passed on as it is. An empty one, or an unknown id, would kill the worker."""
        if isinstance(prompt, IdsPrompt):
            await parse_many_ids(prompt.spelled, self._served.model.vocab_size, self._pacer)
            return
        ids, _ = await self._served.tokenizer.prompt(prompt.text)
        if not ids:
            raise RouterError(EMPTY_PROMPT)


def search_for(request: GenerationRequest) -> Search:
    return Search(request.session, request.adapter, request.media, prefer=not_continued)


def _text_after(match: Match, key: bytes) -> PromptText:
    entry = match.cached.in_text
    assert entry is not None
    anchor = entry.reply_end if match.after_reply else entry.prompt_end
    return PromptText(match.after_reply, key[anchor.depth :])


def unexpanded_ids(path: Path) -> bytes:
    """A path's ids with each media placeholder written once, since the worker expands it on every request."""
    return b"".join((turn.unexpanded or turn.context) + turn.sampled[: kept * ID_BYTES] for turn, kept in path)
