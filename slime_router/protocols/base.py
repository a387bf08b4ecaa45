"""What a client protocol does: read a request, and write replies and events. `driver` does all the rest."""

import os
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import msgspec

from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.request import GenerationRequest, IdsPrompt, TextPrompt
from slime_router.core.sampling import Json, Sampling, SamplingSchema
from slime_router.generate.output import Output
from slime_router.generate.pipeline import Pipeline
from slime_router.protocols.shard_choice import ShardChooser
from slime_router.protocols.unknown_fields import UnknownFields
from slime_router.web.exchange import DONE, JSON, Exchange, ServerEvent
from slime_router.web.json_body import convert

COUNT_FIELDS = {"max_tokens", "max_completion_tokens", "max_new_tokens", "min_tokens", "min_new_tokens", "n", "top_k",
                "seed", "sampling_seed", "logprobs", "top_logprobs", "best_of", "stream_interval"}  # fmt: skip
NUMBERS: dict[str, Any] = {
    **dict.fromkeys(COUNT_FIELDS, int),
    **dict.fromkeys(("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"), float),
    **dict.fromkeys(("ignore_eos", "no_stop_trim", "skip_special_tokens"), bool),
    "repetition_penalty": float,
    "stop_token_ids": list[int],
}


class Writer(ABC):
    """Writes the answer to one call. Outputs are numbered by prompt, and within a prompt by choice."""

    relays = False  # The events of a worker that speaks its dialect can go to the client as they are.

    @abstractmethod
    def reply(self, outputs: list[Output]) -> bytes: ...

    @abstractmethod
    def events(self, index: int, output: Output) -> list[ServerEvent]:
        """What is new in one output since this was last asked of it. The last time, it has a `finish`."""

    async def commit(self) -> None:  # noqa: B027
        """Store whatever else the reply or the events that were just written promise, before they are sent."""

    def last_events(self, outputs: list[Output]) -> list[ServerEvent]:
        return [DONE]

    def keep_alive(self) -> list[ServerEvent]:
        """What to send while a stream has nothing to say, so that its client does not hang up."""
        return []


class Call(NamedTuple):
    """A request for `n` generations from each of some prompts."""

    requests: list[GenerationRequest]
    n: int
    writer: Writer
    is_batch: bool = False  # Its prompts came as a list, even if of one.
    has_home: bool = True  # If not, and without a session, it is served by shard 0.


class PassThrough(NamedTuple):
    """A request that is not a rollout, or not one that we could vouch for. A worker gets it as it is."""

    cause: str  # As `unrecorded` counts it.
    prompts: list[TextPrompt | IdsPrompt]
    model: str = ""


class DirectReply(NamedTuple):
    body: bytes
    status: int = 200
    content_type: bytes = JSON


class Protocol(ABC):
    """The docstring of a subclass describes its route in `/docs`."""

    path: ClassVar[str]
    methods: ClassVar[tuple[str, ...]] = ("POST",)
    api: ClassVar[str]

    def __init__(self, config: Config, pipeline: Pipeline, shard_chooser: ShardChooser) -> None:
        self.config = config
        self.pipeline = pipeline
        self.shard_chooser = shard_chooser
        self.shards = shard_chooser.shards
        self.unknown_fields = UnknownFields(self.path, pipeline.stats)

    @abstractmethod
    async def read(self, exchange: Exchange, body: bytes) -> Call | PassThrough | DirectReply: ...

    @staticmethod
    def error_body(error: RouterError) -> bytes:
        return msgspec.json.encode({"error": {"message": str(error), "type": error.type}})

    def error_reply(self, error: RouterError) -> DirectReply:
        return DirectReply(self.error_body(error), error.status)

    def tells_in_stream(self, error: RouterError) -> bool:
        """Whether a client that asked for a stream must get this error as an event, though nothing was sent yet."""
        return False

    def error_events(self, body: bytes) -> list[ServerEvent]:
        """The end of a stream that has failed."""
        return [ServerEvent(body), DONE]


def new_id(prefix: str = "") -> str:
    return prefix + os.urandom(12).hex()


def with_numbers(fields: Json) -> Json:
    """A number that became a float or a text, as `max_tokens: 64.0` and `top_p: "0.9"` did, gets its type back."""
    for name in NUMBERS.keys() & fields.keys():
        if type(fields[name]) not in (int, NUMBERS[name]):
            with suppress(msgspec.ValidationError):  # Whoever reads it says what is wrong.
                fields[name] = msgspec.convert(fields[name], NUMBERS[name], strict=False)
    return fields


def checked_sampling(values: Json, name: str) -> Sampling:
    convert(values, SamplingSchema, name)
    return Sampling(values)


def check_batch(count: int, config: Config) -> None:
    if count > config.max_batch:
        limit = f"the limit of {config.max_batch} (--max-batch)"
        raise RouterError(f"the request asks for {count} generations, over {limit}")
