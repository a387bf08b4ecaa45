"""Engines with no pause and no version of their own. The router keeps both for them, and ends their requests itself."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import ClassVar

from slime_router.core.errors import PrefillFailed, RouterError, Unreachable, WorkerError
from slime_router.core.reply import Chunk, Finish
from slime_router.core.request import SALTS, WorkerRequest, new_rid
from slime_router.core.versions import DEFAULT
from slime_router.engines import orders
from slime_router.engines.base import Control, Engine, Network, ProxiedState, WorkerStatus
from slime_router.engines.gate import Gate, Ticket
from slime_router.engines.sampling import FullSampling, full_sampling
from slime_router.web.client import HttpAnswer

GATE_ROUTES = ("/pause_generation", "/update_weight_version", "/continue_generation")
REPLAY_FIELDS = ("return_sampling_mask", "return_routed_experts")


class Gated(Engine):
    lacks: ClassVar[tuple[str, ...]]  # Fields of a request or of its sampling parameters that it cannot honour.

    def __init__(self, address: str, network: Network) -> None:
        super().__init__(address, network)
        self.gate = Gate()

    @abstractmethod
    def sample(
        self, request: WorkerRequest, sampling: FullSampling, prefill: Engine | None, ticket: Ticket
    ) -> AsyncGenerator[Chunk]:
        """As `generate`, once the gate is open. After an abort it may raise, or end without a finish."""

    def sampling_of(self, request: WorkerRequest) -> FullSampling:
        return full_sampling(request, self.title, (*self.lacks, *REPLAY_FIELDS), SALTS if self.takes_salt else ())

    async def generate(self, request: WorkerRequest, prefill: Engine | None) -> AsyncGenerator[Chunk]:
        sampling = self.sampling_of(request)
        finished = False
        with self.gate.ticket(request.rid) as ticket:
            try:
                if await ticket.may_run():
                    began_under = ticket.version
                    async with aclosing(self.sample(request, sampling, prefill, ticket)) as chunks:
                        async for chunk in chunks:
                            chunk.version = chunk.version or ticket.version
                            chunk.began_under = chunk.began_under or began_under
                            finished = chunk.finish is not None
                            yield chunk
            except (OSError, Unreachable, WorkerError, PrefillFailed):
                if not ticket.aborted:
                    raise
            if ticket.aborted and not finished:
                yield Chunk(ids=[], logprobs=[], version=ticket.version, finish=Finish("abort"))

    def kept_status(self) -> WorkerStatus:
        return WorkerStatus(self.gate.version or DEFAULT, self.gate.paused)

    async def wait_until_running(self) -> None:
        while self.gate.paused:
            with self.gate.ticket(new_rid()) as ticket:
                await ticket.may_run()

    async def abort(self, rid: str | None) -> HttpAnswer:
        self.gate.abort(rid)
        return orders.DONE

    async def control(self, control: Control) -> HttpAnswer:
        match control.path:
            case "/pause_generation":
                if orders.read(control, orders.Pause).mode != "abort":
                    raise RouterError(f'{self.title} cannot freeze a generation: mode must be "abort"')
            case "/update_weight_version":
                orders.read(control, orders.NewVersion)
            case "/continue_generation":
                pass
            case _:
                raise orders.no_such_order(self.title, control)
        return orders.DONE

    def follow(self, control: Control) -> None:
        match control.path:
            case "/pause_generation":
                if not self.gate.paused:
                    self.gate.abort(None)
                self.gate.paused = True
            case "/update_weight_version":
                order = orders.read(control, orders.NewVersion)
                if order.abort_all_requests and not self.gate.paused:  # During a pause, none is running.
                    self.gate.abort(None)
                self.gate.version = str(order.new_version)
            case "/continue_generation":
                self.gate.resume()

    def proxied_state(self) -> ProxiedState | None:
        return ProxiedState(self.gate.version or DEFAULT, self.gate.paused)

    def take_over(self, state: ProxiedState) -> None:
        self.gate.version = None if state.version == DEFAULT else state.version
        self.gate.paused = state.paused

    async def close(self) -> None:
        self.gate.abort(None)
