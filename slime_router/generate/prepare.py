"""Finding the turn that a prompt continues, and the ids to send.

The known start of a prompt gets the ids that were recorded for it. Only the rest is tokenized, or parsed.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from msgspec import structs

from radix import experts
from radix.index import Index, Match, Search, not_continued
from radix.passed_over import passed_over
from radix.pending import PendingTurn
from radix.spelling import spell_ids, spell_packed
from radix.trajectory import unexpanded_ids
from radix.tree import CachedTurn, Tree
from radix.turn import ID_BYTES, PromptText
from slime_router.config import Config
from slime_router.errors import PromptTooLong, RouterError, StaleKey, WorkerError, is_overflow
from slime_router.generate.prepared import Prepared
from slime_router.generate.resolve import resolve
from slime_router.generate.served_model import ServedModel
from slime_router.generation import ChatPrompt, GenerationRequest, IdsPrompt, TextPrompt
from slime_router.pacing import Pacer
from slime_router.rollouts.model import Rollout, State, rollout_of
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.sessions import begin_again
from slime_router.rollouts.store.sqlite import StoreError
from slime_router.rollouts.turns import Turns
from slime_router.text.conversation import Composed, Conversation
from slime_router.text.ids import parse_ids, parse_many_ids
from slime_router.text.templated import read_back

LONG_PROMPT = 2**16  # In bytes. A shorter one is not worth checking for size before it is tokenized.
EMPTY_PROMPT = "the prompt is empty: its text has no tokens"


class Preparer:
    def __init__(self, config: Config, rollouts: Rollouts, turns: Turns, served: ServedModel, pacer: Pacer) -> None:
        self.config = config
        self.rollouts = rollouts
        self.turns = turns
        self.served = served
        self.pacer = pacer

    @asynccontextmanager
    async def prepare(self, request: GenerationRequest) -> AsyncIterator[Prepared]:
        """The prompt's rollout stays in memory until the block ends. An error in the block is noted in that rollout."""
        async with AsyncExitStack() as held:
            preparation = _Preparation(self, request, held)
            is_scoring = request.is_scoring
            del request
            try:
                yield await preparation.run()
            except RouterError as error:
                if not is_scoring:
                    with suppress(StoreError):  # It is logged, and the client needs the first error.
                        await self._note(error, preparation.rollout, preparation.continued)
                raise

    async def _note(self, error: RouterError, rollout: Rollout | None, continued: CachedTurn | None) -> None:
        if continued and isinstance(error, PromptTooLong | WorkerError) and error.status == 400:
            await self.turns.flag(continued, "continuation_refused")
        if rollout and is_overflow(error):
            await self.turns.note_setback(rollout, "overflow")
        elif rollout and error.status >= 500:
            await self.turns.note_setback(rollout, "infrastructure")

    async def conversation(self, request: GenerationRequest, rollout: Rollout | None = None) -> Conversation:
        """`rollout` is its session's."""
        assert isinstance(request.prompt, ChatPrompt)
        model = await self.served.chat_model(with_tools=bool(request.prompt.tools))
        if rollout and rollout.setup.templated_prompt:
            request = structs.replace(request, prompt=read_back(request.prompt, model.template))
        history = (rollout and rollout.setup.history) or self.config.history
        return Conversation(request, model, self.rollouts.forest, rollout, append=history == "append")

    async def possible_tags(self, request: GenerationRequest) -> list[bytes]:
        return (await self.conversation(request)).possible_tags

    async def check(self, prompt: TextPrompt | IdsPrompt, served: ServedModel) -> None:
        """For a prompt that is passed on as it is. An empty one, or an unknown id, would kill the worker."""
        if isinstance(prompt, IdsPrompt):
            await parse_many_ids(prompt.spelled, served.model.vocab_size, self.pacer)
            return
        ids, _ = await served.tokenizer.prompt(prompt.text)
        if not ids:
            raise RouterError(EMPTY_PROMPT)


class _Preparation:
    """Of one request. All that it pins goes into `held`."""

    def __init__(self, preparer: Preparer, request: GenerationRequest, held: AsyncExitStack) -> None:
        self._preparer = preparer
        self._rollouts = preparer.rollouts
        self._cache = preparer.rollouts.cache
        self._forest = preparer.rollouts.forest
        self._served = preparer.served
        self._pacer = preparer.pacer
        self._request = request
        self._held = held
        self.rollout: Rollout | None = None  # At first the session's, and then the turn's own.
        self.continued: CachedTurn | None = None  # The turn that the prompt goes on from, even if as a fork.

    async def run(self) -> Prepared:
        if self._request.session:
            await self._enter_session()
        if self._request.prompt_size > LONG_PROMPT:
            self._served.tokenizer.check_size(self._request.prompt_size, self._served.most_tokens)
        match self._request.prompt:
            case IdsPrompt(spelled):
                prepared = await self._from_ids(spelled)
            case TextPrompt(text):
                prepared = await self._from_text(Composed(text))
            case _:
                prepared = await self._from_chat(await self._preparer.conversation(self._request, self.rollout))
        if self._request.media and prepared.rollout.setup.teacher:
            raise RouterError("this session has a teacher, which cannot be shown images or other media")
        prepared.request = self._request = self._request.without_prompt()
        prepared.ids.append(prepared.pending.spelled_context)
        prepared.pending.judge_link(self._forest.vocabulary)
        if not prepared.request.is_scoring:
            await self._rollouts.retention.require_room(is_new=not prepared.rollout.changed)
        _bound_response(prepared)
        return prepared

    async def _enter_session(self) -> None:
        rollout = await self._held.enter_async_context(self._rollouts.hold(self._request.session, create=True))
        assert rollout is not None
        if rollout.was_opened:
            if self._request.caller.is_restricted:
                raise RouterError("this session was opened by a trainer, so it takes its own key or --admin-key", 403)
            self._request = resolve(self._request, rollout.setup)
        self.rollout = rollout

    def _begin_turn(self, match: Match | None, expected: Tree | None = None) -> PendingTurn:
        request, rollout = self._request, self.rollout
        if rollout is not None:  # It may have been replaced while we waited.
            rollout = self._cache.sessions.get(request.session, rollout)
        if request.caller.key and (rollout is None or rollout.is_cut_off or rollout.setup.key != request.caller.key):
            raise StaleKey
        if rollout is not None and rollout.state is State.DELETED:
            raise _has_ended(rollout)
        if rollout is not None and rollout.finished:
            if rollout.setup.owner or (rollout.was_opened and (match or expected)):
                raise _has_ended(rollout)
            rollout = self._held.enter_context(begin_again(self._rollouts, rollout))
        if match and not self.continued:
            self.continued = match.cached
        if rollout is None and expected and not expected.finished:
            rollout = rollout_of(expected)
        self.rollout, pending = self._held.enter_context(self._preparer.turns.begin(request.session, match, rollout))
        return pending

    def _begin_after(self, index: Index, key: bytes, match: Match | None, prompt: Composed) -> PendingTurn:
        fork, expected = prompt.fork_after(match), prompt.expected_tree
        if not fork and not prompt.is_chat:
            passed = passed_over(index, key, search_for(self._request), match, self._forest.vocabulary)
            tree = passed.cached.tree if passed else None
            if passed and tree and tree.indexing != "loading" and (self.rollout or not tree.finished):
                fork = passed.fork
                if fork == "edited":
                    expected = tree
        pending = self._begin_turn(match, expected)
        if pending.tree.turns or prompt.is_chat:
            pending.fork = fork
        return pending

    async def _from_ids(self, spelled: bytes) -> Prepared:
        model, index = self._served.model, self._forest.by_ids
        async with self._rollouts.finder.find(index, spelled, search_for(self._request)) as matches:
            match = None if self._request.is_scoring else next(iter(matches), None)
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
        same = index.with_prompt(key, search_for(self._request))
        if same is None or same.parent is not pending.parent or same.turn.kept != pending.kept:
            return False
        if self._request.as_text and not same.as_text:  # Its ids need not be those that the text would get.
            return False
        pending.context = same.turn.context
        prepared.cached_tokens = len(pending.context) // ID_BYTES
        return True

    async def _from_chat(self, conversation: Conversation) -> Prepared:
        if not self._request.session:
            await self._rollouts.finder.recall(conversation.possible_tags, self._held)
        prompt = conversation.compose()
        self._request = conversation.resolved(self._request)
        if prompt.expected_tree:
            self._held.enter_context(self._cache.pinned(rollout_of(prompt.expected_tree)))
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
        elif not (key and self._repeat_context(self._forest.by_text, key, prepared)):
            pending.context = await tokenizer.after(rest)
        if not pending.length:
            raise RouterError(EMPTY_PROMPT)
        await self._pacer.go_on(len(pending.context))
        pending.spelled_context = spell_packed(pending.context)
        vocab_size = self._served.model.vocab_size
        if len(self._forest.vocabulary.pieces) > vocab_size:  # The tokenizer has tokens that the model lacks.
            await parse_many_ids(pending.spelled_context, vocab_size, self._pacer)
        return prepared

    async def _link_text(self, prompt: Composed) -> tuple[PendingTurn, bytes, bytes]:
        """A turn that holds the known start of the text; the whole text as a key, if that is at hand; and the rest."""
        forest, text = self._forest, prompt.text.encode()
        if prompt.match:
            pending = self._begin_turn(prompt.match)
            pending.fork = prompt.fork_after(prompt.match)
            pending.prompt_text = PromptText(after_reply=True, text=text)
            return pending, b"", text[prompt.match.end :]

        key = forest.vocabulary.key(text)
        async with self._rollouts.finder.find(forest.by_text, key, search_for(self._request)) as matches:
            match = next(iter(matches), None)
            pending = self._begin_after(forest.by_text, key, match, prompt)
            pending.prompt_text = _text_after(match, key) if match else PromptText(after_reply=False, text=key)
        return pending, key, key[match.end :] if match else text

    def _prepared(self, pending: PendingTurn, reused: list[bytes]) -> Prepared:
        assert self.rollout is not None
        prepared = Prepared(self._request, self.rollout, pending, self._served.model, reused)
        if pending.parent and self._request.experts_start is not None and not self._request.media:
            prepared.known_experts = experts.known_rows(pending.parent.turn, pending.kept)
            prepared.ancestors = pending.path()
        return prepared


def _has_ended(rollout: Rollout) -> RouterError:
    return RouterError(
        f"the episode of {rollout.name} has ended, so it takes no more turns until it is opened again", 409
    )


def _bound_response(prepared: Prepared) -> None:
    """A trajectory's response is all that follows its first prompt."""
    request, pending, most = prepared.request, prepared.pending, prepared.rollout.setup.max_response_length
    if most is not None:
        end = most + (pending.path()[0][0].start if pending.parent else pending.length)
        prepared.request = structs.replace(request, max_length=min(end, request.max_length or end))


def search_for(request: GenerationRequest) -> Search:
    return Search(request.session, request.adapter, request.media, prefer=not_continued)


def _text_after(match: Match, key: bytes) -> PromptText:
    entry = match.cached.in_text
    assert entry is not None
    anchor = entry.reply_end if match.after_reply else entry.prompt_end
    return PromptText(match.after_reply, key[anchor.depth :])
