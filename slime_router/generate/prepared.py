"""A prompt that is ready to be sent."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from radix.clock import seconds
from radix.pending import PendingTurn
from radix.turn import Path, unpack_ids
from slime_router.fleet.policy import Place
from slime_router.fleet.routes import Affinity
from slime_router.fleet.scheduler import Lease
from slime_router.fleet.worker import Worker
from slime_router.generate.output import Output
from slime_router.generation import GenerationRequest, Json
from slime_router.rollouts.model import Rollout
from slime_router.text.conversation import Conversation
from slime_router.text.ids import parse_ids
from slime_router.text.model import Model


@dataclass(slots=True)
class Prepared:
    """It holds all that is needed of its ancestors, which may be deleted."""

    request: GenerationRequest  # With what its session and its chat imply.
    rollout: Rollout
    pending: PendingTurn
    model: Model
    ids: list[bytes]  # What the worker gets: pieces that join to what `spell_ids` writes.
    text: str | None = None  # Sent instead, when the worker's media processor must be the first to read it.
    conversation: Conversation | None = None
    cached_at: Place | None = None  # For a prompt without a parent: where its session last ran.
    cached_tokens: int = 0  # Of its new text, which an earlier prompt had too.
    known_experts: int = 0  # For how many positions the routed experts are recorded already,
    ancestors: Path = field(default_factory=list)  # and the turns that hold them.

    def affinity(self, avoid: Collection[Worker]) -> Affinity:
        pending = self.pending
        rollout = self.rollout.session or str(self.rollout.id)
        as_text = pending.prompt_text is not None
        if pending.parent is None:
            return Affinity(rollout, self.cached_at, first_prompt=hash(pending.context), as_text=as_text, avoid=avoid)
        return Affinity(
            rollout, Place(pending.parent.turn.worker, pending.parent.turn.rank), as_text=as_text, avoid=avoid
        )

    def lease(self, affinity: Affinity, sampled: int) -> Lease:
        pending = self.pending

        def first_prompt() -> bytes:
            first = next(iter(pending.tree.turns.values()), None)
            if first is None and pending.parent is not None:  # It goes on from a finished rollout.
                first = pending.path()[0][0]
            return first.context if first else pending.context

        has_begun = bool(pending.tree.turns or sampled)
        budget = self.request.sampling.budget
        return Lease(affinity, self.rollout.id, pending.length + sampled, first_prompt, has_begun, budget)

    @property
    def gap(self) -> float | None:
        """The time since its rollout's last reply. None for a first turn, and for one that resumes an aborted reply."""
        last = next(reversed(self.pending.tree.turns.values()), None)
        if last is None or last.finish == "abort":
            return None
        return time.time() - seconds(last.id)

    def as_text(self) -> str:
        return self.model.encoder.vocabulary.decode(unpack_ids(parse_ids(b"".join(self.ids), 2**32)))

    def new_output(self, sampling_defaults: Json | None = None) -> Output:
        request = self.request
        if sampling_defaults:
            request = replace(request, sampling=request.sampling.with_defaults(sampling_defaults))
        parser = self.conversation.parser if self.conversation else None
        return Output(request, self.model, self.pending.length, parser, self.ids)
