"""What the HTTP servers of vLLM, TensorRT-LLM and Dynamo have in common: models, sampling, streams, errors."""

import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec import Struct

from slime_router.core.errors import NotAWorker, PrefillFailed, Unreachable, WorkerError, message_in
from slime_router.core.reply import MINUS_INFINITY, Chunk, Finish
from slime_router.core.request import WorkerRequest
from slime_router.core.sampling import Json
from slime_router.engines.base import Engine
from slime_router.engines.sampling import Count, FullSampling
from slime_router.web.connection import Connection
from slime_router.web.json_body import decode_reply
from slime_router.web.reading import read_events

BUSY = 503
BUSY_STATUSES = (429, 503, 529)
# vLLM and TensorRT-LLM write this for minus infinity, and vLLM also for NaN and for a logprob that it lacks.
LOGPROB_FLOOR = -9999.0


class ModelCard(Struct):
    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None  # Only an adapter has one.
    max_model_len: int | None = None
    context_window: int | None = None


class ModelList(Struct):
    data: list[ModelCard]


class UsageDetails(Struct, gc=False):
    cached_tokens: Count | None = None


class WorkerUsage(Struct, gc=False):
    prompt_tokens: Count
    prompt_tokens_details: UsageDetails | None = None


class AnyEvent(Protocol):
    error: Any

    @property
    def finishes(self) -> bool: ...


E = TypeVar("E", bound=AnyEvent)


async def model_cards(engine: Engine) -> list[ModelCard]:
    status, body = await engine.get("/v1/models")
    if status >= 500:
        raise Unreachable(f"/v1/models answered {status}")
    if status in (401, 403):
        raise NotAWorker(f"/v1/models answered {status}: check --worker-api-key")
    try:
        return msgspec.json.decode(body, type=ModelList).data
    except ValueError:
        return []


def adapters_in(cards: list[ModelCard]) -> dict[str, str]:
    return {card.id: card.root or "" for card in cards if card.parent}


async def served_model(engine: Engine, owner: str) -> ModelCard:
    return card_of(owner, await model_cards(engine))


def card_of(owner: str, cards: list[ModelCard]) -> ModelCard:
    """Each of these engines lists its model under its own name, which proves what it is."""
    for card in cards:
        if card.owned_by == owner:
            return card
    raise NotAWorker("/v1/models names no model of an engine that fits")


def sampling_fields(request: WorkerRequest, sampling: FullSampling) -> Json:
    """The parameters that vLLM and TensorRT-LLM spell alike."""
    return {
        "max_tokens": sampling.max_new_tokens,
        "min_tokens": sampling.min_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": max(sampling.top_k, 0),
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "logit_bias": sampling.logit_bias,
        "seed": _seed(request, sampling),
        "stop": sampling.stop,
        "stop_token_ids": sampling.stop_token_ids,
        "ignore_eos": sampling.ignore_eos,
    }


def _seed(request: WorkerRequest, sampling: FullSampling) -> int:
    """Their seed starts one sequence of random numbers. A resumed part must not draw the same again."""
    if sampling.sampling_seed is None:
        return secrets.randbits(62)  # Every server starts from the same one, so replicas would sample alike.
    if not request.resumed:
        return sampling.sampling_seed
    return sampling.sampling_seed + request.length


def failure(status: int, message: str) -> WorkerError | Unreachable:
    """A fault of the request goes back to the client. After a fault of the worker, the request is tried again."""
    if status in BUSY_STATUSES:
        status = BUSY
    elif message.startswith("ValueError:"):
        status = 400  # Dynamo gives 500 for what its worker refuses, such as a prompt that is too long.
    elif status >= 500:
        return Unreachable(f"it answered {status}: {message:.300}")
    return WorkerError(status, msgspec.json.encode({"error": {"message": message, "code": status}}))


async def expect_ok(connection: Connection) -> None:
    """Wait for the status of the reply. Any but 200 raises its `failure`."""
    try:
        await connection.head()
    except WorkerError as error:
        raise failure(error.status, str(error)) from None


@contextmanager
def as_prefill() -> Iterator[None]:
    """Whatever fails in this block is the prefill worker's fault."""
    try:
        yield
    except (Unreachable, WorkerError) as error:
        raise PrefillFailed(error) from None
    except OSError as error:
        raise PrefillFailed(Unreachable(str(error) or type(error).__name__)) from None


async def read_stream(connection: Connection, kind: type[E]) -> AsyncGenerator[list[E]]:
    """Events, as many at once as have arrived. The one that finishes comes with all that follow it, such as usage."""
    held: list[E] = []
    async for lines in read_events(connection.read):
        held += decode_reply(b"[%b]" % b",".join(lines), list[kind])  # type: ignore[valid-type]
        error = next((event.error for event in held if event.error is not None), None)
        if error is not None:
            raise _failure_in_stream(error)
        if not any(event.finishes for event in held):
            yield held
            held = []
    if held:
        yield held


def _failure_in_stream(error: Any) -> WorkerError | Unreachable:
    code = error.get("code") if isinstance(error, dict) else None
    if not isinstance(code, int) or not 400 <= code < 600:
        code = 500
    return failure(code, message_in(msgspec.json.encode({"error": error})))


def unfloored(logprobs: list[float | None]) -> list[float | None]:
    if LOGPROB_FLOOR not in logprobs:
        return logprobs
    return [MINUS_INFINITY if value == LOGPROB_FLOOR else value for value in logprobs]


def finish_of(reason: str, matched: str | int | None, aborts: tuple[str, ...]) -> Finish:
    """`aborts` are the engine's words for an abort."""
    if reason == "stop":
        return Finish("stop", matched)
    if reason == "length":
        return Finish("length")
    if reason in aborts:
        return Finish("abort")
    raise Unreachable(f"it ended the generation with {reason!r:.100}")


def add_usage(chunk: Chunk, usage: WorkerUsage | None) -> None:
    if usage is None:
        return
    chunk.prompt_tokens = usage.prompt_tokens
    if usage.prompt_tokens_details:
        chunk.cached_tokens = usage.prompt_tokens_details.cached_tokens
