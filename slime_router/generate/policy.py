"""The model that trains: what comes before and after its generations."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from radix.tree import CachedTurn
from slime_router.core.errors import PromptTooLong, RouterError, WorkerError, is_overflow
from slime_router.core.request import GenerationRequest
from slime_router.core.sqlite import StoreError
from slime_router.generate.loop import Generation
from slime_router.generate.matching import Matching, conversation_of
from slime_router.generate.prompt import Prompt
from slime_router.generate.record import Recorder, images_of
from slime_router.generate.served_model import ServedModel
from slime_router.generate.workers_parser import parse_on_worker
from slime_router.models.conversation import Conversation
from slime_router.rollouts.cache import Pins
from slime_router.rollouts.model import Rollout
from slime_router.rollouts.rollouts import Rollouts
from slime_router.rollouts.turns import Turns

logger = logging.getLogger(__name__)


class Policy:
    def __init__(
        self, served: ServedModel, rollouts: Rollouts, turns: Turns, on_turn: Callable[[Rollout], None]
    ) -> None:
        self.served = served
        self._rollouts = rollouts
        self._turns = turns
        self._on_turn = on_turn
        self._stats = rollouts.stats
        self._recorder = Recorder(served, rollouts, turns)

    async def match(self, request: GenerationRequest, pins: Pins) -> Prompt:
        matching = Matching(request, self.served, self._rollouts, self._turns, pins)
        try:
            prompt = await matching.run()
        except RouterError as error:
            if not request.is_scoring:
                await self._note(error, matching.rollout, matching.continued)
            raise
        self._count_prompt(prompt, prompt.pending.reused + prompt.cached_tokens)
        return prompt

    async def conversation(self, request: GenerationRequest) -> Conversation:
        return await conversation_of(request, self.served, self._rollouts)

    def sibling(self, prompt: Prompt, request: GenerationRequest, pins: Pins) -> Prompt:
        rollout, pending = self._turns.begin_sibling(prompt.rollout, prompt.pending, pins)
        self._count_prompt(prompt, pending.length)
        return replace(prompt, request=request, rollout=rollout, episode=rollout, pending=pending)

    def _count_prompt(self, prompt: Prompt, reused: int) -> None:
        self._stats["requests"].inc()
        self._stats["request_hits"].inc(bool(reused))
        self._stats["prompt_tokens"].inc(prompt.pending.length)
        self._stats["reused_tokens"].inc(reused)
        self.served.scheduler.turn_stats.note_turn(prompt.gap)

    async def record(self, generation: Generation) -> None:
        output, prompt = generation.output, generation.prompt
        self._count_reply(generation)
        if generation.client_left:
            self._stats["disconnects"].inc()
            # A streaming trainer aborts by leaving, and sends what it has received as its next prompt.
            if not generation.streams:
                return
        elif output.finish_type == "abort":
            self._stats["aborts_returned"].inc()
            if not output.ids:
                await self._turns.note_error(prompt.rollout, "infrastructure")
        if output.parser and output.parser.needs_worker:
            await parse_on_worker(self.served.fleet, output)
        await self.served.fleet.network.pacer.go_on(len(prompt.pending.context))
        with Pins(self._rollouts.cache) as pins:
            if place := self._recorder.place_for(generation, pins):
                rollout, pending = place
                new = self._recorder.turn(generation, pending)
                if recorded_in := await self._turns.record(rollout, pending, new, images_of(generation.request)):
                    output.rollout = recorded_in.id
                    self._recorder.count(new.turn, pending, recorded_in)
        self._on_turn(prompt.rollout)

    def _count_reply(self, generation: Generation) -> None:
        output, route, scheduler = generation.output, generation.route, self.served.scheduler
        request, pending = generation.request, generation.prompt.pending
        counts = pending.length, pending.reused, len(output.ids), output.finish_type
        logger.debug(
            "rid=%s session=%r: %d prompt tokens (%d reused), %d sampled, %s", request.rid, request.session, *counts
        )
        scheduler.turn_stats.note_reply(len(output.ids))
        if output.finish_type == "abort":
            scheduler.note_cut_short()
        if output.left_out:
            self._stats["tokens_left_out"].labels("placeholder").inc(output.left_out)
        if route is not None and output.cached_tokens is not None and output.prompt_tokens:
            worker = route.prefill or route.worker
            worker.prompt_tokens += output.prompt_tokens
            worker.cached_tokens += output.cached_tokens
            self._stats["worker_prompt_tokens"].inc(output.prompt_tokens)
            self._stats["worker_cached_tokens"].inc(output.cached_tokens)

    async def note_error(self, prompt: Prompt, error: RouterError) -> None:
        if not prompt.request.is_scoring:
            await self._note(error, prompt.rollout, prompt.continued)

    async def _note(self, error: RouterError, rollout: Rollout | None, continued: CachedTurn | None) -> None:
        with suppress(StoreError):  # It is logged, and the client needs the first error.
            if continued and isinstance(error, PromptTooLong | WorkerError) and error.status == 400:
                await self._turns.flag(continued, "continuation_refused")
            if rollout and is_overflow(error):
                await self._turns.note_error(rollout, "overflow")
            elif rollout and error.status >= 500:
                await self._turns.note_error(rollout, "infrastructure")
