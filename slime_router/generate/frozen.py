"""Models that never train, such as a judge, a simulated user or a teacher. Nothing that they generate is recorded."""

import asyncio
import dataclasses
from collections.abc import Iterator, Sequence

from cachetools import LRUCache
from msgspec import structs

from radix.forest import Forest
from radix.pending import PendingTurn
from radix.spelling import spell_packed
from slime_router.config import Config
from slime_router.errors import RouterError
from slime_router.fleet.events import Event
from slime_router.fleet.policy import Place
from slime_router.fleet.worker import Registration
from slime_router.generate.execute import Execution
from slime_router.generate.job import Job
from slime_router.generate.output import Output
from slime_router.generate.prepare import EMPTY_PROMPT
from slime_router.generate.prepared import Prepared
from slime_router.generate.reading import OnOutput
from slime_router.generate.served_model import ModelFiles, ServedModel
from slime_router.generate.workers_parser import parse_on_worker
from slime_router.generation import ChatPrompt, GenerationRequest, IdsPrompt, Json, TextPrompt
from slime_router.pacing import Pacer
from slime_router.rollouts.model import Rollout
from slime_router.text.conversation import Conversation
from slime_router.text.ids import parse_many_ids

MAX_MODELS = 64
MAX_REMEMBERED_SESSIONS = 65_536
COUNTED = ("requests", "prompt_tokens", "cached_tokens", "sampled_tokens")


class FrozenModel:
    def __init__(self, name: str, config: Config, files: ModelFiles, pacer: Pacer) -> None:
        self.name = name
        self.served = ServedModel(config, files, None, pacer)
        self._pacer = pacer
        self._places: LRUCache[str, Place] = LRUCache(MAX_REMEMBERED_SESSIONS)  # Where each session's KV is.

    async def generate(self, job: Job, on_output: OnOutput | None = None) -> Output:
        prepared = await self._prepare(job.request)
        job.request = prepared.request
        execution = Execution(self.served, job, prepared, on_output)
        await execution.run()
        output = execution.output
        if execution.route and job.request.session:
            self._places[job.request.session] = execution.route.place
        if output.parser and output.parser.needs_worker:
            await parse_on_worker(self.served.fleet, output)
        counts = 1, output.prompt_tokens or output.prompt_length, output.cached_tokens or 0, len(output.ids)
        self.served.stats.update(dict(zip(COUNTED, counts, strict=True)))
        return output

    async def conversation(self, request: GenerationRequest) -> Conversation:
        assert isinstance(request.prompt, ChatPrompt)
        model = await self.served.chat_model(with_tools=bool(request.prompt.tools))
        return Conversation(request, model, Forest(), None, append=False)

    async def _prepare(self, request: GenerationRequest) -> Prepared:
        """As the first turn of a rollout that is kept nowhere."""
        served, text, conversation = self.served, "", None
        if not served.is_loaded:
            await served.fleet.check(list(served.fleet.workers.values()))
        if not served.fleet.workers:
            raise RouterError(f"the frozen model {self.name!r} has no worker: register one with that frozen_model", 503)
        served.tokenizer.check_size(request.prompt_size, served.most_tokens)
        match request.prompt:
            case IdsPrompt(spelled):
                ids = await parse_many_ids(spelled, served.model.vocab_size, self._pacer)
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
        return Prepared(
            request.without_prompt(),
            rollout,
            PendingTurn(rollout, 0, context=ids),
            served.model,
            [spell_packed(ids)],
            text=text if request.media else None,
            conversation=conversation,
            cached_at=self._places.get(request.session),
        )

    def report(self) -> Json:
        return {name: self.served.stats[name] for name in COUNTED}


class Models:
    """The policy, and the frozen models by name. A name stays frozen without workers, or its calls would train."""

    def __init__(self, config: Config, policy: ServedModel, pacer: Pacer) -> None:
        self.policy = policy
        self.frozen: dict[str, FrozenModel] = {}
        policy.other_models = self.frozen
        self._pacer = pacer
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

    def _pass_on(self, events: list[Event]) -> None:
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
            model = FrozenModel(name, config, await asyncio.to_thread(ModelFiles.read, config), self._pacer)
            model.served.fleet.events.on_change = self._pass_on
            self.frozen[name] = model
            if earlier:
                await earlier.served.fleet.close()
            await model.served.fleet.start(registrations)
