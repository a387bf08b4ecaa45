"""Reading one attempt's reply from its worker, and checking which weights that worker had."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from slime_router.errors import Unreachable
from slime_router.fleet.fleet import Fleet
from slime_router.generate.attempt import Attempt
from slime_router.generate.gather import Gatherer
from slime_router.generate.output import Output
from slime_router.generation import Chunk, WorkerRequest

OnOutput = Callable[[Output], Awaitable[None]]


async def read_reply(
    fleet: Fleet, attempt: Attempt, request: WorkerRequest, output: Output, on_output: OnOutput | None
) -> None:
    """Add what the worker samples to `output`, which keeps it even if this raises."""
    route = attempt.route
    prefill = route.prefill.engine if route.prefill else None
    with Gatherer(output, request, attempt.version, attempt.kv_version, fleet.versions) as gatherer:
        try:
            async with attempt.running(), aclosing(route.worker.engine.generate(request, prefill)) as chunks:
                async for chunk in chunks:
                    gatherer.add(chunk)
                    if chunk.finish:
                        _note_finish(attempt, chunk)
                    elif output.finish:
                        return  # At a stop string that the worker could not see.
                    elif on_output:
                        await on_output(output)
        except Unreachable:
            if not attempt.finished:  # Else only the end of the stream is missing.
                raise
        finally:
            if not attempt.finished and not route.worker.engine.streams_versions and gatherer.count:
                await fleet.check([route.worker])
                gatherer.may_be_as_new_as(route.worker.version)
    if not attempt.finished:
        raise Unreachable("its stream ended early")


def _note_finish(attempt: Attempt, chunk: Chunk) -> None:
    worker = attempt.route.worker
    attempt.finished = True
    worker.gives_spans = chunk.spans is not None
    if chunk.finish and chunk.finish.keeps_state:
        worker.rids.spoil(attempt.rid)


async def has_gone_back(fleet: Fleet, attempt: Attempt, version: str | None) -> bool:
    """A worker that restarted with old weights between two checks is caught by the `version` in its reply."""
    worker = attempt.route.worker
    if version is None:
        return False
    if worker.engine.is_router and fleet.versions.rank(version) < fleet.versions.rank(worker.version):
        return False
    fleet.observe(worker, version, attempt.began)
    if version == attempt.version or worker.caught_up:
        return False
    await fleet.check(fleet.live())  # It restarted, or they all did.
    return not worker.caught_up
