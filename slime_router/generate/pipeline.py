"""Running the generations of one call, on the policy or on a frozen model."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from msgspec import structs

from slime_router.core import open_files
from slime_router.core.config import Config
from slime_router.core.errors import RouterError
from slime_router.core.pacing import Pacer
from slime_router.core.request import GenerationRequest
from slime_router.generate.attempt import StreamTarget
from slime_router.generate.frozen import Models
from slime_router.generate.loop import Generation, InFlight, TurnHandler
from slime_router.generate.policy import Policy
from slime_router.generate.served_model import ServedModel
from slime_router.generate.teaching import Teaching
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import Rollout, State
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.turns import Turns


class Pipeline:
    def __init__(self, config: Config, served: ServedModel, rollouts: Rollouts, pacer: Pacer) -> None:
        self.config = config
        self.served = served
        self.stats = rollouts.stats
        self.pacer = pacer
        self.turns = Turns(rollouts)
        self.models = Models(config, served, rollouts, self.turns)
        self.teaching = Teaching(rollouts, self.models)
        self.policy = Policy(served, rollouts, self.turns, self.teaching.follow)
        self.in_flight = InFlight()
        self._rollouts = rollouts
        rollouts.on_change = self._follow

    def _follow(self, rollout: Rollout) -> None:
        """Bring a rollout's generations into line with a change to it."""
        if rollout.state is not State.OPEN or rollout.replaced:
            self.served.scheduler.end(rollout.id)
        self.teaching.follow(rollout)
        for generation in self.in_flight.of(rollout.id):
            if rollout.stops_generations and not generation.stopped:
                generation.abort()
            generation.wake()

    @property
    def max_in_flight(self) -> int:
        return min(self.config.max_in_flight, open_files.most_generations())

    async def admit(
        self, requests: Sequence[GenerationRequest], n: int, client_for: Callable[[int], StreamTarget] | None
    ) -> list[Generation]:
        """A generation for each of `n` choices of each request. They count as in flight until `run` has ended."""
        if len(self.in_flight) + len(requests) * n > self.max_in_flight:
            await self._refuse(requests[0].session)
        if n > 1:
            requests = [structs.replace(one, rid=f"{one.rid}_{choice}") for one in requests for choice in range(n)]
        model = self._model_for(requests[0])
        generations = [
            Generation(request, model, self.in_flight, client_for(index) if client_for else None)
            for index, request in enumerate(requests)
        ]
        self.in_flight.add(generations)
        return generations

    async def _refuse(self, session: str) -> None:
        """An agent that gives up after this refusal is not at fault, so its episode is told."""
        self.stats["refused_for_load"].inc()
        if session:
            async with self._rollouts.hold(session) as rollout:
                if rollout:
                    await self.turns.note_error(rollout, "infrastructure")
        limit = self.max_in_flight
        bound = "--max-in-flight" if limit == self.config.max_in_flight else "the limit on open files, `ulimit -Hn`"
        raise RouterError(f"over {limit} generations would be in flight ({bound})", 429)

    def _model_for(self, request: GenerationRequest) -> TurnHandler:
        return self.models.frozen.get(request.caller.model) or self.policy

    async def run(self, generations: list[Generation], n: int) -> None:
        try:
            with Pins(self._rollouts.cache) as pins:
                if len(generations) == 1:
                    await generations[0].run(pins)
                else:
                    await self._run_several(generations, n, pins)
        finally:
            self.in_flight.remove(generations)

    async def _run_several(self, generations: list[Generation], n: int, pins: Pins) -> None:
        """The same steps as `Generation.run`, except that choices share their prompt, and an error ends them all."""
        model, matched = self._model_for(generations[0].request), []
        try:
            for first in range(0, len(generations), n):
                await self.pacer.step(generations[first].request.prompt_size)
                matched.append(prompt := await model.match(generations[first].request, pins))
                for number, generation in enumerate(generations[first : first + n]):
                    sampling = prompt.request.sampling.for_sibling(number)
                    request = structs.replace(prompt.request, rid=generation.request.rid, sampling=sampling)
                    generation.take(model.sibling(prompt, request, pins) if number else prompt)
                    generation.is_choice = True
            if generations[0].request.stream:
                await _all_or_none(generations, map(_sample_and_record, generations))
            else:  # If one fails the client gets none, so none is recorded before all have succeeded.
                await _all_or_none(generations, (generation.sample() for generation in generations))
                await _all_or_none([], (generation.record() for generation in generations))
        except RouterError as error:
            for prompt in matched:
                await model.note_error(prompt, error)
            raise


async def _sample_and_record(generation: Generation) -> None:
    await generation.sample()
    await generation.record()


async def _all_or_none(generations: list[Generation], work: Iterable[Awaitable[None]]) -> None:
    """Wait for all of it. The first error stops the generations, and is raised once they have ended."""

    async def guarded(one: Awaitable[None]) -> None:
        try:
            await one
        except RouterError:
            for generation in generations:
                generation.abandon()
            raise

    for result in await asyncio.gather(*map(guarded, work), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
