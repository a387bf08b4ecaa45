"""Requests that go to one worker as they are, and are not recorded."""

from collections.abc import Callable

from slime_router.core.errors import PrefillFailed, Refused, RouterError, Unreachable
from slime_router.core.request import IdsPrompt, TextPrompt
from slime_router.fleet.routes import Affinity
from slime_router.fleet.worker import Worker
from slime_router.generate.matching import EMPTY_PROMPT
from slime_router.generate.pipeline import Pipeline
from slime_router.generate.served_model import ServedModel
from slime_router.models.ids import parse_many_ids
from slime_router.protocols.agents import only_for_admin
from slime_router.protocols.base import PassThrough
from slime_router.web.exchange import Exchange

MAX_TRIES = 3
# For each cause of passing a request on, the fields that have it.
FIELDS = {
    "scoring": "max_new_tokens of 0",
    "unknown_context": "input_embeds, session_params or positional_embed_overrides",
    "passed_through": "input_ids in a chat request",
}


async def pass_through(pipeline: Pipeline, exchange: Exchange, body: bytes, asked: PassThrough) -> None:
    if exchange.caller().is_agent:
        raise only_for_admin(FIELDS[asked.cause])
    served = pipeline.models.named(asked.model)
    _require(served, _takes_anything, f"{FIELDS[asked.cause]} can be honoured only by SGLang over HTTP")
    for prompt in asked.prompts:
        await _check(prompt, served)
    pipeline.stats["unrecorded"].labels(asked.cause).inc(max(len(asked.prompts), 1))
    as_text = any(isinstance(prompt, TextPrompt) for prompt in asked.prompts)
    affinity = Affinity(exchange.session(), as_text=as_text, suits=_takes_anything)
    await _forward(served, exchange, body, affinity, repeatable=True)


async def _check(prompt: TextPrompt | IdsPrompt, served: ServedModel) -> None:
    """An empty prompt, or an unknown id, would kill the worker."""
    if isinstance(prompt, IdsPrompt):
        await parse_many_ids(prompt.spelled, served.model.vocab_size, served.fleet.network.pacer)
    elif not (await served.tokenizer.prompt(prompt.text))[0]:
        raise RouterError(EMPTY_PROMPT)


async def to_worker(pipeline: Pipeline, exchange: Exchange, body: bytes, *, repeatable: bool) -> None:
    """Pass on a route that the router does not have. Clients speak SGLang's words, so such a worker comes first."""
    _require(pipeline.served, _takes_http, f"{exchange.scope['path']:.80} can be passed on only to an HTTP worker")
    suits = _takes_anything if pipeline.served.scheduler.has(_takes_anything) else _takes_http
    await _forward(pipeline.served, exchange, body, Affinity(exchange.session(), suits=suits), repeatable=repeatable)


def _takes_anything(worker: Worker) -> bool:
    return worker.engine.forwards == "everything"


def _takes_http(worker: Worker) -> bool:
    return worker.engine.forwards != "nothing"


def _require(served: ServedModel, suits: Callable[[Worker], bool], otherwise: str) -> None:
    workers = served.fleet.workers.values()
    if workers and not any(suits(worker) or not worker.identified for worker in workers):
        raise RouterError(f"{otherwise}, and the router has no such worker")


async def _forward(
    served: ServedModel, exchange: Exchange, body: bytes, affinity: Affinity, *, repeatable: bool
) -> None:
    """Unless it is `repeatable`, a request goes to another worker only if the first cannot have seen it."""
    failed_on: list[Worker] = []
    while True:
        route = await served.scheduler.route(affinity._replace(avoid=failed_on))
        prefill = route.prefill.engine if route.prefill else None
        try:
            with route.worker.occupied():
                await route.worker.engine.forward(exchange, body, prefill)
            return
        except Unreachable as error:
            worker, cause = route.worker, error
        except PrefillFailed as failure:
            if not isinstance(failure.cause, Unreachable) or exchange.started:
                raise RouterError(str(failure.cause), getattr(failure.cause, "status", 502)) from None
            worker, cause = route.prefill or route.worker, failure.cause
        failed_on.append(worker)
        await served.fleet.suspect(worker)
        if len(failed_on) == MAX_TRIES or not (repeatable or isinstance(cause, Refused)):
            raise RouterError(f"worker {worker.url} did not answer: {cause}", 502)
