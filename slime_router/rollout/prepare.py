"""Finding the turn that a prompt continues, and the ids to send.

The known start of a prompt gets the ids that were recorded for it. Only the rest is tokenized, or parsed.
"""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace

import msgspec

from radix import experts
from radix.cached import CachedRollout, CachedTurn
from radix.clock import seconds
from radix.index import Index, Match, Search, not_continued
from radix.passed_over import passed_over
from radix.pending import PendingTurn
from radix.spelling import spell_ids, spell_packed
from radix.turn import ID_BYTES, NO_SETUP, Path, PromptText, unpack_ids
from slime_router.config import Config
from slime_router.errors import PromptTooLong, RouterError, StaleKey, WorkerError
from slime_router.fleet.admission import Seat
from slime_router.fleet.placement import Affinity, Place
from slime_router.generation import ChatPrompt, GenerationRequest, IdsPrompt, Sampling, TextPrompt
from slime_router.ledger.ledger import Ledger
from slime_router.pacing import Pacer
from slime_router.rollout.conversation import Composed, Conversation
from slime_router.rollout.output import Output
from slime_router.rollout.served_model import ServedModel
from slime_router.text.ids import parse_ids, parse_many_ids
from slime_router.text.model import Model

LONG_PROMPT = 2**16  # In bytes. A shorter one is not worth checking for size before it is tokenized.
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

    def seat(self, sampled: int, *, drains: bool) -> Seat:
        pending = self.pending

        def first_prompt() -> bytes:
            first = next(iter(pending.rollout.turns.values()), None)
            return first.turn.context if first else pending.context

        has_begun = bool(pending.rollout.turns or sampled)
        return Seat(pending.rollout.id, pending.length + sampled, first_prompt, has_begun, drains)

    @property
    def gap(self) -> float | None:
        """The time since its rollout's last reply. None for a first turn, and for one that resumes an aborted reply."""
        last = next(reversed(self.pending.rollout.turns.values()), None)
        if last is None or last.turn.finish == "abort":
            return None
        return time.time() - seconds(last.turn.id)

    def as_text(self) -> str:
        return self.model.encoder.vocabulary.decode(unpack_ids(parse_ids(b"".join(self.ids), 2**32)))

    def new_output(self, request: GenerationRequest) -> Output:
        parser = self.conversation.parser if self.conversation else None
        return Output(request, self.model, self.pending.length, parser)


class Preparer:
    def __init__(self, config: Config, ledger: Ledger, served: ServedModel, pacer: Pacer) -> None:
        self.config = config
        self.ledger = ledger
        self.served = served
        self.pacer = pacer

    @asynccontextmanager
    async def prepare(self, request: GenerationRequest) -> AsyncIterator[Prepared]:
        """The prompt's rollout stays in memory until the block ends."""
        async with AsyncExitStack() as held:
            preparation = _Preparation(self, request, held)
            try:
                yield await preparation.run()
            except (PromptTooLong, WorkerError) as error:
                if preparation.continued and error.status == 400:
                    self.ledger.flag(preparation.continued, "continuation_refused")
                raise

    async def conversation(self, request: GenerationRequest, history: str = "") -> Conversation:
        assert isinstance(request.prompt, ChatPrompt)
        model = await self.served.chat_model(with_tools=bool(request.prompt.tools))
        append = (history or self.config.history) == "append"
        return Conversation(request.prompt, request, model, self.ledger.cache, append=append)

    async def possible_tags(self, request: GenerationRequest) -> list[bytes]:
        return (await self.conversation(replace(request))).possible_tags

    async def check(self, prompt: TextPrompt | IdsPrompt) -> None:
        """For a prompt that is passed on as it is. An empty one, or an unknown id, would kill the worker."""
        if isinstance(prompt, IdsPrompt):
            await parse_many_ids(prompt.spelled, self.served.model.vocab_size, self.pacer)
            return
        ids, _ = await self.served.tokenizer.prompt(prompt.text)
        if not ids:
            raise RouterError(EMPTY_PROMPT)


class _Preparation:
    """Of one request. All that it pins goes into `held`."""

    def __init__(self, preparer: Preparer, request: GenerationRequest, held: AsyncExitStack) -> None:
        self._preparer = preparer
        self._ledger = preparer.ledger
        self._cache = preparer.ledger.cache
        self._served = preparer.served
        self._pacer = preparer.pacer
        self._request = request
        self._held = held
        self._rollout: CachedRollout | None = None  # The session's.
        self.continued: CachedTurn | None = None  # The turn that the prompt goes on from, even if as a fork.

    async def run(self) -> Prepared:
        request, setup = self._request, NO_SETUP
        if request.prompt_size > LONG_PROMPT:
            self._served.tokenizer.check_size(request.prompt_size, self._served.most_tokens)
        if request.session:
            self._rollout = await self._held.enter_async_context(self._ledger.hold(request.session, create=True))
            assert self._rollout is not None
            setup = self._rollout.setup
        if setup.key:
            request.sampling = Sampling(request.sampling.values | msgspec.json.decode(setup.sampling))
        match request.prompt:
            case IdsPrompt(spelled):
                prepared = await self._from_ids(spelled)
            case TextPrompt(text):
                prepared = await self._from_text(Composed(text))
            case _:
                prepared = await self._from_chat(await self._preparer.conversation(request, setup.history))
        prepared.ids.append(prepared.pending.spelled_context)
        prepared.pending.judge_link(self._cache.vocabulary)
        return prepared

    def _begin_turn(self, match: Match | None, expected: CachedRollout | None = None) -> PendingTurn:
        request, rollout = self._request, self._rollout
        if rollout is not None and rollout.replaced:  # While we waited.
            rollout = self._cache.sessions.get(request.session)
        if request.caller.key and (rollout is None or rollout.setup.key != request.caller.key):
            raise StaleKey
        if rollout is not None and rollout.finished and not rollout.dropped and not (match or expected):
            rollout = self._held.enter_context(self._ledger.begin_again(rollout))
        if match and not self.continued:
            self.continued = match.cached
        return self._held.enter_context(self._cache.begin_turn(request.session, match, rollout or expected))

    def _begin_after(self, index: Index, key: bytes, match: Match | None, prompt: Composed) -> PendingTurn:
        fork, expected = prompt.fork_after(match), prompt.expected_rollout
        if not fork and not prompt.is_chat:
            passed = passed_over(index, key, search_for(self._request), match, self._cache.vocabulary)
            if passed and not passed.cached.rollout.loading and (self._rollout or not passed.cached.rollout.finished):
                fork = passed.fork
                if fork == "edited":
                    expected = passed.cached.rollout
        pending = self._begin_turn(match, expected)
        if pending.rollout.turns or prompt.is_chat:
            pending.fork = fork
        return pending

    async def _from_ids(self, spelled: bytes) -> Prepared:
        model, index = self._served.model, self._cache.by_ids
        async with self._ledger.finder.find(index, spelled, search_for(self._request)) as matches:
            match = next(iter(matches), None)
            pending = self._begin_after(index, spelled, match, Composed(""))
        prepared = self._prepared(pending, pending.spell_reused())
        rest = spelled
        if match:
            rest = spelled[match.end :]
            # The ids before these were checked when they were recorded, all but a reply's hidden tail.
            turn = match.cached.turn
            parse_ids(spell_ids(turn.sampled_ids(turn.shown.tokens, match.kept)), model.embedding_rows)
        if not self._repeat_context(index, spelled, prepared):
            pending.context = await parse_many_ids(rest, model.vocab_size, self._pacer)
        pending.spelled_context = rest.replace(b"-", b"")  # JSON allows `-0`.
        return prepared

    def _repeat_context(self, index: Index, key: bytes, prepared: Prepared) -> bool:
        """Take the context of an earlier turn that went on from the same parent with the very same prompt."""
        pending = prepared.pending
        if pending.parent is None or pending.parent.continuations == 1 or self._request.media:
            return False
        twin = index.with_prompt(key, search_for(self._request))
        if twin is None or twin.parent is not pending.parent or twin.turn.kept != pending.kept:
            return False
        if self._request.as_text and not twin.as_text:  # Its ids need not be those that the text would get.
            return False
        pending.context = twin.turn.context
        prepared.cached_tokens = len(pending.context) // ID_BYTES
        return True

    async def _from_chat(self, conversation: Conversation) -> Prepared:
        if not self._request.session:
            await self._ledger.finder.recall(conversation.possible_tags, self._held)
        prompt = conversation.compose()
        if prompt.expected_rollout:
            self._held.enter_context(self._cache.pinned(prompt.expected_rollout))
            self.continued = prompt.expected
        prepared = await self._from_text(prompt)
        prepared.conversation = conversation
        return prepared

    async def _from_text(self, prompt: Composed) -> Prepared:
        request, tokenizer = self._request, self._served.tokenizer
        pending, key, rest = await self._link_text(prompt)
        reused = [spell_packed(unexpanded_ids(pending.path()))] if request.media else pending.spell_reused()
        prepared = self._prepared(pending, reused)
        if len(rest) > LONG_PROMPT:
            await tokenizer.check_fit(rest, pending.reused, self._served.most_tokens)
        if pending.parent is None:
            pending.context, prepared.cached_tokens = await tokenizer.prompt(rest.decode())
            if request.media:
                prepared.text = rest.decode()
        elif not (key and self._repeat_context(self._cache.by_text, key, prepared)):
            pending.context = await tokenizer.after(rest)
        if not pending.length:
            raise RouterError(EMPTY_PROMPT)
        await self._pacer.go_on(len(pending.context))
        pending.spelled_context = spell_packed(pending.context)
        vocab_size = self._served.model.vocab_size
        if len(self._cache.vocabulary.pieces) > vocab_size:  # The tokenizer has tokens that the model lacks.
            await parse_many_ids(pending.spelled_context, vocab_size, self._pacer)
        return prepared

    async def _link_text(self, prompt: Composed) -> tuple[PendingTurn, bytes, bytes]:
        """A turn that holds the known start of the text; the whole text as a key, if that is at hand; and the rest."""
        cache, text = self._cache, prompt.text.encode()
        if prompt.match:
            pending = self._begin_turn(prompt.match)
            pending.prompt_text = PromptText(after_reply=True, text=text)
            return pending, b"", text[prompt.match.end :]

        key = cache.vocabulary.key(text)
        async with self._ledger.finder.find(cache.by_text, key, search_for(self._request)) as matches:
            match = next(iter(matches), None)
            pending = self._begin_after(cache.by_text, key, match, prompt)
            pending.prompt_text = _text_after(match, key) if match else PromptText(after_reply=False, text=key)
        return pending, key, key[match.end :] if match else text

    def _prepared(self, pending: PendingTurn, reused: list[bytes]) -> Prepared:
        prepared = Prepared(pending, self._served.model, reused)
        if pending.parent and self._request.experts_start is not None and not self._request.media:
            prepared.known_experts = experts.known_rows(pending.parent.turn, pending.kept)
            prepared.ancestors = pending.path()
        return prepared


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
