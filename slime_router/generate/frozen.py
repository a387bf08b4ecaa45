"""Models that never train, such as a judge, a simulated user or a teacher. Nothing that they generate is recorded."""

import asyncio
import dataclasses
from collections.abc import Iterator, Sequence

from cachetools import LRUCache
from msgspec import structs

from radix.forest import Forest
from radix.pending import PendingTurn
from radix.spelling import spell_packed
from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.request import ChatPrompt, GenerationRequest, IdsPrompt, TextPrompt
from slime_router.core.sampling import Json
from slime_router.core.stats import FROZEN_COUNTERS
from slime_router.fleet.events import FleetEvent
from slime_router.fleet.policy import Place
from slime_router.fleet.worker import Registration
from slime_router.generate.loop import Generation
from slime_router.generate.matching import EMPTY_PROMPT
from slime_router.generate.prompt import Prompt
from slime_router.generate.served_model import ModelFiles, ServedModel
from slime_router.generate.workers_parser import parse_on_worker
from slime_router.models.conversation import Conversation
from slime_router.models.ids import parse_many_ids
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.turns import Turns

MAX_MODELS = 64
MAX_REMEMBERED_SESSIONS = 65_536


class FrozenModel:
    """A session's settings are for the policy. But calls to this model end with its episode, and can let it down."""

    def __init__(self, name: str, served: ServedModel, rollouts: Rollouts, turns: Turns) -> None:
        self.name = name
        self.served = served
        self._rollouts = rollouts
        self._turns = turns
        self._places: LRUCache[str, Place] = LRUCache(MAX_REMEMBERED_SESSIONS)  # Where each session's KV is.

    async def match(self, request: GenerationRequest, pins: Pins) -> Prompt:
        episode = None
        if request.session and not request.is_scoring:
            episode = await self._rollouts.loader.pin(request.session, pins)
        try:
            return await self._prompt(request, None if episode is None or episode.finished else episode)
        except RouterError as error:
            await self._note(episode, error)
            raise

    def sibling(self, prompt: Prompt, request: GenerationRequest, pins: Pins) -> Prompt:
        return dataclasses.replace(prompt, request=request)

    async def record(self, generation: Generation) -> None:
        output, episode = generation.output, generation.prompt.episode
        if generation.route and generation.request.session:
            self._places[generation.request.session] = generation.route.place
        if output.parser and output.parser.needs_worker:
            await parse_on_worker(self.served.fleet, output)
        counts = 1, output.prompt_tokens or output.prompt_length, output.cached_tokens or 0, len(output.ids)
        for name, count in zip(FROZEN_COUNTERS, counts, strict=True):
            self._rollouts.stats[f"frozen_{name}"].labels(self.name).inc(count)
        output.rollout = episode.id if episode else 0
        if episode and episode.last_error != "overflow":
            was_let_down = output.finish_type == "abort" and not generation.client_left
            await self._turns.note_error(episode, "infrastructure" if was_let_down else "")

    async def note_error(self, prompt: Prompt, error: RouterError) -> None:
        await self._note(prompt.episode, error)

    async def _note(self, episode: Rollout | None, error: RouterError) -> None:
        if episode and error.status >= 500:
            await self._turns.note_error(episode, "infrastructure")

    async def conversation(self, request: GenerationRequest) -> Conversation:
        assert isinstance(request.prompt, ChatPrompt)
        model = await self.served.chat_model(with_tools=bool(request.prompt.tools))
        return Conversation(request, model, Forest(), None, append=False)

    async def _prompt(self, request: GenerationRequest, episode: Rollout | None) -> Prompt:
        """As the first turn of a rollout that is kept nowhere."""
        served, text, conversation = self.served, "", None
        if not served.is_loaded:
            await served.fleet.check(list(served.fleet.workers.values()))
        if not served.fleet.workers:
            raise RouterError(f"the frozen model {self.name!r} has no worker: register one with that frozen_model", 503)
        served.tokenizer.check_size(request.prompt_size, served.most_tokens)
        match request.prompt:
            case IdsPrompt(spelled):
                ids = await parse_many_ids(spelled, served.model.vocab_size, served.fleet.network.pacer)
            case TextPrompt(text):
                ids, _ = await served.tokenizer.prompt(text)
            case _:
                conversation = await self.conversation(request)
                text = conversation.compose().text
                request = conversation.resolved(request)
                ids, _ = await served.tokenizer.prompt(text)
        if not ids:
            raise RouterError(EMPTY_PROMPT)
        if request.on_abort == "auto":  # No trainer ends its step at these workers.
            request = structs.replace(request, on_abort="resume")
        rollout = Rollout(0, request.session)
        return Prompt(
            request.without_prompt(),
            rollout,
            episode,
            PendingTurn(rollout, 0, context=ids),
            served.model,
            [spell_packed(ids)],
            text=text if request.media else None,
            conversation=conversation,
            cached_at=self._places.get(request.session),
        )

    def report(self) -> Json:
        return {name: self._rollouts.stats.value(f"frozen_{name}", self.name) for name in FROZEN_COUNTERS}


class Models:
    """The policy, and the frozen models by name. A name stays frozen without workers, or its calls would train."""

    def __init__(self, config: Config, policy: ServedModel, rollouts: Rollouts, turns: Turns) -> None:
        self.policy = policy
        self.frozen: dict[str, FrozenModel] = {}
        policy.other_models = self.frozen
        self._rollouts = rollouts
        self._turns = turns
        self._changing = asyncio.Lock()
        self._config = dataclasses.replace(
            config,
            policy="cache_aware",
            accept_raw_logprobs=True,
            hf_checkpoint=None,
            chat_template=None,
            reply_format="auto",
        )

    def __iter__(self) -> Iterator[ServedModel]:
        return iter([self.policy, *(model.served for model in self.frozen.values())])

    def named(self, model: str) -> ServedModel:
        return self.frozen[model].served if model in self.frozen else self.policy

    def _pass_on(self, events: list[FleetEvent]) -> None:
        """What happens to a frozen model's workers is among the run's events."""
        if events[-1].kind not in ("version", "epoch"):
            self.policy.fleet.events.add(events[-1].kind, events[-1].text)

    async def begin(self, name: str, registrations: Sequence[Registration], hf_checkpoint: str | None = None) -> None:
        """Unless it has workers already. So once it has none, a name can be given to another model."""
        async with self._changing:
            earlier = self.frozen.get(name)
            if earlier and earlier.served.fleet.workers:
                return
            if not earlier and len(self.frozen) >= MAX_MODELS:
                raise RouterError(f"the router is at its limit of {MAX_MODELS} frozen models")
            if not earlier and self.policy.is_loaded and name in self.policy.names:
                raise RouterError(f"{name!r} is what the policy is called, so a frozen model needs another name")
            config = dataclasses.replace(self._config, hf_checkpoint=hf_checkpoint)
            files = await asyncio.to_thread(ModelFiles.read, config)
            served = ServedModel(config, files, None, self.policy.fleet.network.pacer)
            model = FrozenModel(name, served, self._rollouts, self._turns)
            model.served.fleet.events.on_change = self._pass_on
            self.frozen[name] = model
            if earlier:
                await earlier.served.fleet.close()
            await model.served.fleet.start(registrations)
