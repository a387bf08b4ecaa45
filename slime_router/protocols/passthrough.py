"""Requests that go to one worker as they are, and are not recorded."""

from slime_router.errors import PrefillFailed, Refused, RouterError, Unreachable
from slime_router.fleet.placement import Affinity
from slime_router.fleet.worker import Worker
from slime_router.generation import TextPrompt
from slime_router.protocols.base import PassThrough
from slime_router.rollout.pipeline import Pipeline
from slime_router.web.exchange import Exchange

MAX_TRIES = 3


async def pass_through(pipeline: Pipeline, exchange: Exchange, body: bytes, asked: PassThrough) -> None:
    for prompt in asked.prompts:
        await pipeline.preparer.check(prompt)
    pipeline.stats[f"unrecorded.{asked.cause}"] += max(len(asked.prompts), 1)
    as_text = any(isinstance(prompt, TextPrompt) for prompt in asked.prompts)
    await to_worker(pipeline, exchange, body, repeatable=True, as_text=as_text)


async def to_worker(
    pipeline: Pipeline, exchange: Exchange, body: bytes, *, repeatable: bool, as_text: bool = False
) -> None:
    """Unless it is `repeatable`, a request goes to another worker only if the first cannot have seen it."""
    failed_on: list[Worker] = []
    while True:
        route = await pipeline.placement.route(Affinity(exchange.session(), as_text=as_text), failed_on)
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
        await pipeline.fleet.suspect(worker)
        if len(failed_on) == MAX_TRIES or not (repeatable or isinstance(cause, Refused)):
            raise RouterError(f"worker {worker.url} did not answer: {cause}", 502)
