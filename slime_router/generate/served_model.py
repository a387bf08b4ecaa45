"""A model that the router serves: its tokenizer and chat template, and the fleet of workers that run it."""

import asyncio
import logging
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cachetools import TTLCache

from radix.encoder import PROBE
from radix.turn import unpack_ids
from slime_router.core.config import MB, Config
from slime_router.core.errors import OtherModel, RouterError, Unreachable
from slime_router.core.pacing import Pacer
from slime_router.core.stats import Stats
from slime_router.core.versions import Versions
from slime_router.engines.base import Network
from slime_router.fleet.fleet import Fleet
from slime_router.fleet.routes import NO_WORKERS
from slime_router.fleet.scheduler import Scheduler
from slime_router.fleet.worker import Worker
from slime_router.generate.witnesses import Witnesses
from slime_router.models.conversation import ChatModel
from slime_router.models.identity import Identity, is_same_model, short_name
from slime_router.models.model import Model, load_model
from slime_router.models.parser import ReplyParsers, WorkersParsers
from slime_router.models.template import ChatTemplate, read_template
from slime_router.models.tokenizer import Tokenizer
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.training import POLICY

logger = logging.getLogger(__name__)

PROMPT_CACHE_BYTES = 16 * MB
MAX_MODEL_NAMES = 1024
NOT_AN_ADAPTER_SECONDS = 1


class ModelFiles(NamedTuple):
    """What the settings name. It is read first, so that a fault in it shows before a store is opened."""

    model: Model | None
    template: str | None

    @classmethod
    def read(cls, config: Config) -> "ModelFiles":
        template = read_template(config.chat_template) if config.chat_template else None
        model = load_model(config.hf_checkpoint, config.trust_remote_code) if config.hf_checkpoint else None
        return cls(model, template)


class ServedModel:
    """The model is `--hf-checkpoint`, or else the model of the first worker to join.

    Until then, asking for it is a 503.
    """

    def __init__(self, config: Config, files: ModelFiles, rollouts: Rollouts | None, pacer: Pacer) -> None:
        """A frozen model has no `rollouts`."""
        self.stats = rollouts.stats if rollouts else Stats()
        self.fleet = Fleet(config, Network(config, pacer), rollouts.versions if rollouts else Versions(), self.meet)
        self.other_models: Container[str] = ()  # Their names, which are no adapter's.
        self._names: set[str] = set()  # As an `Identity` has them, of the workers that were admitted.
        self.scheduler = Scheduler(self.fleet, self.stats)
        self.witnesses = Witnesses(self.fleet)
        self._not_adapters: TTLCache[str, None] = TTLCache(MAX_MODEL_NAMES, NOT_AN_ADAPTER_SECONDS)
        self._config = config
        self._pacer = pacer
        self._rollouts = rollouts
        self._template = files.template
        self._loaded: tuple[Model, Tokenizer] | None = None
        self._chat_models: dict[bool, ChatModel] = {}  # Without tools, and with.
        self._reply_marker: str | None = None
        self._loading = asyncio.Lock()
        self._why_none = "no worker has answered so far: GET /workers shows their states"
        if files.model and rollouts:
            rollouts.use_vocabulary(files.model.name, files.model.encoder.vocabulary)
        if files.model:
            self._use(files.model)

    def _use(self, model: Model) -> None:
        cache_bytes = min(PROMPT_CACHE_BYTES, self._config.max_cache_mb * MB / 16)
        self._loaded = model, Tokenizer(model.encoder, cache_bytes, self._pacer, self._config.max_prompt_mb)

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def _require(self) -> tuple[Model, Tokenizer]:
        if self._loaded is None:
            reason = self._why_none if self.fleet.workers else NO_WORKERS
            raise RouterError(f"the router has no tokenizer yet, because {reason}", 503)
        return self._loaded

    @property
    def model(self) -> Model:
        return self._require()[0]

    @property
    def tokenizer(self) -> Tokenizer:
        return self._require()[1]

    @property
    def names(self) -> list[str]:
        """What the workers call it, and last what we do."""
        served = [worker.config.served_model_name for worker in self.fleet.workers.values()]
        if self._loaded or not any(served):
            served.append(self.model.name)
        return [name for name in served if name]

    async def adapter_in(self, model: str | None) -> str:
        """The LoRA adapter that a model name asks for, alone or as `base:adapter`. A name may hold colons itself."""
        if not model or model in self.other_models or model in self.names:
            return ""
        adapters = self.fleet.versions.adapters
        if model not in adapters.loaded and model not in self._not_adapters and self._lists_adapters:
            await self.fleet.refresh()
            self._not_adapters[model] = None
        if model in adapters.loaded or model in adapters.unloaded:
            return model
        base = next((name for name in self.names if model.startswith(f"{name}:")), model.partition(":")[0])
        return model[len(base) + 1 :].strip()

    @property
    def _lists_adapters(self) -> bool:
        return any(worker.adapters is not None for worker in self.fleet.workers.values())

    async def require_adapter(self, name: str) -> None:
        """Refuse an adapter that was unloaded. Workers that do not list theirs are left to say so themselves."""
        if self._lists_adapters:
            await self.fleet.refresh()
            if name in self.fleet.versions.adapters.unloaded:
                raise RouterError(f"the adapter {name!r:.200} has been unloaded: load it again, or name another", 503)

    def is_own_name(self, name: str) -> bool:
        return name in ("", POLICY) or name in self.names or short_name(name) in self._names

    @property
    def most_tokens(self) -> int | None:
        """The longest context of any worker, if they all name theirs."""
        lengths = [worker.config.most_tokens or 0 for worker in self.fleet.live()]
        if not lengths or not all(lengths):
            return None
        return max(lengths)

    async def chat_model(self, *, with_tools: bool) -> ChatModel:
        """Made at the first chat request, since that imports transformers."""
        if with_tools not in self._chat_models:
            async with self._loading:
                if with_tools not in self._chat_models:
                    workers = list(self.fleet.workers.values())
                    self._chat_models[with_tools] = await asyncio.to_thread(self._load_chat_model, workers, with_tools)
        return self._chat_models[with_tools]

    async def reply_marker(self) -> str:
        """What opens the assistant's reply in a prompt. Empty without a usable chat template."""
        if self._reply_marker is None:
            self._require()
            try:
                self._reply_marker = (await self.chat_model(with_tools=False)).template.reply_marker
            except RouterError as error:
                logger.warning("shard 0 will serve all prompts without a session: %s", error)
                self._reply_marker = ""
        return self._reply_marker

    def _load_chat_model(self, workers: list[Worker], with_tools: bool) -> ChatModel:
        model = self.model
        own = (model.tool_template if with_tools else None) or model.chat_template or model.tool_template
        source = self._template or _workers_template(workers) or own
        if source is None:
            raise RouterError(f"{model.name} has no chat template: pass --chat-template")
        template = ChatTemplate(source, model.special_tokens)
        theirs = WorkersParsers(
            calls=next(filter(None, (worker.config.tool_call_parser for worker in workers)), None),
            thinks=any(worker.config.reasoning_parser for worker in workers),
            can_be_asked=any(map(parses_replies, workers)),
        )
        end_tokens = tuple(filter(None, (model.encoder.vocabulary.decode([token]) for token in model.stop_ids)))
        parsers = ReplyParsers(model, template, self._config.reply_format, theirs)
        return ChatModel(template, parsers, end_tokens, sees_images=model.sees_images and template.shows_images)

    async def meet(self, worker: Worker) -> None:
        """Check a worker that is joining."""
        if self._loaded is None:
            async with self._loading:
                if self._loaded is None:
                    await self._take_from(worker)
        await self._require_this_model(worker)
        if self._loaded:
            await self._compare_tokenizers(worker)

    async def _require_this_model(self, worker: Worker) -> None:
        theirs = await asyncio.to_thread(Identity.of, worker.config.model_names)
        others = [one for one in self.fleet.workers.values() if one is not worker and one.serves_the_model]
        if worker.serves_the_model is not True and not theirs.names & self._names:
            await self._learn_names([one for one in others if one.alive])
        worker.serves_the_model = is_same_model(
            theirs,
            Identity(frozenset(self._names), self.model.shape if self._loaded else {}),
            was_admitted=worker.serves_the_model is True,
            is_first=worker.serves_the_model is None and not any(one.alive or not one.failures for one in others),
        )
        if worker.serves_the_model:
            self._add_names(theirs)
            return
        ours = next((one.config.model_path for one in others), None) or (self.model.name if self._loaded else "")
        raise OtherModel(
            f"it serves {worker.config.model_path or worker.config.served_model_name}, and this fleet serves {ours}. "
            f'Add another model as a frozen one: POST /workers {{"url": "{worker.url}", "frozen_model": "NAME"}}, or '
            f"--worker-urls NAME={worker.url}. If it is the same model, give it the same --served-model-name"
        )

    async def _learn_names(self, workers: list[Worker]) -> None:
        """A worker that loads weights from a folder takes that folder's name, and so may one that joins later."""
        for worker in workers[:1]:
            with suppress(Unreachable):  # Its checks will say so.
                names = (await worker.engine.read_config()).model_names
                self._add_names(await asyncio.to_thread(Identity.of, names))

    def _add_names(self, identity: Identity) -> None:
        if len(self._names) < MAX_MODEL_NAMES:
            self._names |= identity.names

    async def _take_from(self, worker: Worker) -> None:
        reasons = []
        for name in worker.config.model_names:
            try:
                model = await asyncio.to_thread(load_model, name, self._config.trust_remote_code)
                if self._rollouts:
                    await self._rollouts.use_vocabulary_while_serving(model.name, model.encoder.vocabulary)
            except RouterError as error:
                reasons.append(str(error))
            else:
                self._use(model)
                return
        reason = next(iter(reasons), "it does not name its model")
        self._why_none = f"it could not take one from worker {worker.url} ({reason}): pass --hf-checkpoint"
        logger.error("the router has no tokenizer, because %s", self._why_none)

    async def _compare_tokenizers(self, worker: Worker) -> None:
        try:
            theirs = await worker.engine.tokenize(PROBE)
        except Unreachable:
            theirs = None
        if theirs is None:
            worker.tokenizer_agrees = None
            logger.warning("worker %s did not tokenize a text for us, so its tokenizer is unchecked", worker.url)
            return
        if self.model.sees_images:
            await self._follow_image_processor(theirs)
        ours = _probe_ids(self.model)
        worker.tokenizer_agrees = ours == theirs or self._only_splits_differently(worker, ours, theirs)
        if not worker.tokenizer_agrees:
            logger.error(
                "TOKENIZER MISMATCH: worker %s and %r give different ids for the same text, so it gets no text or "
                "chat prompts. Check --hf-checkpoint. Worker: %s. Router: %s",
                worker.url,
                self.model.name,
                theirs,
                ours,
            )

    async def _follow_image_processor(self, theirs: list[int]) -> None:
        """SGLang tokenizes by a vision model's processor, which may not split text as the `tokenizer.json` does."""
        async with self._loading:
            if _probe_ids(self.model) == theirs or any(worker.tokenizer_agrees for worker in self.fleet.live()):
                return
            try:
                name, trust = self.model.name, self._config.trust_remote_code
                rebuilt = await asyncio.to_thread(load_model, name, trust, rebuilt=True)
            except RouterError as error:
                logger.warning("the tokenizer of the model's image processor could not be tried: %s", error)
                return
            same_tokens = rebuilt.encoder.vocabulary.pieces == self.model.encoder.vocabulary.pieces
            if same_tokens and _probe_ids(rebuilt) == theirs:
                self._use(rebuilt)

    def _only_splits_differently(self, worker: Worker, ours: list[int], theirs: list[int]) -> bool:
        """That does no harm if the worker is never sent text. vLLM does not follow every `tokenizer.json` exactly."""
        vocabulary = self.model.encoder.vocabulary
        return worker.engine.forwards != "everything" and vocabulary.spell(ours) == vocabulary.spell(theirs)


def _probe_ids(model: Model) -> list[int]:
    return list(unpack_ids(model.encoder.encode_prompt(PROBE)))


def parses_replies(worker: Worker) -> bool:
    return worker.engine.parses_replies and worker.config.tool_call_parser is not None


def _workers_template(workers: list[Worker]) -> str | None:
    """The file that a worker was started with. The model's own template in its place would train on other prompts."""
    name = next(filter(None, (worker.config.chat_template for worker in workers)), None)
    if name is None:
        return None
    if name.endswith(".jinja") and Path(name).is_file():
        return read_template(name)
    raise RouterError(f"a worker has the chat template {name!r}, which the router cannot read: pass --chat-template")
