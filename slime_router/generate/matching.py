"""Finding the turn that a prompt continues, and the ids to send.

The known start of a prompt gets the ids that were recorded for it. Only the rest is tokenized, or parsed.
"""

import dataclasses

import msgspec
from msgspec import structs

from radix import experts
from radix.index import Index, Match, Search, not_continued
from radix.passed_over import passed_over
from radix.pending import PendingTurn
from radix.spelling import spell_packed
from radix.trajectory import unexpanded_ids
from radix.tree import CachedTurn, Tree
from radix.turn import ID_BYTES, PromptText
from slime_router.core.errors import RouterError, StaleKey
from slime_router.core.request import ONLY_RECORDED, ChatPrompt, GenerationRequest, IdsPrompt, TextPrompt
from slime_router.generate.prompt import Prompt
from slime_router.generate.served_model import ServedModel
from slime_router.models.conversation import Composed, Conversation
from slime_router.models.ids import check_ids, parse_many_ids
from slime_router.models.templated import read_back
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import Rollout, Setup, State, rollout_of
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.sessions import begin_again
from slime_router.rollouts.turns import Turns

LONG_PROMPT = 2**16  # In bytes. A shorter one is not worth checking for size before it is tokenized.
EMPTY_PROMPT = "the prompt is empty: its text has no tokens"
NOT_A_CHAT = Composed("")


async def conversation_of(
    request: GenerationRequest, served: ServedModel, rollouts: Rollouts, rollout: Rollout | None = None
) -> Conversation:
    """`rollout` is its session's."""
    assert isinstance(request.prompt, ChatPrompt)
    model = await served.chat_model(with_tools=bool(request.prompt.tools))
    if rollout and rollout.setup.templated_prompt:
        request = structs.replace(request, prompt=read_back(request.prompt, model.template))
    history = (rollout and rollout.setup.history) or served.fleet.config.history
    return Conversation(request, model, rollouts.forest, rollout, append=history == "append")


class Matching:
    """The matching of one request. The rollouts that its prompt needs stay in memory for as long as `pins`."""

    def __init__(
        self, request: GenerationRequest, served: ServedModel, rollouts: Rollouts, turns: Turns, pins: Pins
    ) -> None:
        self._request = request
        self._served = served
        self._rollouts = rollouts
        self._turns = turns
        self._pins = pins
        self._forest = rollouts.forest
        self._pacer = served.fleet.network.pacer
        # These two are also of use after an error.
        self.rollout: Rollout | None = None  # At first the session's, and then the turn's own.
        self.continued: CachedTurn | None = None  # As in a `Prompt`.

    async def run(self) -> Prompt:
        if self._request.session:
            self._enter(await self._rollouts.loader.pin(self._request.session, self._pins, create=True))
        size = self._request.prompt_size
        if size > LONG_PROMPT:
            self._served.tokenizer.check_size(size, self._served.most_tokens)
        match self._request.prompt:
            case IdsPrompt(spelled):
                prompt = await self._from_ids(spelled)
            case TextPrompt(text):
                prompt = await self._from_text(Composed(text))
            case _:
                prompt = await self._from_chat()
        if self._request.media and prompt.rollout.setup.teacher:
            raise RouterError("this session has a teacher, which cannot be shown images or other media")
        prompt.request = _within_response_bound(self._request.without_prompt(), prompt)
        prompt.ids.append(prompt.pending.spelled_context)
        prompt.pending.judge_link(self._forest.vocabulary)
        if not prompt.request.is_scoring:
            await self._rollouts.retention.require_room(is_new=not prompt.rollout.changed)
        return prompt

    def _enter(self, session: Rollout | None) -> None:
        if session and session.was_opened:
            if self._request.caller.is_restricted:
                raise RouterError("this session was opened by a trainer, so it takes its own key or --admin-key", 403)
            self._request = _under(session.setup, self._request)
        self.rollout = session

    def _begin_turn(self, match: Match | None, expected: Tree | None = None) -> PendingTurn:
        request, rollout = self._request, self.rollout
        if rollout is not None:  # It may have been replaced while we waited.
            rollout = self._rollouts.cache.sessions.get(request.session, rollout)
        if request.caller.key and (rollout is None or rollout.is_cut_off or rollout.setup.key != request.caller.key):
            raise StaleKey
        if rollout is not None and rollout.state is State.DELETED:
            raise _has_ended(rollout)
        if rollout is not None and rollout.finished:
            if rollout.setup.owner or (rollout.was_opened and (match or expected)):
                raise _has_ended(rollout)
            rollout = begin_again(self._rollouts, rollout, self._pins)
        if match and not self.continued:
            self.continued = match.cached
        if rollout is None and expected and not expected.finished:
            rollout = rollout_of(expected)
        self.rollout, pending = self._turns.begin(request.session, match, rollout, self._pins)
        return pending

    def _begin_after(self, index: Index, key: bytes, match: Match | None, composed: Composed) -> PendingTurn:
        fork, expected = composed.fork_after(match), composed.expected_tree
        if not fork and not composed.is_chat:
            passed = passed_over(index, key, search_for(self._request), match, self._forest.vocabulary)
            tree = passed.cached.tree if passed else None
            if passed and tree and tree.indexing != "loading" and (self.rollout or not tree.finished):
                fork = passed.fork
                if fork == "edited":
                    expected = tree
        pending = self._begin_turn(match, expected)
        if pending.tree.turns or composed.is_chat:
            pending.fork = fork
        return pending

    async def _from_ids(self, spelled: bytes) -> Prompt:
        model, index = self._served.model, self._forest.by_ids
        with Pins(self._rollouts.cache) as looked_at:
            matches = await self._rollouts.finder.find(index, spelled, search_for(self._request), looked_at)
            match = matches[0] if matches and not self._request.is_scoring else None
            pending = self._begin_after(index, spelled, match, NOT_A_CHAT)
        prompt = self._prompt(pending, pending.spell_reused())
        rest = spelled
        if match:
            rest = spelled[match.end :]
            # The ids before these were checked when they were recorded, all but a reply's hidden tail.
            turn = match.cached.turn
            check_ids(turn.sampled_ids(turn.shown.tokens, match.kept), model.embedding_rows)
        if not self._repeat_context(index, spelled, prompt):
            pending.context = await parse_many_ids(rest, model.vocab_size, self._pacer)
        pending.spelled_context = rest.replace(b"-", b"")  # JSON allows `-0`.
        return prompt

    def _repeat_context(self, index: Index, key: bytes, prompt: Prompt) -> bool:
        """Take the context of an earlier turn that went on from the same parent with the very same prompt."""
        pending = prompt.pending
        if pending.parent is None or pending.parent.continuations == 1 or self._request.media:
            return False
        same = index.with_prompt(key, search_for(self._request))
        if same is None or same.parent is not pending.parent or same.turn.kept != pending.kept:
            return False
        if self._request.as_text and not same.as_text:  # Its ids need not be those that the text would get.
            return False
        pending.context = same.turn.context
        prompt.cached_tokens = len(pending.context) // ID_BYTES
        return True

    async def _from_chat(self) -> Prompt:
        conversation = await conversation_of(self._request, self._served, self._rollouts, self.rollout)
        if not self._request.session:
            await self._rollouts.finder.pin_tagged(conversation.possible_tags, self._pins)
        composed = conversation.compose()
        self._request = conversation.resolved(self._request)
        if composed.expected_tree:
            self._pins.add(rollout_of(composed.expected_tree))
            self.continued = composed.expected
        prompt = await self._from_text(composed)
        prompt.conversation = conversation
        return prompt

    async def _from_text(self, composed: Composed) -> Prompt:
        request, tokenizer = self._request, self._served.tokenizer
        pending, key, rest = await self._link_text(composed)
        reused = [spell_packed(unexpanded_ids(pending.path()))] if request.media else pending.spell_reused()
        prompt = self._prompt(pending, reused)
        if len(rest) > LONG_PROMPT:
            await tokenizer.check_fit(rest, pending.reused, self._served.most_tokens)
        if pending.parent is None:
            pending.context, prompt.cached_tokens = await tokenizer.prompt(rest.decode())
            if request.media:
                prompt.text = rest.decode()
        elif not (key and self._repeat_context(self._forest.by_text, key, prompt)):
            pending.context = await tokenizer.after(rest)
        if not pending.length:
            raise RouterError(EMPTY_PROMPT)
        await self._pacer.go_on(len(pending.context))
        pending.spelled_context = spell_packed(pending.context)
        vocab_size = self._served.model.vocab_size
        if len(self._forest.vocabulary.pieces) > vocab_size:  # The tokenizer has tokens that the model lacks.
            await parse_many_ids(pending.spelled_context, vocab_size, self._pacer)
        return prompt

    async def _link_text(self, composed: Composed) -> tuple[PendingTurn, bytes, bytes]:
        """A turn that holds the known start of the text; the whole text as a key, if that is at hand; and the rest."""
        forest, text = self._forest, composed.text.encode()
        if composed.match:
            pending = self._begin_turn(composed.match)
            pending.fork = composed.fork_after(composed.match)
            pending.prompt_text = PromptText(after_reply=True, text=text)
            return pending, b"", text[composed.match.end :]

        key = forest.vocabulary.key(text)
        with Pins(self._rollouts.cache) as looked_at:
            matches = await self._rollouts.finder.find(forest.by_text, key, search_for(self._request), looked_at)
            match = matches[0] if matches else None
            pending = self._begin_after(forest.by_text, key, match, composed)
            pending.prompt_text = _text_after(match, key) if match else PromptText(after_reply=False, text=key)
        return pending, key, key[match.end :] if match else text

    def _prompt(self, pending: PendingTurn, reused: list[bytes]) -> Prompt:
        assert self.rollout is not None
        prompt = Prompt(self._request, self.rollout, self.rollout, pending, self._served.model, reused)
        prompt.continued = self.continued
        if pending.parent and self._request.experts_start is not None and not self._request.media:
            prompt.known_experts = experts.known_rows(pending.parent.turn, pending.kept)
            prompt.ancestors = pending.path()
        return prompt


def _has_ended(rollout: Rollout) -> RouterError:
    return RouterError(
        f"the episode of {rollout.name} has ended, so it takes no more turns until it is opened again", 409
    )


def _under(setup: Setup, request: GenerationRequest) -> GenerationRequest:
    """What a session's settings make of a request."""
    prompt, experts_start = request.prompt, request.experts_start
    if isinstance(prompt, ChatPrompt):
        arguments = prompt.template_arguments | msgspec.json.decode(setup.template_arguments)
        prompt = dataclasses.replace(prompt, template_arguments=arguments)
    if setup.routed_experts and experts_start is None:
        experts_start = ONLY_RECORDED
    return structs.replace(
        request,
        prompt=prompt,
        sampling=request.sampling.forced(msgspec.json.decode(setup.sampling)),
        adapter=request.adapter if setup.adapter is None else setup.adapter,
        experts_start=experts_start,
        sampling_mask=request.sampling_mask or setup.sampling_mask,
        top_logprobs=max(request.top_logprobs, setup.top_logprobs),
        max_length=setup.max_length,
    )


def _within_response_bound(request: GenerationRequest, prompt: Prompt) -> GenerationRequest:
    """A trajectory's response is all that follows its first prompt."""
    pending, most = prompt.pending, prompt.rollout.setup.max_response_length
    if most is None:
        return request
    end = most + (pending.path()[0][0].start if pending.parent else pending.length)
    return structs.replace(request, max_length=min(end, request.max_length or end))


def search_for(request: GenerationRequest) -> Search:
    return Search(request.session, request.adapter, request.media, prefer=not_continued)


def _text_after(match: Match, key: bytes) -> PromptText:
    entry = match.cached.in_text
    assert entry is not None
    anchor = entry.reply_end if match.after_reply else entry.prompt_end
    return PromptText(match.after_reply, key[anchor.depth :])
